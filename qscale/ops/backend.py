"""Chooses between XLA and the Pallas kernels.

The kernels are imported when one is lowered, so a program that uses none never loads Pallas.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale.kernels import results
from qscale.kernels.dispatch import HOPPER, Target, dispatch, gpu_generation
from qscale.kernels.results import Result, Use
from qscale.numerics import encoding
from qscale.numerics.encoding import Encoded, Request
from qscale.numerics.qarray import Coded
from qscale.numerics.random import Seed
from qscale.numerics.scales import State
from qscale.ops.bilinear import Pass, Tensor

IMPLEMENTATIONS = ("auto", "xla", "pallas", "interpret")

# The least work for which a kernel was faster than XLA on a Hopper GPU. See docs/gpu.md.
_FEWEST_ELEMENTS = 2**22
_FEWEST_MULTIPLY_ADDS = 2**33


def check_implementation(implementation: str) -> None:
    """Raises unless `implementation` is one of the choices."""
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(
            f"Unknown implementation {implementation!r}. "
            f"Choose from {', '.join(map(repr, IMPLEMENTATIONS))}."
        )


def kernels_available() -> bool:
    """Whether this machine has a GPU on which `implementation="pallas"` runs."""
    return (gpu_generation() or 0) >= HOPPER


def is_known(*sizes: Any) -> bool:
    """Whether these are numbers, and not the symbolic sizes of `jax.export`."""
    return not any(map(jax.export.is_symbolic_dim, sizes))


def _may_use_kernel(implementation: str, work: Any, least: int) -> bool:
    if implementation == "auto":
        return is_known(work) and work >= least and gpu_generation() == HOPPER
    return implementation != "xla"


def _may_quantize(x: Array, requests: list[Request], implementation: str) -> bool:
    rounds = x.size != 0 and any(request.quantizer.element.bits < 32 for request in requests)
    return rounds and _may_use_kernel(implementation, x.size, _FEWEST_ELEMENTS)


def _quantize_kernel(target: Target, x: Array, uses: list[Use]) -> list[Result] | None:
    from qscale.kernels import policy, quantize

    if target.optional and not policy.beats_xla(x, uses, target.wanted):
        return None
    return quantize.quantize(x, uses, target)


def _quantize(x: Array, uses: list[Use], implementation: str) -> list[Result]:
    return dispatch(results.reference, _quantize_kernel, implementation, x, lax.stop_gradient(uses))


def _scope(request: Request) -> Any:
    return jax.named_scope(f"qscale_quantize_{request.quantizer.format}")


def encode(
    x: Array, state: State, seed: Seed | None, request: Request, implementation: str
) -> Encoded:
    """`encoding.encode`, by the chosen implementation. No argument may carry a gradient."""
    with _scope(request):
        if not _may_quantize(x, [request], implementation):
            return encoding.encode(x, state, seed, request)
        use = Use(None, state, seed, request)
        return _quantize(x, [use], implementation)[0].encoded(use)


def round_trip(
    x: Array, state: State, seed: Seed | None, request: Request, implementation: str
) -> tuple[Array, Encoded]:
    """The dequantized values, and what `encode` gives."""
    if not _may_quantize(x, [request], implementation):
        encoded = encode(x, state, seed, request, "xla")
        return encoded.coded.values(), encoded
    use = Use(None, state, seed, request)
    with _scope(request):
        (result,) = _quantize(x, [use], implementation)
    return result.values, result.encoded(use)


def encode_cotangent(
    cotangent: Array,
    uses: list[tuple[Array | None, Seed | None, Request]],
    implementation: str,
) -> list[Encoded]:
    """Quantizes a cotangent once for each (factor to multiply it by first, seed, request)."""
    each = [Use(fold, {}, seed, request) for fold, seed, request in uses]
    if not _may_quantize(cotangent, [use.request for use in each], implementation):
        return [encode(use.folded(cotangent), {}, use.seed, use.request, "xla") for use in each]
    with _scope(each[0].request):
        return list(map(Result.encoded, _quantize(cotangent, each, implementation), each))


def pointwise(function: Callable[[Array], Array], x: Array, implementation: str) -> Array:
    """`function(x)` for an elementwise function that keeps the dtype. x carries no gradient."""

    def kernel(target: Target, x: Array) -> Array:
        from qscale.kernels.pointwise import pointwise

        return pointwise(function, x, target)

    # XLA makes one pass too, and can fuse it with its neighbours.
    if implementation in ("auto", "xla") or not x.size:
        return function(x)
    return dispatch(function, kernel, implementation, x)


def may_fuse_product(product: Pass, implementation: str) -> bool:
    """Whether `scaled_product` may have a kernel for a `dot` of 8-bit levels."""
    a, b, result = (set(tensor.labels) for tensor in (product.a, product.b, product.result))
    work_squared = math.prod(product.a.shape + product.b.shape + product.result.shape)
    plain = not a & b & result and implementation != "interpret"
    return plain and _may_use_kernel(implementation, work_squared, _FEWEST_MULTIPLY_ADDS**2)


def _as_matrix(x: Array, tensor: Tensor, rows: list[Any], columns: list[Any]) -> Array:
    x = lax.transpose(x, [tensor.labels.index(label) for label in rows + columns])
    return x.reshape(math.prod(x.shape[: len(rows)]), -1)


def _product_kernel(
    product: Pass, dtype: Any, target: Target, a: Coded, b: Coded, factors: list[Array]
) -> Array | None:
    from qscale.kernels import matmul

    result = product.result
    sides = [(a, product.a), (b, product.b)]
    if set(result.labels[:1]) & set(product.b.labels):
        sides.reverse()
    summed = [label for label in product.a.labels if label not in result.labels]
    rows, columns = ([n for n in result.labels if n in tensor.labels] for _, tensor in sides)
    left, right = (
        _as_matrix(x.levels, t, free, summed) for (x, t), free in zip(sides, (rows, columns))
    )
    if not matmul.applies(left, right, dtype, bool(factors), target):
        return None
    scales = [jnp.ones(len(left), jnp.float32), jnp.ones(len(right), jnp.float32)]
    for factor in map(functools.partial(jnp.asarray, dtype=jnp.float32), factors):
        side = any(n > 1 and label in columns for n, label in zip(factor.shape, result.labels))
        line = [n if (label in columns) == side else 1 for n, label in zip(*result)]
        scales[side] *= jnp.broadcast_to(factor, line).ravel()
    y = matmul.scaled_matmul(left, right, scales[0], scales[1], dtype)
    order = rows + columns
    y = y.reshape([result.shape[result.labels.index(label)] for label in order])
    return lax.transpose(y, [order.index(label) for label in result.labels])


def scaled_product(
    reference: Callable[..., Array],
    product: Pass,
    a: Any,
    b: Any,
    factors: list[Array],
    dtype: Any,
    implementation: str,
) -> Array:
    """`reference(a, b, factors)`: the product of 8-bit levels, times each factor, in `dtype`."""
    kernel = functools.partial(_product_kernel, product, dtype)
    a, b = (dataclasses.replace(x, codes=None) for x in (a, b))  # Or they would count as used.
    return dispatch(reference, kernel, implementation, *lax.stop_gradient((a, b, factors)))
