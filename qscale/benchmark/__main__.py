"""Times qscale's functions against size and by format, and writes throughput.png and .json."""

import json
import pathlib
from typing import Any

import jax
from absl import app, flags

from qscale.benchmark import throughput
from qscale.ops.backend import kernels_available

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise SystemExit('The plots need matplotlib: pip install ".[plot]" in the clone.') from error

_OUT = flags.DEFINE_string("out", ".", "The folder to write to.")
_LARGEST = flags.DEFINE_integer("largest", 8, "Sizes run from 10² to this power of ten.", 2)
_ROUNDS = flags.DEFINE_integer("rounds", 7, "Measurements of each point.", 1)
_FORMATS = flags.DEFINE_integer("format_side", 4096, "Time each format on this square; 0: skip.", 0)

_STYLES = {"eager": "C1o-", "XLA": "C0s-", "Pallas": "C2^-", "copy": "k--"}


def _plot(records: list[dict[str, Any]], title: str, path: pathlib.Path) -> None:
    figure = Figure(figsize=(13, 6), layout="constrained")
    grid = figure.subplots(2, len(throughput.SUBJECTS), sharex=True, sharey=True)
    for row, direction in zip(grid, ("forward", "backward")):
        row[0].set_ylabel("elements a second")
        for axes, name in zip(row, throughput.SUBJECTS):
            axes.set(title=f"{name}, {direction}", xlabel="elements")
            shown = [r for r in records if (r["function"], r["direction"]) == (name, direction)]
            for curve, style in _STYLES.items():
                points = [
                    (r["size"], r["elements_per_second"]) for r in shown if r["curve"] == curve
                ]
                if points:
                    axes.loglog(*zip(*points), style, label=curve, markersize=4)
            if shown:
                axes.grid(alpha=0.3)
            else:
                axes.text(0.5, 0.5, "codes have no gradient", ha="center", transform=axes.transAxes)
    grid[0, 0].legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=80)


def main(argv: list[str]) -> None:
    """Measures, prints and writes."""
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    folder = pathlib.Path(_OUT.value)
    folder.mkdir(parents=True, exist_ok=True)
    title = f"{jax.devices()[0].device_kind}, jax {jax.__version__}"
    sizes, formats = [], []
    powers = [10**power for power in range(2, _LARGEST.value + 1)]
    for record in throughput.against_size(powers, _ROUNDS.value, kernels_available()):
        sizes.append(record)
        line = "{function:16}{direction:9}{curve:7}{size:>11,}{elements_per_second:10.2e} a second"
        print(line.format(**record))
    for record in throughput.by_format(_FORMATS.value, _ROUNDS.value) if _FORMATS.value else ():
        formats.append(record)
        print("fake_quantize {format:12}{copies:5.2f} times a copy".format(**record))
    results = {"machine": title, "sizes": sizes, "formats": formats}
    (folder / "throughput.json").write_text(json.dumps(results, indent=1))
    _plot(sizes, title, folder / "throughput.png")
    print(f"Wrote throughput.json and throughput.png in {folder.resolve()}")


if __name__ == "__main__":
    app.run(main)
