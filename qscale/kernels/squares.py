"""Tiles in which each thread holds a square of 8 × 8 elements, and so can transpose it alone.

The tensor cores read 8-bit operands only along the summed axis, so a step needs some both ways.
"""

import dataclasses
from typing import Any

import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from qscale.kernels.tiling import WIDTH, Tiling, tiled_layout

HEIGHT, VECTORS = 128, 8
COLUMNS = VECTORS * WIDTH

# A warp has 4 squares down and 8 across. It reads and writes whole sectors of 32 bytes either way.
UPRIGHT = tiled_layout(
    ((HEIGHT, VECTORS, WIDTH), (32, VECTORS, WIDTH), (WIDTH, 1, WIDTH), (WIDTH,)), (-10,), (-7, -6)
)
TURNED = tiled_layout(((COLUMNS, HEIGHT), (COLUMNS, 32), (WIDTH, WIDTH), (WIDTH,)), (-6,), (-4, -5))


@dataclasses.dataclass(frozen=True)
class Squares(Tiling):
    """Such tiles, for a matrix that is larger than one and has whole squares."""

    tile: tuple[int, int, int] = (HEIGHT, VECTORS, WIDTH)
    threads: tuple[int, int] = (HEIGHT // WIDTH, VECTORS)
    warps: tuple[int, int] = (4, 1)

    @property
    def layout(self) -> Any:
        return UPRIGHT


def transposed(tile: Array, interpret: bool) -> Array:
    """[COLUMNS, HEIGHT], from a tile in the layout `UPRIGHT`."""
    if interpret:
        return tile.reshape(HEIGHT, COLUMNS).T
    result_type = plgpu.ShapeDtypeStruct((COLUMNS, HEIGHT), tile.dtype, TURNED)

    @plgpu.inline_mgpu(arg_types=(UPRIGHT,), return_type=result_type)
    def turn(_: Any, square: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        layout, rows = TURNED.to_mgpu(), square.registers.ravel()
        registers = np.empty(layout.registers_shape(result_type.shape), object)
        for column in range(WIDTH):
            elements = [utils.vector_slice(row, slice(column, column + 1)) for row in rows]
            registers.flat[column] = utils.vector_concat(elements)
        return mgpu.FragmentedArray(
            _registers=registers, _layout=layout, _is_signed=square.is_signed
        )

    return turn(tile)
