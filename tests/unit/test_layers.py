import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import qscale
from qscale import Quantizer, unit
from tests.unit.helpers import assert_close, both_passes, normal, random_variables, rms

KEY = jax.random.key(0)
# A layer's class and arguments, its input, its kernel's name and contracted axes, and its kind.
LAYERS = {
    "Dense": (unit.Dense, (8,), normal(3, 16), "kernel", 0, "dense"),
    "Readout": (unit.Readout, (8,), normal(3, 16), "readout", 0, "dense"),
    "Conv": (unit.Conv, (8, (2, 2)), normal(3, 4, 4, 4), "kernel", (0, 1, 2), "conv"),
    "Embed": (unit.Embed, (5, 16), np.array([4, 0]), "embedding", 1, "lookup"),
}


class LayersTest(parameterized.TestCase):
    def test_a_layer_starts_with_one_plain_kernel_of_variance_one(self):
        layer, x, g = unit.Dense(64), normal(128, 256), normal(128, 64)
        variables = layer.init(KEY, x)
        self.assertEqual(jax.tree.map(jnp.shape, variables), {"params": {"kernel": (256, 64)}})
        kernel = variables["params"]["kernel"]
        np.testing.assert_allclose(rms(kernel), 1, 0.02)
        want = x @ kernel / 16, {"params": {"kernel": x.T @ g / 128}}, g @ kernel.T / 16
        assert_close(both_passes(layer.apply, (variables, x), g), want)

    def test_readout_adds_its_bias_after_the_factor(self):
        layer, x, g = unit.Readout(9, use_bias=True), normal(5, 16), normal(5, 9)
        w, b = normal(16, 9), normal(9)
        got = both_passes(layer.apply, ({"params": {"readout": w, "bias": b}}, x), g)
        gradients = {"params": {"readout": x.T @ g / 5, "bias": g.mean(0)}}
        assert_close(got, (x @ w / 16 + b, gradients, g @ w.T / 3))

    @parameterized.parameters(
        ((2, 3, 7, 4), dict(kernel_size=3, padding="CAUSAL", kernel_dilation=2), 12),
        ((5, 6, 4), dict(kernel_size=(2, 3), strides=(2, 1), feature_group_count=2), 12),
    )
    def test_conv_is_flax_s_times_the_forward_factor(self, shape, options, fan_in):
        x, plain = normal(*shape), nn.Conv(6, use_bias=False, **options)
        variables = random_variables(plain, x)
        g = normal(*jax.eval_shape(plain.apply, variables, x).shape)
        y, dw, dx = both_passes(plain.apply, (variables, x), g)
        want = y / fan_in**0.5, jax.tree.map(lambda dw: dw * 6 / g.size, dw), dx / fan_in**0.5
        assert_close(both_passes(unit.Conv(6, **options).apply, (variables, x), g), want)

    def test_norms_have_parameters_only_if_asked(self):
        x = normal(3, 8) + 1
        for plain in nn.RMSNorm(1e-5), nn.LayerNorm(1e-5):
            layer, variables = getattr(unit, type(plain).__name__), random_variables(plain, x)
            self.assertEmpty(layer().init(KEY, x))
            full = layer(**{f"use_{name}": True for name in variables["params"]})
            assert_close(full.init(KEY, x), plain.init(KEY, x))
            assert_close(full.apply(variables, x), plain.apply(variables, x))

    @parameterized.parameters(*LAYERS)
    def test_a_packed_kernel_gives_the_trained_layer_s_output_in_its_dtype(self, name):
        layer, arguments, x, parameter, axes, _ = LAYERS[name]
        layer = layer(*arguments, config={"weight": "int4"}, dtype=jnp.bfloat16)
        variables = random_variables(layer, x)
        kernel = variables["params"][parameter].astype(jnp.bfloat16).astype(np.float32)
        packed = {"params": {parameter: qscale.quantize(kernel, "int4", axis=axes)}}
        y = layer.apply(variables, x)
        self.assertEqual(y.dtype, jnp.bfloat16)
        np.testing.assert_array_equal(layer.apply(packed, x), y, strict=True)
        self.assertFalse(np.array_equal(layer.clone(config=None).apply(variables, x), y))

    @parameterized.parameters(*LAYERS)
    def test_whole_model_tools_see_a_layer_with_no_config(self, name):
        layer, arguments, x, parameter, axes, kind = LAYERS[name]
        model = qscale.quantize_model(layer(*arguments), None, overrides={parameter: "w8"})
        variables = random_variables(model, x)
        (found,) = qscale.summary(layer(*arguments), variables, x).layers
        self.assertEqual(found.kind, kind)
        packed = qscale.pack(model, variables, x)["params"][parameter]
        np.testing.assert_array_equal(packed.row_axes, axes)

    def test_randomness_comes_from_rng_or_the_stream(self):
        layer = unit.Dense(8, config={"act": Quantizer("int4", rounding="stochastic")})
        x, keys = normal(3, 16), jax.random.split(KEY)
        variables = random_variables(layer, x)
        self.assertFalse(np.array_equal(*(layer.apply(variables, x, key) for key in keys)))
        streams = (layer.apply(variables, x, rngs={"quant": key}) for key in keys)
        self.assertFalse(np.array_equal(*streams))
        with self.assertRaisesRegex(ValueError, "needs a random key"):
            layer.apply(variables, x)

    def test_stored_scales_and_the_bias_role_apply(self):
        config = {"act": Quantizer("int4", scale=qscale.Ema()), "bias": "binary"}
        layer, x = unit.Dense(8, use_bias=True, config=config), normal(3, 16)
        variables = random_variables(layer, x)
        with self.assertRaisesRegex(ValueError, "calibrate"):
            layer.apply(variables, x)
        step, params = 1.5 * np.abs(x).max() / 7, variables["params"]
        want = np.round(x / step) * step @ params["kernel"] / 4 + np.sign(params["bias"])
        assert_close(layer.apply(qscale.calibrate(layer, variables, [1.5 * x]), x), want)

    def test_a_layer_with_a_mapping_for_config_can_be_hashed(self):
        layers = (unit.MLP(config={"weight": "int8"}), unit.MLP(config="w8"))
        self.assertEqual(*map(hash, layers))

    def test_wrong_shapes_are_named(self):
        with self.assertRaisesRegex(ValueError, r"rank 3 or more.*\(4, 4\)"):
            unit.Conv(2, (3, 3)).init(KEY, np.ones((4, 4)))
        with self.assertRaisesRegex(ValueError, "feature_group_count must divide 4 .* got 3"):
            unit.Conv(6, 3, feature_group_count=3).init(KEY, np.ones((4, 4)))
        packed = {"params": {"kernel": qscale.quantize(normal(16, 8), "int4", axis=0)}}
        with self.assertRaisesRegex(flax.errors.ScopeParamShapeError, r"\(16, 4\), but.*\(16, 8\)"):
            unit.Dense(4).apply(packed, normal(3, 16))
