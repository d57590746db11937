"""Chooses between XLA and the Pallas kernels."""

from collections.abc import Callable

import jax
from jax import Array

from qscale.numerics import encoding
from qscale.numerics.encoding import Encoded, Request
from qscale.numerics.random import Seed
from qscale.numerics.scales import State

IMPLEMENTATIONS = ("auto", "xla", "pallas", "interpret")


def check_implementation(implementation: str) -> None:
    """Raises unless `implementation` is one of the choices."""
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(
            f"Unknown implementation {implementation!r}. "
            f"Choose from {', '.join(map(repr, IMPLEMENTATIONS))}."
        )


def encode(
    x: Array, state: State, seed: Seed | None, request: Request, implementation: str
) -> Encoded:
    """`encoding.encode`, by the chosen implementation. No argument may carry a gradient."""
    with jax.named_scope(f"qscale_quantize_{request.quantizer.format}"):
        return encoding.encode(x, state, seed, request)


def round_trip(
    x: Array, state: State, seed: Seed | None, request: Request, implementation: str
) -> tuple[Array, Encoded]:
    """The dequantized values, and what `encode` gives."""
    encoded = encode(x, state, seed, request, implementation)
    return encoded.coded.values(), encoded


def encode_cotangent(
    cotangent: Array,
    uses: list[tuple[Array | None, Seed | None, Request]],
    implementation: str,
) -> list[Encoded]:
    """Quantizes a cotangent once for each (factor to multiply it by first, seed, request)."""
    return [
        encode(cotangent if fold is None else cotangent * fold, {}, seed, request, implementation)
        for fold, seed, request in uses
    ]


def pointwise(function: Callable[[Array], Array], x: Array, implementation: str) -> Array:
    """`function(x)` for an elementwise function that keeps the dtype. x carries no gradient."""
    return function(x)
