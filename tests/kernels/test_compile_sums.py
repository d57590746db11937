"""XLA's code for our 8-bit products, on three GPUs, adds each term once. No GPU is needed."""

import re
import unittest

import jax
import jax.numpy as jnp
from absl.testing import parameterized

from tests.kernels import compiler
from tests.kernels.cases import BF16, layer_step

FAULTY_JAX = jax.__version_info__ < (0, 12, 2)
# One of the autotuner's candidates. Later versions have neither it nor this option.
SHORT_TILE = {
    "xla_gpu_override_gemm_autotuner": (
        "block_m: 16 block_n: 16 block_k: 16 num_stages: 1 num_warps: 2 num_ctas: 1"
    )
}
OPTIONS = [{}, SHORT_TILE] if FAULTY_JAX else [{}]


def setUpModule():
    if not compiler.AVAILABLE:
        raise unittest.SkipTest("needs jax-cuda13-plugin and nvidia-cuda-nvcc")


def doubled_instructions(ptx):
    """Counts matrix instructions that take both halves of their terms from the same registers."""
    count = 0
    for instruction in re.findall(r"\bmma\.sync[^;]*", ptx):
        groups = re.findall(r"\{(.*?)\}", instruction, re.DOTALL)
        left, right = (re.findall(r"%\w+", group) for group in groups[1:3])
        count += len(left) == 4 and left[:2] == left[2:] and len(set(right)) == 1
    return count


class SumTest(parameterized.TestCase):
    @parameterized.parameters(*compiler.GPUS)
    @unittest.skipUnless(FAULTY_JAX, "this XLA has no such tile")
    def test_the_check_sees_xlas_fault(self, gpu):
        product = lambda a, b: jnp.matmul(a, b.T, preferred_element_type=jnp.int32)
        codes = [((1024, 1024), jnp.int8)] * 2
        hlo, ptx = compiler.xla_output(product, *codes, gpu=gpu, options=SHORT_TILE)
        self.assertGreater(doubled_instructions(ptx), 0)
        self.assertEqual(compiler.narrow_products(hlo), [("s8", "s8")])

    @parameterized.product(
        (
            {"config": "w8a8g8", "sizes": (4096, 768, 768)},
            {"config": "w8a8g8", "sizes": (136, 40, 130)},
            {"config": "w8a8", "sizes": (16, 4096, 4096)},
            {"config": "w8", "sizes": (16, 1024, 1024)},
            {"config": "binary", "sizes": (512, 1024, 512)},
            {"config": "bitnet", "sizes": (64, 16, 512)},
            {"config": "fp8", "sizes": (512, 1024, 768)},
            {"config": "fp8_static", "sizes": (128, 16, 256)},
        ),
        gpu=list(compiler.GPUS),
    )
    def test_no_sum_is_doubled(self, config, sizes, gpu):
        operands = (sizes[:2], BF16), (sizes[1:], BF16)
        for options in OPTIONS:
            step = layer_step("dense", config, "xla")
            hlo, ptx = compiler.xla_output(step, *operands, gpu=gpu, options=options)
            self.assertIn(".target sm_", ptx)
            self.assertEqual(doubled_instructions(ptx), 0)
            if FAULTY_JAX:
                self.assertEmpty(compiler.narrow_products(hlo))
