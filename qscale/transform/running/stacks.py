"""Runs a site for each layer or expert of a stack, where their scales must stay apart."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax

from qscale.numerics.groups import Axes
from qscale.ops.bilinear import Bilinear
from qscale.ops.config import QuantConfig, is_tensor_wide
from qscale.ops.primitives import Conv, Dot
from qscale.transform import tallies, views
from qscale.transform.running.sites import Result
from qscale.transform.running.tracked import Tracked

Runner = Callable[[Bilinear, Array, Tracked], Result]
"""Runs one product of an activation and a kernel."""


def axes_to_map(kernel: Tracked, roles: dict[str, Any], stack: Axes) -> Axes:
    """The kernel's axes along which a scale that one of `roles` has for a whole tensor varies."""
    axes = set(stack) if any(map(is_tensor_wide, roles.values())) else set()
    for name in _by_tensor(kernel, roles):
        axes |= {axis for axis, size in enumerate(kernel.companions[name].shape) if size != 1}
    return tuple(sorted(axis for axis in axes if kernel.value.shape[axis] != 1))


def _by_tensor(kernel: Tracked, roles: dict[str, Any]) -> list[str]:
    """The roles that have one stored scale for each member."""
    stored = (name for name in roles if name in kernel.companions)
    return [name for name in stored if roles[name].granularity == "tensor"]


def without_axis(axes: Axes, gone: int | None) -> Axes:
    """`axes`, as they are numbered once `vmap` has taken one away."""
    return axes if gone is None else tuple(a - (a > gone) for a in axes if a != gone)


def each_member(
    run: Callable[[Any, Tracked], Result],
    x: Any,
    kernel: Tracked,
    axes: tuple[int | None, int, int],
) -> Result:
    """`run` under `vmap`, along these axes of `x`, the kernel and the result."""
    parts, member = kernel.members(axes[1])
    count = kernel.value.shape[axes[1]]
    keys = None if kernel.key is None else jax.random.split(kernel.key, count)
    one = lambda x, parts, key: run(x, member(parts).replace(key=key))
    output, found = jax.vmap(one, (axes[0], 0, 0), (axes[2], 0))(x, parts, keys)
    return output, tallies.pool_stack(found)


def dot(run: Runner, axes: Axes, op: Dot, x: Array, kernel: Tracked) -> Result:
    """The product, by a `vmap` for each of the kernel's `axes`."""
    if not axes:
        return run(op, x, kernel)
    left, right, out = op.labels(x.shape, kernel.value.shape)
    label = right[axes[-1]]
    along = left.index(label) if label in left else None, axes[-1], out.index(label)
    numbers: Any = tuple(tuple(map(without_axis, pair, along)) for pair in op.dimension_numbers)
    inner = dataclasses.replace(op, dimension_numbers=numbers, out_sharding=None)
    return each_member(functools.partial(dot, run, axes[:-1], inner), x, kernel, along)


def _split_axis(shape: Sequence[int], axis: int, count: int) -> tuple[int, ...]:
    return (*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :])


def convolution(
    run: Runner, count: int, config: QuantConfig, op: Conv, x: Array, kernel: Tracked
) -> Result:
    """The `count` convolutions whose channels `vmap` has merged, each by itself again."""
    features, outputs = op.numbers.lhs_spec[1], op.numbers.out_spec[1]
    channels = op.numbers.rhs_spec[0]
    shape = _split_axis(kernel.value.shape, channels, count)
    view = views.reshaped(kernel.value.shape, shape)
    kernel = kernel.viewed(view, (), lambda w: w.reshape(shape))
    # The merging has repeated each member's one scale for all its channels.
    once = lambda name: lax.slice_in_dim(kernel.companions[name], 0, 1, axis=channels + 1)
    shared = {name: once(name) for name in _by_tensor(kernel, config.chosen())}
    kernel = kernel.replace(companions=kernel.companions | shared)
    has_own_inputs = op.feature_groups % count == 0
    if has_own_inputs:
        x = x.reshape(_split_axis(x.shape, features, count))
        op = dataclasses.replace(op, feature_groups=op.feature_groups // count)
    axes = features if has_own_inputs else None, channels, outputs
    output, found = each_member(functools.partial(run, op.abstractly()), x, kernel, axes)
    return lax.collapse(output, outputs, outputs + 2), found
