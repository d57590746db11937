"""No simulator runs the inline code that relabels registers, so this checks what each holds."""

import math

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax.experimental.pallas import mosaic_gpu as plgpu

from qscale.kernels import squares
from qscale.kernels.packed import registers


def held(x, layout):
    """The elements of `x` as [thread, register, place in the register]."""
    layout = layout.to_mgpu()
    tiled = np.empty(layout.tiling.tile_shape(x.shape), x.dtype)
    for index in np.ndindex(x.shape):
        tiled[layout.tiling.tile_indices(index)] = x[index]
    threads = *layout.warp_dims, *layout.lane_dims
    tiled = np.moveaxis(tiled, (*threads, layout.vector_dim), (*range(len(threads)), -1))
    return tiled.reshape(128, math.prod(layout.registers_shape(x.shape)), layout.vector_length)


class LayoutTest(absltest.TestCase):
    def test_words_are_in_the_threads_that_multiply_them(self):
        halves = np.arange(4 * 4 * 64 * 2, dtype=np.uint16) + 2**10  # Distinct normal floats.
        pairs = list(halves.view(np.uint32).reshape(4, 4, 64))
        simulated = registers.as_left_operand(pairs, jnp.float16, simulated=True)
        expected = held(np.asarray(simulated), plgpu.Layout.WGMMA).view(np.uint32)
        words = [held(pair, registers.WORDS) for pair in pairs]
        got = [registers.side_by_side([each[thread] for each in words]) for thread in range(128)]
        np.testing.assert_array_equal(np.reshape(got, expected.shape), expected)

    def test_each_thread_transposes_its_own_square(self):
        x = np.arange(squares.HEIGHT * squares.COLUMNS).reshape(squares.HEIGHT, -1)
        upright = held(x.reshape(squares.HEIGHT, -1, 8), squares.UPRIGHT)
        np.testing.assert_array_equal(upright.swapaxes(1, 2), held(x.T, squares.TURNED))
