"""Low-precision training for JAX and Flax."""

from qscale import functions
from qscale.functions import relu, sign, ste_sign
from qscale.layers.checkpoint import checkpoint
from qscale.layers.linen import (
    QuantConv,
    QuantConvTranspose,
    QuantDense,
    QuantDenseGeneral,
    QuantEinsum,
    QuantEmbed,
)
from qscale.model.calibrate import calibrate
from qscale.numerics.estimators import Estimator, Ewgs, SwishSign
from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.scales import Percentile, ScaleRule, Sigma
from qscale.numerics.stored_scales import Ema, Lsq, Pact, StepAndRange
from qscale.ops.config import PRESETS, QuantConfig, preset
from qscale.ops.conv import conv_general_dilated
from qscale.ops.dot import dot_general, einsum
from qscale.ops.quantize import fake_quantize, initial_state, quantize

__all__ = [
    "PRESETS",
    "Ema",
    "Estimator",
    "Ewgs",
    "Lsq",
    "Pact",
    "Percentile",
    "QArray",
    "QuantConfig",
    "QuantConv",
    "QuantConvTranspose",
    "QuantDense",
    "QuantDenseGeneral",
    "QuantEinsum",
    "QuantEmbed",
    "Quantizer",
    "ScaleRule",
    "Sigma",
    "StepAndRange",
    "SwishSign",
    "calibrate",
    "checkpoint",
    "conv_general_dilated",
    "dot_general",
    "einsum",
    "fake_quantize",
    "functions",
    "initial_state",
    "preset",
    "quantize",
    "relu",
    "sign",
    "ste_sign",
]
