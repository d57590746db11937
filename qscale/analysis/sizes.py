"""How many bytes a model's codes take, as a function of the widths that it learns."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from qscale.numerics.quantizer import Quantizer
from qscale.numerics.stored_scales import StepAndRange
from qscale.transform.models import OpenModel, open_model
from qscale.transform.programs import PARAMS
from qscale.transform.surveying.uses import Use


class Size(NamedTuple):
    """Bytes of codes in the quantized layers. Scales and biases are left out.

    Attributes:
        weights: All the kernels.
        activations: All the layers' inputs, for one example.
        largest_activation: The largest of those inputs.
    """

    weights: Array
    activations: Array
    largest_activation: Array


def quantized_uses(opened: OpenModel, inputs: Any) -> list[Use]:
    """The uses of the model's own parameters that have a config."""
    found = opened.trace(inputs)[0].survey.uses
    is_own = lambda use: use.path is not None and (PARAMS, *use.path) in opened.variables
    return [use for use in found if is_own(use) and not use.config.empty]


def _bits(opened: OpenModel, use: Use, name: str, dtype: Any) -> Array:
    role = getattr(use.config, name)
    if not isinstance(role, Quantizer):
        return jnp.float32(8 * dtype.itemsize)
    if not isinstance(role.rule, StepAndRange):
        return jnp.float32(role.element.bits)
    state: Any = opened.program.read_scale(opened.variables, use.path or (), name, role)
    return role.rule.bits(state, role.grid)


def model_size(model: Any, /, *arguments: Any, **keywords: Any) -> Size:
    """The model's size, differentiable in the widths that `StepAndRange` learns. It only traces.

    Args:
        model: A quantized Linen or NNX model, or a function from `quantize_fn`.
        *arguments: The variables or parameters, unless the model is NNX's, and then its inputs.
            Only the shapes of those matter, and their first axis counts examples.
        **keywords: For `model.apply`, the function, or the NNX model's call.

    Returns:
        The bytes of the weights and of the activations, as float32 scalars.
    """
    opened, inputs = open_model(model, arguments, keywords)
    zero = jnp.float32(0)
    weights, totals, largest = {}, {}, [zero]
    for use in quantized_uses(opened, inputs):
        if use.kind == "bias":
            continue
        weights[use.path] = use.parameter.size / 8 * _bits(opened, use, "weight", use.dtype).mean()
        if use.product:
            x, span = use.act, use.spans[0]
            size = math.prod(x.shape[x.ndim > 1 :]) / 8 * _bits(opened, use, "act", x.dtype)
            layers = math.prod(use.parameter.aval.shape[axis] for axis in span.stack)
            at_once = math.prod(use.spot.aval.shape[axis] for axis in use.spans[-1].stack)
            totals[use.path] = size.mean() * max(layers // max(at_once, 1), 1)
            largest.append(size.max())
    return Size(sum(weights.values(), zero), sum(totals.values(), zero), jnp.stack(largest).max())
