"""The two operations on registers that Pallas lacks.

Mosaic GPU's simulator cannot run inline code, so each has a twin in plain JAX for it.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike

from qscale.kernels.tiling import tiled_layout

LANES = 4
"""How many threads share a row of `wgmma`'s left operand. Each holds two neighbours in eight."""

WORDS = tiled_layout(((LANES, 64), (LANES, 16), (LANES, 8), (1,)), (-6,), (-2, -3))
"""For [words, columns]: a thread holds every fourth word of the columns that are its rows in
`wgmma`'s left operand. So no code has to move between threads."""


def pick_bytes(low: Array, high: Array, selectors: Array, simulated: bool) -> Array:
    """Words whose byte i is the one among `low`'s and `high`'s eight that nibble i selects.

    All are uint32 in the layout `WORDS`. The four low nibbles of `selectors` must be under 8.
    """
    if simulated:
        result = jnp.zeros_like(selectors)
        for byte in range(4):
            selector = (selectors >> 4 * byte) & 15
            source = jnp.where(selector < 4, low, high)
            result |= ((source >> 8 * (selector & 3)) & 255) << 8 * byte
        return result

    result_type = plgpu.ShapeDtypeStruct(selectors.shape, selectors.dtype, WORDS)

    @plgpu.inline_mgpu(arg_types=(WORDS,) * 3, return_type=result_type)
    def permute(_: Any, *operands: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = np.frompyfunc(utils.prmt, 3, 1)(*(x.registers for x in operands))
        return mgpu.FragmentedArray(_registers=registers, _layout=WORDS.to_mgpu(), _is_signed=False)

    return permute(*(plgpu.layout_cast(x, WORDS) for x in (low, high, selectors)))


def side_by_side(registers: Sequence[np.ndarray]) -> np.ndarray:
    """A thread's registers of several [4, columns] arrays, in the order of `wgmma`'s layout."""
    rows_in_a_tile = 2
    return np.stack([each.reshape(-1, rows_in_a_tile) for each in registers], axis=1)


def as_left_operand(pairs: Sequence[Array], dtype: DTypeLike, simulated: bool) -> Array:
    """Reads each uint32 as two floats of `dtype`, the low half first. It takes no instruction.

    Args:
        pairs: Arrays of [4, columns] in the layout `WORDS`.
        dtype: bfloat16 or float16.
        simulated: Whether the kernel runs in the simulator.

    Returns:
        [columns, 8 * len(pairs)], where half h of `pairs[p][w, c]` is at `[c, 8 * p + 2 * w + h]`.
    """
    shape = pairs[0].shape[1], 2 * LANES * len(pairs)
    if simulated:
        halves = lax.bitcast_convert_type(jnp.stack(pairs), dtype)
        return halves.transpose(2, 0, 1, 3).reshape(shape)

    result_type = plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), plgpu.Layout.WGMMA)

    @plgpu.inline_mgpu(arg_types=(WORDS,) * len(pairs), return_type=result_type)
    def reinterpret(_: Any, *operands: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        two_floats = ir.VectorType.get((2,), utils.dtype_to_ir_type(dtype))
        words = side_by_side([x.registers for x in operands])
        floats = np.frompyfunc(lambda word: utils.bitcast(word, two_floats), 1, 1)(words)
        layout = mgpu.WGMMA_LAYOUT
        registers = floats.reshape(layout.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return reinterpret(*pairs)
