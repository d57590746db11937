"""Writes into a packed array, such as a KV cache. New rows are quantized, and old ones stay."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics.groups import Axes
from qscale.numerics.qarray import QArray
from qscale.transform.actions import Choose
from qscale.transform.equations import Equation, operand_type, result_type
from qscale.transform.running.tracked import Tracked, bare, floats, is_alike, written_as


def _has_scales_by_row(packed: QArray) -> bool:
    return packed.groups.granularity != "tensor" and packed.tensor_scale is None


def _rows(new: Any, packed: QArray, axes: Axes) -> dict[str, Array]:
    """The rows of `new`, along `axes`, as `packed` holds its own."""
    value = bare(new)
    fits = isinstance(value, QArray) and value.row_axes == axes and is_alike(value, packed)
    if fits and _has_scales_by_row(packed):
        return value.rows()
    return written_as(floats(new), packed, axes).rows()


def _written(
    packed: QArray, new: Any, axes: Axes, write: Callable[[Array, Array], Array]
) -> QArray | None:
    """`packed`, with `write` done to each of its parts, if `new` has whole rows along `axes`."""
    shape = getattr(bare(new), "shape", ())
    if [shape[axis] for axis in axes] != [packed.shape[axis] for axis in packed.row_axes]:
        return None
    added = _rows(new, packed, axes)
    rows = {name: write(part, added[name]) for name, part in packed.rows().items()}
    return packed.with_rows(rows, packed.shape, packed.row_axes)


def _update_slice(equation: Equation, packed: QArray, new: Any, *starts: Array) -> QArray | None:
    def write(old: Array, added: Array) -> Array:
        return lax.dynamic_update_slice(old, added, (*starts, jnp.zeros_like(starts[0])))

    return _written(packed, new, packed.row_axes, write) if starts else None


def _scatter(equation: Equation, packed: QArray, indices: Array, new: Any) -> QArray | None:
    params, numbers = equation.params, equation.params["dimension_numbers"]
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    kept = (axis for axis in range(packed.ndim) if axis not in gone)
    in_update = dict(zip(kept, numbers.update_window_dims))
    if not set(packed.row_axes) <= set(in_update):
        return None
    windows = (*numbers.update_window_dims, operand_type(equation, 2).ndim)
    options = {name: params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}

    def write(old: Array, added: Array) -> Array:
        own_numbers = numbers._replace(update_window_dims=windows)
        return lax.scatter(old, indices, added, own_numbers, **options)

    return _written(packed, new, tuple(in_update[axis] for axis in packed.row_axes), write)


def _joined(equation: Equation, packed: QArray, *others: Any) -> QArray | None:
    stacks = equation.primitive.name == "stack"
    axis, rows = equation.params["axis" if stacks else "dimension"], packed.row_axes
    if not _has_scales_by_row(packed) or (axis in rows and not stacks):
        return None
    parts = [_rows(x, packed, rows) for x in (packed, *others)]
    join = jnp.stack if stacks else jnp.concatenate
    joined = {name: join([part[name] for part in parts], axis) for name in parts[0]}
    axes = tuple(a + (stacks and a >= axis) for a in rows)
    return packed.with_rows(joined, result_type(equation).shape, axes)


_WRITES: dict[str, Callable[..., QArray | None]] = {
    "dynamic_update_slice": _update_slice,
    "scatter": _scatter,
    "concatenate": _joined,
    "stack": _joined,
}


def _is_cache(x: Any) -> bool:
    return isinstance(x, Tracked) and x.is_packed and not x.is_parameter


def _selected(varying: Axes, which: Array, *cases: Any) -> QArray | None:
    """A choice of whole rows, where `which` changes only along the axes `varying`."""
    packed = next(bare(case) for case in cases if _is_cache(case))
    axes = packed.row_axes
    if set(varying) & set(axes) or not _has_scales_by_row(packed):
        return None
    first = tuple(slice(1) if axis in axes else slice(None) for axis in range(packed.ndim))
    by_row = jnp.broadcast_to(which, packed.shape)[first][..., None]
    parts = [_rows(case, packed, axes) for case in cases]
    choose = lambda each: lax.select_n(jnp.broadcast_to(by_row, each[0].shape), *each)
    rows = {name: choose([part[name] for part in parts]) for name in parts[0]}
    return packed.with_rows(rows, packed.shape, axes)


def write(equation: Equation, operands: Sequence[Any], choice: Choose | None) -> Tracked | None:
    """The packed result of an equation that writes whole rows into a packed array, if it does."""
    rule, result = _WRITES.get(equation.primitive.name), None
    if choice and any(map(_is_cache, operands)):
        result = _selected(choice.varying, *operands)
    elif rule and _is_cache(operands[0]):
        result = rule(equation, bare(operands[0]), *operands[1:])
    return None if result is None else Tracked(result)
