"""The picture of a report."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

try:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import FuncFormatter, MaxNLocator
except ImportError as error:
    raise ImportError("Plots need Matplotlib: pip install 'qscale[plot]'.") from error

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = {
    **{"act": "#0072B2", "weight": "#E69F00", "bias": "#555555"},
    **{"grad": "#D55E00", "grad_dx": "#009E73", "grad_dw": "#CC79A7"},
    **{"act_bwd": "#0072B2", "weight_bwd": "#E69F00"},
}
_WIDEST = 48  # Binades. A wider range, such as float32's, runs off the axis.
_INCHES_A_ROW, _MOST_INCHES = 0.13, 200


def _limits(rows: Sequence[Any]) -> tuple[float, float]:
    values = [row.rms for row in rows]
    for row in rows:
        if row.largest < row.smallest * 2.0**_WIDEST:
            values += [row.smallest, row.largest]
    logs = [math.log2(value) for value in values if 0 < value < math.inf] or [0]
    return math.floor(min(logs)) - 1, math.ceil(max(logs)) + 1


def _label(row: Any) -> str:
    shares = ("underflow", row.underflow), ("saturate", row.saturation)
    notes = [f"{share:.0%} {name}" for name, share in shares if share >= 0.01]
    notes += [] if 0 < row.rms < math.inf else [f"RMS {row.rms:g}"]
    return ", ".join([row.format, *notes])


def _panel(axes: Any, rows: Sequence[Any], paths: list[str], lanes: int) -> None:
    low, high = _limits(rows)
    for place, path in enumerate(paths):
        own = [row for row in rows if row.path == path]
        if place % 2 == 0:
            axes.axhspan(place - 0.5, place + 0.5, color="0.96", zorder=0)
        for lane, row in enumerate(own):
            y, colour = place + (lane - (len(own) - 1) / 2) / (lanes + 0.5), _COLOURS[row.tensor]
            with np.errstate(divide="ignore"):
                ends, rms = np.log2([row.smallest, row.largest]), np.log2(row.rms)
            bar = np.clip(ends, low, high) + [-0.05, 0.05]  # A single level stays visible.
            axes.plot(bar, [y, y], color=colour, alpha=0.35, linewidth=6, solid_capstyle="butt")
            axes.plot(rms, y, "o", color=colour, markersize=5)
            where = axes.get_yaxis_transform()
            axes.text(1.01, y, _label(row), transform=where, va="center", size=7, parse_math=False)
    axes.set(xlim=(low, high), xlabel="RMS (dot) and the format's range (bar)")
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"$2^{{{round(x)}}}$"))
    axes.grid(axis="x", color="0.88")


def draw(rows: Sequence[Any]) -> Figure:
    """A panel for each direction, a band for each layer, and in it a lane for each tensor."""
    paths = list(dict.fromkeys(row.path for row in rows))
    places = [(row.path, row.direction) for row in rows]
    lanes = max(map(places.count, set(places)), default=1)
    height = min(1.6 + len(paths) * (lanes + 0.5) * _INCHES_A_ROW, _MOST_INCHES)
    width = 11 + 0.07 * max(map(len, paths), default=0)
    figure = Figure(figsize=(width, height), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, direction in zip(panels, ("forward", "backward")):
        own = [row for row in rows if row.direction == direction]
        _panel(axes, own, paths, lanes)
        axes.set_title(direction, loc="left", weight="bold")
        names = dict.fromkeys(row.tensor for row in own)
        dots = [Line2D([], [], color=_COLOURS[n], marker="o", linewidth=0, label=n) for n in names]
        look = dict(frameon=False, borderaxespad=0, handletextpad=0, columnspacing=0.6, fontsize=8)
        if dots:
            axes.legend(handles=dots, ncols=5, loc="lower right", bbox_to_anchor=(1, 1), **look)
    panels[0].set_yticks(range(len(paths)), [path or "/" for path in paths], parse_math=False)
    panels[0].set_ylim(len(paths) - 0.5, -0.5)
    return figure
