"""Ragged products of int8 levels. JAX transposes only floats, so all three are spelled out."""

from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics.groups import Axes
from qscale.ops.bilinear import EXPERT
from qscale.ops.methods.job import Job
from qscale.ops.methods.narrow import fits_int32
from qscale.ops.primitives import RaggedDot
from qscale.ops.sharding import vary_like


def applies(job: Job) -> bool:
    """Whether `multiply` can do the job."""
    return isinstance(job.product.op, RaggedDot) and job.on_int8 and fits_int32(job)


def multiply(job: Job) -> Array:
    """The exact sums."""
    product, op = job.product, job.product.op
    assert isinstance(op, RaggedDot)
    left, right, result = product.a.labels, product.b.labels, product.result.labels
    # In the output's order, which is how the outer axes of `group_sizes` lie.
    batch = [
        label
        for label in product.out.labels
        if label in left and label in right and label in result
    ]
    summed = [label for label in left if label not in result]

    def axes_of(labels: list[Hashable]) -> tuple[Axes, Axes]:
        return tuple(map(left.index, labels)), tuple(map(right.index, labels))

    numbers = lax.RaggedDotDimensionNumbers(
        (axes_of(summed), axes_of(batch)),
        lhs_ragged_dimensions=[left.index(op.ragged_axis)],
        rhs_group_dimensions=[right.index(EXPERT)] if EXPERT in right else [],
    )
    operands = vary_like((job.a.levels, job.b.levels, op.group_sizes))
    sums = lax.ragged_dot_general(*operands, numbers, preferred_element_type=jnp.int32)
    free = [label for label in left + right if label not in (*batch, *summed, EXPERT)]
    order = ([EXPERT] if EXPERT in result else []) + batch + free
    return lax.transpose(sums, [order.index(label) for label in result])
