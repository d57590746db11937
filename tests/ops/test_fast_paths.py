"""Each fast way to multiply is taken where it should be, and equals the plain product."""

import contextlib
from unittest import mock

import jax
import numpy as np
from absl.testing import parameterized

import qscale
from qscale.ops import cpu
from tests.ops.test_product import convolve, matmul
from tests.reference import assert_close, fake_quantize, normal


def cpu_program(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cpu",)).as_text()


def int8_dots(program):
    return sum("dot_general" in line and "xi8>," in line for line in program.splitlines())


@contextlib.contextmanager
def vnni(is_present):
    jax.clear_caches()
    with mock.patch.object(cpu, "lacks_int8_sums", lambda: not is_present):
        yield
    jax.clear_caches()


class FastPathTest(parameterized.TestCase):
    def test_int8_serves_all_three_products_where_it_is_faster(self):
        step = jax.value_and_grad(lambda x, w: matmul("w8a8g8")(x, w).sum(), (0, 1))
        expected = 3 if jax.__version_info__ >= (0, 12) else 2
        with vnni(True):
            self.assertEqual(int8_dots(cpu_program(step, normal(96, 80), normal(80, 72))), expected)

    @parameterized.parameters(
        (96, 80, False, False),
        (16, 80, False, True),
        (96, 1024, False, True),
        (96, 1024, True, False),
        (16, 1024, True, True),
    )
    def test_without_vnni_many_rows_take_floats_unless_that_costs_memory(
        self, rows, width, is_packed, takes_int8
    ):
        x, w = normal(rows, width), normal(width, width)
        kernel = qscale.quantize(w, "int8", axis=0) if is_packed else w
        expected = fake_quantize(x, "int8").astype(float) @ fake_quantize(w, "int8", axis=0)
        for has_vnni in (False, True):
            with vnni(has_vnni):
                program = cpu_program(matmul("w8a8"), x, kernel)
                self.assertEqual(int8_dots(program), takes_int8 or has_vnni)
                assert_close(matmul("w8a8")(x, kernel), expected, 1e-4)

    @parameterized.parameters((1, 7, 3), (5, 64, 33), (70, 1000, 9), (3, 4100, 17))
    def test_xnor_dense(self, rows, length, columns):
        x, w = normal(rows, length), normal(length, columns)
        self.assertIn("popcnt", cpu_program(matmul("binary"), x, w))
        np.testing.assert_array_equal(matmul("binary")(x, w), np.sign(x) @ np.sign(w))

    @parameterized.parameters(
        (32, (3, 3), {}),
        (64, (2, 3), {"strides": (2, 3), "rhs_dilation": (2, 1)}),
        (160, (3, 3), {"padding": "VALID"}),
        (32, (1, 2), {"padding": ((2, -1), (0, 3))}),
    )
    def test_xnor_conv(self, features, taps, options):
        x, w = normal(2, 7, 8, features), normal(*taps, features, 5)
        self.assertIn("popcnt", cpu_program(convolve("binary", **options), x, w))
        expected = convolve(None, **options)(np.sign(x), np.sign(w))
        np.testing.assert_array_equal(convolve("binary", **options)(x, w), expected)
