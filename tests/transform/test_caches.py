"""A `QArray` in place of any array, KV caches, and `attention=`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import qscale
from qscale import QArray, Quantizer, quantize_fn
from tests.models import KEY, assert_close, init, int8, normal

CACHE = normal(3, 5, 2, 32)
NEW = normal(3, 1, 2, 32, seed=1)


def on_codes(function):
    return lambda *args: quantize_fn(lambda _, *args: function(*args), None)((), *args)


class PackedArrayTest(parameterized.TestCase):
    @parameterized.product(
        format=("int8", "uint4", "mxfp4", "e4m3"),
        view=(
            lambda x: x[1, ::2],
            lambda x: x.swapaxes(0, 2).reshape(2, 15, 4, 8),
            lambda x: jnp.repeat(x, 2, 2),
            lambda x: x[jnp.array([2, 0, 0])],
            lambda x: jnp.take(x, jnp.array([1, 9]), 1),
            lambda x: lax.scan(lambda _, layer: (None, layer[::-1]), None, x)[1],
            lambda x: jnp.stack([x[2], x[0]], 1),
        ),
    )
    def test_it_stays_packed_through_views(self, format, view):
        packed = qscale.quantize(CACHE, format)
        ours = on_codes(view)(packed)
        self.assertIsInstance(ours, QArray)
        np.testing.assert_array_equal(ours.dequantize(), view(packed.dequantize()))

    @parameterized.parameters(
        (lambda x: jnp.where(x > 0, x, x / 3),),
        (lambda x: lax.fori_loop(0, 2, lambda _, x: jnp.sin(x), x),),
        (lambda x: lax.cond(x.max() > 0, jnp.sin, lambda x: x, x),),
        (jnp.exp,),
        (lambda x: x[..., :3],),
        (lambda x: x.sum(1),),
        (lambda x: x.at[..., 0].set(1),),
    )
    def test_any_other_op_sees_its_values(self, function):
        packed = qscale.quantize(CACHE, "int4")
        assert_close(on_codes(function)(packed), function(packed.dequantize()))

    @parameterized.named_parameters(
        ("slice", lambda c, new: lax.dynamic_update_slice(c, new, (0, 2, 0, 0))),
        ("at", lambda c, new: c.at[:, 2:3].set(new)),
        ("by_example", lambda c, new: c.at[jnp.arange(3), jnp.array([4, 0, 2])].set(new[:, 0])),
        (
            "vmapped",
            jax.vmap(lambda c, new: lax.dynamic_update_slice(c, new, (new.argmax() % 5, 0, 0))),
        ),
        ("layer", lambda c, new: c.at[1].set(c[1].at[3].set(new[0, 0]))),
        ("grown", lambda c, new: jnp.concatenate([c, new], 1)),
        (
            "branch",
            lambda c, new: lax.cond(new.max() > 0, lambda: c.at[:, :1].set(new), lambda: c),
        ),
        ("masked", lambda c, new: jnp.where(jnp.arange(5)[:, None, None] == 2, new, c)),
        (
            "masked_in_a_loop",
            lambda c, new: lax.fori_loop(
                1, 3, lambda i, c: jnp.where(jnp.arange(5)[:, None, None] == i, new, c), c
            ),
        ),
    )
    def test_what_is_written_is_quantized(self, write):
        packed = qscale.quantize(CACHE, "int8")
        ours = on_codes(write)(packed, NEW)
        self.assertEqual(ours.format, packed.format)
        assert_close(ours.dequantize(), int8(write(packed.dequantize(), NEW), -1), 1e-6)

    def test_a_write_has_no_gradient_and_says_so(self):
        write = on_codes(lambda c, new: c.at[:, :1].set(new).sum())
        with self.assertRaisesRegex(TypeError, "No gradient passes"):
            jax.grad(write, 1)(qscale.quantize(CACHE, "int8"), NEW)

    def test_a_write_needs_a_scale_for_each_row(self):
        packed = qscale.quantize(CACHE, Quantizer("int8", granularity="tensor"))
        with self.assertRaisesRegex(ValueError, "writes need a scale for each row"):
            on_codes(lambda c, new: c.at[:, :1].set(new))(packed, NEW)


class DecodingTest(parameterized.TestCase):
    def test_flaxs_attention_decodes_from_a_packed_cache(self):
        plain, x = nn.MultiHeadDotProductAttention(2, decode=True), normal(2, 6, 128)
        variables = plain.init(KEY, x)

        def decode(model, cache):
            def step(cache, token):
                y, changed = model.apply(
                    variables | {"cache": cache}, token[:, None], mutable="cache"
                )
                return changed["cache"], y

            return lax.scan(step, cache, x.swapaxes(0, 1))

        packed = {
            n: qscale.quantize(c, "int8") if c.ndim else c for n, c in variables["cache"].items()
        }
        cache, ours = decode(qscale.quantize_model(plain, None), packed)
        floats, expected = decode(plain, variables["cache"])
        self.assertLess(cache["cached_key"].nbytes, 0.3 * floats["cached_key"].nbytes)
        assert_close(cache["cached_value"].dequantize(), int8(floats["cached_value"], -1))
        assert_close(ours, expected, 0.02)


def attend(p, x):
    q, k, v = (x @ p[name] for name in "qkv")
    scores = jnp.where(jnp.tri(len(x), dtype=bool), q @ k.T / 4, -jnp.inf)
    return jax.nn.softmax(scores) @ v


PARAMS = {name: normal(16, 16, seed=seed) / 4 for seed, name in enumerate("qkv")}


class AttentionTest(parameterized.TestCase):
    def test_each_token_has_its_scale_and_the_values_fold_into_the_probabilities(self):
        x = normal(6, 16, seed=7)
        q, k, v = (x @ PARAMS[name] for name in "qkv")
        scores = np.where(np.tri(6, dtype=bool), int8(q, 1) @ int8(k, 1).T / 4, -np.inf)
        step = np.abs(v).max(1) / 127
        expected = int8(np.asarray(jax.nn.softmax(scores)) * step, 1) @ np.round(v / step[:, None])
        assert_close(quantize_fn(attend, None, attention="int8")(PARAMS, x), expected, 1e-4)

    @parameterized.parameters("int8", "e4m3", "mxfp4")
    def test_no_output_depends_on_a_later_token(self, format):
        plain, x = nn.MultiHeadDotProductAttention(2), normal(2, 6, 16)
        model, mask = qscale.quantize_model(plain, "w8a8", attention=format), np.tri(6)
        other = np.concatenate([x[:, :4], -90 * x[:, 4:]], 1)
        before, after = (model.apply(init(plain, x), each, mask=mask) for each in (x, other))
        np.testing.assert_array_equal(before[:, :4], after[:, :4])
        self.assertEmpty(qscale.summary(model, init(plain, x), x).float_products)

    def test_jaxs_own_attention_and_its_gradient(self):
        def function(p, x):
            q, k, v = ((x @ p[name]).reshape(6, 2, 8) for name in "qkv")
            return jnp.sin(jax.nn.dot_product_attention(q, k, v, is_causal=True)).sum()

        x = normal(6, 16, seed=7)
        ours, expected = (
            jax.grad(f)(PARAMS, x)
            for f in (quantize_fn(function, None, attention="int8"), function)
        )
        self.assertFalse(np.array_equal(ours["v"], expected["v"]))
        jax.tree.map(lambda a, b: assert_close(a, b, 0.05), ours, expected)

    def test_scores_that_are_a_sum_of_products(self):
        def function(p, x):
            q, k, v = (x @ p[name] for name in "qkv")
            return jax.nn.softmax(q @ k.T + q @ x.T + q @ p["relative"]) @ v

        params, x = PARAMS | {"relative": normal(16, 6)}, normal(6, 16)
        quantized = quantize_fn(function, "w8", attention="int8")
        self.assertEmpty(qscale.summary(quantized, params, x).float_products)

    def test_a_routers_softmax_is_no_attention(self):
        mix = lambda p, x: jax.nn.softmax(x @ p["q"]) @ jnp.tanh(x.T @ x)
        with self.assertRaisesRegex(ValueError, "found no attention"):
            quantize_fn(mix, "w8", attention="int8")(PARAMS, normal(6, 16))
