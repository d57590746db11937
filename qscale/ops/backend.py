"""Chooses between XLA and the Pallas kernels.

The kernels are imported when one is lowered, so a program that uses none never loads Pallas.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import jax
from jax import Array, lax

from qscale.kernels.dispatch import HOPPER, Lowering, dispatch, gpu_generation
from qscale.kernels.quantizing.variants import Forms, Variant, reference
from qscale.numerics import encoding
from qscale.numerics.encoding import Encoded, Request
from qscale.numerics.groups import is_known
from qscale.numerics.random import Seed
from qscale.numerics.scales import State

IMPLEMENTATIONS = ("auto", "xla", "pallas", "interpret")

# The least work for which a kernel was faster than XLA on a Hopper GPU. See docs/gpu.md.
_FEWEST_ELEMENTS = 2**22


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


def may_use_kernel(implementation: str, work: int, least: int) -> bool:
    """Whether a kernel is worth asking for, where `"auto"` needs `least` work to take one."""
    if implementation == "auto":
        return is_known(work) and work >= least and gpu_generation() == HOPPER
    return implementation != "xla"


def tries_untested(implementation: str) -> bool:
    """Whether to take kernels and variants that have not run on a GPU. docs/gpu.md lists them."""
    return implementation in ("pallas", "interpret")


def _may_quantize(x: Array, requests: list[Request], implementation: str) -> bool:
    rounds = x.size != 0 and any(request.quantizer.element.bits < 32 for request in requests)
    return rounds and may_use_kernel(implementation, x.size, _FEWEST_ELEMENTS)


def _quantize_kernel(lowering: Lowering, x: Array, variants: list[Variant]) -> list[Forms] | None:
    from qscale.kernels.quantizing import host, policy

    if lowering.optional and not policy.beats_xla(x, variants, lowering.wanted):
        return None
    return host.run_variants(x, variants, lowering)


def _quantize(x: Array, variants: list[Variant], implementation: str) -> list[Forms]:
    return dispatch(reference, _quantize_kernel, implementation, x, lax.stop_gradient(variants))


def _scope(request: Request) -> AbstractContextManager[None]:
    return jax.named_scope(f"qscale_quantize_{request.quantizer.format}")


def encode(
    x: Array, state: State, seed: Seed | None, request: Request, implementation: str
) -> Encoded:
    """`encoding.encode`, by the chosen implementation. No argument may carry a gradient."""
    with _scope(request):
        if not _may_quantize(x, [request], implementation):
            return encoding.encode(x, state, seed, request)
        variant = Variant(None, state, seed, request, tries_untested(implementation))
        return _quantize(x, [variant], implementation)[0].encoded(variant)


def round_trip(
    x: Array, state: State, seed: Seed | None, request: Request, implementation: str
) -> tuple[Array, Encoded]:
    """The dequantized values, and what `encode` gives."""
    if not _may_quantize(x, [request], implementation):
        encoded = encode(x, state, seed, request, "xla")
        return encoded.coded.values(), encoded
    variant = Variant(None, state, seed, request, may_transpose=False)
    with _scope(request):
        (result,) = _quantize(x, [variant], implementation)
    return result.values, result.encoded(variant)


def encode_cotangent(
    cotangent: Array,
    ways: list[tuple[Array | None, Seed | None, Request]],
    implementation: str,
) -> list[Encoded]:
    """Quantizes a cotangent once for each (factor to multiply it by first, seed, request)."""
    may_transpose = tries_untested(implementation)
    variants = [Variant(fold, {}, seed, request, may_transpose) for fold, seed, request in ways]
    if not _may_quantize(cotangent, [variant.request for variant in variants], implementation):
        return [
            encode(variant.folded(cotangent), {}, variant.seed, variant.request, "xla")
            for variant in variants
        ]
    with _scope(variants[0].request):
        return list(map(Forms.encoded, _quantize(cotangent, variants, implementation), variants))


def pointwise(function: Callable[[Array], Array], x: Array, implementation: str) -> Array:
    """`function(x)` for an elementwise function that keeps the dtype. x carries no gradient."""

    def kernel(lowering: Lowering, x: Array) -> Array:
        from qscale.kernels.pointwise import pointwise

        return pointwise(function, x, lowering)

    # XLA makes one pass too, and can fuse it with its neighbours.
    if implementation in ("auto", "xla") or not x.size:
        return function(x)
    return dispatch(function, kernel, implementation, x)
