"""Checks the codes and scales that were made elsewhere, for `QArray.from_codes`."""

import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from qscale.numerics.block_formats import BLOCK_FORMATS, SharedExponent
from qscale.numerics.formats import Format, Integer
from qscale.numerics.groups import Groups, canonical_axes
from qscale.numerics.parts import SCALE_DTYPES
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.scales import Scale


def _real(name: str, x: ArrayLike) -> Array | np.ndarray:
    """`x` as an array, in NumPy unless it is JAX's already: JAX would wrap a large int64."""
    array = x if isinstance(x, Array) else np.asarray(x)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.integer, jnp.floating, bool)):
        raise TypeError(f"{name} must be real numbers, got the dtype {array.dtype}.")
    return array


def _check_levels(name: str, x: Array | np.ndarray, format: Format) -> None:
    if isinstance(x, jax.core.Tracer):
        return
    values = np.asarray(x).astype(np.float32)
    if isinstance(format, Integer):
        rounded = np.rint(values)
    else:
        with jax.ensure_compile_time_eval():
            rounded = np.asarray(format.round(jnp.asarray(values)))
    fits = (rounded == values) & (values >= format.low) & (values <= format.high)
    if format.holds_nan:
        fits |= np.isnan(values)
    if not fits.all():
        raise ValueError(
            f"{name} holds {np.asarray(x)[~fits][0]}, which is not one of {format.name}'s levels, "
            f"from {format.low:g} to {format.high:g}."
        )


def _granularity(format: str, granularity: str | int) -> str | int:
    if format in BLOCK_FORMATS:
        block = BLOCK_FORMATS[format].block
        if granularity not in ("axis", block):
            raise ValueError(
                f"{format!r} has its own block of {block}, got granularity={granularity!r}."
            )
        return block
    if granularity in ("axis", "tensor"):
        return granularity
    is_integer = isinstance(granularity, numbers.Integral) and not isinstance(granularity, bool)
    if not is_integer or int(granularity) < 1:
        raise ValueError(
            f"Unknown granularity {granularity!r}. "
            "Choose 'axis', 'tensor' or a positive block length."
        )
    return int(granularity)


def _for_each_group(name: str, x: Array, groups: Groups) -> Array:
    """`x` in `groups.scale_shape`. It may be a scalar, and may keep or drop the axes it spans."""
    wanted = groups.scale_shape
    if x.ndim == 0:
        return jnp.broadcast_to(x, wanted)
    if groups.block:
        after = groups.position + 1
        shapes = [wanted, (*wanted[:after], 1, *wanted[after:])]
    else:
        shapes = [wanted, tuple(n for axis, n in enumerate(wanted) if axis not in groups.span)]
        shapes.append((1,) if groups.granularity == "tensor" else groups.flat_shape(1))
    if x.shape not in shapes:
        raise ValueError(
            f"{name} has shape {x.shape}, but codes of shape {groups.shape} with "
            f"axis={groups.axes} and granularity={groups.granularity!r} need "
            f"{shapes[0]} or {shapes[1]}."
        )
    return x.reshape(wanted)


def _step(scale: ArrayLike, format: str) -> Array:
    """The scales, in their own dtype if a `QArray` can hold it. An MX format's are e8m0."""
    given = _real("scale", scale)
    block_format = BLOCK_FORMATS.get(format)
    if block_format is None or not isinstance(block_format.rule, SharedExponent):
        dtype: DTypeLike = given.dtype if given.dtype.name in SCALE_DTYPES else jnp.float32
        return jnp.asarray(given, jax.dtypes.canonicalize_dtype(dtype))
    if not isinstance(given, jax.core.Tracer):
        values = np.asarray(given).astype(np.float32)
        fits = (np.frexp(values)[0] == 0.5) | np.isnan(values)
        if not fits.all():
            raise ValueError(
                f"The scales of {format!r} are powers of two, got {values[~fits][0]}. For others, "
                f"use format={block_format.element!r} and granularity={block_format.block}."
            )
    return jnp.asarray(given).astype(block_format.rule.step_dtype)


def checked(
    codes: ArrayLike,
    scale: ArrayLike | None,
    zero_point: ArrayLike | None,
    format: str,
    axis: int | Sequence[int],
    granularity: str | int,
) -> tuple[Array, Scale, Format, Groups]:
    """The unpacked codes and their scales as JAX arrays, and what they are, or else an error."""
    element, given = Quantizer(format).element, _real("codes", codes)
    groups = Groups(
        given.shape, canonical_axes(axis, given.ndim), _granularity(format, granularity)
    )
    _check_levels("codes", given, element)
    step = zero = None
    if scale is not None:
        if element.bits == 32:
            raise ValueError("'float32' codes are the values themselves, so scale must be None.")
        step = _for_each_group("scale", _step(scale, format), groups)
    if zero_point is not None:
        if not isinstance(element, Integer):
            raise ValueError(f"Only the int and uint formats have a zero point, not {format!r}.")
        if scale is None:
            raise ValueError("A zero point needs a scale, got scale=None.")
        given_zero = _real("zero_point", zero_point)
        _check_levels("zero_point", given_zero, element)
        zero = _for_each_group("zero_point", jnp.asarray(given_zero, element.code_dtype), groups)
    return jnp.asarray(given, element.code_dtype), Scale(step, zero), element, groups
