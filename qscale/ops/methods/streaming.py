"""Rows times a packed kernel of any format and layout, on the CPU.

For a few rows the codes are expanded in registers, and the kernel's floats never exist. For more,
they are expanded a slab of columns at a time, for XLA's own product.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from qscale.numerics import fence
from qscale.numerics.columns import INNER, OUTER, Columns, Whole, as_columns, has_columns
from qscale.numerics.groups import ceil_divide
from qscale.numerics.qarray import Coded
from qscale.ops.methods import matrix
from qscale.ops.methods.job import Job
from qscale.ops.methods.narrow import fits_int32, is_slow_without_vnni
from qscale.ops.sharding import vary_like

# Each row expands the codes again, so with more rows it is cheaper to write the floats out.
_MOST_ROWS_IN_REGISTERS = 4
# Below this many weights, a sum in registers is not worth the time that it takes to compile.
_FEWEST_WEIGHTS = 2**16
# A slab's floats, or its partial sums, stay in the cache.
_SLAB_BYTES = 2**22
# XLA repacks a product's right operand at each call. Up to here, that is best left to the rows.
_MOST_ROWS_ON_THE_RIGHT = 64

_SECOND_AXES = ((1,), (1,)), ((), ())

Product = Callable[[Array, Columns], Array]
"""[rows, length] times some columns, as [rows, outer, inner]."""


def applies(job: Job) -> bool:
    """Whether `multiply` can do the job, and the kernel is large enough to gain."""
    is_large = matrix.is_matrix_product(job) and math.prod(job.b.shape) >= _FEWEST_WEIGHTS
    return is_large and has_columns(job.b)


def _in_registers(x: Array, kernel: Columns) -> Array:
    # XLA vectorizes an elementwise sum of strands, if nothing before or after is fused with it.
    strands = kernel.strands_of(x)
    strands = fence.unfused(strands.ravel()).reshape(strands.shape)
    gated = fence.gated(kernel, x)
    if isinstance(kernel, Whole):  # Nor does it where several strands each slice a scan's stack.
        codes, _ = lax.optimization_barrier((kernel.codes, strands))
        gated = dataclasses.replace(gated, codes=codes)
    partial = fence.unfused(gated.partial_sums(strands))
    outer, inner = kernel.shape
    if inner > 1:
        return partial.sum(1).swapaxes(0, 1)
    partial = partial.reshape(outer * len(x), -1)
    return (partial @ jnp.ones(partial.shape[1], x.dtype)).reshape(outer, -1, 1).swapaxes(0, 1)


def _sum_dtype(x: Array) -> DTypeLike:
    return jnp.int32 if x.dtype == jnp.int8 else x.dtype


def _dot(x: Array, kernel: Array) -> Array:
    """[rows, length] times [outer, length, inner], in floats or in int8."""
    dot = functools.partial(
        lax.dot_general, dimension_numbers=_SECOND_AXES, preferred_element_type=_sum_dtype(x)
    )
    if kernel.shape[INNER] > 1:
        return dot(x, kernel)
    columns = kernel[..., 0]  # With that axis left on, XLA would transpose it.
    if len(x) > _MOST_ROWS_ON_THE_RIGHT:
        return dot(x, columns)[..., None]
    return lax.optimization_barrier(dot(columns, x)).T[..., None]  # Or XLA would swap them back.


def _in_memory(x: Array, kernel: Columns) -> Array:
    x, values = fence.gated(kernel.in_bytes(), x).expanded(x)
    outer, inner = kernel.shape
    return _dot(x, lax.optimization_barrier(values).reshape(outer, -1, inner))


def _by_slabs(product: Product, most_weights: int, x: Array, kernel: Columns) -> Array:
    """`product`, for as many columns at a time as hold `most_weights`."""
    if kernel.size <= most_weights:
        return product(x, kernel)
    if kernel.is_fp8:  # Its bytes are a copy, which must not be made before it is needed.
        kernel = fence.gated(kernel.in_bytes(), x)
    outer, inner = kernel.shape
    axis, columns = (OUTER, outer) if outer >= inner else (INNER, inner)
    even_share = ceil_divide(columns, ceil_divide(kernel.size, most_weights))
    size = min(ceil_divide(even_share, 16) * 16, columns)

    def step(index: Array, sums: Array) -> Array:
        start = jnp.minimum(index * size, columns - size)  # The last slab overlaps.
        part = product(x, kernel.slab(start, size, axis))
        return lax.dynamic_update_slice_in_dim(sums, part, start, max(axis, 1))

    zeros = vary_like(jnp.zeros((len(x), outer, inner), _sum_dtype(x)), x, kernel)
    return lax.fori_loop(0, ceil_divide(columns, size), step, zeros)


def _in_floats(x: Array, kernel: Columns) -> Array:
    rows = len(x)
    if rows > _MOST_ROWS_IN_REGISTERS:
        return _by_slabs(_in_memory, _SLAB_BYTES // 4, x, kernel)
    if isinstance(kernel, Whole):  # Its partial sums are few, and a slab of it would be copied.
        return _in_registers(x, kernel)
    return _by_slabs(_in_registers, 2 * _SLAB_BYTES // rows, x, kernel)


def _in_int8(levels: Array, kernel: Columns) -> Array:
    # For one row, XLA's int8 product has only a scalar loop.
    if len(levels) == 1 or is_slow_without_vnni(len(levels)):
        return _in_floats(levels.astype(jnp.float32), kernel)
    if isinstance(kernel, Whole):
        return _dot(levels, lax.optimization_barrier(kernel.codes)[..., None]).astype(jnp.float32)
    return _by_slabs(_in_memory, _SLAB_BYTES, levels, kernel).astype(jnp.float32)


def multiply(job: Job) -> Array:
    """The sums."""
    x, kernel = job.a, job.b
    method: Product
    if job.on_int8 and fits_int32(job):
        method, x = _in_int8, x.levels
    else:
        x = x.values(job.wide_dtype) if isinstance(x, Coded) else x.astype(job.wide_dtype)
        method = _in_floats
    return matrix.multiply(job, method, x, as_columns(kernel))
