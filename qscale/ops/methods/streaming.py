"""A few rows times a large quantized kernel, on the CPU.

Dequantizing the whole kernel would cost ten times the product. Here int8 levels meet int8 codes as
they are. Float rows stay floats, and the codes are expanded in registers or a slab at a time.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale import compat
from qscale.numerics import packing
from qscale.numerics.formats import Integer, Table, nan_unless
from qscale.numerics.groups import Groups, is_known
from qscale.numerics.qarray import Coded, QArray, full_step
from qscale.numerics.scales import Scale
from qscale.ops.methods.job import Job, is_bare
from qscale.ops.methods.narrow import fits_int32
from qscale.ops.sharding import vary_like

_SLAB = 128
# XLA vectorizes an unrolled sum of this many terms, and not a reduction over them.
_UNROLL = 32
# Each row of an unrolled sum expands the codes again.
_MOST_UNROLLED_ROWS = 3 if compat.CPU_FUSES_UNPACKING else 1


def _rows(job: Job) -> int:
    return math.prod(job.a.shape) // job.length


def applies(job: Job) -> bool:
    """Whether the methods here can do the job, and are the fastest way to."""
    product, b = job.product, job.b
    if not (job.can_loop and product.is_matmul and is_known(*job.a.shape, *b.shape)):
        return False
    if b.groups.axes != product.rhs.axes_missing_from(product.out):
        return False
    whole_slabs = b.groups.length % _slab_length(b.groups) == 0
    if not (b.format.native or (b.format.bits in (1, 2, 4) and whole_slabs)):
        return False
    rows, size = _rows(job), math.prod(b.shape)
    # Past 32 MiB, a dequantized kernel is fresh memory from the system at every call.
    huge = size >= 2**23 and rows <= 512 and not job.on_int8
    return huge or (size >= 2**19 and rows <= 64)


def _has_plain_levels(kernel: Coded) -> bool:
    """Whether the codes are the levels, and no scale is left to apply."""
    return is_bare(kernel) and kernel.scale.zero_point is None


def can_unroll(job: Job) -> bool:
    """Whether `unrolled` applies."""
    if not applies(job) or _rows(job) > _MOST_UNROLLED_ROWS:
        return False
    kernel = job.b
    format, groups = kernel.format, kernel.groups
    if groups.length % _UNROLL or kernel.scale.zero_point is not None:
        return False
    if format.native:
        return isinstance(format, Integer) and _has_plain_levels(kernel)
    decodes_by_arithmetic = format.bits == 4 and not isinstance(format, Table)
    usual_word = packing.word_dtype(groups.length, format.bits)
    word = usual_word if kernel.codes is None else kernel.codes.dtype
    whole_runs = (groups.block or _UNROLL) % _UNROLL == 0 and word == jnp.uint32
    return compat.CPU_FUSES_UNPACKING and decodes_by_arithmetic and whole_runs


def can_run_in_int8(job: Job) -> bool:
    """Whether `in_int8` applies."""
    if not (applies(job) and fits_int32(job)):
        return False
    x, kernel = job.a, job.b
    if not (is_bare(x) and x.levels.dtype == jnp.int8):
        return False
    if kernel.format.native:
        return kernel.format.native == jnp.int8 and _has_plain_levels(kernel)
    one_scale_a_slab = kernel.groups.block in (None, _slab_length(kernel.groups, _rows(job)))
    return kernel.levels.dtype == jnp.int8 and one_scale_a_slab


def is_one_row_by_words(job: Job) -> bool:
    """Whether `unrolled` applies to a single row and packed words, where it beats `in_int8`."""
    return can_unroll(job) and _rows(job) == 1 and not job.b.format.native


def _slab_length(groups: Groups, rows: int = 1) -> int:
    """One block if that lets few rows run in int8. More rows want fewer passes over their sums."""
    longest = math.gcd(groups.length, 4 * _SLAB)
    return math.lcm(_SLAB, groups.block or longest, longest if rows > 64 else 1)


def _as_matrix(b: Coded) -> QArray:
    """The packed kernel, with its contracted axes merged and its other axes merged."""
    length, packed = b.groups.length, b.pack()
    columns = math.prod(b.shape) // length
    groups = Groups((length, columns), (0,), b.groups.block or "axis")

    def per_group(x: Array) -> Array:
        return jnp.broadcast_to(x.reshape(groups.scale_shape[0], -1), groups.scale_shape)

    codes = packed.codes.reshape((columns, length) if b.format.native else (-1, columns))
    scale, zero_point = jax.tree.map(per_group, (packed.scale, packed.zero_point))
    dtype = jnp.dtype(jnp.float32)
    return QArray(codes, scale, zero_point, packed.tensor_scale, b.format, groups, dtype)


def _slab(
    kernel: QArray, shape: tuple[int, int], codes: Array, scale: Array | None, zero: Array | None
) -> Coded:
    groups = dataclasses.replace(kernel.groups, shape=shape)
    return dataclasses.replace(
        kernel, codes=codes, scale=scale, zero_point=zero, groups=groups
    ).unpack()


def _by_columns(x: Array, kernel: QArray) -> Array:
    """For codes that are stored [columns, length]."""

    def column(leaves: tuple[Array, Array | None, Array | None]) -> Array:
        codes = lax.bitcast_convert_type(leaves[0], kernel.codes.dtype)
        slab = _slab(kernel, (kernel.shape[0], 1), codes, *leaves[1:])
        if is_fp8:
            levels = kernel.format.decode(leaves[0].astype(jnp.int32)).T
            levels = nan_unless(jnp.abs(levels) <= kernel.format.high, levels)
            slab = dataclasses.replace(slab, levels=levels)
        return slab.values(x.dtype)[:, 0] @ x.T

    # As bytes, since XLA slices and converts fp8 one element at a time.
    is_fp8 = kernel.format.holds_nan and kernel.format.bits == 8
    codes = lax.bitcast_convert_type(kernel.codes, jnp.uint8) if is_fp8 else kernel.codes
    scales = jax.tree.map(lambda s: s.T[..., None], (kernel.scale, kernel.zero_point))
    return lax.map(column, (codes[:, None], *scales), batch_size=_SLAB).T


def _by_rows(x: Array, rows: int, kernel: QArray) -> Array:
    """For codes that are stored [words, columns]. Only the first `rows` of x count."""
    (length, columns), size = kernel.shape, _slab_length(kernel.groups, rows)
    scales = kernel.scale, kernel.zero_point

    def in_steps(leaf: Array) -> Array:
        return leaf.reshape(length // size, -1, columns)

    def step(total: Array, inputs: Any) -> tuple[Array, None]:
        part, codes, block_scales = inputs
        slab = _slab(kernel, (size, columns), codes, *(block_scales or scales))
        if part.dtype != jnp.int8:
            return total + part @ slab.values(part.dtype), None
        sums = jnp.matmul(part, slab.levels, preferred_element_type=jnp.int32)[:rows]
        sums = sums.astype(total.dtype)
        return total + (sums if slab.step is None else sums * slab.step), None

    parts = x.reshape(len(x), length // size, size).swapaxes(0, 1)
    block_scales = jax.tree.map(in_steps, scales) if kernel.groups.block else None
    dtype = jnp.float32 if x.dtype == jnp.int8 else x.dtype
    zeros = vary_like(jnp.zeros((rows, columns), dtype), x, kernel)
    return lax.scan(step, zeros, (parts, in_steps(kernel.codes), block_scales))[0]


def _add_up(terms: list[Array]) -> Array:
    return sum(terms[1:], terms[0])


def _unrolled_bytes(x: Array, kernel: QArray) -> Array:
    """For codes that are stored [columns, length]. Each lane of a vector keeps a sum of its own."""
    length, columns = kernel.shape
    vectors = length // _UNROLL
    count = max(n for n in range(1, _UNROLL + 1) if vectors % n == 0)
    codes = kernel.codes.reshape(1, columns, -1, count, _UNROLL)
    x = x.reshape(len(x), 1, -1, count, _UNROLL)
    lanes = _add_up([x[..., i, :] * codes[..., i, :].astype(x.dtype) for i in range(count)])
    # Fused with what follows, the sum would not be vectorized.
    lanes = lax.optimization_barrier(lanes).reshape(len(x), columns, -1)
    return lanes @ jnp.ones(lanes.shape[-1], x.dtype)


def _unrolled_words(x: Array, kernel: QArray) -> Array:
    """For 4-bit codes that are stored [words, columns]. Each run of inputs keeps a sum."""
    length, columns = kernel.shape
    words = kernel.codes.reshape(1, length // _UNROLL, -1, columns)
    x = x.reshape(len(x), -1, _UNROLL, 1)

    def term(i: int) -> Array:
        codes = (words[:, :, i // 8] >> (i % 8 * 4)).astype(jnp.int32) & 15
        return x[:, :, i] * kernel.format.decode(codes).astype(x.dtype)

    runs = _add_up([term(i) for i in range(_UNROLL)])
    step = full_step(Scale(kernel.scale, None, kernel.tensor_scale), Groups((), ()))
    if step is not None:
        runs_in_block = (kernel.groups.block or length) // _UNROLL
        runs *= jnp.repeat(step.astype(x.dtype), runs_in_block, 0)[None, : runs.shape[1]]
    return lax.optimization_barrier(runs).sum(1)


def _in_int8(levels: Array, kernel: QArray) -> Array:
    rows = len(levels)
    # A single row would take a scalar loop, so it gets a twin.
    x = jnp.pad(levels, ((0, int(rows == 1)), (0, 0)))
    if not kernel.format.native:
        return _by_rows(x, rows, kernel)
    # The right operand is repacked at every call, so the kernel goes left. Without the barrier XLA
    # would swap them back.
    sums = lax.dot_general(kernel.codes, x, (((1,), (1,)), ((), ())), None, jnp.int32)
    return lax.optimization_barrier(sums).T[:rows]


def _float_rows(job: Job) -> Array:
    dtype = job.wide_dtype
    x = job.a.values(dtype) if isinstance(job.a, Coded) else job.a.astype(dtype)
    return x.reshape(-1, job.length)


def in_int8(job: Job) -> Array:
    """The sums, with the activation's levels meeting the kernel's as they are."""
    kernel = _as_matrix(job.b)
    return _in_int8(job.a.levels.reshape(-1, job.length), kernel).reshape(job.product.out.shape)


def unrolled(job: Job) -> Array:
    """The float sums, with the codes expanded in registers."""
    kernel, x = _as_matrix(job.b), _float_rows(job)
    sums = _unrolled_bytes(x, kernel) if kernel.format.native else _unrolled_words(x, kernel)
    return sums.reshape(job.product.out.shape)


def in_slabs(job: Job) -> Array:
    """The float sums, with the kernel dequantized a slab at a time."""
    kernel, x = _as_matrix(job.b), _float_rows(job)
    sums = _by_columns(x, kernel) if kernel.format.native else _by_rows(x, len(x), kernel)
    return sums.reshape(job.product.out.shape)
