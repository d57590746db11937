"""The timing tool's bookkeeping. Nothing here depends on how fast anything is."""

import json
import pathlib
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
from absl.testing import absltest

from qscale.benchmark import Timing, compare


class CompareTest(absltest.TestCase):
    def test_contenders_take_turns(self):
        calls = []
        timings = compare({n: (calls.append, (n,)) for n in "abc"}, rounds=3, round_seconds=0)
        self.assertEqual("".join(calls), "aabbcc" + "abc" + "bca" + "cab")
        self.assertLen(timings["a"].rounds, 3)

    def test_only_compilations_after_the_first_call_are_counted(self):
        x = jnp.ones(3)
        contenders = {
            "cached": jax.jit(lambda x: x + 1),
            "fresh": lambda x: jax.jit(lambda x: x + 2)(x),
        }
        timings = compare({n: (f, (x,)) for n, f in contenders.items()}, rounds=2, round_seconds=0)
        self.assertEqual([t.recompilations for t in timings.values()], [0, 3])
        self.assertIn("3 recompilations", str(timings["fresh"]))

    def test_statistics(self):
        timing, baseline = Timing((1, 2, 3, 4, 50), 0, 0), Timing((2, 4, 1, 8, 1), 0, 0)
        self.assertEqual((timing.median, timing.spread, timing.ratio(baseline)), (3, 2 / 3, 0.5))

    def test_the_command_writes_every_curve(self):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        flags = f"--out={folder}", "--largest=2", "--rounds=1", "--format_side=0"
        subprocess.run([sys.executable, "-m", "qscale.benchmark", *flags], check=True)
        records = json.loads((folder / "throughput.json").read_text())["sizes"]
        self.assertContainsSubset({"eager", "XLA", "copy"}, {r["curve"] for r in records})
        self.assertLen({(r["function"], r["direction"]) for r in records}, 7)
        self.assertTrue((folder / "throughput.png").read_bytes().startswith(b"\x89PNG"))
