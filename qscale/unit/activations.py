"""Nonlinearities and dropout, with the factors of u-µP (arXiv 2407.17465).

`mult` sharpens a nonlinearity, and the factors follow it. All work in float32 and keep x's dtype.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from qscale.ops.quantize import as_float
from qscale.unit.factors import blend, check_positive, constrain, scaling, widen

# What restores a ReLU's standard deviation, and the RMS of its gradient.
_RELU_FORWARD, _RELU_BACKWARD = math.sqrt(2 / (1 - 1 / math.pi)), math.sqrt(2)


# The backward pass keeps the inputs, not float32 intermediates, which nn.scan would stack.
_keeping_inputs = functools.partial(jax.checkpoint, prevent_cse=False)


def _scaled(
    function: Callable[[Array], Array], x: ArrayLike, scale_for: str, *factors: float
) -> Array:
    forward, backward = constrain(scale_for, *factors)

    @_keeping_inputs
    def scaled(x: Array) -> Array:
        return scaling(forward)(function(scaling(backward=backward)(widen(x)))).astype(x.dtype)

    return scaled(as_float(x))


@functools.partial(jax.jit, static_argnames=("mult", "approximate", "scale_for"))
def gelu(
    x: ArrayLike, mult: float = 1.0, approximate: bool = False, scale_for: str = "forward"
) -> Array:
    """`gelu(mult * x) / mult`, scaled. `approximate` picks the tanh form."""
    check_positive("mult", mult)
    factors = blend(mult, 0.25, 2, _RELU_FORWARD), blend(mult, 0.25, 2, _RELU_BACKWARD)
    return _scaled(lambda x: jax.nn.gelu(mult * x, approximate) / mult, x, scale_for, *factors)


def _silu(x: Array, mult: float) -> Array:
    return x * lax.logistic(mult * x)


@functools.partial(jax.jit, static_argnames=("mult", "scale_for"))
def silu(x: ArrayLike, mult: float = 1.0, scale_for: str = "forward") -> Array:
    """`x * sigmoid(mult * x)`, scaled."""
    check_positive("mult", mult)
    factors = blend(mult, 0.25, 2, _RELU_FORWARD), blend(mult, 1, 2, _RELU_BACKWARD)
    return _scaled(lambda x: _silu(x, mult), x, scale_for, *factors)


@functools.partial(jax.jit, static_argnames="mult")
def silu_glu(x: ArrayLike, gate: ArrayLike, mult: float = 1.0) -> Array:
    """`x * gate * sigmoid(mult * gate)`, scaled. One factor suits both passes."""
    check_positive("mult", mult)

    @_keeping_inputs
    def scaled(x: Array, gate: Array) -> Array:
        y = widen(x) * _silu(widen(gate), mult) * blend(mult, 1, 2, _RELU_BACKWARD)
        return y.astype(jnp.result_type(x, gate))

    return scaled(as_float(x), as_float(gate))


@functools.partial(jax.jit, static_argnames=("axis", "mult", "scale_for"))
def softmax(x: ArrayLike, axis: int = -1, mult: float = 1.0, scale_for: str = "forward") -> Array:
    """`softmax(mult * x)`, scaled so that its entries are near 1: they no longer sum to 1."""
    check_positive("mult", mult)
    x = as_float(x)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis {axis} is out of range for x of rank {x.ndim}, shape {x.shape}.")
    n = max(x.shape[axis], 1)
    factors = (blend(mult, 4, size, math.sqrt(size)) for size in (n, n / mult))
    return _scaled(lambda x: jax.nn.softmax(mult * x, axis), x, scale_for, *factors)


@functools.partial(jax.jit, static_argnames=("rate", "deterministic"))
def dropout(
    x: ArrayLike, rate: float, key: Array | None = None, *, deterministic: bool = False
) -> Array:
    """Zeroes a share `rate` of x and keeps its RMS. If `deterministic`, it is the identity."""
    if not 0 <= rate <= 1:
        raise ValueError(f"The dropout rate must be from 0 to 1, got {rate!r}.")
    x = as_float(x)
    if deterministic or rate == 0:
        return x
    if key is None:
        raise ValueError(f"Dropout at rate {rate} needs a random key, or deterministic=True.")
    kept = jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), widen(x), 0)
    return (kept * (1 - rate or 1) ** -0.5).astype(x.dtype)
