"""Each fast way to multiply is taken where it should be, and equals the plain product."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import qscale
from qscale import Quantizer
from tests.ops.test_product import convolve, matmul
from tests.reference import assert_close, normal


def cpu_program(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cpu",)).as_text()


def int8_dots(program):
    return sum("dot_general" in line and "xi8>," in line for line in program.splitlines())


class FastPathTest(parameterized.TestCase):
    def test_int8_serves_all_three_products_where_it_is_faster(self):
        step = jax.value_and_grad(lambda x, w: matmul("w8a8g8")(x, w).sum(), (0, 1))
        expected = 3 if jax.__version_info__ >= (0, 12) else 2
        self.assertEqual(int8_dots(cpu_program(step, normal(96, 80), normal(80, 72))), expected)

    @parameterized.parameters((1, 7, 3), (5, 64, 33), (70, 1000, 9), (3, 4100, 17))
    def test_xnor_dense(self, rows, length, columns):
        x, w = normal(rows, length), normal(length, columns)
        self.assertIn("popcnt", cpu_program(matmul("binary"), x, w))
        np.testing.assert_array_equal(matmul("binary")(x, w), np.sign(x) @ np.sign(w))

    @parameterized.parameters(
        (32, (3, 3), {}),
        (64, (2, 3), {"strides": (2, 3), "rhs_dilation": (2, 1)}),
        (160, (3, 3), {"padding": "VALID"}),
        (32, (1, 2), {"padding": ((2, -1), (0, 3))}),
    )
    def test_xnor_conv(self, features, taps, options):
        x, w = normal(2, 7, 8, features), normal(*taps, features, 5)
        self.assertIn("popcnt", cpu_program(convolve("binary", **options), x, w))
        expected = convolve(None, **options)(np.sign(x), np.sign(w))
        np.testing.assert_array_equal(convolve("binary", **options)(x, w), expected)

    @parameterized.product(
        (
            {"weight": "int8", "act": "int8", "integer": True},
            {"weight": "int8", "act": None, "integer": False},
            {"weight": Quantizer("int4", granularity=128), "act": None, "integer": False},
            {"weight": Quantizer("uint4", granularity=256), "act": "int8", "integer": True},
            {"weight": "ternary", "act": "int8", "integer": True},
            {
                "weight": Quantizer("ternary", granularity="tensor"),
                "act": "uint8",
                "integer": False,
            },
            {"weight": Quantizer("int4", granularity=32), "act": None, "integer": False},
            {"weight": "int4", "act": None, "integer": False},
            {"weight": "uint8", "act": None, "integer": False},
            {"weight": "mxfp8", "act": "mxfp8", "integer": False},
            {"weight": "mxfp4", "act": None, "integer": False},
            {"weight": "nf4", "act": None, "integer": False},
            {"weight": "nvfp4", "act": None, "integer": False},
        ),
        rows=[1, 5],
    )
    def test_few_rows_stream_over_a_packed_kernel(self, weight, act, integer, rows):
        x, packed = normal(rows, 1024), qscale.quantize(normal(1024, 523), weight, axis=0)
        x[1:2] = 0
        function = jax.jit(matmul({"act": act}))
        program = cpu_program(function, x, packed)
        self.assertEqual(int8_dots(program) > 0, integer)
        self.assertNotRegex(program, "dot_general.*1024x523xf32")
        values = np.asarray(qscale.fake_quantize(x, act) if act else x, np.float64)
        assert_close(
            function(x, packed), values @ np.asarray(packed.dequantize(), np.float64), 2e-6
        )

    @parameterized.product(
        (
            {"config": "w8", "length": 1024},
            {"config": "w8", "length": 1184},
            {"config": "w4", "length": 1024},
        ),
        rows=[1, 3, 16, 17],
    )
    def test_one_large_feature_leaves_the_others_their_precision(self, config, length, rows):
        x, w = normal(rows, length), normal(length, 512)
        x[:, 0], w[0] = 1.7e9, 0
        packed = qscale.quantize(w, qscale.preset(config).weight, axis=0)
        expected = x.astype(float) @ np.asarray(packed.dequantize(), float)
        assert_close(matmul(config)(x, packed), expected, 2e-6)

    @parameterized.parameters("w4a8", "w8", "fp8")
    def test_more_rows_stream_over_a_very_large_kernel(self, name):
        config, x, w = qscale.preset(name), normal(70, 4096), normal(4096, 2048)
        w[5, 7] = np.nan
        packed = qscale.quantize(w, config.weight, axis=0)
        self.assertIn("while", cpu_program(matmul(name), x, packed))
        values = qscale.fake_quantize(x, config.act) if config.act else x
        actual, expected = matmul(name)(x, packed), values @ packed.dequantize()
        np.testing.assert_array_equal(np.isnan(actual).any(0), np.arange(2048) == 7)
        assert_close(jnp.nan_to_num(actual), jnp.nan_to_num(expected))

    def test_streaming_over_several_axes_hides_no_nan(self):
        x, w = normal(3, 2, 8, 128, dtype=jnp.bfloat16), normal(8, 128, 4, 130, dtype=jnp.bfloat16)
        x[0, 0, 3, 3] = np.nan
        y = qscale.einsum("abij,ijkl->abkl", x, w, config="w4")
        values = qscale.fake_quantize(w.astype("f"), qscale.preset("w4").weight, axis=(0, 1))
        self.assertTrue(np.isnan(y[0, 0]).all())
        assert_close(y[1:], np.tensordot(x[1:].astype("f"), values, 2), 1e-2)
