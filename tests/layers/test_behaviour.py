"""What layers add to the product: keys, causality, the bias and stored scales."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from flax import serialization

import qscale
from qscale import QuantConv, QuantDense, Quantizer
from tests.reference import assert_close, assert_equal, fake_quantize, normal, value_and_grads

KEY = jax.random.key(0)
COIN = Quantizer("int4", scale=1.0, rounding="stochastic")
LAYERS = {
    "dense": lambda **o: QuantDense(8, **o),
    "general": lambda **o: qscale.QuantDenseGeneral(8, **o),
    "conv": lambda **o: QuantConv(8, (3,), **o),
    "transposed": lambda **o: qscale.QuantConvTranspose(8, (3,), **o),
    "einsum": lambda **o: qscale.QuantEinsum((8, 8), "...i,ij->...j", **o),
}


class Twins(nn.Module):
    kind: str
    role: str

    @nn.compact
    def __call__(self, x, rng=None):
        options = dict(
            config={self.role: COIN}, axis_name="d", kernel_init=nn.initializers.constant(0.5)
        )
        return jnp.stack([LAYERS[self.kind](**options)(x[i], rng) for i in range(2)])


class RandomnessTest(parameterized.TestCase):
    @parameterized.product(kind=list(LAYERS), role=["weight", "act", "grad"])
    def test_rounding_differs_across_layers_steps_and_devices(self, kind, role):
        model, x = Twins(kind, role), jnp.full((2, 2, 16, 8), 0.5)
        variables = jax.jit(model.init)(KEY, x)

        def draw(key, x):
            # One kind of layer takes the key in the call, and the others from the stream.
            given = dict(rng=key) if kind in ("dense", "einsum") else dict(rngs={"quant": key})
            y, pullback = jax.vjp(lambda x: model.apply(variables, x, **given), x)
            return pullback(jnp.full_like(y, 0.5))[0] if role == "grad" else y

        step = jax.pmap(draw, "d", in_axes=(None, 0))
        draws = np.stack([step(jax.random.key(i), jnp.stack([x, x])) for i in (1, 2, 1)])
        np.testing.assert_array_equal(draws[0], draws[2])
        self.assertLen(np.unique(draws[:2].reshape(8, -1), axis=0), 8)

    def test_a_missing_key_says_how_to_give_one(self):
        layer, x = QuantDense(3, config={"act": COIN}), jnp.ones((2, 4))
        variables = layer.init(KEY, x)
        with self.assertRaisesRegex(ValueError, r"layer\(x, rng\).*'quant'.*split_rngs"):
            layer.apply(variables, x, rngs={"params": KEY})


class ForwardTest(parameterized.TestCase):
    @parameterized.parameters("w8a8", "w4a4", "fp8", "mxfp4", "binary")
    def test_later_inputs_and_other_examples_do_not_move_an_output(self, config):
        layer, x = QuantConv(5, (3,), padding="CAUSAL", config=config), normal(2, 10, 4)
        apply, other = jax.jit(layer.apply), x.copy()
        other[0, 6:] *= -50
        other[1] *= 30
        variables = nn.Conv(5, (3,)).init(KEY, x)
        before, after = apply(variables, x), apply(variables, other)
        np.testing.assert_array_equal(before[0, :6], after[0, :6])
        self.assertFalse(np.array_equal(before[0, 6], after[0, 6]))

    def test_masked_binary_weights_add_zero(self):
        mask = np.array([1, 1, 0.0]).reshape(3, 1, 1) * np.ones((3, 32, 1))
        layer = QuantConv(1, (3,), padding="VALID", mask=mask, use_bias=False, config="binary")
        for kernel in jnp.ones(mask.shape), qscale.quantize(mask, "binary", axis=(0, 1)):
            self.assertEqual(layer.apply({"params": {"kernel": kernel}}, jnp.ones((3, 32))), 64)

    def test_the_bias_has_one_scale(self):
        x, params = normal(2, 4), {"kernel": normal(4, 9), "bias": normal(9)}
        y, (grads,) = value_and_grads(
            lambda p: QuantDense(9, config={"bias": "int3"}).apply({"params": p}, x), params
        )
        assert_close(y, x @ params["kernel"] + fake_quantize(params["bias"], "int3"))
        assert_close(grads["bias"], normal(2, 9, seed=9).sum(0))

    def test_a_kernel_of_the_wrong_shape_is_refused(self):
        kernel = qscale.quantize(normal(4, 5), "int8", axis=0)
        with self.assertRaisesRegex(Exception, r"\(4, 5\)"):
            QuantDense(6, use_bias=False).apply({"params": {"kernel": kernel}}, normal(2, 4))

    def test_a_layer_may_have_its_own_dot_general(self):
        doubled = lambda *args, **keywords: 2 * jax.lax.dot_general(*args, **keywords)
        layer = QuantDense(2, use_bias=False, config="w8", dot_general=doubled)
        x, kernel = normal(3, 4), normal(4, 2, seed=1)
        expected = 2 * x @ fake_quantize(kernel, "int8", 0)
        assert_close(layer.apply({"params": {"kernel": kernel}}, x), expected)


EMA = {"act": Quantizer("int8", scale=qscale.Ema(0.75))}


class Cell(nn.Module):
    config: dict

    @nn.compact
    def __call__(self, x, _):
        return QuantDense(4, config=self.config, name="dense")(x), x


class StoredScaleTest(parameterized.TestCase):
    def calibrated(self, layer, *batches):
        return qscale.calibrate(layer, layer.init(KEY, jnp.zeros_like(batches[0])), batches)

    @parameterized.parameters(qscale.Ema(), qscale.Lsq(), qscale.Pact(), qscale.StepAndRange())
    def test_init_makes_no_scale_and_calibrate_does(self, rule):
        role, x = Quantizer("uint8", scale=rule), np.abs(normal(50, 4))
        layer = QuantDense(3, config={"act": role}, kernel_init=nn.initializers.uniform(1))
        variables = layer.init(KEY, x)
        assert_equal(variables, layer.clone(config=None).init(KEY, x))
        with self.assertRaisesRegex(ValueError, "calibrate"):
            layer.apply(variables, x)
        y = layer.apply(qscale.calibrate(layer, variables, [x[:20], x[20:], x]), x)
        assert_close(y, x @ variables["params"]["kernel"], 0.05)

    @parameterized.parameters("int8", "uint8")
    def test_ema_covers_a_negative_range(self, name):
        layer = QuantDense(2, config={"act": Quantizer(name, scale=qscale.Ema())})
        x = jnp.array([[-3.0, 0]])
        variables = self.calibrated(layer, x, x / 3)
        assert_close(layer.apply(variables, x), x @ variables["params"]["kernel"])

    @parameterized.parameters(0, 1)
    def test_calibrate_skips_a_diverged_batch(self, place):
        batches = [jnp.array([[1.0, -4]])]
        batches.insert(place, jnp.array([[1.0, np.nan]]))
        self.assertEqual(
            self.calibrated(QuantDense(2, config=EMA), *batches)["quant"], {"act_range": 4}
        )

    @parameterized.parameters(qscale.Lsq(), qscale.StepAndRange())
    def test_a_kernel_that_starts_at_zero_can_leave_it(self, rule):
        config, x = {"weight": Quantizer("int8", scale=rule)}, jnp.ones((1, 2))
        layer = QuantDense(1, config=config, kernel_init=nn.initializers.zeros)
        params = self.calibrated(layer, x)["params"] | {"kernel": jnp.full((2, 1), 0.02)}
        np.testing.assert_allclose(layer.apply({"params": params}, x), 0.04, rtol=0.2)

    def test_ema_changes_only_when_mutable_and_skips_a_diverged_batch(self):
        layer, x = QuantDense(2, config=EMA), jnp.array([[1.0, -4]])
        variables = self.calibrated(layer, x)
        y, state = layer.apply(variables, 2 * x, mutable="quant")
        self.assertEqual(state, {"quant": {"act_range": 5}})
        assert_equal(y, layer.apply(variables, 2 * x))
        self.assertEqual(
            layer.apply(variables, x * np.inf, mutable="quant")[1]["quant"], variables["quant"]
        )
        self.assertEqual(
            serialization.from_bytes(variables, serialization.to_bytes(variables))["quant"],
            {"act_range": 4},
        )

    def test_a_layer_that_is_called_twice_uses_the_same_range_both_times(self):
        layer, x = QuantDense(4, config=EMA), normal(5, 4)
        model = nn.Sequential([layer, layer])
        variables = self.calibrated(model, x)
        first_row = lambda x: model.apply(variables, x, mutable="quant")[0][0]
        assert_equal(first_row(x * np.float32([[1], [1000], [1], [1], [1]])), first_row(x))

    def test_ema_is_the_same_on_all_devices_and_updated_once_under_remat(self):
        layer, x = nn.remat(QuantDense)(2, config=EMA, axis_name="d"), jnp.array([[1.0, -4]])
        variables = self.calibrated(layer, x)

        def step(x):
            def loss(params):
                y, state = layer.apply(variables | {"params": params}, x, mutable="quant")
                return y.sum(), state

            return jax.grad(loss, has_aux=True)(variables["params"])[1]["quant"]["act_range"]

        np.testing.assert_array_equal(jax.pmap(step, "d")(jnp.stack([x, 2 * x])), [5, 5])

    def test_scan_keeps_a_scale_for_each_layer(self):
        config = EMA | {"weight": Quantizer("int8", scale=qscale.Lsq())}
        scan = lambda **axes: nn.scan(
            Cell, variable_axes=axes, split_rngs={"params": True}, length=3
        )(config)
        model, x = scan(params=0, quant=0), normal(5, 4)
        fresh = model.init(KEY, x, None)
        # Each channel is whole multiples of its step, up to 127, so only that step has no error.
        steps = np.arange(1, 13, dtype=np.float32).reshape(3, 4) / 1000
        fresh["params"]["dense"]["kernel"] = steps[:, None] * np.float32([[127], [-45], [8], [-1]])
        variables = qscale.calibrate(model, fresh, [(x, None)])
        (_, inputs), state = model.apply(variables, 2 * x, None, mutable="quant")
        before, dense = variables["quant"]["dense"]["act_range"], variables["params"]["dense"]
        assert_close(dense["weight_step"], steps)
        after = 0.75 * before + 0.25 * np.abs(inputs).max((1, 2))
        assert_close(state, {"quant": {"dense": {"act_range": after}}})
        with self.assertRaisesRegex(ValueError, "variable_axes"):
            scan(params=0).apply(variables, x, None)

    def test_lsq_counts_an_activations_features_in_one_example(self):
        layer = QuantDense(3, config={"act": Quantizer("int4", scale=qscale.Lsq())})
        # The batches have no error at steps of 0.5 and 0.25, which pool by their numbers of rows.
        levels = np.resize(np.arange(7, -8, -1, dtype=np.float32), (10, 6))
        params = self.calibrated(layer, 0.5 * levels[:2], 0.25 * levels[2:])["params"]
        assert_close(params["act_step"], (2 * 0.5 + 8 * 0.25) / 10)
        x = normal(10, 6)
        grads = value_and_grads(lambda p: layer.apply({"params": p}, x), params)[1][0]
        v, g = x / params["act_step"], normal(10, 3, seed=9) @ params["kernel"].T
        slope = np.rint(np.clip(v, -8, 7)) - v * ((v > -8) & (v < 7))
        assert_close(grads["act_step"], (g * slope).sum() / np.sqrt(6 * 7))
