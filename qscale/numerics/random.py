"""Random numbers from a hash of (seed, element index).

`jax.random.uniform` is hoisted out of fusions, which doubles a step's memory, and does not lower
in a Pallas kernel. A counter hash fuses, shards, and gives the same bits everywhere.
"""

import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qscale.numerics.groups import is_known

Seed = tuple[Array, Array]
"""Two uint32 scalars."""

# The multipliers of Chris Wellons's "lowbias32" integer hash.
_FIRST, _SECOND = np.uint32(0x7FEB352D), np.uint32(0x846CA68B)


def _mix(x: Array, salt: Array | np.uint32) -> Array:
    x = (x ^ (x >> 16)) * _FIRST
    return (x ^ (x >> 15) ^ salt) * _SECOND


def text_salt(text: str) -> np.uint32:
    """A number for `text` that is the same in every process."""
    return np.uint32(zlib.crc32(text.encode()))


def make_seed(key: Array, purpose: str) -> Seed:
    """A seed from a typed or raw JAX key. Different purposes give independent seeds."""
    data = jax.random.key_data(key)
    if data.ndim != 1:
        raise ValueError(f"Expected one random key, got an array of shape {data.shape[:-1]}.")
    first, second = jnp.uint32(text_salt(purpose)), jnp.uint32(_FIRST)
    for word in data:
        first = _mix(first + word, second)
        second = _mix(second + word, first)
    return _mix(first, second), second


def index_terms(shape: tuple[int, ...]) -> tuple[Array, ...]:
    """For each axis, its share of `element_index`, in an array that broadcasts to `shape`."""

    def term(axis: int) -> Array:
        line = [n if a == axis else 1 for a, n in enumerate(shape)]
        after = math.prod(shape[axis + 1 :])
        stride = np.uint32(after % 2**32) if is_known(after) else jnp.asarray(after, jnp.uint32)
        return lax.broadcasted_iota(jnp.uint32, line, axis) * stride

    return tuple(map(term, range(len(shape))))


def element_index(shape: tuple[int, ...]) -> Array:
    """Each element's row-major position, modulo 2³²."""
    return sum(index_terms(shape), jnp.zeros(shape, jnp.uint32))


def uniform(seed: Seed, index: Array) -> Array:
    """A float32 in [0, 1) for each uint32 in `index`."""
    mantissa = _mix(index + seed[0], seed[1]) >> 9
    return lax.bitcast_convert_type(mantissa | np.uint32(0x3F800000), jnp.float32) - 1
