"""Formats that bring their own scale rule and block: OCP MX, NVFP4 and NF4."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp

from qscale.numerics.formats import FORMATS, HUGE, TINY, Float, exponent, nan_unless, power_of_two
from qscale.numerics.scales import AbsMax, Grid, Scale, ScaleRule, State, step_for


@dataclasses.dataclass(frozen=True)
class SharedExponent(AbsMax):
    """MX: a power of two that puts max|x| in the format's top binade."""

    narrow = False
    step_dtype = jnp.float8_e8m0fnu

    def scale(self, state: State, grid: Grid) -> Scale:
        largest = state["range"]
        top = math.floor(math.log2(grid.high))
        step = power_of_two(jnp.maximum(exponent(largest) - top, -126))
        if grid.covering:
            step = jnp.where(largest > grid.high * step, 2 * step, step)
        return Scale(nan_unless(largest <= HUGE, step))

    def clips(self, grid: Grid) -> bool:
        return not grid.covering


@dataclasses.dataclass(frozen=True)
class TwoLevel(AbsMax):
    """NVFP4: an e4m3 scale for each block, under a float32 scale for the tensor."""

    step_dtype = jnp.float8_e4m3fn

    def scale(self, state: State, grid: Grid) -> Scale:
        e4m3, largest = FORMATS["e4m3"], state["range"]
        assert isinstance(e4m3, Float)
        finite = largest <= HUGE
        tensor = step_for(jnp.where(finite, largest, 0).max(initial=0), e4m3.high * grid.high)
        smallest = 2.0**e4m3.min_exponent
        # The floor keeps the product of both scales a normal float32.
        tensor = jnp.maximum(tensor, TINY / smallest)
        exact = jnp.clip(largest / grid.high / tensor, smallest, e4m3.high)
        step = e4m3.round(exact)
        if grid.covering:
            step = jnp.where(step < exact, step + power_of_two(e4m3.step_exponent(step)), step)
        return Scale(nan_unless(finite, step), tensor=tensor)

    def clips(self, grid: Grid) -> bool:
        return not grid.covering


class BlockFormat(NamedTuple):
    """An element format, with the rule and block length that a standard gives it."""

    element: str
    rule: ScaleRule
    block: int


BLOCK_FORMATS = {
    "mxfp8": BlockFormat("e4m3", SharedExponent(), 32),
    "mxfp8_e5m2": BlockFormat("e5m2", SharedExponent(), 32),
    "mxfp6_e3m2": BlockFormat("e3m2", SharedExponent(), 32),
    "mxfp6_e2m3": BlockFormat("e2m3", SharedExponent(), 32),
    "mxfp4": BlockFormat("e2m1", SharedExponent(), 32),
    "mxint8": BlockFormat("int8", SharedExponent(), 32),
    "nvfp4": BlockFormat("e2m1", TwoLevel(), 16),
    "nf4": BlockFormat("nf4", AbsMax(), 64),
}
