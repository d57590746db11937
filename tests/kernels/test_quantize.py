"""The quantizing kernels give XLA's results, and both give NumPy's."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import qscale
from qscale import Quantizer
from qscale.kernels.pieces import FULL, Piece
from qscale.numerics.encoding import Request
from qscale.numerics.random import make_seed
from qscale.ops import backend
from tests.kernels.cases import (
    ARRAYS,
    BF16,
    F16,
    F32,
    KERNEL,
    assert_same,
    every_form,
    normal,
)


def troubled(x):
    """`x` with zeros, a NaN, an infinity and tiny values, each at its own first index."""
    x = np.array(x)
    if x.ndim > 1 and len(x) > 4:
        x[0], x[3] = 0, x[3] * x.dtype.type(1e-6)
        x[1].flat[-1], x[2].flat[0] = np.nan, -np.inf
    return jnp.asarray(x)


class AgainstXlaTest(parameterized.TestCase):
    @parameterized.named_parameters((name, *case) for name, case in ARRAYS.items())
    def test_codes_values_and_gradient(self, quantizer, shape, axis, dtype):
        x = normal(shape, dtype)
        kernel, xla = (jax.jit(every_form(quantizer, axis, i)) for i in (KERNEL, "xla"))
        for array in (x, troubled(x)):
            assert_same(kernel(array, x / 2), xla(array, x / 2))

    @parameterized.parameters(range(6))
    def test_random_shapes(self, seed):
        rng = np.random.default_rng(seed)
        shape = tuple(int(n) for n in rng.choice([1, 3, 8, 17, 32, 130], rng.integers(1, 4)))
        axes = tuple(a for a in range(len(shape)) if rng.random() < 0.6)
        quantizer = Quantizer(str(rng.choice(["int8", "uint2", "mxfp8"])), rounding="stochastic")
        x, key = normal(shape, seed=seed), jax.random.key(seed)
        run = lambda i: qscale.quantize(x, quantizer, axis=axes, key=key, implementation=i)
        got, expected = run(KERNEL).unpack(), run("xla").unpack()
        assert_same(got.scale, expected.scale)
        # XLA may divide by way of a reciprocal, which can tip a value that is on a boundary.
        gap = np.abs(np.asarray(got.levels, F32) - np.asarray(expected.levels, F32))
        self.assertLessEqual(np.count_nonzero(gap), 2e-5 * gap.size)
        self.assertLessEqual(gap.max(), 1)

    @parameterized.parameters(
        (Quantizer("int8", rounding="stochastic"), True),
        (Quantizer("e5m2", scale=1.0), False),
        (Quantizer("int8", scale=0.01), False),
        (Quantizer("mxfp8"), False),
    )
    def test_cotangent_both_ways(self, quantizer, folds):
        cotangent = troubled(normal((96, 416), BF16))
        uses = []
        for axis, shape in ((1, (1, 416)), (0, (96, 1))):
            seed = make_seed(jax.random.key(axis), "grad") if quantizer.stochastic else None
            fold = jnp.abs(normal(shape, seed=axis)) if folds else None
            uses.append((fold, seed, Request(quantizer, (axis,), cotangent=True)))
        run = lambda i: jax.jit(lambda g: backend.encode_cotangent(g, uses, i))(cotangent)
        assert_same(run(KERNEL), run("xla"))

    @parameterized.parameters("rows", "columns", "column_blocks", "signs_packed", "row_blocks")
    def test_tiles_stay_in_bounds(self, name):
        # The interpreter moves a stray tile back inside its array, so no result would show it.
        quantizer, shape, axis, dtype = ARRAYS[name]
        margins, read = [], Piece.read

        def spy(piece, ref, axes):
            if axes == FULL:
                for start, size, whole in zip((piece.row, piece.vector), piece.shape, ref.shape):
                    jax.debug.callback(margins.append, jnp.minimum(start, whole - size - start))
            return read(piece, ref, axes)

        options = dict(axis=axis, key=jax.random.key(0), implementation="interpret")
        with mock.patch.object(Piece, "read", spy):
            jax.jit(lambda x: qscale.quantize(x[0], quantizer, **options))(
                normal((1, *shape), dtype)
            )
        jax.effects_barrier()
        self.assertEqual(min(margins), 0)


@parameterized.parameters("xla", KERNEL)
class AgainstNumpyTest(parameterized.TestCase):
    def test_absmax_rows(self, implementation):
        # Each row's largest element makes its scale a power of two, so nothing depends on division.
        x = np.random.default_rng(0).uniform(-127, 127, (21, 520)).astype(np.float32)
        x[np.arange(21), np.arange(21) * 25] = -127
        steps = 2.0 ** np.arange(-10, 11)[:, None]
        packed = qscale.quantize((x * steps).astype(F32), "int8", implementation=implementation)
        np.testing.assert_array_equal(packed.codes, np.rint(x))
        np.testing.assert_allclose(packed.scale, steps, rtol=2e-7)

    def test_packed_signs(self, implementation):
        x = normal((19, 256))
        codes = qscale.quantize(x, "binary", implementation=implementation).codes
        np.testing.assert_array_equal(codes, np.packbits(x < 0, 1, "little").view("<u4"))

    def test_sign(self, implementation):
        for dtype, size in ((jnp.int8, 5000), (BF16, 4097), (F16, 1), (F32, 8192), (F32, 0)):
            x = np.array(normal((size,)) * 20).astype(dtype)
            expected = np.where(x < 0, -1, 1).astype(dtype)
            if dtype != jnp.int8:
                x[1:2], expected[1:2] = np.nan, np.nan
            assert_same(qscale.sign(x, implementation=implementation), expected)

    def test_ste_sign(self, implementation):
        x = np.asarray(normal((7, 33)))
        y, backward = jax.vjp(lambda x: qscale.ste_sign(x, implementation=implementation), x)
        np.testing.assert_array_equal(y, np.where(x < 0, -1, 1))
        np.testing.assert_array_equal(backward(x)[0], x * (np.abs(x) <= 1))
