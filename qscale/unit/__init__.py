"""Unit scaling: fixed factors that keep tensors near variance 1, in both passes.

The ops follow Blake et al., arXiv 2303.11257 and 2407.17465 (u-µP).
"""

from qscale.unit.activations import dropout, gelu, silu, silu_glu, softmax
from qscale.unit.attending import attention, rotary
from qscale.unit.factors import scaling
from qscale.unit.features import add_bias, layer_norm, multiply_scale, rms_norm
from qscale.unit.layers import Conv, Dense, Embed, LayerNorm, Readout, RMSNorm
from qscale.unit.lookup import batched_gather, embedding
from qscale.unit.losses import mse_loss, softmax_cross_entropy
from qscale.unit.optim import adamw
from qscale.unit.products import conv, conv1d, conv2d, matmul, pointwise, readout
from qscale.unit.sums import add, residual, transformer_tau
from qscale.unit.transformer import MLP, SelfAttention, TransformerLayer

__all__ = [
    "MLP",
    "Conv",
    "Dense",
    "Embed",
    "LayerNorm",
    "RMSNorm",
    "Readout",
    "SelfAttention",
    "TransformerLayer",
    "adamw",
    "add",
    "add_bias",
    "attention",
    "batched_gather",
    "conv",
    "conv1d",
    "conv2d",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "matmul",
    "mse_loss",
    "multiply_scale",
    "pointwise",
    "readout",
    "residual",
    "rms_norm",
    "rotary",
    "scaling",
    "silu",
    "silu_glu",
    "softmax",
    "softmax_cross_entropy",
    "transformer_tau",
]
