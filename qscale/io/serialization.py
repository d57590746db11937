"""A `QArray` in other libraries' bytes: `flax.serialization` and `jax.export`."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from qscale.numerics import parts
from qscale.numerics.formats import FORMATS, Format
from qscale.numerics.groups import Groups
from qscale.numerics.qarray import QArray
from qscale.transform.programs import unboxed

_DESCRIPTION = "description"


def static_fields(format: Format, groups: Groups, dtype: Any) -> tuple[Any, ...]:
    """All of a `QArray` but its arrays, as JSON takes it."""
    shape, axes = (tuple(map(int, numbers)) for numbers in (groups.shape, groups.axes))
    return format.name, jnp.dtype(dtype).name, shape, axes, groups.granularity


def _to_json(static: tuple[Format, Groups, Any]) -> bytes:
    return json.dumps(static_fields(*static)).encode()


def _from_json(text: bytes) -> tuple[Format, Groups, Any]:
    name, dtype, shape, axes, granularity = json.loads(text)
    return FORMATS[name], Groups(tuple(shape), tuple(axes), granularity), jnp.dtype(dtype)


def has_one_scale(packed: QArray) -> bool:
    """Whether the rows of each array have the same scale and zero point, but for NaN scales."""
    if packed.groups.block:
        return False
    single = packed.by_tensor().parts
    return all(
        np.all((np.asarray(rows) == np.asarray(single[name])) | np.isnan(np.asarray(single[name])))
        for name, rows in packed.parts.items()
        if name in ("scale", "zero_point")
    )


def _to_state(packed: QArray) -> dict[str, Any]:
    state = {name: serialization.to_state_dict(getattr(packed, name)) for name in parts.PARTS}
    # An array, since not all that takes a state dict takes a string.
    text = _to_json((packed.format, packed.groups, packed.dtype))
    return state | {_DESCRIPTION: np.frombuffer(text, np.uint8)}


def _meaning(packed: QArray) -> str:
    return parts.meaning(packed.format, packed.groups, packed.parts)


def _stored(target: QArray, description: Any, arrays: Mapping[str, Any]) -> QArray:
    """The array that was serialized, or a ValueError that says what it is."""
    format, groups = target.format, target.groups
    if description is not None:
        format, groups, _ = _from_json(np.asarray(description).tobytes())
    elif groups.granularity == "tensor" and parts.misfit(format, groups, arrays):
        groups = dataclasses.replace(groups, granularity="axis")
    if problem := parts.misfit(format, groups, arrays):
        raise ValueError(f"something else: its {problem}")
    leaves = {name: arrays.get(name) for name in parts.PARTS}
    stored = dataclasses.replace(target, format=format, groups=groups, **leaves)  # type: ignore[arg-type]
    # qscale 0.1.0 stored a tensor's one scale for each row.
    if target.groups.granularity == "tensor" != groups.granularity and has_one_scale(stored):
        stored = stored.by_tensor()
    if _meaning(stored) != _meaning(target):
        raise ValueError(_meaning(stored))
    return stored


def _from_state(target: QArray, state: Any) -> QArray:
    try:
        if not isinstance(state, Mapping) or state.get("codes") is None:
            raise ValueError("no QArray")
        # A Flax box is serialized as a dict.
        unbox = lambda part: part["value"] if isinstance(part, Mapping) else unboxed(part)
        arrays = {name: unbox(state[name]) for name in parts.PARTS if state.get(name) is not None}
        stored = _stored(target, state.get(_DESCRIPTION), arrays)
    except ValueError as error:
        raise ValueError(
            f"The QArray at {serialization.current_path()} is {_meaning(target)}, but the stored "
            f"state is {error}. Quantize and pack the target as the saved one was."
        ) from error

    def boxed_as_target(name: str) -> Any:
        own, array = getattr(target, name), getattr(stored, name)
        return array if own is None or array is None else jax.tree.map(lambda _: array, own)

    return dataclasses.replace(target, **{name: boxed_as_target(name) for name in parts.PARTS})


serialization.register_serialization_state(QArray, _to_state, _from_state)
jax.export.register_pytree_node_serialization(
    QArray,
    serialized_name="qscale.QArray",
    serialize_auxdata=_to_json,
    deserialize_auxdata=_from_json,
    from_children=lambda static, leaves: QArray(*leaves, *static),
)
