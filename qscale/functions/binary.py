"""Functions with two levels. A NaN stays a NaN."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from qscale.numerics import formats, reductions
from qscale.numerics.estimators import ApproxSign, SwishSign
from qscale.numerics.groups import Groups
from qscale.numerics.scales import require_positive
from qscale.numerics.tangents import pass_where, scale_tangent, with_value
from qscale.ops import backend
from qscale.ops.quantize import as_float


def straight_through(x: Array, clip: float | None) -> Array:
    """`x`, with a gradient where |x| ≤ clip, or everywhere if `clip` is None."""
    if clip is None:
        return x
    require_positive("clip", clip, most=math.inf)
    return pass_where(x, jnp.abs(x.astype(jnp.float32)) <= clip)


@functools.partial(jax.jit, static_argnames="implementation")
def sign(x: ArrayLike, *, implementation: str = "auto") -> Array:
    """-1 for x < 0 and +1 for x ≥ 0, with gradient 0. It takes signed integers too."""
    backend.check_implementation(implementation)
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating) and not jnp.issubdtype(x.dtype, jnp.signedinteger):
        raise TypeError(f"sign needs a dtype that holds -1 and +1, got {x.dtype}.")
    return backend.pointwise(formats.sign, lax.stop_gradient(x), implementation)


@functools.partial(jax.jit, static_argnames=("clip", "implementation"))
def ste_sign(x: ArrayLike, clip: float | None = 1.0, *, implementation: str = "auto") -> Array:
    """`sign`, with gradient 1 where |x| ≤ clip (Hubara et al. 2016)."""
    x = as_float(x)
    return with_value(straight_through(x, clip), sign(x, implementation=implementation))


@jax.jit
def approx_sign(x: ArrayLike) -> Array:
    """`sign`, with gradient 2(1 - |x|) where |x| ≤ 1 (Liu et al. 2018)."""
    x = as_float(x)
    return with_value(ApproxSign().route(x), sign(x))


@functools.partial(jax.jit, static_argnames="beta")
def swish_sign(x: ArrayLike, beta: float = 5.0) -> Array:
    """`sign`, with the gradient of the SignSwish function (Darabi et al. 2018)."""
    x = as_float(x)
    return with_value(SwishSign(beta).route(x), sign(x))


@functools.partial(jax.jit, static_argnames="clip")
def magnitude_aware_sign(x: ArrayLike, clip: float | None = 1.0) -> Array:
    """`ste_sign` times mean|x| over all axes but the last, held constant (Liu et al. 2018)."""
    x = as_float(x)
    channels = Groups(x.shape, tuple(range(x.ndim - 1)))
    mean = functools.partial(reductions.power_mean, power=1)
    size = channels.reduce(mean, lax.stop_gradient(x).astype(jnp.float32))
    return with_value(
        scale_tangent(straight_through(x, clip), size), size.astype(x.dtype) * sign(x)
    )


@jax.jit
def heaviside(x: ArrayLike) -> Array:
    """1 for x > 0 and 0 for x ≤ 0, with gradient 0."""
    x = lax.stop_gradient(jnp.asarray(x))
    return jnp.where(jnp.isnan(x), x, (x > 0).astype(x.dtype))


@functools.partial(jax.jit, static_argnames="clip")
def ste_heaviside(x: ArrayLike, clip: float | None = 1.0) -> Array:
    """`heaviside`, with gradient 1 where |x| ≤ clip."""
    x = as_float(x)
    return with_value(straight_through(x, clip), heaviside(x))
