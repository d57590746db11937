import functools

import jax
import numpy as np
from absl.testing import parameterized

from qscale import unit
from tests.unit.helpers import assert_close, both_passes, normal, rms


class ActivationsTest(parameterized.TestCase):
    @parameterized.product(op=[unit.gelu, unit.silu], mult=[1 / 16, 1.0, 16.0])
    def test_unconstrained_factors_give_variance_one_in_both_passes(self, op, mult):
        function = functools.partial(op, mult=mult, scale_for="separate")
        y, dx = both_passes(function, (normal(20_000),), normal(20_000, seed=1))
        np.testing.assert_allclose([y.std(), dx.std()], 1, 0.1)

    @parameterized.parameters((unit.silu,), (functools.partial(unit.gelu, approximate=True),))
    def test_float16_overflows_nowhere_inside(self, op):
        x, function = np.float32([-30_000, -300, 300, 30_000]), functools.partial(op, mult=4.0)
        got = both_passes(function, (x.astype(np.float16),), 1.0)
        self.assertEqual(got[0].dtype, np.float16)
        assert_close(got, both_passes(function, (x,), 1.0), 1e-3)

    @parameterized.parameters((unit.gelu, 1), (unit.silu_glu, 2))
    def test_the_backward_pass_keeps_only_the_inputs(self, op, count):
        inputs = [normal(64, seed=seed, dtype=np.float16) for seed in range(count)]
        saved = jax.tree.leaves(jax.eval_shape(lambda *x: jax.vjp(op, *x)[1], *inputs))
        self.assertEqual([x.dtype for x in saved if x.shape], [np.float16] * count)

    def test_dropout_keeps_the_rms_and_drops_its_share(self):
        x = normal(20_000)
        y, dx = both_passes(lambda x: unit.dropout(x, 0.3, jax.random.key(0)), (x,), x)
        np.testing.assert_allclose([np.mean(y == 0), rms(y)], [0.3, 1], 0.03)
        np.testing.assert_array_equal(dx, y)

    def test_dropout_at_evaluation_is_the_identity(self):
        x, g = normal(8), normal(8, seed=1)
        got = both_passes(lambda x: unit.dropout(x, 0.3, deterministic=True), (x,), g)
        np.testing.assert_array_equal(got, (x, g))

    def test_dropout_of_everything_gives_zeros(self):
        got = both_passes(lambda x: unit.dropout(x, 1.0, jax.random.key(0)), (normal(8),), 1.0)
        np.testing.assert_array_equal(got, 0)

    @parameterized.parameters(
        (unit.dropout, {"rate": 0.5}, "needs a random key"),
        (unit.dropout, {"rate": 1.5}, "from 0 to 1, got 1.5"),
        (unit.gelu, {"mult": 0}, "mult must be a positive number, got 0"),
        (unit.softmax, {"axis": 1}, "axis 1 .* rank 1"),
    )
    def test_a_wrong_argument_is_named(self, op, options, message):
        with self.assertRaisesRegex(ValueError, message):
            op(np.ones(3), **options)
