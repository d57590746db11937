"""The arithmetic of factors, and the primitive that applies them."""

import functools
import math
import numbers
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from qscale.numerics import formats
from qscale.numerics.groups import is_known
from qscale.ops.quantize import as_float
from qscale.ops.sharding import vary_like

Factor = float | Array | None

# The one factor that replaces the forward one (the first) and those of the inputs' gradients.
_SHARED: dict[str, Callable[..., float]] = {
    "forward": lambda forward, *backward: forward,
    "backward": lambda forward, *backward: statistics.geometric_mean(backward),
    "both": lambda *factors: statistics.geometric_mean(factors),
    "both_arithmetic": lambda *factors: statistics.fmean(f**-2 for f in factors) ** -0.5,
    "both_min": lambda *factors: min(factors),
}
_MODES = (*_SHARED, "separate")


def check_scale_for(scale_for: str) -> None:
    """Raises unless `scale_for` is one of the six modes."""
    if scale_for not in _MODES:
        raise ValueError(f"Unknown scale_for {scale_for!r}. Choose from {', '.join(_MODES)}.")


def constrain(scale_for: str, *factors: float) -> tuple[float, ...]:
    """The forward factor and one for each input's gradient, from the unconstrained ones."""
    check_scale_for(scale_for)
    return factors if scale_for == "separate" else (_SHARED[scale_for](*factors),) * len(factors)


def inverse(count: float, power: float = 1.0) -> float:
    """count ** -power. An empty sum is zero whatever multiplies it, so its factor is 1."""
    return float(count or 1) ** -power


def mean_over(count: Any) -> Any:
    """The factor that turns a sum of `count` terms into a mean. A batch's may be symbolic."""
    return inverse(count) if is_known(count) else 1 / jnp.maximum(jnp.asarray(count, float), 1)


def blend(mult: float, knee: float, gentle: float, sharp: float) -> float:
    """u-µP's fitted factor: `gentle` for a small `mult`, and `sharp` for a large one."""
    weight = mult**2 / (mult**2 + knee)
    return gentle ** (1 - weight) * sharp**weight


def check_positive(name: str, value: Any) -> None:
    """Raises unless `value` is a positive number that is known while tracing."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}.")


def widen(x: ArrayLike) -> Array:
    """`x` in at least float32, where factors are applied and sums are taken."""
    return formats.widen(as_float(x))


def _times(x: Array, factor: Factor) -> Array:
    if factor is None:
        return x
    wide = widen(x)
    if isinstance(factor, float):
        mantissa, exponent = math.frexp(factor)
        if abs(exponent) >= -jnp.finfo(wide.dtype).minexp:  # Not even the wide dtype holds it.
            return jnp.ldexp(wide * mantissa, exponent).astype(x.dtype)
    return (wide * factor).astype(x.dtype)


def _as_factor(name: str, factor: Any) -> Factor:
    if factor is None or isinstance(factor, jax.core.Tracer) and not factor.shape:
        return factor
    if isinstance(factor, str) or jnp.ndim(factor):
        raise TypeError(f"{name} must be one number or None, got {factor!r}.")
    return None if float(factor) == 1 else float(factor)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scale(constants: tuple[Factor, ...], x: Array, traced: tuple[Factor, ...]) -> Array:
    return _times(_times(x, constants[0]), traced[0])


def _scale_forward(constants: Any, x: Array, traced: Any) -> tuple[Array, Factor]:
    return _scale(constants, x, traced), traced[1]


def _scale_backward(constants: Any, traced: Factor, cotangent: Array) -> tuple[Array, None]:
    return _times(_times(cotangent, constants[1]), traced), None


_scale.defvjp(_scale_forward, _scale_backward)


def scaling(forward: Factor = None, backward: Factor = None) -> Callable[[ArrayLike], Array]:
    """A function that multiplies its input by `forward`, and its cotangent by `backward`.

    `backward` replaces `forward` in the gradient: it does not multiply it. None stands for 1. A
    factor may be a traced scalar, which gets no gradient, and may lie outside the input's dtype.

        jax.value_and_grad(scaling(2.0, 3.0))(1.0)  # 2.0, 3.0
    """
    factors = _as_factor("forward", forward), _as_factor("backward", backward)
    # Numbers stay constants, which XLA folds into their neighbours.
    constants = tuple(f if isinstance(f, float) else None for f in factors)
    traced = tuple(None if isinstance(f, float) else f for f in factors)
    return lambda x: _scale(constants, vary_like(as_float(x), traced), traced)
