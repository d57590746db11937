"""Files of a function's parameters, which may be any pytree."""

import collections
import dataclasses
import functools
import json
import types
from typing import Any, NamedTuple

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from absl.testing import parameterized
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import qscale
from qscale.transform.trees import Calibrated
from tests.io.test_files import FileCase, assert_same, header_of, with_header

KERNEL = np.float32([[7, -1, 0, 7], [-3, 7, -7, 2]])  # int4's levels, which it stores exactly.


class Pair(NamedTuple):
    kernel: Any
    bias: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    kernel: Any
    rest: Any = None
    name: str = dataclasses.field(default="layer", metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Nameless:
    def __init__(self, *children):
        self.children = children

    def tree_flatten(self):
        return self.children, None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def packed(kernel=KERNEL, format="int4"):
    return qscale.quantize(kernel, format, axis=0)


def abstract(tree):
    return jax.eval_shape(lambda: tree)


TREES = {
    "list": lambda kernel: [(kernel, jnp.ones(4)), [None]],
    "named_tuple": lambda kernel: Pair(kernel, jnp.ones(4)),
    "dataclass": lambda kernel: Layer(kernel, [Layer(jnp.ones(1), name="inner")]),
    "nameless": lambda kernel: Nameless(kernel, Nameless()),
    "haiku": lambda kernel: {"net/~/linear": {"w": kernel}, "net": {"~": {"w": jnp.ones(1)}}},
    "frozen": lambda kernel: flax.core.freeze({"params": {"kernel": kernel}}),
    "ordered": lambda kernel: collections.OrderedDict(b=kernel, a=jnp.ones(1)),
    "numbered": lambda kernel: {3: Pair(kernel, {})},
    "bare": lambda kernel: kernel,
}


class PlainTest(FileCase):
    def test_custom_nodes_become_dicts(self):
        one = jnp.ones(1)
        loaded = self.round_trip([Pair(packed(), one), (Layer(one, Nameless(one)),)])
        expected = [{"kernel": packed(), "bias": one}, ({"kernel": one, "rest": {0: one}},)]
        assert_same(loaded, expected)

    def test_static_leaves_are_not_stored(self):
        loaded = self.round_trip({"a": Layer(0.5, [jax.nn.relu, {"mode": "same"}])})
        self.assertEqual(loaded, {"a": {"kernel": 0.5, "rest": [None, {"mode": None}]}})
        self.assertEqual(self.round_trip([jax.nn.gelu, 2]), [None, 2])

    @parameterized.named_parameters(
        ("function_in_variables", {"a": [jax.nn.relu]}, "at /a/0"),
        ("shape", Layer(jax.ShapeDtypeStruct((2,), "f")), "ShapeDtypeStruct at /kernel"),
        ("hidden_array", [types.SimpleNamespace(w=KERNEL)], "SimpleNamespace at /0"),
        ("keys", Layer({(1, 2): KERNEL}), "dict at /kernel"),
        ("nothing", None, "got NoneType"),
        ("function", jax.nn.relu, "pytree of arrays"),
    )
    def test_what_would_be_lost_is_refused(self, tree, message):
        with self.assertRaisesRegex(TypeError, message):
            qscale.save(self.path, tree)
        self.assertFalse(self.path.exists())

    @parameterized.parameters(jnp.asarray, packed)
    def test_calibrated_comes_back_as_itself(self, make):
        tree = {"w": Calibrated(make(KERNEL), {"act_range": jnp.float32(3)})}
        assert_same(self.round_trip(tree), tree)

    def test_calibrated_is_stored_as_documented(self):
        qscale.save(self.path, {"w": Calibrated(KERNEL, {"act_range": np.float32(3)})})
        with safetensors.safe_open(self.path, "numpy") as file:
            self.assertCountEqual(file.keys(), ["w/value", "w/scales/act_range"])
            tree = json.loads(file.metadata()["qscale.tree"])
        self.assertEqual(tree, {"w": ["calibrated", ["array"], {"act_range": ["array"]}]})

    @parameterized.parameters(
        (Calibrated(None, {}), "/value is not an array"),
        (Calibrated(KERNEL, {"act_range": 3}), "/scales is not a dict of arrays"),
    )
    def test_a_malformed_calibrated_is_refused(self, tree, message):
        with self.assertRaisesRegex(ValueError, message):
            qscale.save(self.path, tree)

    def test_a_description_of_a_lone_number_is_refused(self):
        header, tensors = header_of(safetensors.numpy.save({}, {"qscale.version": "1"}))
        header["__metadata__"]["qscale.tree"] = "3"
        self.path.write_bytes(with_header(header, tensors))
        with self.assertRaisesRegex(ValueError, "describes no array or container"):
            qscale.load(self.path)


class LikeTest(FileCase):
    def loaded_like(self, saved, like):
        qscale.save(self.path, saved)
        return qscale.load(self.path, like)

    @parameterized.named_parameters(TREES.items())
    def test_the_classes_are_likes_and_the_values_the_files(self, make):
        zeros = jax.tree.map(jnp.zeros_like, make(KERNEL))
        calibrated = Calibrated(packed(), {"act_range": jnp.float32(3)})
        for kernel in (jnp.asarray(KERNEL), packed(), calibrated):
            saved = make(kernel)
            for like in (zeros, abstract(zeros), abstract(saved)):
                assert_same(self.loaded_like(saved, like), saved)

    def test_static_leaves_are_likes_and_numbers_the_files(self):
        saved = Layer(KERNEL, [jax.nn.relu, 7, jnp.int32(8), None], name="saved")
        like = Layer(KERNEL, [jax.nn.gelu, 0, 0, 0.5], name="like")
        loaded = self.loaded_like(saved, like)
        self.assertEqual((loaded.name, loaded.rest), ("like", [jax.nn.gelu, 7, 8, 0.5]))

    def test_the_files_dtype_stays(self):
        self.assertEqual(self.loaded_like([jnp.bfloat16(KERNEL)], [KERNEL])[0].dtype, jnp.bfloat16)

    def test_model_is_another_name_for_like(self):
        qscale.save(self.path, saved := Pair(jnp.ones(2), None))
        assert_same(qscale.load(self.path, model=saved), saved)

    def test_a_stack_fits_whether_its_axes_are_stacked_or_ordinary(self):
        kernels = np.stack([KERNEL, 2 * KERNEL, -KERNEL])
        stacked, ordinary = jax.vmap(packed)(kernels), qscale.quantize(kernels, "int4", axis=1)
        for saved in (stacked, ordinary):
            for like in (kernels, stacked, ordinary):
                (loaded,) = self.loaded_like([saved], [like])
                np.testing.assert_array_equal(loaded.dequantize(), kernels)

    @parameterized.named_parameters(
        ("shape", [packed()], [KERNEL.T], r"/0 is \(2, 4\) there and \(4, 2\) here"),
        ("missing", {}, {"a": KERNEL}, "the file lacks /a"),
        ("extra", [KERNEL, KERNEL], [KERNEL], "only the file has /1"),
        ("fields", Pair(KERNEL, 1), Layer(KERNEL), "lacks /rest; only the file has /bias"),
        ("kind", [packed()], [np.int32(KERNEL)], "/0 is floats there and integers here"),
        ("format", [packed()], [packed(format="int8")], "int4 .* there and int8 .* here"),
        ("float", [KERNEL], [packed()], "not packed there and int4"),
        ("none_here", [KERNEL], [None], r"an array of shape \(2, 4\) there and None here"),
        ("none_there", [None], [[KERNEL]], "None there and of type list here"),
        ("static", [packed()], [jax.nn.relu], "a QArray of shape"),
        ("container", [[KERNEL]], [KERNEL], "of type list there and an array"),
        ("scales", [KERNEL], [Calibrated(KERNEL, {})], "of type Calibrated here"),
        ("many", [], [KERNEL] * 5, "lacks /2, and 2 more"),
    )
    def test_a_difference_is_named(self, saved, like, message):
        with self.assertRaisesRegex(ValueError, f"does not fit this .*{message}"):
            self.loaded_like(saved, like)

    def test_a_linen_module_is_refused(self):
        with self.assertRaisesRegex(TypeError, "got Dense. For Linen"):
            self.loaded_like({}, nn.Dense(2))

    @parameterized.parameters(AxisType.Auto, AxisType.Explicit)
    def test_values_are_sharded_as_likes_arrays(self, axis_type):
        sharding = NamedSharding(jax.make_mesh((4,), ("a",), (axis_type,)), P(None, "a"))
        saved = Pair(Calibrated(packed(format="int8"), {"act_range": jnp.ones(())}), KERNEL)
        shape = jax.ShapeDtypeStruct(KERNEL.shape, "f", sharding=sharding)
        for kernel in (shape, jax.device_put(KERNEL, sharding)):
            loaded = self.loaded_like(saved, Pair(kernel, kernel))
            self.assertEqual(loaded.bias.sharding, sharding)
            self.assertEqual(loaded.kernel.value.codes.sharding.spec, P("a", None))

    def test_boxes_are_likes(self):
        mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,))
        box = functools.partial(nn.Partitioned, names=(None, "a"), mesh=mesh)
        like = {"kernel": box(KERNEL), "other": box(KERNEL)}
        loaded = self.loaded_like({"kernel": packed(), "other": box(2 * KERNEL)}, like)
        for result in (loaded, self.loaded_like(loaded, loaded)):
            self.assertEqual((result["kernel"].scale.mesh, result["other"].mesh), (mesh, mesh))
            self.assertEqual(result["kernel"].scale.names, (None, "a"))
            np.testing.assert_array_equal(result["other"].value, 2 * KERNEL)
