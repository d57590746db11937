"""What the compilers make of the kernels and presets for sm_90. No GPU is needed."""

import functools
import math
import re
import unittest

import jax
import jax.numpy as jnp
from absl.testing import parameterized
from jax.sharding import PartitionSpec as P

import qscale
from qscale import compat
from qscale.kernels import matmul
from qscale.ops.config import PRESETS
from tests.kernels import compiler
from tests.kernels.cases import ARRAYS, BF16, F16, F32, FOUR_BITS, every_form, layer, layer_step
from tests.kernels.compiler import compile_for_h100, narrow_products

OPERANDS = {
    "dense": (((512, 1024), BF16), ((1024, 768), BF16)),
    "conv": (((8, 16, 16, 64), BF16), ((3, 3, 64, 128), BF16)),
}
E4M3, E5M2 = "f8e4m3fn", "f8e5m2"
# The types that each product multiplies. Without a `grad` role, the backward ones read floats.
PRODUCTS = {
    "w8a8": [("s8", "s8")],
    "w8a8g8": [("s8", "s8")] * 3,
    "fp8": [(E4M3, E4M3), (E4M3, E5M2), (E4M3, E5M2)],
    "fp8_static": [(E4M3, E4M3), (E4M3, E5M2), (E4M3, E5M2)],
}


def setUpModule():
    if not compiler.AVAILABLE:
        raise unittest.SkipTest("needs jax-cuda13-plugin and nvidia-cuda-nvcc")


def compile_packed(function, x, quantizer, shape, count=1, x_spec=None):
    """Compiles `function(x, kernels)` for that many packed kernels."""
    kernel = jax.eval_shape(lambda: qscale.quantize(jnp.ones(shape), quantizer, axis=0))
    leaves, kernels = jax.tree.flatten([kernel] * count)
    run = lambda x, *leaves: function(x, kernels.unflatten(leaves))
    specs = None if x_spec is None else [x_spec] + [P()] * len(leaves)
    return compile_for_h100(run, x, *((leaf.shape, leaf.dtype) for leaf in leaves), specs=specs)


class KernelTest(parameterized.TestCase):
    def assert_kernels_fit(self, program):
        self.assertGreater(program.kernels(), 0)
        self.assertFalse(any(program.spills), program.spills)

    @parameterized.named_parameters((n, *case) for n, case in ARRAYS.items() if n != "empty")
    def test_quantize(self, quantizer, shape, axis, dtype):
        function = every_form(quantizer, axis, "pallas")
        self.assert_kernels_fit(compile_for_h100(function, *[(shape, dtype)] * 2))

    def test_tiles_of_one_row(self):
        quantize = lambda x: qscale.quantize(x, "int8", implementation="pallas")
        self.assert_kernels_fit(compile_for_h100(quantize, ((8, 73728), BF16)))

    @parameterized.parameters(jnp.int8, jnp.float16, BF16, F32)
    def test_sign(self, dtype):
        sign = lambda x: qscale.sign(x, implementation="pallas")
        self.assert_kernels_fit(compile_for_h100(sign, ((1000, 1001), dtype)))

    @parameterized.parameters(2048, 8192)
    def test_cotangent_with_long_rows(self, length):
        step = layer_step("dense", "w8a8g8", "pallas")
        self.assert_kernels_fit(compile_for_h100(step, ((64, 64), BF16), ((64, length), BF16)))

    @parameterized.parameters(
        (jnp.int8, jnp.int8, BF16, "s32.s8.s8"),
        (jnp.float8_e5m2, jnp.float8_e4m3fn, F32, "f32.e5m2.e4m3"),
    )
    @unittest.skipUnless(compat.HAS_8_BIT_WGMMA, "needs jax 0.11")
    def test_matmul(self, left, right, dtype, instruction):
        operands = ((1000, 1024), left), ((576, 1024), right), ((1000,), F32), ((576,), F32)
        program = compile_for_h100(lambda *a: matmul.scaled_matmul(*a, dtype), *operands)
        self.assertEqual(program.spills, [0])
        self.assertIn(instruction, program.ptx[0])

    @parameterized.parameters(
        ("int4", 1, BF16),
        ("int4_by_channel", 40, F16),
        ("uint4", 64, F16),
        ("nf4", 16, BF16),
        ("mxfp4", 64, BF16),
    )
    def test_packed_matmul(self, name, rows, dtype):
        def product(x, kernels):  # Each row is an example, and yet the codes are read once.
            one = lambda row: qscale.einsum("i,io", row, *kernels, implementation="pallas")
            return jax.vmap(one)(x)

        program = compile_packed(product, ((rows, 4096), dtype), FOUR_BITS[name], (4096, 14336))
        self.assertEqual(program.kernels("qscale_packed_matmul"), 1)
        self.assertEqual(program.spills, [0])
        self.assertLess(program.temporary_bytes, 4096 * 14336 * 2 / 10)

    @parameterized.parameters("fp8_static", "w8a8g8")
    @unittest.skipUnless(compat.HAS_8_BIT_WGMMA, "needs jax 0.11")
    def test_a_step_leaves_xla_no_mask_and_one_transpose(self, config):
        def step(x, kernel, cotangent):
            y, backward = jax.vjp(layer("dense", config, "pallas"), x, kernel)
            return y, backward(cotangent)

        shapes = (512, 1024), (1024, 4096), (512, 4096)
        program = compile_for_h100(step, *((shape, BF16) for shape in shapes))
        self.assert_kernels_fit(program)
        self.assertEqual(program.kernels("qscale_matmul"), 3)
        written = re.findall(r"= \w+\[([\d,]+)\]\S* (?:fusion|copy)\(", program.hlo)
        sizes = [math.prod(map(int, shape.split(","))) for shape in written]
        self.assertEqual([size for size in sizes if size >= 512 * 1024], [512 * 1024])

    def test_absmax_with_cast_is_one_kernel(self):
        quantize = lambda x: qscale.quantize(x, "int8", implementation="pallas")
        program = compile_for_h100(quantize, ((4096, 4096), BF16))
        self.assertEqual(program.kernels(), 1)
        self.assertNotIn(" fusion(", program.hlo)


class PresetTest(parameterized.TestCase):
    @parameterized.product(
        config=list(PRESETS), kind=list(OPERANDS), implementation=("xla", "pallas")
    )
    def test_step_compiles(self, config, kind, implementation):
        program = compile_for_h100(layer_step(kind, config, implementation), *OPERANDS[kind])
        self.assertEqual(program.kernels() > 0, implementation == "pallas")
        self.assertFalse(any(program.spills), program.spills)

    @parameterized.parameters(*PRODUCTS)
    @unittest.skipIf(compat.CUDA_DOUBLES_8_BIT_SUMS, "XLA is given no codes")
    def test_products_run_on_codes(self, config):
        program = compile_for_h100(layer_step("dense", config, "xla"), *OPERANDS["dense"])
        self.assertEqual(narrow_products(program.hlo), PRODUCTS[config])

    @parameterized.parameters(*PRODUCTS)
    @unittest.skipIf(compat.CUDA_DOUBLES_8_BIT_SUMS, "XLA is given no codes")
    def test_products_run_on_codes_beside_kernels(self, config):
        program = compile_for_h100(layer_step("dense", config, "pallas"), *OPERANDS["dense"])
        ours = program.kernels("qscale_matmul")
        self.assertLen(PRODUCTS[config], ours + len(narrow_products(program.hlo)))


def gated_layers(x, kernels):
    dot = functools.partial(qscale.einsum, "...i,io")
    for gate, up in zip(kernels[::2], kernels[1::2]):
        x = jax.nn.silu(dot(x, gate)) * dot(x, up)
    return x


class PackedByXlaTest(parameterized.TestCase):
    FLOAT_BYTES = 1024 * 1024 * 2

    def temporaries(self, function, name, rows, layers):
        x = (rows, 1024), BF16
        return compile_packed(
            function, x, FOUR_BITS[name], (1024, 1024), 2 * layers
        ).temporary_bytes

    @parameterized.parameters(*FOUR_BITS)
    def test_one_row_writes_no_floats(self, name):
        self.assertLess(self.temporaries(gated_layers, name, 1, 3), self.FLOAT_BYTES / 5)

    @parameterized.parameters(
        ("int4", gated_layers),
        ("int4_by_channel", gated_layers),
        ("mxfp4", gated_layers),
        ("nf4", jax.vmap(gated_layers, (0, None))),
    )
    def test_temporaries_do_not_grow_with_depth(self, name, function):
        shallow, deep = (self.temporaries(function, name, 16, layers) for layers in (2, 6))
        self.assertLess(deep, 1.02 * shallow)
        self.assertLess(deep, 3 * self.FLOAT_BYTES)  # A layer has two kernels.

    def test_rows_on_two_gpus_need_no_collective(self):
        x, quantizer = ((32, 1024), BF16), FOUR_BITS["int4"]
        program = compile_packed(gated_layers, x, quantizer, (1024, 1024), 12, x_spec=P("d"))
        self.assertNotRegex(program.hlo, "all-gather|all-reduce|collective-permute")
        self.assertLess(program.temporary_bytes, 3 * self.FLOAT_BYTES)


# The specs of the input and the kernel.
SHARDINGS = {
    "data": ("dense", P("d"), P()),
    "columns": ("dense", P(), P(None, "d")),
    "contraction": ("dense", P(None, "d"), P("d")),
    "fully": ("dense", P("d"), P("d")),
    "images": ("conv", P("d"), P()),
}


def gathered_bytes(hlo):
    result = r"= \(?(?:.*, )?[a-z]+(\d*)\w*\[([\d,]*)\]\S* all-gather(?:-start)?\("
    size = lambda bits, shape: int(bits or 8) // 8 * math.prod(map(int, shape.split(",")))
    return sum(size(*match) for match in re.findall(result, hlo))


@functools.cache
def on_two_gpus(sharding, config, implementation):
    kind, *specs = SHARDINGS[sharding]
    return compile_for_h100(layer_step(kind, config, implementation), *OPERANDS[kind], specs=specs)


class TwoGpuTest(parameterized.TestCase):
    @parameterized.product(
        sharding=list(SHARDINGS),
        config=("w8a8g8", "binary", "mxfp4"),
        implementation=("xla", "pallas"),
    )
    def test_gathers_no_more_than_float(self, sharding, config, implementation):
        program = on_two_gpus(sharding, config, implementation)
        self.assertEqual(program.kernels() > 0, implementation == "pallas")
        floats = on_two_gpus(sharding, None, "xla")
        self.assertLessEqual(gathered_bytes(program.hlo), gathered_bytes(floats.hlo))

    def test_a_gather_is_counted(self):
        gather = lambda x: jax.lax.with_sharding_constraint(
            x, jax.NamedSharding(x.aval.sharding.mesh, P())
        )
        program = compile_for_h100(gather, ((64, 32), BF16), specs=[P("d")])
        self.assertEqual(gathered_bytes(program.hlo), 64 * 32 * 2)
