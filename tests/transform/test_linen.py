import collections
import copy
import functools
import pickle
import re
import subprocess
import sys
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import qscale
from qscale import Quantizer, quantize_model
from tests import models
from tests.models import KEY, Block, Net, assert_close, block, dense, exact, init, int8, run

X = models.normal(4, 8)
JitBlock = nn.jit(Block)


class Pair(nn.Module):
    block: Any

    @nn.compact
    def __call__(self, x):
        return self.block(name="second")(self.block(name="first")(x))


def net(params, x, first=int8, second=int8, head=int8):
    x = block(params["blocks_1"], block(params["blocks_0"], x, first), second)
    return dense(params["head"], x, head)


class LayersTest(parameterized.TestCase):
    @parameterized.parameters(
        ("Dense", (5,), (4, 8)),
        ("DenseGeneral", ((2, 3), (1, 2)), (4, 3, 8)),
        ("Conv", (5, (3, 3)), (2, 4, 4, 3)),
        ("ConvTranspose", (5, (3,), (2,)), (2, 4, 3)),
        ("Einsum", ((8, 2, 3), "ab,bcd->acd"), (4, 8)),
    )
    def test_a_layer_is_its_quantized_twin_in_both_passes(self, name, args, shape):
        x, stock = models.normal(*shape), getattr(nn, name)(*args)
        twin = getattr(qscale, f"Quant{name}")(*args, config="w8a8")
        variables = init(stock, x)
        step = lambda m: jax.jit(jax.value_and_grad(lambda v: (m.apply(v, x) ** 2).sum()))
        ours, expected = step(quantize_model(stock, "w8a8")), step(twin)
        jax.tree.map(np.testing.assert_array_equal, ours(variables), expected(variables))

    def test_compiles_to_the_program_of_the_model_written_with_quant_dense(self):
        def operations(layer, wrap):
            model = wrap(nn.Sequential([layer(8), nn.relu, layer(8)]))
            step = jax.jit(jax.grad(lambda v, x: model.apply(v, x).sum()))
            text = step.lower(init(model, X), X).compile().as_text()
            return collections.Counter(re.findall(r" = (\w+\[[\d,]*\])\S* ([\w-]+)\(", text))

        written = operations(functools.partial(qscale.QuantDense, config="w8a8"), lambda m: m)
        self.assertGreater(len(written), 20)
        self.assertEqual(operations(nn.Dense, lambda m: quantize_model(m, "w8a8")), written)

    def test_a_layer_is_quantized_whatever_its_input_is(self):
        class Model(nn.Module):
            layer: Any

            @nn.compact
            def __call__(self, x):
                learned = self.param("prototypes", nn.initializers.ones, (4, 8))
                inputs = learned, jnp.tri(4, 8), jax.nn.one_hot(x.argmax(1), 8)
                return [x @ self.layer(8, name=f"_{i}")(y).T for i, y in enumerate(inputs)]

        model, written = Model(nn.Dense), Model(functools.partial(qscale.QuantDense, config="w4a4"))
        variables, model = init(model, X), quantize_model(model, "w4a4")
        for each in (variables, qscale.pack(model, variables, X)):
            jax.tree.map(assert_close, run(model, each, X), run(written, variables, X))

    def test_init_gives_the_float_models_variables(self):
        ours = quantize_model(Net(), "w8a8g8").init(KEY, X)
        jax.tree.map(np.testing.assert_array_equal, ours, Net().init(KEY, X))

    def test_attention_projections(self):
        model, x = nn.MultiHeadDotProductAttention(2), models.normal(2, 3, 8)
        params = init(model, x)["params"]
        rounded = {
            name: p | {"kernel": int8(p["kernel"], (0, 1) if name == "out" else 0)}
            for name, p in params.items()
        }
        ours = run(quantize_model(model, "w8"), {"params": params}, x)
        assert_close(ours, run(model, {"params": rounded}, x))

    def test_unit_modules_and_quantized_layers_take_the_new_config(self):
        def make(config):
            layers = qscale.unit.MLP(config=config), qscale.QuantDense(3, config=config)
            return nn.Sequential([*layers, qscale.unit.Readout(2, config=config)])

        variables = init(make(None), X)
        ours = run(quantize_model(make("binary"), "w8"), variables, X)
        np.testing.assert_array_equal(ours, run(make("w8"), variables, X))

    @parameterized.parameters(nn.Embed, qscale.unit.Embed)
    def test_only_an_override_quantizes_a_table(self, layer):
        model, ids = nn.Sequential([layer(11, 8)]), np.arange(5)
        variables = init(model, ids)
        table = variables["params"]["layers_0"]["embedding"][:5]
        with self.assertRaisesRegex(ValueError, "nothing.*Only an override quantizes a table"):
            run(quantize_model(model, "w8"), variables, ids)
        overridden = quantize_model(model, None, overrides={"layers_0": "w8"})
        assert_close(run(overridden, variables, ids), int8(table, 1))

    def test_axis_name_gives_each_device_its_own_rounding(self):
        config = {"weight": Quantizer("int4", rounding="stochastic")}
        model = quantize_model(Block(), config, axis_name="devices")
        variables = init(model, X)
        apply = jax.pmap(lambda x: model.apply(variables, x, rngs={"quant": KEY}), "devices")
        self.assertLen({y.tobytes() for y in np.asarray(apply(np.stack([X] * 4)))}, 4)


class WaysInTest(parameterized.TestCase):
    def setUp(self):
        self.variables = init(Net(), X)
        self.params = self.variables["params"]
        self.model = quantize_model(Net(), "w8", overrides={"blocks_1": None})
        self.encoded = block(self.params["blocks_1"], block(self.params["blocks_0"], X), exact)

    @parameterized.named_parameters(
        ("name", "encode"),
        ("function_of_the_float_class", Net.encode),
        ("any_function", lambda m, x: m.blocks[1](m.blocks[0](x))),
    )
    def test_method(self, method):
        assert_close(run(self.model, self.variables, X, method=method), self.encoded)

    def test_bind_and_unbind(self):
        bound = self.model.bind(self.variables)
        assert_close(bound.encode(X), self.encoded)
        first, second = self.model.bind(self.variables).blocks
        assert_close(second(first(X)), self.encoded)
        for layer, quantize in ((first, int8), (second, exact)):
            layer, variables = layer.unbind()
            assert_close(layer.apply(variables, X), block(variables["params"], X, quantize))

    def test_the_float_classs_function_under_nn_apply(self):
        model, variables = quantize_model(Rewritten(3), "w8"), init(Rewritten(3), X)
        expected = X @ int8(variables["params"]["kernel"])
        assert_close(nn.apply(Rewritten.__call__, model)(variables, X), expected)
        assert_close(nn.apply(Net.encode, self.model)(self.variables, X), self.encoded)

    def test_a_submodule_that_is_a_field(self):
        plain = nn.Sequential([Block(), Block()])
        model, params = quantize_model(plain, "w8", overrides={"layers_1": None}), init(plain, X)
        for name, layer, quantize in zip(("layers_0", "layers_1"), model.layers, (int8, exact)):
            own = params["params"][name]
            assert_close(layer.apply({"params": own}, X), block(own, X, quantize))

    def test_dropout_and_statistics_are_the_float_models(self):
        plain = nn.Sequential(
            [nn.Dense(8), nn.BatchNorm(False), nn.Dropout(0.5, deterministic=False)]
        )
        variables, rngs = plain.init(KEY, X), {"dropout": KEY}
        model = quantize_model(plain, {"weight": "int16"})
        expected = plain.apply(variables, X, rngs=rngs, mutable="batch_stats")
        jax.tree.map(
            functools.partial(assert_close, tolerance=1e-3),
            model.apply(variables, X, rngs=rngs, mutable="batch_stats"),
            expected,
        )
        bound = model.bind(variables, rngs=rngs, mutable="batch_stats")
        assert_close(bound(X), expected[0], 1e-3)
        statistics = bound.variables["batch_stats"]["layers_1"]["mean"]
        assert_close(statistics, expected[1]["batch_stats"]["layers_1"]["mean"], 1e-3)

    def test_an_interceptor_sees_a_model_that_has_been_traced(self):
        def doubling(call, args, keywords, context):
            result = call(*args, **keywords)
            return (
                2 * result
                if (context.module.name, context.method_name) == ("head", "__call__")
                else result
            )

        before = self.model.apply(self.variables, X)
        with nn.intercept_methods(doubling):
            assert_close(self.model.apply(self.variables, X), 2 * before)

    def test_a_second_call_traces_nothing(self):
        calls = []

        class Counted(nn.Module):
            @nn.compact
            def __call__(self, x):
                calls.append(None)
                return nn.Dense(3)(x)

        variables = init(Counted(), X)
        calls.clear()
        for _ in range(3):
            quantize_model(Counted(), "w8a8").apply(variables, X)
        self.assertLen(calls, 1)

    def test_inside_a_float_model(self):
        outer = nn.Sequential([self.model, nn.Dense(2)])
        params = init(outer, X)["params"]
        expected = dense(params["layers_1"], net(params["layers_0"], X, second=exact), exact)
        assert_close(run(outer, {"params": params}, X), expected)

    def test_made_inside_a_compact_method(self):
        class Outer(nn.Module):
            @nn.compact
            def __call__(self, x):
                x = quantize_model(Block(), "w8")(x)
                return Block()(x)

        params = init(Outer(), X)["params"]
        expected = block(params["Block_1"], block(params["Block_0"], X), exact)
        assert_close(run(Outer(), {"params": params}, X), expected)

    def test_is_a_value_like_any_module(self):
        again = quantize_model(Net(), "w8", overrides={"blocks_1": None})
        for other in (again, pickle.loads(pickle.dumps(self.model)), copy.deepcopy(self.model)):
            self.assertEqual((other, hash(other)), (self.model, hash(self.model)))
        self.assertIsInstance(self.model, Net)
        self.assertNotEqual(self.model, Net())
        self.assertEqual(quantize_model(self.model, "w4"), quantize_model(Net(), "w4"))

    def test_mutable_results_have_plain_keys(self):
        _, changed = self.model.apply(self.variables, X, mutable=True)
        self.assertEqual({type(key) for key in changed["params"]["head"]}, {str})

    def test_importing_qscale_does_not_import_nnx(self):
        code = "import sys, qscale; qscale.benchmark.compare; sys.exit('flax.nnx' in sys.modules)"
        subprocess.run([sys.executable, "-c", code], check=True)


class StructureTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("remat", nn.remat(Block)), ("jit", JitBlock), ("checkpoint", qscale.checkpoint(Block))
    )
    def test_an_override_tells_two_lifted_blocks_apart(self, lifted):
        params = init(Pair(lifted), X)["params"]
        model = quantize_model(Pair(lifted), "w8", overrides={"second": None})
        expected = block(params["second"], block(params["first"], X), exact)
        assert_close(run(model, {"params": params}, X), expected)
        assert_close(jax.jit(lambda p: model.bind({"params": p})(X))(params), expected)
        assert_close(run(nn.Sequential([model]), {"params": {"layers_0": params}}, X), expected)

    def test_scan(self):
        model = models.Scanned(nn.remat(models.Step))
        params, expected = init(model, X)["params"], X
        for i in range(3):
            expected = block(jax.tree.map(lambda p, i=i: p[i], params["layers"]["block"]), expected)
        assert_close(run(quantize_model(model, "w8"), {"params": params}, X), expected)

    def test_a_shared_module_has_the_path_of_its_parameters(self):
        shared = nn.Dense(8)
        model = nn.Sequential([shared, Block(), shared])
        params = init(model, X)["params"]
        first = functools.partial(dense, params["layers_0"])
        ours = run(quantize_model(model, None, overrides={"layers_0": "w8"}), {"params": params}, X)
        assert_close(ours, first(block(params["layers_1"], first(X), exact)))

    @parameterized.product(quantized_first=(False, True), helper=(False, True))
    def test_twins_that_share_jitted_code_keep_their_own_numerics(self, quantized_first, helper):
        lifted, function = nn.jit(Block), jax.jit(lambda p, x: Block().apply({"params": p}, x))

        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                if helper:
                    return function(self.param("own", lambda k: Block().init(k, X)["params"]), x)
                return lifted(name="own")(x)

        variables = init(Model(), X)
        runs = [(Model(), exact), (quantize_model(Model(), "w8"), int8)]
        for model, quantize in 2 * (runs[::-1] if quantized_first else runs):
            assert_close(model.apply(variables, X), block(variables["params"]["own"], X, quantize))


class OverridesTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"head": None}, (int8, int8, exact)),
        ({"blocks_0": None}, (exact, int8, int8)),
        ({"*Dense_0": None}, (exact, exact, int8)),
        ({"blocks_1/Dense_0": "w8", "blocks_*": None}, (exact, int8, int8)),
        ({"*": None, "head": "w8"}, (exact, exact, exact)),
    )
    def test_patterns(self, overrides, quantizers):
        variables = init(Net(), X)
        ours = run(quantize_model(Net(), "w8", overrides=overrides), variables, X)
        assert_close(ours, net(variables["params"], X, *quantizers))

    @parameterized.parameters("haed", "Dense_0", "head/kernal", "Head")
    def test_a_pattern_that_matches_nothing_is_an_error(self, pattern):
        model = quantize_model(Net(), "w8", overrides={pattern: None})
        variables = init(Net(), X)
        for use in (
            lambda: init(model, X),
            lambda: model.apply(variables, X),
            lambda: model.bind(variables)(X),
        ):
            with self.assertRaisesRegex(ValueError, f"'{pattern}' matches no module.*'head'"):
                use()

    @parameterized.parameters(
        (Net, "w8", {}, TypeError, "the class Net"),
        (Net(), "w9", {}, ValueError, "Unknown preset 'w9'"),
        (Net(), "w8", {"overrides": ["head"]}, TypeError, "map patterns to configs"),
        (Net(), "w8", {"overrides": {"head": "w9"}}, ValueError, "Unknown preset 'w9'"),
        (Net(), "w8", {"rngs": 0}, ValueError, "rngs is for NNX"),
    )
    def test_bad_arguments(self, model, config, keywords, error, message):
        with self.assertRaisesRegex(error, message):
            quantize_model(model, config, **keywords)


class Doubled(nn.Dense):
    mask: str = "a field of its own"

    def __call__(self, x):
        return 2 * super().__call__(inputs=x)


class Rewritten(nn.Dense):
    @nn.compact
    def __call__(self, x):
        return x @ self.param("kernel", self.kernel_init, (x.shape[-1], self.features))


class Centred(nn.Dense):
    def param(self, name, *args):
        value = super().param(name, *args)
        return value - value.mean()


class SubclassTest(parameterized.TestCase):
    def test_one_that_calls_super_is_quantized(self):
        variables = init(Doubled(3), X)
        ours = run(quantize_model(Doubled(3), "w8"), variables, X)
        assert_close(ours, 2 * dense(variables["params"], X))

    @parameterized.parameters(
        (Rewritten(3), lambda p: X @ int8(p["kernel"])),
        (Centred(3), lambda p: dense({name: x - x.mean() for name, x in p.items()}, X)),
        (nn.Dense(3, dot_general=functools.partial(jax.lax.dot_general)), lambda p: dense(p, X)),
    )
    def test_so_is_one_that_multiplies_in_its_own_way(self, layer, expected):
        model = nn.Sequential([layer])
        variables = init(model, X)
        ours = quantize_model(model, "w8").apply(variables, X)
        assert_close(ours, expected(variables["params"]["layers_0"]))
        kept = quantize_model(model, "w8", overrides={"layers_0": None})
        assert_close(kept.apply(variables, X), model.apply(variables, X), 1e-6)
        self.assertLen(qscale.summary(kept, variables, X).float_products, 1)


class CalibrateTest(parameterized.TestCase):
    def test_a_float_checkpoint_needs_only_calibrate(self):
        config = {"weight": "int8", "act": Quantizer("int8", scale=qscale.Ema())}
        model = quantize_model(Pair(JitBlock), config, overrides={"second": None})
        variables = init(Pair(JitBlock), X)
        with self.assertRaisesRegex(ValueError, "/first/Dense_0.*qscale.calibrate"):
            model.apply(variables, X)
        calibrated = qscale.calibrate(model, variables, iter([X, (3 * X,), X]))
        jax.tree.map(np.testing.assert_array_equal, calibrated["params"], variables["params"])
        largest = np.abs(3 * X).max()
        self.assertEqual(calibrated["quant"], {"first": {"Dense_0": {"act_range": largest}}})
        params, step = variables["params"], largest / 127
        expected = block(params["second"], block(params["first"], np.round(X / step) * step), exact)
        assert_close(run(model, calibrated, X), expected)

    @parameterized.parameters(
        ((X,), "one array"), (([],), "no batches"), ((), "iterable of batches")
    )
    def test_bad_batches(self, arguments, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            qscale.calibrate(Block(), init(Block(), X), *arguments)
