import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.sharding import PartitionSpec as P

import qscale
from qscale import Quantizer
from tests.models import KEY, assert_close, int8, normal
from tests.nnx.common import nnx

X = normal(4, 8)
BIAS = {"bias_init": nn.initializers.normal(1.0)}
MASK = np.tril(np.ones((3, 3), np.float32))[:, :, None, None] * np.ones((3, 5), np.float32)
STOCHASTIC = {"weight": Quantizer("int4", rounding="stochastic")}
EQUATION = "ab,bcd->adc"
# NNX's name and arguments, the options of both, Linen's name and arguments, and the input's shape.
LAYERS = (
    ("Linear", (8, 5), {"dtype": jnp.bfloat16}, "Dense", (5,), (4, 8)),
    ("LinearGeneral", ((3, 8), (2, 3)), {"axis": (1, 2)}, "DenseGeneral", ((2, 3),), (4, 3, 8)),
    ("Conv", (3, 5, (3, 3)), {"mask": MASK, "strides": 2}, "Conv", (5, (3, 3)), (2, 4, 4, 3)),
    ("ConvTranspose", (3, 5, 3), {"strides": (2,)}, "ConvTranspose", (5, (3,)), (2, 4, 3)),
    ("Einsum", (EQUATION, (8, 2, 3), (3, 2)), {}, "Einsum", ((8, 2, 3), EQUATION), (4, 8)),
)


def call(layer, *inputs):
    return nnx.jit(lambda layer, *inputs: layer(*inputs))(layer, *inputs)


class LayersTest(parameterized.TestCase):
    @parameterized.parameters(*LAYERS)
    def test_both_passes_are_the_linen_layers(self, name, args, options, twin, twin_args, shape):
        x, make = normal(*shape), getattr(qscale.nnx, f"Quant{name}")
        layer = make(*args, **options, **BIAS, config="fp8", rngs=nnx.Rngs(0))
        twin = getattr(qscale, f"Quant{twin}")(*twin_args, **options, config="fp8")
        params = nnx.to_pure_dict(nnx.state(layer, nnx.Param))
        loss = lambda y: jnp.square(y).sum(dtype=jnp.float32)
        ours = nnx.jit(nnx.value_and_grad(lambda layer: loss(layer(x))))(layer)
        expected = jax.jit(jax.value_and_grad(lambda p: loss(twin.apply({"params": p}, x))))(params)
        jax.tree.map(assert_close, (ours[0], nnx.to_pure_dict(ours[1])), expected)

    @parameterized.parameters(*LAYERS)
    def test_an_empty_config_is_flaxs_layer(self, name, args, options, twin, twin_args, shape):
        layers = getattr(nnx, name), getattr(qscale.nnx, f"Quant{name}")
        stock, ours = (make(*args, **options, **BIAS, rngs=nnx.Rngs(0)) for make in layers)
        np.testing.assert_array_equal(call(ours, normal(*shape)), call(stock, normal(*shape)))

    def test_embed(self):
        layer = qscale.nnx.QuantEmbed(11, 8, config="w8", rngs=nnx.Rngs(0))
        table = int8(layer.embedding[...], 1)
        assert_close(layer(jnp.arange(5)), table[:5])
        assert_close(layer.attend(X), X @ table.T)

    def test_options_that_linen_lacks(self):
        types = dict(dtype=jnp.bfloat16, preferred_element_type=jnp.float32)
        linear = qscale.nnx.QuantLinear(8, 4, **types, config="w8", rngs=nnx.Rngs(0))
        embed = qscale.nnx.QuantEmbed(11, 8, config="w8", rngs=nnx.Rngs(0))
        self.assertEqual(call(linear, X).dtype, jnp.float32)
        with jax.set_mesh(jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Explicit,))):
            for layer, x in ((linear, X), (embed, np.arange(4))):
                x = jax.device_put(x, P())
                y = nnx.jit(lambda layer, x: layer(x, out_sharding=P(None, "a")))(layer, x)
                self.assertEqual(y.sharding.spec, P(None, "a"))

    def test_bad_arguments(self):
        make = functools.partial(qscale.nnx.QuantLinear, 8, 4, rngs=nnx.Rngs(0))
        with self.assertRaisesRegex(ValueError, "Unknown preset 'w9'"):
            make(config="w9")

    def test_a_layer_may_have_its_own_dot_general(self):
        doubled = lambda *args, **keywords: 2 * jax.lax.dot_general(*args, **keywords)
        layer = qscale.nnx.QuantLinear(8, 4, config="w8", dot_general=doubled, rngs=nnx.Rngs(0))
        assert_close(layer(X), 2 * X @ int8(layer.kernel[...]))

    def test_the_config_can_be_set(self):
        layer = qscale.nnx.QuantLinear(8, 4, rngs=nnx.Rngs(0))
        layer.set_attributes(config="w8")
        assert_close(layer(X), X @ int8(layer.kernel[...]))


class RandomTest(parameterized.TestCase):
    def pair(self, config, **options):
        rngs = nnx.Rngs(0)
        return [qscale.nnx.QuantLinear(8, 8, config=config, rngs=rngs, **options) for _ in range(2)]

    def test_initial_values_are_flaxs(self):
        rngs = nnx.Rngs(0)
        for layer in self.pair("w8a8g8"):
            np.testing.assert_array_equal(
                layer.kernel[...], nnx.Linear(8, 8, rngs=rngs).kernel[...]
            )

    def test_rounding_differs_between_steps_and_layers(self):
        first, second = self.pair(STOCHASTIC, kernel_init=lambda *_: jnp.asarray(normal(8, 8)))
        outputs = [call(first, X), call(first, X), call(second, X)]
        outputs += [call(first, X, KEY), call(second, X, KEY)]
        self.assertLen({np.asarray(y).tobytes() for y in outputs}, 5)
        np.testing.assert_array_equal(call(first, X, KEY), outputs[3])

    def test_a_closed_over_model_needs_no_key_for_inference(self):
        layer = self.pair("w8a8g8")[0]
        assert_close(jax.jit(lambda x: layer(x))(X), int8(X, 1) @ int8(layer.kernel[...]))


class StateTest(parameterized.TestCase):
    def test_a_running_scale_moves_in_training_only(self):
        config = {"act": Quantizer("int8", scale=qscale.Ema(0.5))}
        layer = qscale.nnx.QuantLinear(8, 4, config=config, rngs=nnx.Rngs(0))
        with self.assertRaisesRegex(ValueError, r"qscale.calibrate\(model, batches\)"):
            layer(X)
        qscale.calibrate(layer, [X])
        self.assertIsInstance(layer.act_range, qscale.nnx.QuantState)
        call(layer, 3 * X)
        assert_close(layer.act_range[...], 2 * np.abs(X).max())
        call(nnx.view(layer, use_running_average=True), 9 * X)
        layer.eval()
        call(layer, 9 * X)
        assert_close(layer.act_range[...], 2 * np.abs(X).max())

    def test_a_learned_scale_is_a_parameter_with_a_gradient(self):
        config = {"weight": Quantizer("int4", scale=qscale.Lsq())}
        layer = qscale.nnx.QuantLinear(8, 4, config=config, rngs=nnx.Rngs(0))
        # Each channel is whole multiples of its step, up to 7, so only that step has no error.
        steps = jnp.array([0.01, 0.02, 0.05, 0.1])
        random, layer.kernel[...] = layer.kernel[...], jnp.arange(7.0, -8, -2)[:, None] * steps
        qscale.calibrate(layer, [X])
        assert_close(layer.weight_step[...], steps)
        layer.kernel[...] = random
        gradients = nnx.jit(nnx.grad(lambda layer: layer(X).sum()))(layer)
        self.assertTrue(np.all(gradients["weight_step"][...] != 0))
