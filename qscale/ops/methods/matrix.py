"""A forward product seen as [rows, length] times a packed [length, columns]."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from qscale.numerics.groups import Groups, is_known
from qscale.numerics.qarray import Coded, QArray
from qscale.ops.methods.job import Job


def is_matrix_product(job: Job) -> bool:
    """Whether the job is such a product, of known sizes and on one device, with nothing moved."""
    product, kernel = job.product, job.b
    if not (job.can_loop and product.is_matmul and is_known(*job.a.shape, *kernel.shape)):
        return False
    return kernel.groups.axes == product.rhs.axes_missing_from(product.out)


def row_count(job: Job) -> int:
    """The number of the activation's rows."""
    return math.prod(job.a.shape) // job.length


def as_matrix(kernel: Coded) -> QArray:
    """The packed kernel, with its contracted axes merged and its other axes merged."""
    length, packed = kernel.groups.length, kernel.pack()
    columns = math.prod(kernel.shape) // length
    groups = Groups((length, columns), (0,), kernel.groups.block or "axis")

    def per_group(x: Array) -> Array:
        return jnp.broadcast_to(x.reshape(groups.scale_shape[0], -1), groups.scale_shape)

    codes = packed.codes.reshape((columns, length) if kernel.format.native else (-1, columns))
    scale, zero_point = jax.tree.map(per_group, (packed.scale, packed.zero_point))
    dtype = jnp.dtype(jnp.float32)
    return QArray(codes, scale, zero_point, packed.tensor_scale, kernel.format, groups, dtype)
