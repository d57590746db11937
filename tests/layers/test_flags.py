"""What Flax's layers take, ours take: NumPy sizes, a symbolic batch, and JAX's strict flags."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import qscale
from qscale import Quantizer, unit
from tests.reference import assert_close, assert_equal, normal

KEY = jax.random.key(0)
OTHERS = {
    "noise": {"weight": Quantizer("nf4", noise=0.1), "grad": Quantizer("uint8", noise=0.1)},
    "estimators": {
        "weight": Quantizer("int4", scale=qscale.Percentile(99), estimator=qscale.Ewgs()),
        "act": Quantizer("binary", estimator="approx_sign"),
    },
}
CONFIGS = qscale.PRESETS | OTHERS


def gradients(layer):
    loss = lambda v, x: layer.apply(v, x, rngs={"quant": KEY}).astype("f").sum()
    return jax.grad(loss, (0, 1))


class FlagTest(parameterized.TestCase):
    def check_strictly(self, layer, shape):
        x = jnp.ones(shape, jnp.bfloat16)
        variables = jax.tree.map(
            lambda v: v.update(dtype=x.dtype), jax.eval_shape(layer.init, KEY, x)
        )
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            found = jax.eval_shape(gradients(layer), variables, x)
        self.assertEqual({leaf.dtype for leaf in jax.tree.leaves(found)}, {x.dtype})

    @parameterized.parameters(*CONFIGS)
    def test_strict_promotion(self, name):
        self.check_strictly(qscale.QuantDense(512, config=CONFIGS[name]), (3, 1024))

    @parameterized.parameters(
        qscale.QuantConv(8, (3, 3), config="binary"),
        qscale.QuantConv(8, (3, 1), config="w8a8", mask=jnp.ones((3, 1, 32, 8), jnp.bfloat16)),
        qscale.QuantConvTranspose(8, (3, 3), config="w8a8g8"),
        qscale.checkpoint(nn.Dense)(8),
        unit.TransformerLayer(2, 0, 1, config="fp8_static"),
    )
    def test_strict_promotion_in_other_layers(self, layer):
        self.check_strictly(layer, (2, 4, 4, 32))

    @parameterized.parameters(
        qscale.QuantDense(4, config="w8a8g8"),
        qscale.QuantDense(4, config="mxfp8"),
        qscale.checkpoint(nn.Dense)(4),
    )
    def test_debugging_op_by_op_stops_only_at_a_real_nan(self, layer):
        x = jnp.asarray(normal(2, 8)).at[0].set(0)
        variables, diverged = layer.init(KEY, x), x.at[1, 1].set(np.nan)
        expected = gradients(layer)(variables, x)
        with jax.disable_jit(), jax.debug_nans(True), jax.debug_infs(True):
            assert_close(gradients(layer)(variables, x), expected)
            with self.assertRaises(FloatingPointError):
                gradients(layer)(variables, diverged)


class ArgumentTest(parameterized.TestCase):
    @parameterized.parameters(
        (
            "Conv",
            dict(kernel_size=(3, 3), strides=np.array([2, 1]), kernel_dilation=np.array([1, 2])),
        ),
        ("Conv", dict(kernel_size=tuple(np.array([3, 2])), padding="VALID")),
        ("ConvTranspose", dict(kernel_size=(3, 3), strides=np.array([2, 1]))),
        ("DenseGeneral", dict(axis=tuple(np.array([-2, -1])))),
    )
    def test_numpy_sizes(self, name, options):
        x, features = normal(2, 6, 6, 4), np.int64(8)
        expected, variables = getattr(nn, name)(features, **options).init_with_output(KEY, x)
        ours = getattr(qscale, f"Quant{name}")(features, **options, config={"weight": "int16"})
        assert_close(ours.apply(variables, x), expected, 1e-3)

    def test_numpy_sizes_in_a_convolution(self):
        x, w, sizes = normal(2, 4, 6, 6), normal(8, 4, 3, 3), np.array([2, 1])
        arguments = x, w, sizes, np.array([[1, 1], [2, 0]]), sizes, sizes
        y = qscale.conv_general_dilated(*arguments, config={"weight": "int16"})
        assert_close(y, jax.lax.conv_general_dilated(*arguments), 1e-3)

    def test_a_float32_mask_promotes_a_bfloat16_kernel(self):
        x = jnp.asarray(normal(2, 6, 4), jnp.bfloat16)
        options = dict(mask=np.ones((3, 4, 8), "f"), param_dtype=jnp.bfloat16)
        expected, variables = nn.Conv(8, (3,), **options).init_with_output(KEY, x)
        ours = qscale.QuantConv(8, (3,), **options, config={"weight": "bfloat16"})
        assert_equal(ours.apply(variables, x), expected)

    @parameterized.parameters(
        qscale.QuantConvTranspose(4, (3, 3), (2, 2), config="w8a8g8"),
        qscale.QuantDense(4, config="w8a8g8"),
        qscale.QuantDense(4, config="mxfp8"),
        qscale.QuantDense(4, config="nvfp4"),
        qscale.checkpoint(nn.Dense)(4),
        unit.Dense(4, use_bias=True, config="fp8_static"),
    )
    def test_both_passes_export_with_a_symbolic_batch(self, layer):
        x = normal(5, 3, 3, 8)
        variables = layer.init(KEY, x)
        both = jax.jit(lambda x: (layer.apply(variables, x), gradients(layer)(variables, x)))
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3, 3, 8"), x.dtype)
        assert_close(jax.export.export(both)(shape).call(x), both(x))

    def check_export(self, function, sizes, *shapes):
        function = jax.jit(function)
        symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes), jnp.float32)
        exported = jax.export.export(function)(symbolic)
        for shape in shapes:
            assert_close(exported.call(normal(*shape)), function(normal(*shape)))

    @parameterized.parameters("w8a8g8", "mxfp4", "nvfp4")
    def test_stochastic_gradients_export_with_a_symbolic_length(self, config):
        layer = qscale.QuantDense(4, config=config)
        variables = layer.init(KEY, normal(2, 3, 64))
        loss = lambda v, x: (layer.apply(v, x, rngs={"quant": KEY}) ** 2).sum()
        self.check_export(lambda x: jax.grad(loss, (0, 1))(variables, x), "b, t, 64", (2, 3, 64))

    @parameterized.parameters(
        qscale.QuantConv(4, (3, 3), 2, config="w8a8"),
        qscale.QuantConv(4, (1, 1), 2, config="w8a8"),
        qscale.QuantConv(4, (2, 2), 2, config="w8"),
        qscale.QuantConv(4, (3, 3), 2, config="binary"),
        qscale.quantize_model(nn.Conv(4, (3, 3), 2), "w8a8"),
    )
    def test_a_strided_convolution_exports_with_a_symbolic_image(self, layer):
        variables = layer.init(KEY, normal(2, 5, 5, 32))
        apply = lambda x: layer.apply(variables, x)
        self.check_export(apply, "b, h, w, 32", (2, 5, 6, 32), (1, 4, 4, 32))

    def test_a_percentile_of_a_symbolic_size_is_refused(self):
        role = Quantizer("int8", scale=qscale.Percentile(99), granularity="tensor")
        with self.assertRaisesRegex(ValueError, r"Percentile.*symbolic size 64\*b.*fixed"):
            self.check_export(lambda x: qscale.fake_quantize(x, role), "b, 64")
