import dataclasses
import json
import os
import pathlib
import struct
import tempfile
import time
import tracemalloc
import zlib
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from absl.testing import parameterized

import qscale
from qscale import Quantizer
from tests import models

# Written by qscale 0.1.0 from `version_1_contents()`. It stands for old files: never rewrite it.
VERSION_1 = pathlib.Path(__file__).parents[1] / "data" / "version1.safetensors"
# The same for format version 2, from `version_2_contents()`.
VERSION_2 = VERSION_1.with_name("version2.safetensors")
LEVELS = {
    "int8": [[127, -64], [1, 127], [0, 3]],
    "int4": [[7, -1], [-3, 7], [0, 2]],
    "uint3": [[-2, 0], [5, 7], [1, 3]],
    "e4m3": [[448, 0.5], [-3.5, -448], [0, 26]],
    "mxfp4": [[6, 0.5], [-1.5, -4], [0, 3]],
    "binary": [[1, -1], [-1, -1], [1, 1]],
}
SCALES = [-0.25, 3]


def version_1_contents():
    """Kernels whose values are levels of their formats, so that they are stored exactly."""
    params = {f: {"kernel": qscale.quantize(np.float32(x), f, axis=0)} for f, x in LEVELS.items()}
    bias = nn.Partitioned(jnp.bfloat16([1.5, -2]), ("columns",))
    return {"params": params | {"a/b": {"bias": bias}}, "other": {0: [jnp.int32(7), None]}}


def version_2_contents():
    """Adds 16-bit scales of both signs, which turn int4's levels into `LEVELS["int4"] * SCALES`."""
    contents = version_1_contents()
    kernel = contents["params"]["int4"]["kernel"]
    for dtype in ("float16", "bfloat16"):
        contents[dtype] = dataclasses.replace(kernel, scale=jnp.asarray([SCALES], dtype))
    return contents


def nested(levels):
    tree = 1
    for _ in range(levels):
        tree = {"a": tree}
    return tree


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


class FileCase(parameterized.TestCase):
    def setUp(self):
        self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.path = self.folder / "model.safetensors"

    def round_trip(self, variables):
        qscale.save(self.path, variables)
        return qscale.load(self.path)


class RoundTripTest(FileCase):
    @parameterized.parameters(
        *(("int3", (5, 7), 0), ("int12", (4, 33), 1), ("uint8", (2, 3, 4), (0, 2))),
        *(("nvfp4", (40, 3), 0), ("mxfp6_e3m2", (3, 70), 1), ("nf4", (3, 3, 9, 2), (0, 1, 2))),
        *(("bfloat16", (2, 2), 0), ("int4", (0, 3), 0), ("e5m2", (), 0)),
        (Quantizer("ternary", granularity="tensor"), (64, 2), 0),
    )
    def test_packed_arrays_and_stacks_of_them(self, quantizer, shape, axis):
        x = jnp.bfloat16(models.normal(2, *shape))
        stack = jax.vmap(lambda x: qscale.quantize(x, quantizer, axis=axis))(x)
        variables = {"stack": stack, "one": jax.tree.map(lambda leaf: leaf[0], stack)}
        assert_same(self.round_trip(variables), variables)

    def test_other_variables(self):
        variables = {
            "a/b": {"": np.arange(6.0).reshape(2, 3).T, "Straße": jnp.array([True, False])},
            "a": {"b": {"": jnp.float16(3)}, "empty": {}},
            "a%2Fb": {"": np.int64(2**40)},
            "numbered": {1: (jnp.zeros((0, 2)), [2, 0.5, None])},
            "box": nn.LogicallyPartitioned(jnp.ones((2, 2)), (("x", "y"), None)),
        }
        assert_same(self.round_trip(variables), variables)

    def test_random_keys(self):
        key = jax.random.split(jax.random.key(3, impl="rbg"))
        self.assertTrue((self.round_trip({"key": key})["key"] == key).all())

    def test_version_1_still_loads(self):
        loaded = qscale.load(VERSION_1)
        for name, levels in LEVELS.items():
            np.testing.assert_array_equal(loaded["params"][name]["kernel"].dequantize(), levels)
        assert_same(loaded["params"]["a/b"], version_1_contents()["params"]["a/b"])
        self.assertEqual(loaded["other"], {0: [7, None]})

    def test_version_2_still_loads(self):
        loaded = qscale.load(VERSION_2)
        for name, levels in LEVELS.items():
            np.testing.assert_array_equal(loaded["params"][name]["kernel"].dequantize(), levels)
        for dtype in ("float16", "bfloat16"):
            self.assertEqual(loaded[dtype].scale.dtype, dtype)
            values = np.multiply(LEVELS["int4"], SCALES)
            np.testing.assert_array_equal(loaded[dtype].dequantize(), values)

    def test_the_checksums_are_the_documented_ones(self):
        qscale.save(self.path, {"b": np.int16([[1, 2]]), "a": np.bool_(True)})
        metadata = header_of(self.path.read_bytes())[0]["__metadata__"]
        crc = lambda data: f"{zlib.crc32(data):08x}"
        self.assertEqual(metadata["qscale.version"], "2")
        self.assertEqual(metadata["qscale.tree_crc32"], crc(b'{"b":["array"],"a":["array"]}'))
        expected = [crc(b"bool[]\1"), crc(b"int16[1, 2]\1\0\2\0")]
        self.assertEqual(json.loads(metadata["qscale.tensor_crc32"]), expected)

    def test_odd_values_and_the_limits_themselves(self):
        numbers = [float("nan"), float("-inf"), 2**80, True]
        variables = {"numbers": numbers, "deep": nested(99), "axes": np.ones((1,) * 32, "f")}
        loaded = self.round_trip(variables | {"big_endian": np.array([1, 2], ">i4")})
        self.assertEqual(loaded.pop("big_endian").tolist(), [1, 2])
        np.testing.assert_equal(jax.device_get(loaded), variables)

    def test_the_layout_is_the_documented_one(self):
        qscale.save(self.path, version_1_contents())
        tensors = safetensors.numpy.load_file(self.path)
        codes = lambda name: tensors[f"params/{name}/kernel/codes"].tolist()
        self.assertEqual(codes("int8"), [[127, 1, 0], [-64, 127, 3]])
        self.assertEqual(codes("int4"), [[0xD7, 0x7F], [0x00, 0x02]])
        self.assertEqual(codes("binary"), [[0b010, 0b011]])
        self.assertIn("params/a%2Fb/bias", tensors)


class SizeTest(FileCase):
    def packed(self, config, inputs, outputs):
        model, x = qscale.quantize_model(nn.Dense(outputs), config), np.ones((1, inputs), "f")
        variables = models.init(model, x)
        qscale.save(self.path, packed := qscale.pack(model, variables, x))
        return packed["params"]["kernel"], qscale.summary(model, variables, x)

    def test_a_64_by_32_binary_kernel_takes_256_bytes(self):
        kernel, summary = self.packed("binary", 64, 32)
        in_file = safetensors.numpy.load_file(self.path)
        stored = sum(x.nbytes for name, x in in_file.items() if "kernel" in name)
        (layer,) = summary.layers
        self.assertEqual((layer.code_bytes, layer.nbytes, kernel.nbytes, stored), (256,) * 4)

    @parameterized.parameters("w8", "w4", "nvfp4", "binary", "bitnet")
    def test_a_file_is_within_2_percent_of_the_summary(self, config):
        _, summary = self.packed(config, 512, 512)  # 1 MiB in float32.
        self.assertBetween(self.path.stat().st_size / summary.nbytes, 1, 1.02)

    def test_loading_makes_no_float_copy(self):
        kernel, _ = self.packed("w4", 1024, 1024)
        before = {id(x): x for x in jax.live_arrays()}
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        loaded = qscale.load(self.path)
        on_host = tracemalloc.get_traced_memory()[1]
        on_device = sum(x.nbytes for x in jax.live_arrays() if id(x) not in before)
        self.assertLess(on_host, 2 * kernel.nbytes)  # Floats would take 7.5 times as much.
        self.assertEqual(on_device, kernel.nbytes + loaded["params"]["bias"].nbytes)


class SaveTest(FileCase):
    @parameterized.parameters("safetensors.numpy.save_file", "os.fsync")
    def test_a_failure_leaves_the_old_file_and_nothing_else(self, step):
        old = self.round_trip({"x": jnp.ones(3)})

        def disk_full(*arguments):
            if len(arguments) > 1:
                pathlib.Path(arguments[1]).write_bytes(b"half a file")
            raise OSError("No space left on device")

        with mock.patch(step, disk_full), self.assertRaisesRegex(OSError, "No space"):
            qscale.save(self.path, {"x": jnp.zeros(3)})
        assert_same(qscale.load(self.path), old)
        self.assertEqual(list(self.folder.iterdir()), [self.path])

    def test_modes_and_links_are_as_open_would_leave_them(self):
        (ordinary := self.folder / "ordinary").write_bytes(b"")
        self.round_trip({})
        self.assertEqual(self.path.stat().st_mode, ordinary.stat().st_mode)
        self.path.chmod(0o640)
        (link := self.folder / "link").symlink_to(self.path)
        qscale.save(link, {"x": 1})
        self.assertEqual((qscale.load(self.path), link.is_symlink()), ({"x": 1}, True))
        self.assertEqual(self.path.stat().st_mode & 0o777, 0o640)

    @parameterized.parameters(
        (models.Block(), TypeError, "dict of variables"),
        ({"a": {"b": "text"}}, TypeError, "Cannot save the str at /a/b"),
        ({"a": np.array(["text"])}, TypeError, "a has the dtype"),
        ({1: np.ones(1), "1": np.ones(1)}, ValueError, "'1' is taken"),
    )
    def test_what_a_file_cannot_hold(self, variables, error, message):
        with self.assertRaisesRegex(error, message):
            qscale.save(self.path, variables)
        self.assertEmpty(os.listdir(self.folder))

    @parameterized.named_parameters(
        ("sliced", lambda q: jax.tree.map(lambda x: x[:1], q), "codes is uint8.1, 2.*needs"),
        ("cast", lambda q: jax.tree.map(jnp.bfloat16, q), "codes has been lost in a cast"),
        ("signed_words", lambda q: jax.tree.map(jnp.int32, q), "codes is int32"),
        ("no_codes", lambda q: jax.tree.map(lambda x: None, q), "must have codes"),
        ("numbers", lambda q: jax.tree.map(lambda x: 1, q), "is not an array"),
        ("values", lambda q: q.astype(jnp.float8_e5m2fnuz), "float8_e5m2fnuz"),
        ("names", lambda q: nn.Partitioned(q, (object(),)), "has the axis names"),
        ("deep", lambda q: nested(100), "nested over 100 levels"),
        ("very_deep", lambda q: nested(5000), "nested over 100 levels"),
        ("axes", lambda q: np.ones((1,) * 33), "33 axes, and the limit is 32"),
        ("surrogate", lambda q: {"\ud800": 1}, "surrogate"),
        ("description", lambda q: {"k" * 2**25: 1}, "header takes"),
        ("header", lambda q: {'"' * (2**23 + 9): 1}, "header takes"),
    )
    def test_what_load_would_refuse_replaces_no_file(self, spoil, message):
        old = self.round_trip({"x": jnp.ones(3)})
        kernel = version_1_contents()["params"]["int4"]["kernel"]
        with self.assertRaisesRegex(ValueError, f"Cannot save.*{message}") as caught:
            qscale.save(self.path, {"kernel": spoil(kernel)})
        self.assertLess(len(str(caught.exception)), 600)
        assert_same(qscale.load(self.path), old)

    def test_a_missing_folder_or_file_is_named(self):
        with self.assertRaisesRegex(FileNotFoundError, "no folder .*missing"):
            qscale.save(self.folder / "missing" / "model", {})
        with self.assertRaisesRegex(FileNotFoundError, "model.safetensors"):
            qscale.load(self.path)


def header_of(data):
    (length,) = struct.unpack("<Q", data[:8])
    return json.loads(data[8 : 8 + length]), data[8 + length :]


def with_header(header, tensors):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + tensors


class DamageTest(FileCase):
    def refused(self, data, message):
        """No tensor is read before the error."""
        self.path.write_bytes(data)
        with mock.patch("jax.device_put") as put, self.assertRaisesRegex(ValueError, message):
            qscale.load(self.path)
        put.assert_not_called()

    def test_truncated_anywhere(self):
        data = VERSION_1.read_bytes()
        for length in (0, 5, 8, 100, len(data) - 60, len(data) - 1):
            self.refused(data[:length], "model.safetensors is truncated")

    def test_foreign(self):
        self.refused(b"PK\x03\x04 is how a zip file starts", "not a safetensors file")
        self.refused(safetensors.numpy.save({"x": np.ones(2)}), "qscale.save did not write it")

    @parameterized.parameters(
        ("qscale.version", "1", "3", "version '3'.*upgrade qscale"),
        ("qscale.version", "1", "one", "version 'one'.*damaged"),
        ("qscale.tree", '{"params"', '"params"', "has no JSON"),
        ("qscale.tree", '"a/b"', '"c"', "lacks the tensor 'params/c/bias'"),
        ("qscale.tree", ',"zero_point":["array"]', "", "nothing describes.*zero_point"),
        ("qscale.tree", '"qarray","int4"', '"qarray","int77"', "unknown format 'int77'"),
        ("qscale.tree", '"qarray","int4"', '"qarray","int2"', r"codes is uint8\[2, 2\].*\[1, 2\]"),
        ("qscale.tree", '"qarray","int8"', '"qarray","uint8"', "codes is int8.*needs uint8"),
        ("qscale.tree", "[3,2]", "[3000000000000,2]", "of shape .3000000000000, 2. needs"),
        ("qscale.tree", "[3,2]", "[-3,2]", "has shape"),
        ("qscale.tree", "[0]", "[5]", "has the axes"),
        ("qscale.tree", '"axis"', "2", "scale is float32"),
        ("qscale.tree", '["array"]', '["pickle"]', "unknown description"),
    )
    def test_metadata_that_does_not_fit(self, key, old, new, message):
        header, tensors = header_of(VERSION_1.read_bytes())
        self.assertIn(old, header["__metadata__"][key])
        header["__metadata__"][key] = header["__metadata__"][key].replace(old, new, 1)
        self.refused(with_header(header, tensors), message)

    def test_a_changed_tensor_is_named(self):
        header, tensors = header_of(VERSION_2.read_bytes())
        for name in header.keys() - {"__metadata__"}:
            changed = bytearray(tensors)
            changed[header[name]["data_offsets"][1] - 1] ^= 1
            self.path.write_bytes(with_header(header, changed))
            with self.assertRaisesRegex(ValueError, f"damaged: the tensor '{name}' does not match"):
                qscale.load(self.path)

    def test_no_changed_byte_goes_unnoticed(self):
        qscale.save(self.path, {"w": np.float32([[1, 2]]), "step": 7})
        data = self.path.read_bytes()
        for place in range(len(data)):
            for bits in (1, 3, ord("F") ^ ord("I")):
                changed = bytearray(data)
                changed[place] ^= bits
                self.path.write_bytes(changed)
                with self.assertRaises(ValueError, msg=bytes(changed)):
                    qscale.load(self.path)

    @parameterized.named_parameters(
        ("axes", ["int4", "float32", [1] * 8000, list(range(8000)), "axis"], "8000 axes"),
        ("contracted", ["int4", "float32", [3], list(range(10**5)), "axis"], "has the axes"),
        ("size", ["int4", "float32", [10**4000], [0], "axis"], "has shape"),
        ("format", ["x" * 10**5, "float32", [3], [0], "axis"], "unknown format"),
        ("dtype", ["int4", [[0] * 99] * 99, [3], [0], "axis"], "has the dtype"),
        ("granularity", ["int4", "float32", [3], [0], "x" * 10**5], "has the granularity"),
    )
    def test_a_huge_description_gets_a_quick_short_refusal(self, fields, message):
        key = "k" * 10**4
        tree = json.dumps({key: ["qarray", *fields, {"codes": ["array"]}]})
        metadata = {"qscale.version": "1", "qscale.tree": tree}
        safetensors.numpy.save_file({f"{key}/codes": np.zeros(2, "u1")}, self.path, metadata)
        start = time.thread_time()
        with self.assertRaisesRegex(ValueError, message) as caught:
            qscale.load(self.path)
        self.assertLess(time.thread_time() - start, 0.5)
        self.assertLess(len(str(caught.exception)), 600)

    @parameterized.parameters(101, 10**5)
    def test_deep_nesting(self, levels):
        metadata = {"qscale.version": "1", "qscale.tree": '{"a":' * levels + "1" + "}" * levels}
        self.refused(safetensors.numpy.save({}, metadata), "nested over 100 levels")

    def test_a_header_over_the_limit(self):
        self.refused(with_header({"__metadata__": {"a": "x" * 2**25}}, b""), "limit is 33,554,432")

    def test_a_tensor_that_claims_terabytes(self):
        header, tensors = header_of(VERSION_1.read_bytes())
        header["params/int8/kernel/codes"]["shape"] = [2**21, 2**21]
        self.refused(with_header(header, tensors), "truncated, or is not")

    def test_any_change_to_the_description_loads_or_is_named(self):
        header, tensors = header_of(VERSION_1.read_bytes())
        text, random = header["__metadata__"]["qscale.tree"], np.random.default_rng(0)
        values = [None, True, -1, 2**70, 1.5, "", "array", [], [[]], {}, ["array"], {"codes": 1}]
        refusals = 0
        for _ in range(300):
            parent = tree = json.loads(text)
            while True:
                keys = list(parent) if isinstance(parent, dict) else range(len(parent))
                key = keys[random.integers(len(keys))]
                if not isinstance(parent[key], list | dict) or random.random() < 0.15:
                    break
                parent = parent[key]
            parent[key] = values[random.integers(len(values))]
            header["__metadata__"]["qscale.tree"] = json.dumps(tree)
            self.path.write_bytes(with_header(header, tensors))
            try:
                qscale.load(self.path)
            except ValueError as error:
                self.assertIn("is inconsistent: ", str(error))
                refusals += 1
        self.assertGreater(refusals, 200)
