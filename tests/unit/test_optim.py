import flax.linen as nn
import jax
import numpy as np
import optax
from absl.testing import parameterized
from flax import serialization, traverse_util

from qscale import unit
from tests.unit.helpers import assert_close, normal

# Each parameter's shape and factor, at depth 4 with the blocks "layer_*".
MODEL = {
    "embed/embedding": ((100, 16), 1 / 4),
    "stem/kernel": ((3, 3, 4, 8), 1 / 6),
    "layer_0/mlp/up/kernel": ((64, 4), 1 / 8 / 2),
    "layer_0/mlp/up/bias": ((4,), 1 / 2),
    "layer_1/conv/kernel": ((3, 12, 4), 1 / 6 / 2),
    "norm/scale": ((16,), 1),
    "head/readout": ((16, 8), 1),
}
DEPTH = dict(depth=4, blocks="layer_*")


def params_and_factors(model):
    params = {name: normal(*shape) for name, (shape, _) in model.items()}
    factors = {name: np.full(*entry) for name, entry in model.items()}
    return [traverse_util.unflatten_dict(tree, "/") for tree in (params, factors)]


def step(optimizer, params, state=None):
    """How far a gradient of ones lowers each parameter, for which Adam's own update is 1."""
    state = optimizer.init(params) if state is None else state
    updates, state = jax.jit(optimizer.update)(jax.tree.map(lambda x: x**0, params), state, params)
    return jax.tree.map(lambda x: -np.asarray(x), updates), state


def times(factor, tree):
    return jax.tree.map(lambda x: factor * x, tree)


class AdamWTest(parameterized.TestCase):
    def test_each_parameter_gets_its_factor_with_or_without_the_collection_s_name(self):
        params, factors = params_and_factors(MODEL)
        optimizer = unit.adamw(2.0, **DEPTH)
        assert_close(step(optimizer, params)[0], times(2, factors), 1e-4)
        assert_close(step(optimizer, {"params": params})[0]["params"], times(2, factors), 1e-4)

    def test_factors_outlast_a_schedule_and_a_restored_checkpoint(self):
        params, factors = params_and_factors(MODEL)
        make = lambda: unit.adamw(2.0, schedule=optax.linear_schedule(1, 0, 4), **DEPTH)
        saved = serialization.to_bytes((params, step(make(), params)[1]))
        params, state = serialization.from_bytes((params, make().init(params)), saved)
        assert_close(step(make(), params, state)[0], times(2 * 0.75, factors), 1e-4)

    def test_sharded_and_boxed_parameters_keep_their_factors(self):
        params, factors = params_and_factors(MODEL)
        mesh = jax.make_mesh((4,), ("model",), (jax.sharding.AxisType.Auto,))
        names = lambda x: (None,) * (x.ndim - 1) + ("model",)
        boxed = jax.tree.map(lambda x: nn.Partitioned(x, names(x)), params)
        boxed = jax.device_put(boxed, nn.get_sharding(boxed, mesh))
        got = step(unit.adamw(1.0, **DEPTH), boxed)[0]
        assert_close(jax.tree.leaves(got), jax.tree.leaves(factors), 1e-4)

    def test_scanned_blocks_get_one_layer_s_fan_in_unasked(self):
        def body(module, x, index):
            x = unit.TransformerLayer(2, index, 4, name="layer")(x)
            return unit.Dense(16)(x), None

        class Stack(nn.Module):
            @nn.compact
            def __call__(self, x):
                scan = nn.scan(body, variable_axes={"params": 0}, split_rngs={"params": True})
                return scan(self, x, np.arange(4))[0]

        shapes = jax.eval_shape(Stack().init, jax.random.key(0), normal(3, 16))
        params = jax.tree.map(lambda x: normal(*x.shape), shapes)
        got = jax.tree.leaves(step(unit.adamw(1.0, depth=4, blocks="*"), params)[0])
        assert_close([x.mean() for x in got], [1 / 8] * 3 + [1 / 16] + [1 / 8] * 2, 1e-4)

    def test_a_scan_with_flaxs_own_name_is_a_stack(self):
        params, factors = params_and_factors({"ScanLayer_0/up/kernel": ((4, 16, 2), 1 / 4)})
        assert_close(step(unit.adamw(1.0), params)[0], factors, 1e-4)

    def test_stacked_tells_a_stack_from_a_convolution(self):
        model = {"layers/a/kernel": ((4, 16, 2), 1 / 8), "layers/b/kernel": ((4, 3, 3, 2), 1 / 6)}
        params, factors = params_and_factors(model)
        make = lambda **options: unit.adamw(1.0, depth=4, blocks="layers", **options)
        assert_close(step(make(stacked="layers"), params)[0], factors, 1e-4)
        assert_close(step(make(stacked=[]), params)[0], times(1 / 2, factors), 1e-4)
        with self.assertRaisesRegex(ValueError, "layers/a/kernel .* stacked by nn.scan"):
            make().init(params)

    @parameterized.parameters(0.0, 8.0)
    def test_weight_decay_follows_the_schedule_but_not_the_rate(self, rate):
        params, factors = params_and_factors(MODEL)
        mask = jax.tree.map(lambda x: x.ndim > 1, params)
        optimizer = unit.adamw(rate, schedule=lambda _: 0.5, weight_decay=0.25, mask=mask, **DEPTH)
        want = jax.tree.map(lambda w, f, m: 0.5 * (rate * f + 0.25 * w * m), params, factors, mask)
        assert_close(step(optimizer, params)[0], want, 1e-4)

    def test_it_is_optax_s_adamw_at_the_leaf_s_rate(self):
        options = dict(b1=0.8, b2=0.9, eps=0.1)
        ours = unit.adamw(2.0, weight_decay=0.1, **options)
        theirs = optax.adamw(2.0 / 4, weight_decay=0.1 / (2.0 / 4), **options)

        def train(optimizer):
            params = {"kernel": normal(16, 2)}
            state = optimizer.init(params)
            for seed in range(3):
                updates, state = optimizer.update(
                    {"kernel": normal(16, 2, seed=seed)}, state, params
                )
                params = optax.apply_updates(params, updates)
            return params

        assert_close(*jax.jit(lambda: (train(ours), train(theirs)))())

    def test_it_works_on_a_part_of_the_parameters(self):
        params, factors = params_and_factors(MODEL)
        labels = {name: "frozen" if name.startswith("layer") else "unit" for name in params}
        parts = {"frozen": optax.set_to_zero(), "unit": unit.adamw(1.0, **DEPTH)}
        assert_close(step(optax.partition(parts, labels), params)[0]["stem"], factors["stem"], 1e-4)

    @parameterized.parameters(
        (dict(depth=4), "depth and blocks go together"),
        (dict(blocks="layer_*"), "depth and blocks go together"),
        (dict(depth=0, blocks="layer_*"), "depth must be a positive number, got 0"),
        (dict(depth=4, blocks="layers_*"), r"'layers_\*' matches none .*layer_0/mlp/up"),
        (dict(stacked="layer_0"), "too few axes for a stack"),
    )
    def test_a_wrong_argument_is_named(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            unit.adamw(1.0, **options).init(params_and_factors(MODEL)[0])

    def test_a_schedule_for_the_rate_is_sent_to_its_own_argument(self):
        with self.assertRaisesRegex(TypeError, "peak rate.*schedule="):
            unit.adamw(optax.constant_schedule(1.0))
