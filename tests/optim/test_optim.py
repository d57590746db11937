"""Bop, weight clipping, labels and the size penalty."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized

import qscale
from qscale import QuantDense, Quantizer, optim
from tests import vectors
from tests.reference import assert_close, normal


def apply(transform, weights, grads):
    return optax.apply_updates(
        weights, transform.update(grads, transform.init(weights), weights)[0]
    )


class BinaryTest(parameterized.TestCase):
    @parameterized.named_parameters(vectors.cases("larq", "bop", "bop_momentum"))
    def test_bop_equals_larqs(self, case):
        bop, weights = optim.bop(**case.kwargs), case.inputs["w"]
        state, history = bop.init(weights), []
        for grads in case.inputs["g"]:
            updates, state = bop.update(grads, state, weights)
            weights = optax.apply_updates(weights, updates)
            history.append(weights if case.op == "bop" else state.momentum)
        assert_close(np.stack(history), case.output, 1e-6)

    def test_bop_binarizes_at_once_keeps_ties_and_shows_nan(self):
        latent = 3 * normal(1000)
        np.testing.assert_array_equal(
            apply(optim.bop(), latent, normal(1000, seed=1)), np.sign(latent)
        )
        after = apply(optim.bop(0.25, 0.5), jnp.array([-1.0, 1, 1]), jnp.array([-0.5, 0.6, np.nan]))
        np.testing.assert_array_equal(after, [-1, -1, np.nan])

    @parameterized.named_parameters(vectors.cases("larq", "flip_ratio"))
    def test_flip_ratio_equals_larqs(self, case):
        values = case.inputs["values"]
        ratios = [optim.flip_ratio({"w": a}, {"w": b}) for a, b in zip(values, values[1:])]
        running = np.append(0, np.cumsum(ratios) / np.arange(1, len(values)))
        np.testing.assert_allclose(
            running if case.output.ndim else running[-1], case.output, rtol=1e-6
        )

    def test_flip_ratio_sees_small_latent_weights(self):
        self.assertEqual(optim.flip_ratio(jnp.array([0.3, 0.3]), jnp.array([-0.3, 0.4])), 0.5)

    @parameterized.named_parameters(vectors.cases("larq", "weight_clip"))
    def test_clip_weights_equals_larqs(self, case):
        x = case.inputs["x"]
        after = apply(optim.clip_weights(case.kwargs["clip_value"]), jnp.zeros_like(x), x)
        np.testing.assert_array_equal(after, case.output)

    @parameterized.parameters(1.0, 0.3)
    def test_clipped_weights_never_round_past_the_limit(self, limit):
        weights, updates = normal(5000) / 3, normal(5000, seed=1)
        after = apply(optim.clip_weights(limit), weights, updates)
        self.assertLessEqual(np.abs(after).max(), np.float32(limit))
        assert_close(after, np.clip(weights + updates, -limit, limit), 1e-6)


LEARNED = Quantizer("int8", scale=qscale.StepAndRange(), granularity="tensor")


class Mixed(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = QuantDense(16, config="binary", name="binary")(x)
        x = nn.BatchNorm(not train, name="norm")(x)
        x = QuantDense(32, config={"weight": LEARNED, "act": LEARNED}, name="learned")(x)
        return nn.Dense(2, name="head")(x)


class ParameterTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.x, self.model = normal(6, 8), Mixed()
        self.variables = qscale.calibrate(
            Mixed(), Mixed().init(jax.random.key(0), self.x), [self.x]
        )

    def test_labels(self):
        scales = {f"{r}_{e}": "scale" for r in ("weight", "act") for e in ("step", "range")}
        expected = {
            "binary": {"kernel": "binary", "bias": "float"},
            "norm": {"scale": "float", "bias": "float"},
            "learned": {"kernel": "quantized", "bias": "float", **scales},
            "head": {"kernel": "float", "bias": "float"},
        }
        self.assertEqual(optim.labels(self.model, self.variables, self.x, train=True), expected)

    def test_size_and_penalty(self):
        arguments = self.model, self.variables, self.x
        self.assertEqual(optim.model_size(*arguments), (16 + 512, 1 + 16, 16))
        self.assertEqual(optim.size_penalty(*arguments, weights=600, activations=17), 0)
        self.assertEqual(
            optim.size_penalty(*arguments, weights=264, largest_activation=4, strength=2), 20
        )
        self.assertEqual(optim.size_penalty(*arguments, weights=1056, fill=True), 0.25)
        with self.assertRaisesRegex(ValueError, "budget"):
            optim.size_penalty(*arguments)

    def test_the_penalty_drives_widths_down_to_the_budget(self):
        @jax.jit
        def step(params):
            penalty = lambda p: optim.size_penalty(
                self.model, self.variables | {"params": p}, self.x, weights=16 + 256
            )
            return jax.tree.map(
                lambda p, g: p - 0.05 * abs(p) * jnp.sign(g), params, jax.grad(penalty)(params)
            )

        params = self.variables["params"]
        for _ in range(60):
            params = step(params)
        self.assertEqual(
            optim.model_size(self.model, self.variables | {"params": params}, self.x).weights,
            16 + 256,
        )
