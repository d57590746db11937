"""Carries out the actions that quantize: a product with a kernel, a rounding, and attention."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics.encoding import Request
from qscale.numerics.groups import Axes
from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer
from qscale.ops import attention, conv, ragged
from qscale.ops.bilinear import Bilinear, Tensor
from qscale.ops.dot import swapped
from qscale.ops.primitives import Conv, Dot, RaggedDot, Swapped, dot_numbers
from qscale.ops.product import UNSCALED, apply_function, product
from qscale.ops.quantize import fake_quantize_operand, with_noise
from qscale.transform import equations, sites, tallies, views
from qscale.transform.actions import Attend, Multiply, Round, Settings
from qscale.transform.equations import Equation
from qscale.transform.sites import Context, Site
from qscale.transform.tallies import Tallies
from qscale.transform.tracked import MASK, Tracked, bare, floats, track
from qscale.transform.uses import is_tensor_wide

Result = tuple[Array, Tallies]
LAYER_SCOPE = "qscale_layer"
PROBE = 0


def _jax_options(equation: Equation) -> dict[str, Any]:
    names = "precision", "preferred_element_type", "out_sharding"
    return {name: equation.params[name] for name in names}


def _keyed(kernel: Tracked, settings: Settings, context: Context) -> Tracked:
    """The kernel with the key of its site."""
    needed = settings.config.random
    return kernel.replace(key=context.site_key(kernel.key, settings.axis_name) if needed else None)


def _axes_to_map(kernel: Tracked, settings: Settings, stack: Axes) -> Axes:
    """The kernel's axes along which a scale for a whole tensor must vary."""
    config, shape = settings.config, kernel.value.shape
    axes = set(stack) if any(map(is_tensor_wide, config.chosen().values())) else set()
    for name, slots in kernel.companions.items():
        role = getattr(config, name, None)
        if isinstance(role, Quantizer) and (name != "weight" or role.granularity == "tensor"):
            axes |= {axis for axis in range(len(shape)) if slots.shape[axis] != 1}
    return tuple(sorted(axis for axis in axes if shape[axis] != 1))


def _each_member(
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


def _run(
    settings: Settings, context: Context, group_sizes: Any, op: Any, x: Array, kernel: Tracked
) -> Result:
    """One layer's or expert's product."""
    mask = kernel.companions.get(MASK)
    mask = None if mask is None else jnp.broadcast_to(mask[..., 0], kernel.value.shape)
    if kernel.is_rounded:
        settings = dataclasses.replace(settings, config=settings.config.replace(weight=None))
    _, labels, out = op.labels(x.shape, kernel.value.shape)
    axes = Tensor(kernel.value.shape, labels).axes_missing_from(Tensor((), out))
    role = None if kernel.is_rounded else "weight"
    site = Site(
        settings=settings,
        op=op,
        role=role,
        axes=axes,
        x=x,
        kernel=kernel.value,
        mask=mask,
        group_sizes=group_sizes,
        key=kernel.key,
    )
    site, found = sites.with_scales(site, kernel, context.observer)
    options: dict[str, Any] = dict(
        config=settings.config,
        key=site.key,
        implementation=settings.implementation,
        scales=site.scales,
        factors=settings.factors or UNSCALED,
        mask=mask,
    )
    if isinstance(op, RaggedDot):
        output = ragged.multiply(op, x, site.kernel, group_sizes, **options)
    else:
        output = (conv.convolve if isinstance(op, Conv) else product)(op, x, site.kernel, **options)
    output, watched = context.observer.watch(site, output, context.probes.get(PROBE))
    return output, found | watched


Runner = Callable[[Bilinear, Array, Tracked], Result]


def _mapped_dot(run: Runner, axes: Axes, op: Dot, x: Array, kernel: Tracked) -> Result:
    """The product, by a `vmap` for each of the kernel's `axes`."""
    if not axes:
        return run(op, x, kernel)
    left, right, out = op.labels(x.shape, kernel.value.shape)
    label = right[axes[-1]]
    along = left.index(label) if label in left else None, axes[-1], out.index(label)

    def without(own: Axes, gone: int | None) -> Axes:
        return own if gone is None else tuple(a - (a > gone) for a in own if a != gone)

    numbers: Any = tuple(tuple(map(without, pair, along)) for pair in op.dimension_numbers)
    inner = dataclasses.replace(op, dimension_numbers=numbers, out_sharding=None)
    return _each_member(functools.partial(_mapped_dot, run, axes[:-1], inner), x, kernel, along)


def _dot(run: Runner, equation: Equation, action: Multiply, x: Array, kernel: Tracked) -> Result:
    numbers, options = dot_numbers(equation.params["dimension_numbers"]), _jax_options(equation)
    axes = _axes_to_map(kernel, action.settings, action.stack)
    if action.position == 1:
        return _mapped_dot(run, axes, Dot(numbers, **options), x, kernel)
    numbers, order = swapped(numbers, kernel.value.ndim, x.ndim)
    options["precision"] = Swapped(Dot(numbers, **options)).precision
    if sharding := options["out_sharding"]:
        names = dict(zip(order, sharding.spec))
        spec = jax.P(*(names.get(axis) for axis in range(len(order))))
        options["out_sharding"] = sharding.update(spec=spec)
    output, found = _mapped_dot(run, axes, Dot(numbers, **options), x, kernel)
    return lax.transpose(output, order), found


def _with_own_padding(op: Conv, x: Array, padding: Any) -> tuple[Conv, Array]:
    """Moves the zeros around `x` into the convolution, since binary codes have no zero."""
    if padding is None or set(op.lhs_dilation) != {1}:
        return op, x
    pads = list(op.padding)
    for index, axis in enumerate(op.numbers.lhs_spec[2:]):
        low, high = padding[axis]
        x = lax.slice_in_dim(x, low, x.shape[axis] - high, axis=axis)
        pads[index] = pads[index][0] + low, pads[index][1] + high
    return dataclasses.replace(op, padding=tuple(pads)), x


def _split_axis(shape: Sequence[int], axis: int, count: int) -> tuple[int, ...]:
    return (*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :])


def _unmerged(
    run: Runner, count: int, by_tensor: Sequence[str], op: Conv, x: Array, kernel: Tracked
) -> Result:
    """Undoes what `vmap` does to `count` convolutions, whose scales must stay apart."""
    features, channels, outputs = (
        op.numbers.lhs_spec[1],
        op.numbers.rhs_spec[0],
        op.numbers.out_spec[1],
    )
    shape = _split_axis(kernel.value.shape, channels, count)
    kernel = kernel.viewed(
        views.reshaped(kernel.value.shape, shape), (), lambda w: w.reshape(shape)
    )
    first = lambda slots: lax.slice_in_dim(slots, 0, 1, axis=channels + 1)
    shared = {n: first(s) for n, s in kernel.companions.items() if n in by_tensor}
    kernel = kernel.replace(companions=kernel.companions | shared)
    own_inputs = op.feature_groups % count == 0
    if own_inputs:
        x = x.reshape(_split_axis(x.shape, features, count))
        op = dataclasses.replace(op, feature_groups=op.feature_groups // count)
    one = functools.partial(run, op.abstractly())
    output, found = _each_member(
        one, x, kernel, (features if own_inputs else None, channels, outputs)
    )
    return lax.collapse(output, outputs, outputs + 2), found


def _convolution(
    run: Runner, equation: Equation, action: Multiply, x: Array, kernel: Tracked
) -> Result:
    params = equation.params
    op = Conv(
        numbers=params["dimension_numbers"],
        by_position=False,
        strides=params["window_strides"],
        padding=params["padding"],
        lhs_dilation=params["lhs_dilation"],
        rhs_dilation=params["rhs_dilation"],
        feature_groups=params["feature_group_count"],
        batch_groups=params["batch_group_count"],
        **_jax_options(equation),
    )
    if action.position == 0:
        return run(Swapped(op), x, kernel)
    op, x = _with_own_padding(op, x, action.padding)
    op = conv.scaled_for(op, kernel.value.shape, action.settings.config, MASK in kernel.companions)
    if action.members > 1 and op.batch_groups == 1:
        by_tensor = [
            n
            for n, role in action.settings.config.chosen().items()
            if getattr(role, "granularity", None) == "tensor"
        ]
        return _unmerged(run, action.members, by_tensor, op, x, kernel)
    return run(op, x, kernel)


def multiply(
    equation: Equation, action: Multiply, operands: Sequence[Any], context: Context
) -> Result:
    """A product with a kernel."""
    settings, kernel = action.settings, track(operands[action.position])
    is_float = settings.config.empty and settings.factors is None and not kernel.is_packed
    if is_float and not context.observer.is_active:
        return equations.rebind(equation, list(map(floats, operands)))[0], {}
    x, kernel = floats(operands[1 - action.position]), _keyed(kernel, settings, context)
    group_sizes = operands[2] if len(operands) > 2 else None
    run = functools.partial(_run, settings, context, group_sizes)
    with jax.named_scope(LAYER_SCOPE):
        if equation.primitive.name == equations.DOT:
            return _dot(run, equation, action, x, kernel)
        if equation.primitive.name == equations.CONVOLUTION:
            return _convolution(run, equation, action, x, kernel)
        numbers = equation.params["ragged_dot_dimension_numbers"]
        return run(ragged.describe(numbers, **_jax_options(equation)), x, kernel)


def _round_one(
    action: Round, context: Context, axes: Axes, mapped: Axes, _: None, kernel: Tracked
) -> Result:
    if mapped:
        axis = mapped[-1]
        inner = tuple(a - (a > axis) for a in axes if a != axis)
        run = functools.partial(_round_one, action, context, inner, mapped[:-1])
        return _each_member(run, None, kernel, (None, axis, axis))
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


def round_operand(action: Round, operand: Any, context: Context) -> tuple[Tracked, Tallies]:
    """A parameter's quantized values, as floats. A packed one is used as it is, but for noise."""
    kernel, role = track(operand), getattr(action.settings.config, action.role)
    keyed = _keyed(kernel, action.settings, context)
    if kernel.is_packed and isinstance(role, Quantizer) and role.noise:
        values = floats(kernel)
        return kernel.unpacked().replace(
            value=with_noise(values, values, role, keyed.key, action.role)
        ), {}
    if kernel.is_packed or kernel.is_rounded:
        return kernel, {}
    own = {n: slots for n, slots in kernel.companions.items() if n == action.role}
    keyed = keyed.replace(companions=own)
    mapped = _axes_to_map(keyed, action.settings, action.stack)
    values, found = _round_one(action, context, action.axes, mapped, None, keyed)
    return kernel.replace(value=values, is_rounded=True), found


def of_activations(
    equation: Equation, action: Attend | None, operands: Sequence[Any], context: Context
) -> Array:
    """A dot of two activations that is attention's, or of which one is packed."""
    pair, options = list(map(bare, operands)), _jax_options(equation)
    numbers = dot_numbers(equation.params["dimension_numbers"])
    quantizer = action and action.quantizer
    if action:
        key = context.site_key() if action.quantizer.random else None
        options |= dict(key=key, implementation=action.implementation)
        weights = action.probabilities
    else:  # A packed operand whose rows are not what is summed has scales that can fold.
        across = (
            isinstance(x, QArray) and not set(x.row_axes) & set(axes)
            for x, axes in zip(pair, numbers[0])
        )
        weights = next(
            (1 - position for position, is_across in enumerate(across) if is_across), None
        )
    if weights is None:
        return attention.scores(*pair, numbers, quantizer, **options)  # type: ignore[call-arg]
    if weights == 0:
        return attention.weighted_values(floats(pair[0]), pair[1], numbers, quantizer, **options)
    numbers, order = swapped(numbers, pair[0].ndim, pair[1].ndim)
    options["out_sharding"] = None
    return attention.weighted_values(
        floats(pair[1]), pair[0], numbers, quantizer, **options
    ).transpose(order)
