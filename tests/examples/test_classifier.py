"""The classifier example, run as a program."""

import gzip
import pathlib
import re
import tempfile

import jax
import numpy as np
from absl.testing import parameterized

from examples import image_data
from tests.examples import helpers
from tests.reference import assert_close

SCRIPT = "train_classifier.py"
SMALL = "--width=4", "--nobaseline"


def row(output, name):
    """The accuracy, step time, memory and kernel bytes in the table."""
    (line,) = (line for line in output.splitlines() if re.match(rf"\W+{name} ", line))
    return [float(number.replace(",", "")) for number in re.findall(r" (\d[\d.,]*)", line)]


def write_idx(path, array):
    data = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


class ClassifierTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def write_data(self, name="{}-{}-idx{}-ubyte"):
        labels = np.arange(64, dtype=np.uint8) % 3
        images = np.random.default_rng(0).integers(0, 256, (64, 7, 9), np.uint8)
        for part in "train", "t10k":
            write_idx(self.folder / name.format(part, "images", 3), images)
            write_idx(self.folder / name.format(part, "labels", 1), labels)
        return images, labels

    def test_the_default_run_reaches_98_percent_in_less_memory_than_float(self):
        output = helpers.run(SCRIPT)
        ours, flax = row(output, "w8a8"), row(output, "float")
        self.assertGreaterEqual(ours[0], 98)
        self.assertLess(ours[2], 0.7 * flax[2])

    def test_a_size_budget_is_met(self):
        output = helpers.run(SCRIPT, *SMALL, "--size_budget=1000")
        self.assertBetween(row(output, "mixed")[3], 950, 1050)

    def test_bop_leaves_binary_kernels_on_mnist_format_files(self):
        self.write_data()
        flags = "--config=binary", "--optimizer=bop", f"--checkpoint_dir={self.folder}"
        helpers.run(SCRIPT, *SMALL, *flags, f"--data={self.folder}", "--batch=32")
        kernel = helpers.last_state(self.folder / "binary")[0]["params"]["QuantConv_1"]["kernel"]
        np.testing.assert_array_equal(np.abs(kernel), 1)

    @parameterized.parameters("{}-{}-idx{}-ubyte", "{}-{}-idx{}-ubyte.gz", "{}-{}.idx{}-ubyte")
    def test_files_are_read_under_their_usual_names(self, name):
        images, labels = self.write_data(name)
        for split in image_data.mnist_format(self.folder):
            assert_close(tuple(split), (images[..., None] / 255, labels), 1e-6)

    @parameterized.parameters(
        ("", -5, "bytes of data"), ("", 2, "not an IDX"), (".gz", -5, "Cannot read")
    )
    def test_a_damaged_file_is_named(self, suffix, end, message):
        self.write_data("{}-{}-idx{}-ubyte" + suffix)
        path = self.folder / f"t10k-images-idx3-ubyte{suffix}"
        path.write_bytes(path.read_bytes()[:end])
        with self.assertRaisesRegex(ValueError, f"(?=.*t10k-images).*{message}"):
            image_data.mnist_format(self.folder)

    def test_a_killed_run_resumes_bit_for_bit_with_its_scale_state(self):
        flags = *SMALL, "--config=ema8", "--epochs=2", "--checkpoint_every=5"
        whole, resumed = (f"--checkpoint_dir={self.folder / name}" for name in ("whole", "resumed"))
        helpers.run(SCRIPT, *flags, whole)
        step = helpers.kill_after_a_checkpoint(
            self.folder / "resumed/ema8", SCRIPT, *flags, resumed
        )
        self.assertLess(step, helpers.saved_steps(self.folder / "whole/ema8")[-1])
        self.assertIn(
            "same flags", helpers.run(SCRIPT, *flags, resumed, "--seed=1", succeeds=False)
        )
        helpers.run(SCRIPT, *flags, resumed)
        states = [helpers.last_state(self.folder / name / "ema8") for name in ("whole", "resumed")]
        self.assertIn("quant", states[0][0])
        jax.tree.map(np.testing.assert_array_equal, *states)

    def test_two_processes_take_one_devices_step(self):
        flags = *SMALL, "--config=w8", "--epochs=1", "--batch=1400"
        helpers.run(SCRIPT, *flags, "--cpu_devices=1", f"--checkpoint_dir={self.folder / 'one'}")
        helpers.run_on_two_processes(SCRIPT, *flags, f"--checkpoint_dir={self.folder / 'two'}")
        one, two = (helpers.last_state(self.folder / name / "w8") for name in ("one", "two"))
        assert_close(two, one, 1e-3)
