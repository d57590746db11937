"""The quantized product: its roles, its promises and its edge cases."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import qscale
from qscale import Quantizer
from tests import reference, vectors
from tests.reference import assert_close, assert_equal, fake_quantize, normal, value_and_grads

KEY = jax.random.key(0)
MATMUL = (((1,), (0,)), ((), ()))
LAYOUT = "NHWC", "HWIO", "NHWC"


def matmul(config, **options):
    return lambda x, w: qscale.dot_general(x, w, MATMUL, config=config, key=KEY, **options)


def convolve(config, padding="SAME", strides=(1, 1), **options):
    options |= dict(dimension_numbers=LAYOUT, config=config, key=KEY)
    return lambda x, w: qscale.conv_general_dilated(x, w, strides, padding, **options)


class RoleTest(parameterized.TestCase):
    x, w, g = normal(40, 39, seed=1), normal(39, 15), normal(40, 15, seed=9)

    def check(self, config, y, dx, dw):
        assert_close(value_and_grads(matmul(config), self.x, self.w), (y, (dx, dw)))

    @parameterized.parameters(("int8", None), (None, "uint8"), ("int4", "uint4"), ("e4m3", "e5m2"))
    def test_the_backward_pass_reads_the_forward_values(self, weight, act):
        x = fake_quantize(self.x, act, 1) if act else self.x
        w = fake_quantize(self.w, weight, 0) if weight else self.w
        self.check({"weight": weight, "act": act}, x @ w, self.g @ w.T, x.T @ self.g)

    def test_each_backward_product_can_have_its_own_cotangent_format(self):
        (x, x_scale), (w, w_scale) = (
            reference.split(self.x, "e4m3", 1),
            reference.split(self.w, "e4m3", 0),
        )
        dx = fake_quantize(self.g * w_scale, "e5m2", 1) @ w.T
        dw = x.T @ fake_quantize(self.g * x_scale, "int4", 0)
        config = qscale.preset("fp8").replace(grad_dw="int4")
        self.check(config, (x * x_scale) @ (w * w_scale), dx, dw)
        self.check(
            config.replace(grad="int4", grad_dw=None, grad_dx="e5m2"),
            (x * x_scale) @ (w * w_scale),
            dx,
            dw,
        )

    @parameterized.parameters("w8a8", "fp8")
    def test_several_batch_axes_are_more_rows(self, name):
        batched = lambda x, w: qscale.einsum("abi,ij", x.reshape(5, 8, 39), w, config=name)
        y, grads = value_and_grads(lambda x, w: batched(x, w).reshape(40, 15), self.x, self.w)
        self.check(name, y, *grads)

    def test_a_fixed_cotangent_scale_takes_no_fold(self):
        x, w = fake_quantize(self.x, "int8", 1), fake_quantize(self.w, "int8", 0)
        g = reference.round_to("e5m2", self.g)
        config = qscale.preset("w8a8").replace(grad=Quantizer("e5m2", scale=1))
        self.check(config, x @ w, g @ w.T, x.T @ g)

    def test_each_product_takes_ragged_blocks_along_its_own_contraction(self):
        role = Quantizer("int4", granularity=32)
        q = lambda x, axis: reference.in_blocks(
            lambda b: fake_quantize(b, "int4", axis), x, 32, axis
        )
        config = dict.fromkeys(("weight", "act", "grad", "weight_bwd", "act_bwd"), role)
        x, w, g = self.x, self.w, self.g
        self.check(config, q(x, 1) @ q(w, 0), q(g, 1) @ q(w, 1).T, q(x, 0).T @ q(g, 0))

    @parameterized.parameters("mxfp8", "mxfp4", "nvfp4")
    def test_block_presets_quantize_the_originals_again(self, name):
        q = lambda x, axis: qscale.fake_quantize(x, name, axis=axis)
        x, w, g = self.x, self.w, self.g
        config = qscale.preset(name).replace(grad=name)
        b = lambda x, axis: reference.fake_quantize_unclipped(x, name, axis)
        self.check(config, q(x, 1) @ q(w, 0), b(g, 1) @ b(w, 1).T, b(x, 0).T @ b(g, 0))

    def test_a_convolutions_blocks_run_along_features_and_the_flat_kernel(self):
        role, x, w = Quantizer("int4", granularity=8), normal(2, 4, 4, 11), normal(3, 3, 11, 5)
        q = lambda x, axis: reference.in_blocks(
            lambda b: fake_quantize(b, "int4", axis), x, 8, axis
        )
        expected = convolve(None)(q(x, 3), q(w.reshape(-1, 5), 0).reshape(w.shape))
        assert_close(convolve({"weight": role, "act": role})(x, w), expected)

    @parameterized.parameters(
        ((1, 1), "SAME", (1, 1), 1),
        ((2, 3), "SAME", (1, 1), 2),
        ((2, 1), ((1, 2), (-1, 3)), (1, 1), 1),
        ((1, 2), ((0, 1), (2, 0)), (2, 3), 1),
    )
    def test_a_window_of_one_scales_each_position(self, strides, padding, dilation, groups):
        # Whole levels under a scale for each position, so only the cotangent can round.
        gains = 2.0 ** np.random.default_rng(0).integers(-2, 3, (2, 5, 5, 1))
        x = (gains * fake_quantize(normal(2, 5, 5, 8), "int8", 3)).astype("f")
        w = fake_quantize(normal(1, 1, 8 // groups, 6), "int8", 2)
        options = dict(lhs_dilation=dilation, feature_group_count=groups)
        plain = functools.partial(
            lax.conv_general_dilated, window_strides=strides, padding=padding, **options
        )
        expected = value_and_grads(functools.partial(plain, dimension_numbers=LAYOUT), x, w)
        for grad, error in (None, 1e-5), ("int16", 1e-3):
            config = qscale.preset("w8a8").replace(grad=grad)
            found = value_and_grads(convolve(config, padding, strides, **options), x, w)
            assert_close(found, expected, error)

    def test_functions_take_any_role(self):
        config = {"weight": jnp.tanh, "act": jnp.sin, "grad_dx": jnp.sign, "act_bwd": jnp.cos}
        x, w, g = self.x, self.w, self.g
        dx = np.sign(g) @ np.tanh(w).T * np.cos(x)
        self.check(config, np.sin(x) @ np.tanh(w), dx, np.cos(x).T @ g * (1 - np.tanh(w) ** 2))

    @parameterized.parameters("weight", "act", "grad", "weight_bwd", "act_bwd")
    def test_noise_reaches_what_its_role_feeds(self, role):
        run = lambda noise: jax.tree.leaves(
            value_and_grads(matmul({role: Quantizer("int8", noise=noise)}), self.x, self.w)
        )
        changed = [not np.allclose(a, b, atol=1e-3) for a, b in zip(run(0.1), run(0))]
        feeds = {
            "weight": "y dx",
            "act": "y dw",
            "grad": "dx dw",
            "weight_bwd": "dx",
            "act_bwd": "dw",
        }
        self.assertEqual(changed, [name in feeds[role] for name in ("y", "dx", "dw")])

    def test_learned_scales_get_their_gradients_through_the_product(self):
        role, step = Quantizer("int4", scale=qscale.Lsq()), {"step": np.full(15, 0.2, "f")}
        ours = lambda w, s: matmul({"weight": role}, scales={"weight": s})(self.x, w)
        plain = lambda w, s: self.x @ qscale.fake_quantize(w, role, axis=0, state=s)
        assert_close(value_and_grads(ours, self.w, step), value_and_grads(plain, self.w, step))

    def test_a_gradient_key_is_needed_only_to_differentiate(self):
        function = lambda x: qscale.dot_general(x, self.w, MATMUL, config="w8a8g8").sum()
        self.assertEqual(function(self.x), matmul("w8a8")(self.x, self.w).sum())
        with self.assertRaisesRegex(ValueError, "random key.*rngs"):
            jax.grad(function)(self.x)

    def test_a_second_derivative_is_refused_rather_than_wrong(self):
        def penalty(config):
            slope = lambda w: jax.grad(lambda x: jnp.sin(matmul(config)(x, w)).sum())(self.x)
            return jax.grad(jax.jit(lambda w: (slope(w) ** 2).sum()))(self.w / 8)

        with self.assertRaisesRegex(TypeError, "twice"):
            penalty("w8a8")
        in_floats = functools.partial(qscale.fake_quantize, quantizer="int16")
        assert_close(penalty({"weight": in_floats}), penalty(None), 1e-3)

    def test_an_empty_config_differentiates_forward(self):
        assert_close(
            jax.jvp(matmul({}), (self.x, self.w), (self.x, self.w))[1], 2 * self.x @ self.w
        )


class BiasTest(parameterized.TestCase):
    def gains(self, config, x, w, cotangent):
        """Each gradient's length along float's, as a share of that."""
        got, expected = (jax.vjp(matmul(c), x, w)[1](cotangent) for c in (config, None))
        return [np.vdot(a, b) / np.vdot(b, b) for a, b in zip(got, expected)]

    @parameterized.parameters(
        *("mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp4", "mxint8", "nvfp4", "uint8", "int2"),
        *(Quantizer(name, rounding="stochastic") for name in ("mxfp4", "ternary", "int2")),
    )
    def test_a_cross_entropys_cotangent_is_not_clipped(self, grad):
        x, w = normal(512, 64), normal(64, 512) / 8
        cotangent = jax.nn.softmax(x @ w) - np.eye(512, dtype="f")
        np.testing.assert_allclose(self.gains({"grad": grad}, x, w, cotangent), 1, atol=0.03)

    def test_stochastic_signs_of_a_large_cotangent_are_unbiased(self):
        grad, cotangent = Quantizer("binary", rounding="stochastic"), 30 * normal(256, 256)
        gains = self.gains({"grad": grad}, normal(256, 64), normal(64, 256), cotangent)
        np.testing.assert_allclose(gains, 1, atol=0.06)

    def test_saturated_operands_are_not_clipped_for_the_backward_pass(self):
        x, w = 0.995 * np.sign(normal(256, 64)), 0.995 * np.sign(normal(64, 256))
        np.testing.assert_allclose(self.gains("mxfp8", x, w, normal(256, 256)), 1, atol=0.01)
        np.testing.assert_array_equal(qscale.fake_quantize(x, "mxfp8"), 0.875 * np.sign(x))

    @parameterized.parameters("int2", "ternary")
    def test_saved_operands_of_three_levels_are_not_clipped(self, name):
        saved_as = lambda role: dict.fromkeys(("act_bwd", "weight_bwd"), role)
        x, w, cotangent = normal(256, 64), normal(64, 256, seed=1), normal(256, 256, seed=2)
        stochastic = saved_as(Quantizer(name, rounding="stochastic"))
        np.testing.assert_allclose(self.gains(stochastic, x, w, cotangent), 1, atol=0.05)
        on_levels = (np.sign(a) * (np.abs(a) > 1) for a in (x, w))
        np.testing.assert_allclose(self.gains(saved_as(name), *on_levels, cotangent), 1, atol=1e-5)

    def test_a_gradient_quantizer_that_drops_negatives_is_refused(self):
        with self.assertRaisesRegex(ValueError, "grad_dw.*negative.*minmax"):
            qscale.QuantConfig(grad_dw=Quantizer("uint8", scale="absmax"))


class SignatureTest(parameterized.TestCase):
    @parameterized.parameters(
        ("bij,bjk->bik", (2, 3, 8), (2, 8, 5), 2, 1),
        ("jbi,kjb->kbi", (8, 2, 3), (5, 8, 2), 0, 1),
        ("...d,dk", (2, 3, 8), (8, 5), 2, 0),
        ("ijx,jk->ik", (3, 8, 2), (8, 5), (1, 2), 0),
        ("bij,bjk->bik", (2, 3, 8), (1, 8, 5), 2, 1),
        ("iij,jk->ik", (3, 3, 8), (8, 5), 2, 0),
        ("i,k->ik", (3,), (5,), (), ()),
        ("j,j->", (8,), (8,), 0, 0),
    )
    def test_einsum(self, subscripts, lhs, rhs, lhs_axes, rhs_axes):
        x, w = normal(*lhs), normal(*rhs, seed=1)
        einsum = lambda config: functools.partial(qscale.einsum, subscripts, config=config, key=KEY)
        rounded = fake_quantize(x, "int8", lhs_axes), fake_quantize(w, "int8", rhs_axes)
        expected = value_and_grads(functools.partial(jnp.einsum, subscripts), *rounded)
        assert_close(value_and_grads(einsum("w8a8"), x, w), expected)
        assert_close(value_and_grads(einsum("w8a8g8"), x, w), expected, 0.03)

    def test_dot_general_with_shuffled_axes_and_a_wider_result(self):
        numbers = (((3, 0), (0, 2)), ((2,), (1,)))
        x, w = normal(4, 3, 2, 6, dtype=jnp.bfloat16), normal(6, 2, 4, 5, dtype=jnp.bfloat16)
        ours = lambda x, w: qscale.dot_general(x, w, numbers, None, jnp.float32, config="w8a8")
        y, grads = value_and_grads(ours, x, w)
        self.assertEqual([a.dtype for a in (y, *grads)], ["f", x.dtype, w.dtype])
        # bfloat16 values often fall on ties, where the scale's last bit decides.
        q = lambda x, axes: qscale.fake_quantize(x.astype("f"), "int8", axis=axes)
        rounded = q(x, (0, 3)), q(w, (0, 2))
        expected = value_and_grads(lambda x, w: lax.dot_general(x, w, numbers), *rounded)
        assert_close(y, expected[0])
        assert_close(grads, expected[1], 0.02)

    @parameterized.parameters(1, 2)
    def test_conv_in_jaxs_default_layout(self, batch_groups):
        x, w = normal(4, 3, 7, 5), normal(8, 3, 2, 2)
        options = dict(window_strides=(2, 1), padding="SAME", batch_group_count=batch_groups)
        rounded = fake_quantize(x, "int8", (1, 2, 3)), fake_quantize(w, "int8", (1, 2, 3))
        expected = value_and_grads(functools.partial(lax.conv_general_dilated, **options), *rounded)
        for config, tolerance in ("w8a8", 2e-5), ("w8a8g8", 0.03):
            ours = functools.partial(qscale.conv_general_dilated, config=config, key=KEY, **options)
            assert_close(value_and_grads(ours, x, w), expected, tolerance)

    def test_a_kernel_packed_along_another_axis_keeps_its_values(self):
        x, packed = normal(4, 64), qscale.quantize(normal(64, 9), "int8", axis=1)
        assert_close(matmul("w8a8")(x, packed), fake_quantize(x, "int8") @ packed.dequantize())


class PromiseTest(parameterized.TestCase):
    @parameterized.parameters(*qscale.PRESETS)
    def test_a_nan_takes_its_own_rows_outputs(self, name):
        x = normal(3, 4000)
        x[1, 77] = np.nan
        y = jax.jit(matmul(name))(x, normal(4000, 5))
        np.testing.assert_array_equal(np.isnan(y).sum(1), [0, 5, 0])

    @parameterized.parameters(*qscale.PRESETS)
    def test_float16_and_empty_shapes(self, name):
        x, w, g = (normal(*s, dtype=np.float16) for s in ((33, 200), (200, 15), (33, 15)))
        x[0] = 0

        @jax.jit
        def run(x, w, g):
            y, pullback = jax.vjp(matmul(name), x, w)
            return y, pullback(g)

        g *= np.float16(1e-3)
        assert_close(run(x, w, g), run(*(a.astype("f") for a in (x, w, g))), 4e-3)
        for rows, length in (0, 200), (3, 0):
            y, grads = run(x[:rows, :length], w[:length], g[:rows])
            assert_equal((y, grads[1]), (0 * g[:rows], 0 * w[:length]))

    @parameterized.product(
        grad=["int8", "mxfp8", Quantizer("int8", scale=1), Quantizer("e5m2", scale=1)],
        value=[np.inf, np.nan],
    )
    def test_gradient_quantizers_pass_divergence_on(self, grad, value):
        pullback = jax.vjp(matmul({"weight": "int8", "grad": grad}), normal(3, 4), normal(4, 5))[1]
        dx, dw = pullback(jnp.ones((3, 5)).at[1, 2].set(value))
        np.testing.assert_array_equal(np.isfinite(dx).sum(1), [4, 0, 4])
        np.testing.assert_array_equal(np.isfinite(dw).sum(0), [4, 4, 0, 4, 4])

    @parameterized.parameters("w8", "w8a8", "w4a4", "fp8", "nvfp4", "binary")
    def test_export_takes_a_symbolic_batch(self, name):
        def model(x):
            x = qscale.relu(convolve(name)(x, normal(3, 3, 32, 4)))
            return matmul(name)(x.reshape(x.shape[0], 64), normal(64, 5))

        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 4, 32"), "f")
        exported, x = jax.export.export(jax.jit(model))(shape), normal(3, 4, 4, 32)
        assert_close(exported.call(x), jax.jit(model)(x))

    @parameterized.product(
        (
            {"dtype": jnp.float32, "convolves": False},
            {"dtype": jnp.bfloat16, "convolves": False},
            {"dtype": jnp.bfloat16, "convolves": True},
        ),
        name=["fp8", "w8", "w8a8"],
    )
    def test_a_narrow_result_has_wide_sums(self, name, dtype, convolves):
        x, w = (300 * normal(4, 1, 1, 256)).astype(dtype), (normal(1, 1, 256, 8) / 30).astype(dtype)
        x, w = (x, w) if convolves else (x[:, 0, 0], w[0, 0])
        product = convolve if convolves else matmul
        y = product(name, preferred_element_type=jnp.float16)(x, w)
        self.assertEqual(y.dtype, jnp.float16)
        assert_close(y, product(name)(x.astype("f"), w.astype("f")), 1e-3)

    @parameterized.parameters(
        ([(2, 0), (1, 1)], 3, 0, 1),  # Padded on the left,
        ([(2, 2), (1, 1)], 3, 0, 1),  # on both sides, to be trimmed,
        ("VALID", 3, 2, 1),  # or beforehand;
        ("SAME", 1, 0, 1),  # with no window in time;
        ([(2, 2), (1, 1)], 3, 0, 2),  # and upsampling.
    )
    def test_a_causal_convolution_sees_no_later_frame(self, padding, taps, before, dilation):
        x, w = normal(2, 8, 6, 4), normal(taps, 3, 4, 5)
        later = x * np.where(np.arange(8) == 7, 50, 1).astype("f")[:, None, None]

        def earlier_frames(config, x):
            x = jnp.pad(x, [(0, 0), (before, 0), (0, 0), (0, 0)])
            return convolve(config, padding, lhs_dilation=(dilation, 1))(x, w)[:, : 7 * dilation]

        for config in None, "w8a8", "w4a4", "fp8":
            assert_equal(earlier_frames(config, later), earlier_frames(config, x))

    def test_long_sums_do_not_wrap(self):
        x, w = jnp.ones((256, 32, 32, 1)), jnp.ones((1, 1, 1, 1))
        dw = jax.grad(lambda w: convolve("w8a8g8")(x, w).sum())(w)
        np.testing.assert_allclose(dw, 262144, rtol=1e-3)
        column = x.reshape(-1, 1)
        dw = jax.grad(lambda w: matmul("w8a8g8")(column, w).sum())(w[0, 0])
        np.testing.assert_allclose([dw, matmul("w8a8")(column.T, column)], 262144, rtol=1e-3)

    @parameterized.product(name=["w8a8g8", "fp8", "mxfp8"], groups=[2, 8])
    def test_grouped_convolutions_have_floats_gradients(self, name, groups):
        x, w = normal(4, 6, 6, 8), normal(3, 3, 8 // groups, 16)
        run = lambda config: value_and_grads(convolve(config, feature_group_count=groups), x, w)
        assert_close(run(name), run(None), 0.15)

    @parameterized.product(pad_and_sums=[(0, [-4, -6, -9]), (1, [1, -3, -9])], features=[1, 32])
    def test_pad_value_pads_the_quantized_input(self, pad_and_sums, features):
        pad_value, sums = pad_and_sums
        x, w = -jnp.ones((1, 3, 3, features)), jnp.ones((3, 3, features, 1))
        for kernel in w, qscale.quantize(w, "binary", axis=(0, 1, 2)):
            y = convolve(qscale.preset("binary").replace(pad_value=pad_value))(x, kernel)
            np.testing.assert_array_equal(y[0, [0, 0, 1], [0, 1, 1], 0] / features, sums)

    @parameterized.named_parameters(vectors.cases("larq", "quant_conv2d"))
    def test_binary_conv_equals_larqs(self, case):
        config = qscale.preset("binary").replace(pad_value=case.kwargs["pad_values"])
        function = convolve(config, strides=case.kwargs["strides"])
        y, pullback = jax.vjp(function, case.inputs["x"], case.inputs["kernel"])
        np.testing.assert_array_equal(y, case.output)
        assert_close(pullback(case.cotangent), (case.grads["x"], case.grads["kernel"]))

    @parameterized.parameters("w8a8g8", "binary")
    def test_vmap_scan_and_remat_agree_with_a_loop(self, name):
        config = qscale.preset(name).replace(grad="int8")
        layer = lambda x, w: qscale.relu(matmul(config)(x, w)) / 8
        x, w = normal(5, 64), normal(3, 64, 64)
        expected = value_and_grads(lambda x, w: functools.reduce(layer, w, x), x, w)
        scanned = lambda x, w: lax.scan(jax.checkpoint(lambda x, w: (layer(x, w), None)), x, w)[0]
        assert_close(value_and_grads(scanned, x, w), expected)
        stacked = value_and_grads(lambda x, w: jnp.stack([layer(x, k) for k in w]), x, w)
        assert_close(value_and_grads(jax.vmap(layer, (None, 0)), x, w), stacked)
