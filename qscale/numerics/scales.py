"""The protocol of scale rules, and the rules that are fixed or measured at every use."""

import abc
import dataclasses
import math
import numbers
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from qscale.numerics import reductions
from qscale.numerics.formats import (
    HUGE,
    TINY,
    Format,
    Integer,
    Ternary,
    nan_unless,
    round_to_integer,
)
from qscale.numerics.groups import Axes, is_known

State = dict[str, Array]
"""What a rule measures or stores, by name: one value for each group."""


class Grid(NamedTuple):
    """The part of a format that a quantizer uses: the levels from `low` to `high`.

    If it is `covering`, a rule that rounds its scale or zero point must leave no value outside.
    Clipping is a bias, which stochastic rounding and the backward pass cannot have.
    """

    format: Format
    low: float
    high: float
    covering: bool


class Scale(NamedTuple):
    """value = (code - zero_point) * step * tensor. None leaves a term out."""

    step: Array | None
    zero_point: Array | None = None
    tensor: Array | None = None


def require_positive(name: str, value: object, most: float = HUGE) -> None:
    """Raises unless `value` is a number in (0, most]."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if not 0 < float(value) <= most:
        bound = "finite" if most == HUGE else f"at most {most}"
        raise ValueError(f"{name} must be positive and {bound}, got {value!r}.")


def step_for(size: Array, steps: float | Array) -> Array:
    """size / steps: 0 only for size 0, and NaN if size is not finite.

    An all-zero group has step 0, so folding it into a cotangent cannot widen that one's range.
    """
    step = jnp.where(size > 0, jnp.clip(size / steps, TINY, HUGE), 0)
    return nan_unless(size <= HUGE, step)


class ScaleRule(abc.ABC):
    """Chooses scales. To add a rule, subclass this as a frozen dataclass and write `measure`.

    Attributes:
        measured: Whether the scale comes from the very array that it scales.
        collection: The Flax collection that stores the state, if any does.
        narrow: Whether signed integers give up their lowest level, to be symmetric.
        step_dtype: The dtype in which a `QArray` holds the steps.
    """

    measured: ClassVar[bool] = True
    collection: ClassVar[str | None] = None
    narrow: ClassVar[bool] = True
    step_dtype: ClassVar[DTypeLike] = jnp.float32

    def check(self, format: Format) -> None:
        """Raises a ValueError if the rule makes no sense for `format`."""
        self._require(format, format.high < 2**16, "formats whose range needs a scale")

    def _require(self, format: Format, condition: bool, which: str) -> None:
        if not condition:
            raise ValueError(f"scale={self!r} is only for {which}, not for {format.name!r}.")

    @abc.abstractmethod
    def measure(self, x: Array, axes: Axes, grid: Grid) -> State:
        """Reduces float32 `x` over `axes`, keeping them. `scale` gets the result."""

    def scale(self, state: State, grid: Grid) -> Scale:
        """By default, `state["range"]` is what the largest code stands for."""
        return Scale(step_for(state["range"], grid.high))

    def clips(self, grid: Grid) -> bool:
        """Whether a finite value can fall outside the grid."""
        return True

    def bounds(self, state: State, grid: Grid) -> tuple[float | Array, float | Array]:
        """The lowest and highest code."""
        return grid.low, grid.high

    def inside(self, x: Array, v: Array, state: State, grid: Grid) -> Array | None:
        """Where the gradient passes, given v = x / step. None: where v rounds into the grid."""
        return None


@dataclasses.dataclass(frozen=True)
class Fixed(ScaleRule):
    """A constant scale."""

    value: float
    measured = False

    def __post_init__(self) -> None:
        require_positive("A fixed scale", self.value)
        if self.value < TINY:
            raise ValueError(f"A fixed scale must be at least {TINY:.3g}, got {self.value!r}.")

    def check(self, format: Format) -> None:
        self._require(format, format.bits < 32 or self.value == 1, "formats that round")

    def measure(self, x: Array, axes: Axes, grid: Grid) -> State:
        return {}

    def scale(self, state: State, grid: Grid) -> Scale:
        return Scale(None if self.value == 1 else jnp.float32(self.value))

    def clips(self, grid: Grid) -> bool:
        return grid.format.bits < 32


@dataclasses.dataclass(frozen=True)
class AbsMax(ScaleRule):
    """The largest code stands for max|x|."""

    def measure(self, x: Array, axes: Axes, grid: Grid) -> State:
        return {"range": reductions.absmax(x, axes)}

    def clips(self, grid: Grid) -> bool:
        return grid.low == 0


def _one_if_positive(x: Array) -> Array:
    return (x > 0).astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class MinMax(ScaleRule):
    """The codes span [min(x, 0), max(x, 0)], with an integer zero point."""

    narrow = False

    def check(self, format: Format) -> None:
        whole = isinstance(format, Integer) and not isinstance(format, Ternary)
        self._require(format, whole, "the int and uint formats")

    def measure(self, x: Array, axes: Axes, grid: Grid) -> State:
        below, above = reductions.extent(x, axes)
        return {"below": below, "above": above}

    def scale(self, state: State, grid: Grid) -> Scale:
        below, above, steps = state["below"], state["above"], grid.high - grid.low
        # In halves, since the width of a finite range can overflow.
        width, larger = below + above, jnp.maximum(below, above)
        is_finite = width <= HUGE
        never_zero = jnp.maximum(width / 2, jnp.minimum(larger, TINY))
        half = jnp.where(is_finite, never_zero, larger)
        step = step_for(half, steps / 2)
        zero = round_to_integer(below / jnp.maximum(step, TINY))
        if grid.covering and steps > 1:
            # Rounding the zero point shifts the grid. Widen it, as clipping an end is a bias.
            zero = jnp.clip(zero, _one_if_positive(below), steps - _one_if_positive(above))
            reaches_below = below / jnp.maximum(zero, 1)
            reaches_above = above / jnp.maximum(steps - zero, 1)
            step = jnp.maximum(step, jnp.maximum(reaches_below, reaches_above))
        zero = jnp.where(zero > 0, jnp.minimum(zero, steps), 0)  # Unlike a clip, it drops NaN.
        return Scale(step, zero + grid.low)

    def clips(self, grid: Grid) -> bool:
        return False


@dataclasses.dataclass(frozen=True)
class AbsMean(ScaleRule):
    """The largest code stands for mean|x|, as in XNOR-Net and BitNet."""

    def check(self, format: Format) -> None:
        self._require(format, format.name in ("binary", "ternary", "int2"), "binary, ternary, int2")

    def measure(self, x: Array, axes: Axes, grid: Grid) -> State:
        return {"range": reductions.power_mean(x, axes, 1)}


def _neighbours(x: Array, axes: Axes, rank: int) -> tuple[Array, Array]:
    """The values at `rank` and after it, were non-negative `x` sorted. The last is its own next.

    It finds the bits by counting, from the top. A sort is slower, and moves a sharded array.
    """

    def count(condition: Array) -> Array:
        return condition.sum(axes, jnp.int32, keepdims=True)

    def step(place: Array, found: Array) -> Array:
        trial = found | (jnp.int32(2**30) >> place)
        return jnp.where(count(bits < trial) <= rank, trial, found)

    bits = lax.bitcast_convert_type(x, jnp.int32)
    found = lax.fori_loop(jnp.int32(0), jnp.int32(31), step, 0 * count(bits < 0))
    value = lax.bitcast_convert_type(found, jnp.float32)
    larger = jnp.where(bits > found, x, HUGE).min(axes, keepdims=True)
    is_own_next = (count(bits <= found) > rank + 1) | (count(bits > found) == 0)
    return value, jnp.where(is_own_next, value, larger)


@dataclasses.dataclass(frozen=True)
class Percentile(ScaleRule):
    """The largest code stands for the `p`-th percentile of |x|, linearly interpolated."""

    p: float

    def __post_init__(self) -> None:
        require_positive("Percentile's p", self.p, most=100)

    def measure(self, x: Array, axes: Axes, grid: Grid) -> State:
        count = math.prod(x.shape[a] for a in axes)
        if not is_known(count):
            raise ValueError(
                f"{self} cannot rank a group of the symbolic size {count}. Use another scale, a "
                "granularity whose groups have a fixed size, or export with fixed sizes."
            )
        place = (count - 1) * self.p / 100
        below, above = _neighbours(jnp.abs(x), axes, int(place))
        value = below + (above - below) * (place % 1)
        return {"range": nan_unless(reductions.absmax(x, axes) <= HUGE, value)}


@dataclasses.dataclass(frozen=True)
class Sigma(ScaleRule):
    """The largest code stands for `k` times the RMS of x."""

    k: float

    def __post_init__(self) -> None:
        require_positive("Sigma's k", self.k)

    def measure(self, x: Array, axes: Axes, grid: Grid) -> State:
        return {"rms": reductions.power_mean(x, axes, 2)}

    def scale(self, state: State, grid: Grid) -> Scale:
        return Scale(step_for(state["rms"], grid.high / self.k))


RULES: dict[str, ScaleRule] = {"absmax": AbsMax(), "minmax": MinMax(), "absmean": AbsMean()}


def default_rule(format: Format) -> ScaleRule:
    """The rule that `format` takes if none is named."""
    if format.name == "binary" or (format.holds_nan and format.bits >= 16):
        return Fixed(1.0)
    if format.name in ("ternary", "int2"):
        return AbsMean()
    return MinMax() if format.low == 0 else AbsMax()
