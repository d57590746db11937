"""The tensor-core product, against exact sums. It needs a Hopper GPU."""

import unittest

import jax
import numpy as np
from absl.testing import parameterized

import qscale
from qscale.kernels import compat, matmul
from qscale.kernels.dispatch import HOPPER, gpu_generation
from tests.kernels.cases import BF16, F16, F32, assert_close, layer_step, normal


@unittest.skipUnless(gpu_generation() == HOPPER and compat.HAS_MATMUL, "needs a Hopper GPU")
class MatmulTest(parameterized.TestCase):
    @parameterized.parameters(
        (256, 256, 128, F32), (296, 320, 384, BF16), (4104, 2112, 1152, F32), (1000, 9024, 256, F16)
    )
    def test_int8_is_exact(self, rows, columns, depth, dtype):
        rng = np.random.default_rng(0)
        a, b = (rng.integers(-128, 128, (n, depth), np.int8) for n in (rows, columns))
        down, across = (2.0 ** rng.integers(-8, -4, n).astype(F32) for n in (rows, columns))
        got = jax.jit(matmul.scaled_matmul, static_argnums=4)(a, b, down, across, dtype)
        expected = (a.astype(float) @ b.T.astype(float)).astype(F32) * down[:, None] * across
        np.testing.assert_array_equal(got.astype(F32), expected.astype(dtype).astype(F32))

    @parameterized.parameters("w8a8g8", "fp8", "fp8_static")
    def test_layer(self, config):
        x, kernel = normal((2, 192, 640)), normal((640, 384), seed=1) / 20
        got, expected = (
            jax.jit(layer_step("dense", config, i))(x, kernel) for i in ("pallas", "xla")
        )
        assert_close(got, expected, 1e-3 if config == "w8a8g8" else 1e-2)

    def test_result_in_another_order_and_under_vmap(self):
        x, kernel = normal((3, 16, 32, 256)), normal((256, 320), seed=1)

        def run(implementation):
            options = dict(config="w8a8", implementation=implementation)
            return jax.vmap(lambda x: qscale.einsum("abk,kn->anb", x, kernel, **options))(x)

        assert_close(run("pallas"), run("xla"), 1e-6)
