import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from qscale import unit
from tests.unit.helpers import assert_close, both_passes, normal


class SumsTest(parameterized.TestCase):
    def test_a_number_is_added_unscaled(self):
        x = np.float16([1, 2])
        np.testing.assert_array_equal(unit.add(x, 3), x + 3, strict=True)

    def test_float16_terms_may_add_up_beyond_its_range(self):
        x = np.float16([40_000, 1])
        assert_close(unit.add(x, x), np.float32(x) * np.sqrt(2), 1e-3)

    @parameterized.parameters(0.01, 3.0)
    def test_a_residual_has_the_true_gradient_for_x_and_a_unit_one_inside(self, tau):
        inputs, g = (normal(8), normal(8, seed=1), np.float32(tau)), normal(8, seed=2)
        scaled = lambda x, b, tau: unit.residual(lambda x: jnp.sin(x) + b, x, tau)
        plain = lambda x, b, tau: (tau * (jnp.sin(x) + b) + x) / jnp.hypot(1, tau)
        assert_close(both_passes(scaled, inputs, g), (*both_passes(plain, inputs, g)[:2], g, 0))

    def test_a_branch_must_keep_the_shape(self):
        with self.assertRaisesRegex(ValueError, r"branch turned shape \(2, 3\) into \(3,\)"):
            unit.residual(lambda x: x[0], np.ones((2, 3)))

    @parameterized.parameters((1, 1.0, 1.0), (5, 1.0, 1.0), (7, 2.0, 0.25))
    def test_taus_share_the_final_variance_as_asked(self, depth, mult, ratio):
        taus = [unit.transformer_tau(j, depth, mult, ratio) for j in range(2 * depth)]
        shares = np.ones(1)
        for tau in taus:
            shares = np.append(shares, tau**2) / (1 + tau**2)
        embedding, attention, mlp = shares[0], shares[1::2], shares[2::2]
        np.testing.assert_allclose(attention, ratio**2 * mlp[0])
        np.testing.assert_allclose(mlp, mlp[0])
        np.testing.assert_allclose((attention.sum() + mlp.sum()) / 2, mult**2 * embedding)
        traced = jax.vmap(lambda j: unit.transformer_tau(j, depth, mult, ratio))
        assert_close(traced(jnp.arange(2 * depth)), np.array(taus))

    def test_a_branch_beyond_the_depth_is_refused(self):
        with self.assertRaisesRegex(ValueError, "from 0 to 3 at depth 2, got 4"):
            unit.transformer_tau(4, 2)
