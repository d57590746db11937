"""Binary products on packed bits: a · b = length - 2 · popcount(a XOR b)."""

import itertools
import math

import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics import packing
from qscale.numerics.formats import Binary
from qscale.numerics.groups import ceil_divide, is_known
from qscale.numerics.qarray import Coded
from qscale.ops.bilinear import Pass
from qscale.ops.methods.job import Job
from qscale.ops.primitives import Conv
from qscale.ops.sharding import vary_like

# XLA vectorizes an unrolled sum of this many words, and not a reduction over them.
_UNROLL = 18


def applies(job: Job) -> bool:
    """Whether `multiply` can do the job."""
    product, a, b = job.product, job.a, job.b
    if not (job.can_loop and job.on_levels and is_known(job.length)):
        return False
    if not (isinstance(a.format, Binary) and isinstance(b.format, Binary)):
        return False
    op = product.op
    if isinstance(op, Conv):
        whole_words = a.shape[-1] % 32 == 0 and b.groups.axes == tuple(range(len(b.shape) - 1))
        return op.is_plain and whole_words and op.has_known_padding
    summed = [tensor.axes_missing_from(product.out) for tensor in (product.lhs, product.rhs)]
    return product.is_matmul and [a.groups.axes, b.groups.axes] == summed


def _differences(left: list[Array], right: Array) -> Array:
    """Σᵢ popcount(left[i][..., None] XOR right[i])."""
    leading = tuple(range(left[0].ndim))
    differing = (a[..., None] ^ jnp.expand_dims(b, leading) for a, b in zip(left, right))
    counts = [lax.population_count(words).astype(jnp.int32) for words in differing]
    return sum(counts[1:], counts[0])


def _count(left: Array, right: Array) -> Array:
    """The differing bits of words [length, ...] and [length, columns], as [..., columns]."""
    steps = ceil_divide(len(left), _UNROLL)
    if steps == 1:
        return _differences(list(left), right)
    size = ceil_divide(len(left), steps)

    def in_steps(words: Array) -> Array:
        padding = [(0, steps * size - len(words))] + [(0, 0)] * (words.ndim - 1)
        return jnp.pad(words, padding).reshape(steps, size, *words.shape[1:])

    def step(total: Array, words: tuple[Array, Array]) -> tuple[Array, None]:
        return total + _differences(list(words[0]), words[1]), None

    zeros = vary_like(jnp.zeros((*left.shape[1:], right.shape[1]), jnp.int32), left, right)
    return lax.scan(step, zeros, (in_steps(left), in_steps(right)))[0]


def _convolve(op: Conv, product: Pass, a: Coded, b: Coded) -> Array:
    taps, positions = b.shape[:-2], product.out.shape[1:-1]
    last, kernel = len(a.shape) - 1, b.pack().codes
    words = packing.pack(a.format.encode(a.levels), 1, last, jnp.uint32)
    border = [(0, 0, 0), *((low, high, 0) for low, high in op.padding), (0, 0, 0)]
    words = lax.pad(words, jnp.uint32(0), border)
    patches = []
    for tap in itertools.product(*map(range, taps)):
        window = (
            slice(t * dilation, t * dilation + (n - 1) * stride + 1, stride)
            for t, dilation, n, stride in zip(tap, op.rhs_dilation, positions, op.strides)
        )
        patches.append(words[:, *window])
    if len(kernel) <= 2 * _UNROLL:  # One fusion reads the windows where they lie.
        left = [patch[..., i] for patch in patches for i in range(patch.shape[last])]
        differing = _differences(left, kernel)
    else:
        differing = _count(jnp.moveaxis(jnp.concatenate(patches, last), last, 0), kernel)
    result = b.groups.length - 2 * differing
    if not any(low > 0 or high > 0 for low, high in op.padding):
        return result
    # A zero word stands for +1, so take away the weights that lie over the border.
    by_tap = b.levels.astype(jnp.float32).sum(-2, keepdims=True)
    inside = op(jnp.ones((1, *a.shape[1:-1], 1), jnp.float32), by_tap, jnp.float32)
    outside = by_tap.sum(range(last), keepdims=True) - inside
    return result - jnp.round(outside).astype(jnp.int32)


def multiply(job: Job) -> Array:
    """The int32 sums."""
    product, a, b = job.product, job.a, job.b
    if isinstance(product.op, Conv):
        return _convolve(product.op, product, a, b)
    left, right = a.pack().codes, b.pack().codes
    left = left.reshape(-1, left.shape[-1]).T
    differing = _count(left, right.reshape(len(right), math.prod(right.shape[1:])))
    return (a.groups.length - 2 * differing).reshape(product.out.shape)
