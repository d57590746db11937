"""Unit-scaled products. Their factors apply to the accumulators, after any quantizer."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from qscale.numerics.qarray import QArray, product_dtype
from qscale.ops.config import ConfigLike
from qscale.ops.conv import conv_general_dilated
from qscale.ops.dot import dot_general, einsum
from qscale.ops.primitives import channels_last
from qscale.ops.product import Factors
from qscale.ops.quantize import as_float
from qscale.unit.factors import constrain, inverse

Kernel = ArrayLike | QArray
Padding = str | Sequence[tuple[int, int]]

_PADDINGS = ("SAME", "VALID", "CAUSAL")


def _operands(inputs: ArrayLike, kernel: Kernel) -> tuple[Array, Array | QArray]:
    inputs, kernel = as_float(inputs), kernel if isinstance(kernel, QArray) else as_float(kernel)
    dtype = product_dtype(inputs.dtype, kernel)
    return inputs.astype(dtype), kernel if isinstance(kernel, QArray) else kernel.astype(dtype)


def _linear(
    inputs: ArrayLike, weights: Kernel, scale_for: str, power: float, **options: Any
) -> Array:
    inputs, weights = _operands(inputs, weights)
    if weights.ndim != 2:
        raise ValueError(f"weights must have rank 2, [in, out], got shape {weights.shape}.")
    fan_in, fan_out = weights.shape
    if inputs.shape[-1:] != (fan_in,):
        raise ValueError(
            f"inputs must have rank 1 or more and shape [..., {fan_in}] for weights of shape "
            f"{weights.shape}, got shape {inputs.shape}."
        )
    forward, backward = constrain(scale_for, inverse(fan_in, power), inverse(fan_out, 0.5))
    factors = Factors(forward, backward, rows=math.prod(inputs.shape[:-1]))
    axes = ((inputs.ndim - 1,), (0,)), ((), ())
    return dot_general(inputs, weights, axes, factors=factors, **options)


def pointwise(
    inputs: ArrayLike,
    weights: Kernel,
    scale_for: str = "both",
    *,
    config: ConfigLike = None,
    key: Array | None = None,
    **options: Any,
) -> Array:
    """`inputs @ weights`, scaled. The weights' gradient is a mean over the rows, not a sum.

    Args:
        inputs: `[..., I]`.
        weights: `[I, O]`, of variance 1. A `QArray` is used as it is.
        scale_for: The factor that the output and the inputs' gradient share: "forward" I^-1/2,
            "backward" O^-1/2, "both" (I O)^-1/4, "both_arithmetic" ((I + O) / 2)^-1/2 or "both_min"
            max(I, O)^-1/2. With "separate" each has its own, which gives a wrong gradient if
            `inputs` also reaches the loss by another path.
        config: What to quantize. The quantizers see the tensors before any factor.
        key: A random key, for stochastic rounding and noise.
        **options: For `qscale.dot_general`, such as `implementation` and `out_sharding`.
    """
    return _linear(inputs, weights, scale_for, 0.5, config=config, key=key, **options)


def readout(
    inputs: ArrayLike,
    weights: Kernel,
    scale_for: str = "separate",
    *,
    config: ConfigLike = None,
    key: Array | None = None,
    **options: Any,
) -> Array:
    """`pointwise` for a model's last layer, whose forward factor is 1/I as µP requires."""
    return _linear(inputs, weights, scale_for, 1.0, config=config, key=key, **options)


def matmul(
    left: ArrayLike,
    right: Kernel,
    scale_for: str = "forward",
    *,
    config: ConfigLike = None,
    key: Array | None = None,
    **options: Any,
) -> Array:
    """`[..., P, Q] @ [..., Q, R]` of two activations, so `scale_for` binds both gradients.

    Unconstrained, the factors are Q^-1/2, and R^-1/2 and P^-1/2 for the gradients. `config` treats
    `right` as the weight. The other arguments are `pointwise`'s.
    """
    left, right = _operands(left, right)
    if min(left.ndim, right.ndim) < 2 or left.shape[-1] != right.shape[-2]:
        raise ValueError(
            "left and right must have rank 2 or more, and shapes [..., P, Q] and [..., Q, R], "
            f"got {left.shape} and {right.shape}."
        )
    sizes = left.shape[-1], right.shape[-1], left.shape[-2]
    factors = Factors(*constrain(scale_for, *(inverse(size, 0.5) for size in sizes)))
    options |= dict(config=config, key=key, factors=factors)
    return einsum("...pq,...qr->...pr", left, right, **options)


def per_axis(name: str, value: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """One positive integer for each of `rank` spatial axes."""
    values: Any = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if len(values) != rank or not all(isinstance(v, int | np.integer) and v > 0 for v in values):
        raise ValueError(f"{name} must be a positive integer, or {rank} of them, got {value!r}.")
    return tuple(map(int, values))


def _pads(padding: Padding, image: Any, window: Any, strides: Any) -> Sequence[tuple[int, int]]:
    if not isinstance(padding, str):
        if np.shape(padding) == (len(image), 2):
            return padding
    elif padding == "CAUSAL":
        if len(image) == 1:
            return [(window[0] - 1, 0)]
    elif padding in _PADDINGS:
        return lax.padtype_to_pads(image, window, strides, padding)
    raise ValueError(
        f"padding must be SAME, VALID, CAUSAL (in one dimension) or {len(image)} (low, high) "
        f"pairs, got {padding!r}."
    )


def conv(
    inputs: ArrayLike,
    filters: Kernel,
    strides: int | Sequence[int] = 1,
    padding: Padding = "SAME",
    scale_for: str = "both",
    *,
    dilation: int | Sequence[int] = 1,
    config: ConfigLike = None,
    key: Array | None = None,
    **options: Any,
) -> Array:
    """A scaled convolution over any number of spatial axes.

    It is scaled as `pointwise` is, with fan-in K I / G and fan-out K O / (s G), for K taps, G
    groups and s the product of the strides. The filters' gradient is a mean over the positions
    of all examples.

    Args:
        inputs: `[batch, *spatial, I]`.
        filters: `[*window, I / G, O]`, of variance 1. The shapes give the number of groups.
        strides: One for all spatial axes, or one for each.
        padding: "SAME", "VALID", "CAUSAL" (1-D), or a `(low, high)` pair for each spatial axis.
        scale_for: As in `pointwise`.
        dilation: The spacing of the taps.
        config: What to quantize. The quantizers see the tensors before any factor.
        key: A random key, for stochastic rounding and noise.
        **options: For `qscale.conv_general_dilated`, as in `pointwise`.
    """
    inputs, filters = _operands(inputs, filters)
    if inputs.ndim != filters.ndim or inputs.ndim < 3:
        raise ValueError(
            "inputs [batch, *spatial, in] and filters [*window, in / groups, out] must have the "
            f"same rank, 3 or more, got shapes {inputs.shape} and {filters.shape}."
        )
    (batch, *image, features), (*taps, group_in, out) = inputs.shape, filters.shape
    groups = features // group_in if group_in else 1
    if not groups or groups * group_in != features or out % groups:
        raise ValueError(
            f"filters of shape {filters.shape} do not split {features} input features and {out} "
            "outputs into equal groups."
        )
    rank = len(image)
    strides, dilation = per_axis("strides", strides, rank), per_axis("dilation", dilation, rank)
    window = [(size - 1) * spacing + 1 for size, spacing in zip(taps, dilation)]
    pads = _pads(padding, image, window, strides)
    positions = math.prod(
        max((size + sum(pad) - width) // stride + 1, 0)
        for size, pad, width, stride in zip(image, pads, window, strides)
    )
    fan_in = math.prod(taps) * group_in
    fan_out = math.prod(taps) * out / (math.prod(strides) * groups)
    forward, backward = constrain(scale_for, inverse(fan_in, 0.5), inverse(fan_out, 0.5))
    return conv_general_dilated(
        inputs,
        filters,
        strides,
        pads,
        rhs_dilation=dilation,
        dimension_numbers=channels_last(rank),
        feature_group_count=groups,
        factors=Factors(forward, backward, rows=batch * positions),
        config=config,
        key=key,
        **options,
    )


def _of_rank(rank: int, inputs: ArrayLike) -> Array:
    inputs = as_float(inputs)
    if inputs.ndim != rank + 2:
        raise ValueError(
            f"conv{rank}d takes inputs of rank {rank + 2}, with the batch first and the features "
            f"last, got shape {inputs.shape}."
        )
    return inputs


def conv1d(
    inputs: ArrayLike,
    filters: Kernel,
    stride: int = 1,
    padding: Padding = "SAME",
    scale_for: str = "both",
    **options: Any,
) -> Array:
    """`conv` of `[batch, length, I]` with `[width, I / G, O]`. It takes `conv`'s keywords."""
    return conv(_of_rank(1, inputs), filters, stride, padding, scale_for, **options)


def conv2d(
    inputs: ArrayLike,
    filters: Kernel,
    strides: int | Sequence[int] = 1,
    padding: Padding = "SAME",
    scale_for: str = "both",
    **options: Any,
) -> Array:
    """`conv` of `[batch, height, width, I]` with `[h, w, I / G, O]`. It takes `conv`'s keywords."""
    return conv(_of_rank(2, inputs), filters, strides, padding, scale_for, **options)
