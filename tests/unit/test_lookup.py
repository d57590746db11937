import jax
import numpy as np
from absl.testing import absltest

import qscale
from qscale import unit
from tests.unit.helpers import assert_close, both_passes, normal


class LookupTest(absltest.TestCase):
    def test_the_gather_holds_nothing_as_large_as_its_table(self):
        jaxpr = str(jax.make_jaxpr(unit.batched_gather)(np.ones((6, 1000)), np.arange(6)))
        self.assertRegex(jaxpr, r"\[6\] =")
        self.assertNotRegex(jaxpr, r"1000\] =")

    def test_an_index_out_of_range_gives_nan_and_spoils_no_other_row(self):
        tables = np.float32([[1, np.inf], [3, 4], [5, 6]])
        got = unit.batched_gather(tables, np.array([0, -1, 2]))
        np.testing.assert_array_equal(got, [1, np.nan, np.nan])

    def test_bytes_index_a_table_of_256_or_more(self):
        table, ids = normal(300, 300), np.uint8([0, 255])
        np.testing.assert_array_equal(unit.embedding(ids, table), table[ids])
        np.testing.assert_array_equal(unit.batched_gather(table[:2], ids), table[[0, 1], ids])

    def test_a_frequent_id_s_float16_gradient_is_summed_in_float32(self):
        ids, table = np.zeros(2**17, int), np.ones((4, 1), np.float16)
        rows, gradient = both_passes(lambda table: unit.embedding(ids, table), (table,), 1.0)
        self.assertEqual(rows.dtype, np.float16)
        np.testing.assert_array_equal(gradient[:, 0], [4, 0, 0, 0])

    def test_a_table_is_quantized_by_row_packed_or_not(self):
        table, ids = normal(5, 8), np.array([4, 1])
        step = np.abs(table).max(1, keepdims=True) / 127
        want = (np.round(table / step) * step)[ids]
        assert_close(unit.embedding(ids, table, config="w8a8"), want)
        assert_close(unit.embedding(ids, qscale.quantize(table, "int8")), want)

    def test_wrong_arguments_are_named(self):
        with self.assertRaisesRegex(TypeError, "ids must be integers, got float32"):
            unit.embedding(normal(5, 8), np.arange(3))
        with self.assertRaisesRegex(ValueError, r"table must have rank 2.*\(5,\)"):
            unit.embedding(np.arange(3), normal(5))
        with self.assertRaisesRegex(ValueError, r"indices must have shape \(5,\).*\(5, 1\)"):
            unit.batched_gather(normal(5, 8), np.zeros((5, 1), int))
