"""`checkpoint` on NNX modules, and the mode that `quantize_model` leaves them in."""

import jax
from absl.testing import parameterized

import qscale
from tests.nnx.common import nnx
from tests.nnx.test_models import STORED, Net, X
from tests.reference import assert_close, assert_equal, fake_quantize

WAYS = {
    "module": lambda model, x: qscale.checkpoint(model)(x),
    "model_first": lambda model, x: qscale.checkpoint(lambda m, x: m(x))(model, x),
    "model_by_keyword": lambda model, x: qscale.checkpoint(lambda x, m: m(x))(x, m=model),
}


class CheckpointTest(parameterized.TestCase):
    @parameterized.parameters(*WAYS)
    def test_only_the_input_is_rounded_and_state_moves_on(self, way):
        def run(call, x):
            model = qscale.quantize_model(Net(), {"grad": STORED["grad"]})
            y = nnx.jit(call)(model, X)
            weights = jax.numpy.arange(12.0).reshape(4, 3)
            mean = model.norm.mean[...]
            grads = nnx.jit(nnx.grad(lambda model: (call(model, x) * weights).sum()))(model)
            return y, mean, grads.layers[0].kernel[...]

        expected = run(lambda model, x: model(x), fake_quantize(X, "int8"))
        assert_close(run(WAYS[way], X), expected, 1e-4)

    def test_a_model_in_eval_mode_stays_in_it(self):
        model = Net()
        model.eval()
        model = qscale.calibrate(qscale.quantize_model(model, {"act": STORED["act"]}), [X])
        before = model(X)
        model(10 * X)
        assert_equal(model(X), before)
