import functools

import jax
import numpy as np
from absl.testing import parameterized

from qscale import unit
from tests.unit.helpers import assert_close, both_passes, normal, rms


def qkv(*shape):
    return tuple(normal(*shape, seed=seed) for seed in range(3))


class AttentionTest(parameterized.TestCase):
    def test_causal_attention_of_length_one_gives_the_values(self):
        inputs, g = qkv(2, 1, 2, 4), normal(2, 1, 2, 4, seed=3)
        got = both_passes(functools.partial(unit.attention, is_causal=True), inputs, g)
        assert_close(got, (inputs[2], 0 * g, 0 * g, g))

    def test_with_length_a_prefix_and_a_cache_give_the_whole_sequence_s_outputs(self):
        q, k, v = qkv(2, 6, 2, 4)
        whole = unit.attention(q, k, v, is_causal=True)
        part = functools.partial(unit.attention, is_causal=True, length=6)
        assert_close(part(q[:, :3], k[:, :3], v[:, :3]), whole[:, :3])
        assert_close(part(q[:, 3:5], k[:, :5], v[:, :5]), whole[:, 3:5])

    @parameterized.parameters(((3, 3),), ((1, 1, 3, 3),))
    def test_a_query_that_may_look_nowhere_gives_zeros(self, shape):
        mask = np.float32([[1, 1, 0], [0, 0, 0], [1, 0, 0]]).reshape(shape)
        y, dq, dk, dv = both_passes(lambda *x: unit.attention(*x, mask), qkv(2, 3, 2, 4), 1.0)
        np.testing.assert_array_equal([y[:, 1], dq[:, 1], dk[:, 2], dv[:, 2]], 0)
        self.assertTrue(np.isfinite([y, dq, dk, dv]).all() and y[:, ::2].all())

    @parameterized.product(is_causal=[False, True], rate=[0.0, 0.5])
    def test_the_output_has_unit_scale(self, is_causal, rate):
        options = dict(is_causal=is_causal, dropout_rate=rate, key=jax.random.key(0))
        self.assertBetween(rms(unit.attention(*qkv(64, 8, 32), **options)), 0.85, 1.15)

    def test_float16_logits_overflow_only_after_their_factor(self):
        q = np.full((2, 1, 64), 100, np.float16)
        v = normal(2, 1, 64, dtype=np.float16)
        assert_close(unit.attention(q, q, v), unit.attention(0 * q, 0 * q, v))

    @parameterized.parameters(((2, 3, 3),), ((3,),), ((3, 4),), ((2, 3, 3, 3),))
    def test_a_wrong_mask_shape_is_named(self, shape):
        with self.assertRaisesWithPredicateMatch(
            ValueError, lambda e: str(e).startswith("mask") and f"got shape {shape}" in str(e)
        ):
            unit.attention(*qkv(2, 3, 2, 4), np.ones(shape, bool))

    def test_a_wrong_rank_is_named(self):
        with self.assertRaisesRegex(ValueError, r"one rank, 3 or more.*\(3, 4\)"):
            unit.attention(*qkv(3, 4))


class RotaryTest(parameterized.TestCase):
    def test_each_pair_turns_as_a_complex_number(self):
        x, positions = normal(2, 5, 3, 8), np.array([[0, 1, 2, 3, 4], [7, 8, 0, 1, 2]])
        angles = positions[..., None, None] / 100 ** np.array([0, 0.25, 0.5, 0.75])
        turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)
        want = np.concatenate([turned.real, turned.imag], -1)
        assert_close(unit.rotary(x, positions, 100.0), want)
        assert_close(unit.rotary(x[0], base=100.0), want[0])

    def test_wrong_shapes_are_named(self):
        with self.assertRaisesRegex(ValueError, r"d even, got \(2, 1, 3\)"):
            unit.rotary(np.ones((2, 1, 3)))
        with self.assertRaisesRegex(ValueError, r"positions must have shape \(2,\).*got \(1,\)"):
            unit.rotary(np.ones((2, 1, 4)), np.ones(1))
