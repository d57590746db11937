"""Where the quantizing kernel is the faster choice, by the timings in docs/gpu.md."""

import jax.numpy as jnp
from jax import Array

from qscale.kernels import tiling
from qscale.kernels.quantizing import matrices
from qscale.kernels.quantizing.variants import Forms, Variant
from qscale.numerics.formats import Table
from qscale.numerics.scales import Fixed


def _wins(shape: tuple[int, ...], variant: Variant, wanted: Forms) -> bool:
    request, quantizer = variant.request, variant.request.quantizer
    rule, format = quantizer.rule, quantizer.element
    if type(rule) not in (*matrices.POOLED_BY_MAX, Fixed) or isinstance(format, Table):
        return False
    if wanted.levels and format.level_dtype(format.low == 0) == jnp.float32:
        return False  # XLA never writes such levels to memory.
    matrix = matrices.grouped(shape, variant, tiling.WIDTH)
    if matrix is not None:
        return not matrix.tiling.pads
    if not rule.measured and not request.flags_rows:
        return wanted.mask or not wanted.values  # Else XLA can fuse it with its neighbours.
    by_column = quantizer.granularity == "axis" and request.axes == tuple(range(len(shape) - 1))
    return by_column and not wanted.codes


def beats_xla(x: Array, variants: list[Variant], wanted: list[Forms]) -> bool:
    """Whether the kernel is known to be faster, for an array that is large enough."""
    if x.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16) or x.shape[-1] % tiling.WIDTH:
        return False
    return all(_wins(x.shape, variant, forms) for variant, forms in zip(variants, wanted))
