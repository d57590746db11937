"""One row times a packed kernel, in a form that XLA fuses on CUDA.

Given the dequantized kernel, it would write that to memory first. Here the blocks are a batch axis
and the scales apply to each block's sums, which makes one reduction that reads the codes. The
CPU's form, `Columns.partial_sums`, would write a float32 for each word.
"""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics.groups import Groups, ceil_divide
from qscale.numerics.qarray import QArray, full_step
from qscale.ops.methods import in_turn, matrix
from qscale.ops.methods.job import Job

_LONGEST_BLOCK = 128  # For a kernel that has no blocks of its own.
_SHORTEST_BLOCK = 8  # Each block's sums are written, in float32.


def _block(groups: Groups) -> int:
    return groups.block or math.gcd(groups.length, _LONGEST_BLOCK)


def applies(job: Job) -> bool:
    """Whether `multiply` can do the job, and XLA would otherwise expand the kernel."""
    is_one_row = matrix.is_matrix_product(job) and matrix.row_count(job) == 1
    return is_one_row and in_turn.applies_on_cuda(job) and _block(job.b.groups) >= _SHORTEST_BLOCK


def _in_blocks(x: Array, block: int) -> Array:
    """`x` with its first axis padded with zeros, and cut into [blocks, block]."""
    blocks = ceil_divide(len(x), block)
    padding = [(0, blocks * block - len(x))] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding).reshape(blocks, block, *x.shape[1:])


def _sums(job: Job, x: Array, packed: QArray) -> Array:
    if len(x) != 1:  # Under `vmap`.
        return in_turn.dot(job, x, packed)
    kernel, groups, block = packed.unpack(), packed.groups, _block(packed.groups)
    levels = jnp.moveaxis(groups.flatten(kernel.levels), groups.position, 0)
    row, levels = (_in_blocks(each.astype(job.wide_dtype), block) for each in (x[0], levels))
    row = lax.optimization_barrier(row)  # Or XLA may fuse what gives the row, and not the codes.
    sums = (jnp.expand_dims(row, range(2, levels.ndim)) * levels).sum(1)
    # XLA would merge the two reductions into one, which it does not fuse with the unpacking.
    sums = lax.optimization_barrier(sums)
    step = full_step(kernel.scale, Groups((), ()))
    if step is not None:  # Any scale but a block's has become one of the job's factors.
        sums *= jnp.moveaxis(step, groups.position, 0).astype(sums.dtype)
    return sums.sum(0)[None]


def multiply(job: Job) -> Array:
    """The wide sums."""
    return matrix.multiply(job, functools.partial(_sums, job), matrix.activation(job), job.b.pack())
