"""Products of int8 or fp8 levels, by XLA."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from qscale import compat
from qscale.numerics.groups import ceil_divide, is_known
from qscale.numerics.qarray import Coded
from qscale.ops import cpu
from qscale.ops.bilinear import Pass, Tensor
from qscale.ops.methods.job import Job, levels_as_stored
from qscale.ops.primitives import Conv, is_default_precision

# Levels reach 128 in magnitude, so a longer sum could wrap an int32.
_LONGEST_INT8_SUM = 2**31 // 128**2 - 1
# Fast fp8 accumulation drops low bits of each term, so its error grows with the sum's length.
_LONGEST_FAST_FP8_SUM = 8192
_MOST_ROWS_BOUND_BY_MEMORY = 64
# From here on, int8 loses little even without VNNI, and an operand's floats would cost much memory.
_LARGE_OPERAND = 2**20


class _Levels(NamedTuple):
    """An operand's levels, and the labels of their axes."""

    array: Array
    labels: tuple[Hashable, ...]

    @property
    def tensor(self) -> Tensor:
        return Tensor(self.array.shape, self.labels)


def _as_stored(x: Coded, tensor: Tensor) -> _Levels:
    """The levels in the layout that they have in memory. A transpose can cost the fast GEMM."""
    if (codes := levels_as_stored(x)) is None:
        return _Levels(x.levels, tensor.labels)
    order = [*(a for a in range(len(x.shape)) if a not in x.groups.axes), *x.groups.axes]
    codes = codes.reshape([tensor.shape[a] for a in order])
    return _Levels(codes, tuple(tensor.labels[a] for a in order))


def _operands(job: Job) -> tuple[_Levels, _Levels]:
    product = job.product
    a, b = _as_stored(job.a, product.a), _as_stored(job.b, product.b)
    return (b, a) if product.target == "rhs" else (a, b)  # A kernel has its inputs first.


def _dot(
    job: Job, a: _Levels, b: _Levels, result: Tensor, dtype: DTypeLike, precision: lax.PrecisionLike
) -> Array:
    return Pass(job.product.op, a.tensor, b.tensor, result).dot(a.array, b.array, dtype, precision)


def _in_parts(x: _Levels, label: Hashable, parts: int) -> _Levels:
    """`x` with the axis `label` padded with zeros and cut in equal parts, along a new axis."""
    axis, shape = x.labels.index(label), x.array.shape
    padding = [(0, -n % parts if a == axis else 0) for a, n in enumerate(shape)]
    size = ceil_divide(shape[axis], parts)
    array = jnp.pad(x.array, padding).reshape(*shape[:axis], parts, size, *shape[axis + 1 :])
    return _Levels(array, (*x.labels[:axis], ("part", label), *x.labels[axis:]))


def _int8_sums(job: Job, a: _Levels, b: _Levels, result: Tensor) -> Array:
    """Sums that are too long for int32 are taken in parts, which floats add up."""
    summed = {label: n for n, label in zip(*a.tensor) if label not in result.labels}
    length = math.prod(summed.values())
    if length <= _LONGEST_INT8_SUM:
        return _dot(job, a, b, result, jnp.int32, None)
    label = max(summed, key=summed.__getitem__)
    longest_part = max(_LONGEST_INT8_SUM // (length // summed[label]), 1)
    # A power of two, so that the parts of a sharded axis stay on their devices.
    parts = 2 ** math.ceil(math.log2(summed[label] / longest_part))
    by_part = Tensor((parts, *result.shape), (("part", label), *result.labels))
    sums = _int8_sums(job, _in_parts(a, label, parts), _in_parts(b, label, parts), by_part)
    return sums.astype(job.wide_dtype).sum(0)


def is_int8_dot(job: Job) -> bool:
    """Whether `int8_dot` applies. A symbolic length could be any."""
    return job.on_int8 and job.product.is_dot and is_known(job.length)


def is_slow_without_vnni(rows: int) -> bool:
    """Whether this CPU is slower in int8 than in floats. On few rows, both wait for memory."""
    return rows > _MOST_ROWS_BOUND_BY_MEMORY and cpu.lacks_int8_sums()


def is_slow_on_cpu(job: Job) -> bool:
    """Whether the CPU should take floats in place of int8."""
    if job.product.target == "rhs":
        return compat.CPU_SLOW_TRANSPOSED_INT8
    left, right = math.prod(job.a.shape), math.prod(job.b.shape)
    is_small = is_known(left, right) and max(left, right) < _LARGE_OPERAND
    return is_small and is_slow_without_vnni(left // job.length)


def fits_int32(job: Job) -> bool:
    """Whether no sum of int8 levels can wrap."""
    return is_known(job.length) and job.length <= _LONGEST_INT8_SUM


def int8_dot(job: Job) -> Array:
    """The exact sums."""
    return _int8_sums(job, *_operands(job), job.product.result)


def is_8_bit_convolution(job: Job) -> bool:
    """Whether `convolution` applies."""
    forward = isinstance(job.product.op, Conv) and job.product.target == "out"
    return forward and (job.on_fp8 or (job.on_int8 and fits_int32(job)))


def convolution(job: Job) -> Array:
    """A forward convolution on the levels as they are."""
    left, right = job.a.levels, job.b.levels
    if left.dtype != right.dtype:  # Unlike a dot, it takes one kind of fp8 only.
        left, right = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    return job.product(left, right, jnp.int32 if job.on_int8 else jnp.float32)


def is_fp8_dot(job: Job) -> bool:
    """Whether `fp8_dot` applies."""
    return job.on_fp8 and job.product.is_dot


def _fp8_dot(job: Job, precision: lax.PrecisionLike) -> Array:
    dtype = jnp.float32 if job.wide else job.out_dtype
    return _dot(job, *_operands(job), job.product.result, dtype, precision)


def fp8_dot(job: Job) -> Array:
    """The sums, at the precision that the user asked for."""
    return _fp8_dot(job, job.product.op.precision)


def needs_full_fp8_sums(job: Job) -> bool:
    """Whether it is an fp8 product that must give up NVIDIA's fast, truncated accumulation.

    Only a short forward product of default precision may keep it.
    """
    product = job.product
    short = is_known(job.length) and job.length <= _LONGEST_FAST_FP8_SUM
    may_truncate = product.target == "out" and short and is_default_precision(product.op.precision)
    return is_fp8_dot(job) and not may_truncate


def full_fp8_dot(job: Job) -> Array:
    """The sums, accumulated in float32 on CUDA too."""
    return _fp8_dot(job, lax.Precision.HIGHEST)


def is_unsafe_on_cuda(job: Job) -> bool:
    """Whether XLA might double the sums of these 8-bit levels."""
    return compat.CUDA_DOUBLES_8_BIT_SUMS and (job.on_int8 or job.on_fp8)


def must_widen_on_cuda(job: Job) -> bool:
    """Whether it is such a product, and a dot."""
    return is_unsafe_on_cuda(job) and job.product.is_dot


def widened_dot(job: Job) -> Array:
    """The float32 sums of the levels as bfloat16, which holds each of them exactly."""
    a, b = (x._replace(array=x.array.astype(jnp.bfloat16)) for x in _operands(job))
    # At the default precision, XLA would hand fp8 levels to cuBLAS's fast accumulation again.
    return _dot(job, a, b, job.product.result, jnp.float32, lax.Precision.HIGHEST)
