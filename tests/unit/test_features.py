import numpy as np
from absl.testing import parameterized

from qscale import unit
from tests.unit.helpers import assert_close, both_passes, normal, rms


class FeaturesTest(parameterized.TestCase):
    @parameterized.parameters(unit.add_bias, unit.multiply_scale, unit.rms_norm)
    def test_a_float16_gradient_is_summed_in_float32(self, op):
        inputs = np.ones((2**17, 2), np.float16), np.ones(2, np.float16)
        y, _, gradient = both_passes(op, inputs, 3.0)
        self.assertEqual((y.dtype, gradient.dtype), (np.float16, np.float16))
        np.testing.assert_array_equal(gradient, 3)

    @parameterized.parameters(unit.layer_norm, unit.rms_norm)
    def test_a_norm_takes_float16_whose_squares_overflow(self, op):
        assert_close(rms(op(1000 * normal(4, 32, dtype=np.float16))), 1, 1e-3)

    @parameterized.parameters(
        (unit.add_bias, (1,), "bias"),
        (unit.add_bias, (2, 3), "bias"),
        (unit.multiply_scale, (), "scale"),
        (unit.layer_norm, (2,), "scale"),
    )
    def test_a_vector_of_the_wrong_shape_is_named(self, op, shape, name):
        with self.assertRaisesRegex(ValueError, rf"{name} must have rank 1.*\(2, 3\)"):
            op(np.ones((2, 3)), np.ones(shape))
