"""Carries out a view of a tracked value. A packed one stays packed where it can."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from qscale.numerics.qarray import QArray
from qscale.transform import equations, views
from qscale.transform.equations import Equation
from qscale.transform.running.tracked import Tracked, floats


def _fill_value(equation: Equation) -> float | None:
    """What a gather gives for an index out of range, if it does not clip it."""
    if equation.params.get("mode") != lax.GatherScatterMode.FILL_OR_DROP:
        return None
    fill = equation.params["fill_value"]
    return math.nan if fill is None else float(fill)


def _filled(packed: QArray, equation: Equation, indices: Any) -> QArray:
    """Gathered rows, with NaN or 0 for the scale of each that was out of range."""
    operand = equations.operand_type(equation)
    ones = equations.rebind(equation, [jnp.ones(operand.shape, operand.dtype), indices])[0]
    first = tuple(slice(1) if axis in packed.row_axes else slice(None) for axis in range(ones.ndim))
    rows, factor = packed.rows(), ones[first][..., None].astype(jnp.float32)
    blocks = packed.groups.scale_shape[packed.groups.position] if packed.groups.block else 1
    scale = rows.get("scale", jnp.ones(blocks, jnp.float32)).astype(jnp.float32) * factor
    if "zero_point" in rows:
        rows["zero_point"] = jnp.broadcast_to(rows["zero_point"], scale.shape)
    return packed.with_rows(rows | {"scale": scale}, packed.shape, packed.row_axes)


def _takes_codes(equation: Equation) -> bool:
    """Whether the equation does no more than codes and scales can follow."""
    fill = _fill_value(equation)
    return equation.primitive.name != "reshard" and (not fill or math.isnan(fill))


def results(equation: Equation, operands: Sequence[Any]) -> list[Any]:
    """The results of one of `views.VIEWS`."""

    @functools.cache
    def in_floats() -> list[Any]:
        return equations.rebind(equation, list(map(floats, operands)))

    def one(result: int) -> Any:
        source = operands[views.viewed_operand(equation, result)]
        view = views.view_of(equation, result)
        if view is None or not isinstance(source, Tracked):
            return in_floats()[result]
        source = source if _takes_codes(equation) else source.unpacked()
        viewed = source.viewed(view, operands[1:], lambda _: in_floats()[result])
        if not isinstance(packed := viewed.value, QArray):
            return viewed
        if _fill_value(equation) is not None:
            packed = _filled(packed, equation, operands[1])
        return viewed.replace(value=packed.astype(equations.result_type(equation, result).dtype))

    return list(map(one, range(len(equation.outvars))))
