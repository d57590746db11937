import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized
from jax.extend.core import subjaxprs

from qscale import unit
from tests.unit.helpers import assert_close, normal, rms

IDS = np.array([0, 3, 1, 4])
loss_and_gradient = jax.jit(jax.value_and_grad(unit.softmax_cross_entropy, has_aux=True))


def one_hot_arrays(jaxpr, shape):
    """Counts comparisons of an id with every class, and scatters into a constant."""
    large = [e for e in jaxpr.eqns if any(v.aval.shape == shape for v in e.outvars)]
    constants = {e.outvars[0] for e in large if e.primitive.name == "broadcast_in_dim"}
    scatters = [e for e in large if "scatter" in e.primitive.name and e.invars[0] in constants]
    here = len(scatters) + sum(e.primitive.name == "eq" for e in large)
    return here + sum(one_hot_arrays(inner, shape) for inner in subjaxprs(jaxpr))


class CrossEntropyTest(parameterized.TestCase):
    def test_with_everything_masked_it_is_zero(self):
        (loss, count), gradient = loss_and_gradient(normal(4, 5), IDS, np.zeros(4, bool))
        self.assertEqual((loss, count), (0, 0))
        np.testing.assert_array_equal(gradient, 0)

    def test_minus_infinity_off_the_target_is_a_class_that_cannot_occur(self):
        scores = normal(4, 5)
        scores[:, 2] = -np.inf
        got = loss_and_gradient(scores, IDS)
        scores[:, 2] = -1e4
        assert_close(got, loss_and_gradient(scores, IDS))

    @parameterized.parameters(5, -1, -100)
    def test_an_unmasked_id_out_of_range_gives_nan(self, bad):
        (loss, _), gradient = loss_and_gradient(normal(4, 5), np.array([0, bad, 1, 4]))
        self.assertTrue(np.isnan(loss))
        np.testing.assert_array_equal(np.isnan(gradient).all(1), [False, True, False, False])

    def test_a_masked_position_may_hold_anything(self):
        scores, mask = normal(4, 5), np.array([True, False, False, True])
        want = loss_and_gradient(scores, IDS, mask)
        scores[1] = np.nan
        assert_close(loss_and_gradient(scores, np.array([0, 3, -100, 4]), mask), want, 0)
        self.assertEqual(want[0][1], 2)

    def test_a_fractional_mask_is_a_weight(self):
        scores, weights = normal(4, 5), np.float32([0.5, 0.25, 0, 0.125])
        each = lambda scores: optax.softmax_cross_entropy_with_integer_labels(scores, IDS)
        plain = jax.value_and_grad(lambda scores: jnp.average(each(scores), weights=weights))
        loss, gradient = jax.jit(plain)(scores)
        assert_close(loss_and_gradient(scores, IDS, weights), ((loss, 0.875), gradient * 4 * 5 / 2))

    def test_one_class_is_certain(self):
        (loss, _), gradient = loss_and_gradient(normal(4, 1), 0 * IDS)
        np.testing.assert_array_equal([loss, *gradient[:, 0]], 0)

    def test_a_float16_gradient_has_unit_scale_where_its_factor_overflows(self):
        (loss, _), gradient = loss_and_gradient(np.zeros((2048, 2048), np.float16), np.arange(2048))
        self.assertEqual((loss.dtype, gradient.dtype), (np.float32, np.float16))
        np.testing.assert_allclose([loss, rms(gradient)], [np.log(2048), 1], 1e-3)

    def test_it_builds_no_one_hot_array(self):
        scores, ids = np.ones((6, 1000), np.float16), np.arange(6)
        count = lambda loss: one_hot_arrays(jax.make_jaxpr(jax.grad(loss))(scores).jaxpr, (6, 1000))
        self.assertEqual(count(lambda x: (x * jax.nn.one_hot(ids, 1000)).sum()), 1)
        self.assertEqual(count(lambda x: x[np.arange(6), ids].sum()), 1)
        self.assertEqual(count(lambda x: unit.softmax_cross_entropy(x, ids)[0]), 0)

    @parameterized.parameters(
        ((2, 3), (3,), r"mask must have shape \(2, 3\).*got shape \(3,\)"),
        ((2, 3, 1), (2, 3), r"ids must have shape \(2, 3\).*got shape \(2, 3, 1\)"),
    )
    def test_a_wrong_shape_is_named(self, ids, mask, message):
        with self.assertRaisesRegex(ValueError, message):
            unit.softmax_cross_entropy(np.ones((2, 3, 5)), np.ones(ids, int), np.ones(mask, bool))


class MeanSquaredErrorTest(parameterized.TestCase):
    def test_float16_has_a_unit_gradient_at_any_size(self):
        x, target = (normal(2**18, seed=seed, dtype=np.float16) for seed in range(2))
        loss, gradient = jax.jit(jax.value_and_grad(unit.mse_loss))(x, target)
        np.testing.assert_allclose([loss, rms(gradient)], [2, 1], 0.01)

    def test_targets_are_not_broadcast(self):
        with self.assertRaisesRegex(ValueError, r"shape \(3, 1\), got \(3,\)"):
            unit.mse_loss(np.ones((3, 1)), np.ones(3))
