"""Where Pallas Mosaic GPU differs between the supported versions of JAX."""

from typing import Any

import jax
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

_OLDEST = jax.__version_info__ < (0, 11)

HAS_MATMUL = not _OLDEST
"""Whether `wgmma` takes every pair of 8-bit operands."""


def compiler_params(**options: Any) -> plgpu.CompilerParams:
    """Lane semantics, which takes layouts as they are given and is the default only in 0.10."""
    return plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, **options)


def load(ref: Any, layout: Any) -> Array:
    """Reads global memory into registers."""
    index = [()] if _OLDEST else []
    return plgpu.load(ref, *index, layout=layout, optimized=False)


def store(ref: Any, value: Array) -> None:
    """Writes registers to global memory."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value
