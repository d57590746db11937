"""`dot_general` and `einsum`."""

from typing import Any

import jax
import jax.numpy as jnp
import opt_einsum
from jax import Array, lax
from jax.typing import ArrayLike

from qscale.numerics.qarray import QArray
from qscale.ops.config import ConfigLike
from qscale.ops.primitives import Dot, DotNumbers, Einsum, dot_numbers, resolve_precision
from qscale.ops.product import UNSCALED, Factors, Scales, product


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike | QArray,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: Any = None,
    *,
    out_sharding: Any = None,
    config: ConfigLike = None,
    key: Array | None = None,
    implementation: str = "auto",
    scales: Scales | None = None,
    factors: Factors = UNSCALED,
) -> Array:
    """`lax.dot_general`, with the operands of its three products quantized as `config` says.

    Args:
        lhs: The activation.
        rhs: The kernel. A `QArray` is used as it is.
        dimension_numbers: As in JAX.
        precision: As in JAX. Above the default, fp8 sums are accumulated fully too.
        preferred_element_type: As in JAX.
        out_sharding: As in JAX.
        config: A `QuantConfig`, a mapping of its fields, a preset's name, or None for float.
        key: A random key, for stochastic rounding and noise.
        implementation: "auto", "xla", "pallas" or "interpret".
        scales: For stored scales, `{"act": state, "weight": state}`. See `initial_state`.
        factors: The constants of unit scaling, which `qscale.unit` sets.
    """
    op = Dot(
        dot_numbers(dimension_numbers),
        precision=resolve_precision(precision),
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    options: dict[str, Any] = dict(key=key, implementation=implementation, scales=scales)
    return product(op, lhs, rhs, config=config, factors=factors, **options)


def swapped(
    numbers: lax.DotDimensionNumbers, lhs_ndim: int, rhs_ndim: int
) -> tuple[DotNumbers, tuple[int, ...]]:
    """The same product with its operands exchanged.

    Args:
        numbers: The dimension numbers of `dot_general(lhs, rhs, ...)`.
        lhs_ndim: The rank of `lhs`.
        rhs_ndim: The rank of `rhs`.

    Returns:
        The dimension numbers of `dot_general(rhs, lhs, ...)`, and the permutation with which
        `lax.transpose` turns its result into the original one.
    """
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dot_numbers(numbers)
    batch_end = len(lhs_batch)
    rhs_end = rhs_ndim - len(rhs_summed)
    lhs_end = rhs_end + lhs_ndim - len(lhs_summed) - len(lhs_batch)
    permutation = (*range(batch_end), *range(rhs_end, lhs_end), *range(batch_end, rhs_end))
    return ((rhs_summed, lhs_summed), (rhs_batch, lhs_batch)), permutation


def parse_einsum(subscripts: str, lhs: tuple[int, ...], rhs: tuple[int, ...]) -> list[str]:
    """The letters of both operands and the result, given the operands' shapes."""
    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (lhs, rhs))
    inputs, out, _ = opt_einsum.parser.parse_einsum_input((subscripts, *shapes))
    return [*inputs.split(","), out]


def einsum(
    subscripts: str,
    /,
    *operands: ArrayLike | QArray,
    optimize: Any = "auto",
    precision: lax.PrecisionLike = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
    config: ConfigLike = None,
    key: Array | None = None,
    implementation: str = "auto",
    scales: Scales | None = None,
    factors: Factors = UNSCALED,
) -> Array:
    """`jnp.einsum` of an activation and a kernel. The other arguments are `dot_general`'s.

    Two operands leave `optimize` no choice to make.
    """
    if not isinstance(subscripts, str) or len(operands) != 2:
        raise ValueError(
            "qscale.einsum takes a string, an activation and a kernel, "
            f"got {subscripts!r} and {len(operands)} operands."
        )
    lhs, rhs = (x if isinstance(x, QArray) else jnp.asarray(x) for x in operands)
    op = Einsum(
        *parse_einsum(subscripts, lhs.shape, rhs.shape),
        precision=resolve_precision(precision),
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    options: dict[str, Any] = dict(key=key, implementation=implementation, scales=scales)
    return product(op, lhs, rhs, config=config, factors=factors, **options)  # type: ignore[arg-type]
