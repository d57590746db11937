"""Products, keys and stored scales inside JAX's loops, branches and other calls."""

import functools
import os
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax
from jax.sharding import PartitionSpec as P

import qscale
from qscale import QArray, Quantizer, quantize_fn
from tests.models import KEY, assert_close, init, int8, normal

X = normal(4, 8)
W = jnp.asarray(normal(8, 8, seed=1))
EMA = Quantizer("int8", scale=qscale.Ema(0.5))
DOT = (((1,), (0,)), ((), ()))


def layer(w, x, multiply=jnp.matmul):
    return jnp.tanh(multiply(x, w))


def sharded(function, specs):
    mesh = jax.make_mesh((2,), ("devices",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=specs[:2], out_specs=specs[2])


def twice(f):
    return lambda w, x: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, f(w, c[1])), (0, x)
    )[1]


def until_small(f, w, x):
    return lax.while_loop(lambda x: jnp.abs(x).max() > 1.5, functools.partial(f, w), x)


# Each wraps a function of (w, x).
CALLS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "checkpoint": lambda f: lambda w, x: qscale.checkpoint(lambda x: f(w, x))(x),
    "scan": lambda f: lambda w, x: lax.scan(lambda x, _: (f(w, x), None), x, length=2)[0],
    "carried": lambda f: (
        lambda w, x: lax.scan(jax.checkpoint(lambda c, _: ((c[0], f(*c)), None)), (w, x), length=2)[
            0
        ][1]
    ),
    "cond": lambda f: lambda w, x: lax.cond(x.max() > 0, f, lambda w, x: x, w, x),
    "by_platform": lambda f: (
        lambda w, x: lax.platform_dependent(w, x, cpu=f, default=lambda w, x: x)
    ),
    "rows_sharded": lambda f: sharded(f, (P(), P("devices"), P("devices"))),
    "columns_sharded": lambda f: sharded(f, (P(None, "devices"), P(), P(None, "devices"))),
    "while": twice,
    "mapped_while": lambda f: (
        lambda w, x: jax.vmap(functools.partial(until_small, f, w))(x[:, None])[:, 0]
    ),
}


def step(function):
    return jax.jit(jax.value_and_grad(lambda w, x: jnp.sin(function(w, x)).sum(), (0, 1)))


class CallsTest(parameterized.TestCase):
    @parameterized.parameters(*CALLS)
    def test_all_roles_apply(self, name):
        config = {"weight": "int4", "act": "int8", "grad": "int4"}
        direct = functools.partial(qscale.dot_general, dimension_numbers=DOT, config=config)
        ours = quantize_fn(CALLS[name](layer), config)
        expected = CALLS[name](functools.partial(layer, multiply=direct))
        run = jax.jit if name.endswith("while") else step
        jax.tree.map(assert_close, run(ours)(W, X), run(expected)(W, X))

    @parameterized.parameters(*CALLS)
    def test_scales_keys_and_codes_pass(self, name):
        weight = Quantizer("int8", scale=qscale.Lsq(), rounding="stochastic")
        function = quantize_fn(CALLS[name](layer), {"weight": weight, "act": EMA})
        params = qscale.calibrate(function, W, [3 * X])
        self.assertEqual(params.scales["act_range"], np.abs(3 * X).max())
        self.assertEqual(params.scales["weight_step"].shape, (8,))
        packed = qscale.pack(function, params, X)
        self.assertIsInstance(packed.value, QArray)
        for each in (params, packed):
            assert_close(function(each, X, quant_key=KEY), CALLS[name](layer)(W, X), 0.2)

    def test_a_scan_of_symbolic_length_exports(self):
        steps = lambda w, xs: lax.scan(lambda h, x: (layer(w, h + x), None), xs[0], xs)[0]
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("time, 8"), jnp.float32)
        exported = jax.export.export(jax.jit(quantize_fn(steps, "w8")))(W, shape)
        assert_close(exported.call(W, X), steps(int8(W), X))

    def test_a_row_that_devices_split_keeps_one_scale(self):
        summed = lambda w, x: lax.psum(x @ w, "devices")
        function = quantize_fn(sharded(summed, (P("devices"), P(None, "devices"), P())), "w8")
        for params in (W, qscale.pack(function, W, X)):
            assert_close(function(params, X), X @ int8(W))

    def test_a_jit_keeps_its_sharding_and_is_rewritten_once(self):
        mesh = jax.make_mesh((2,), ("devices",), (jax.sharding.AxisType.Auto,))
        placed = jax.NamedSharding(mesh, P("devices"))
        inner = jax.jit(layer, out_shardings=placed)
        function = quantize_fn(
            lambda ws, x: functools.reduce(lambda x, w: inner(w, x), ws, x), "w8"
        )
        self.assertEqual(function([W, W, W], X).sharding.spec, P("devices"))
        (call,) = jax.make_jaxpr(function)([W, W, W], X).eqns
        bodies = [
            e.params["jaxpr"] for e in call.params["jaxpr"].eqns if e.params.get("name") == "layer"
        ]
        self.assertLen(bodies, 3)
        self.assertLessEqual(len(set(map(id, bodies))), 2)  # The first input is not sharded yet.

    def test_a_custom_jvp_keeps_its_rule(self):
        function = jax.custom_jvp(lambda w, x: x @ w)
        function.defjvp(lambda p, t: (function(*p), 3 * (t[1] @ p[0] + p[1] @ t[0])))
        value, gradient = jax.value_and_grad(lambda w: quantize_fn(function, "w8")(w, X).sum())(W)
        assert_close(value, (X @ int8(W)).sum())
        assert_close(gradient, 3 * X.T @ np.ones((4, 8)))

    @parameterized.parameters("jit", "scan", "remat")
    def test_a_custom_vjps_forward_rule_is_rewritten_whenever_it_is_traced(self, name):
        function = jax.custom_vjp(lambda w, x: x @ w)
        function.defvjp(lambda w, x: (x @ w, (w, x)), lambda r, g: (3 * r[1].T @ g, g @ r[0].T))
        reference = jax.custom_vjp(lambda w, x: x @ int8(W))
        reference.defvjp(lambda w, x: (x @ int8(W), (w, x)), function.bwd)
        ours, expected = (step(CALLS[name](f)) for f in (quantize_fn(function, "w8"), reference))
        jax.tree.map(functools.partial(assert_close, tolerance=2e-4), ours(W, X), expected(W, X))

    def test_a_kernel_passes_through_a_rule_that_only_scales_its_gradient(self):
        doubling = jax.custom_vjp(lambda w: w)
        doubling.defvjp(lambda w: (w, None), lambda _, g: (2 * g,))
        function = quantize_fn(lambda w, x: x @ doubling(w), "w8")
        assert_close(jax.grad(lambda w: function(w, X).sum())(W), 2 * X.T @ np.ones((4, 8)))
        assert_close(function(qscale.pack(function, W, X), X), X @ int8(W))


class UpgradeFlagsTest(parameterized.TestCase):
    def test_the_calls_are_entered_in_their_new_forms_too(self):
        flags = dict.fromkeys(("JAX_REMAT3", "JAX_CUSTOM_VJP3", "JAX_CUSTOM_JVP3"), "1")
        tests = f"{__file__}::CallsTest", "-k", "custom or rule or apply1 or apply2 or pass1"
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", *tests], env=os.environ | flags, check=True
        )


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return 2 * nn.Dense(8)(x), x


class StoredScalesTest(parameterized.TestCase):
    def test_a_scan_that_lists_no_quant_has_a_running_scale_for_each_layer(self):
        plain = nn.scan(
            nn.remat(Step), variable_axes={"params": 0}, split_rngs={"params": True}, length=3
        )()
        model = qscale.quantize_model(plain, {"act": EMA})
        variables = qscale.calibrate(model, init(plain, X, None), [(X, None)])
        (_, inputs), changed = model.apply(variables, X / 2, None, mutable="quant")
        before = variables["quant"]["Dense_0"]["act_range"]
        assert_close(before, np.abs(plain.apply(variables, X, None)[1]).max((1, 2)), 0.05)
        after = (before + np.abs(inputs).max((1, 2))) / 2
        assert_close(changed["quant"]["Dense_0"]["act_range"], after)

    @parameterized.product(
        layer=(nn.Dense, functools.partial(nn.Conv, kernel_size=(3, 3))), in_axes=(0, None)
    )
    def test_scales_that_an_ensemble_has_stored_keep_their_meaning(self, layer, in_axes):
        def ensemble(cls, **options):
            lifted = nn.vmap(
                cls,
                in_axes=in_axes,
                axis_size=2,
                variable_axes={True: 0},
                split_rngs={"params": True},
            )
            return lifted(4, **getattr(layer, "keywords", {}), **options)

        config = {"act": EMA, "weight": Quantizer("int4", scale=qscale.Lsq())}
        stock = getattr(layer, "func", layer)
        written = ensemble(getattr(qscale, f"Quant{stock.__name__}"), config=config)
        x = normal(2, 1, 5, 5, 3) * np.float32([1, 10]).reshape(2, 1, 1, 1, 1)
        x = x if in_axes == 0 else x[0]
        variables = qscale.calibrate(written, init(written, x), [x])
        self.assertEqual(variables["quant"]["act_range"].shape, (2,))
        variables["quant"]["act_range"] *= np.float32([1, 0.3])
        model = qscale.quantize_model(ensemble(stock), config)
        assert_close(model.apply(variables, x), written.apply(variables, x))
        packed = qscale.pack(written, variables, x)
        for each in (model, written):
            assert_close(each.apply(packed, x), written.apply(variables, x))

    def test_layers_that_calibration_never_reached_still_work(self):
        def function(p, x, third):
            y = lax.cond(x.max() > 100, lambda: x @ p["untaken"], lambda: x @ p["taken"])
            return y @ p["untraced"] if third else y

        params = dict.fromkeys(("taken", "untaken", "untraced"), W)
        quantized = quantize_fn(function, {"act": EMA, "weight": EMA})
        calibrated = qscale.calibrate(quantized, params, [(50 * X / X.max(), False)])
        x = (-50 * np.abs(X) / np.abs(X).max()).astype("f")
        x[0, 0] = 101
        calibrated["untaken"].scales["act_range"] *= 2
        assert_close(quantized(calibrated, x, True), function(params, x, True), 0.05)

    def test_a_users_running_rule_updates_as_ema_does(self):
        class Peak(qscale.Ema):
            def update(self, old, new):
                return jnp.maximum(old, new)

        model = qscale.quantize_model(nn.Dense(2), {"act": Quantizer("int8", scale=Peak())})
        variables = qscale.calibrate(model, init(model, X), [X])
        changed = model.apply(variables, 3 * X, mutable="quant")[1]
        self.assertEqual(changed["quant"]["act_range"], np.abs(3 * X).max())

    def test_a_batch_that_diverges_in_one_layer_is_skipped_in_all(self):
        function = quantize_fn(
            lambda p, x: jnp.log(jnp.abs(x) @ p[0] + 9e3 * x[0, 0]) @ p[1], {"act": EMA}
        )
        good, params = np.abs(X), [jnp.abs(W), W]
        expected = qscale.calibrate(function, params, [good])
        jax.tree.map(
            np.testing.assert_array_equal,
            qscale.calibrate(function, params, [good, -9 * good]),
            expected,
        )
        with self.assertRaisesRegex(ValueError, "no usable data"):
            qscale.calibrate(function, params, [-good])
