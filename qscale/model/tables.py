"""Terminal tables."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def render(words: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table with the left-aligned columns `words`, then `numbers`. No cell is cut or parsed."""
    columns = (*map(Column, words), *(Column(name, justify="right") for name in numbers))
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for row in rows:
        table.add_row(*map(Text, row))
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def shape_text(shape: Sequence[int]) -> str:
    """A shape, as in 3×3×64."""
    return "×".join(map(str, shape))
