"""Users' trees of parameters: their paths, and the node that holds a function's stored scales."""

import dataclasses
import inspect
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from qscale.numerics.qarray import QArray

Path = tuple[Any, ...]

_IMMUTABLE = "jax", "functools", "qscale.numerics", "qscale.ops", "qscale.transform.rules"
"""The modules whose objects need no looking into."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Calibrated:
    """A parameter of a function, with the stored scales that `qscale.calibrate` gave it.

    It is a pytree. A function from `qscale.quantize_fn` takes it in place of the parameter.

    Attributes:
        value: The parameter, which `pack` may have turned into a `QArray`.
        scales: Each scale by its name, such as "act_range" or "weight_step".
    """

    value: Array | QArray
    scales: dict[str, Array]


def is_array(x: Any) -> bool:
    """Whether `x` is an array, or the shape of one."""
    return isinstance(x, Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_packed(x: Any) -> bool:
    """Whether `x` is a `QArray`. As `is_leaf`, it keeps each one whole."""
    return isinstance(x, QArray)


def is_concrete(tree: Any) -> bool:
    """Whether all the arrays in `tree` have values."""
    abstract = jax.core.Tracer | jax.ShapeDtypeStruct
    return not any(isinstance(x, abstract) for x in jax.tree.leaves(tree))


def _may_change(x: Any) -> bool:
    """Whether something in `x` is an object that can change without changing its hash."""
    if isinstance(x, tuple | list | frozenset):
        return any(map(_may_change, x))
    if isinstance(x, Mapping):
        return any(map(_may_change, x.values()))
    cls = type(x)
    if not hasattr(x, "__dict__") and not dataclasses.is_dataclass(cls) or isinstance(x, type):
        return False
    if cls.__module__.startswith(_IMMUTABLE) or inspect.isroutine(x):
        return False
    if cls.__hash__ is object.__hash__:
        return True
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return any(_may_change(getattr(x, field.name, None)) for field in fields if field.compare)


def can_cache(static: Any) -> bool:
    """Whether a trace that depends on `static` may be reused for whatever is equal to it."""
    try:
        hash(static)
    except TypeError:
        return False
    return not _may_change(static)


def plain_path(keys: Any) -> Path:
    """JAX's path to a leaf, as plain keys."""
    return tuple(getattr(k, "key", getattr(k, "idx", getattr(k, "name", k))) for k in keys)


def joined(path: Path) -> str:
    """A path as users write it."""
    return "/".join(map(str, path))


def from_nnx(value: Any, *names: str) -> bool:
    """Whether `value` is of one of the named NNX classes, without importing NNX, which can fail."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, tuple(getattr(nnx, name) for name in names))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays. Other leaves stay in it, with their types, as 1 equals True."""

    structure: Any
    others: tuple[tuple[int, type, Any], ...]

    @classmethod
    def split(cls, tree: Any) -> tuple["Skeleton", list[Any]]:
        """The skeleton of `tree`, and its arrays and `QArray`s."""
        leaves, structure = jax.tree.flatten(tree, is_leaf=is_packed)
        is_dynamic = lambda x: is_array(x) or is_packed(x)
        others = tuple((i, type(x), x) for i, x in enumerate(leaves) if not is_dynamic(x))
        return cls(structure, others), list(filter(is_dynamic, leaves))

    def fill(self, arrays: Iterable[Any]) -> Any:
        """The tree with these arrays."""
        rest, others = iter(arrays), {index: value for index, _, value in self.others}
        indices = range(self.structure.num_leaves)
        return self.structure.unflatten(others[i] if i in others else next(rest) for i in indices)
