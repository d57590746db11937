"""Chooses how to multiply, by platform, format and shape.

Every method gives the float product of the dequantized operands, to rounding.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from jax import Array, lax

from qscale.ops.methods import (
    experts,
    floats,
    in_turn,
    narrow,
    one_row,
    packed_words,
    streaming,
    tensor_cores,
    xnor,
)
from qscale.ops.methods.job import Job, Multiply

CPU, CUDA, TPU, OTHER = "cpu", "cuda", "tpu", "default"
PLATFORMS = OTHER, CPU, CUDA, TPU


class Method(NamedTuple):
    """A row of the table.

    Attributes:
        platforms: Where it may be used.
        applies: Whether it can do a job, and is the best way to.
        sums: The job's sums, before its factors.
        unless: Picks out the jobs that it leaves to later rows all the same.
    """

    platforms: tuple[str, ...]
    applies: Callable[[Job], bool]
    sums: Multiply
    unless: Callable[[Job], bool] = lambda job: False

    def takes(self, job: Job) -> bool:
        """Whether this row does `job`, if no earlier one does."""
        return self.applies(job) and not self.unless(job)


class Detour(NamedTuple):
    """A row that may hand its job on: a GPU kernel, which can decline when it is lowered, say.

    Attributes:
        platforms: Where it may be used.
        takes: Whether a job comes this way.
        multiply: The job's result, given the job and what the later rows would do with it.
    """

    platforms: tuple[str, ...]
    takes: Callable[[Job], bool]
    multiply: Callable[[Job, Multiply], Array]


TABLE = (
    Method((CPU,), xnor.applies, xnor.multiply),
    Method((CPU,), streaming.applies, streaming.multiply),
    Detour((CPU,), in_turn.applies_on_cpu, in_turn.multiply),
    Method((CPU,), narrow.is_int8_dot, narrow.int8_dot, unless=narrow.is_slow_on_cpu),
    Method((CPU,), experts.applies, experts.multiply, unless=narrow.is_slow_on_cpu),
    Method((CPU,), floats.sums_over_batch_axes, floats.over_flat_rows),
    Detour((CUDA,), packed_words.applies, packed_words.multiply),
    Method((CUDA,), one_row.applies, one_row.multiply),
    Detour((CUDA,), in_turn.applies_on_cuda, in_turn.multiply),
    Detour((CUDA,), tensor_cores.applies, tensor_cores.multiply),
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

    detours: tuple[Callable[[Job, Multiply], Array], ...]
    sums: Multiply

    def __call__(self, job: Job) -> Array:
        if not self.detours:
            return job.scaled(self.sums(job))
        first, *others = self.detours
        return first(job, _Choice(tuple(others), self.sums))


def _choose(job: Job, platform: str) -> _Choice:
    detours: list[Callable[[Job, Multiply], Array]] = []
    for row in TABLE:
        if platform not in row.platforms or not row.takes(job):
            continue
        if isinstance(row, Method):
            return _Choice(tuple(detours), row.sums)
        detours.append(row.multiply)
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
