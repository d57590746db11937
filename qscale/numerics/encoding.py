"""From floats to levels.

`choose_scale` and `round_levels` are the whole of the arithmetic, and kernel bodies call them on
tiles. `encode` applies them to a whole array with XLA.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics import random, reductions
from qscale.numerics.estimators import Clipped, Rounded
from qscale.numerics.formats import HUGE, TINY, Binary, nan_unless, widen
from qscale.numerics.groups import Axes, Groups, is_known
from qscale.numerics.packing import pack_mask
from qscale.numerics.qarray import Coded, full_step
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.scales import AbsMax, Grid, MinMax, Scale, State
from qscale.numerics.stored_scales import LearnedRule, StoredRule


@dataclasses.dataclass(frozen=True)
class Request:
    """The static part of one act of quantizing.

    Attributes:
        quantizer: How to quantize.
        axes: The sorted axes that one scale spans, or that blocks run along.
        cotangent: Whether the array is a gradient. Then ∞ never saturates, so that loss scaling
            sees it, and no mask is needed.
        saved: Whether the array is an operand that only the backward pass reads.
    """

    quantizer: Quantizer
    axes: Axes
    cotangent: bool = False
    saved: bool = False

    @property
    def grid(self) -> Grid:
        """The levels in use. What makes a gradient is never clipped by a rounded scale."""
        grid = self.quantizer.grid
        return grid._replace(covering=grid.covering or self.cotangent or self.saved)

    @property
    def masks(self) -> bool:
        """Whether a mask comes with the codes."""
        return self.quantizer.masks and not (self.cotangent or self.saved)

    @property
    def only_masks(self) -> bool:
        """Whether the mask is all that the quantizer does to a gradient."""
        is_learned = isinstance(self.quantizer.rule, LearnedRule)
        return self.masks and type(self.quantizer.gradient) is Clipped and not is_learned

    @property
    def flags_rows(self) -> bool:
        """Whether each row needs a scale of its own only so that the scale can be NaN."""
        return not self.quantizer.rule.measured and not self.quantizer.element.holds_nan

    def groups(self, shape: tuple[int, ...]) -> Groups:
        """The groups of the result."""
        granularity = "axis" if self.flags_rows else self.quantizer.granularity
        return Groups(shape, self.axes, granularity)


class Encoded(NamedTuple):
    """A quantized array, and packed bits for where its gradient passes, if it needs any."""

    coded: Coded
    mask: Array | None


def measure(x: Array, request: Request) -> State:
    """What the scale rule measures in `x`, for each group that the quantizer asks for."""
    quantizer = request.quantizer
    groups = Groups(x.shape, request.axes, quantizer.granularity)
    by_maximum = isinstance(quantizer.rule, AbsMax | MinMax)
    if groups.block and not is_known(groups.length) and not by_maximum:
        raise ValueError(
            f"{quantizer} cannot measure blocks along an axis of the symbolic size "
            f"{groups.length}. Use 'absmax' or 'minmax', or export with a fixed size."
        )
    statistic = lambda part, axes: quantizer.rule.measure(part, axes, request.grid)
    return groups.reduce(statistic, x.astype(jnp.float32))


def choose_scale(state: State, row_absmax: Array | None, request: Request) -> Scale:
    """The float32 scale for a measured or stored state. `row_absmax` goes with `flags_rows`."""
    scale = request.quantizer.rule.scale(state, request.grid)
    if row_absmax is None:
        return scale
    sound = row_absmax <= HUGE if request.cotangent else row_absmax >= 0
    step = jnp.float32(1) if scale.step is None else scale.step
    return scale._replace(step=nan_unless(sound, step))


def divide(x: Array, step: Array | None) -> Array:
    """x in units of the step, which is 0 for a group of zeros."""
    return x if step is None else x / jnp.maximum(step, TINY)


def round_levels(
    x: Array,
    step: Array | None,
    zero_point: Array | None,
    u: Array | None,
    state: State,
    request: Request,
) -> tuple[Array, Array | None]:
    """Rounds float32 `x`, element by element.

    Args:
        x: The values.
        step: Their float32 scales, or None for 1.
        zero_point: Their float32 zero points, or None.
        u: Uniform numbers in [0, 1) for stochastic rounding, or None.
        state: A stored rule's state.
        request: The quantizer and its use.

    Returns:
        The float32 levels, and if `request.masks`, the booleans of where the gradient passes.
    """
    rule, grid = request.quantizer.rule, request.grid
    format = grid.format
    if format.bits == 32:
        return x, None
    binary = isinstance(format, Binary)
    if binary and u is None:
        v = x
    elif step is not None and grid.high <= 4:
        # XLA multiplies by the reciprocal, which is flushed to zero for a step over 2¹²⁶.
        # The minimum stops it from merging the two quarters again.
        v = divide(jnp.minimum(x / 4, HUGE), step / 4)
    else:
        v = divide(x, step)
    low, high = rule.bounds(state, grid)
    if zero_point is not None:
        low, high = low - zero_point, high - zero_point
    rounded = format.round(v, u)
    levels = rounded if binary else jnp.clip(rounded, low, high)
    if request.cotangent and format.holds_nan and not rule.measured:
        levels = nan_unless(jnp.abs(x) <= HUGE, levels)
    if not request.masks:
        return levels, None
    inside = jnp.abs(x) <= 1 if binary else rule.inside(x, v, state, grid)
    if inside is None:
        inside = (rounded >= low) & (rounded <= high)
    return levels, inside


def store_scale(scale: Scale, groups: Groups, request: Request) -> Scale:
    """A float32 scale, in the shapes and dtypes that a `QArray` holds."""
    step, zero_point, format = scale.step, scale.zero_point, request.quantizer.element
    if step is not None:
        step = jnp.broadcast_to(step, groups.scale_shape).astype(request.quantizer.rule.step_dtype)
    if zero_point is not None:
        zero_point = jnp.broadcast_to(zero_point, groups.scale_shape).astype(format.code_dtype)
    return Scale(step, zero_point, scale.tensor)


def whole_scale(x: Array, state: State, request: Request) -> Scale:
    """The float32 scales of a whole array, measured if the rule says so."""
    x = x.astype(jnp.float32)
    if request.quantizer.rule.measured:
        state = measure(x, request)
    groups = request.groups(x.shape)
    row_absmax = groups.reduce(reductions.absmax, x) if request.flags_rows else None
    return choose_scale(state, row_absmax, request)


def encode(x: Array, state: State, seed: random.Seed | None, request: Request) -> Encoded:
    """Quantizes `x`. `state` is from `usable_state`, and `seed` is for stochastic rounding."""
    quantizer, groups, dtype = request.quantizer, request.groups(x.shape), x.dtype
    x = x.astype(jnp.float32)
    scale = whole_scale(x, state, request)
    zero_point = None if scale.zero_point is None else groups.expand(scale.zero_point)
    u = None if seed is None else random.uniform(seed, random.element_index(x.shape))
    levels, inside = round_levels(x, full_step(scale, groups), zero_point, u, state, request)
    levels = levels.astype(quantizer.element.level_dtype(zero_point is not None))
    coded = Coded(
        levels, store_scale(scale, groups, request), None, quantizer.element, groups, dtype
    )
    return Encoded(coded, None if inside is None else pack_mask(inside))


def usable_state(state: State | None, shape: tuple[int, ...], request: Request) -> State:
    """A stored rule's state, checked, constrained and shaped to broadcast. Other rules get {}."""
    quantizer, rule = request.quantizer, request.quantizer.rule
    if not isinstance(rule, StoredRule):
        return {}
    names = rule.names(quantizer.grid)
    if state is None or set(state) != set(names):
        raise ValueError(
            f"{quantizer} needs its stored scale, a dict with the keys {names}; got {state!r}. "
            "qscale.calibrate makes it for a model, and qscale.initial_state for an array."
        )
    target = Groups(shape, request.axes, quantizer.granularity).scale_shape

    def shaped(name: str) -> Array:
        value = jnp.asarray(state[name], jnp.float32)
        if value.size not in (1, math.prod(target)):
            raise ValueError(
                f"The stored {name!r} has shape {value.shape}, but {quantizer} needs "
                f"{math.prod(target)} of them for shape {shape}. Run qscale.calibrate again."
            )
        return value.reshape(target if value.size != 1 else ())

    return rule.constrain({name: shaped(name) for name in names}, quantizer.grid)


def carrier(x: Array, encoded: Encoded, state: State, request: Request, examples: int = 1) -> Array:
    """An array of no particular value, whose gradient flows to `x` and `state` as it should.

    `examples` is the number of examples in `x`, by which LSQ scales its gradient.
    """
    quantizer, coded = request.quantizer, encoded.coded
    fixed = lax.stop_gradient(x).astype(jnp.float32)
    scaled = divide(fixed, coded.step)
    routed = quantizer.gradient.route(x, Rounded(scaled, coded.levels, encoded.mask))
    if not isinstance(quantizer.rule, LearnedRule):
        return routed
    groups = next(iter(state.values())).size
    count = x.size // max(examples * groups, 1)
    partials = quantizer.rule.partials(
        fixed, scaled, lax.stop_gradient(state), quantizer.grid, count
    )
    terms = jax.tree.map(jnp.multiply, partials, state)
    return (routed.astype(jnp.float32) + sum(terms.values())).astype(x.dtype)


def add_noise(values: Array, x: Array, amount: float, seed: random.Seed) -> Array:
    """values + max|x| * amount * U(-1, 1). No gradient flows through the noise."""
    whole = Groups(x.shape, (), "tensor")
    size = whole.reduce(reductions.absmax, lax.stop_gradient(x).astype(jnp.float32)) * amount
    noise = size * (2 * random.uniform(seed, random.element_index(x.shape)) - 1)
    largest, wide = float(jnp.finfo(values.dtype).max), widen(values)
    noisy = jnp.clip(wide + noise.astype(wide.dtype), -largest, largest)
    return nan_unless(size <= HUGE, noisy).astype(values.dtype)
