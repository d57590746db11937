"""The tensor-core product, on a Hopper GPU or else in Mosaic GPU's simulator."""

import dataclasses
import unittest

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import qscale
from qscale import compat
from qscale.kernels import matmul
from qscale.kernels.dispatch import Lowering
from qscale.numerics.packing import pack_mask
from qscale.ops.bilinear import Pass, Tensor
from qscale.ops.methods import tensor_cores
from qscale.ops.methods.job import make_job
from qscale.ops.primitives import Einsum
from tests.kernels.cases import (
    BF16,
    F16,
    F32,
    ON_HOPPER,
    assert_close,
    layer_step,
    normal,
    on_gpu_or_simulated,
)

# (rows, columns, summed length, result's dtype, blocks)
SIZES = [(296, 320, 384, BF16, 2), (776, 64, 128, F32, 4)]
LARGE_SIZES = [(256, 256, 128, F32, 132), (4104, 2112, 1152, F32, 132), (1000, 9024, 256, F16, 132)]


@unittest.skipUnless(compat.HAS_8_BIT_WGMMA, "needs jax 0.11")
class MatmulTest(parameterized.TestCase):
    @parameterized.parameters(SIZES + LARGE_SIZES * ON_HOPPER)
    def test_int8_is_exact(self, rows, columns, length, dtype, blocks):
        rng = np.random.default_rng(0)
        a, b = (rng.integers(-128, 128, (n, length), np.int8) for n in (rows, columns))
        down, across = (2.0 ** rng.integers(-8, -4, n).astype(F32) for n in (rows, columns))
        with on_gpu_or_simulated():
            got = matmul.scaled_matmul(a, b, down, across, dtype, matmul.Schedule(blocks=blocks))
        expected = (a.astype(float) @ b.T.astype(float)).astype(F32) * down[:, None] * across
        np.testing.assert_array_equal(got.astype(F32), expected.astype(dtype).astype(F32))

    @parameterized.parameters(BF16, F32)
    def test_promoted_fp8_sums_under_a_mask(self, dtype):
        rng = np.random.default_rng(0)
        a, b = (rng.integers(-4, 5, (n, 896)) for n in (136, 192))
        passes, ones = rng.random((136, 192)) < 0.5, (np.ones(136, F32), np.ones(192, F32))
        levels = a.astype(jnp.float8_e5m2), b.astype(jnp.float8_e4m3fn)
        schedule = dataclasses.replace(matmul.PROMOTING, blocks=2)
        with on_gpu_or_simulated():
            got = matmul.scaled_matmul(*levels, *ones, dtype, schedule, pack_mask(passes))
        expected = np.where(passes, a @ b.T, 0).astype(dtype)
        np.testing.assert_array_equal(got.astype(F32), expected.astype(F32))

    @parameterized.parameters(("anb", False), ("nba", False), ("anb", True), ("abn", True))
    def test_axes_and_factors_in_any_order(self, out, masks):
        sizes = dict(a=8, b=32, k=128, n=320)
        tensors = [Tensor(tuple(sizes[n] for n in t), tuple(t)) for t in ("akb", "kn", out)]
        product = Pass(Einsum("akb", "kn", out), *tensors)
        a, b = (
            qscale.quantize(normal(t.shape, seed=i), "int8", axis=t.labels.index("k")).unpack()
            for i, t in enumerate(tensors[:2])
        )
        passes = normal(tensors[2].shape, seed=2) > 0 if masks else True
        mask = pack_mask(passes) if masks else None
        lowering = Lowering(interpret=False, partitioned=False, optional=False, wanted=True)
        job = make_job(product, a, b, F32, F32, 0.5, "pallas")
        with on_gpu_or_simulated():
            got = tensor_cores.kernel(lowering, dataclasses.replace(job, passes=mask))
        values = (np.asarray(x.values(), float) for x in (a, b))
        expected = np.einsum(f"akb,kn->{out}", *values) / 2 * passes
        assert_close(got, jnp.asarray(expected, F32), 1e-6)

    @parameterized.parameters("w8a8g8", "fp8", "fp8_static")
    @unittest.skipUnless(ON_HOPPER, "needs a Hopper GPU")
    def test_layer_under_vmap(self, config):
        x, kernel = normal((2, 384, 640)), normal((640, 384), seed=1) / 20
        steps = (jax.vmap(layer_step("dense", config, i), (0, None)) for i in ("pallas", "xla"))
        assert_close(*(jax.jit(step)(x, kernel) for step in steps), 1e-3)
