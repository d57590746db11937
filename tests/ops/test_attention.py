"""Attention's two products, and products whose operands are exchanged."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

from qscale.numerics.quantizer import Quantizer
from qscale.numerics.stored_scales import Lsq
from qscale.ops.attention import attention_quantizer, scores, weighted_values
from qscale.ops.dot import swapped
from qscale.ops.primitives import Conv, Swapped, channels_last
from qscale.ops.product import product
from qscale.ops.quantize import quantize
from tests import reference
from tests.reference import assert_close, assert_equal, fake_quantize, normal, value_and_grads

Q, K, V = (normal(6, 2, 64, seed=seed) for seed in range(3))  # [tokens, heads, features]
P = np.tril(np.abs(normal(2, 6, 6)))  # [heads, queries, tokens]
P /= P.sum(-1, keepdims=True)
SCORES, VALUES = (((2,), (2,)), ((1,), (1,))), (((2,), (0,)), ((0,), (1,)))


def weigh(p, v):
    return jnp.einsum("hqt,thd->hqd", p, v)


class ScoresTest(parameterized.TestCase):
    @parameterized.product(packs_lhs=(False, True), packs_rhs=(False, True))
    def test_each_token_has_its_own_scale(self, packs_lhs, packs_rhs):
        lhs, rhs = quantize(Q, "int4") if packs_lhs else Q, quantize(K, "int4") if packs_rhs else K
        for quantizer in ("int8", None):
            floats = quantizer or "float32"
            q, k = (
                fake_quantize(x, "int4" if packs else floats)
                for x, packs in ((Q, packs_lhs), (K, packs_rhs))
            )
            assert_close(scores(lhs, rhs, SCORES, quantizer), np.einsum("qhd,thd->hqt", q, k))


class WeightedValuesTest(parameterized.TestCase):
    @parameterized.parameters("int8", "uint4", "e4m3")
    def test_the_values_scales_fold_into_the_probabilities(self, name):
        levels, scale = reference.split(V, name, -1)
        expected = weigh(fake_quantize(P * scale.transpose(1, 2, 0), name), levels)
        assert_close(weighted_values(P, V, VALUES, name), expected)
        assert_close(weighted_values(P, quantize(V, name), VALUES, name), expected)

    def test_blocks_are_multiplied_as_rounded_values(self):
        rounded = reference.in_blocks(lambda x: fake_quantize(x, "int4"), V, 32, -1)
        y = weighted_values(P, V, VALUES, Quantizer("int4", granularity=32))
        assert_close(y, weigh(fake_quantize(P, "int4"), rounded))

    def test_a_fixed_scale_applies_to_the_probabilities_themselves(self):
        y = weighted_values(P, V, VALUES, Quantizer("int8", scale=1 / 16))
        assert_close(y, weigh(np.rint(P * 16) / 16, np.rint(V * 16) / 16))

    @parameterized.parameters((-1, "int8"), (0, "int8"), (-1, "mxfp4"))
    def test_a_cache_is_used_as_it_is(self, axis, name):
        cache = quantize(V, name, axis=axis)
        actual = value_and_grads(lambda p: weighted_values(p, cache, VALUES, None), P)
        assert_close(actual, value_and_grads(lambda p: weigh(p, cache.dequantize()), P))

    @parameterized.parameters("int8", "uint8", "e4m3", "mxfp4")
    def test_no_output_depends_on_a_later_token(self, name):
        expected = weighted_values(P, V, VALUES, name)[:, :4]
        for later in (3e38, 0.0, *([np.nan] if "int" in name else [])):
            changed = V.copy()
            changed[4:] = later
            assert_equal(weighted_values(P, changed, VALUES, name)[:, :4], expected)

    def test_gradients_pass_straight_through_even_to_a_token_of_zeros(self):
        v = V * (np.arange(6) != 2)[:, None, None]
        _, actual = value_and_grads(lambda p, v: weighted_values(p, v, VALUES, "int8"), P, v)
        assert_close(actual, value_and_grads(weigh, P, fake_quantize(v, "int8"))[1])

    @parameterized.product(dtype=(jnp.bfloat16, jnp.float16), preferred=(None, jnp.float32))
    def test_narrow_floats_keep_their_dtypes(self, dtype, preferred):
        p, v = P.astype(dtype), V.astype(dtype)
        for values, name in ((v, "int8"), (quantize(V, "int8"), None)):
            y = weighted_values(p, values, VALUES, name, preferred_element_type=preferred)
            self.assertEqual(y.dtype, preferred or dtype)
            assert_close(y, weigh(P, V), 0.03)
        run = lambda p, v: weighted_values(p, v, VALUES, "int8", preferred_element_type=preferred)
        self.assertEqual([x.dtype for x in value_and_grads(run, p, v)[1]], [dtype] * 2)

    def test_it_can_be_mapped(self):
        run = lambda v: weighted_values(P, v, VALUES, "int8")
        assert_close(jax.vmap(run)(np.stack([V, K])), np.stack([run(V), run(K)]))


class QuantizerTest(parameterized.TestCase):
    def test_names_and_none_pass(self):
        self.assertIsNone(attention_quantizer(None))
        self.assertEqual(attention_quantizer("mxfp8"), Quantizer("mxfp8"))

    @parameterized.parameters(
        (Quantizer("int8", granularity="tensor"), "later tokens"),
        ("nvfp4", "later tokens"),
        (Quantizer("int8", noise=0.1), "later tokens"),
        (Quantizer("int8", scale=Lsq()), "stored"),
        ("binary", "no zero"),
    )
    def test_what_would_leak_is_refused(self, value, reason):
        with self.assertRaisesRegex(ValueError, reason):
            attention_quantizer(value)


class SwappedTest(absltest.TestCase):
    def test_swapped_numbers_give_the_same_product(self):
        lhs, rhs, numbers = normal(2, 3, 4, 5), normal(6, 4, 7, 3, 8), (([2], [1]), ([1], [3]))
        exchanged, permutation = swapped(numbers, lhs.ndim, rhs.ndim)
        y = lax.transpose(lax.dot_general(rhs, lhs, exchanged), permutation)
        assert_close(y, lax.dot_general(lhs, rhs, numbers))

    def test_the_kernel_may_be_a_convolutions_left_operand(self):
        op = Conv(
            numbers=channels_last(1),
            by_position=True,
            strides=(1,),
            padding=((1, 1),),
            lhs_dilation=(1,),
            rhs_dilation=(1,),
            feature_groups=1,
            batch_groups=1,
        )
        x, w = normal(3, 4, 5), normal(2, 9, 4)
        actual = value_and_grads(lambda x, w: product(Swapped(op), x, w, config="w8a8"), x, w)
        rounded = fake_quantize(x, "int8", (0, 1)), fake_quantize(w, "int8", (1, 2))
        assert_close(actual, value_and_grads(lambda x, w: op(w, x), *rounded))


if __name__ == "__main__":
    absltest.main()
