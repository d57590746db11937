"""A QArray as an array: stacks, rows, indices, and codes from elsewhere."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from absl.testing import absltest, parameterized

from qscale.numerics.parts import misfit
from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer
from qscale.ops.dot import dot_general
from qscale.ops.quantize import dequantize, quantize, quantize_like
from tests import reference
from tests.reference import assert_close, assert_equal, normal

LAYOUTS = (
    ("int8", "int8"),
    ("uint4_blocks", Quantizer("uint4", granularity=16)),
    ("int3_tensor", Quantizer("int3", granularity="tensor")),
    ("nvfp4", "nvfp4"),
    ("e4m3_unscaled", Quantizer("e4m3", scale=1.0)),
)


def stack(quantizer):
    return jax.vmap(lambda x: quantize(x, quantizer, axis=1))(normal(3, 2, 40, 5))


def boxed(q):
    return jax.tree.map(lambda leaf: nn.Partitioned(leaf, (None,) * leaf.ndim), q)


class ArrayTest(parameterized.TestCase):
    def assert_holds(self, q, values):
        self.assertIsNone(misfit(q.format, q.groups, q.parts))
        self.assertEqual(q.shape, values.shape)
        assert_equal(q.dequantize(), values)

    def test_shape_includes_the_stack_whatever_the_leaves_are(self):
        q = stack("int4")
        self.assertEqual((q.shape, q.ndim, q.size, q.row_axes), ((3, 2, 40, 5), 4, 1200, (2,)))
        self.assertEqual(boxed(q).shape, q.shape)
        for leaf in (jax.P("x"), None, 0, object()):
            self.assertIn("int4", repr(jax.tree.map(lambda _, leaf=leaf: leaf, q)))

    @parameterized.named_parameters(*LAYOUTS)
    def test_unstacking_and_stacking_keep_the_values(self, quantizer):
        q = stack(quantizer)
        self.assertEqual(q.unstacked().stack_shape, ())
        self.assert_holds(q.unstacked(), q.dequantize())
        whole = quantize(normal(3, 2, 40, 5), quantizer, axis=2)
        self.assertIs(whole.unstacked(), whole)
        self.assert_holds(whole.stacked(2), whole.dequantize())
        assert_equal(jax.lax.map(QArray.dequantize, whole.stacked()), whole.dequantize())
        with self.assertRaisesRegex(ValueError, r"rows run along the axes \(2,\)"):
            whole.stacked(3)

    @parameterized.named_parameters(*LAYOUTS[:2])
    def test_a_stack_unstacks_to_the_same_tree(self, quantizer):
        q = quantize(normal(3, 2, 40), quantizer)
        assert_equal(q.stacked(2).unstacked(), q)

    def test_a_product_takes_a_stack(self):
        q, x = stack("nvfp4"), normal(3, 2, 4, 40)
        y = dot_general(x, q, (((3,), (2,)), ((0, 1), (0, 1))))
        assert_close(y, x @ np.asarray(q.dequantize()))

    @parameterized.named_parameters(*LAYOUTS)
    def test_moving_rows_moves_the_values(self, quantizer):
        for q in (stack(quantizer), quantize(normal(3, 2, 40, 5), quantizer, axis=2)):
            rows = {name: part.transpose(2, 3, 0, 1, 4) for name, part in q.rows().items()}
            moved = q.with_rows(rows, (40, 5, 3, 2), (0,))
            self.assert_holds(moved, q.dequantize().transpose(2, 3, 0, 1))
            rows = {name: part[:, None] for name, part in moved.rows().items()}
            split = moved.with_rows(rows, (4, 10, 5, 3, 2), (0, 1))
            self.assert_holds(split, moved.dequantize().reshape(4, 10, 5, 3, 2))
        with self.assertRaisesRegex(ValueError, "40 elements"):
            q.with_rows(q.rows(), q.shape, (3,))

    @parameterized.named_parameters(*LAYOUTS)
    def test_an_index_picks_the_values(self, quantizer):
        q = quantize(normal(3, 2, 40, 5), quantizer, axis=2)
        values, s = np.asarray(q.dequantize()), np.s_
        ids, mask = np.array([[1, 0], [2, 1]]), np.array([[1, 0], [0, 1], [1, 1]], bool)
        whole_rows = s[-1], s[None, ::2, ..., 3], s[:, 1, 0:40, ids], s[mask], s[:0], s[True, 1]
        for index in whole_rows:
            picked = jax.jit(lambda q, index=index: q[index])(q)
            self.assert_holds(picked, values[index])
            self.assertEqual((picked.groups.length, picked.codes.dtype), (40, q.codes.dtype))
        for index in (s[1, 1, 7, 2], s[..., ::-3, :], s[ids, :, ids]):
            self.assert_holds(jax.jit(lambda q, index=index: q[index])(q), values[index])

    def test_a_stack_takes_traced_indices(self):
        q = stack("uint4")
        values, ids = np.asarray(q.dequantize()), np.array([2, 0])
        assert_equal(jax.jit(jax.vmap(lambda i: q[i, 1]))(ids).dequantize(), values[ids, 1])
        assert_equal(jax.jit(lambda i: q[:, :, i])(ids).dequantize(), values[:, :, ids])

    def test_it_is_neither_iterated_nor_converted_in_silence(self):
        q = quantize(normal(3, 8), "int8")
        for convert in (list, np.asarray, jnp.asarray, lambda q: np.array([q, q])):
            self.assertRaises(TypeError, convert, q)
        self.assertRaises(IndexError, lambda: q[0, 0, 0])

    def test_dequantize_takes_a_tree_with_boxes(self):
        x = normal(3, 40)
        tree = dequantize({"a": boxed(quantize(x, "int4")), "b": (x, "name")})
        assert_close(tree["a"], reference.fake_quantize(x, "int4"))
        self.assertIs(tree["b"][0], x)


class FromCodesTest(parameterized.TestCase):
    @parameterized.parameters("int3", "uint4", "uint8", "int12", "e4m3", "binary", "mxfp4", "nf4")
    def test_levels_and_scales_give_the_array_back(self, name):
        q = quantize(normal(96, 3), name, axis=0)
        assert_equal(QArray.from_codes(q.levels, q.scale, q.zero_point, format=name, axis=0), q)

    @parameterized.parameters(np.float16, ml_dtypes.bfloat16, np.float32)
    def test_scales_keep_their_dtype_and_sign(self, dtype):
        rng = np.random.default_rng(0)
        codes, zero = rng.integers(0, 16, (3, 64)), rng.integers(0, 16, (3, 2))
        scale = normal(3, 2).astype(dtype)
        make = lambda *parts: QArray.from_codes(*parts, format="uint4", granularity=32)
        expected = (codes - zero.repeat(32, 1)) * scale.astype(np.float32).repeat(32, 1)
        for q in (make(codes, scale, zero), jax.jit(make)(codes, scale[..., None], zero)):
            self.assertEqual(q.scale.dtype, dtype)
            np.testing.assert_array_equal(q.levels, codes)
            np.testing.assert_array_equal(q.dequantize(), expected.astype(np.float32))

    def test_scales_may_drop_their_axes(self):
        codes, scale = np.array([[-128, 3], [127, 0]]), np.array([0.5, -2])
        for given, options, expected in (
            (scale, {}, codes * scale[:, None]),
            (scale[None], {"axis": 0}, codes * scale),
            (0.5, {"granularity": "tensor"}, codes / 2),
            (None, {}, codes),
        ):
            q = QArray.from_codes(codes, given, format="int8", **options)
            np.testing.assert_array_equal(q.dequantize(), expected)

    @parameterized.parameters(
        ("codes holds 8", [[8, 0]], 1.0, None, {}),
        ("codes holds 0.5", [[0.5, 0]], 1.0, None, {}),
        ("codes holds 4294967296", [[2**32, 0]], 1.0, None, {}),
        ("codes holds 5", [[5, 0]], 1.0, None, {"format": "e2m1"}),
        ("codes holds 0", [[1, 0]], 1.0, None, {"format": "binary"}),
        (r"shape \(1, 2\).*need \(2, 1\) or \(2,\)", [[1, 0], [0, 1]], [[1.0, 2.0]], None, {}),
        ("zero_point holds 9", [[1, 0]], 1.0, 9, {}),
        ("have a zero point", [[1, 0]], 1.0, 0, {"format": "e4m3"}),
        ("powers of two", [[1, 0]], 3.0, None, {"format": "mxfp4"}),
        ("own block of 32", [[1, 0]], 1.0, None, {"format": "mxfp4", "granularity": 8}),
        ("Unknown granularity", [[1, 0]], 1.0, None, {"granularity": 0}),
        ("Unknown format", [[1, 0]], 1.0, None, {"format": "int99"}),
    )
    def test_bad_arguments_are_refused(self, message, codes, scale, zero_point, options):
        with self.assertRaisesRegex(ValueError, message):
            QArray.from_codes(codes, scale, zero_point, **{"format": "int4", **options})


class QuantizeLikeTest(parameterized.TestCase):
    @parameterized.parameters(
        *("int8", "uint4", "e4m3", "ternary", "bfloat16", "mxfp4", "mxint8", "nf4"),
        Quantizer("int4", scale="minmax", granularity=16),
        Quantizer("e5m2", scale=1.0),
    )
    def test_it_quantizes_as_the_cache_was(self, quantizer):
        cache = quantize(jnp.zeros((2, 7, 80), jnp.bfloat16), quantizer)
        x = jnp.asarray(normal(80, 3), jnp.bfloat16)
        assert_equal(quantize_like(x, cache, (0,)), quantize(x, quantizer, axis=0))

    @parameterized.parameters(np.float16, ml_dtypes.bfloat16)
    def test_codes_are_rounded_against_a_16_bit_scale(self, dtype):
        cache = quantize(np.zeros((2, 64), np.float32), "int8")
        cache = dataclasses.replace(cache, scale=cache.scale.astype(dtype))
        x = normal(5, 64)
        q = quantize_like(x, cache, (1,))
        scale = (np.abs(x).max(1, keepdims=True) / 127).astype(dtype)
        assert_equal(q.scale, scale)
        codes = np.rint(x / scale.astype(np.float32)).clip(-127, 127)
        np.testing.assert_array_equal(q.levels, codes)
        self.assertTrue(np.isfinite(quantize_like(x * 1e30, cache, (1,)).dequantize()).all())

    @parameterized.parameters("nvfp4", Quantizer("int8", granularity="tensor"))
    def test_one_scale_for_the_tensor_is_refused(self, quantizer):
        with self.assertRaisesRegex(ValueError, "a scale for each row"):
            quantize_like(normal(2, 32), quantize(normal(4, 32), quantizer), (1,))


if __name__ == "__main__":
    absltest.main()
