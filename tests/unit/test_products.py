import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import qscale
from qscale import unit
from tests.unit.helpers import assert_close, both_passes, normal, rms


def plain_conv(x, w, strides, padding, dilation=None):
    axes = "XYZ"[: x.ndim - 2]
    numbers = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    groups = x.shape[-1] // w.shape[-2]
    return lax.conv_general_dilated(x, w, strides, padding, None, dilation, numbers, groups)


def times(factors, tensors):
    return tuple(factor * tensor for factor, tensor in zip(factors, tensors, strict=True))


# The scaled op, the plain one, the shapes of x, w and y, and the three factors.
OPS = {
    "pointwise": (
        functools.partial(unit.pointwise, scale_for="separate"),
        jnp.matmul,
        ((2, 5, 16), (16, 25), (2, 5, 25)),
        (1 / 4, 1 / 5, 1 / 10),
    ),
    "readout": (unit.readout, jnp.matmul, ((6, 32), (32, 9), (6, 9)), (1 / 32, 1 / 3, 1 / 6)),
    "matmul": (unit.matmul, jnp.matmul, ((2, 3, 9), (2, 9, 5), (2, 3, 5)), (1 / 3,) * 3),
    "conv2d": (
        functools.partial(unit.conv2d, scale_for="forward"),
        lambda x, w: plain_conv(x, w, (1, 1), "SAME"),
        ((2, 4, 5, 4), (3, 3, 4, 3), (2, 4, 5, 3)),
        (1 / 6, 1 / 6, 1 / 40),
    ),
}


class ProductsTest(parameterized.TestCase):
    @parameterized.parameters(*OPS)
    def test_quantizers_see_the_unit_scale_tensors_in_both_passes(self, name):
        op, plain, shapes, factors = OPS[name]
        x, w, g = (normal(*shape) for shape in shapes)
        got = both_passes(functools.partial(op, config="fp8_static"), (x, w), g)
        cast = lambda x, dtype=jnp.float8_e4m3fn: x.astype(dtype).astype(np.float32)
        want = both_passes(plain, (cast(x), cast(w)), cast(g, jnp.float8_e5m2))
        assert_close(got, times(factors, want))

    @parameterized.product(name=list(OPS), config=[None, "fp8_static"])
    def test_float16_sums_beyond_its_range_come_back_into_it(self, name, config):
        op, plain, shapes, factors = OPS[name]
        x, w, g = (np.full(shape, 96, np.float32) for shape in shapes)
        want = both_passes(plain, (x, w), g)
        self.assertGreater(want[0].max(), 65504)
        halves = x.astype(np.float16), w.astype(np.float16)
        got = both_passes(functools.partial(op, config=config), halves, g)
        self.assertEqual({tensor.dtype for tensor in got}, {np.dtype("float16")})
        assert_close(got, times(factors, want), 1e-3)

    def test_a_float16_weight_gradient_survives_many_rows(self):
        x, w = np.ones((2**17, 1), np.float16), np.ones((1, 1), np.float16)
        self.assertEqual(both_passes(unit.pointwise, (x, w), 1.0)[2], 1)

    def test_a_packed_kernel_is_used_as_it_is(self):
        x, packed = normal(3, 16), qscale.quantize(normal(16, 4), "int4", axis=0)
        assert_close(unit.pointwise(x, packed, "forward"), x @ packed.dequantize() / 4)

    def test_stochastic_rounding_takes_the_key(self):
        config = {"weight": qscale.Quantizer("int4", rounding="stochastic")}
        op = functools.partial(unit.pointwise, normal(3, 8), normal(8, 4), config=config)
        self.assertFalse(np.array_equal(op(key=jax.random.key(0)), op(key=jax.random.key(1))))
        with self.assertRaisesRegex(ValueError, "needs a random key"):
            op()

    @parameterized.parameters(range(6))
    def test_any_convolution_is_jax_s_times_its_factors(self, seed):
        rng, rank = np.random.default_rng(seed), seed % 3 + 1
        window, strides, dilation = (tuple(rng.integers(1, 4, rank).tolist()) for _ in range(3))
        groups, group_in, group_out = rng.integers(1, 4, 3).tolist()
        padding = ["SAME", "VALID"][seed % 2]
        x = normal(2, *rng.integers(7, 10, rank), groups * group_in)
        w = normal(*window, group_in, groups * group_out)
        plain = lambda x, w: plain_conv(x, w, strides, padding, dilation)
        g = normal(*jax.eval_shape(plain, x, w).shape)
        op = lambda x, w: unit.conv(x, w, strides, padding, "separate", dilation=dilation)
        fan_in, fan_out = np.prod(window) * np.array([group_in, group_out / np.prod(strides)])
        factors = fan_in**-0.5, fan_out**-0.5, g.shape[-1] / g.size
        assert_close(both_passes(op, (x, w), g), times(factors, both_passes(plain, (x, w), g)))

    def test_a_depthwise_stride_above_the_width_has_a_finite_factor(self):
        x, w, g = normal(16, 400, 32), normal(2, 1, 32), normal(16, 80, 32)
        y, dx, _ = both_passes(lambda x, w: unit.conv1d(x, w, 5, "VALID", "separate"), (x, w), g)
        np.testing.assert_allclose([rms(y), rms(dx)], rms(w), 0.03)

    def test_causal_padding_is_all_before(self):
        x, w = normal(1, 6, 3), normal(3, 3, 2)
        want = plain_conv(x, w, (1,), [(4, 0)], (2,)) / 3
        assert_close(unit.conv1d(x, w, 1, "CAUSAL", "forward", dilation=2), want)

    def test_one_row_and_no_rows_work(self):
        w = normal(4, 3)
        assert_close(unit.pointwise(np.ones(4), w, "forward"), w.sum(0) / 2)
        y, _, dw = both_passes(unit.pointwise, (np.ones((0, 4), np.float32), w), 1.0)
        self.assertEqual(y.shape, (0, 3))
        np.testing.assert_array_equal(dw, 0)

    def test_matmul_broadcasts_batch_axes(self):
        inputs, g = (normal(2, 1, 3, 4), normal(5, 4, 6)), normal(2, 5, 3, 6)
        want = times((0.5,) * 3, both_passes(jnp.matmul, inputs, g))
        assert_close(both_passes(unit.matmul, inputs, g), want)

    @parameterized.parameters(
        (unit.pointwise, (2, 3), (3, 4, 5), {}, r"weights must have rank 2.*\(3, 4, 5\)"),
        (unit.pointwise, (), (3, 4), {}, r"inputs must have rank 1.*shape \(\)"),
        (unit.readout, (2, 5), (3, 4), {}, r"\[\.\.\., 3\].*\(2, 5\)"),
        (unit.matmul, (3,), (3, 4), {}, r"rank 2 or more.*\(3,\)"),
        (unit.conv1d, (1, 5, 5, 2), (3, 3, 2, 2), {}, r"conv1d .* rank 3.*\(1, 5, 5, 2\)"),
        (unit.conv2d, (1, 5, 5, 2), (3, 2, 2), {}, r"same rank.*\(3, 2, 2\)"),
        (unit.conv, (1, 5, 4), (3, 3, 4), {}, r"\(3, 3, 4\) do not split 4"),
        (unit.conv, (1, 5, 4), (3, 2, 3), {}, "equal groups"),
        (unit.conv, (1, 5, 2), (3, 2, 2), {"strides": (1, 1)}, r"strides .* \(1, 1\)"),
        (unit.conv, (1, 5, 2), (3, 2, 2), {"strides": 0}, "strides .* got 0"),
        (unit.conv, (1, 5, 2), (3, 2, 2), {"padding": "FULL"}, "SAME, VALID.*'FULL'"),
        (unit.conv, (1, 5, 5, 2), (3, 3, 2, 2), {"padding": "CAUSAL"}, "one dimension"),
    )
    def test_a_wrong_argument_is_named(self, op, left, right, options, message):
        with self.assertRaisesRegex(ValueError, message):
            op(np.ones(left), np.ones(right), **options)
