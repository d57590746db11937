"""Scale rules with state: a running range, and ranges that training learns.

For these rules `measure` gives the state to start from, and `qscale.calibrate` stores it.
"""

import abc
import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qscale.numerics import reductions
from qscale.numerics.formats import HUGE, TINY, Format, Integer, round_to_integer
from qscale.numerics.groups import Axes
from qscale.numerics.scales import AbsMean, Grid, Scale, ScaleRule, State, default_rule, step_for
from qscale.numerics.tangents import with_value


class StoredRule(ScaleRule):
    """A rule whose state outlives a call."""

    measured = False

    @abc.abstractmethod
    def names(self, grid: Grid) -> tuple[str, ...]:
        """The entries of the state."""

    def pools_by_max(self, grid: Grid) -> bool:
        """Whether measurements of several batches or devices pool by maximum, or else by mean."""
        return True

    def unless_diverged(self, old: Array, new: Array, pooled: Array) -> Array:
        """`pooled`, or the finite one of the two. A bad batch must not spoil a scale for good."""
        return jnp.where(jnp.isfinite(new), jnp.where(jnp.isfinite(old), pooled, new), old)

    def constrain(self, state: State, grid: Grid) -> State:
        """The state as it is used. An optimizer may have driven the stored one anywhere."""
        return state


@dataclasses.dataclass(frozen=True)
class Ema(StoredRule):
    """A running mean of the range that the format's default rule measures.

    A call uses the stored range and updates it afterwards, so no output depends on its batch.
    """

    decay: float = 0.99
    collection = "quant"

    def __post_init__(self) -> None:
        if not 0 <= self.decay <= 1:
            raise ValueError(f"Ema's decay must be in [0, 1], got {self.decay!r}.")

    def check(self, format: Format) -> None:
        self._require(format, default_rule(format).measured, "formats with a measured default")

    def names(self, grid: Grid) -> tuple[str, ...]:
        return ("below", "above") if grid.low == 0 else ("range",)

    def pools_by_max(self, grid: Grid) -> bool:
        return not isinstance(default_rule(grid.format), AbsMean)

    def measure(self, x: Array, axes: Axes, grid: Grid) -> State:
        return default_rule(grid.format).measure(x, axes, grid)

    def scale(self, state: State, grid: Grid) -> Scale:
        return default_rule(grid.format).scale(state, grid)

    def update(self, old: Array, new: Array) -> Array:
        """One step of the mean."""
        return self.unless_diverged(old, new, self.decay * old + (1 - self.decay) * new)


def _or_guess(size: Array) -> Array:
    """A start for a group of zeros, such as a zero-initialized kernel. At 0 it could not learn."""
    return jnp.where(size == 0, 2.0**-5, size)


def positive(value: Array) -> Array:
    """max(|value|, tiny), with a gradient that never stops."""
    magnitude = jnp.abs(value)
    return with_value(magnitude, jnp.clip(magnitude, TINY, HUGE))


class LearnedRule(StoredRule):
    """A rule whose state is parameters."""

    collection = "params"

    def check(self, format: Format) -> None:
        self._require(format, isinstance(format, Integer), "integer formats")

    def constrain(self, state: State, grid: Grid) -> State:
        return {name: positive(value) for name, value in state.items()}

    @abc.abstractmethod
    def partials(self, x: Array, v: Array, state: State, grid: Grid, count: int) -> State:
        """∂y/∂state for each element. `count` elements of one example share a state."""


_SHARES_AN_OCTAVE, _OCTAVES = 6, 6
_FINE_GRID = 63  # The largest level of int7 and uint6.


def _share_of_least_error(v: Array, axes: Axes, grid: Grid) -> Array:
    """For `v` that just fits the grid, the step of at most 1 that rounds it best."""
    v = jnp.maximum(v, grid.low)  # No step helps a negative value in an unsigned format.

    def error(share: Array) -> Array:
        levels = round_to_integer(jnp.clip(v / share, grid.low, grid.high))
        return jnp.square(levels * share - v).sum(axes, keepdims=True)

    def try_next(best: tuple[Array, Array], share: Array) -> tuple[tuple[Array, Array], None]:
        (least, found), trial = best, error(share)
        return (jnp.minimum(least, trial), jnp.where(trial < least, share, found)), None

    shares = 2 ** (-np.arange(1, _SHARES_AN_OCTAVE * _OCTAVES + 1) / _SHARES_AN_OCTAVE)
    first = error(jnp.float32(1))
    (_, best_share), _ = lax.scan(try_next, (first, jnp.ones_like(first)), jnp.float32(shares))
    return best_share


@dataclasses.dataclass(frozen=True)
class Lsq(LearnedRule):
    """Learned step size (Esser et al. 2020).

    It starts at the step of least squared error. The paper's 2 mean|x| / √high suits 2 to 4 bits,
    and leaves most of the codes unused at 8.
    """

    narrow = False

    def names(self, grid: Grid) -> tuple[str, ...]:
        return ("step",)

    def pools_by_max(self, grid: Grid) -> bool:
        # A fine grid's best step hardly clips, so a mean of several would clip the wider batches.
        return grid.high >= _FINE_GRID

    def measure(self, x: Array, axes: Axes, grid: Grid) -> State:
        below, above = reductions.extent(x, axes)
        reach = jnp.maximum(above, below * (grid.high / -grid.low) if grid.low else 0)
        widest = step_for(_or_guess(reach), grid.high)
        return {"step": widest * _share_of_least_error(x / widest, axes, grid)}

    def scale(self, state: State, grid: Grid) -> Scale:
        return Scale(state["step"])

    def inside(self, x: Array, v: Array, state: State, grid: Grid) -> Array:
        return (grid.low < v) & (v < grid.high)

    def partials(self, x: Array, v: Array, state: State, grid: Grid, count: int) -> State:
        level = round_to_integer(jnp.clip(v, grid.low, grid.high))
        slope = jnp.where(self.inside(x, v, state, grid), level - v, level)
        terms = jnp.maximum(jnp.asarray(count, jnp.float32), 1)  # `count` may be symbolic.
        return {"step": slope / jnp.sqrt(terms * grid.high)}


@dataclasses.dataclass(frozen=True)
class Pact(LearnedRule):
    """A learned upper clip for unsigned formats (Choi et al. 2018). Give it weight decay."""

    def check(self, format: Format) -> None:
        self._require(format, format.low == 0, "the uint formats")

    def names(self, grid: Grid) -> tuple[str, ...]:
        return ("clip",)

    def measure(self, x: Array, axes: Axes, grid: Grid) -> State:
        return {"clip": _or_guess(reductions.extent(x, axes)[1])}

    def scale(self, state: State, grid: Grid) -> Scale:
        return Scale(jnp.maximum(state["clip"] / grid.high, TINY))

    def inside(self, x: Array, v: Array, state: State, grid: Grid) -> Array:
        return (x >= 0) & (x < state["clip"])

    def partials(self, x: Array, v: Array, state: State, grid: Grid, count: int) -> State:
        return {"clip": (x >= state["clip"]).astype(jnp.float32)}


@dataclasses.dataclass(frozen=True)
class StepAndRange(LearnedRule):
    """A learned step and range, and so a learned bit width (Uhlich et al. 2020).

    The format's width is the most that a layer can take, and the width that it starts at.

    Attributes:
        min_bits: The least width that a layer can take.
        power_of_two: Whether the step is rounded to a power of two.
    """

    min_bits: int = 2
    power_of_two: bool = False

    def check(self, format: Format) -> None:
        super().check(format)
        least = 1 + (format.low < 0)
        if not isinstance(self.min_bits, int) or not least <= self.min_bits <= format.bits:
            raise ValueError(
                f"min_bits must be from {least} to {format.bits} for {format.name!r}, "
                f"got {self.min_bits!r}."
            )

    def names(self, grid: Grid) -> tuple[str, ...]:
        return ("step", "range")

    def measure(self, x: Array, axes: Axes, grid: Grid) -> State:
        largest = _or_guess(reductions.absmax(x, axes))
        return {"step": largest / grid.high, "range": largest}

    def constrain(self, state: State, grid: Grid) -> State:
        state = super().constrain(state, grid)
        step, limit = state["step"], state["range"]
        fewest = 2 ** (self.min_bits - (grid.low < 0)) - 1
        used = jnp.maximum(jnp.clip(step, limit / grid.high, limit / fewest), TINY)
        if self.power_of_two:
            used = jnp.ldexp(jnp.float32(1), jnp.round(jnp.log2(used)).astype(jnp.int32))
        return {"step": with_value(step, used), "range": limit}

    def scale(self, state: State, grid: Grid) -> Scale:
        return Scale(state["step"])

    def bounds(self, state: State, grid: Grid) -> tuple[float | Array, float | Array]:
        high = jnp.minimum(round_to_integer(state["range"] / state["step"]), grid.high)
        return (-high if grid.low < 0 else 0), high

    def inside(self, x: Array, v: Array, state: State, grid: Grid) -> Array:
        return (x >= (-state["range"] if grid.low < 0 else 0)) & (x <= state["range"])

    def partials(self, x: Array, v: Array, state: State, grid: Grid, count: int) -> State:
        limit = state["range"]
        clipped = jnp.clip(x, -limit if grid.low < 0 else 0, limit)
        scaled = clipped / state["step"]
        beyond = jnp.where(clipped == x, 0, jnp.sign(clipped))
        return {"step": round_to_integer(scaled) - scaled, "range": beyond}

    def bits(self, state: State, grid: Grid) -> Array:
        """The width that a stored state needs, with a straight-through gradient for the step.

        The range gets none. Values beyond it stop learning, so a penalty that shrank it would
        freeze most of a kernel.
        """
        state, signed = self.constrain(state, grid), int(grid.low < 0)
        ratio = lax.stop_gradient(state["range"]) / state["step"]
        high = jnp.asarray(lax.stop_gradient(self.bounds(state, grid)[1]))
        smooth = jnp.log2(with_value(ratio, high) + 1)
        whole = 32 - lax.clz(high.astype(jnp.int32))
        return with_value(smooth, jnp.maximum(whole + signed, self.min_bits).astype(jnp.float32))
