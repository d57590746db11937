"""`checkpoint` keeps values exact, and takes gradients at the rounded input."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from absl.testing import parameterized

import qscale
from tests.reference import assert_close, assert_equal, fake_quantize, normal, value_and_grads


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train)(qscale.QuantDense(12, config="w8")(x))
        return nn.Dropout(0.5, deterministic=not train)(jnp.tanh(x))


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.Dense(12)(x)), None


class CheckpointTest(parameterized.TestCase):
    x = normal(6, 12)

    @parameterized.parameters("int8", "int4")
    def test_function_with_closures_flags_and_trees(self, name):
        def model(wrap):
            def run(x, w, bias):
                def block(first, bias, double=False):
                    y = jnp.tanh(first["x"] @ w + bias)[first["order"]]
                    return 2 * y if double else y, first["order"]

                return wrap(block)({"x": x, "order": jnp.arange(6)[::-1]}, bias, double=True)[0]

            return run

        plain, others = model(lambda f: f), (normal(12, 5), normal(5))
        y, grads = value_and_grads(model(lambda f: qscale.checkpoint(f, name)), self.x, *others)
        assert_equal(y, value_and_grads(plain, self.x, *others)[0])
        assert_close(grads, value_and_grads(plain, fake_quantize(self.x, name), *others)[1])

    def test_module_with_state_and_randomness(self):
        ours, key = qscale.checkpoint(Noisy)(), jax.random.key(0)
        variables = Noisy().init(key, self.x, False)
        assert_equal(ours.init(key, self.x, False), variables)

        def run(model, x):
            apply = lambda v, x: model.apply(
                v, x, train=True, rngs={"dropout": key}, mutable="batch_stats"
            )
            return apply(variables, x), value_and_grads(lambda *a: apply(*a)[0], variables, x)[1]

        results, grads = run(ours, self.x)
        assert_close(results, run(Noisy(), self.x)[0], 1e-6)
        expected = run(Noisy(), fake_quantize(self.x, "int8"))[1]
        kernel = lambda grads: (grads[0]["params"]["QuantDense_0"]["kernel"], grads[1])
        assert_close(kernel(grads), kernel(expected))

    def test_module_under_scan(self):
        scan = lambda layer: nn.scan(
            layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
        )()
        variables = scan(Layer).init(jax.random.key(0), self.x, None)
        run = lambda layer: value_and_grads(
            lambda v: scan(layer).apply(v, self.x, None)[0], variables
        )
        assert_close(run(qscale.checkpoint(Layer, "int16")), run(Layer), 1e-3)

    def test_method(self):
        class Decorated(nn.Module):
            @qscale.checkpoint
            @nn.compact
            def __call__(self, x, _):
                return jnp.tanh(nn.Dense(12)(x)), None

        variables = Decorated().init(jax.random.key(0), self.x, None)
        grads = lambda layer, x: value_and_grads(lambda v: layer.apply(v, x, None)[0], variables)[1]
        assert_close(grads(Decorated(), self.x), grads(Layer(), fake_quantize(self.x, "int8")))

    def test_refusals(self):
        with self.assertRaisesRegex(TypeError, "not the variables"):
            qscale.checkpoint(Layer().apply)({"params": {}}, self.x, None)
        with self.assertRaisesRegex(TypeError, "class"):
            qscale.checkpoint(Layer())
        with self.assertRaisesRegex(ValueError, "random key"):
            qscale.checkpoint(jnp.sin, qscale.Quantizer("int8", rounding="stochastic"))
