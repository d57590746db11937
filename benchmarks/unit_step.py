"""A training step of the unit-scaled transformer against the standard one's, on one device.

    python benchmarks/unit_step.py
    python benchmarks/unit_step.py --width 1024 --length 512 --batch 16 --precision bfloat16

The models and the step, optimizer included, are those of examples/train_language_model.py, and so
are the flags. The compiled programs' kernels, flops and bytes show what the factors cost whatever
else the machine is doing.
"""

import functools
import pathlib
import re
import sys
from typing import Any

import jax
import optax
import rich
from absl import app, flags
from rich.table import Table

from qscale.benchmark import compare

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "examples"))
import train_language_model as example

FLAGS = flags.FLAGS
flags.DEFINE_integer("rounds", 31, "Times that each step is measured.", 1)
FLAGS.set_default("width", "256")
FLAGS.set_default("length", 128)
FLAGS.set_default("batch", 8)
FLAGS.set_default("precision", list(example.PRECISIONS))


def compiled_step(name: str, precision: str, width: int) -> tuple[Any, tuple[Any, ...]]:
    model = example.MODELS[name](width, FLAGS.depth, **example.PRECISIONS[precision])
    optimizer = model.optimizer(example.RATES[name], optax.cosine_decay_schedule(1.0, FLAGS.steps))
    shape = FLAGS.batch, FLAGS.length + 1
    tokens = jax.random.randint(jax.random.key(0), shape, 0, example.BYTES)
    params = jax.jit(model.init)(jax.random.key(1), tokens)
    arguments = (params, optimizer.init(params)), tokens
    step = jax.jit(functools.partial(example.update, model, optimizer))
    return step.lower(*arguments).compile(), arguments


def costs(program: Any) -> list[str]:
    entry, counts = program.as_text().partition("\nENTRY")[2], program.cost_analysis()
    kernels = len(re.findall(r" (?:fusion|dot|custom-call)\(", entry))
    return [str(kernels), f"{counts['flops'] / 1e9:.2f}", f"{counts['bytes accessed'] / 1e6:.0f}"]


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    title = f"{jax.devices()[0].device_kind}, depth {FLAGS.depth}, {FLAGS.batch} × {FLAGS.length}"
    columns = "precision", "width", "model", "kernels", "Gflop", "MB", "ms", "ratio"
    table = Table(*columns, title=title)
    for precision, width in dict.fromkeys((r.precision, r.width) for r in example.chosen_runs()):
        steps = {name: compiled_step(name, precision, width) for name in example.MODELS}
        timings = compare(steps, rounds=FLAGS.rounds)
        for name, timing in timings.items():
            times = f"{timing.median * 1e3:.3g}", f"{timing.ratio(timings['standard']):.3f}"
            table.add_row(precision, str(width), name, *costs(steps[name][0]), *times)
    rich.print(table)


if __name__ == "__main__":
    app.run(main)
