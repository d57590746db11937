"""Stored scales: their names, how they lie along a parameter, and what a call learns of them."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qscale.numerics.groups import Axes
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.scales import State
from qscale.ops.config import FORWARD_ROLES, QuantConfig
from qscale.transform.tallies import Tally

RUNNING = "quant"
"""The collection of running scales, and the name of the random stream."""

KERNEL_NAMES = "kernel", "embedding", "readout"
"""A parameter with one of these names is its module's own, and goes by the module's path."""


def stored_roles(config: QuantConfig | None) -> dict[str, Quantizer]:
    """The roles that have a stored scale, by name."""
    roles = ((name, getattr(config, name, None)) for name in FORWARD_ROLES)
    return {name: r for name, r in roles if isinstance(r, Quantizer) and r.rule.collection}


def entries(quantizer: Quantizer) -> tuple[str, ...]:
    """The names of the arrays in a quantizer's stored scale."""
    return quantizer.rule.names(quantizer.grid)  # type: ignore[attr-defined]


def is_running(quantizer: Quantizer) -> bool:
    """Whether calls update its stored scale, as for `Ema`."""
    return quantizer.rule.collection == RUNNING and hasattr(quantizer.rule, "update")


def scale_name(parameter: Any, role: str, entry: str) -> str:
    """The name of a stored scale beside the parameter of that name: "act_range", "w_act_range"."""
    is_own = parameter == "bias" if role == "bias" else parameter in KERNEL_NAMES
    return f"{role}_{entry}" if is_own else f"{parameter}_{role}_{entry}"


@dataclasses.dataclass(frozen=True)
class Layout:
    """How an array of stored scales lies along its parameter.

    Attributes:
        parameter: The parameter's shape.
        axes: The parameter's axis for each of the array's own.
    """

    parameter: tuple[int, ...]
    axes: Axes

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return tuple(self.parameter[axis] for axis in self.axes)

    @property
    def size(self) -> int:
        """The number of scales."""
        return math.prod(self.shape)

    def spread(self, scales: Any) -> Array:
        """The array, made to broadcast against the parameter."""
        scales = lax.transpose(jnp.reshape(scales, self.shape), np.argsort(self.axes).tolist())
        return scales.reshape([n if a in self.axes else 1 for a, n in enumerate(self.parameter)])

    def slots(self) -> Array:
        """A companion (see `views`) with the index of each element's scale in the flat array."""
        return self.spread(jnp.arange(self.size, dtype=jnp.int32))[..., None]


def _layouts(shape: tuple[int, ...], rows: Axes, stack: Axes, learned: bool) -> Iterator[Layout]:
    """The layout that `calibrate` makes, then those of scales that a stack's members share, then
    those of scales for leading axes that `vmap` has added."""
    subsets = (itertools.combinations(stack, count) for count in range(len(stack), -1, -1))
    leading = (tuple(range(count)) for count in range(1, len(shape)) if not rows)
    for own in itertools.chain(*subsets, leading):
        axes = list(rows)
        for place, axis in enumerate(own):
            # A lifted transform has one axis for a whole collection, so learned scales share it.
            axes.insert(axis if learned else place, axis)
        yield Layout(shape, tuple(axes))


def find_layout(
    quantizer: Quantizer, shape: tuple[int, ...], spanned: Axes | None, stack: Axes, given: Any
) -> Layout | None:
    """How the stored scales of a role lie along a parameter of `shape`.

    Args:
        quantizer: The role.
        shape: The parameter's shape.
        spanned: The axes that one scale spans. None for all of them but the stack's.
        stack: The axes that count layers or experts.
        given: The shape that the scales have, if they exist. The result is None if nothing fits.
    """
    rows = () if spanned is None else [a for a in range(len(shape)) if a not in (*spanned, *stack)]
    learned = quantizer.rule.collection == "params"
    layouts = itertools.chain(_layouts(shape, tuple(rows), stack, learned), [Layout(shape, ())])
    return next((x for x in layouts if given is None or x.size == math.prod(given)), None)


def tally_scale(
    quantizer: Quantizer, x: Array, state: State, slots: Array, size: int, role: str
) -> Tally:
    """What one call has measured in `x`, for each of a role's `size` stored scales.

    `state` is the measurement, and `slots` says whose each of its elements is.
    """
    x = lax.stop_gradient(x).astype(jnp.float32)
    # An expert that gets no token, or a step of padding, sees only zeros, and learns nothing.
    is_reached = jnp.any(x != 0) if role == "act" else jnp.asarray(x.size > 0)
    count = jnp.where(is_reached, jnp.asarray(x.size, jnp.float32), 0)
    slots = slots.ravel()
    total = {"count": jnp.zeros(size, jnp.float32).at[slots].add(count)}
    most = {"diverged": jnp.any(~jnp.isfinite(x)).astype(jnp.float32)}
    for entry, value in state.items():
        if quantizer.rule.pools_by_max(quantizer.grid):  # type: ignore[attr-defined]
            value = jnp.where(is_reached, value.ravel(), -jnp.inf)
            most[f"{entry}_scale"] = jnp.full(size, -jnp.inf, jnp.float32).at[slots].max(value)
        else:
            total[f"{entry}_scale"] = (
                jnp.zeros(size, jnp.float32).at[slots].add(count * value.ravel())
            )
    return Tally(most, total)


def measured_scale(quantizer: Quantizer, tally: Tally) -> State:
    """The flat state that a pooled tally stands for. It means nothing where the count is 0."""
    count = jnp.maximum(tally.total["count"], 1)
    pooled = lambda name: tally.most[name] if name in tally.most else tally.total[name] / count
    return {entry: pooled(f"{entry}_scale") for entry in entries(quantizer)}


def has_diverged(tallies: Sequence[Tally]) -> Array:
    """Whether any of the measured tensors had a NaN or an infinity."""
    return jnp.array([tally.most["diverged"] for tally in tallies]).max(initial=0) > 0


def updated_scale(
    quantizer: Quantizer, old: Mapping[str, Array], tally: Tally, skip: Array
) -> State:
    """A running scale after one call."""
    rule: Any = quantizer.rule
    moves = (tally.total["count"] > 0) & ~skip
    updated = {}
    for entry, new in measured_scale(quantizer, tally).items():
        shape, dtype = jnp.shape(old[entry]), jnp.result_type(old[entry])
        moved = rule.update(jnp.asarray(old[entry], jnp.float32), new.reshape(shape))
        updated[entry] = jnp.where(moves.reshape(shape), moved.astype(dtype), old[entry])
    return updated
