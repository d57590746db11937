"""What each platform is given to multiply, and that all of it gives the same sums."""

import collections
import re
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import qscale
from qscale import compat
from qscale.kernels import dispatch
from qscale.ops.methods import table
from tests.ops.test_product import convolve, matmul
from tests.reference import assert_close, normal, value_and_grads

FAULTY_JAX = jax.__version_info__ < (0, 12, 2)


def lowered(function, platform, *shapes):
    arguments = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def step(function):
    def run(x, w):
        y, pullback = jax.vjp(function, x, w)
        return y, pullback(y)

    return run


def products(program):
    """Each product's (left type, right type, result's type, whether its precision is highest)."""
    lines = (x for x in program.splitlines() if re.search(r"\.(dot_general|convolution)\b", x))
    return sorted((*re.findall(r"x([a-z]\w+)>", x)[-3:], "HIGHEST" in x) for x in lines)


def as_if_on(platform):
    """Runs that platform's methods on this one."""
    rows = (m._replace(platforms=table.PLATFORMS) for m in table.TABLE if platform in m.platforms)
    jax.clear_caches()
    return mock.patch.object(table, "TABLE", tuple(rows))


class CudaTest(parameterized.TestCase):
    @parameterized.product(config=["w8a8g8", "binary", "bitnet"], length=[16, 40, 4096])
    def test_int8_reaches_xla_only_where_its_sums_are_right(self, config, length):
        program = lowered(matmul(config), "cuda", (64, length), (length, 64))
        expected = ("bf16", "bf16", "f32") if FAULTY_JAX else ("i8", "i8", "i32")
        self.assertEqual([found[:3] for found in products(program)], [expected])
        self.assertNotIn("optimization_barrier", program)

    @parameterized.parameters("fp8", "fp8_static")
    def test_fp8s_backward_products_accumulate_fully(self, config):
        found = products(lowered(step(matmul(config)), "cuda", (64, 128), (128, 32)))
        if FAULTY_JAX:
            self.assertEqual(found, [("bf16", "bf16", "f32", True)] * 3)
        else:
            full = {("f8E5M2" in types, highest) for *types, highest in found}
            self.assertEqual(full, {(False, False), (True, True)})

    @parameterized.parameters(
        (None, None, True),
        ("default", "highest", True),
        ((jax.lax.Precision.DEFAULT,) * 2, None, True),
        ("highest", None, False),
        (None, "highest", False),
        (None, "float32", False),
    )
    @unittest.skipUnless(compat.HAS_8_BIT_WGMMA, "needs jax 0.11")
    def test_only_the_default_precision_accumulates_fast(self, precision, ambient, fast):
        function = matmul("fp8", precision=precision, implementation="pallas")
        with jax.default_matmul_precision(ambient):
            program = lowered(function, "cuda", (256, 256), (256, 256))
        self.assertEqual("qscale_matmul" in program, fast)
        if not fast:
            self.assertEqual([highest for *_, highest in products(program)], [True])

    @parameterized.parameters(
        (qscale.QuantDense(8, config="w8"), (4, 8)),
        (qscale.QuantConv(8, (3, 3), config="w8a8"), (1, 4, 4, 8)),
        (qscale.QuantConvTranspose(8, (3, 3), config="w8"), (1, 4, 4, 8)),
    )
    def test_the_backward_pass_keeps_the_forward_passs_default_precision(self, layer, shape):
        variables = layer.init(jax.random.key(0), jnp.ones(shape))

        def function(x):
            with jax.default_matmul_precision("highest"):
                y, pullback = jax.vjp(layer.apply, variables, x)
            return y, pullback(y)

        self.assertEqual([p[-1] for p in products(lowered(function, "cuda", shape))], [True] * 3)


class TpuTest(parameterized.TestCase):
    @parameterized.parameters((8, 16, 8), (64, 40, 130), (4, 200_000, 4), (300_000, 8, 8))
    def test_int8_stays_in_8_bits_at_any_length(self, rows, length, columns):
        shapes = (rows, length), (length, columns)
        program = lowered(step(matmul("w8a8g8")), "tpu", *shapes)
        self.assertEqual(products(program), [("i8", "i8", "i32", False)] * 3)
        self.assertNotIn("optimization_barrier", lowered(matmul("w8a8g8"), "tpu", *shapes))

    def test_fp8_stays_in_8_bits_at_the_users_precision(self):
        found = products(lowered(step(matmul("fp8")), "tpu", (8, 10_000), (10_000, 8)))
        self.assertEqual(
            [(a[:2], b[:2], high) for a, b, _, high in found], [("f8", "f8", False)] * 3
        )

    def test_a_convolution_stays_in_8_bits(self):
        program = lowered(convolve("w8a8"), "tpu", (2, 8, 8, 4), (3, 3, 4, 8))
        self.assertEqual(products(program), [("i8", "i8", "i32", False)])

    @parameterized.parameters(((1, 1), "SAME"), ((2, 3), "VALID"), ((2, 1), ((1, 2), (0, 1))))
    def test_a_window_of_one_stays_in_8_bits(self, strides, padding):
        program = lowered(convolve("w8a8", padding, strides), "tpu", (2, 8, 8, 4), (1, 1, 4, 8))
        self.assertEqual(products(program), [("i8", "i8", "i32", False)])


class AgreementTest(parameterized.TestCase):
    def tearDown(self):
        jax.clear_caches()

    @parameterized.parameters("cuda", "tpu")
    def test_every_platforms_methods_give_the_cpus_results(self, platform):
        dense, images = (normal(3, 11, 70), normal(70, 9)), (normal(2, 5, 5, 4), normal(3, 3, 4, 6))

        def run(name):
            product = lambda x, w: qscale.einsum("abi,ij", x, w, config=name, key=jax.random.key(0))
            return value_and_grads(product, *dense), convolve(name)(*images)

        names = "w8a8g8", "fp8", "binary"
        expected = list(map(run, names))
        with as_if_on(platform):
            assert_close(list(map(run, names)), expected, 1e-6)

    @parameterized.parameters(
        ("nf4", "i,io->o", (200,), (200, 6), (0,)),
        ("mxfp8", "ai,oi->oa", (1, 72), (6, 72), (1,)),
        ("uint4", "kah,hgkd->dag", (8, 1, 6), (6, 2, 8, 3), (0, 2)),
        ("nvfp4", "ai,io->ao", (1, 48), (48, 6), (0,)),
        ("int3", "ai,io->ao", (5, 48), (48, 6), (0,)),
    )
    def test_cudas_forms_for_packed_kernels(self, format, equation, x_shape, shape, axes):
        x, kernel = normal(3, *x_shape), qscale.quantize(normal(*shape), format, axis=axes)
        values = np.asarray(kernel.dequantize(), float)
        expected = np.stack([np.einsum(equation, np.asarray(each, float), values) for each in x])
        product = lambda x: qscale.einsum(equation, x, kernel)
        with as_if_on("cuda"):
            np.testing.assert_allclose(product(x[0]), expected[0], atol=2e-5)
            np.testing.assert_allclose(jax.vmap(product)(x), expected, atol=2e-5)

    @parameterized.parameters((131_073,), (7, 40_001), (400, 3, 401))
    def test_split_sums_are_exact(self, *summed):
        # At -128 everywhere, the whole sum is past int32.
        axes = tuple(range(len(summed)))
        x, w = np.full((*summed, 2), -128, "f"), np.full((*summed, 3), -128, "f")
        x[..., 1] = np.random.default_rng(0).integers(0, 128, summed)
        role, scale = qscale.Quantizer("int8", scale=qscale.Lsq()), {"step": 1.0}
        options = dict(config={"weight": role, "act": role}, scales={"weight": scale, "act": scale})
        y = qscale.dot_general(x, w, ((axes, axes), ((), ())), **options)
        np.testing.assert_allclose(y, np.tensordot(x.astype(float), w, (axes, axes)), rtol=2e-7)


class ExportTest(parameterized.TestCase):
    def exported_ops(self, gpu, implementation):
        shape = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
        function = jax.jit(step(matmul("w8a8g8", implementation=implementation)))
        checks = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
        jax.clear_caches()
        with mock.patch.object(dispatch, "local_gpu", lambda: gpu):
            export = jax.export.export(function, platforms=["cuda"], disabled_checks=checks)
            program = export(shape, shape).mlir_module()
        jax.clear_caches()
        targets = collections.Counter(re.findall(r"custom_call @(\w+)", program))
        return products(program), targets

    @parameterized.parameters("auto", "pallas")
    def test_the_hosts_gpu_has_no_say(self, implementation):
        expected = self.exported_ops(None, implementation)
        self.assertEqual("mosaic_gpu_v2" in expected[1], implementation == "pallas")
        for gpu in dispatch.Gpu(8, 108), dispatch.Gpu(9, 114):
            self.assertEqual(self.exported_ops(gpu, implementation), expected)

    def test_auto_takes_the_kernels_for_a_hopper_that_is_at_hand(self):
        jax.clear_caches()
        with mock.patch.object(dispatch, "local_gpu", lambda: dispatch.H100):
            program = lowered(matmul("w8a8"), "cuda", (4096, 4096), (4096, 4096))
        jax.clear_caches()
        self.assertIn("qscale_quantize_int8", program)
        self.assertEqual("qscale_matmul" in program, compat.HAS_8_BIT_WGMMA)

    @unittest.skipUnless(compat.HAS_8_BIT_WGMMA, "needs jax 0.11")
    def test_auto_takes_the_product_kernel_for_fast_fp8_sums_alone(self):
        jax.clear_caches()
        with mock.patch.object(dispatch, "local_gpu", lambda: dispatch.H100):
            program = lowered(step(matmul("fp8_static")), "cuda", (4096, 4096), (4096, 4096))
        jax.clear_caches()
        self.assertEqual(sum("qscale_matmul" in line for line in program.splitlines()), 1)
        # XLA's forward product is still in the text, unused. On widened levels it is full too.
        full = [highest for *_, highest in products(program)]
        self.assertCountEqual(full, [FAULTY_JAX, True, True])
