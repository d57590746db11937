"""Attention's two products, of two activations each.

Every token has a scale of its own, so no output depends on a later token.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from qscale.numerics.block_formats import TwoLevel
from qscale.numerics.encoding import Request
from qscale.numerics.formats import Binary
from qscale.numerics.qarray import QArray, product_dtype
from qscale.numerics.quantizer import Quantizer, as_quantizer
from qscale.ops import backend, roles
from qscale.ops.bilinear import Bilinear, Pass
from qscale.ops.config import QuantConfig
from qscale.ops.methods import table
from qscale.ops.methods.job import make_job
from qscale.ops.primitives import Dot, Swapped, dot_numbers, resolve_precision
from qscale.ops.product import product
from qscale.ops.quantize import as_float, encode_operand, fake_quantize_operand
from qscale.ops.sharding import on_auto_axes, vary_like


def _objection(quantizer: Quantizer) -> str | None:
    spans_tokens = "so an output would depend on later tokens"
    if quantizer.rule.collection is not None:
        return "its scale is stored, and attention has nowhere to keep one. Use a measured scale"
    if quantizer.rule.measured and quantizer.granularity == "tensor":
        return f"it measures one scale for the tensor, {spans_tokens}. Use granularity='axis'"
    if isinstance(quantizer.rule, TwoLevel):
        return f"its second scale is measured over the tensor, {spans_tokens}. Use 'mxfp4'"
    if quantizer.noise:
        return f"its noise is sized by the whole tensor, {spans_tokens}. Use noise=0"
    if isinstance(quantizer.element, Binary):
        return "it has no zero, so a masked token's probability would become 1. Use 'ternary'"
    return None


def attention_quantizer(value: Quantizer | str | None) -> Quantizer | None:
    """Checks a user's `attention=`.

    Args:
        value: A `Quantizer`, a format's name, or None for float.

    Returns:
        The quantizer, or None. One that would let a masked token matter is a ValueError.
    """
    if value is None:
        return None
    quantizer = as_quantizer(value)
    if objection := _objection(quantizer):
        raise ValueError(f"attention cannot be {quantizer}: {objection}.")
    return quantizer


def _dot(
    numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None,
    out_sharding: Any,
) -> Dot:
    return Dot(
        dot_numbers(numbers),
        precision=resolve_precision(precision),
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )


def _forward(
    op: Bilinear, lhs: Array | QArray, rhs: Array | QArray, dtype: Any
) -> tuple[Pass, Any]:
    """The forward product of operands of these shapes in `dtype`, and the dtype that it gives."""
    free = op.abstractly()
    out = jax.eval_shape(free, *(jax.ShapeDtypeStruct(x.shape, dtype) for x in (lhs, rhs)))
    return Pass.forward(free, lhs.shape, rhs.shape, out.shape), out.dtype


@functools.partial(jax.jit, static_argnums=(0, 1))
def _of_codes(op: Dot, implementation: str, lhs: QArray, rhs: QArray) -> Array:
    """The product of two packed arrays, which has no backward pass to save anything for."""
    dtype = jnp.promote_types(lhs.dtype, rhs.dtype)
    forward, out_dtype = _forward(op, lhs, rhs, dtype)

    def run(lhs: QArray, rhs: QArray) -> Array:
        a, b = (x.unpack() for x in vary_like((lhs, rhs)))
        return table.multiply(make_job(forward, a, b, dtype, out_dtype, 1, implementation))

    def like() -> Array:
        return op(lhs.astype(dtype).dequantize(), rhs.astype(dtype).dequantize())

    return on_auto_axes(run, like, lhs, rhs)


def scores(
    lhs: ArrayLike | QArray,
    rhs: ArrayLike | QArray,
    numbers: lax.DotDimensionNumbers,
    quantizer: Quantizer | str | None,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    key: Array | None = None,
    implementation: str = "auto",
) -> Array:
    """Queries times keys, each quantized with a scale for each token.

    Args:
        lhs: The queries or the keys. A `QArray`, such as a cache, is used as it is.
        rhs: The other of the two, likewise.
        numbers: `lax.dot_general`'s dimension numbers. A token's features are contracted.
        quantizer: How to quantize float operands, or None to leave them in float.
        precision: As in JAX.
        preferred_element_type: As in JAX.
        out_sharding: As in JAX.
        key: A random key, for stochastic rounding.
        implementation: "auto", "xla", "pallas" or "interpret".

    Returns:
        The product, with its axes in `lax.dot_general`'s order.
    """
    op = _dot(numbers, precision, preferred_element_type, out_sharding)
    quantizer = attention_quantizer(quantizer)
    config = QuantConfig(act=quantizer, weight=quantizer)
    if not isinstance(lhs, QArray):
        return product(op, lhs, rhs, config=config, key=key, implementation=implementation)
    if not isinstance(rhs, QArray):
        return product(Swapped(op), rhs, lhs, config=config, key=key, implementation=implementation)
    backend.check_implementation(implementation)
    return _of_codes(op, implementation, lhs.unboxed().unstacked(), rhs.unboxed().unstacked())


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_gradient_of_values(
    op: Bilinear, out: Array, probabilities: Array, values: Array
) -> Array:
    """`out`, which was made from the codes of `values`, with their straight-through derivative.

    It cannot come from the folded probabilities: a token of zeros has scale 0, which erases them.
    """
    return out


@_with_gradient_of_values.defjvp
def _add_tangent_of_values(op: Bilinear, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (out, probabilities, _), (out_tangent, _, values_tangent) = primals, tangents
    share = op(probabilities, values_tangent).astype(out.dtype)
    return _with_gradient_of_values(op, *primals), out_tangent + share


def _folded(probabilities: Array, step: Array) -> Array:
    """The probabilities times their tokens' scales. A masked token that diverged stays out."""
    is_left_out = (probabilities == 0) & jnp.isnan(step)
    wide = jnp.promote_types(probabilities.dtype, jnp.float32)
    return probabilities.astype(wide) * jnp.where(is_left_out, 0, step).astype(wide)


def _weigh_codes(
    forward: Pass,
    quantizer: Quantizer | None,
    implementation: str,
    probabilities: Array,
    values: QArray,
    key: Array | None,
) -> Array:
    """The product with packed values: on their levels, if the scales can move."""
    step = values.unpack().step
    step = None if step is None else forward.rhs.carry(step, forward.lhs)
    if step is not None:
        if quantizer is not None and not quantizer.rule.measured:
            # A fixed scale was chosen for the probabilities as they are.
            request = roles.request("act", quantizer, forward.lhs.axes_missing_from(forward.out))
            arguments = probabilities, None, key, request, implementation, "act"
            probabilities, quantizer = fake_quantize_operand(*arguments), None
        stays_narrow = quantizer is None and probabilities.dtype == jnp.bfloat16
        probabilities, values = _folded(probabilities, step), values.unscaled()
        if stays_narrow:
            probabilities = probabilities.astype(jnp.bfloat16)
    return product(
        forward.op,
        probabilities,
        values.astype(probabilities.dtype),
        config=QuantConfig(act=quantizer),
        key=key,
        implementation=implementation,
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _weighted_values(
    op: Dot,
    quantizer: Quantizer | None,
    implementation: str,
    probabilities: Array,
    values: Array | QArray,
    key: Array | None,
) -> Array:
    dtype = product_dtype(probabilities.dtype, values)
    probabilities, values = probabilities.astype(dtype), values.astype(dtype)
    forward, out_dtype = _forward(op, probabilities, values, dtype)
    weigh = functools.partial(_weigh_codes, forward, quantizer, implementation)

    def run(probabilities: Array, values: Array | QArray, key: Array | None) -> Array:
        probabilities, values = vary_like((probabilities, values), key)
        if isinstance(values, QArray):
            return weigh(probabilities, values, key).astype(out_dtype)
        assert quantizer is not None
        request = Request(quantizer, forward.rhs.axes_missing_from(forward.lhs))
        carrier, (coded, _) = encode_operand(values, None, key, request, implementation, "weight")
        out = weigh(probabilities, coded.pack(), key).astype(out_dtype)
        return _with_gradient_of_values(forward.op, out, probabilities, carrier)

    def like() -> Array:
        return op(probabilities, values.dequantize() if isinstance(values, QArray) else values)

    return on_auto_axes(run, like, probabilities, values, key)


def weighted_values(
    probabilities: ArrayLike,
    values: ArrayLike | QArray,
    numbers: lax.DotDimensionNumbers,
    quantizer: Quantizer | str | None,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    key: Array | None = None,
    implementation: str = "auto",
) -> Array:
    """Probabilities times values, summed over tokens.

    Each token's values have their own scale, which cannot move to the sum. It is folded into that
    token's probabilities, which are then quantized by row. Blocks within a token cannot fold, so
    such values are multiplied as rounded floats. Gradients pass straight through the rounding.

    Args:
        probabilities: The left operand, which is zero for a masked token.
        values: The right operand. A `QArray`, such as a cache, is used as it is.
        numbers: `lax.dot_general`'s dimension numbers. The tokens are contracted.
        quantizer: How to quantize float operands, or None to leave them in float.
        precision: As in JAX.
        preferred_element_type: As in JAX.
        out_sharding: As in JAX.
        key: A random key, for stochastic rounding.
        implementation: "auto", "xla", "pallas" or "interpret".

    Returns:
        The product, with its axes in `lax.dot_general`'s order.
    """
    op = _dot(numbers, precision, preferred_element_type, out_sharding)
    quantizer = attention_quantizer(quantizer)
    backend.check_implementation(implementation)
    if isinstance(values, QArray):
        values = values.unboxed().unstacked()
    elif quantizer is None:
        return product(op, probabilities, values)
    else:
        values = as_float(values)
    return _weighted_values(op, quantizer, implementation, as_float(probabilities), values, key)
