"""AdamW with u-µP's learning rates."""

import dataclasses
import fnmatch
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import optax
from jax import Array

from qscale.unit.factors import check_positive, inverse

Patterns = str | Sequence[str]

# Flax's own names (Dense_0, ScanDense_0), and those inside our blocks (dense_up).
_DENSE_NAME = re.compile(r"dense(_|$)", re.IGNORECASE)
_SCAN_NAME = re.compile(r"Scan[A-Z]\w*_\d+")  # What Flax calls an nn.scan that has no name.


def _names(path: Any) -> tuple[str, ...]:
    """A leaf's path, less the collection's name and the field of a box such as `nn.Partitioned`."""
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    names = tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
    return names[1:] if names[:1] == ("params",) else names


def _covers(patterns: Sequence[str], names: tuple[str, ...]) -> bool:
    modules = ["/".join(names[:end]) for end in range(len(names))]
    return any(fnmatch.fnmatchcase(module, pattern) for module in modules for pattern in patterns)


@dataclasses.dataclass(frozen=True)
class _Rates:
    """Finds factors from names and shapes alone, which sharding and checkpoints keep."""

    depth: int | None
    blocks: tuple[str, ...]
    stacked: tuple[str, ...] | None

    def check(self, params: Any) -> None:
        # optax.partition hides other transforms' leaves, or whole modules. A pattern may name them.
        hidden = lambda x: isinstance(x, optax.MaskedNode)
        paths = jax.tree.leaves_with_path(params, hidden)
        leaves = [_names(path) + ("",) * hidden(leaf) for path, leaf in paths]
        for pattern in (*self.blocks, *(self.stacked or ())):
            if not any(_covers([pattern], names) for names in leaves):
                modules = sorted({"/".join(names[:-1]) for names in leaves})
                raise ValueError(f"The pattern {pattern!r} matches none of the modules {modules}.")
        jax.tree.map_with_path(self.factor, params)

    def fan_in(self, names: tuple[str, ...], shape: tuple[int, ...]) -> int:
        is_stacked = _covers(self.stacked or (), names) or any(map(_SCAN_NAME.fullmatch, names))
        if len(shape) < 2 + is_stacked:
            what = "a stack of kernels" if is_stacked else "a kernel"
            raise ValueError(f"{'/'.join(names)} has shape {shape}: too few axes for {what}.")
        if len(shape) == 2 or any(map(_DENSE_NAME.search, names[-2:-1])):
            return shape[-2]
        unsaid = self.stacked is None and not is_stacked
        if unsaid and shape[0] == self.depth and _covers(self.blocks, names):
            raise ValueError(
                f"{'/'.join(names)} of shape {shape} may be {self.depth} kernels stacked by "
                "nn.scan, or one convolution's. Give adamw the scanned modules as stacked=[...], "
                "or stacked=[] if there are none."
            )
        return math.prod(shape[is_stacked:-1])

    def factor(self, path: Any, leaf: Array) -> float:
        names, size = _names(path), 1
        if names[-1:] == ("kernel",):
            size = self.fan_in(names, leaf.shape)
        elif names[-1:] == ("embedding",):
            size = leaf.shape[-1]
        return inverse(
            size * self.depth if self.depth and _covers(self.blocks, names) else size, 0.5
        )


def _as_tuple(patterns: Patterns) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def adamw(
    learning_rate: float | Array,
    *,
    schedule: optax.Schedule | None = None,
    weight_decay: float | Array = 0.0,
    depth: int | None = None,
    blocks: Patterns = (),
    stacked: Patterns | None = None,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    mu_dtype: Any = None,
    mask: Any = None,
) -> optax.GradientTransformation:
    """AdamW with the rates of u-µP (arXiv 2407.17465), whose best value holds across width.

    A step is `w -= schedule(step) * (learning_rate * factor * adam_update + weight_decay * w)`.
    The factor is fan_in^-1/2 for a leaf named "kernel", width^-1/2 for "embedding", and 1 for
    "readout" and all others. Inside `blocks` it is also divided by sqrt(depth).

        adamw(1.0, schedule=optax.cosine_decay_schedule(1.0, 1000), depth=4, blocks="layer_*")

    Args:
        learning_rate: The peak rate. Good values are near 1.
        schedule: The share of the peak at each step, so its own peak should be 1.
        weight_decay: The share of each weight that a step at the peak removes, whatever the rate.
        depth: The number of residual layers.
        blocks: Those layers, as glob patterns over `/`-joined module paths. A pattern covers the
            modules below it, and one that matches nothing is an error.
        stacked: Patterns of the modules under `nn.scan`, whose kernels' first axis is no fan-in.
            A module named like `Dense_0` or `dense_up` needs none, so neither do our blocks; nor
            does a scan with the name that Flax gave it.
        b1: As in `optax.adamw`, as are `b2`, `eps`, `mu_dtype`, and `mask` for the weight decay.
    """
    if callable(learning_rate):
        raise TypeError(
            f"learning_rate must be the peak rate, got {learning_rate!r}. Pass its course, as a "
            "share of the peak, in schedule=."
        )
    if (depth is None) != (not blocks):
        raise ValueError(f"depth and blocks go together, got depth={depth!r}, blocks={blocks!r}.")
    if depth is not None:
        check_positive("depth", depth)
    rates = _Rates(depth, _as_tuple(blocks), None if stacked is None else _as_tuple(stacked))

    def init(params: Any) -> optax.EmptyState:
        rates.check(params)
        return optax.EmptyState()

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        scale = lambda path, u: (learning_rate * rates.factor(path, u) * u).astype(u.dtype)
        return jax.tree.map_with_path(scale, updates), state

    return optax.chain(
        optax.scale_by_adam(b1, b2, eps, mu_dtype=mu_dtype),
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(1.0 if schedule is None else schedule),
    )
