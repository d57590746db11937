"""The product of a few rows and packed 4-bit codes, on a Hopper GPU or else in the simulator."""

import contextlib
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import qscale
from qscale.kernels import dispatch
from qscale.kernels.packed.product import packed_matmul
from qscale.ops.methods import packed_words
from tests.kernels.cases import (
    BF16,
    CAN_RUN_HOPPER_KERNELS,
    F16,
    F32,
    FOUR_BITS,
    ON_HOPPER,
    assert_close,
    normal,
    on_gpu_or_simulated,
)
from tests.ops.test_platforms import as_if_on

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# From the QLoRA paper's appendix.
NF4 = np.array(
    [-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635]
    + [-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725]
    + [0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941]
    + [0.7229568362236023, 1.0]
)
LEVELS = {
    "int4": np.arange(-8, 8),
    "uint4": np.arange(16),
    "nf4": NF4.astype(F32),
    "mxfp4": np.concatenate([E2M1, -E2M1]),
}


def random_kernel(format, block, shape, dtype, scale_dtype=F32):
    """A packed kernel of random codes, and its float64 values with the levels in `dtype`."""
    rng, blocks = np.random.default_rng(0), -(-shape[0] // (block or shape[0]))
    for_each_code = lambda x: np.repeat(x.astype(float), block or shape[0], 0)[: shape[0]]
    codes = rng.choice(LEVELS[format], shape)
    scale = 2.0 ** rng.integers(-7, -3, (blocks, shape[1]))
    if format != "mxfp4":
        scale *= rng.uniform(-1, 1, scale.shape)
    scale = scale.astype(scale_dtype)
    zero_point = rng.integers(0, 16, scale.shape) if format == "uint4" else None
    options = dict(format=format, axis=0, granularity=block or "axis")
    levels = codes.astype(dtype).astype(float)
    if zero_point is not None:
        levels -= for_each_code(zero_point)
    packed = qscale.QArray.from_codes(codes, scale, zero_point, **options)
    return packed, levels * for_each_code(scale)


@contextlib.contextmanager
def taking_the_kernel():
    """A context in which products under "pallas" run as on a Hopper."""
    if ON_HOPPER:
        yield
        return

    def simulated(otherwise, kernel, implementation, job):
        return kernel(dispatch.Lowering(True, False, False, True), job)

    with (
        as_if_on("cuda"),
        mock.patch.object(packed_words, "dispatch", simulated),
        on_gpu_or_simulated(),
    ):
        yield
    jax.clear_caches()


@unittest.skipUnless(CAN_RUN_HOPPER_KERNELS, "needs a Hopper GPU, or the simulator of jax 0.11")
class KernelTest(parameterized.TestCase):
    # On one multiprocessor a sum is split little, and its slices go round the stages.
    @parameterized.parameters(
        ("int4", 128, (1, 576, 160), BF16, F32, 132),
        ("int4", 32, (64, 192, 32), F16, F16, 132),
        ("int4", None, (9, 704, 32), BF16, BF16, 1),
        ("uint4", 64, (16, 320, 96), F16, F32, 1),
        ("uint4", 256, (2, 512, 32), BF16, F32, 132),
        ("nf4", 64, (33, 128, 64), BF16, F32, 132),
        ("mxfp4", 32, (5, 192, 64), F16, jnp.float8_e8m0fnu, 132),
    )
    def test_matches_float64(self, format, block, sizes, dtype, scale_dtype, multiprocessors):
        kernel, values = random_kernel(format, block, sizes[1:], dtype, scale_dtype)
        x = normal(sizes[:2], dtype)
        with on_gpu_or_simulated():
            got = packed_matmul(x, kernel, multiprocessors, simulated=not ON_HOPPER)
        assert_close(got, (np.asarray(x, float) @ values).astype(F32), 1e-5 if ON_HOPPER else 1e-6)

    def test_a_product_over_several_axes_and_its_gradient(self):
        w, x = normal((4, 32, 2, 16)), normal((3, 32, 4), BF16, seed=1)
        kernel = qscale.quantize(w, "uint4", axis=(0, 1))
        values, cotangent = np.asarray(kernel.dequantize(), float), normal((2, 3, 16), BF16)
        product = lambda x: qscale.einsum("bkh,hkgd->gbd", x, kernel, implementation="pallas")
        with taking_the_kernel():
            y, backward = jax.vjp(product, x)
            (gradient,) = backward(cotangent)
        expected = (
            np.einsum("bkh,hkgd->gbd", np.asarray(x, float), values),
            np.einsum("gbd,hkgd->bkh", np.asarray(cotangent, float), values),
        )
        assert_close((y, gradient), tuple(each.astype(BF16) for each in expected), 2**-7)

    @parameterized.parameters(3, 40)
    def test_vmap_over_rows(self, examples):
        kernel, values = random_kernel("int4", 64, (128, 32), F16)
        x = normal((examples, 2, 128), F16)
        product = lambda x: qscale.einsum("bi,io", x, kernel.astype(F16), implementation="pallas")
        with taking_the_kernel():
            got = jax.vmap(product)(x)
        assert_close(got, (np.asarray(x, float) @ values).astype(F16), 2**-10)

    def test_vmap_over_kernels(self):
        kernels = qscale.quantize(normal((2, 64, 32)), "mxfp4", axis=1).stacked()
        x = normal((3, 64), BF16, seed=1)
        with taking_the_kernel():
            got = jax.vmap(lambda w: qscale.einsum("bi,io", x, w, implementation="pallas"))(kernels)
        expected = np.asarray(x, float) @ np.asarray(kernels.dequantize(), float)
        assert_close(got, expected.astype(BF16), 2**-8)

    @parameterized.product(
        name=list(FOUR_BITS),
        sizes=[(1, 4096, 14336), (16, 4096, 14336), (64, 14336, 4096), (23, 576, 1568)],
        dtype=[BF16, F16],
    )
    @unittest.skipUnless(ON_HOPPER, "needs a Hopper GPU")
    def test_real_sizes_on_a_gpu(self, name, sizes, dtype):
        x = normal(sizes[:2], dtype)
        kernel = qscale.quantize(normal(sizes[1:], seed=1) / 50, FOUR_BITS[name], axis=0)
        product = jax.jit(lambda x, w: qscale.einsum("bi,io", x, w, implementation="pallas"))
        self.assertIn("qscale_packed_matmul", product.lower(x, kernel).as_text())
        expected = np.asarray(x, float) @ np.asarray(kernel.dequantize(), float)
        assert_close(product(x, kernel), expected.astype(dtype), float(jnp.finfo(dtype).eps))


class ChoiceTest(parameterized.TestCase):
    def tearDown(self):
        jax.clear_caches()

    @parameterized.parameters(
        ("pallas", "int4", (64, 128, 32), BF16, True),
        ("auto", "int4", (1, 4096, 14336), BF16, False),
        ("pallas", "int4", (65, 128, 32), BF16, False),
        ("pallas", "int4", (2, 128, 32), F32, False),
        ("pallas", "int4", (2, 96, 32), BF16, False),
        ("pallas", "int4", (2, 128, 40), BF16, False),
        ("pallas", "nvfp4", (2, 128, 32), BF16, False),
    )
    def test_where_a_hopper_takes_it(self, implementation, format, sizes, dtype, expected):
        kernel = jax.eval_shape(lambda: qscale.quantize(jnp.ones(sizes[1:]), format, axis=0))
        product = jax.jit(lambda x, w: qscale.einsum("bi,io", x, w, implementation=implementation))
        with mock.patch.object(dispatch, "local_gpu", lambda: dispatch.H100):
            traced = product.trace(jax.ShapeDtypeStruct(sizes[:2], dtype), kernel)
            program = traced.lower(lowering_platforms=("cuda",)).as_text()
        self.assertEqual("qscale_packed_matmul" in program, expected)
