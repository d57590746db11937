"""`ragged_dot`: the product of a mixture of experts, whose rows are sorted by expert."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from qscale.numerics.groups import Shape
from qscale.numerics.qarray import QArray
from qscale.ops.bilinear import Tensor
from qscale.ops.config import ConfigLike, as_config
from qscale.ops.primitives import RaggedDot, dot_numbers, resolve_precision
from qscale.ops.product import UNSCALED, Factors, Scales, is_deferred, product
from qscale.ops.quantize import as_float
from qscale.ops.sharding import on_auto_axes

_ROWS_BY_KERNELS = lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0])


def describe(numbers: lax.RaggedDotDimensionNumbers, **options: Any) -> RaggedDot:
    """The function that JAX's dimension numbers and options stand for."""
    (summed, _), (batch, _) = numbers.dot_dimension_numbers
    ragged, experts = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    if len(ragged) != 1 or len(experts) != 1 or ragged[0] in (*summed, *batch):
        raise ValueError(
            "A quantized ragged product needs one ragged axis of lhs that is neither contracted "
            f"nor a batch axis, and one group axis of rhs, got {numbers}."
        )
    axes = dot_numbers(numbers.dot_dimension_numbers), int(ragged[0]), int(experts[0])
    return RaggedDot(*axes, **options)


def _check_shapes(op: RaggedDot, lhs: Array, rhs: Array | QArray, group_sizes: Array) -> None:
    """Raises JAX's own error for operands that do not fit."""
    operands = (jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (lhs, rhs))
    jax.eval_shape(op.abstractly().given(group_sizes), *operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _in_groups(op: RaggedDot, labels: tuple[Any, ...], x: Array, group_sizes: Array) -> Array:
    """The activation or the result, with zeros in the rows past the last group."""

    # Else the backward pass would keep the mask and the zeros, each as large as x.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def run(x: Array, group_sizes: Array) -> Array:
        experts = op.given(group_sizes).expert_of_rows(Tensor(x.shape, labels))
        return jnp.where(experts < group_sizes.shape[-1], x, 0)

    return on_auto_axes(run, lambda: x, x, group_sizes)


def without_spare_rows(op: RaggedDot, lhs: Array, rhs: Shape, group_sizes: Array) -> Array:
    """The activation, with zeros in the rows past the last group."""
    return _in_groups(op, op.labels(lhs.shape, rhs)[0], lhs, group_sizes)


def multiply(
    op: RaggedDot, lhs: Array, rhs: Array | QArray, group_sizes: Array, **options: Any
) -> Array:
    """The quantized `product` of `without_spare_rows`. Their cotangents reach no scale either."""
    out = product(op, lhs, rhs, group_sizes=group_sizes, **options)
    return _in_groups(op, op.labels(lhs.shape, rhs.shape)[2], out, group_sizes)


def ragged_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike | QArray,
    group_sizes: ArrayLike,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Array | None = None,
    out_sharding: Any = None,
    *,
    config: ConfigLike = None,
    key: Array | None = None,
    implementation: str = "auto",
    scales: Scales | None = None,
    factors: Factors = UNSCALED,
) -> Array:
    """`lax.ragged_dot_general` of an activation and a kernel that has a group axis.

    Args:
        lhs: The activation. Its ragged axis is neither contracted nor a batch axis.
        rhs: The experts' kernels. A `QArray` is used as it is.
        group_sizes: [experts], or with the axes of `lhs` that are outer to the ragged one first.
        ragged_dot_dimension_numbers: As in JAX.
        precision: As in JAX.
        preferred_element_type: As in JAX.
        group_offset: None. JAX implements no other.
        out_sharding: As in JAX.
        config: As in `ragged_dot`, like the arguments after it.

    Returns:
        The product, with its axes in JAX's order.
    """
    if group_offset is not None:
        raise NotImplementedError(f"As in JAX, group_offset must be None, got {group_offset}.")
    op = describe(
        ragged_dot_dimension_numbers,
        precision=resolve_precision(precision),
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    config, group_sizes = as_config(config), jnp.asarray(group_sizes)
    rhs = rhs if isinstance(rhs, QArray) else jnp.asarray(rhs)
    options: dict[str, Any] = dict(
        config=config, key=key, implementation=implementation, scales=scales, factors=factors
    )
    if is_deferred(rhs, config, factors) or (config.empty and not isinstance(rhs, QArray)):
        return product(op, lhs, rhs, group_sizes=group_sizes, **options)
    lhs = as_float(lhs)
    _check_shapes(op, lhs, rhs, group_sizes)
    lhs = without_spare_rows(op, lhs, rhs.shape, group_sizes)
    return multiply(op, lhs, rhs, group_sizes, **options)


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike | QArray,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Array | None = None,
    out_sharding: Any = None,
    *,
    config: ConfigLike = None,
    key: Array | None = None,
    implementation: str = "auto",
    scales: Scales | None = None,
    factors: Factors = UNSCALED,
) -> Array:
    """`lax.ragged_dot`, with the operands of its three products quantized as `config` says.

    Each expert's kernel has its own scales, one for each output channel.

    Args:
        lhs: The activation [rows, inputs], sorted by expert.
        rhs: The kernels [experts, inputs, outputs]. A `QArray` is used as it is.
        group_sizes: Integers [experts]: how many rows go to each. A group may be empty.
        precision: As in JAX.
        preferred_element_type: As in JAX.
        group_offset: None. JAX implements no other.
        out_sharding: As in JAX.
        config: A `QuantConfig`, a mapping of its fields, a preset's name, or None for float.
        key: A random key, for stochastic rounding and noise.
        implementation: "auto", "xla", "pallas" or "interpret".
        scales: For stored scales, `{"act": state, "weight": state}`. The weight's come from
            `initial_state(rhs, quantizer, axis=1)`.
        factors: The constants of unit scaling, which `qscale.unit` sets.

    Returns:
        The product [rows, outputs]. Rows past the last group are zero.
    """
    return ragged_dot_general(
        lhs,
        rhs,
        group_sizes,
        _ROWS_BY_KERNELS,
        precision,
        preferred_element_type,
        group_offset,
        out_sharding,
        config=config,
        key=key,
        implementation=implementation,
        scales=scales,
        factors=factors,
    )
