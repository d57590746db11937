"""What a NumPy-style index does to the rows of an array."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qscale.numerics.groups import Axes, Groups

Index = Any
"""Whatever can stand between the brackets of a JAX array."""


class RowIndex(NamedTuple):
    """An index that picks whole rows.

    Attributes:
        for_parts: The same choice, for a part that is seen row by row (see `rows`).
        shape: The shape of the array that it gives.
        axes: The axes of that array that rows run along.
    """

    for_parts: tuple[Index, ...]
    shape: tuple[int, ...]
    axes: Axes


def _axes_consumed(entry: Index) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    if isinstance(entry, list | tuple | bool):
        entry = jnp.asarray(entry)
    is_mask = getattr(entry, "dtype", None) == np.bool_
    return entry.ndim if is_mask else 1


def _takes_all(entry: Index, size: int) -> bool:
    if not isinstance(entry, slice):
        return False
    if all(bound is None for bound in (entry.start, entry.stop, entry.step)):
        return True
    numbers = entry.start, entry.stop, entry.step, size
    is_static = all(isinstance(number, int | np.integer | None) for number in numbers)
    return is_static and entry.indices(size) == (0, size, 1)


def _indexed_shape(shape: tuple[int, ...], index: Index) -> tuple[int, ...]:
    return jax.eval_shape(lambda: jnp.zeros(shape, bool)[index]).shape


def as_row_index(index: Index, groups: Groups) -> RowIndex | None:
    """`index` as a choice of whole rows, or None if it cuts or reorders a row."""
    shape = _indexed_shape(groups.shape, index)  # A bad index raises JAX's own error here.
    entries = list(index) if isinstance(index, tuple) else [index]
    if not any(entry is Ellipsis for entry in entries):
        entries.append(Ellipsis)
    counts = [_axes_consumed(entry) for entry in entries]
    axis = 0
    for place, (entry, count) in enumerate(zip(entries, counts)):
        if entry is Ellipsis:
            count = len(groups.shape) - sum(counts)
        elif any(axis <= row_axis < axis + count for row_axis in groups.axes):
            if not _takes_all(entry, groups.shape[axis]):
                return None
            entries[place] = slice(None)
        axis += count
    # Index arrays reorder the axes. The rows' axes are those whose sizes follow the rows' sizes.
    short, long = (_indexed_shape(groups.shape_with_rows(n), tuple(entries)) for n in (1, 2))
    axes = tuple(axis for axis in range(len(shape)) if short[axis] != long[axis])
    return RowIndex((*entries, slice(None)), shape, axes)
