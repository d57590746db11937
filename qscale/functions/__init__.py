"""Pointwise functions with the results of Larq, TensorFlow Addons and PyTorch, in x's dtype."""

from qscale.functions.affine import fake_quantize_affine
from qscale.functions.binary import (
    approx_sign,
    heaviside,
    magnitude_aware_sign,
    sign,
    ste_heaviside,
    ste_sign,
    swish_sign,
)
from qscale.functions.levels import dorefa, ste_tern
from qscale.functions.rectifiers import hardshrink, relu, softshrink, tanhshrink

__all__ = [
    "approx_sign",
    "dorefa",
    "fake_quantize_affine",
    "hardshrink",
    "heaviside",
    "magnitude_aware_sign",
    "relu",
    "sign",
    "softshrink",
    "ste_heaviside",
    "ste_sign",
    "ste_tern",
    "swish_sign",
    "tanhshrink",
]
