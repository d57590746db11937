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
from tests.kernels.cases import ARRAYS, BF16, F32, every_form, layer_step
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
