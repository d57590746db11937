"""Chooses how to multiply, by platform, format and shape.

Every method gives the float product of the dequantized operands, to rounding.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from jax import Array, lax

from qscale.ops.methods import experts, floats, narrow, streaming, tensor_cores, xnor
from qscale.ops.methods.job import Job

CPU, CUDA, TPU, OTHER = "cpu", "cuda", "tpu", "default"
PLATFORMS = OTHER, CPU, CUDA, TPU


class Method(NamedTuple):
    """A row of the table.

    Attributes:
        platforms: Where it may be used.
        applies: Whether it can do a job, and is the best way to.
        sums: The job's sums, before its factors. None stands for the GPU kernel, which leaves the
            job to the next row if it declines when it is lowered.
        unless: Picks out the jobs that it leaves to later rows all the same.
    """

    platforms: tuple[str, ...]
    applies: Callable[[Job], bool]
    sums: Callable[[Job], Array] | None
    unless: Callable[[Job], bool] = lambda job: False

    def takes(self, job: Job, platform: str) -> bool:
        """Whether this row does `job` on `platform`, if no earlier one does."""
        return platform in self.platforms and self.applies(job) and not self.unless(job)


TABLE = (
    Method((CPU,), xnor.applies, xnor.multiply),
    Method((CPU,), streaming.applies, streaming.multiply),
    Method((CPU,), narrow.is_int8_dot, narrow.int8_dot, unless=narrow.is_slow_on_cpu),
    Method((CPU,), experts.applies, experts.multiply, unless=narrow.is_slow_on_cpu),
    Method((CPU,), floats.sums_over_batch_axes, floats.over_flat_rows),
    Method((CUDA,), tensor_cores.applies, None),
    Method((CUDA,), narrow.must_widen_on_cuda, narrow.widened_dot),
    Method((CUDA,), narrow.needs_full_fp8_sums, narrow.full_fp8_dot),
    Method((CUDA, TPU, OTHER), narrow.is_int8_dot, narrow.int8_dot),
    Method((CUDA, TPU, OTHER), narrow.is_fp8_dot, narrow.fp8_dot),
    Method((CUDA,), experts.applies, experts.multiply, unless=narrow.is_unsafe_on_cuda),
    Method((TPU, OTHER), experts.applies, experts.multiply),
    Method((TPU,), narrow.is_8_bit_convolution, narrow.convolution),
    Method(PLATFORMS, floats.is_wide_dot, floats.wide_dot),
    Method(PLATFORMS, floats.needs_wide_sums, floats.on_wide_operands),
    Method(PLATFORMS, lambda job: True, floats.multiply),
)
"""A job takes the first method that applies to it on its platform."""


@dataclasses.dataclass(frozen=True)
class _Choice:
    """What a platform does with a job."""

    sums: Callable[[Job], Array]
    tries_kernel: bool

    def by_xla(self, job: Job) -> Array:
        return job.scaled(self.sums(job))

    def __call__(self, job: Job) -> Array:
        return tensor_cores.multiply(job, self.by_xla) if self.tries_kernel else self.by_xla(job)


def _choose(job: Job, platform: str) -> _Choice:
    tries_kernel = False
    for method in TABLE:
        if method.takes(job, platform):
            if method.sums is not None:
                return _Choice(method.sums, tries_kernel)
            tries_kernel = True
    raise AssertionError("The last row of the table takes every job.")


def multiply(job: Job) -> Array:
    """The job's result. Each method that a platform takes is traced, and one is lowered."""
    choices = {platform: _choose(job, platform) for platform in PLATFORMS}
    default = choices.pop(OTHER)
    branches = {
        platform: functools.partial(choice, job)
        for platform, choice in choices.items()
        if choice != default
    }
    if not branches:
        return default(job)
    return lax.platform_dependent(default=functools.partial(default, job), **branches)
