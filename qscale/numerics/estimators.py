"""Gradient estimators: what stands in for the derivative of rounding."""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qscale.numerics.formats import Binary, Format, Integer, widen
from qscale.numerics.scales import require_positive
from qscale.numerics.tangents import mask_tangent, scale_tangent


class Rounded(NamedTuple):
    """What an estimator may look at.

    Attributes:
        scaled: x / scale, in float32.
        levels: The levels that it was rounded to.
        mask: Packed bits, set where it was in range. None if it always is, or if not asked for.
    """

    scaled: Array
    levels: Array
    mask: Array | None


class Estimator:
    """To add an estimator, subclass this as a frozen dataclass and write `slope`.

    Attributes:
        masked: Whether the gradient stops where the value was clipped.
    """

    masked: ClassVar[bool] = False

    def check(self, format: Format) -> None:
        """Raises a ValueError if the estimator makes no sense for `format`."""

    def slope(self, x: Array) -> Array | None:
        """The derivative at float32 `x`. None stands for 1."""
        return None

    def route(self, x: Array, rounded: Rounded | None = None) -> Array:
        """`x`, with the estimator's gradient. Override this for a rule that is not a slope."""
        if rounded is not None and rounded.mask is not None:
            x = mask_tangent(x, rounded.mask)
        slope = self.slope(x.astype(jnp.float32))
        return x if slope is None else scale_tangent(x, slope)


@dataclasses.dataclass(frozen=True)
class Identity(Estimator):
    """The gradient passes everywhere."""


@dataclasses.dataclass(frozen=True)
class Clipped(Estimator):
    """The gradient passes where the rounded value is in range; for binary, where |x| ≤ 1."""

    masked = True


class _SignEstimator(Estimator):
    def check(self, format: Format) -> None:
        if not isinstance(format, Binary):
            raise ValueError(f"estimator={self!r} is only for 'binary', not for {format.name!r}.")


@dataclasses.dataclass(frozen=True)
class ApproxSign(_SignEstimator):
    """The triangle of Bi-Real Net (Liu et al. 2018): 2(1 - |x|) on [-1, 1]."""

    def slope(self, x: Array) -> Array:
        return jnp.where(jnp.abs(x) <= 1, 2 * (1 - jnp.abs(x)), 0)


@dataclasses.dataclass(frozen=True)
class SwishSign(_SignEstimator):
    """The derivative of the SignSwish of BNN+ (Darabi et al. 2018)."""

    beta: float = 5.0

    def __post_init__(self) -> None:
        require_positive("SwishSign's beta", self.beta)

    def slope(self, x: Array) -> Array:
        # By |u| = 40 the slope is under 1e-15. Stopping there keeps all derivatives finite.
        far = jnp.abs(self.beta * x) > 40
        u = jnp.where(far, 0, self.beta * x)
        return jnp.where(far, 0, self.beta * (2 - u * jnp.tanh(u / 2)) / (1 + jnp.cosh(u)))


@jax.custom_vjp
def _lean(x: Array, error: Array) -> Array:
    return x


def _lean_backward(error: Array, cotangent: Array) -> tuple[Array, None]:
    wide = widen(cotangent)
    return (wide + jnp.abs(wide) * error.astype(wide.dtype)).astype(cotangent.dtype), None


_lean.defvjp(lambda x, error: (x, error), _lean_backward)


@dataclasses.dataclass(frozen=True)
class Ewgs(Estimator):
    """Element-wise gradient scaling (Lee et al. 2021): g(1 + delta · sgn(g) · rounding error).

    The error is in units of the scale, and the gradient stops where `"clipped"` stops it. The
    rule is not linear in g, so it exists in reverse mode only.
    """

    delta: float = 0.2
    masked = True

    def __post_init__(self) -> None:
        if not 0 <= self.delta < math.inf:
            raise ValueError(f"Ewgs's delta must be finite and at least 0, got {self.delta!r}.")

    def check(self, format: Format) -> None:
        if not isinstance(format, Integer | Binary):
            raise ValueError(f"Ewgs needs evenly spaced levels, which {format.name!r} lacks.")

    def route(self, x: Array, rounded: Rounded | None = None) -> Array:
        assert rounded is not None
        error = rounded.scaled - rounded.levels.astype(jnp.float32)
        error = jnp.nan_to_num(jnp.clip(error, -1, 1))
        return super().route(_lean(x, self.delta * error), rounded)


ESTIMATORS: dict[str, Estimator] = {
    "clipped": Clipped(),
    "identity": Identity(),
    "approx_sign": ApproxSign(),
}
