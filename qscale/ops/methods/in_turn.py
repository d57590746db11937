"""Products whose packed kernel is not expanded before their input exists.

The expansion depends on parameters alone, so XLA may start with every layer's at once.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics import fence
from qscale.numerics.qarray import Coded, QArray
from qscale.ops.methods.job import Job, Multiply, is_bare
from qscale.ops.sharding import is_partitioned


def _reads_codes(job: Job) -> bool:
    is_packed = isinstance(job.b, Coded) and job.b.codes is not None
    return job.product.target == "out" and is_packed and not job.is_empty


def _is_dot_on_codes(job: Job) -> bool:
    return job.product.is_dot and is_bare(job.b) and job.b.format.native is not None


def applies_on_cuda(job: Job) -> bool:
    """Whether XLA would write the expanded kernel to memory. It fuses a mere cast with a dot."""
    return _reads_codes(job) and not _is_dot_on_codes(job)


def applies_on_cpu(job: Job) -> bool:
    """Likewise. There, only an int8 product takes the codes as they are."""
    return _reads_codes(job) and job.can_loop and not (job.on_int8 and _is_dot_on_codes(job))


def multiply(job: Job, otherwise: Multiply) -> Array:
    """The job's result, by the later rows of the table."""
    x, packed = job.a, job.b.pack()
    if is_partitioned(x, packed):  # A gate reads one element of x, which one device alone has.
        x, packed = lax.optimization_barrier((x, packed))
    else:  # Under a scan, a barrier would have the codes copied out of their stack.
        packed = fence.gated(packed, x.levels if isinstance(x, Coded) else x)
    return otherwise(dataclasses.replace(job, a=x, b=packed.unpack()))


def dot(job: Job, x: Array, kernel: QArray) -> Array:
    """The wide sums of any number of rows `x`, as `matrix.multiply` asks for them."""
    groups, precision = kernel.groups, job.product.op.precision
    values = groups.flatten(fence.gated(kernel, x).unpack().values(job.dtype))
    axes = [1], [groups.position]
    return jnp.tensordot(
        x, values, axes, precision=precision, preferred_element_type=job.wide_dtype
    )
