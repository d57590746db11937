"""Quantizes new values as a `QArray` was, which holds codes and scales but not its quantizer."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from qscale.numerics import encoding
from qscale.numerics.block_formats import BLOCK_FORMATS, SharedExponent
from qscale.numerics.formats import FORMATS, Float
from qscale.numerics.groups import Axes, Groups
from qscale.numerics.qarray import Coded, QArray, full_step
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.scales import AbsMax, AbsMean, Fixed, MinMax, Scale, ScaleRule


def _rule(model: QArray) -> ScaleRule:
    """The usual rule that gives such parts. A fixed scale looks measured, and becomes so."""
    if model.scale is None or model.format.name == "bfloat16":
        return Fixed(1.0)
    if model.zero_point is not None:
        return MinMax()
    if model.scale.dtype == SharedExponent.step_dtype:
        return SharedExponent()
    return AbsMean() if model.format.name in ("binary", "ternary", "int2") else AbsMax()


def _rounded(step: Array, dtype: DTypeLike) -> Array:
    """The float32 steps that `dtype` holds. None that is positive becomes 0 or ∞."""
    for format in FORMATS.values():
        if isinstance(format, Float) and format.bits < 32 and format.native == dtype:
            smallest = 2.0 ** max(format.min_exponent - format.mantissa, -126)
            return jnp.where(step > 0, jnp.clip(format.round(step), smallest, format.high), step)
    return step


@functools.partial(jax.jit, static_argnums=2)
def encode_like(x: Array, model: QArray, axes: Axes) -> QArray:
    """`x`, with rows along `axes`, in the format, granularity and dtypes of `model`."""
    format, groups = model.format, Groups(x.shape, axes, model.groups.granularity)
    rule, x = _rule(model), x.astype(jnp.float32)
    has_own_rule = format.name in BLOCK_FORMATS
    request = encoding.Request(Quantizer(format.name, scale=None if has_own_rule else rule), axes)

    exact = stored = Scale(None)
    if model.scale is not None:
        state = groups.reduce(lambda part, axes: rule.measure(part, axes, request.grid), x)
        step, zero_point, _ = rule.scale(state, request.grid)
        step = jnp.ones(groups.scale_shape, jnp.float32) if step is None else step
        exact = Scale(_rounded(step, model.scale.dtype), zero_point)
        dtypes = Scale(model.scale, model.zero_point)
        stored = jax.tree.map(lambda new, old: new.astype(old.dtype), exact, dtypes)

    shift = None if exact.zero_point is None else groups.expand(exact.zero_point)
    levels, _ = encoding.round_levels(x, full_step(exact, groups), shift, None, {}, request)
    levels = levels.astype(format.level_dtype(shift is not None))
    coded = Coded(levels, stored, None, format, groups, model.dtype)
    if format.native:
        packed = coded.pack()
        return dataclasses.replace(packed, codes=packed.codes.astype(model.codes.dtype))
    return coded.pack(model.codes.dtype if groups.length == model.groups.length else None)
