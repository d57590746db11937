"""Where the quantizing kernel is the faster choice, by the timings in docs/gpu.md."""

import jax.numpy as jnp
from jax import Array

from qscale.kernels import tiling, views
from qscale.kernels.results import Result, Use
from qscale.numerics.formats import Table
from qscale.numerics.scales import Fixed


def _wins(shape: tuple[int, ...], use: Use, wanted: Result) -> bool:
    request, quantizer = use.request, use.request.quantizer
    rule, format = quantizer.rule, quantizer.element
    if type(rule) not in (*views.POOLED_BY_MAX, Fixed) or isinstance(format, Table):
        return False
    if wanted.levels and format.level_dtype(format.low == 0) == jnp.float32:
        return False  # XLA never writes such levels to memory.
    view = views.grouped(shape, use, tiling.WIDTH)
    if view is not None:
        return not view.tiling.pads
    if not rule.measured and not request.flags_rows:
        return wanted.mask or not wanted.values  # Else XLA can fuse it with its neighbours.
    by_column = quantizer.granularity == "axis" and request.axes == tuple(range(len(shape) - 1))
    return by_column and not wanted.codes


def beats_xla(x: Array, uses: list[Use], wanted: list[Result]) -> bool:
    """Whether the kernel is known to be faster, for an array that is large enough."""
    usual = x.dtype in (jnp.float32, jnp.bfloat16, jnp.float16) and x.shape[-1] % tiling.WIDTH == 0
    return usual and all(_wins(x.shape, use, w) for use, w in zip(uses, wanted))
