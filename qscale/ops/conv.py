"""`conv_general_dilated`."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from qscale.numerics.groups import is_known
from qscale.numerics.qarray import QArray, product_dtype
from qscale.numerics.quantizer import Quantizer
from qscale.ops.config import ConfigLike, QuantConfig, as_config
from qscale.ops.primitives import Conv, resolve_precision
from qscale.ops.product import UNSCALED, Factors, Scales, deferred, is_deferred, product


def _border(op: Conv, shape: tuple[int, ...], value: float, dtype: Any) -> Array:
    """A padded input that is `value` in the padding and zero elsewhere, for every example."""
    inner, edges = list(shape), [(0, 0, 0)] * len(shape)
    batch, _, *spatial = op.numbers.lhs_spec
    inner[batch] = 1 if op.batch_groups == 1 else shape[batch]
    for axis, (low, high), dilation in zip(spatial, op.padding, op.lhs_dilation):
        inner[axis], edges[axis] = max((shape[axis] - 1) * dilation + 1, 0), (low, high, 0)
    return lax.pad(jnp.zeros(inner, dtype), jnp.asarray(value, dtype), edges)


def _integers(sizes: Any) -> tuple[int, ...]:
    """Sizes that can be hashed, from a sequence or a NumPy array. Symbolic ones stay."""
    return tuple(operator.index(n) if is_known(n) else n for n in sizes)


def _looks_ahead(padding: tuple[int, int], window: int) -> bool:
    """Whether an output certainly sees inputs after its own, along an axis that is so padded.

    If not, the axis may be time in a causal model: one that pads on the left, beforehand, or on
    both sides and trims; or whose layer has a window of one.
    """
    low, high = padding
    try:
        return low <= high and high > 0 and low < window - 1
    except jax.errors.InconclusiveDimensionOperation:  # It depends on a symbolic size.
        return False


def scaled_for(op: Conv, kernel: tuple[int, ...], config: QuantConfig, masked: bool) -> Conv:
    """`op` with a scale for each position of its input if it may be causal, else each example."""
    taps = (kernel[axis] for axis in op.numbers.rhs_spec[2:])
    window = [(count - 1) * spacing + 1 for count, spacing in zip(taps, op.rhs_dilation)]
    looks_ahead = set(op.lhs_dilation) <= {1} and all(map(_looks_ahead, op.padding, window))
    measured = isinstance(config.act, Quantizer) and config.act.rule.measured
    by_position = len(window) == 1 or masked or (measured and not looks_ahead)
    return dataclasses.replace(op, by_position=by_position, is_pointwise=set(window) == {1})


def convolve(
    op: Conv, lhs: Array, rhs: Array | QArray, *, config: QuantConfig, **options: Any
) -> Array:
    """The quantized `product`, with the input padded by the config's `pad_value`."""
    y = product(op, lhs, rhs, config=config, **options)
    if not config.pad_value:
        return y
    # The constant's share is a product of its own, so the input keeps its codes and fast paths.
    rank = len(op.strides)
    unpadded = dataclasses.replace(
        op, padding=((0, 0),) * rank, lhs_dilation=(1,) * rank, out_sharding=None
    )
    border = _border(op, lhs.shape, config.pad_value, product_dtype(lhs.dtype, rhs))
    return y + product(unpadded, border, rhs, config={"weight": config.weight}, **options)


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike | QArray,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
    *,
    config: ConfigLike = None,
    key: Array | None = None,
    implementation: str = "auto",
    scales: Scales | None = None,
    factors: Factors = UNSCALED,
    mask: ArrayLike | None = None,
) -> Array:
    """`lax.conv_general_dilated`, with the operands of its three products quantized.

    A measured scale of the input belongs to one position, since the convolution may be causal. It
    belongs to one example only if there are several spatial axes and no mask, and the padding
    makes every axis look ahead, as "SAME" does for a window over 1.

    The arguments are JAX's and `qscale.dot_general`'s. `mask` multiplies the kernel, and its zeros
    stay zero after quantizing. A `QArray` kernel has been multiplied already.
    """
    config, lhs = as_config(config), jnp.asarray(lhs)
    rhs = rhs if isinstance(rhs, QArray) else jnp.asarray(rhs)
    numbers = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    ones = (1,) * (lhs.ndim - 2)
    strides = _integers(window_strides)
    lhs_dilation = ones if lhs_dilation is None else _integers(lhs_dilation) or ones
    rhs_dilation = ones if rhs_dilation is None else _integers(rhs_dilation) or ones
    window = [(rhs.shape[a] - 1) * d + 1 for a, d in zip(numbers.rhs_spec[2:], rhs_dilation)]
    if isinstance(padding, str):
        if lhs_dilation != ones:
            raise ValueError(f"With a dilated input, give the padding as numbers, not {padding!r}.")
        image = [lhs.shape[a] for a in numbers.lhs_spec[2:]]
        padding = lax.padtype_to_pads(image, window, strides, padding)
    pads: Any = tuple(map(_integers, padding))
    op = Conv(
        numbers=numbers,
        by_position=False,
        strides=strides,
        padding=pads,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        feature_groups=feature_group_count,
        batch_groups=batch_group_count,
        precision=resolve_precision(precision),
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    mask = None if mask is None else jnp.asarray(mask, rhs.dtype)
    if mask is not None and mask.shape != rhs.shape:
        raise ValueError(f"The mask has shape {mask.shape}, but the kernel has {rhs.shape}.")
    if is_deferred(rhs, config, factors):
        lhs, rhs = deferred(lhs, rhs, config, key, implementation, scales, factors)
        return op(lhs, rhs if mask is None else rhs * mask.astype(rhs.dtype))
    if mask is not None and not isinstance(rhs, QArray):
        rhs = rhs * mask
    return convolve(
        scaled_for(op, rhs.shape, config, masked=mask is not None),
        lhs,
        rhs,
        config=config,
        key=key,
        implementation=implementation,
        scales=scales,
        factors=factors,
        mask=None if mask is None else mask != 0,
    )
