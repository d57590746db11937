"""`checkpoint` keeps values exact, and takes gradients at the rounded input."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import qscale
from qscale.benchmark import compare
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

    @parameterized.product(fill=[-np.inf, -1e9, np.finfo("f").min], added=[False, True])
    def test_a_mask_does_not_ruin_the_gradient(self, fill, added):
        h, mask = normal(2, 16, 32), np.where(np.tri(16), 0, fill).astype("f")

        def block(carry):
            h, logits = carry
            return h + nn.softmax(logits if added else logits + h @ h.mT / 32) @ h, logits

        def run(wrap):
            two = lambda h: wrap(block)(wrap(block)((h, mask + h[..., :16] if added else mask)))[0]
            return value_and_grads(two, h)

        assert_close(run(qscale.checkpoint), run(jax.checkpoint), 0.02)

    @parameterized.parameters((-1e9, -np.inf), (-1e4, -1e9), (-1e9, np.finfo("f").min))
    def test_two_masks_do_not_ruin_the_gradient(self, causal, padding):
        masks = np.where(np.tri(8, 64, 20), 0, causal), np.where(np.arange(64) < 50, 0, padding)
        logits = (normal(8, 64) + sum(masks)).astype("f")
        expected = value_and_grads(nn.softmax, logits)
        assert_close(value_and_grads(qscale.checkpoint(nn.softmax), logits), expected, 0.02)

    def test_huge_elements_of_two_sizes_leave_the_rest_their_precision(self):
        x = jnp.asarray(normal(8, 256)).at[::2, 5].set(5000).at[:4, 9].set(-200)
        restored = jax.grad(qscale.checkpoint(lambda x: (x * x).sum() / 2))(x)
        np.testing.assert_allclose(restored, x, rtol=0.008, atol=0.02)

    def test_what_it_closes_over_does_not_leak(self):
        block = lambda x, w: qscale.checkpoint(lambda x: jnp.tanh(x @ w))(x)
        w, rounded = normal(12, 5), fake_quantize(self.x, "int8")
        with jax.checking_leaks():
            found = jax.jit(jax.grad(lambda w: block(self.x, w).sum()))(w)
        assert_close(found, rounded.T @ (1 - np.tanh(rounded @ w) ** 2))

    def test_positions_beside_the_activation_stay_exact(self):
        block = lambda carry: (carry[0] * jnp.sin(carry[1]), carry[1])
        positions = 77 * jnp.arange(12.0)

        def run(wrap):
            step = lambda carry, _: (wrap(block)(carry), None)
            stack = lambda x: jax.lax.scan(step, (x, positions), length=2)[0][0]
            return value_and_grads(stack, self.x)

        assert_close(run(qscale.checkpoint), run(jax.checkpoint))

    @parameterized.product(size=[30, 1e4, -1e30], dtype=[jnp.float32, jnp.bfloat16])
    def test_a_huge_element_leaves_the_rest_of_its_row_their_precision(self, size, dtype):
        x = jnp.asarray(normal(8, 256), dtype).at[::2, 5].set(size)
        restored = jax.grad(qscale.checkpoint(lambda x: (x * x).sum() / 2))(x)
        np.testing.assert_allclose(restored.astype("f"), x.astype("f"), rtol=0.008, atol=0.02)

    @parameterized.parameters(lambda f: f, jax.jit)
    def test_a_second_derivative_is_refused(self, wrap):
        slope = wrap(jax.grad(lambda x: qscale.checkpoint(jnp.sin)(x).sum()))
        for second in jax.grad(lambda x: slope(x).sum()), jax.jacfwd(slope):
            with self.assertRaisesRegex(TypeError, "twice.*jax.checkpoint"):
                second(self.x)

    def test_the_first_argument_may_be_a_keyword(self):
        function = lambda x, gain: jnp.sin(x * gain)
        ours = lambda x, gain: qscale.checkpoint(function)(gain=gain, x=x)
        rounded, gain = fake_quantize(self.x, "int8"), normal(6, 12, seed=1)
        assert_close(
            value_and_grads(ours, self.x, gain)[1], value_and_grads(function, rounded, gain)[1]
        )
        variables = Layer().init(jax.random.key(0), self.x, None)
        grads = lambda layer, x: value_and_grads(
            lambda x: layer.apply(variables, _=gain, x=x)[0], x
        )
        assert_close(grads(qscale.checkpoint(Layer)(), self.x)[1], grads(Layer(), rounded)[1])

    def test_an_eager_gradient_compiles_once(self):
        variables = Layer().init(jax.random.key(0), self.x, None)
        loss = lambda v: qscale.checkpoint(Layer)().apply(v, self.x, None)[0].sum()
        timing = compare({"eager": (jax.grad(loss), (variables,))}, rounds=2)["eager"]
        self.assertEqual(timing.recompilations, 0)

    def test_refusals(self):
        with self.assertRaisesRegex(TypeError, "not the variables"):
            qscale.checkpoint(Layer().apply)({"params": {}}, self.x, None)
        with self.assertRaisesRegex(TypeError, "class"):
            qscale.checkpoint(Layer())
        with self.assertRaisesRegex(ValueError, "random key"):
            qscale.checkpoint(jnp.sin, qscale.Quantizer("int8", rounding="stochastic"))
