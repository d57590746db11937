"""The arrays of one `QArray`: the shapes and dtypes they may have, and how codes lie in them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from qscale.numerics import packing
from qscale.numerics.formats import Format, Integer
from qscale.numerics.groups import Groups, Shape

PARTS = ("codes", "scale", "zero_point", "tensor_scale")
WIDE_FLOATS = ("float32", "bfloat16", "float16", "float64")
SCALE_DTYPES = (*WIDE_FLOATS, "float8_e4m3fn", "float8_e8m0fnu")
HOW_TO_CAST = (
    "To cast packed variables, call each QArray's own astype: jax.tree.map(lambda x: "
    "x.astype(dtype), variables, is_leaf=lambda x: isinstance(x, qscale.QArray))."
)


class _Expected(NamedTuple):
    shape: Shape
    dtypes: tuple[str, ...]


def code_dtypes(format: Format) -> tuple[str, ...]:
    """The dtypes that can hold the codes. Those that are floats survive a cast to a wide float."""
    if not format.native:
        return "uint8", "uint32"
    own = jnp.dtype(format.native).name
    return tuple(dict.fromkeys((own, *WIDE_FLOATS))) if format.holds_nan else (own,)


def code_shape(format: Format, groups: Groups, word: DTypeLike) -> Shape:
    """The shape of one array's codes. `word` is their dtype, if they are packed into words."""
    if format.native:
        kept = (size for axis, size in enumerate(groups.shape) if axis not in groups.axes)
        return (*kept, groups.length)
    word = jnp.uint32 if word == jnp.uint32 else jnp.uint8
    return groups.flat_shape(packing.packed_length(groups.length, format.bits, word))


def pack_codes(
    unpacked: Array, format: Format, groups: Groups, word: DTypeLike | None = None
) -> Array:
    """`QArray.codes`, given one code for each element. `word` replaces the usual dtype of words."""
    flat = groups.flatten(unpacked)
    if format.native:
        return jnp.moveaxis(flat.astype(format.native), groups.position, -1)
    word = word or packing.word_dtype(groups.length, format.bits)
    return packing.pack(format.encode(flat), format.bits, groups.position, word)


def unpack_codes(codes: Array, format: Format, groups: Groups) -> Array:
    """One code for each element, in the array's own shape."""
    if format.native:
        return groups.unflatten(jnp.moveaxis(codes, -1, groups.position))
    patterns = packing.unpack(codes, format.bits, groups.position, groups.length)
    return groups.unflatten(format.decode(patterns))


def _expected(format: Format, groups: Groups, word: DTypeLike) -> dict[str, _Expected]:
    return {
        "codes": _Expected(code_shape(format, groups, word), code_dtypes(format)),
        "scale": _Expected(groups.scale_shape, SCALE_DTYPES),
        "zero_point": _Expected(groups.scale_shape, (jnp.dtype(format.code_dtype).name,)),
        "tensor_scale": _Expected((), WIDE_FLOATS),
    }


def misfit(format: Format, groups: Groups, parts: Mapping[str, Any]) -> str | None:
    """Why `parts`, which are arrays or their shapes, are no such array or stack of them."""
    if "zero_point" in parts and not isinstance(format, Integer):
        return f"zero_point is there, but {format.name} has none"
    if "tensor_scale" in parts and "scale" not in parts:
        return "tensor_scale is there without a scale"
    codes = parts["codes"]
    expected = _expected(format, groups, codes.dtype)
    stack = codes.shape[: max(codes.ndim - len(expected["codes"].shape), 0)]
    for name, part in parts.items():
        shape, dtypes = expected[name]
        if part.dtype == bool:
            return f"{name} has been lost in a cast to floats. {HOW_TO_CAST.rstrip('.')}"
        if part.shape != (*stack, *shape) or part.dtype.name not in dtypes:
            return (
                f"{name} is {part.dtype.name}{list(part.shape)}, but {format.name} of shape "
                f"{list(groups.shape)} needs {' or '.join(dtypes)}{[*stack, *shape]}"
            )
    return None


def meaning(format: Format, groups: Groups, parts: Mapping[str, Any]) -> str:
    """In words, all that decides how codes are read. Arrays that are read alike get equal text."""
    if groups.block:
        scales = f"in blocks of {groups.block}"
    else:
        scales = "by tensor" if groups.granularity == "tensor" else "by row"
    extras = (name.replace("_", " ") for name in ("zero_point", "tensor_scale") if name in parts)
    text = f"{format.name} of shape {groups.shape} along axes {groups.axes}, scaled {scales}"
    return text + "".join(f", with a {extra}" for extra in extras)
