"""Layers train through the kernels, under each of JAX's transformations."""

import subprocess
import sys
import unittest

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import qscale
from qscale.ops.config import PRESETS
from tests.kernels.cases import (
    KERNEL,
    ON_GPU,
    STOCHASTIC,
    assert_close,
    assert_same,
    layer,
    layer_step,
    normal,
    with_gradients,
)

HAS_GPU = jax.default_backend() == "gpu"
SHAPES = {"dense": ((24, 256), (256, 40)), "conv": ((4, 6, 6, 8), (3, 3, 8, 16))}
# The codes are the same, but the products may sum in another order.
TOLERANCE = 2e-3 if ON_GPU else 1e-6


def operands(kind):
    return normal(SHAPES[kind][0]), normal(SHAPES[kind][1], seed=1) / 8


class PresetTest(parameterized.TestCase):
    @parameterized.parameters(
        *(("dense", name) for name in PRESETS),
        *(("conv", name) for name in (PRESETS if ON_GPU else ("w8a8g8", "binary", "mxfp8"))),
    )
    def test_output_and_gradients(self, kind, config):
        got, expected = (
            jax.jit(layer_step(kind, config, i))(*operands(kind)) for i in (KERNEL, "xla")
        )
        assert_close(got, expected, TOLERANCE)

    @parameterized.parameters(
        ("w8a8g8", (264, 256, 2056)), ("w8a8g8", (256, 264, 256)), ("fp8_static", (256, 264, 256))
    )
    def test_transposed_codes_and_masks(self, config, sizes):
        # A quarter of these are beyond e4m3's range.
        x, kernel = normal(sizes[:2]) * 400, normal(sizes[1:], seed=1) * 400
        got, expected = (
            jax.jit(layer_step("dense", config, i))(x, kernel) for i in (KERNEL, "xla")
        )
        # Among so many values, a few lie on the boundary between two levels.
        assert_close(got, expected, 2e-3)

    @parameterized.product(
        config=("w8a8g8", "fp8"),
        sizes=((24, 256, 40), (136, 200, 130), (128, 128, 128), (520, 528, 516)),
    )
    @unittest.skipUnless(HAS_GPU, "needs a GPU")
    def test_gpu_agrees_with_cpu(self, config, sizes):
        self.check_against_cpu(config, sizes)

    @parameterized.product(seed=list(range(200 if HAS_GPU else 1)), autotune=(True, False))
    @unittest.skipUnless(HAS_GPU, "needs a GPU")
    def test_gpu_agrees_with_cpu_on_random_shapes(self, seed, autotune):
        sizes = tuple(int(2**e) for e in np.random.default_rng(seed).uniform(0, 11, 3))
        config = ("w8a8g8", "fp8", "binary", "bitnet")[seed % 4]
        self.check_against_cpu(config, sizes, {} if autotune else {"xla_gpu_autotune_level": 0})

    def check_against_cpu(self, config, sizes, options=None):
        arrays = normal(sizes[:2]), normal(sizes[1:], seed=1)
        step = layer_step("dense", config, "auto")
        expected = jax.jit(step)(*jax.device_put(arrays, jax.devices("cpu")[0]))
        assert_close(jax.jit(step, compiler_options=options)(*arrays), expected, 1e-2)


def shard_mapped(step):
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    each = lambda x, kernel: jax.tree.map(lambda y: y[None], step(x[0], kernel))
    mapped = jax.jit(jax.shard_map(each, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data")))
    return lambda x, kernel: mapped(jax.device_put(x, NamedSharding(mesh, P("data"))), kernel)


def unbatched(step):
    return lambda x, kernel: step(x[0], kernel)


TRANSFORMS = {
    "eager": lambda f: unbatched(with_gradients(f)),
    "grad_of_vmap": lambda f: jax.jit(with_gradients(jax.vmap(f, (0, None)))),
    "grad_of_scan": lambda f: jax.jit(
        with_gradients(lambda x, w: jax.lax.map(lambda x: f(x, w), x))
    ),
    "remat": lambda f: jax.jit(unbatched(with_gradients(jax.checkpoint(f)))),
    "pmap": lambda f: jax.pmap(with_gradients(f), in_axes=(0, None)),
    "shard_map": lambda f: shard_mapped(with_gradients(f)),
}


class TransformTest(parameterized.TestCase):
    @parameterized.parameters(*TRANSFORMS)
    def test_training_step(self, name):
        x, kernel = normal((jax.device_count(), 24, 256)), operands("dense")[1]
        layers = (layer("dense", "w8a8g8", i) for i in (KERNEL, "xla"))
        assert_close(*(TRANSFORMS[name](f)(x, kernel) for f in layers), TOLERANCE)

    def test_nested_vmap_over_arrays_and_keys(self):
        x, keys = normal((3, 5, 40)), jax.random.split(jax.random.key(0), 2)

        def run(implementation):
            one = lambda x, key: qscale.quantize(
                x, STOCHASTIC, key=key, implementation=implementation
            )
            return jax.vmap(jax.vmap(one, (0, None)), (None, 0))(x, keys)

        assert_same(run(KERNEL), run("xla"))

    def test_without_jit(self):
        x = normal((9,))
        with jax.disable_jit():
            assert_same(qscale.sign(x, implementation=KERNEL), jnp.sign(x))

    def test_64_bit_mode(self):
        with jax.enable_x64():
            x = normal((5, 64), jnp.float64)
            run = lambda i: qscale.fake_quantize(x, "int4", implementation=i)
            assert_same(run(KERNEL), run("xla"))

    @parameterized.parameters(
        (AxisType.Auto, "w8a8g8", P("d"), P()),
        (AxisType.Auto, "binary", P(None, "d"), P("d")),
        (AxisType.Explicit, "fp8_static", P("d"), P()),
    )
    def test_sharded_operands_are_not_gathered(self, axis_type, config, *specs):
        mesh = jax.make_mesh((jax.device_count(),), ("d",), (axis_type,))
        arrays = [
            jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(operands("dense"), specs)
        ]
        with jax.set_mesh(mesh):
            kernel, xla = (
                jax.jit(layer_step("dense", config, i)).lower(*arrays).compile()
                for i in (KERNEL, "xla")
            )
            assert_close(kernel(*arrays), xla(*arrays), TOLERANCE)
        self.assertNotIn("all-gather", kernel.as_text())

    def test_sharded_under_vmap(self):
        mesh = jax.make_mesh((jax.device_count(),), ("d",), (AxisType.Auto,))
        x = jax.device_put(normal((8, 4, 40)), NamedSharding(mesh, P("d")))
        options = dict(key=jax.random.key(0))
        run = lambda i: jax.jit(
            jax.vmap(lambda x: qscale.fake_quantize(x, STOCHASTIC, implementation=i, **options))
        )
        assert_same(run(KERNEL)(x), run("xla")(x))
        self.assertNotIn("all-gather", run(KERNEL).lower(x).compile().as_text())


class ChoiceTest(parameterized.TestCase):
    def lowered(self, config, implementation, platform):
        step = jax.jit(layer_step("dense", config, implementation))
        return step.trace(*operands("dense")).lower(lowering_platforms=(platform,)).as_text()

    @parameterized.parameters("binary", "w8a8")
    def test_only_pallas_puts_kernels_in_a_small_cuda_program(self, config):
        self.assertIn("mosaic_gpu", self.lowered(config, "pallas", "cuda"))
        for implementation in ("xla", "auto"):
            self.assertNotIn("mosaic_gpu", self.lowered(config, implementation, "cuda"))

    def test_pallas_on_the_cpu_names_the_alternatives(self):
        with self.assertRaisesRegex(ValueError, "for cpu.*'interpret'.*'xla'"):
            self.lowered("w8a8", "pallas", "cpu")

    @unittest.skipIf(ON_GPU, "needs a machine with no GPU")
    def test_auto_without_a_gpu_does_not_import_pallas(self):
        program = (
            "import sys, jax, qscale\n"
            "x = jax.ShapeDtypeStruct((4096, 4096), 'float32')\n"
            "jax.jit(lambda x: qscale.einsum('ik,kj', x, x, config='w8a8')).lower(x)\n"
            "sys.exit('jax.experimental.pallas' in sys.modules)"
        )
        subprocess.run([sys.executable, "-c", program], check=True)
