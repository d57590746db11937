"""Terminal tables."""

import io
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from qscale.numerics.quantizer import Quantizer
from qscale.ops.config import Role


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


def role_name(role: Role, dtype: Any) -> str:
    """What tables call a role, which an array of `dtype` has."""
    if isinstance(role, Quantizer):
        return role.format
    if role is None:
        return jnp.dtype(dtype).name
    return getattr(getattr(role, "func", role), "__name__", "function")
