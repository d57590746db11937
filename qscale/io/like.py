"""Puts a file's values into a tree of the user's own classes."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from qscale.io import fit, layout, nodes
from qscale.numerics.qarray import QArray
from qscale.ptq import placement
from qscale.transform.programs import unboxed
from qscale.transform.trees import Calibrated, Path, is_array, is_packed

_KINDS: dict[str, Any] = {
    "floats": jnp.floating,
    "integers": jnp.integer,
    "booleans": jnp.bool_,
    "random keys": jax.dtypes.prng_key,
}


def _kind(x: Any) -> str:
    kinds = (name for name, dtype in _KINDS.items() if jnp.issubdtype(x.dtype, dtype))
    return next(kinds, "complex numbers")


def _is_tensor(x: Any) -> bool:
    return is_array(x) or is_packed(x)


def _is_scalar(x: Any) -> bool:
    return layout.is_number(x) or (is_array(x) and x.shape == ())


def _in_words(x: Any) -> str:
    if is_packed(x):
        return f"a QArray of shape {x.shape}"
    if is_array(x):
        return f"an array of shape {x.shape}"
    if x is None or layout.is_number(x):
        return layout.quoted(x)
    return f"of type {type(x).__name__}"


def _in_boxes_of(own: QArray, packed: QArray) -> QArray:
    """`packed`, in the boxes of `own`'s parts. A file does not hold their meshes and rules."""
    boxes = {name: part for name, part in own.parts.items() if isinstance(part, nn.Partitioned)}
    parts = packed.parts
    boxed: dict[str, Any] = {
        name: box.replace(value=parts[name]) for name, box in boxes.items() if name in parts
    }
    return dataclasses.replace(packed, **boxed)


@dataclasses.dataclass
class _Filling:
    """A walk over the user's tree and the file's, which notes each place where they differ."""

    problems: list[str] = dataclasses.field(default_factory=list)

    def _differ(self, path: Path, there: str, here: str) -> None:
        self.problems.append(f"{layout.place(path)} is {there} there and {here} here")

    def node(self, own: Any, stored: Any, path: Path) -> Any:
        """`own`, with the values of `stored`."""
        if isinstance(stored, nn.Partitioned):
            return self.node(own, stored.value, path)
        if isinstance(stored, Calibrated):
            return self._calibrated(own, stored, path)
        if isinstance(own, nn.Partitioned):
            value = self.node(own.value, stored, path)
            return (
                placement.boxed_like(value, own) if is_packed(value) else own.replace(value=value)
            )
        if _is_tensor(own) and _is_tensor(stored):
            return self._tensor(unboxed(stored), own, path)
        if _is_scalar(own) and _is_scalar(stored):
            return stored  # A step's count is a number until `jit` makes an array of it.
        branch = None if is_packed(own) else nodes.branch(own)
        if branch is not None and isinstance(stored, dict | list | tuple):
            return self._branch(own, branch, stored, path)
        if stored is None and not any(map(is_array, jax.tree.leaves(own))):
            return own
        self._differ(path, _in_words(stored), _in_words(own))
        return own

    def _calibrated(self, own: Any, stored: Calibrated, path: Path) -> Calibrated:
        if not isinstance(own, Calibrated):
            return Calibrated(self.node(own, stored.value, path), stored.scales)
        value = self.node(own.value, stored.value, (*path, "value"))
        return Calibrated(value, self.node(own.scales, stored.scales, (*path, "scales")))

    def _tensor(self, stored: Any, own: Any, path: Path) -> Any:
        bare = unboxed(own)
        if np.shape(stored) != np.shape(bare):
            self._differ(path, str(np.shape(stored)), str(np.shape(bare)))
        elif _kind(stored) != _kind(bare):
            self._differ(path, _kind(stored), _kind(bare))
        elif not is_packed(bare):
            return placement.placed_like(stored, bare)
        elif not is_packed(stored):
            self._differ(path, "not packed", fit.in_words(bare))
        elif not fit.are_alike(stored, bare):
            self._differ(path, fit.in_words(stored), fit.in_words(bare))
        else:
            return _in_boxes_of(own, placement.placed_like(stored, bare))
        return own

    def _branch(self, own: Any, branch: nodes.Branch, stored: Any, path: Path) -> Any:
        stored = stored if isinstance(stored, dict) else dict(enumerate(stored))
        earlier, children = len(self.problems), {}
        for key, child in branch.children.items():
            if key in stored:
                children[key] = self.node(child, stored[key], (*path, key))
            else:
                self.problems.append(f"the file lacks {layout.place((*path, key))}")
        extra = (key for key in stored if key not in branch.children)
        self.problems += (f"only the file has {layout.place((*path, key))}" for key in extra)
        return branch.rebuild(children) if len(self.problems) == earlier else own


def filled(like: Any, stored: Any) -> Any:
    """A tree of `like`'s classes that holds the values of `stored`, or a ValueError."""
    filling = _Filling()
    result = filling.node(like, stored, ())
    if filling.problems:
        raise fit.refusal(like, filling.problems, "Build it as the saved one was built.")
    return result
