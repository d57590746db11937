"""Version 1 of the file's layout: a tree of variables, as JSON and named tensors.

docs/file-format.md describes it. Reading checks every claim against the header, in plain integers.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from qscale.model.placement import PARTS, unboxed
from qscale.model.rules import Path
from qscale.numerics import packing
from qscale.numerics.formats import FORMATS, Format
from qscale.numerics.groups import Groups
from qscale.numerics.qarray import QArray

DTYPES = {
    "BOOL": "bool",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
"""The dtypes that safetensors reads into NumPy, by its names for them."""

_BYTES = ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")
_BOXES: dict[str, Any] = {"partitioned": nn.Partitioned, "logical": nn.LogicallyPartitioned}
_SEQUENCES = {"list": list, "tuple": tuple}


def tensor_name(path: Path) -> str:
    """The name in the file of the array at `path`."""
    return "/".join(str(key).replace("%", "%25").replace("/", "%2F") for key in path)


def _describe_array(x: Any, path: Path, tensors: dict[str, Any]) -> Any:
    name, node = tensor_name(path), ["array"]
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x, node = jax.random.key_data(x), ["key", str(jax.random.key_impl(x))]
    x = np.asarray(x, order="C")
    if x.dtype.name in _BYTES:
        x, node = x.view(np.uint8), ["bytes", x.dtype.name]
    if x.dtype.name not in DTYPES.values():
        raise TypeError(f"{name} has the dtype {x.dtype}, which a file cannot hold.")
    if name in tensors or name == "__metadata__":
        raise ValueError(f"The name {name!r} is taken in the file. Rename that variable.")
    tensors[name] = x
    return node


def _static(format: Format, groups: Groups, dtype: Any) -> tuple[Any, ...]:
    return format.name, jnp.dtype(dtype).name, *dataclasses.astuple(groups)


def _from_json(text: bytes) -> tuple[Format, Groups, Any]:
    name, dtype, *groups = _as_tuple(json.loads(text))
    return FORMATS[name], Groups(*groups), jnp.dtype(dtype)


# So that a function of packed variables can be exported and serialized.
jax.export.register_pytree_node_serialization(
    QArray,
    serialized_name="qscale.QArray",
    serialize_auxdata=lambda static: json.dumps(_static(*static)).encode(),
    deserialize_auxdata=_from_json,
    from_children=lambda static, leaves: QArray(*leaves, *static),
)


def describe(node: Any, path: Path, tensors: dict[str, Any]) -> Any:
    """The JSON for a tree of variables. Its arrays go into `tensors`."""
    below = lambda key, value: describe(value, (*path, key), tensors)
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        return _describe_array(node, path, tensors)
    if node is None or isinstance(node, bool | int | float):
        return node
    if isinstance(node, Mapping) and all(isinstance(key, str) for key in node):
        return {key: below(key, value) for key, value in node.items()}
    if isinstance(node, Mapping) and all(isinstance(key, str | int) for key in node):
        return ["items", *([key, below(key, value)] for key, value in node.items())]
    if type(node) in _SEQUENCES.values():
        return [type(node).__name__, *(below(*item) for item in enumerate(node))]
    if isinstance(node, QArray):
        parts = ((part, getattr(node, part)) for part in PARTS)
        static = _static(node.format, node.groups, node.dtype)
        return ["qarray", *static, {p: below(p, leaf) for p, leaf in parts if leaf is not None}]
    if isinstance(node, nn.Partitioned):
        kind = "logical" if isinstance(node, nn.LogicallyPartitioned) else "partitioned"
        return [kind, node.names, describe(node.value, path, tensors)]
    raise TypeError(
        f"Cannot save the {type(node).__name__} at /{tensor_name(path)}. A file holds arrays, "
        "QArrays and numbers, in lists, tuples, and dicts whose keys are strings or integers."
    )


def _require(condition: bool, path: Path, problem: str) -> None:
    if not condition:
        raise ValueError(f"/{tensor_name(path)} {problem}")


def _is_count(value: Any, least: int = 0) -> bool:
    return type(value) is int and value >= least


def _expected(format: Format, groups: Groups, word: Any) -> dict[str, tuple[Any, Any]]:
    """The shape and the possible dtypes of each part of one packed array."""
    if format.native:
        kept = (n for axis, n in enumerate(groups.shape) if axis not in groups.axes)
        codes: Any = (*kept, groups.length), [jnp.dtype(format.native).name]
    else:
        word = word if word == jnp.uint32 else jnp.uint8
        words = packing.packed_length(groups.length, format.bits, word)
        codes = groups.flat_shape(words), ["uint8", "uint32"]
    zero = f"{'int' if format.low < 0 else 'uint'}{8 if format.bits <= 8 else 16}"
    scale = groups.scale_shape, ["float32", "float8_e4m3fn", "float8_e8m0fnu"]
    return dict(zip(PARTS, (codes, scale, (groups.scale_shape, [zero]), ((), ["float32"]))))


def _qarray(path: Path, static: list[Any], parts: Any) -> QArray:
    name, dtype, shape, axes, granularity = static
    _require(isinstance(name, str) and name in FORMATS, path, f"has the unknown format {name!r}")
    floats = ("float16", "bfloat16", "float32", "float64", *_BYTES)
    _require(dtype in floats, path, f"has the dtype {dtype!r}, which is not a float's")
    _require(isinstance(shape, list) and all(map(_is_count, shape)), path, f"has shape {shape!r}")
    valid = isinstance(axes, list) and all(map(_is_count, axes))
    valid = valid and axes == [axis for axis in range(len(shape)) if axis in axes]
    _require(valid, path, f"has the axes {axes!r} in shape {shape}")
    valid = granularity in ("axis", "tensor") or _is_count(granularity, 1)
    _require(valid, path, f"has the granularity {granularity!r}")
    valid = isinstance(parts, dict) and {"codes"} <= set(parts) <= set(PARTS)
    _require(valid, path, f"must have codes, and no parts but {PARTS}")
    leaves, groups = unboxed(parts), Groups(tuple(shape), tuple(axes), granularity)
    for part, leaf in leaves.items():
        _require(hasattr(leaf, "dtype"), (*path, part), "is not an array")
    codes = leaves["codes"]
    expected = _expected(FORMATS[name], groups, codes.dtype)
    stack = codes.shape[: max(codes.ndim - len(expected["codes"][0]), 0)]
    for part, leaf in leaves.items():
        one, dtypes = expected[part]
        _require(
            leaf.shape == (*stack, *one) and leaf.dtype.name in dtypes,
            (*path, part),
            f"is {leaf.dtype.name}{list(leaf.shape)}, but {name} of shape {shape} needs "
            f"{' or '.join(dtypes)}{[*stack, *one]}",
        )
    return QArray(*map(parts.get, PARTS), FORMATS[name], groups, jnp.dtype(dtype))  # type: ignore


def _key(path: Path, data: Any, implementation: str) -> Any:
    wrap = lambda data: jax.random.wrap_key_data(data, impl=implementation)
    try:
        return jax.eval_shape(wrap, data) if isinstance(data, jax.ShapeDtypeStruct) else wrap(data)
    except (TypeError, ValueError) as error:
        raise ValueError(f"/{tensor_name(path)} is no random key: {error}") from error


def _as_tuple(names: Any) -> Any:
    return tuple(map(_as_tuple, names)) if isinstance(names, list) else names


def build(node: Any, path: Path, tensor: Callable[[str, Any], Any]) -> Any:
    """The tree that `node` describes, or a ValueError.

    `tensor(name, dtype)` gives an array or only its shape. A `dtype` reinterprets its bytes.
    """
    below = lambda key, value: build(value, (*path, key), tensor)
    match node:
        case None | bool() | int() | float():
            return node
        case dict():
            return {key: below(key, value) for key, value in node.items()}
        case ["array"]:
            return tensor(tensor_name(path), None)
        case ["bytes", str(dtype)] if dtype in _BYTES:
            return tensor(tensor_name(path), jnp.dtype(dtype))
        case ["key", str(implementation)]:
            return _key(path, tensor(tensor_name(path), None), implementation)
        case ["items", *items] if all(map(_is_item, items)):
            return {key: below(key, value) for key, value in items}
        case ["list" | "tuple" as kind, *items]:
            return _SEQUENCES[kind](below(*item) for item in enumerate(items))
        case ["qarray", *static, parts] if len(static) == 5:
            return _qarray(path, static, build(parts, path, tensor))
        case ["partitioned" | "logical" as kind, list(names), value]:
            return _BOXES[kind](build(value, path, tensor), _as_tuple(names))
    raise ValueError(f"/{tensor_name(path)} has the unknown description {str(node)[:80]}")


def _is_item(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str | int)
