"""A forward product seen as rows [rows, length] times the columns of a packed kernel."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array, lax

from qscale.numerics.groups import is_known
from qscale.numerics.qarray import Coded
from qscale.ops.methods.job import Job

Kernel = TypeVar("Kernel")


def is_matrix_product(job: Job) -> bool:
    """Whether the job is such a product, of known sizes and on one device."""
    product, kernel = job.product, job.b
    if not (job.can_loop and product.is_dot and is_known(*job.a.shape, *kernel.shape)):
        return False
    shared = tuple(a for a, label in enumerate(product.rhs.labels) if label in product.lhs.labels)
    return kernel.groups.axes == shared == product.rhs.axes_missing_from(product.out)


def row_count(job: Job) -> int:
    """The number of the activation's rows."""
    return math.prod(job.a.shape) // job.length


def activation(job: Job) -> Array:
    """The activation as floats, less any scale that has become a factor."""
    return job.a.values(job.dtype) if isinstance(job.a, Coded) else job.a


def _mapping_to_rows(product: Callable[[Array, Kernel], Array]) -> Callable[[Array, Kernel], Array]:
    """Under `vmap`, more examples are more rows, and so do not each expand the kernel."""
    mapped = jax.custom_batching.custom_vmap(product)

    @mapped.def_vmap
    def rule(count: int, is_mapped: list, x: Array, kernel: Kernel) -> tuple[Array, bool]:
        if any(jax.tree.leaves(is_mapped[1])) or not (is_known(count) and count):
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_mapped))
            return jax.vmap(product, axes)(x, kernel), True
        sums = mapped(x.reshape(-1, x.shape[-1]), kernel)
        return sums.reshape(*x.shape[:2], *sums.shape[1:]), True

    return mapped


def multiply(job: Job, method: Callable[[Array, Kernel], Array], x: Array, kernel: Kernel) -> Array:
    """The job's sums.

    Args:
        job: One for which `is_matrix_product` holds.
        method: Takes [rows, length] and `kernel`. It gives [rows, columns...], with the columns in
            the order of the kernel's axes. Under `vmap` it gets more rows than the job has.
        x: The activation, in its own shape.
        kernel: A pytree that stands for the job's kernel.
    """
    product = job.product
    left, right = product.lhs.labels, product.rhs.labels
    rows, summed = [a for a in left if a not in right], [a for a in right if a in left]
    x = lax.transpose(x, [left.index(label) for label in rows + summed])
    sums = _mapping_to_rows(method)(x.reshape(-1, job.length), kernel)
    order = rows + [label for label in right if label not in left]
    sizes = dict(zip(product.out.labels, product.out.shape))
    sums = sums.reshape([sizes[label] for label in order])
    return lax.transpose(sums, [order.index(label) for label in product.out.labels])
