"""Sends a product with a kernel, or one of attention's, to the quantized ops."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics.groups import Axes
from qscale.numerics.qarray import QArray
from qscale.ops import attention, conv, ragged
from qscale.ops.bilinear import Tensor
from qscale.ops.dot import swapped
from qscale.ops.primitives import Conv, Dot, RaggedDot, Swapped, dot_numbers
from qscale.ops.product import UNSCALED, product
from qscale.transform import equations
from qscale.transform.actions import Attend, Multiply, Settings
from qscale.transform.equations import Equation
from qscale.transform.running import sites, stacks
from qscale.transform.running.sites import PROBE, Context, Result, Site
from qscale.transform.running.stacks import Runner
from qscale.transform.running.tracked import MASK, Tracked, bare, floats, track

LAYER_SCOPE = "qscale_layer"


def _jax_options(equation: Equation) -> dict[str, Any]:
    names = "precision", "preferred_element_type", "out_sharding"
    return {name: equation.params[name] for name in names}


def _swapped_options(options: dict[str, Any], order: Axes) -> dict[str, Any]:
    """The options of a dot with its operands exchanged, whose result `order` transposes back."""
    precision, sharding = options["precision"], options["out_sharding"]
    if sharding is not None:
        names = dict(zip(order, sharding.spec))
        sharding = sharding.update(spec=jax.P(*map(names.get, range(len(order)))))
    is_pair = type(precision) is tuple  # A `lax.DotAlgorithm` is a named tuple.
    return options | {
        "precision": precision[::-1] if is_pair else precision,
        "out_sharding": sharding,
    }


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


def _dot(run: Runner, equation: Equation, action: Multiply, x: Array, kernel: Tracked) -> Result:
    numbers, options = dot_numbers(equation.params["dimension_numbers"]), _jax_options(equation)
    roles = {name: x for name, x in action.settings.config.chosen().items() if name != "bias"}
    axes = stacks.axes_to_map(kernel, roles, action.stack)
    if action.position == 1:
        return stacks.dot(run, axes, Dot(numbers, **options), x, kernel)
    numbers, order = swapped(numbers, kernel.value.ndim, x.ndim)
    op = Dot(numbers, **_swapped_options(options, order))
    output, found = stacks.dot(run, axes, op, x, kernel)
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
        return stacks.convolution(run, action.members, action.settings.config, op, x, kernel)
    return run(op, x, kernel)


def multiply(
    equation: Equation, action: Multiply, operands: Sequence[Any], context: Context
) -> Result:
    """A product with a kernel."""
    settings, kernel = action.settings, track(operands[action.position])
    is_float = settings.config.empty and settings.factors is None and not kernel.is_packed
    if is_float and not context.observer.is_active:
        return equations.rebind(equation, list(map(floats, operands)))[0], {}
    x, kernel = floats(operands[1 - action.position]), sites.with_key(kernel, settings, context)
    group_sizes = operands[2] if len(operands) > 2 else None
    run = functools.partial(_run, settings, context, group_sizes)
    with jax.named_scope(LAYER_SCOPE):
        if equation.primitive.name == equations.DOT:
            return _dot(run, equation, action, x, kernel)
        if equation.primitive.name == equations.CONVOLUTION:
            return _convolution(run, equation, action, x, kernel)
        numbers = equation.params["ragged_dot_dimension_numbers"]
        op = ragged.describe(numbers, **_jax_options(equation))
        return run(op, ragged.without_spare_rows(op, x, kernel.value.shape, operands[2]), kernel)


def _weights_position(pair: Sequence[Any], contracted: Sequence[Axes]) -> int | None:
    """The position of what weighs the rows of a packed operand, as probabilities do values'."""
    for position, (x, axes) in enumerate(zip(pair, contracted)):
        if isinstance(x, QArray) and not set(x.row_axes) & set(axes):
            return 1 - position
    return None


def of_activations(
    equation: Equation, action: Attend | None, operands: Sequence[Any], context: Context
) -> Array:
    """A dot of two activations that is attention's, or of which one is packed."""
    (left, right), options = map(bare, operands), _jax_options(equation)
    numbers = dot_numbers(equation.params["dimension_numbers"])
    if action is None:
        quantizer, weights = None, _weights_position((left, right), numbers[0])
    else:
        quantizer, weights = action.quantizer, action.probabilities
        key = context.site_key() if quantizer.random else None
        options |= dict(key=key, implementation=action.implementation)
    if weights is None:
        return attention.scores(left, right, numbers, quantizer, **options)
    if weights == 0:
        return attention.weighted_values(floats(left), right, numbers, quantizer, **options)
    numbers, order = swapped(numbers, left.ndim, right.ndim)
    options = _swapped_options(options, order)
    weighted = attention.weighted_values(floats(right), left, numbers, quantizer, **options)
    return lax.transpose(weighted, order)
