import os
import pathlib
import re
import tempfile
from unittest import mock

import jax
import matplotlib.image
import numpy as np
from absl.testing import absltest

from tests.examples import helpers

SCRIPT = "train_language_model.py"
SMALL = "--width=16", "--depth=1", "--length=16", "--batch=8"
UNIT = *SMALL, "--model=unit", "--precision=float32", "--steps=40"
RUN = "unit-float32-width16-rate0.5-seed0"


def validation_losses(output):
    """The table's losses, by model, precision and rate."""
    rows = re.findall(r"(unit|standard) +\S +(\w+) +\S +\d+ +\S +(\S+) +\S +(\S+)", output)
    return {(model, precision, float(rate)): float(loss) for model, precision, rate, loss in rows}


class LanguageModelTest(absltest.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.folder = pathlib.Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        # Compiling is most of the time, and four of the runs are the same program.
        cache = {
            "JAX_COMPILATION_CACHE_DIR": str(cls.folder / "cache"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        }
        cls.enterClassContext(mock.patch.dict(os.environ, cache))
        helpers.run(SCRIPT, *UNIT, *cls.saving_to("whole"))
        cls.whole = helpers.last_state(cls.folder / "whole" / RUN)

    @classmethod
    def saving_to(cls, name):
        return f"--checkpoint_dir={cls.folder / name}", f"--plot={cls.folder / name}.png"

    def test_a_bare_fp8_cast_suits_only_the_unit_scaled_model(self):
        plot = self.folder / "new" / "curves.png"
        flags = *SMALL, "--batch=64", "--steps=60", f"--plot={plot}"
        losses = validation_losses(helpers.run(SCRIPT, *flags))
        unit_float, unit_fp8, standard_float, standard_fp8 = losses.values()
        self.assertLess(max(unit_float, standard_float), 0.6 * np.log(256))
        self.assertAlmostEqual(unit_fp8 / unit_float, 1, delta=0.01)
        self.assertGreater(standard_fp8 / standard_float, 1.02)
        self.assertGreater(matplotlib.image.imread(plot).std(), 0)

    def test_a_sweep_learns_any_file_s_bytes_at_each_rate(self):
        text = self.folder / "text"
        text.write_bytes(b"\xff\x00 caf\xe9\r\n" * 50)
        flags = "--sweep", "--octaves=1", "--precision=float16", f"--text={text}"
        output = helpers.run(SCRIPT, *UNIT, *flags, f"--plot={self.folder / 'sweep.png'}")
        losses = validation_losses(output)
        self.assertEqual(list(losses), [("unit", "float16", rate) for rate in (0.25, 0.5, 1)])
        self.assertLess(min(losses.values()), 0.1)
        self.assertTrue((self.folder / "sweep.png").exists())

    def test_a_killed_run_resumes_bit_for_bit(self):
        folder, flags = self.folder / "killed" / RUN, (*UNIT, *self.saving_to("killed"))
        saved = helpers.kill_after_a_checkpoint(folder, SCRIPT, *flags, "--checkpoint_every=5")
        self.assertLess(saved, 40)
        self.assertIn(f"{40 - saved}/{40 - saved}", helpers.run(SCRIPT, *flags))
        jax.tree.map(np.testing.assert_array_equal, helpers.last_state(folder), self.whole)

    def test_two_processes_train_as_one_does(self):
        helpers.run_on_two_processes(SCRIPT, *UNIT, *self.saving_to("two"))
        close = lambda got, want: np.testing.assert_allclose(got, want, 1e-3, 1e-4)
        jax.tree.map(close, helpers.last_state(self.folder / "two" / RUN), self.whole)

    def test_a_wrong_precision_is_named_with_the_choices(self):
        output = helpers.run(SCRIPT, "--precision=fp4", succeeds=False)
        self.assertRegex(output, "--precision takes any of float32, .*fp4")
