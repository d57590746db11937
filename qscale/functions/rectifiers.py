"""Functions that zero part of their input. The sharp ones keep one bit an element for gradients."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from qscale.numerics.formats import widen
from qscale.numerics.tangents import pass_where, with_value
from qscale.ops.quantize import as_float


@jax.jit
def relu(x: ArrayLike) -> Array:
    """`nn.relu`'s values and gradient, keeping one bit an element for the backward pass."""
    x = jnp.asarray(x)
    return with_value(pass_where(x, x > 0), jnp.maximum(lax.stop_gradient(x), 0))


def _dead_zone(x: Array, lower: float, upper: float) -> Array:
    if not lower <= upper:
        raise ValueError(f"lower must be at most upper, got {lower!r} and {upper!r}.")
    wide = widen(x)
    return (wide >= lower) & (wide <= upper)


@functools.partial(jax.jit, static_argnames=("lower", "upper"))
def hardshrink(x: ArrayLike, lower: float = -0.5, upper: float = 0.5) -> Array:
    """0 on [lower, upper], and x outside it."""
    x = as_float(x)
    dead = _dead_zone(x, lower, upper)
    return with_value(pass_where(x, ~dead), jnp.where(dead, 0, x))


@functools.partial(jax.jit, static_argnames=("lower", "upper"))
def softshrink(x: ArrayLike, lower: float = -0.5, upper: float = 0.5) -> Array:
    """0 on [lower, upper], and outside it the distance from that interval, with its sign."""
    x = as_float(x)
    wide = widen(x)
    shrunk = (wide - jnp.clip(wide, lower, upper)).astype(x.dtype)
    return with_value(pass_where(x, ~_dead_zone(x, lower, upper)), shrunk)


@jax.jit
def tanhshrink(x: ArrayLike) -> Array:
    """x - tanh(x)."""
    x = as_float(x)
    wide = widen(x)
    return (wide - jnp.tanh(wide)).astype(x.dtype)
