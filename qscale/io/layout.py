"""The file's layout: a tree of variables, as JSON and named tensors.

docs/file-format.md describes it. Reading checks every claim against the header, in plain integers.
"""

import functools
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from qscale.io import nodes
from qscale.io.serialization import static_fields
from qscale.numerics.formats import FORMATS
from qscale.numerics.groups import Groups
from qscale.numerics.parts import PARTS, WIDE_FLOATS, misfit
from qscale.numerics.qarray import QArray
from qscale.ptq.boxes import with_word_box
from qscale.transform.programs import unboxed
from qscale.transform.trees import Calibrated, Path, is_array

MOST_AXES = 32
MOST_LEVELS = 100
"""How deep containers, boxes and `QArray`s may nest."""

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


def shortened(text: str, most: int = 200) -> str:
    """`text`, less its middle if it is long. A file can put megabytes where a name belongs."""
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 :]}"


def quoted(value: Any) -> str:
    """A short repr of something from a file."""
    return repr(shortened(value)) if isinstance(value, str) else shortened(reprlib.repr(value))


def place(path: Path) -> str:
    """A path, as messages write it."""
    return shortened(f"/{tensor_name(path)}")


def _require(condition: bool, path: Path, problem: str) -> None:
    if not condition:
        raise ValueError(f"{place(path)} {problem}")


def _check_depth(depth: int, path: Path) -> None:
    _require(depth <= MOST_LEVELS, path, f"is nested over {MOST_LEVELS} levels deep")


def _describe_array(x: Any, path: Path, tensors: dict[str, Any]) -> Any:
    name, node = tensor_name(path), ["array"]
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x, node = jax.random.key_data(x), ["key", str(jax.random.key_impl(x))]
    x = np.asarray(x, order="C")
    if x.dtype.name in _BYTES:
        x, node = x.view(np.uint8), ["bytes", x.dtype.name]
    if x.dtype.name not in DTYPES.values():
        raise TypeError(f"{shortened(name)} has the dtype {x.dtype}, which a file cannot hold.")
    if name in tensors or name == "__metadata__":
        raise ValueError(f"the name {quoted(name)} is taken in the file, so rename that variable")
    tensors[name] = x if x.dtype.isnative else x.astype(x.dtype.newbyteorder())
    return node


def _are_axis_names(names: Any) -> bool:
    def is_name(name: Any) -> bool:
        if isinstance(name, list | tuple):
            return all(isinstance(part, str | None) for part in name)
        return isinstance(name, str | None)

    return isinstance(names, list | tuple) and all(map(is_name, names))


def is_number(x: Any) -> bool:
    """Whether `x` is a number that JSON holds."""
    return isinstance(x, bool | int | float)


def _is_static(leaf: Any) -> bool:
    """Whether a file that leaves `leaf` out loses no array, nor the shape of one."""
    attributes = list(getattr(leaf, "__dict__", {}).values())
    return not any(map(is_array, jax.tree.leaves([leaf, attributes])))


def _describe_children(children: Mapping[Any, Any], below: Callable[[Any, Any], Any]) -> Any:
    if all(isinstance(key, str) for key in children):
        return {key: below(key, value) for key, value in children.items()}
    return ["items", *([key, below(key, value)] for key, value in children.items())]


def _unsavable(node: Any, path: Path) -> TypeError:
    return TypeError(
        f"Cannot save the {type(node).__name__} at {place(path)}. A file holds arrays, QArrays and "
        "numbers, in lists, tuples, other pytrees, and dicts whose keys are strings or integers."
    )


def describe(
    node: Any, path: Path, tensors: dict[str, Any], depth: int = 0, *, omit_static: bool
) -> Any:
    """The JSON for a tree. Its arrays go into `tensors`.

    A static leaf, such as a function, becomes null under `omit_static` or inside a custom node.
    Elsewhere it is a TypeError.
    """
    _check_depth(depth, path)
    inside = functools.partial(describe, tensors=tensors, depth=depth + 1, omit_static=omit_static)
    below = lambda key, value: inside(value, (*path, key))
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        return _describe_array(node, path, tensors)
    if node is None or is_number(node):
        return node
    if isinstance(node, Mapping):
        if not all(isinstance(key, str | int) for key in node):
            raise _unsavable(node, path)
        return _describe_children(node, below)
    if type(node) in _SEQUENCES.values():
        return [type(node).__name__, *(below(*item) for item in enumerate(node))]
    if isinstance(node, QArray):
        static = static_fields(node.format, node.groups, node.dtype)
        return ["qarray", *static, inside(node.parts, path)]
    if isinstance(node, nn.Partitioned):
        _require(_are_axis_names(node.names), path, f"has the axis names {quoted(node.names)}")
        kind = "logical" if isinstance(node, nn.LogicallyPartitioned) else "partitioned"
        return [kind, node.names, inside(node.value, path)]
    if isinstance(node, Calibrated):
        return ["calibrated", below("value", node.value), below("scales", node.scales)]
    if isinstance(node, nn.meta.AxisMetadata):  # Linen could not unbox the dict that it would be.
        raise _unsavable(node, path)
    if (branch := nodes.branch(node)) is not None:
        field = lambda key, value: inside(value, (*path, key), omit_static=True)
        return _describe_children(branch.children, field)
    if omit_static and _is_static(node):
        return None
    raise _unsavable(node, path)


def _is_count(value: Any, least: int = 0) -> bool:
    return type(value) is int and least <= value < 2**63


def _groups(path: Path, shape: Any, axes: Any, granularity: Any) -> Groups:
    _require(isinstance(shape, list), path, f"has shape {quoted(shape)}")
    _require(len(shape) <= MOST_AXES, path, f"has {len(shape)} axes, and the limit is {MOST_AXES}")
    _require(all(map(_is_count, shape)), path, f"has shape {quoted(shape)}")
    valid = isinstance(axes, list) and all(map(_is_count, axes))
    valid = valid and axes == sorted(set(axes) & set(range(len(shape))))
    _require(valid, path, f"has the axes {quoted(axes)} in shape {shape}")
    valid = granularity in ("axis", "tensor") or _is_count(granularity, 1)
    _require(valid, path, f"has the granularity {quoted(granularity)}")
    return Groups(tuple(shape), tuple(axes), granularity)


def _qarray(path: Path, static: list[Any], parts: Any) -> QArray:
    name, dtype, *grouping = static
    known = isinstance(name, str) and name in FORMATS
    _require(known, path, f"has the unknown format {quoted(name)}")
    is_float = dtype in (*WIDE_FLOATS, *_BYTES)
    _require(is_float, path, f"has the dtype {quoted(dtype)}, which a file cannot hold")
    format, groups = FORMATS[name], _groups(path, *grouping)
    valid = isinstance(parts, dict) and {"codes"} <= set(parts) <= set(PARTS)
    _require(valid, path, f"must have codes, and no parts but {PARTS}")
    arrays = {part: unboxed(value) for part, value in parts.items()}
    for part, array in arrays.items():
        _require(is_array(array), (*path, part), "is not an array")
    if problem := misfit(format, groups, arrays):
        raise ValueError(f"{place(path)}/{shortened(problem, 400)}")
    leaves = {part: parts.get(part) for part in PARTS}
    return with_word_box(QArray(**leaves, format=format, groups=groups, dtype=jnp.dtype(dtype)))


def _calibrated(path: Path, value: Any, scales: Any) -> Calibrated:
    is_parameter = is_array(value) or isinstance(value, QArray | nn.Partitioned)
    _require(is_parameter, (*path, "value"), "is not an array or a QArray")
    are_arrays = isinstance(scales, dict) and all(map(is_array, scales.values()))
    _require(are_arrays, (*path, "scales"), "is not a dict of arrays")
    return Calibrated(value, scales)


def _key(path: Path, data: Any, implementation: str) -> Any:
    wrap = lambda data: jax.random.wrap_key_data(data, impl=implementation)
    try:
        return jax.eval_shape(wrap, data) if isinstance(data, jax.ShapeDtypeStruct) else wrap(data)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{place(path)} is no random key: {shortened(str(error))}") from error


def _as_tuple(names: Any) -> Any:
    return tuple(map(_as_tuple, names)) if isinstance(names, list) else names


def build(node: Any, path: Path, tensor: Callable[[str, Any], Any], depth: int = 0) -> Any:
    """The tree that `node` describes, or a ValueError.

    `tensor(name, dtype)` gives an array or only its shape. A `dtype` reinterprets its bytes.
    """
    _check_depth(depth, path)
    below = lambda key, value: build(value, (*path, key), tensor, depth + 1)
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
            return _qarray(path, static, build(parts, path, tensor, depth + 1))
        case ["calibrated", value, scales]:
            return _calibrated(path, below("value", value), below("scales", scales))
        case ["partitioned" | "logical" as kind, names, value] if _are_axis_names(names):
            return _BOXES[kind](build(value, path, tensor, depth + 1), _as_tuple(names))
    raise ValueError(f"{place(path)} has the unknown description {quoted(node)}")


def _is_item(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str | int)
