"""Products of 8-bit levels by our own GPU kernel, which applies the factors too."""

import dataclasses
import math
from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array, lax

from qscale.kernels.dispatch import Lowering, dispatch
from qscale.ops.backend import may_use_kernel, tries_untested
from qscale.ops.bilinear import Tensor
from qscale.ops.methods import narrow
from qscale.ops.methods.job import Job, Multiply
from qscale.ops.primitives import is_default_precision

# The least work for which the kernel was faster than XLA on a Hopper GPU. See docs/gpu.md.
_FEWEST_MULTIPLY_ADDS = 2**33
_SHORTEST_SUM = 1024


def _needs_promotion(job: Job) -> bool:
    """Whether fast fp8 sums are too coarse, and adding them to float32 every 128 terms will do."""
    return narrow.needs_full_fp8_sums(job) and is_default_precision(job.product.op.precision)


def applies(job: Job) -> bool:
    """Whether there may be a kernel for the job. That is settled when the program is lowered."""
    product = job.product
    exact = narrow.is_int8_dot(job) and narrow.fits_int32(job)
    fast = narrow.is_fp8_dot(job) and not narrow.needs_full_fp8_sums(job)
    promoted = _needs_promotion(job) and tries_untested(job.implementation)
    batched = set(product.a.labels) & set(product.b.labels) & set(product.result.labels)
    if not (exact or fast or promoted) or batched or job.implementation == "interpret":
        return False
    work = math.prod(product.result.shape) * job.length
    return may_use_kernel(job.implementation, work, _FEWEST_MULTIPLY_ADDS)


def _as_matrix(x: Array, tensor: Tensor, rows: list[Hashable], columns: list[Hashable]) -> Array:
    x = lax.transpose(x, [tensor.labels.index(label) for label in rows + columns])
    return x.reshape(math.prod(x.shape[: len(rows)]), -1)


def _factor_along(labels: list[Hashable], factors: list[Array], result: Tensor) -> Array:
    """The product of factors that vary along those axes at most, as a vector."""
    line = [n if label in labels else 1 for n, label in zip(*result)]
    total = jnp.ones(line, jnp.float32)
    return math.prod((f.astype(jnp.float32) for f in factors), start=total).ravel()


def kernel(lowering: Lowering, job: Job) -> Array | None:
    """The job's result, or None if the kernel does not take its shapes."""
    from qscale.kernels import matmul

    product, result = job.product, job.product.result
    sides = [(job.a.levels, product.a), (job.b.levels, product.b)]
    if set(result.labels[:1]) & set(product.b.labels):
        sides.reverse()
    summed = [label for label in product.a.labels if label not in result.labels]
    (left_levels, left_tensor), (right_levels, right_tensor) = sides
    rows = [label for label in result.labels if label in left_tensor.labels]
    columns = [label for label in result.labels if label in right_tensor.labels]
    left = _as_matrix(left_levels, left_tensor, rows, summed)
    right = _as_matrix(right_levels, right_tensor, columns, summed)
    if lowering.optional and job.length < _SHORTEST_SUM:
        return None
    if not matmul.can_multiply(left, right, job.out_dtype, lowering):
        return None

    def by_column(factor: Array) -> bool:
        return any(n > 1 and label in columns for n, label in zip(factor.shape, result.labels))

    row_scale = _factor_along(rows, [f for f in job.factors if not by_column(f)], result)
    column_scale = _factor_along(columns, list(filter(by_column, job.factors)), result)
    schedule = matmul.PROMOTING if _needs_promotion(job) else matmul.Schedule()
    schedule = dataclasses.replace(schedule, blocks=lowering.gpu.multiprocessors)
    order = rows + columns
    # A mask's bits lie along the result's last axis, in whole bytes.
    masks = tuple(order) == result.labels and result.shape[-1] % 8 == 0
    passes = job.passes.reshape(len(left), -1) if masks and job.passes is not None else None
    y = matmul.scaled_matmul(left, right, row_scale, column_scale, job.out_dtype, schedule, passes)
    y = y.reshape([result.shape[result.labels.index(label)] for label in order])
    y = lax.transpose(y, [order.index(label) for label in result.labels])
    return y if masks else job.masked(y)


def multiply(job: Job, otherwise: Multiply) -> Array:
    """The job's result: by the kernel if, when it is lowered, that is possible and due."""
    a, b = (dataclasses.replace(x, codes=None) for x in (job.a, job.b))  # Or they count as used.
    job = lax.stop_gradient(dataclasses.replace(job, a=a, b=b))
    return dispatch(otherwise, kernel, job.implementation, job)
