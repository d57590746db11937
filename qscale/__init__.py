"""Low-precision training for JAX and Flax."""

import importlib
from types import ModuleType

from qscale import functions, optim, unit
from qscale.analysis.report import Report, report
from qscale.analysis.summary import Summary, summary
from qscale.functions import relu, sign, ste_sign
from qscale.io.files import load, save
from qscale.layers.linen import (
    QuantConv,
    QuantConvTranspose,
    QuantDense,
    QuantDenseGeneral,
    QuantEinsum,
    QuantEmbed,
)
from qscale.layers.remat import checkpoint
from qscale.numerics.estimators import Estimator, Ewgs, SwishSign
from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.scales import Percentile, ScaleRule, Sigma
from qscale.numerics.stored_scales import Ema, Lsq, Pact, StepAndRange
from qscale.ops.config import PRESETS, QuantConfig, preset
from qscale.ops.conv import conv_general_dilated
from qscale.ops.dot import dot_general, einsum
from qscale.ops.quantize import dequantize, fake_quantize, initial_state, quantize
from qscale.ops.ragged import ragged_dot
from qscale.ptq.calibrate import calibrate
from qscale.ptq.pack import pack
from qscale.transform.adapters.functions import quantize_fn
from qscale.transform.models import quantize_model
from qscale.transform.trees import Calibrated

__all__ = [
    "PRESETS",
    "Calibrated",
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
    "Report",
    "ScaleRule",
    "Sigma",
    "StepAndRange",
    "Summary",
    "SwishSign",
    "calibrate",
    "checkpoint",
    "conv_general_dilated",
    "dequantize",
    "dot_general",
    "einsum",
    "fake_quantize",
    "functions",
    "initial_state",
    "load",
    "optim",
    "pack",
    "preset",
    "quantize",
    "quantize_fn",
    "quantize_model",
    "ragged_dot",
    "relu",
    "report",
    "save",
    "sign",
    "ste_sign",
    "summary",
    "unit",
]


def __getattr__(name: str) -> ModuleType:
    # `flax.nnx` does not import with every supported JAX, and few programs need the benchmarks.
    if name in ("nnx", "benchmark"):
        return importlib.import_module(f"qscale.{name}")
    raise AttributeError(f"module 'qscale' has no attribute {name!r}")
