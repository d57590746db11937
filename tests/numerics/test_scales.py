"""Scale rules, granularities, estimators and noise, against their formulas."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import qscale
from qscale import Quantizer
from tests import reference
from tests.reference import assert_close, normal, value_and_grads


def gradient(x, quantizer, cotangent=1.0, **options):
    return jax.grad(lambda x: (qscale.fake_quantize(x, quantizer, **options) * cotangent).sum())(
        jnp.asarray(x, jnp.float32)
    )


RANGES = {
    "absmax": lambda x, axis: np.abs(x).max(axis, keepdims=True),
    qscale.Percentile(80): lambda x, axis: np.percentile(np.abs(x), 80, axis, keepdims=True),
    qscale.Sigma(1.5): lambda x, axis: 1.5 * np.sqrt(np.mean(x**2, axis, keepdims=True)),
}


class MeasuredRuleTest(parameterized.TestCase):
    @parameterized.product(rule=list(RANGES), granularity=["axis", "tensor", 32])
    def test_the_largest_code_stands_for_the_rules_range(self, rule, granularity):
        def expected(x):
            scale = RANGES[rule](x, None if granularity == "tensor" else 0) / 7
            return np.stack([reference.round_to("int4", x / scale) * scale, abs(x / scale) < 7.5])

        x = normal(71, 5)  # The last block has 7.
        blocks = [x[:32], x[32:64], x[64:]] if granularity == 32 else [x]
        values, passes = np.concatenate([expected(block) for block in blocks], 1)
        quantizer = Quantizer("int4", scale=rule, granularity=granularity)
        assert_close(qscale.quantize(x, quantizer, axis=0).dequantize(), values)
        np.testing.assert_array_equal(gradient(x, quantizer, axis=0), passes)

    @parameterized.parameters(*RANGES)
    def test_zeros_stay_and_divergence_shows(self, rule):
        x = np.tile(np.linspace(-1, 1, 50, dtype="f"), (5, 1))
        x[0], x[1, 0], x[2, 0], x[3], x[4] = 0, np.inf, np.nan, x[3] * 3e38, x[4] * 1e-30
        y = np.asarray(qscale.fake_quantize(x, Quantizer("int8", scale=rule)))
        np.testing.assert_array_equal(y[0], 0)
        self.assertTrue(np.isnan(y[1:3]).all())
        np.testing.assert_allclose(y[3:, 10], x[3:, 10], rtol=0.02)

    @parameterized.parameters(("int8", "absmax"), ("uint8", "minmax"), ("int8", "minmax"))
    def test_the_range_covers_a_negative_end(self, name, rule):
        y = qscale.fake_quantize(jnp.array([-3.0, 0]), Quantizer(name, scale=rule))
        np.testing.assert_allclose(y, [-3, 0], rtol=1e-6)

    def test_minmax_in_blocks_has_a_zero_point_for_each(self):
        x = normal(3, 39) + 1
        expected = reference.in_blocks(lambda b: reference.fake_quantize(b, "uint4"), x, 32, 1)
        assert_close(qscale.quantize(x, Quantizer("uint4", granularity=32)).dequantize(), expected)

    def test_binary_with_absmean_is_xnor_nets(self):
        x = normal(3, 20) * np.array([[1], [0], [5]], "f")
        y = qscale.fake_quantize(x, Quantizer("binary", scale="absmean"))
        assert_close(y, np.sign(x) * np.abs(x).mean(1, keepdims=True))

    def test_users_can_add_a_rule_and_an_estimator(self):
        @dataclasses.dataclass(frozen=True)
        class First(qscale.ScaleRule):
            def measure(self, x, axes, grid):
                return {"range": x[..., :1]}

        @dataclasses.dataclass(frozen=True)
        class Square(qscale.Estimator):
            def slope(self, x):
                return x * x

        quantizer, x = (
            Quantizer("int4", scale=First(), estimator=Square()),
            jnp.array([14.0, 3.2, 20]),
        )
        assert_close(qscale.fake_quantize(x, quantizer), np.array([14, 4, 14]))
        assert_close(gradient(x, quantizer), x * x)


class EstimatorTest(parameterized.TestCase):
    @parameterized.parameters(
        (Quantizer("int4", scale=1), [7.25, 7.5, -7.4, -8, np.inf], [1, 0, 1, 0, 0]),
        (Quantizer("uint4", scale=0.5), [-0.25, -0.3, 7.7, 7.8], [1, 0, 1, 0]),
        (Quantizer("e4m3", scale=1), [448, 464, 465], [1, 1, 0]),
        (Quantizer("int4", scale=1, estimator="identity"), [0.3, 100], [1, 1]),
        (Quantizer("binary"), [-1, 1, 1.001, 0], [1, 1, 0, 1]),
        (Quantizer("binary", estimator="approx_sign"), [0, 0.25, -1, 2], [2, 1.5, 0, 0]),
        (Quantizer("binary", estimator=qscale.SwishSign(3)), [0, np.inf], [3, 0]),
        (Quantizer("ternary"), [0, 0.1, 9], [1, 1, 1]),
        (Quantizer("mxfp4"), [7.9, 1], [1, 1]),
        (Quantizer("mxfp4", estimator="clipped"), [7.9, 1], [0, 1]),
    )
    def test_slopes(self, quantizer, x, expected):
        np.testing.assert_array_equal(gradient(x, quantizer), expected)

    def test_a_mask_selects_rather_than_multiplies(self):
        np.testing.assert_array_equal(gradient([2, 0.5], "binary", np.array([np.inf, 3])), [0, 3])

    def test_ewgs_leans_the_gradient_by_the_rounding_error(self):
        quantizer = Quantizer("int4", scale=0.5, estimator=qscale.Ewgs(0.4))
        x, g = 2 * normal(50), normal(50, seed=1)
        error = 2 * x - np.rint(2 * x)
        expected = g * (1 + 0.4 * np.sign(g) * error) * (np.abs(np.rint(2 * x)) <= 7)
        assert_close(gradient(x, quantizer, g), expected)

    def test_noise_is_uniform_around_the_rounded_values_and_never_packed(self):
        x, quantizer = normal(64, 64), Quantizer("int4", noise=0.1)
        clean, key = reference.fake_quantize(x, "int4"), jax.random.key(0)
        noise = (qscale.fake_quantize(x, quantizer, key=key) - clean) / (0.1 * np.abs(x).max())
        quantiles = np.quantile(noise, np.linspace(0, 1, 5))
        np.testing.assert_allclose(quantiles, np.linspace(-1, 1, 5), atol=0.05)
        np.testing.assert_array_equal(gradient(x, quantizer, key=key), 1)
        assert_close(qscale.quantize(x, quantizer).dequantize(), clean)


class LearnedRuleTest(parameterized.TestCase):
    def run_rule(self, quantizer, x, **state):
        state = {name: np.asarray(value, "f") for name, value in state.items()}
        function = lambda x, state: qscale.fake_quantize(x, quantizer, state=state)
        y, (dx, dstate) = value_and_grads(function, x, state)
        assert_close(qscale.quantize(x, quantizer, state=state).dequantize(), y, 0)
        return y, dx, dstate, normal(*x.shape, seed=9)

    @parameterized.parameters(("int4", -8, 7), ("uint3", 0, 7), ("int2", -2, 1))
    def test_lsq(self, name, low, high):
        x, step = normal(3, 60), np.array([0.125, 0.3, 0.05], "f")
        x[0, :2] = (high + 0.25) / 8, low / 8
        y, dx, dstate, g = self.run_rule(Quantizer(name, scale=qscale.Lsq()), x, step=step)
        v = x / step[:, None]
        inside, level = (low < v) & (v < high), np.rint(np.clip(v, low, high))
        dstep = (g * (level - v * inside)).sum(1) / np.sqrt(60 * high)
        assert_close((y, dx, dstate), (level * step[:, None], g * inside, {"step": dstep}))

    @parameterized.product(
        (
            {"name": "int2", "low": -2, "high": 1},
            {"name": "int4", "low": -8, "high": 7},
            {"name": "int8", "low": -128, "high": 127},
            {"name": "uint3", "low": 0, "high": 7},
            {"name": "uint8", "low": 0, "high": 255},
        ),
        power=[1, 3],
    )
    def test_lsq_starts_near_the_least_error(self, name, low, high, power):
        x = normal(3, 2000) ** power * np.float32([[1e-20], [1], [1e20]])
        x = x if low else np.maximum(x, 0)
        found = qscale.initial_state(x, Quantizer(name, scale=qscale.Lsq()))["step"]
        for row, step in zip(x.astype(float), np.asarray(found, float)):
            error = lambda s, row=row: ((np.rint(np.clip(row / s, low, high)) * s - row) ** 2).sum()
            least = min(map(error, np.abs(row).max() / high * np.geomspace(0.005, 1.2, 400)))
            self.assertLess(error(step), 1.12 * least)

    @parameterized.parameters(("int4", -8, 7), ("int5", -16, 15), ("int8", -128, 127))
    def test_lsq_pools_batches_near_the_least_error(self, name, low, high):
        x, quantizer = normal(32, 512), Quantizer(name, scale=qscale.Lsq())
        steps = np.asarray(qscale.initial_state(x, quantizer)["step"])
        pooled = steps.max() if quantizer.rule.pools_by_max(quantizer.grid) else steps.mean()
        error = lambda s: ((np.rint(np.clip(x / s, low, high)) * s - x) ** 2).sum()
        least = min(map(error, np.abs(x).max() / high * np.geomspace(0.1, 1.2, 100)))
        self.assertLess(error(pooled), 1.12 * least)

    def test_a_step_driven_through_zero_still_works(self):
        quantizer, x = Quantizer("int4", scale=qscale.Lsq()), normal(1, 40)
        forth, back, stuck = (self.run_rule(quantizer, x, step=[s]) for s in (0.2, -0.2, 0))
        assert_close((back[0], -back[2]["step"]), (forth[0], forth[2]["step"]))
        self.assertTrue(np.isfinite(stuck[0]).all())
        self.assertBetween(abs(stuck[2]["step"][0]), 1e-3, 1e3)

    def test_pact(self):
        x = np.append(2 * normal(60), np.float32([1.5, 0]))
        y, dx, dstate, g = self.run_rule(Quantizer("uint3", scale=qscale.Pact()), x, clip=1.5)
        expected = 1.5 / 7 * np.rint(np.clip(x, 0, 1.5) * 7 / 1.5)
        dclip = {"clip": g[x >= 1.5].sum()}
        assert_close((y, dx, dstate), (expected, g * ((x >= 0) & (x < 1.5)), dclip))

    @parameterized.parameters(("int8", -1.3, False), ("uint8", 0, False), ("int8", -1.3, True))
    def test_step_and_range(self, name, low, power_of_two):
        quantizer = Quantizer(name, scale=qscale.StepAndRange(power_of_two=power_of_two))
        x, step = normal(80), 0.25 if power_of_two else 0.21
        y, dx, dstate, g = self.run_rule(quantizer, x, step=0.21, range=1.3)
        v = np.clip(x, low, 1.3) / step
        beyond = (x > 1.3) - (x < low) * (1.0 if low else 0.0)
        expected = {"step": (g * (np.rint(v) - v)).sum(), "range": (g * beyond).sum()}
        assert_close((y, dx, dstate), (step * np.rint(v), g * ((x >= low) & (x <= 1.3)), expected))

    @parameterized.parameters((7.4, 4), (7.6, 5), (15, 5), (0.1, 2), (1e4, 8))
    def test_step_and_range_counts_bits(self, ratio, bits):
        quantizer = Quantizer("int8", scale=qscale.StepAndRange())
        state = {"step": jnp.float32(1), "range": jnp.float32(ratio)}
        self.assertEqual(quantizer.rule.bits(state, quantizer.grid), bits)

    @parameterized.product(
        rule=[qscale.Ema(), qscale.Lsq(), qscale.Pact(), qscale.StepAndRange()], row=[0, np.nan]
    )
    def test_a_state_started_on_zeros_gives_zeros_and_hides_no_nan(self, rule, row):
        quantizer, x = Quantizer("uint4", scale=rule, granularity="tensor"), np.zeros((2, 8), "f")
        state = qscale.initial_state(x, quantizer)
        x[1, 0] = row
        y, dx, dstate, _ = self.run_rule(quantizer, x, **state) if row == 0 else [None] * 4
        y = qscale.fake_quantize(x, quantizer, state=state)
        np.testing.assert_array_equal(y, np.repeat([[0], [row]], 8, 1))
        self.assertTrue(all(np.isfinite(g).all() for g in jax.tree.leaves((dx, dstate))))
