from pydoc_data.topics import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import qscale
from qscale import unit
from tests.unit.helpers import Decoder, assert_close, both_passes, normal, random_variables, rms

TOKENS = np.random.default_rng(0).integers(32, size=(4, 9))


def values_and_cotangents(model, variables, tokens):
    """Of what enters and leaves each `Dense` and each `TransformerLayer`, by name."""

    def loss(nudges):
        seen = {}

        def watch(name, x):
            seen[name] = x
            return x + nudges.get(name, 0)

        def interceptor(call, args, kwargs, context):
            watched = isinstance(context.module, unit.Dense | unit.TransformerLayer)
            if not watched or context.method_name != "__call__":
                return call(*args, **kwargs)
            name = "/".join(context.module.path)
            return watch(f"{name} out", call(watch(f"{name} in", args[0]), *args[1:], **kwargs))

        with nn.intercept_methods(interceptor):
            return model.loss(variables, tokens), seen

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(loss, {})[1])
    return jax.grad(loss, has_aux=True)(zeros)[::-1]


def plain_layer(params, x, taus):
    """A causal layer of width 16 with 2 heads and length 6, in JAX's own ops and derivatives."""
    attention, mlp = params["params"]["attention"], params["params"]["mlp"]
    dense = lambda layer, x: x @ layer["kernel"] / len(layer["kernel"]) ** 0.5
    norm = lambda x: x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-5)
    q, k, v = jnp.unstack(dense(attention["dense_qkv"], norm(x)).reshape(-1, 6, 3, 2, 8), axis=2)
    y = jax.nn.dot_product_attention(unit.rotary(q), unit.rotary(k), v, scale=1 / 8, is_causal=True)
    y = dense(attention["dense_out"], y.reshape(x.shape) / (np.log(6) / 6) ** (16 / 33))
    x = (taus[0] * y + x) / np.hypot(1, taus[0])
    y = dense(mlp["dense_up"], norm(x)) * nn.silu(dense(mlp["dense_gate"], norm(x))) * 2**0.75
    return (taus[1] * dense(mlp["dense_down"], y) + x) / np.hypot(1, taus[1])


class TransformerTest(parameterized.TestCase):
    @parameterized.parameters((64, 4, 4), (64, 4, 256), (1024, 16, 256))
    def test_at_initialization_everything_is_near_unit_scale(self, width, heads, length):
        model, rng = Decoder(width, 4, heads, 256), np.random.default_rng(0)
        shape = 256 // length, length + 1
        text = np.frombuffer(topics["execmodel"].encode(), np.uint8, np.prod(shape))
        variables = random_variables(model, TOKENS)
        variables["params"]["LayerNorm_0"] = {"scale": np.ones(width), "bias": np.zeros(width)}
        variables["params"]["Readout_0"]["bias"] *= 0
        measure = jax.jit(values_and_cotangents, static_argnums=0)
        for tokens in rng.integers(256, size=shape), text.reshape(shape).astype(int):
            for tensors in measure(model, variables, tokens):
                self.assertLen(tensors, 4 * (1 + 5) * 2)
                for name, tensor in tensors.items():
                    self.assertBetween(rms(tensor), 1 / 8, 8, name)

    def test_a_layer_has_the_plain_layer_s_gradients_each_times_a_constant(self):
        layer, x, g = unit.TransformerLayer(2, 1, 3, is_causal=True), normal(2, 6, 16), normal(16)
        variables, taus = random_variables(layer, x), (5**-0.5, 6**-0.5)
        y, dw, dx = both_passes(layer.apply, (variables, x), g)
        want = both_passes(lambda params, x: plain_layer(params, x, taus), (variables, x), g)
        direction = lambda tree: jax.tree.map(lambda x: x / rms(x), tree)
        assert_close((y, direction(dw), dx), (want[0], direction(want[1]), want[2]))

    def test_float16_needs_no_loss_scale(self):
        variables = random_variables(Decoder(), TOKENS)
        models = Decoder(dtype=jnp.float16), Decoder()
        with jax.numpy_rank_promotion("raise"):
            self.assertEqual(jax.eval_shape(models[0].apply, variables, TOKENS).dtype, jnp.float16)
        assert_close(*(jax.jit(jax.grad(m.loss))(variables, TOKENS) for m in models), 0.01)

    def test_the_config_reaches_every_dense_and_no_later_token_reaches_an_output(self):
        model = Decoder(config="w8a8")
        variables, changed = random_variables(model, TOKENS), TOKENS.copy()
        layers = qscale.summary(model, variables, TOKENS).layers
        roles = [(layer.weight, layer.act) for layer in layers]
        self.assertEqual(roles, [("int8", "")] + [("int8", "int8")] * 6)
        changed[0, 5:], changed[1:] = 31 - TOKENS[0, 5:], 0
        before, after = (jax.jit(model.apply)(variables, ids)[0] for ids in (TOKENS, changed))
        np.testing.assert_array_equal(before[:5], after[:5])
        self.assertFalse(np.array_equal(before[5], after[5]))

    def test_quantize_model_and_pack_reach_each_layer_once(self):
        overrides = {"Embed_0": "w8", "*/dense_down": None}
        model = qscale.quantize_model(Decoder(), "w8", overrides=overrides)
        variables = random_variables(model, TOKENS)
        layers = qscale.summary(model, variables, TOKENS).layers
        self.assertEqual([layer.weight for layer in layers], ["int8"] * 5 + ["float32", "int8"])
        packed, apply = qscale.pack(model, variables, TOKENS), jax.jit(model.apply)
        self.assertIsInstance(packed["params"]["Readout_0"]["readout"], qscale.QArray)
        assert_close(apply(packed, TOKENS), apply(variables, TOKENS))

    def test_scanned_and_rematerialized_layers_equal_the_loop(self):
        class Stack(nn.Module):
            @nn.compact
            def __call__(self, x):
                def body(module, x, index):
                    return nn.remat(unit.TransformerLayer)(2, index, 2, name="layer")(x), None

                scan = nn.scan(body, variable_axes={"params": 0}, split_rngs={"params": True})
                return scan(self, x, jnp.arange(2))[0]

        def loop(variables, x):
            for i in range(2):
                params = jax.tree.map(lambda x, i=i: x[i], variables["params"]["layer"])
                x = unit.TransformerLayer(2, i, 2).apply({"params": params}, x)
            return x

        x = normal(2, 6, 16)
        inputs = random_variables(Stack(), x), x
        assert_close(both_passes(Stack().apply, inputs, x), both_passes(loop, inputs, x))

    def test_dropout_applies_unless_deterministic(self):
        layer, x = unit.TransformerLayer(2, 0, 1, dropout_rate=0.25), normal(2, 6, 16)
        variables = random_variables(layer, x)
        want = jax.jit(layer.clone(dropout_rate=0.0).apply)(variables, x)
        apply = jax.jit(layer.apply, static_argnames="deterministic")
        np.testing.assert_array_equal(apply(variables, x, deterministic=True), want)
        dropped = apply(variables, x, rngs={"dropout": jax.random.key(0)})
        self.assertGreater(rms(dropped - want), 0.1)

    def test_the_mask_positions_and_length_reach_the_attention(self):
        layer, x = unit.TransformerLayer(2, 0, 1, length=6), normal(2, 6, 16)
        variables, order = random_variables(layer, x), np.array([3, 0, 2, 1])
        apply = jax.jit(layer.apply)
        first_four = apply(variables, x, mask=np.arange(6)[None] < 4)
        assert_close(apply(variables, x[:, order], positions=order + 5), first_four[:, order])
        self.assertGreater(rms(apply(variables, x[:, order]) - first_four[:, order]), 0.01)

    @parameterized.parameters(
        (unit.SelfAttention(3), "num_heads=3 must divide the width"),
        (unit.TransformerLayer(2, 4, 4), "index must be .* got 4 of 4"),
        (unit.MLP(0), "expansion 0"),
    )
    def test_a_wrong_field_is_named(self, layer, message):
        with self.assertRaisesRegex(ValueError, message):
            random_variables(layer, normal(6, 16))
