import functools
import pathlib
import subprocess
import sys
import tempfile
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import qscale
from qscale import QArray, Quantizer, pack, quantize_model
from tests import models
from tests.models import KEY, Block, assert_close, init, run

X = models.normal(4, 8)
IMAGES = models.normal(4, 5, 5, 3)
CASES = [(name, dtype) for name in qscale.PRESETS for dtype in ("float32", "bfloat16")]


def kernels(variables):
    leaves = jax.tree.leaves(variables, is_leaf=lambda x: isinstance(x, QArray))
    return [x for x in leaves if isinstance(x, QArray)]


def serve(folder):
    """Runs in a process that has seen nothing but the files."""
    for name, dtype in CASES:
        model = quantize_model(models.ConvNet(dtype), name)
        y = run(model, qscale.load(f"{folder}/{name}-{dtype}.safetensors"), IMAGES)
        np.save(f"{folder}/{name}-{dtype}.npy", np.asarray(y, np.float32))


class PackCase(parameterized.TestCase):
    def packed(self, model, variables, *inputs, count=1, **keywords):
        """Packs without a warning, and checks the outputs and the summary's size."""
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            packed = pack(model, variables, *inputs, **keywords)
        self.assertLen(kernels(packed), count)
        expected = run(model, variables, *inputs, **keywords)
        assert_close(run(model, packed, *inputs, **keywords), expected)
        size = sum(x.nbytes for x in jax.tree.leaves(packed))
        self.assertEqual(qscale.summary(model, variables, *inputs, **keywords).nbytes, size)
        return packed


class RoundTripTest(parameterized.TestCase):
    def test_every_preset_gives_the_trained_outputs_in_a_new_process(self):
        folder, expected = self.enterContext(tempfile.TemporaryDirectory()), {}
        start = init(models.ConvNet(), IMAGES)
        for name, dtype in CASES:
            model = quantize_model(models.ConvNet(dtype), name)

            def loss(variables, x, model=model):
                y = model.apply(variables, x, rngs={"quant": KEY})
                return jnp.mean(jnp.square(y - 1), dtype=jnp.float32), y

            step = jax.jit(jax.grad(loss, has_aux=True))
            gradients, before = step(start, IMAGES)
            trained = jax.tree.map(lambda p, g: p - 0.02 * np.sign(g), start, gradients)
            expected[name, dtype] = step(trained, IMAGES)[1]
            self.assertFalse(np.array_equal(before, expected[name, dtype]))
            packed = pack(model, trained, IMAGES)
            self.assertLen(kernels(packed), 2)
            qscale.save(f"{folder}/{name}-{dtype}.safetensors", packed)
        code = f"import {__name__} as tests; tests.serve({folder!r})"
        subprocess.run(
            [sys.executable, "-c", code], check=True, cwd=pathlib.Path(__file__).parents[2]
        )
        for (name, dtype), y in expected.items():
            with self.subTest(f"{name} {dtype}"):
                tolerance = 0 if name == "binary" else {"float32": 1e-5, "bfloat16": 2**-7}[dtype]
                assert_close(np.load(f"{folder}/{name}-{dtype}.npy"), y, tolerance)

    def test_binary_weights_survive_and_all_else_is_untouched(self):
        model = nn.Sequential([nn.Dense(1), nn.BatchNorm(use_running_average=True)])
        model, x = quantize_model(model, "binary"), np.ones((2, 3), np.float32)
        variables = init(model, x)
        variables["params"]["layers_0"]["kernel"] = jnp.array([[0.3], [-0.2], [0]])
        path = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()), "model")
        qscale.save(path, pack(model, variables, x))
        loaded = qscale.load(path)
        kernel = loaded["params"]["layers_0"].pop("kernel")
        np.testing.assert_array_equal(kernel.dequantize().ravel(), [1, -1, 1])
        del variables["params"]["layers_0"]["kernel"]
        jax.tree.map(np.testing.assert_array_equal, loaded, variables)

    def test_export_keeps_the_codes_and_names_each_quantize_op(self):
        model = quantize_model(Block(), {"weight": "int4", "act": "int8"})
        packed = pack(model, init(model, X), X)
        as_constants = jax.jit(lambda x: model.apply(packed, x))
        for function, inputs in ((jax.jit(model.apply), (packed, X)), (as_constants, (X,))):
            exported = jax.export.deserialize(jax.export.export(function)(*inputs).serialize())
            np.testing.assert_array_equal(exported.call(*inputs), function(*inputs))
            self.assertIn("qscale_quantize_int8", exported.mlir_module())
            self.assertNotIn("qscale_quantize_int4", exported.mlir_module())
            self.assertIn("tensor<1x8xui32>", exported.mlir_module())


class KernelsTest(PackCase):
    @parameterized.named_parameters(
        ("attention", nn.MultiHeadDotProductAttention(2), (2, 3, 8), 4),
        ("transposed", nn.ConvTranspose(5, (3,), (2,), transpose_kernel=True), (2, 4, 3), 1),
        ("einsum", nn.Einsum((2, 8, 3), "ab,cbd->acd"), (4, 8), 1),
        ("recurrent", nn.RNN(nn.SimpleCell(4)), (2, 3, 8), 2),
        ("remat_in_scan", models.Scanned(nn.remat(models.Step)), (4, 8), 1),
        ("jit", nn.Sequential([(Jit := nn.jit(Block))(), Jit()]), (4, 8), 2),
        ("checkpoint", qscale.checkpoint(Block)(), (4, 8), 1),
        ("scan_over_a_later_axis", models.Scanned(axis=1), (4, 3), 1),
        (
            "vmap_over_a_later_axis",
            nn.vmap(Block, variable_axes={"params": 1}, split_rngs={"params": True})(),
            (3, 4, 3),
            1,
        ),
        ("shared", nn.Sequential([shared := Block(), shared]), (4, 8), 1),
        ("unit", nn.Sequential([qscale.unit.Dense(8), qscale.unit.Readout(3)]), (4, 8), 2),
    )
    def test_structures(self, model, shape, count):
        x = models.normal(*shape)
        self.packed(quantize_model(model, "w4"), init(model, x), x, count=count)

    def test_a_stack_has_each_layers_own_scales(self):
        role = Quantizer("int4", scale=qscale.Lsq())
        mapped = nn.vmap(models.Scanned, variable_axes={True: 0}, split_rngs={"params": True})
        model, x = quantize_model(mapped(), {"weight": role}), models.normal(2, 4, 8)
        variables = qscale.calibrate(model, init(model, x), [x])
        (kernel,) = kernels(self.packed(model, variables, x))
        self.assertEqual((kernel.stack_shape, kernel.shape), ((2, 3), (2, 3, 8, 8)))

    def test_a_tied_table_serves_both_its_uses(self):
        model, ids = quantize_model(models.Tied(), None, overrides={"embed": "w8"}), np.arange(5)
        self.packed(model, init(model, ids), ids)

    @parameterized.parameters("int4", "binary")
    def test_a_mask_counts_before_the_scale_is_measured(self, format):
        class Masked(nn.Module):
            @nn.compact
            def __call__(self, x):
                mask = jnp.tril(jnp.full((3, 3), 0.5))[:, :, None, None] * jnp.ones((3, 3))
                return nn.Conv(3, (3, 3), mask=mask)(x)

        model = models.Scanned(functools.partial(models.Step, Masked))
        self.packed(quantize_model(model, {"weight": format}), init(model, IMAGES), IMAGES)

    def test_learned_widths_are_stored(self):
        model = quantize_model(Block(), {"weight": Quantizer("int8", scale=qscale.StepAndRange())})
        variables = qscale.calibrate(model, init(model, X), [X])
        layer = variables["params"]["Dense_0"]
        layer["weight_step"] = layer["weight_range"] / 3  # The levels -3 to 3 take 3 bits.
        (kernel,) = kernels(self.packed(model, variables, X))
        self.assertEqual((kernel.format.name, kernel.codes.nbytes), ("int3", 8 * 8 * 3 // 8))

    def test_stochastic_weights_are_rounded_to_nearest(self):
        model = quantize_model(Block(), {"weight": Quantizer("int8", rounding="stochastic")})
        variables = init(model, X)
        packed = pack(model, variables, jax.ShapeDtypeStruct(X.shape, X.dtype))
        assert_close(run(model, packed, X), models.block(variables["params"], X))

    def test_functions_and_packed_kernels_stay_as_they_are(self):
        overrides = {"head": {"weight": qscale.functions.ste_tern}, "blocks_0": None}
        model = quantize_model(models.Net(), "w8", overrides=overrides)
        packed = self.packed(model, init(model, X), X)
        for before, after in zip(*map(jax.tree.leaves, (packed, pack(model, packed, X)))):
            self.assertIs(before, after)

    def test_a_nan_weight_is_not_hidden(self):
        model = quantize_model(nn.Dense(2), "binary")
        variables = init(model, X)
        variables["params"]["kernel"] = variables["params"]["kernel"].at[3, 1].set(np.nan)
        y = run(model, pack(model, variables, X), X)
        np.testing.assert_array_equal(np.isnan(y), [[False, True]] * 4)

    @parameterized.parameters(("binary", "popcnt"), ("w8a8", r"dot_general.*xi8>, .*xi8>"))
    def test_a_packed_model_multiplies_its_codes(self, config, op):
        model, x = quantize_model(nn.Dense(256), config), models.normal(8, 512)
        packed = pack(model, init(model, x), x)
        self.assertRegex(jax.jit(model.apply).lower(packed, x).as_text(), op)

    def test_keywords_choose_the_layers(self):
        model = quantize_model(models.Net(), "w8")
        self.packed(model, init(model, X), X, method="encode", count=2)

    def test_a_float_model_gets_a_warning(self):
        with self.assertWarnsRegex(UserWarning, "no layer with a quantized weight"):
            pack(Block(), init(Block(), X), X)

    def test_missing_variables_are_named(self):
        with self.assertRaisesRegex(TypeError, "needs its variables"):
            pack(Block(), X)


RULES = {
    "fixed": Quantizer("int4", scale=0.25, granularity="tensor"),
    "lsq": Quantizer("int4", scale=qscale.Lsq(), granularity="tensor"),
    "pact": Quantizer("uint4", scale=qscale.Pact(), granularity="tensor"),
    "ema": Quantizer("uint8", scale=qscale.Ema(), granularity="tensor"),
    "step_and_range": Quantizer("int8", scale=qscale.StepAndRange(), granularity="tensor"),
}


def with_scales(model, variables, role):
    stores = isinstance(role, Quantizer) and role.rule.collection
    return qscale.calibrate(model, variables, [X]) if stores else variables


def with_nan(variables):
    params = variables["params"]
    return variables | {"params": params | {"kernel": params["kernel"].at[3, 1].set(np.nan)}}


class OneScaleTest(PackCase):
    @parameterized.named_parameters(RULES.items())
    def test_a_tensors_scale_is_stored_once_and_hides_no_nan(self, role):
        model = quantize_model(nn.Dense(4), {"weight": role})
        variables = with_scales(model, init(nn.Dense(4), X), role)
        (kernel,) = kernels(self.packed(model, variables, X))
        self.assertEqual((kernel.groups.granularity, kernel.scale.shape), ("tensor", (1, 1)))
        self.assertTrue(np.isnan(run(model, pack(model, with_nan(variables), X), X)).all())

    def test_each_layer_of_a_stack_has_its_own(self):
        model = quantize_model(models.Scanned(), {"weight": RULES["ema"]})
        (kernel,) = kernels(self.packed(model, qscale.calibrate(model, init(model, X), [X]), X))
        self.assertEqual((kernel.scale.shape, kernel.zero_point.shape), ((3, 1, 1),) * 2)


class TracedTest(parameterized.TestCase):
    def assert_same_tree(self, function, variables):
        concrete, abstract = function(variables), jax.eval_shape(function, variables)
        self.assertNotEmpty(kernels(concrete))
        self.assertEqual(jax.tree.structure(abstract), jax.tree.structure(concrete))
        for a, b in zip(jax.tree.leaves(abstract), jax.tree.leaves(concrete)):
            self.assertEqual((a.shape, a.dtype), (b.shape, b.dtype))

    @parameterized.parameters(
        *qscale.PRESETS,
        *(({"weight": role},) for role in RULES.values()),
        *(({"weight": role.replace(granularity="axis")},) for role in RULES.values()),
        ({"weight": Quantizer("int8", scale=1)},),
        ({"weight": Quantizer("binary", granularity="tensor")},),
    )
    def test_eval_shape_has_the_packed_structure(self, config):
        boxed = nn.with_partitioning(nn.initializers.normal(), ("rows", None))
        layer = nn.Dense(4, kernel_init=boxed)
        model = quantize_model(layer, config)
        variables = with_scales(
            model, init(layer, X), isinstance(config, dict) and config["weight"]
        )
        self.assert_same_tree(lambda v: pack(model, v, X), variables)

    @parameterized.parameters(np, jnp)
    def test_a_masked_kernel_is_packed_too(self, numpy):
        class Masked(nn.Module):
            @nn.compact
            def __call__(self, x):
                return nn.Conv(3, (3, 3), mask=numpy.tril(numpy.ones((3, 3, 3, 3))))(x)

        model = quantize_model(Masked(), "w4")
        variables, function = init(model, IMAGES), lambda v: pack(model, v, IMAGES)
        self.assert_same_tree(function, variables)
        packed = jax.jit(function)(variables)
        assert_close(run(model, packed, IMAGES), run(model, variables, IMAGES))

    def test_a_nan_weight_is_not_hidden_under_jit(self):
        model = quantize_model(nn.Dense(2), "binary")
        variables, function = init(model, X), jax.jit(lambda v: pack(model, v, X))
        (kernel,) = kernels(function(variables))
        self.assertIsNone(kernel.scale)
        np.testing.assert_array_equal(kernel.dequantize(), np.sign(variables["params"]["kernel"]))
        with self.assertRaisesRegex(Exception, "The kernel of / has NaN"):
            jax.block_until_ready(function(with_nan(variables)))


class Autoencoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        encoder = nn.Dense(3)
        return encoder(x) @ encoder.variables["params"]["kernel"].T


class Decayed(nn.Module):
    @nn.compact
    def __call__(self, x):
        layer = nn.Dense(3)
        return layer(x) + jnp.square(layer.variables["params"]["kernel"]).sum()


class StaysInFloatTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("weight_norm", nn.WeightNorm(nn.Dense(3)), (4, 8), "computed or rearranged"),
        ("two_contractions", Autoencoder(), (4, 8), "in different ways"),
        ("read_elsewhere", Decayed(), (4, 8), "also reads it"),
    )
    def test_a_kernel_that_is_needed_as_floats(self, model, shape, reason):
        model, x = quantize_model(model, "w4"), models.normal(*shape)
        variables = init(model, x)
        with self.assertWarnsRegex(UserWarning, f"stays in float.*{reason}"):
            packed = pack(model, variables, x)
        jax.tree.map(np.testing.assert_array_equal, packed, variables)
        self.assertIn(reason, str(qscale.summary(model, variables, x)))


class ShardingTest(PackCase):
    @parameterized.parameters(
        ("w8", ("rows", "columns"), P("columns", "rows"), P(None, "columns")),
        ("w4", ("rows", "columns"), P("rows", "columns"), P(None, "columns")),
        ("nvfp4", (None, "rows"), P(None, "rows"), P(None, "rows")),
    )
    def test_partitioned_kernels_name_the_axes_of_their_codes(self, config, names, codes, scale):
        mesh = jax.make_mesh((2, 2), ("rows", "columns"), (AxisType.Auto,) * 2)
        layer = nn.Dense(6, kernel_init=nn.with_partitioning(nn.initializers.normal(), names))
        model, x = quantize_model(layer, config), models.normal(4, 256)
        variables = init(model, x)
        expected = run(model, variables, x)
        path = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()), "model")
        qscale.save(path, pack(model, variables, x))
        packed = qscale.load(path)
        specs = nn.get_partition_spec(packed)["params"]["kernel"]
        self.assertEqual((specs.codes, specs.scale), (codes, scale))
        packed = jax.device_put(packed, nn.get_sharding(packed, mesh))
        with jax.set_mesh(mesh):
            assert_close(run(model, packed, x), expected)

    def boxed(self, partitioning, format, shape):
        kernel_init = partitioning(nn.initializers.normal(), ("rows", None))
        layer = nn.Dense(shape[1], kernel_init=kernel_init)
        model, x = quantize_model(layer, {"weight": format}), models.normal(2, shape[0])
        variables = init(model, x)
        path = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()), "model")
        qscale.save(path, packed := pack(model, variables, x))
        self.assertEqual(jax.tree.structure(qscale.load(path)), jax.tree.structure(packed))
        return model, packed, x, run(model, variables, x)

    @parameterized.product(
        (
            dict(format="int4", shape=(4304, 8), shard=(538, 2)),
            dict(format="int4", shape=(4304, 3), shard=(538, 3)),
            dict(format="int4", shape=(4096, 3), shard=(128, 3)),
            dict(format="binary", shape=(64, 8), shard=(2, 2)),
            dict(format="int3", shape=(12, 8), shard=(5, 2)),
            dict(format="mxfp6_e3m2", shape=(96, 8), shard=(18, 2)),
            dict(format="nvfp4", shape=(32, 8), shard=(1, 8)),
            dict(format="uint8", shape=(12, 3), shard=(3, 3)),
        ),
        logical=(False, True),
    )
    def test_codes_shard_wherever_floats_do(self, format, shape, shard, logical):
        mesh = jax.make_mesh((4,), ("devices" if logical else "rows",), (AxisType.Auto,))
        partitioning = nn.with_logical_partitioning if logical else nn.with_partitioning
        model, packed, x, expected = self.boxed(partitioning, format, shape)
        rules = [("rows", mesh.axis_names[0])]
        from_specs = lambda: nn.logical_to_mesh_sharding(nn.get_partition_spec(packed), mesh, rules)
        jax.device_put(packed, from_specs())
        shardings = None if logical else nn.get_sharding(packed, mesh)
        with jax.set_mesh(mesh), nn.logical_axis_rules(rules):
            placed = jax.device_put(packed, shardings or from_specs())
            assert_close(run(model, placed, x), expected)
        self.assertEqual(kernels(placed)[0].codes.value.addressable_shards[0].data.shape, shard)

    @parameterized.parameters(((4096, 3), P("rows", None)), ((4304, 64), P(None, "rows")))
    def test_large_codes_are_split_with_no_mesh_at_hand(self, shape, spec):
        _, packed, *_ = self.boxed(nn.with_logical_partitioning, "int4", shape)
        self.assertEqual(nn.get_partition_spec(packed)["params"]["kernel"].codes, spec)

    @parameterized.parameters("binary", "w4")
    def test_tracing_on_explicit_axes(self, config):
        mesh = jax.make_mesh((4,), ("rows",), (AxisType.Explicit,))
        model = quantize_model(nn.Dense(8), config)
        variables = init(model, X)
        expected, params = run(model, variables, X), variables["params"]
        params["kernel"] = jax.device_put(params["kernel"], NamedSharding(mesh, P("rows")))
        with jax.set_mesh(mesh):
            function = lambda variables: pack(model, variables, X)
            for packed in (function(variables), jax.jit(function)(variables)):
                self.assertEqual(kernels(packed)[0].codes.sharding.spec, P(None, "rows"))
                assert_close(run(model, packed, X), expected)

    def test_stacked_words_that_do_not_divide(self):
        mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,))
        boxed = nn.with_partitioning(nn.initializers.normal(), ("rows", None))
        step = functools.partial(models.Step, functools.partial(nn.Dense, 8, kernel_init=boxed))
        model = quantize_model(models.Scanned(step), "w4")
        variables = init(model, X)
        packed = pack(model, variables, X)
        packed = jax.device_put(packed, nn.get_sharding(packed, mesh))
        self.assertEqual(kernels(packed)[0].codes.value.sharding.spec, P(None, None, "rows"))
        with jax.set_mesh(mesh):
            assert_close(run(model, packed, X), run(model, variables, X))

    def test_partitioned_kernels_under_scan(self):
        boxed = nn.with_partitioning(nn.initializers.normal(), (None, "columns"))
        step = functools.partial(models.Step, functools.partial(nn.Dense, 8, kernel_init=boxed))
        model = quantize_model(models.Scanned(step), "w8")
        (kernel,) = kernels(self.packed(model, init(model, X), X))
        self.assertEqual(kernel.codes.names, (None, "columns", None))

    @parameterized.parameters(AxisType.Auto, AxisType.Explicit)
    def test_codes_stay_on_the_devices_of_their_kernel(self, axis_type):
        mesh = jax.make_mesh((4,), ("columns",), (axis_type,))
        model = quantize_model(nn.Dense(8), "w8")
        variables = init(model, X)
        expected, params = run(model, variables, X), variables["params"]
        params["kernel"] = jax.device_put(params["kernel"], NamedSharding(mesh, P(None, "columns")))
        with jax.set_mesh(mesh):
            packed = pack(model, variables, X)
            assert_close(run(model, packed, X), expected)
        self.assertEqual(kernels(packed)[0].codes.addressable_shards[0].data.shape, (2, 8))
