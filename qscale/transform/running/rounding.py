"""Quantizes a table, a bias or a kernel to floats, where no product gets its codes."""

from typing import Any

from qscale.numerics.encoding import Request
from qscale.numerics.groups import Axes
from qscale.numerics.quantizer import Quantizer
from qscale.ops.product import apply_function
from qscale.ops.quantize import fake_quantize_operand, with_noise
from qscale.transform.actions import Round
from qscale.transform.running import sites, stacks
from qscale.transform.running.sites import Context, Result, Site
from qscale.transform.running.tracked import Tracked, floats, track
from qscale.transform.tallies import Tallies


def _round(action: Round, context: Context, axes: Axes, kernel: Tracked) -> Result:
    settings, name, x = action.settings, action.role, floats(kernel)
    x = x if action.dtype is None else x.astype(action.dtype).astype(x.dtype)
    site = Site(settings=settings, role=name, axes=axes, kernel=x, key=kernel.key)
    site, found = sites.with_scales(site, kernel, context.observer)
    role = getattr(settings.config, name)
    if isinstance(role, Quantizer):
        state, request = site.scales.get(name), Request(role, axes)
        x = fake_quantize_operand(x, state, site.key, request, settings.implementation, name)
    else:
        x = apply_function(role, x, name)
    return x, found | context.observer.watch(site, None, None)[1]


def _round_each(
    action: Round, context: Context, axes: Axes, mapped: Axes, kernel: Tracked
) -> Result:
    if not mapped:
        return _round(action, context, axes, kernel)
    axis = mapped[-1]

    def one(_: None, member: Tracked) -> Result:
        return _round_each(action, context, stacks.without_axis(axes, axis), mapped[:-1], member)

    return stacks.each_member(one, None, kernel, (None, axis, axis))


def round_operand(action: Round, operand: Any, context: Context) -> tuple[Tracked, Tallies]:
    """A parameter's quantized values. A packed one is used as it is, but for noise."""
    kernel, role = track(operand), getattr(action.settings.config, action.role)
    keyed = sites.with_key(kernel, action.settings, context)
    if kernel.is_packed and isinstance(role, Quantizer) and role.noise:
        noisy = with_noise(floats(kernel), floats(kernel), role, keyed.key, action.role)
        return kernel.replace(value=noisy, is_rounded=True), {}
    if kernel.is_packed or kernel.is_rounded:
        return kernel, {}
    mapped = stacks.axes_to_map(kernel, {action.role: role}, action.stack)
    values, found = _round_each(action, context, action.axes, mapped, keyed)
    return kernel.replace(value=values, is_rounded=True), found
