"""A few rows of 16-bit floats times packed 4-bit codes, by our own GPU kernel."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale.kernels.dispatch import HOPPER, Lowering, dispatch
from qscale.numerics.groups import Groups
from qscale.numerics.qarray import Coded, QArray
from qscale.ops.methods import in_turn, matrix
from qscale.ops.methods.job import Job, Multiply


def applies(job: Job) -> bool:
    """Whether there may be a kernel for the job. That is settled when the program is lowered."""
    # The kernel has not run on a GPU, so "auto" does not take it.
    if job.implementation != "pallas" or not matrix.is_matrix_product(job):
        return False
    weights = job.b
    is_packed = weights.format.bits == 4 and weights.codes is not None
    return is_packed and weights.groups.position == 0 and job.wide_dtype == jnp.float32


def _as_matrix(weights: Coded) -> QArray:
    """[length, columns], from a kernel whose summed axes come first."""
    length, packed = weights.groups.length, weights.pack()
    columns = math.prod(weights.shape) // length
    groups = Groups((length, columns), (0,), weights.groups.block or "axis")

    def per_group(x: Array) -> Array:
        return jnp.broadcast_to(x.reshape(groups.scale_shape[0], -1), groups.scale_shape)

    scale, zero_point = jax.tree.map(per_group, (packed.scale, packed.zero_point))
    codes = packed.codes.reshape(-1, columns)
    return dataclasses.replace(
        packed, codes=codes, scale=scale, zero_point=zero_point, groups=groups
    )


def kernel(lowering: Lowering, job: Job) -> Array | None:
    """The job's result, or None if the kernel does not take its shapes and dtypes."""
    from qscale.kernels.packed import product

    x, weights = matrix.activation(job), _as_matrix(job.b)
    on_one_hopper = lowering.gpu.generation == HOPPER and not lowering.partitioned
    few_rows = matrix.row_count(job) <= product.MOST_ROWS
    if not (on_one_hopper and few_rows and product.can_multiply(x.dtype, weights)):
        return None

    def sums(x: Array, weights: QArray) -> Array:
        if not 0 < len(x) <= product.MOST_ROWS:
            return in_turn.dot(job, x, weights)
        return product.packed_matmul(x, weights, lowering.gpu.multiprocessors, lowering.interpret)

    return job.scaled(matrix.multiply(job, sums, x, weights))


def multiply(job: Job, otherwise: Multiply) -> Array:
    """The job's result: by the kernel if, when it is lowered, that is possible."""
    return dispatch(otherwise, kernel, job.implementation, lax.stop_gradient(job))
