"""Rows times a packed kernel on the CPU: the plain product's values, with few floats at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import qscale
from qscale import Quantizer
from tests.ops.test_fast_paths import cpu_program, int8_dots
from tests.ops.test_product import convolve, matmul
from tests.reference import BLOCKS, FORMATS, assert_close, normal

# Each sums over the axes named k and l. The kernel's columns come first, last, or on both sides.
EQUATIONS = "rk,kn->rn", "rk,nk->nr", "rkl,mkln->rnm", "lrk,klmn->mrn", "rk,mkn->rmn"


def values_of(packed):
    return np.asarray(packed.dequantize(), np.float64)


def temporary_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def random_case(seed):
    """An equation, an activation and a packed kernel, of sizes that fit nothing evenly."""
    random = np.random.default_rng(seed)
    name, equation = FORMATS[seed % len(FORMATS)], random.choice(EQUATIONS)
    left, right = equation.split("->")[0].split(",")
    sizes = dict(r=random.choice([1, 2, 4, 5, 70]), l=3, m=2, n=random.integers(260, 300))
    sizes["k"] = random.choice([random.integers(260, 400), 384])
    quantizer = name
    if name not in (*BLOCKS, "binary", "float16", "bfloat16", "float32"):
        granularities = "axis", "tensor", 8, 20, 32, 128
        quantizer = Quantizer(name, granularity=granularities[random.integers(6)])
    x, w = (normal(*(sizes[a] for a in labels), seed=seed) for labels in (left, right))
    axes = tuple(axis for axis, label in enumerate(right) if label in "kl")
    return equation, x, qscale.quantize(w, quantizer, axis=axes)


class ValuesTest(parameterized.TestCase):
    @parameterized.parameters(range(len(FORMATS)))
    def test_any_format_layout_and_size(self, seed):
        equation, x, packed = random_case(seed)
        expected = np.einsum(equation, x.astype(float), values_of(packed), optimize=True)
        assert_close(qscale.einsum(equation, x, packed), expected, 2e-6)

    @parameterized.product(
        (
            {"weight": "int8", "act": "int8", "integer": True},
            {"weight": "int8", "act": None, "integer": False},
            {"weight": Quantizer("int4", granularity=128), "act": None, "integer": False},
            {"weight": Quantizer("uint4", granularity=256), "act": "int8", "integer": False},
            {"weight": "uint4", "act": "int8", "integer": True},
            {"weight": "ternary", "act": "int8", "integer": True},
            {
                "weight": Quantizer("ternary", granularity="tensor"),
                "act": "uint8",
                "integer": False,
            },
            {"weight": "uint8", "act": None, "integer": False},
            {"weight": "mxfp8", "act": "mxfp8", "integer": False},
            {"weight": "nf4", "act": None, "integer": False},
            {"weight": "nvfp4", "act": None, "integer": False},
        ),
        rows=[1, 5],
    )
    def test_int8_serves_several_rows_where_no_scale_is_in_the_sum(
        self, weight, act, integer, rows
    ):
        x, packed = normal(rows, 1024), qscale.quantize(normal(1024, 523), weight, axis=0)
        x[1:2] = 0
        function = jax.jit(matmul({"act": act}))
        self.assertEqual(int8_dots(cpu_program(function, x, packed)) > 0, integer and rows > 1)
        values = np.asarray(qscale.fake_quantize(x, act) if act else x, np.float64)
        assert_close(function(x, packed), values @ values_of(packed), 2e-6)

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
        assert_close(matmul(config)(x, packed), x.astype(float) @ values_of(packed), 2e-6)

    @parameterized.parameters(("w4a8", 70), ("w8", 70), ("fp8", 70), ("w4", 4), ("w8", 3))
    def test_a_very_large_kernel_is_taken_in_slabs(self, name, rows):
        config, x, w = qscale.preset(name), normal(rows, 4096), normal(4096, 2050)
        w[5, 7] = np.nan
        packed = qscale.quantize(w, config.weight, axis=0)
        copied = packed.nbytes if name == "fp8" else 0  # XLA copies fp8 to read it as bytes.
        self.assertLess(temporary_bytes(matmul(name), x, packed) - copied, w.nbytes / 3)
        values = qscale.fake_quantize(x, config.act) if config.act else x
        actual, expected = matmul(name)(x, packed), values @ packed.dequantize()
        np.testing.assert_array_equal(np.isnan(actual).any(0), np.arange(2050) == 7)
        assert_close(jnp.nan_to_num(actual), jnp.nan_to_num(expected))

    @parameterized.parameters("uint4", "uint8")
    def test_the_largest_floats_saturate_as_they_do_in_dequantize(self, name):
        x, w = normal(5, 320) / 1000, normal(320, 260)
        w[:2, 3] = np.finfo(np.float32).max * np.array([1, -1])
        packed = qscale.quantize(w, Quantizer(name, granularity=32), axis=0)
        assert_close(matmul(None)(x, packed), x @ values_of(packed), 2e-6)

    def test_debugging_op_by_op_finds_no_nan_in_mx_scales(self):
        x, packed = normal(2, 64), qscale.quantize(normal(64, 32), "mxfp4", axis=0)
        with jax.disable_jit(), jax.debug_nans(True):
            assert_close(matmul(None)(x, packed), x @ values_of(packed), 2e-6)

    def test_each_device_scans_its_own_stack_of_8_bit_floats(self):
        w, x = normal(4, 32, 32) / 6, normal(2, 32)
        plain = lambda w, x: lax.scan(lambda x, w: (x @ w, None), x, w)[0]
        model = qscale.quantize_fn(plain, {"weight": "e4m3"})
        packed = qscale.pack(model, w, x)
        mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
        stages = jax.shard_map(model, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
        first, second, third, fourth = values_of(packed)
        expected = np.stack([x[0] @ first @ second, x[1] @ third @ fourth])
        assert_close(jax.jit(stages)(packed, x), expected, 1e-5)

    def test_several_axes_hide_no_nan(self):
        x, w = normal(3, 2, 8, 128, dtype=jnp.bfloat16), normal(8, 128, 4, 130, dtype=jnp.bfloat16)
        x[0, 0, 3, 3] = np.nan
        y = qscale.einsum("abij,ijkl->abkl", x, w, config="w4")
        values = qscale.fake_quantize(w.astype("f"), qscale.preset("w4").weight, axis=(0, 1))
        self.assertTrue(np.isnan(y[0, 0]).all())
        assert_close(y[1:], np.tensordot(x[1:].astype("f"), values, 2), 1e-2)

    @parameterized.product(weight=["int8", "int4", "nf4"], rows=[1, 5])
    def test_float64_under_strict_promotion(self, weight, rows):
        packed = qscale.quantize(normal(300, 260), weight, axis=0)
        x, expected = normal(rows, 300, dtype=np.float64), values_of(packed)
        with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
            with jax.numpy_dtype_promotion("strict"):
                y = matmul(None)(x, packed.astype(jnp.float64))
            self.assertEqual(y.dtype, jnp.float64)
            assert_close(y, x @ expected, 2e-6)

    @parameterized.product(config=["w8a8", "w4"], axes=[(0, None), (None, 0), (0, 0)])
    def test_vmap(self, config, axes):
        config, x = qscale.preset(config), normal(3, 2, 300)
        packed = qscale.quantize(normal(3, 300, 260), config.weight, axis=1).stacked()
        values = np.asarray(qscale.fake_quantize(x, config.act) if config.act else x, float)
        if axes[0] is None:
            x, values = x[0], values[0]
        if axes[1] is None:
            packed = packed[0]
        actual = jax.vmap(matmul(config), axes)(x, packed)
        assert_close(actual, values @ values_of(packed), 2e-6)

    @parameterized.parameters("int8", "int4")
    def test_derivatives_with_respect_to_the_rows(self, weight):
        x, packed = normal(2, 300), qscale.quantize(normal(300, 260), weight, axis=0)
        gradient = jax.grad(lambda x: (matmul(None)(x, packed) ** 2).sum() / 2)(x)
        assert_close(gradient, x @ values_of(packed) @ values_of(packed).T, 2e-6)


def dense(x, kernel):
    return jnp.tanh(matmul(None)(x, kernel))


def convolution(x, kernel):
    return jnp.tanh(convolve(None)(x, kernel))


class MemoryTest(parameterized.TestCase):
    def temporaries(self, layer, x, shape, weight, depth):
        axes = tuple(range(len(shape) - 1))
        kernel = jax.eval_shape(lambda: qscale.quantize(jnp.ones(shape), weight, axis=axes))

        def model(x, kernels):
            for kernel in kernels:
                x = layer(x, kernel)
            return x

        return temporary_bytes(model, x, [kernel] * depth), depth * kernel.nbytes

    @parameterized.parameters(("int8", 576), ("int4", 1000), ("mxfp4", 640), ("nf4", 1600))
    def test_one_row_holds_a_quarter_of_the_codes_at_most(self, weight, width):
        temporaries, codes = self.temporaries(dense, normal(1, width), (width, width), weight, 12)
        self.assertLess(temporaries, codes / 4)

    @parameterized.named_parameters(
        ("rows", dense, (16, 576), (576, 576), "int4"),
        ("small_kernels", dense, (1, 200), (200, 200), "int4"),
        ("odd_blocks", dense, (1, 600), (600, 600), Quantizer("int4", granularity=20)),
        ("convolutions", convolution, (1, 4, 4, 128), (3, 3, 128, 128), "int8"),
    )
    def test_a_deep_model_holds_few_layers_as_floats(self, layer, x_shape, shape, weight):
        temporaries, _ = self.temporaries(layer, normal(*x_shape), shape, weight, 16)
        self.assertLess(temporaries, 3 * 4 * np.prod(shape))

    @parameterized.parameters("int8", "int4", "e4m3", "mxfp4")
    def test_a_scan_holds_less_than_one_layer_as_floats(self, weight):
        w, x = normal(24, 288, 288) / 17, normal(1, 288)
        plain = lambda w, x: lax.scan(lambda x, w: (x + x @ w / 8, None), x, w)[0]
        model = qscale.quantize_fn(plain, {"weight": weight})
        packed = qscale.pack(model, w, x)
        self.assertLess(temporary_bytes(model, packed, x), w[0].nbytes / 2)
        expected = x
        for kernel in values_of(packed):
            expected = expected + expected @ kernel / 8
        assert_close(model(packed, x), expected, 1e-5)
