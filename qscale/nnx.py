"""The quantized layers for Flax NNX. The whole-model tools take NNX models as they are."""

try:
    from flax import nnx as _  # noqa: F401
except (ImportError, AttributeError) as error:
    raise ImportError(
        "flax.nnx does not import with these versions of JAX and Flax. "
        "pip install 'qscale[nnx]' installs versions on which it does."
    ) from error

from qscale.layers.nnx import (
    QuantConv,
    QuantConvTranspose,
    QuantEinsum,
    QuantEmbed,
    QuantLinear,
    QuantLinearGeneral,
)
from qscale.transform.adapters.nnx_state import QuantState

__all__ = [
    "QuantConv",
    "QuantConvTranspose",
    "QuantEinsum",
    "QuantEmbed",
    "QuantLinear",
    "QuantLinearGeneral",
    "QuantState",
]
