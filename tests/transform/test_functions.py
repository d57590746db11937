"""`quantize_fn`: which products are quantized, and through which views."""

import functools
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax
from jax.extend.core import Primitive

import qscale
from qscale import QArray, Quantizer, quantize_fn
from tests.models import KEY, assert_close, int8, normal

X = normal(4, 8)
W = normal(8, 6, seed=1)


def linear(params, x):
    return x @ params["w"]


def pack(function, params, *inputs):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return qscale.pack(function, params, *inputs)


# A parameter's shape, the axes that its uses contract, and a function of it and X.
VIEWS = {
    "left": ((6, 8), 1, lambda w, x: jax.vmap(lambda row: w @ row)(x)),
    "transposed": ((6, 8), 1, lambda w, x: x @ w.T),
    "heads": ((8, 12), 0, lambda w, x: jnp.einsum("bd,dhk->bhk", x, w.reshape(8, 3, 4))),
    "merged_rows": ((2, 4, 6), (0, 1), lambda w, x: x @ w.reshape(8, 6)),
    "split_rows": (
        (8, 6),
        0,
        lambda w, x: jnp.einsum("bhk,hkf", x.reshape(4, 2, 4), w.reshape(2, 4, 6)),
    ),
    "reordered_rows": ((2, 4, 6), (0, 1), lambda w, x: x @ w.swapaxes(0, 1).reshape(8, 6)),
    "flipped": ((8, 6), 0, lambda w, x: x @ w[::-1, ::-1]),
    "fused": (
        (8, 12),
        0,
        lambda w, x: sum(i * x @ part for i, part in enumerate(jnp.split(w, 3, 1))),
    ),
    "cut_rows": ((16, 6), 0, lambda w, x: x @ w[:8] + jnp.sin(x) @ w[8:]),
    "indexed_layers": ((3, 8, 8), 1, lambda w, x: jnp.tanh(x @ w[0]) @ w[2]),
    "unstacked": ((3, 8, 8), 1, lambda w, x: functools.reduce(jnp.matmul, jnp.unstack(w), x)),
    "counted_layers": ((3, 8, 8), 1, lambda w, x: lax.fori_loop(0, 3, lambda i, x: x @ w[i], x)),
    "later_axis": (
        (8, 3, 8),
        0,
        lambda w, x: lax.scan(lambda x, w: (x @ w, None), x, w.swapaxes(0, 1))[0],
    ),
    "experts": ((4, 8, 6), 1, lambda w, x: jnp.einsum("ed,edf->ef", x, w)),
    "gathered": (
        (3, 8, 6),
        1,
        lambda w, x: jnp.einsum("td,tdf->tf", x, jnp.take(w, x.argmax(1) % 3, 0)),
    ),
    "summed": ((3, 8, 6), (0, 1), lambda w, x: jnp.einsum("bd,edf->bf", x, w)),
    "broadcast": (
        (8, 6),
        0,
        lambda w, x: jnp.einsum("bd,bdf->bf", x, jnp.broadcast_to(w, (4, 8, 6))),
    ),
}


@parameterized.named_parameters((name, *case) for name, case in VIEWS.items())
class ViewTest(parameterized.TestCase):
    def test_the_whole_parameter_is_quantized_and_then_viewed(self, shape, axes, function):
        w, quantized = jnp.asarray(normal(*shape, seed=2)), quantize_fn(function, "w8")
        loss = lambda f: jax.jit(jax.value_and_grad(lambda w, x: jnp.sin(f(w, x)).sum(), (0, 1)))
        expected = loss(function)(jnp.asarray(int8(w, axes)), X)
        jax.tree.map(
            functools.partial(assert_close, tolerance=2e-4), loss(quantized)(w, X), expected
        )

    def test_packed_codes_give_the_same(self, shape, axes, function):
        w = jnp.asarray(normal(*shape, seed=2))
        roles = (
            Quantizer("uint4", granularity=4),
            Quantizer("ternary", granularity="tensor"),
            Quantizer("int4", scale=qscale.Lsq()),
        )
        for role in roles:
            with self.subTest(str(role)):
                act = Quantizer("int8", scale=qscale.Ema()) if role.rule.collection else None
                quantized = quantize_fn(function, {"weight": role, "act": act})
                params = qscale.calibrate(quantized, w, [X]) if act else w
                packed = pack(quantized, params, X)
                self.assertEqual((packed.value if act else packed).shape, shape)
                self.assertIsInstance(packed.value if act else packed, QArray)
                assert_close(quantized(packed, X), quantized(params, X), 1e-4)


class RulesTest(parameterized.TestCase):
    def test_a_computed_kernel_is_quantized_at_each_use_and_not_packed(self):
        params = {"w": W, "a": normal(8, 2), "b": normal(2, 6)}
        function = quantize_fn(lambda p, x: x @ (p["w"] + p["a"] @ p["b"]), "w8")
        assert_close(function(params, X), X @ int8(W + params["a"] @ params["b"]))
        with self.assertWarnsRegex(UserWarning, "/w stays in float.*computed"):
            self.assertIs(qscale.pack(function, params, X)["w"], W)

    def test_adapters_may_come_as_data(self):
        function = quantize_fn(lambda w, a, b, x: x @ (w + a @ b), "w8")
        a, b = normal(8, 2), normal(2, 6)
        assert_close(function(W, a, b, X), X @ int8(W + a @ b))

    def test_a_gain_is_no_kernel_at_a_batch_of_one(self):
        def function(p, x):
            q = (x @ p["w"]).reshape(-1, 2, 3) * p["gain"]
            return jnp.einsum("bhd,bgd->bhg", jnp.sin(q), q + p["gain"])

        params = {"w": W, "gain": normal(2, 3)}
        ours = quantize_fn(function, {"weight": "binary"})(params, X[:1])
        assert_close(ours, function(params | {"w": np.sign(W)}, X[:1]))

    def test_an_input_may_be_integers(self):
        pixels = np.uint8(np.abs(X) * 50)
        assert_close(quantize_fn(linear, "w8")({"w": W}, pixels), pixels @ int8(W))

    def test_an_override_leaves_a_kernels_other_reads_in_float(self):
        decayed = lambda p, x: (x @ p["w"], 0.9 * p["w"])
        y, updated = quantize_fn(decayed, None, overrides={"w": "w8"})({"w": W}, X)
        assert_close(y, X @ int8(W))
        assert_close(updated, 0.9 * W, 1e-6)

    def test_the_largest_parameters_override_governs(self):
        params, scaled = {"w": W, "gain": normal(1, 6)}, lambda p, x: x @ (p["gain"] * p["w"])
        ours = quantize_fn(scaled, "w4", overrides={"w": "w8"})(params, X)
        assert_close(ours, X @ int8(params["gain"] * W))

    def test_learned_queries_are_data(self):
        def pool(p, x):
            scores = jax.nn.softmax((p["queries"] @ p["w"]) @ x[:, :6].T)
            return scores @ x

        params = {"queries": normal(3, 8), "w": W}
        assert_close(quantize_fn(pool, "w8")(params, X), pool(params | {"w": int8(W)}, X))

    def test_a_table_follows_an_override_in_every_use_and_is_packed_once(self):
        def tied(p, ids):
            return jnp.tanh(p["table"][ids] @ p["w"]) @ p["table"][:, :6].T + p["table"][0, 0]

        params, ids = {"table": jnp.asarray(normal(11, 8)), "w": W}, np.array([3, 0, 7])
        assert_close(quantize_fn(tied, "w8")(params, ids), tied(params | {"w": int8(W)}, ids))
        function = quantize_fn(tied, "w8", overrides={"table": "w8"})
        expected = tied({"table": int8(params["table"], 1), "w": int8(W)}, ids)
        assert_close(function(params, ids), expected)
        packed = pack(function, params, ids)
        self.assertIsInstance(packed["table"], QArray)
        assert_close(function(packed, ids), expected)

    @parameterized.named_parameters(
        ("vector", (8,), 0, lambda v, x: x @ v),
        ("gain", (8,), 0, lambda v, x: x * v),
        ("outer", (2, 3), (), lambda v, x: jnp.tensordot(x, v, 0)),
        ("constant", (4, 3), 0, lambda v, x: x[:, :3] + jnp.tri(4) @ v),
        ("one_hot", (8, 3), 0, lambda v, x: jax.nn.one_hot(x.argmax(1), 8) @ v),
    )
    def test_what_only_an_override_that_names_it_quantizes(self, shape, axes, use):
        params = {"block": {"v": normal(*shape, seed=3), "w": W}}
        function = lambda p, x: (use(p["block"]["v"], x), x @ p["block"]["w"])
        v = params["block"]["v"]
        assert_close(quantize_fn(function, "w4")(params, X)[0], use(v, X), 1e-6)
        named = quantize_fn(function, None, overrides={"block/v": {"weight": "binary"}})
        assert_close(named(params, X)[0], use(np.sign(v), X), 1e-6)

    def test_an_override_on_a_block_leaves_its_vectors(self):
        params = {"block": {"gain": normal(8), "w": W}}
        function = lambda p, x: (x * p["block"]["gain"]) @ p["block"]["w"]
        for pattern in ("block", "*", "bl*"):
            ours = quantize_fn(function, None, overrides={pattern: "w8"})(params, X)
            assert_close(ours, (X * params["block"]["gain"]) @ int8(W))

    def test_the_bias_role_finds_the_bias(self):
        params = {"w": W, "b": normal(6), "positions": normal(4, 6)}
        function = quantize_fn(
            lambda p, x: x @ p["w"] + p["b"] + p["positions"], {"bias": "binary"}
        )
        assert_close(function(params, X), X @ W + np.sign(params["b"]) + params["positions"])

    def test_zeros_that_pad_a_convolution_stay_zero_in_binary(self):
        numbers = "NWC", "WIO", "NWC"
        pad = lambda x: jnp.pad(x, ((0, 0), (2, 0), (0, 0)))
        convolve = lambda w, x: lax.conv_general_dilated(
            pad(x), w, (1,), "VALID", None, None, numbers
        )
        w, x = normal(3, 4, 2), normal(2, 5, 4, seed=1)
        assert_close(quantize_fn(convolve, "binary")(w, x), convolve(np.sign(w), np.sign(x)))

    def test_a_mask_keeps_its_zeros_in_binary(self):
        mask = np.float32(normal(8, 6, seed=5) > 0)
        ours = quantize_fn(lambda w, x: x @ (w * mask), {"weight": "binary"})(W, X)
        assert_close(ours, X @ (np.sign(W) * mask))

    def test_a_direct_call_keeps_its_config(self):
        def function(p, x):
            return qscale.einsum("bi,io->bo", x, p["w"], config="w8") + x @ p["w2"]

        ours = quantize_fn(function, {"weight": "binary"})({"w": W, "w2": 2 * W}, X)
        assert_close(ours, X @ int8(W) + X @ np.sign(W))

    def test_each_use_and_step_rounds_differently(self):
        def function(w, x):
            return jnp.stack([x @ w, x @ w, *lax.map(lambda _: x @ w, jnp.arange(2))])

        coin = Quantizer("int4", scale=1.0, rounding="stochastic")
        quantized, w = quantize_fn(function, {"weight": coin}), jnp.full((8, 8), 0.5)
        draws = [quantized(w, jnp.eye(8), quant_key=jax.random.key(seed)) for seed in (0, 1, 0)]
        np.testing.assert_array_equal(draws[0], draws[2])
        self.assertLen(np.unique(np.reshape(draws[:2], (8, -1)), axis=0), 8)
        with self.assertRaisesRegex(ValueError, "quant_key"):
            quantized(w, jnp.eye(8))


class InterfaceTest(parameterized.TestCase):
    def test_leaves_that_are_no_arrays_are_static(self):
        def function(p, x, flag, *, name):
            return {"y": p["activation"](x @ p["w"]) if flag else x, "name": name}

        ours = quantize_fn(function, "w8")({"w": W, "activation": jnp.tanh}, X, True, name="n")
        self.assertEqual(ours["name"], "n")
        assert_close(ours["y"], np.tanh(X @ int8(W)))

    def test_it_traces_once_and_pickles(self):
        calls = []
        function = quantize_fn(lambda p, x: calls.append(None) or linear(p, x), "w8a8g8")
        for _ in range(2):
            function({"w": W}, X, quant_key=KEY)
            jax.grad(lambda p: function(p, X, quant_key=KEY).sum())({"w": W})
        self.assertLen(calls, 1)
        again = pickle.loads(pickle.dumps(quantize_fn(linear, "w8")))
        assert_close(again({"w": W}, X), X @ int8(W))

    def test_an_object_that_can_change_is_no_key_of_the_cache(self):
        class Options:
            gain = 1

        options, function = Options(), quantize_fn(lambda w, x, o: o.gain * x @ w, "w8")
        for gain in (1, 2):
            options.gain = gain
            assert_close(function(W, X, options), options.gain * X @ int8(W))

    def test_nothing_to_quantize_is_an_error(self):
        with self.assertRaisesRegex(ValueError, "nothing.*closes over are data"):
            quantize_fn(lambda p, x: x @ W + p, "w8")(normal(6), X)

    def test_an_opaque_call_that_takes_a_kernel_is_an_error(self):
        novel = Primitive("novel_product")
        novel.def_abstract_eval(lambda x, w: x.update(shape=(4, 6)))
        function = lambda p, x: novel.bind(x, p["layer"]["w"]) + x @ p["other"]
        params = {"layer": {"w": W}, "other": W}
        with self.assertRaisesRegex(
            ValueError, "/layer/w goes into novel_product.*'layer/w': None"
        ):
            jax.eval_shape(quantize_fn(function, "w8"), params, X)
        exempt = quantize_fn(function, "w8", overrides={"layer/w": None})
        self.assertEqual(jax.eval_shape(exempt, params, X).shape, (4, 6))

    def test_every_tool_takes_a_function(self):
        config = {
            "weight": Quantizer("int4", scale=qscale.StepAndRange()),
            "act": Quantizer("int8", scale=qscale.Ema()),
        }
        function = quantize_fn(lambda p, x: x @ p["w"] + p["b"], config)
        params = qscale.calibrate(function, {"w": W, "b": normal(6)}, [X])
        self.assertEqual(params["w"].scales["act_range"], np.abs(X).max())
        labels = qscale.optim.labels(function, params, X)
        self.assertEqual((labels["b"], labels["w"].value), ("float", "quantized"))
        self.assertEqual(set(labels["w"].scales.values()), {"scale"})
        gradients = jax.grad(lambda p: function(p, X).sum())(params)["w"].scales
        self.assertEqual(gradients["act_range"], 0)
        self.assertTrue(gradients["weight_step"].all())
        self.assertEqual(qscale.optim.model_size(function, params, X).weights, W.size / 2)
        self.assertEqual([x.path for x in qscale.summary(function, params, X).layers], ["w"])
        rows = qscale.report(lambda p, x: function(p, x).sum(), params, X).rows
        self.assertEqual(
            [(r.path, r.format) for r in rows], [("w", f) for f in ("int8", "int4", "float32")]
        )
