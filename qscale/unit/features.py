"""Ops with one parameter for each feature. Its gradient is a float32 mean over the rows."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from qscale.ops.quantize import as_float
from qscale.unit.factors import mean_over, scaling, widen


def _per_feature(
    op: Callable[[Array, Array], Array], features: ArrayLike, parameter: ArrayLike, name: str
) -> Array:
    features, parameter = as_float(features), as_float(parameter)
    if parameter.ndim != 1 or parameter.shape != features.shape[-1:]:
        raise ValueError(
            f"{name} must have rank 1, with an entry for each feature of shape {features.shape}, "
            f"got shape {parameter.shape}."
        )
    shared = scaling(backward=mean_over(math.prod(features.shape[:-1])))(widen(parameter))
    result = op(widen(features), lax.expand_dims(shared, range(features.ndim - 1)))
    return result.astype(jnp.result_type(features, parameter))


@jax.jit
def add_bias(features: ArrayLike, bias: ArrayLike) -> Array:
    """`features + bias`, for shapes `[..., F]` and `[F]`."""
    return _per_feature(jnp.add, features, bias, "bias")


@jax.jit
def multiply_scale(features: ArrayLike, scale: ArrayLike) -> Array:
    """`features * scale`, for shapes `[..., F]` and `[F]`."""
    return _per_feature(jnp.multiply, features, scale, "scale")


def _normalize(
    x: ArrayLike, scale: ArrayLike | None, bias: ArrayLike | None, epsilon: float, centre: bool
) -> Array:
    y = widen(x)
    if not y.ndim:
        raise ValueError("x must have rank 1 or more, with the features last, got a scalar.")
    if centre:
        y = y - y.mean(-1, keepdims=True)
    y = y * lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + epsilon)
    if scale is not None:
        y = multiply_scale(y, scale)
    return (y if bias is None else add_bias(y, bias)).astype(as_float(x).dtype)


@jax.jit
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    epsilon: float = 1e-5,
) -> Array:
    """Gives the last axis mean 0 and variance 1, then a gain and a bias. It keeps x's dtype."""
    return _normalize(x, scale, bias, epsilon, centre=True)


@jax.jit
def rms_norm(x: ArrayLike, scale: ArrayLike | None = None, epsilon: float = 1e-5) -> Array:
    """Gives the last axis RMS 1, then a gain. It keeps x's dtype."""
    return _normalize(x, scale, None, epsilon, centre=False)
