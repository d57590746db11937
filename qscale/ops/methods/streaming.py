"""A few rows times a large quantized kernel, on the CPU.

Dequantizing the whole kernel would cost ten times the product. Here int8 levels meet int8 codes as
they are. Float rows stay floats, and the codes are expanded in registers or a piece at a time.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale import compat
from qscale.numerics.formats import Integer, Table, nan_unless
from qscale.numerics.groups import Groups, is_known
from qscale.numerics.qarray import Coded, QArray, full_step
from qscale.numerics.scales import Scale
from qscale.ops.methods.job import Job
from qscale.ops.methods.narrow import fits_int32
from qscale.ops.sharding import vary_like

_PIECE = 128
# XLA vectorizes an unrolled sum of this many terms, and not a reduction over them.
_UNROLL = 32
# Each row of an unrolled sum expands the codes again.
_MOST_UNROLLED_ROWS = 3 if compat.CPU_FUSES_UNPACKING else 1


def applies(job: Job) -> bool:
    """Whether `multiply` can do the job, and is the fastest way to."""
    product, b = job.product, job.b
    if not (job.can_loop and product.is_matmul and is_known(*job.a.shape, *b.shape)):
        return False
    if b.groups.axes != product.rhs.axes_missing_from(product.out):
        return False
    whole_pieces = b.groups.length % _piece_length(b.groups) == 0
    if not (b.format.native or (b.format.bits in (1, 2, 4) and whole_pieces)):
        return False
    rows, size = math.prod(job.a.shape) // job.length, math.prod(b.shape)
    # Past 32 MiB, a dequantized kernel is fresh memory from the system at every call.
    huge = size >= 2**23 and rows <= 512 and not job.on_int8
    return huge or (size >= 2**19 and rows <= 64)


def _piece_length(groups: Groups, rows: int = 1) -> int:
    """One block if that lets few rows run in int8. More rows want fewer passes over their sums."""
    longest = math.gcd(groups.length, 4 * _PIECE)
    return math.lcm(_PIECE, groups.block or longest, longest if rows > 64 else 1)


def _as_matrix(b: Coded) -> QArray:
    """The packed kernel, with its contracted axes merged and its other axes merged."""
    length, packed = b.groups.length, b.pack()
    columns = math.prod(b.shape) // length
    groups = Groups((length, columns), (0,), b.groups.block or "axis")

    def per_group(x: Array) -> Array:
        return jnp.broadcast_to(x.reshape(groups.scale_shape[0], -1), groups.scale_shape)

    codes = packed.codes.reshape((columns, length) if b.format.native else (-1, columns))
    scale, zero_point = jax.tree.map(per_group, (packed.scale, packed.zero_point))
    return QArray(codes, scale, zero_point, packed.tensor_scale, b.format, groups, jnp.float32)


def _piece(kernel: QArray, shape: tuple[int, int], codes: Array, scale: Any, zero: Any) -> Coded:
    groups = dataclasses.replace(kernel.groups, shape=shape)
    return dataclasses.replace(
        kernel, codes=codes, scale=scale, zero_point=zero, groups=groups
    ).unpack()


def _by_columns(x: Array, kernel: QArray) -> Array:
    """For codes that are stored [columns, length]."""

    def column(leaves: Any) -> Array:
        codes = lax.bitcast_convert_type(leaves[0], kernel.codes.dtype)
        piece = _piece(kernel, (kernel.shape[0], 1), codes, *leaves[1:])
        if is_fp8:
            levels = kernel.format.decode(leaves[0].astype(jnp.int32)).T
            levels = nan_unless(jnp.abs(levels) <= kernel.format.high, levels)
            piece = dataclasses.replace(piece, levels=levels)
        return piece.values(x.dtype)[:, 0] @ x.T

    # As bytes, since XLA slices and converts fp8 one element at a time.
    is_fp8 = kernel.format.holds_nan and kernel.format.bits == 8
    codes = lax.bitcast_convert_type(kernel.codes, jnp.uint8) if is_fp8 else kernel.codes
    scales = jax.tree.map(lambda s: s.T[..., None], (kernel.scale, kernel.zero_point))
    return lax.map(column, (codes[:, None], *scales), batch_size=_PIECE).T


def _by_rows(x: Array, rows: int, kernel: QArray) -> Array:
    """For codes that are stored [words, columns]. Only the first `rows` of x count."""
    (length, columns), size = kernel.shape, _piece_length(kernel.groups, rows)
    scales = kernel.scale, kernel.zero_point

    def in_steps(leaf: Array) -> Array:
        return leaf.reshape(length // size, -1, columns)

    def step(total: Array, inputs: Any) -> tuple[Array, None]:
        part, codes, block_scales = inputs
        piece = _piece(kernel, (size, columns), codes, *(block_scales or scales))
        if part.dtype != jnp.int8:
            return total + part @ piece.values(part.dtype), None
        sums = jnp.matmul(part, piece.levels, preferred_element_type=jnp.int32)[:rows]
        sums = sums.astype(total.dtype)
        return total + (sums if piece.step is None else sums * piece.step), None

    parts = x.reshape(len(x), length // size, size).swapaxes(0, 1)
    block_scales = jax.tree.map(in_steps, scales) if kernel.groups.block else None
    dtype = jnp.float32 if x.dtype == jnp.int8 else x.dtype
    zeros = vary_like(jnp.zeros((rows, columns), dtype), x, kernel)
    return lax.scan(step, zeros, (parts, in_steps(kernel.codes), block_scales))[0]


def _add_up(terms: list[Array]) -> Array:
    return sum(terms[1:], terms[0])


def _has_plain_levels(kernel: QArray) -> bool:
    """Whether the codes are the levels, and no scale is left to apply."""
    return kernel.scale is None and kernel.zero_point is None


def _can_unroll(kernel: QArray) -> bool:
    format, groups = kernel.format, kernel.groups
    if groups.length % _UNROLL or kernel.zero_point is not None:
        return False
    if format.native:
        return isinstance(format, Integer) and _has_plain_levels(kernel)
    arithmetic = format.bits == 4 and not isinstance(format, Table)
    whole_runs = (groups.block or _UNROLL) % _UNROLL == 0 and kernel.codes.dtype == jnp.uint32
    return compat.CPU_FUSES_UNPACKING and arithmetic and whole_runs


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


def _can_run_in_int8(job: Job, kernel: QArray, rows: int) -> bool:
    a = job.a
    if not (isinstance(a, Coded) and a.levels.dtype == jnp.int8 and a.scale.step is None):
        return False
    if kernel.format.native:
        return kernel.format.native == jnp.int8 and _has_plain_levels(kernel)
    one_scale_a_piece = kernel.groups.block in (None, _piece_length(kernel.groups, rows))
    return job.b.levels.dtype == jnp.int8 and one_scale_a_piece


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


def multiply(job: Job) -> Array:
    """The sums, in 32 bits or more."""
    kernel, dtype = _as_matrix(job.b), job.wide_dtype
    x = job.a.values(dtype) if isinstance(job.a, Coded) else job.a.astype(dtype)
    x = x.reshape(-1, job.length)
    rows, native = len(x), bool(kernel.format.native)
    in_int8 = _can_run_in_int8(job, kernel, rows) and fits_int32(job)
    unrolled = rows <= _MOST_UNROLLED_ROWS and _can_unroll(kernel)
    if in_int8 and (native or rows > 1 or not unrolled):
        sums = _in_int8(job.a.levels.reshape(x.shape), kernel)
    elif unrolled:
        sums = _unrolled_bytes(x, kernel) if native else _unrolled_words(x, kernel)
    else:
        sums = _by_columns(x, kernel) if native else _by_rows(x, rows, kernel)
    return sums.reshape(job.product.out.shape)
