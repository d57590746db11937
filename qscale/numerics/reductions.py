"""Reductions that never lose a NaN and never overflow. All keep the reduced axes.

Over no axes, `absmax` and `extent` are elementwise, which is how kernel bodies use them.
"""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from qscale import compat
from qscale.numerics.formats import TINY, nan_unless
from qscale.numerics.groups import Axes, ceil_divide


def _restore_nan(result: Array, x: Array, axes: Axes) -> Array:
    if not compat.CPU_MAX_DROPS_NAN:
        return result

    def restored() -> Array:
        # A sum is the one other reduction that reads x without making a copy of it.
        return nan_unless((x * x).sum(axes, keepdims=True) >= 0, result)

    return lax.platform_dependent(cpu=restored, default=lambda: result)


def _block_absmax(x: Array, axis: int) -> Array:
    """On the CPU a float `max` is slow on short rows, and an integer one fuses up to 32 elements.

    Without their signs, floats are in the order of their bits, with NaN last.
    """
    bits = lax.bitcast_convert_type(x, jnp.int32)
    parts = jnp.split(bits, ceil_divide(x.shape[axis], 32), axis)
    largest = [(part & 0x7FFFFFFF).max(axis, keepdims=True) for part in parts]
    return lax.bitcast_convert_type(functools.reduce(jnp.maximum, largest), jnp.float32)


def absmax(x: Array, axes: Axes) -> Array:
    """max|x|."""
    if not axes:
        return jnp.abs(x)
    if len(axes) == 1 and x.dtype == jnp.float32 and x.shape[axes[0]] in (16, 32, 64):
        return _block_absmax(x, axes[0])
    return _restore_nan(jnp.abs(x).max(axes, keepdims=True), x, axes)


def extent(x: Array, axes: Axes) -> tuple[Array, Array]:
    """How far x reaches below zero and above it. A NaN shows in the second."""
    if not axes:
        return jnp.maximum(-x, 0), jnp.maximum(x, 0)
    below, above = -x.min(axes, keepdims=True), x.max(axes, keepdims=True)
    return jnp.maximum(below, 0), _restore_nan(jnp.maximum(above, 0), x, axes)


def power_mean(x: Array, axes: Axes, power: int) -> Array:
    """mean|x| for power 1, and the RMS for power 2."""
    unit = jnp.clip(absmax(x, axes), TINY, 1 / TINY)
    count = math.prod(x.shape[a] for a in axes)
    mean = (jnp.abs(x / unit) ** power).sum(axes, keepdims=True) / count
    return unit * (mean if power == 1 else jnp.sqrt(mean))
