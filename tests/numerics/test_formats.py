"""Properties that every format has."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from flax import serialization

import qscale
from qscale import Quantizer
from tests import reference, vectors
from tests.reference import BLOCKS, FLOATS, FORMATS, MX, normal

ELEMENTS = [name for name in FORMATS if name not in BLOCKS]
UNSCALED = ("binary", "float16", "bfloat16", "float32")
ONE_OF_EACH_KIND = ["int8", "int3", "uint4", "uint8", "e4m3", "e5m2", "e2m1", "ternary"]
ONE_OF_EACH_KIND += ["mxfp8", "mxint8", "nvfp4", "nf4"]


def bits(name):
    name = MX.get(name, name)
    special = {"binary": 1, "ternary": 2, "nvfp4": 4, "nf4": 4}
    if name in FLOATS:
        return jnp.finfo(FLOATS[name]).bits
    return special.get(name) or int(name.removeprefix("u")[3:])


class EveryFormatTest(parameterized.TestCase):
    @parameterized.parameters(*FORMATS)
    def test_packing_round_trips_to_fake_quantize_at_the_formats_width(self, name):
        for shape, axis in ((3, 128), -1), ((71, 2, 3), (0, 2)):
            x = normal(*shape)

            @jax.jit
            def both(x, axis=axis):
                return qscale.quantize(x, name, axis=axis), qscale.fake_quantize(x, name, axis=axis)

            packed, fake = both(x)
            self.assertEqual((packed.shape, packed.dtype), (x.shape, x.dtype))
            np.testing.assert_array_equal(packed.dequantize(), fake)
            spare = 0 if axis == -1 else 2 * 3  # Each of 2 rows pads at most 3 planes to a byte.
            self.assertBetween(packed.codes.nbytes * 8 - x.size * bits(name), 0, 8 * spare)

    @parameterized.parameters(*ELEMENTS)
    def test_values_are_the_nearest_on_the_grid(self, name):
        x = normal(3, 128)
        levels, scale = reference.split(x, name, -1)
        actual = np.asarray(qscale.fake_quantize(x, name)) / scale
        if bits(name) <= 10 or name in FLOATS:
            np.testing.assert_allclose(actual, levels, rtol=1e-6)
        else:  # The last bit of the scale decides a few of these roundings.
            np.testing.assert_allclose(actual, np.rint(actual), atol=0.02)
            np.testing.assert_allclose(actual, x / scale, atol=0.52)

    @parameterized.parameters(*list(FLOATS)[:-1])
    def test_every_float_level_and_tie_rounds_as_a_cast_does(self, name):
        width = jnp.finfo(FLOATS[name]).bits
        patterns = np.arange(2**width, dtype=np.uint16 if width > 8 else np.uint8)
        with np.errstate(invalid="ignore"):
            levels = patterns.view(FLOATS[name]).astype(np.float32)
        levels = np.unique(levels[np.isfinite(levels) & ((np.abs(levels) > 1e-35) | (levels == 0))])
        ties = levels[1:] / 2 + levels[:-1] / 2
        x = np.concatenate([levels, ties, np.nextafter(ties, 0), [3.4e38, -np.inf]], dtype="f")
        packed = qscale.quantize(x, Quantizer(name, scale=1.0))
        np.testing.assert_array_equal(packed.dequantize(), reference.round_to(name, x))

    @parameterized.parameters(*(name for name in FORMATS if name != "float32"))
    def test_stochastic_rounding_is_applied_and_unbiased(self, name):
        options = {"scale": "absmax"} if name in ("ternary", "int2") else {}
        quantizer, draws = Quantizer(name, rounding="stochastic", **options), 4096
        row = np.random.default_rng(0).uniform(0 if name == "uint1" else -0.6, 0.93, 32).astype("f")
        y = qscale.fake_quantize(np.tile(row, (draws, 1)), quantizer, key=jax.random.key(1))
        y = np.asarray(y, np.float64)
        step = np.ptp(y, axis=0)
        self.assertGreater(np.mean(step > 0), 0.8)
        self.assertLessEqual(max(len(np.unique(column)) for column in y.T), 2)
        # A draw has deviation step / 2 at most. A column that never moved lies near a level.
        bound = 5 * np.where(step > 0, step / 2 / draws**0.5, 2 * step.max() / draws) + 2e-7
        np.testing.assert_array_less(np.abs(y.mean(0) - row), bound)

    def test_stochastic_draws_are_independent_across_elements_and_keys(self):
        quantizer = Quantizer("int8", scale=1.0, rounding="stochastic")
        x, keys = np.full((256, 256), 0.5, "f"), (jax.random.PRNGKey(0), jax.random.PRNGKey(1))
        a, b = (2 * np.asarray(qscale.fake_quantize(x, quantizer, key=k)) - 1 for k in keys)
        for other in (b, np.roll(b, 1), np.roll(a, 1, 0), np.roll(a, 1, 1), np.roll(a, 2, 1), a.T):
            self.assertLess(abs(np.mean(a * other)), 5 / 256)

    @parameterized.parameters(*(name for name in FORMATS if name not in UNSCALED))
    def test_zeros_stay_zeros_with_finite_gradients(self, name):
        x = normal(3, 128)
        x[0], x[1, :64], x[2, 5] = 0, 0, 0
        function = jax.jit(
            lambda x: jax.jvp(lambda x: qscale.fake_quantize(x, name), (x,), (x + 1,))
        )
        for values in (x, 0 * x):
            y, slope = function(values)
            np.testing.assert_array_equal(y[values == 0], 0)
            np.testing.assert_array_equal(slope[values == 0], 1)

    @parameterized.parameters(*ONE_OF_EACH_KIND)
    def test_extremes_stay_finite_and_divergence_shows_in_its_own_group(self, name):
        x = np.tile(np.linspace(-1, 1, 16, dtype="f"), (5, 1))
        x[0] *= np.finfo("f").max
        x[1, 3], x[2, 3], x[3, 3] = np.nan, np.inf, -np.inf
        y = np.asarray(qscale.fake_quantize(x, name))
        np.testing.assert_array_equal(np.isfinite(y).all(1), [True, False, False, False, True])
        self.assertFalse(np.isfinite(y[1:4]).any())
        self.assertGreater(y[0, -1], 1e38)

    @parameterized.parameters(*ONE_OF_EACH_KIND, "binary")
    def test_the_dtype_does_not_change_the_codes(self, name):
        x = normal(4, 64, dtype=jnp.bfloat16)
        narrow, wide = qscale.quantize(x, name), qscale.quantize(x.astype("f"), name)
        reference.assert_equal(jax.tree.leaves(narrow), jax.tree.leaves(wide))
        self.assertEqual(narrow.dequantize().dtype, jnp.bfloat16)

    @parameterized.product(name=["int8", "uint4", "binary", "nvfp4"], shape=[(), (0, 40), (3, 0)])
    def test_scalars_and_empty_arrays_work(self, name, shape):
        x = np.full(shape, -1, "f")
        np.testing.assert_allclose(qscale.quantize(x, name).dequantize(), x, rtol=1e-6)
        gradient = jax.grad(lambda x: qscale.fake_quantize(x, name).sum())(x)
        np.testing.assert_array_equal(gradient, np.ones(shape))


class EdgeTest(parameterized.TestCase):
    @parameterized.parameters(
        ([0, 1e-6], jnp.float16, "int8"),
        ([0, 1e-6], jnp.float16, "uint8"),
        ([0, 0, 0.1, 0.1], jnp.float16, "e5m2"),
        ([1e-20, -2e-20, 0], jnp.bfloat16, "int8"),
        ([1e-20, -2e-20, 0], jnp.bfloat16, "e5m2"),
        ([1e-36, -2e-36, 0], jnp.float32, "int8"),
        ([65504, -65504], jnp.float16, "uint8"),
    )
    def test_tiny_and_huge_values_survive(self, values, dtype, name):
        x = jnp.array(values, dtype)
        y = qscale.fake_quantize(x, name)
        np.testing.assert_allclose(y.astype("f"), x.astype("f"), rtol=0.02, equal_nan=False)

    def test_fixed_scales_saturate(self):
        x = jnp.array([np.inf, 1e20, -np.inf])
        codes = qscale.quantize(x, Quantizer("int8", scale=0.5)).codes
        np.testing.assert_array_equal(codes, [127, 127, -127])
        self.assertEqual(qscale.fake_quantize(500.0, Quantizer("e4m3", scale=1)), 448)

    @parameterized.parameters(
        "int8", "uint4", "e4m3", "binary", "ternary", Quantizer("int8", scale=1)
    )
    def test_a_nan_in_a_long_row_takes_the_row(self, quantizer):
        x = normal(3, 4000)
        x[1, 1234] = np.nan
        y = jax.jit(qscale.fake_quantize, static_argnums=1)(x, quantizer)
        np.testing.assert_array_equal(np.isnan(y).sum(1), [0, 4000, 0])

    def test_binary_takes_zero_to_one_and_a_bit_an_element(self):
        packed = qscale.quantize(jnp.array([0.3, -0.2, 0, -0.0]), "binary")
        np.testing.assert_array_equal(packed.dequantize(), [1, -1, 1, 1])
        self.assertEqual(qscale.quantize(normal(64, 32), "binary", axis=0).codes.nbytes, 256)

    @parameterized.parameters(("mxfp8", 8.25), ("mxfp6_e2m3", 6.25), ("mxfp4", 4.25), ("nf4", 4.5))
    def test_block_formats_take_their_standard_size(self, name, size):
        self.assertEqual(qscale.quantize(normal(4, 128), name).nbytes * 8, 512 * size)

    def test_nvfp4_takes_four_and_a_half_bits_and_one_float(self):
        self.assertEqual(qscale.quantize(normal(4, 128), "nvfp4").nbytes, 512 * 4.5 / 8 + 4)

    def test_flax_serializes_a_packed_array_and_a_cast_one_is_refused(self):
        packed, other = (qscale.quantize(normal(3, 40, seed=i), "uint4") for i in range(2))
        reference.assert_equal(
            serialization.from_bytes(other, serialization.to_bytes(packed)), packed
        )
        with self.assertRaisesRegex(TypeError, "cast to bfloat16"):
            jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), packed).dequantize()

    def test_a_stack_of_packed_arrays_has_the_stacks_shape(self):
        x = normal(3, 40, 5)
        packed = jax.vmap(lambda x: qscale.quantize(x, "int4", axis=0))(x)
        self.assertEqual((packed.shape, packed.stack_shape), ((3, 40, 5), (3,)))
        reference.assert_close(packed.dequantize(), reference.fake_quantize(x, "int4", 1))


class BlockVectorTest(parameterized.TestCase):
    @parameterized.named_parameters(vectors.cases("mx", "mx_quantize"))
    def test_mx_equals_gfloat(self, case):
        name = case.kwargs["format"]
        name = {"mxfp8_e4m3": "mxfp8", "mxfp4_e2m1": "mxfp4"}.get(name, name)
        packed = qscale.quantize(case.inputs["x"], name, axis=case.kwargs["axis"])
        np.testing.assert_array_equal(packed.dequantize(), case.output)

    @parameterized.named_parameters(
        case for case in vectors.cases("mx", "nvfp4_quantize") if case[1].kwargs["two_level"]
    )
    def test_nvfp4_equals_torchao(self, case):
        np.testing.assert_array_equal(qscale.fake_quantize(case.inputs["x"], "nvfp4"), case.output)

    @parameterized.named_parameters(vectors.cases("mx", "nf4_quantize"))
    def test_nf4_equals_bitsandbytes(self, case):
        y = qscale.fake_quantize(case.inputs["x"].ravel(), "nf4")
        np.testing.assert_array_equal(y, case.output.ravel())
