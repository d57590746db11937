"""Optax transforms and training tools for quantized models."""

from qscale.analysis.sizes import Size, model_size
from qscale.optim.binary import bop, clip_weights, flip_ratio
from qscale.optim.parameters import labels, size_penalty

__all__ = ["Size", "bop", "clip_weights", "flip_ratio", "labels", "model_size", "size_penalty"]
