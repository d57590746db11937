"""Packed variables in `flax.serialization` and Orbax."""

import pathlib
import tempfile

import flax.linen as nn
import jax
import numpy as np
import orbax.checkpoint as ocp
from absl.testing import parameterized
from flax import serialization

import qscale
from qscale import Quantizer
from tests import models
from tests.io.test_files import LEVELS, assert_same

# Written by qscale 0.1.0, with the keys of `target()`. It stands for old bytes: never rewrite it.
OLD = (pathlib.Path(__file__).parents[1] / "data" / "state_0.1.0.msgpack").read_bytes()
BY_TENSOR = Quantizer("int4", scale=0.5, granularity="tensor")


def kernel(quantizer, shape=(64, 64), axis=0, seed=0):
    return qscale.quantize(models.normal(*shape, seed=seed), quantizer, axis=axis)


def packed(role, **options):
    model = qscale.quantize_model(nn.Dense(2, **options), {"weight": role})
    x = np.ones((1, 3), np.float32)
    return qscale.pack(model, models.init(model, x), x)["params"]["kernel"]


def target():
    return {"int4": packed("int4"), "uint3": packed("uint3"), "tensor": packed(BY_TENSOR)}


def through_bytes(target, saved):
    return serialization.from_bytes({"k": target}, serialization.to_bytes({"k": saved}))["k"]


class SerializationTest(parameterized.TestCase):
    @parameterized.parameters("int8", "uint3", "e4m3", "mxfp4", "nvfp4", "binary", "bfloat16")
    def test_round_trip_into_an_abstract_target(self, format):
        abstract = jax.eval_shape(lambda: kernel(format, seed=1))
        assert_same(through_bytes(abstract, kernel(format)), kernel(format))

    def test_boxes(self):
        boxed = packed("int4", kernel_init=nn.with_partitioning(nn.initializers.ones, ("a", None)))
        assert_same(through_bytes(jax.tree.map(np.zeros_like, boxed), boxed), boxed)

    @parameterized.parameters(
        (dict(quantizer="e2m1"), "is e2m1 .* state is int4"),
        (dict(quantizer="int8"), "is int8 .* state is int4"),
        (dict(quantizer=Quantizer("int4", granularity=33)), "blocks of 33, .* by row"),
        (dict(quantizer=Quantizer("int4", granularity="tensor")), "by tensor, .* by row"),
        (dict(quantizer=Quantizer("int4", scale="minmax")), "with a zero point, but"),
        (dict(quantizer="int4", axis=1), r"axes \(1,\).* axes \(0,\)"),
        (dict(quantizer="int4", shape=(63, 64)), r"\(63, 64\).*\(64, 64\)"),
    )
    def test_another_layout_is_refused(self, options, message):
        with self.assertRaisesRegex(ValueError, f"The QArray at ./k .*{message}"):
            through_bytes(kernel(**options), kernel("int4"))

    def test_a_float_kernel_is_refused(self):
        with self.assertRaisesRegex(ValueError, "is int4 .* no QArray"):
            through_bytes(kernel("int4"), models.normal(64, 64))

    def assert_old_values(self, restored):
        for name, own in target().items():
            self.assertEqual(restored[name].scale.shape, own.scale.shape)
            self.assertEqual(restored[name].groups, own.groups)
            values = np.divide(LEVELS["int4"], 2) if name == "tensor" else LEVELS[name]
            np.testing.assert_array_equal(restored[name].dequantize(), values)

    def test_old_bytes_still_load(self):
        self.assert_old_values(serialization.from_bytes(target(), OLD))

    def test_an_old_orbax_checkpoint_opens_through_from_state_dict(self):
        path = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()), "checkpoint")
        # `quantize` gives the tree that `pack` once did, with the tensor's scale in each row.
        by_row = target() | {"tensor": kernel(BY_TENSOR, (3, 2))}
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, serialization.from_bytes(by_row, OLD))
            checkpointer.wait_until_finished()
            restored = serialization.from_state_dict(target(), checkpointer.restore(path))
        self.assert_old_values(restored)

    @parameterized.parameters(
        ("int4", "int8", "is int8 .* codes is uint8"),
        ("uint3", Quantizer("uint3", scale="absmax"), "with a zero point"),
    )
    def test_old_bytes_that_do_not_fit_are_refused(self, name, role, message):
        with self.assertRaisesRegex(ValueError, message):
            serialization.from_bytes(target() | {name: packed(role)}, OLD)
