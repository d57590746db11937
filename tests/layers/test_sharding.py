"""Training on four devices gives one device's step, and gathers nothing that float does not."""

import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import qscale
from qscale import QuantConfig, Quantizer
from tests.reference import assert_close, normal

KEY = jax.random.key(0)
ROWS, WIDTH = 128, 512
RULES = {
    "ema": QuantConfig(weight="uint8", act=Quantizer("uint8", scale=qscale.Ema())),
    "learned": QuantConfig(
        weight=Quantizer("int4", scale=qscale.Lsq()),
        act=Quantizer("uint4", scale=qscale.Pact(), estimator=qscale.Ewgs(0.1)),
        bias=Quantizer("int8", scale=qscale.StepAndRange()),
    ),
    "statistics": QuantConfig(
        weight=Quantizer("int4", scale=qscale.Sigma(3)),
        act=Quantizer("int8", scale=qscale.Percentile(99)),
    ),
    "odd_widths": QuantConfig(weight="int3", act="e3m2"),
}
CONFIGS = qscale.PRESETS | RULES
# The input's, the kernel's and the output's specs.
LAYOUTS = {
    "data": (P("d"), P(), P("d")),
    "fully_sharded": (P("d"), P("d"), P("d")),
    "columns": (P(), P(None, "d"), P(None, "d")),
    "rows": (P(None, "d"), P("d"), P()),
}


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu"))


def set_up(config, **options):
    layer, x = qscale.QuantDense(WIDTH, config=config, **options), normal(ROWS, WIDTH)
    variables = {"params": {"kernel": normal(WIDTH, WIDTH) / 20, "bias": normal(WIDTH)}}
    if layer.config in (RULES["ema"], RULES["learned"]):
        variables = qscale.calibrate(layer, variables, [x])
    return layer, variables, x, normal(ROWS, WIDTH, seed=9)


def make_step(layer):
    def step(variables, x, g):
        apply = lambda params, x: layer.apply(variables | {"params": params}, x, KEY)
        y, pullback = jax.vjp(apply, variables["params"], x)
        return y, pullback(g)

    return step


def place(mesh, layout, variables, x, g):
    put = lambda array, spec: jax.device_put(array, NamedSharding(mesh, spec))
    variables = jax.tree.map(lambda v: put(v, layout[1] if v.ndim == 2 else P()), variables)
    return variables, put(x, layout[0]), put(g, layout[2])


def gathers(compiled):
    """The element count and the bytes of what each all-gather returns."""
    found = []
    for types in re.findall(r"= (.*?) all-gather\(", compiled.as_text()):
        for bits, shape in re.findall(r"[a-z](\d+)\w*\[([\d,]+)\]", types):
            count = math.prod(map(int, shape.split(",")))
            found.append((count, count * int(bits) // 8))
    return found


def assert_same_but_for_ties(actual, expected):
    """Another order of summing can change a scale's last bit, and with it a rare code."""

    def check(a, e):
        error = np.linalg.norm(np.asarray(a) - np.asarray(e))
        assert error <= 1e-3 * np.linalg.norm(e), error / np.linalg.norm(e)

    jax.tree.map(check, actual, expected)


class ShardedJitTest(parameterized.TestCase):
    @parameterized.parameters(*CONFIGS)
    def test_every_layout_gives_one_devices_step_and_gathers_no_more_than_float(self, name):
        layer, *arguments = set_up(CONFIGS[name])
        step, flax = (jax.jit(make_step(m)) for m in (layer, layer.clone(config=None)))
        expected = step(*arguments)
        for label, layout in LAYOUTS.items():
            with self.subTest(label):
                placed = place(mesh(), layout, *arguments)
                ours, theirs = (f.lower(*placed).compile() for f in (step, flax))
                assert_same_but_for_ties(ours(*placed), expected)
                # Anything larger than a row of scales is an activation or a kernel.
                gathered = [{n for n, _ in gathers(c) if n > WIDTH} for c in (ours, theirs)]
                self.assertContainsSubset(*gathered)

    @parameterized.product(
        name=["w8a8g8", "w4a4", "binary", "nvfp4", "learned"], label=list(LAYOUTS)
    )
    def test_explicit_axes(self, name, label):
        layer, variables, x, g = set_up(CONFIGS[name])
        layout, explicit = LAYOUTS[label], mesh(AxisType.Explicit)

        def step(variables, x, g, **options):
            def apply(params, x):
                if label in ("data", "columns"):
                    return qscale.relu(layer.apply(variables | {"params": params}, x, KEY))
                # Flax's layers cannot name the output's sharding, which these layouts need.
                scales = {"weight": {"step": 0.01}, "act": {"clip": 2.0}}
                options.update(config=layer.config, key=KEY, scales=scales)
                return qscale.einsum("ij,jk->ik", x, params["kernel"], **options)

            y, pullback = jax.vjp(apply, variables["params"], x)
            return y, pullback(g)

        expected = jax.jit(step)(variables, x, g)
        with jax.set_mesh(explicit):
            sharded = jax.jit(lambda *arguments: step(*arguments, out_sharding=layout[2]))
            actual = sharded(*place(explicit, layout, variables, x, g))
        self.assertTrue(actual[0].sharding.is_equivalent_to(NamedSharding(explicit, layout[2]), 2))
        assert_same_but_for_ties(actual, expected)

    @parameterized.product(
        name=["w8a8g8", "w4a4", "binary", "mxfp8"], kind=[AxisType.Auto, AxisType.Explicit]
    )
    def test_convolutions_split_by_example(self, name, kind):
        layer, x = qscale.QuantConv(32, (3, 3), config=name), normal(8, 8, 8, 32)
        arguments = nn.Conv(32, (3, 3)).init(KEY, x), x, normal(*x.shape, seed=9)
        step, devices = jax.jit(make_step(layer)), mesh(kind)
        expected = step(*arguments)
        with jax.set_mesh(devices):
            placed = place(devices, LAYOUTS["data"], *arguments)
            compiled = step.lower(*placed).compile()
            assert_same_but_for_ties(compiled(*placed), expected)
        self.assertEmpty(gathers(compiled))

    @parameterized.parameters(20, 256)
    def test_functions_on_an_explicitly_split_row(self, width):
        def function(x):
            packed = qscale.quantize(x, "mxfp4").dequantize()
            block = qscale.checkpoint(lambda x: qscale.relu(jnp.sin(x)), "int4")
            return packed, jax.grad(lambda x: block(x).sum())(x)

        x = normal(8, width)
        expected = function(x)
        with jax.set_mesh(mesh(AxisType.Explicit)):
            assert_close(jax.jit(function)(jax.device_put(x, P(None, "d"))), expected)

    def test_out_sharding_holds_for_operands_that_are_on_no_mesh(self):
        with jax.set_mesh(mesh(AxisType.Explicit)):
            y = qscale.einsum("ij,jk", normal(4, 8), normal(8, 8), config="w8", out_sharding=P("d"))
        self.assertEqual(y.sharding.shard_shape(y.shape), (1, 8))

    def test_a_fully_sharded_kernel_travels_as_codes(self):
        layer, variables, _, _ = set_up("w8a8g8")
        x = normal(8 * WIDTH, WIDTH)
        placed = place(mesh(), LAYOUTS["fully_sharded"], variables, x, x)
        ours, flax = (
            sum(size for _, size in gathers(jax.jit(make_step(m)).lower(*placed).compile()))
            for m in (layer, layer.clone(config=None))
        )
        self.assertLessEqual(ours, 0.55 * flax)


class PerDeviceTest(parameterized.TestCase):
    @parameterized.parameters(*CONFIGS)
    def test_pmap_and_shard_map(self, name):
        config = CONFIGS[name]
        if config.grad is not None:
            config = config.replace(grad=config.grad.replace(rounding="nearest"))
        layer, variables, x, g = set_up(config, axis_name="d")
        step, specs = make_step(layer), (P(), P("d"), P("d"))
        mapped = jax.shard_map(step, mesh=mesh(), in_specs=specs, out_specs=(P("d"), specs[:2]))
        y, (grads, dx) = jax.jit(mapped)(variables, x, g)
        parts = jax.pmap(step, "d", in_axes=(None, 0, 0))(
            variables, *(a.reshape(4, -1, WIDTH) for a in (x, g))
        )
        whole = lambda parts: np.reshape(parts, (ROWS, WIDTH))
        summed = jax.tree.map(lambda g: np.sum(g, 0), parts[1][0])
        assert_close((y, grads, dx), (whole(parts[0]), summed, whole(parts[1][1])), 1e-4)
        one_y, (one_grads, one_dx) = jax.jit(step)(variables, x, g)
        if name != "nvfp4":  # Its second scale spans the batch.
            assert_same_but_for_ties((y, dx), (one_y, one_dx))
        if name in ("w8a8g8", "fp8", "nvfp4"):  # So does the cotangent's, in the kernel's gradient.
            assert_close(grads, one_grads, 0.25)
        else:
            assert_same_but_for_ties(grads, one_grads)

    def test_stochastic_rounding_differs_by_device_under_shard_map(self):
        config = {"weight": Quantizer("int2", rounding="stochastic")}
        layer, variables, x, g = set_up(config, axis_name="d")
        specs = P(), P("d"), P("d")
        mapped = jax.shard_map(
            make_step(layer), mesh=mesh(), in_specs=specs, out_specs=(P("d"), specs[:2])
        )
        y = jax.jit(mapped)(variables, jnp.ones_like(x), g)[0]
        self.assertLen(np.unique(y, axis=0), 4)
