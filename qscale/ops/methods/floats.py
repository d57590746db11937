"""Products in floats, which every job can be."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from qscale.numerics.qarray import Coded
from qscale.ops.methods.job import Job, Operand
from qscale.ops.sharding import is_partitioned


def _values(x: Operand, dtype: DTypeLike) -> Array:
    if not isinstance(x, Coded):
        return x
    return x.levels.astype(dtype) if x.scale.step is None else x.values(dtype)


def _operands(job: Job) -> tuple[Array, Array]:
    return _values(job.a, job.dtype), _values(job.b, job.dtype)


def is_wide_dot(job: Job) -> bool:
    """Whether the sums must be wide, and a dot of operands in one dtype can accumulate them so."""
    left, right = (job.dtype if isinstance(x, Coded) else x.dtype for x in (job.a, job.b))
    return job.wide and job.product.is_dot and jnp.dtype(left) == jnp.dtype(right)


def wide_dot(job: Job) -> Array:
    """The wide sums of the operands as they are."""
    return job.product.dot(*_operands(job), job.wide_dtype, job.product.op.precision)


def needs_wide_sums(job: Job) -> bool:
    """Whether sums in the job's own dtypes could overflow."""
    return job.wide


def on_wide_operands(job: Job) -> Array:
    """The wide sums of any function, whose operands are widened first."""
    left, right = _operands(job)
    wide = job.wide_dtype
    return job.product(left.astype(wide), right.astype(wide), wide)


def multiply(job: Job) -> Array:
    """The bilinear function itself, or JAX's transposition of it, on the operands' values."""
    product, wide = job.product, job.wide_dtype
    left, right = _operands(job)
    if product.target == "out":
        return product(left, right.astype(job.dtype), job.out_dtype)
    # The cotangent has the output's dtype, which may be wider or narrower than the operands'.
    if left.dtype != job.dtype:
        left = left.astype(jnp.float64 if left.dtype == jnp.float64 else wide)
    return product(left, right.astype(job.dtype))


def sums_over_batch_axes(job: Job) -> bool:
    """Whether it is a kernel's gradient whose rows lie along several axes."""
    product = job.product
    # With nothing to quantize or scale, the sums keep JAX's own order, and so its exact results.
    if not (job.is_quantized or job.factors) or job.is_empty or is_partitioned(job.a, job.b):
        return False
    several = len(product.lhs.axes_missing_from(product.rhs)) > 1
    return product.target == "rhs" and product.is_matmul and several


def over_flat_rows(job: Job) -> Array:
    """That gradient, with the axes merged. Else the CPU would transpose the cotangent first."""
    product = job.product
    rows = math.prod(job.a.shape[: len(product.lhs.axes_missing_from(product.rhs))])
    inputs, cotangent = (_values(x, job.dtype).reshape(rows, -1) for x in (job.b, job.a))
    numbers = ((0,), (0,)), ((), ())
    sums = lax.dot_general(inputs, cotangent, numbers, product.op.precision, job.wide_dtype)
    return sums.reshape(product.rhs.shape)
