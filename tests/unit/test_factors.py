import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from qscale import unit
from tests.unit.helpers import assert_close, both_passes, normal


class ScalingTest(parameterized.TestCase):
    @parameterized.parameters(
        (jnp.float16, 1e5, 1e-3),
        (jnp.float16, 2.0**-26, 4096.0),
        (jnp.float32, 1e45, 1e-20),
        (jnp.bfloat16, 1e-45, 1e20),
    )
    def test_a_factor_outside_the_dtype_works(self, dtype, factor, value):
        x = jnp.array([value, 0], dtype)
        for result in both_passes(unit.scaling(factor, factor), (x,), x):
            self.assertEqual(result.dtype, dtype)
            assert_close(result, [value * factor, 0], 2 * float(jnp.finfo(dtype).eps))

    def test_a_factor_is_not_rounded_to_the_dtype(self):
        x = jnp.asarray(normal(256), jnp.bfloat16)
        want = (np.asarray(x, np.float32) * np.float32(1.003)).astype(jnp.bfloat16)
        np.testing.assert_array_equal(unit.scaling(1.003)(x), want)
        self.assertFalse(np.array_equal(want, x))

    def test_factors_may_be_traced_and_get_no_gradient(self):
        function = jax.value_and_grad(lambda x, a: unit.scaling(a, a + 1)(x), (0, 1))
        y, (dx, da) = jax.vmap(function, (None, 0))(5.0, jnp.array([2.0, 3.0]))
        np.testing.assert_array_equal([y, dx, da], [[10, 15], [3, 4], [0, 0]])

    def test_a_factor_may_be_an_array_made_outside_jit(self):
        factor = jnp.float32(3)
        self.assertEqual(jax.jit(lambda x: unit.scaling(factor)(x))(2.0), 6)

    @parameterized.parameters(("2",), (np.ones(2),))
    def test_a_factor_must_be_one_number(self, factor):
        with self.assertRaisesRegex(TypeError, "backward must be one number"):
            unit.scaling(backward=factor)

    @parameterized.named_parameters(
        ("pointwise", lambda x, **mode: unit.pointwise(x[0], x[0], **mode)),
        ("readout", lambda x, **mode: unit.readout(x[0], x[0], **mode)),
        ("matmul", lambda x, **mode: unit.matmul(x, x, **mode)),
        ("conv1d", lambda x, **mode: unit.conv1d(x, x, **mode)),
        ("add", lambda x, **mode: unit.add(x, 1.0, **mode)),
        ("gelu", unit.gelu),
        ("silu", unit.silu),
        ("softmax", unit.softmax),
        ("Dense", lambda x, **mode: unit.Dense(2, **mode)),
        ("Conv", lambda x, **mode: unit.Conv(2, 3, **mode)),
    )
    def test_a_wrong_scale_for_is_named_with_the_choices(self, function):
        with self.assertRaisesRegex(ValueError, "scale_for 'gmean'.*both_min, separate"):
            function(np.ones((2, 2, 2)), scale_for="gmean")
