"""The parts of a packed array, seen row by row.

In this view a part has the array's own axes, of size 1 where rows run, and then one axis that holds
the row: its codes or words, its blocks, or its one scale. Whatever moves whole rows of the array
can be done to each part alike.
"""

import jax.numpy as jnp
from jax import Array

from qscale.numerics.formats import Format
from qscale.numerics.groups import Groups


def _row_position(name: str, format: Format, groups: Groups) -> int | None:
    """The axis of the stored part that holds a row. None if the part has the array's own axes."""
    if name == "codes":
        return -1 if format.native else groups.position
    return groups.position if groups.block else None


def to_rows(name: str, part: Array, format: Format, groups: Groups) -> Array:
    """The stored part called `name`, row by row."""
    position = _row_position(name, format, groups)
    if position is None:
        return jnp.expand_dims(part, -1)
    return jnp.expand_dims(jnp.moveaxis(part, position, -1), groups.axes)


def from_rows(name: str, rows: Array, format: Format, groups: Groups) -> Array:
    """The inverse of `to_rows`. An axis of size 1 is repeated where the stored part needs it."""
    position = _row_position(name, format, groups)
    if position is None:
        if rows.size == 1:
            return jnp.broadcast_to(rows.reshape(()), groups.scale_shape)
        return jnp.broadcast_to(rows.squeeze(-1), groups.scale_shape)
    rows = jnp.broadcast_to(rows, (*groups.shape_with_rows(1), rows.shape[-1]))
    return jnp.moveaxis(rows.squeeze(groups.axes), -1, position)
