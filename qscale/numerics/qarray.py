"""Quantized arrays: `QArray` as they are stored, and `Coded` as they are computed with."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import meta
from jax import Array

from qscale.numerics import packing
from qscale.numerics.formats import FORMATS, Format
from qscale.numerics.groups import Groups
from qscale.numerics.parts import HOW_TO_CAST, PARTS, code_dtypes, code_shape
from qscale.numerics.scales import Scale


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


def full_step(scale: Scale, groups: Groups) -> Array | None:
    """The float32 factor from level to value, made to broadcast against the array."""
    if scale.step is None:
        return None
    step = scale.step.astype(jnp.float32)
    return groups.expand(step if scale.tensor is None else step * scale.tensor.astype(jnp.float32))


def to_values(levels: Array, step: Array | None, dtype: Any) -> Array:
    """levels * step, saturating in `dtype`."""
    values = levels.astype(jnp.float32)
    if step is None and jnp.finfo(dtype).bits >= 32:
        return values.astype(dtype)
    largest = min(float(jnp.finfo(dtype).max), float(jnp.finfo(jnp.float32).max))
    return jnp.clip(values if step is None else values * step, -largest, largest).astype(dtype)


def _is_float_array(part: Any) -> bool:
    part = part.value if isinstance(part, meta.Partitioned) else part
    return isinstance(part, Array | np.ndarray) and jnp.issubdtype(part.dtype, jnp.floating)


def _blanked(part: Any, shapes: list[tuple[int, ...]]) -> Any:
    """False in place of an array that ends in one of `shapes`. A norm or a mean of it stays."""

    def blank(x: Any) -> Any:
        fits = any(x.shape[x.ndim - len(shape) :] == shape for shape in shapes)
        zeros_like = np.zeros_like if isinstance(x, np.ndarray) else jnp.zeros_like
        return zeros_like(x, bool) if fits else x

    return jax.tree.map(blank, part)


@jax.custom_jvp
def _untrainable(part: Array) -> Array:
    return part


@_untrainable.defjvp
def _refuse_gradient(primals: tuple[Array], tangents: Any) -> Any:
    raise TypeError(
        f"A QArray cannot be differentiated with respect to its {primals[0].dtype} codes or "
        "scales: an optimizer turns even their zero gradient into NaN. Take the gradient with "
        "respect to the other variables only."
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QArray:
    """A packed, quantized array. It is a pytree, and `qscale.quantize` makes one.

    `codes` has the flat view's shape (see `Groups`), in the layout that multiplies fastest. Codes
    that fill a dtype have their rows moved last. Narrower ones are packed along their rows.
    Under `nn.scan` or `vmap` the leaves gain leading axes, and `shape` stays one array's.

    Attributes:
        codes: The packed codes.
        scale: One scale for each group, of either sign, or None where it is 1.
        zero_point: One code for each group that stands for zero, or None.
        tensor_scale: A second scale for the whole array (nvfp4), or None.
        format: The format of one code.
        groups: The array's shape, and which elements share a scale.
        dtype: The dtype of the array that was quantized.
    """

    codes: Array
    scale: Array | None
    zero_point: Array | None
    tensor_scale: Array | None
    format: Format = _static()
    groups: Groups = _static()
    dtype: Any = _static()

    def __post_init__(self) -> None:
        # `jax.tree.map` rebuilds a QArray around an optimizer's updates, or around a cast. Floats
        # in place of integers are no codes, and adding even 0.0 to a word loses its low bits. So
        # they become False, which adds exactly, and which `unpack` refuses.
        if _is_float_array(self.codes) and not self.format.holds_nan:
            shapes = [code_shape(self.format, self.groups, w) for w in (jnp.uint8, jnp.uint32)]
            object.__setattr__(self, "codes", _blanked(self.codes, shapes))
        if _is_float_array(self.zero_point):
            blanked = _blanked(self.zero_point, [self.groups.scale_shape])
            object.__setattr__(self, "zero_point", blanked)

    @property
    def parts(self) -> dict[str, Any]:
        """Those of the codes, scale, zero point and tensor scale that it has, by name."""
        return {name: part for name in PARTS if (part := getattr(self, name)) is not None}

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that was quantized."""
        return self.groups.shape

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The product of `shape`."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that codes, scales and zero points take."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The leading axes that `nn.scan` or `vmap` added to the leaves."""
        return self.codes.shape[: self.codes.ndim - len(self.groups.flat_shape(0))]

    def astype(self, dtype: Any) -> "QArray":
        """The same codes and scales, for values of the float `dtype`."""
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"The values of {self} are floats, not {jnp.dtype(dtype)}. Dequantize it first."
            )
        return dataclasses.replace(self, dtype=jnp.dtype(dtype))

    def dtype_beside(self, other: Any) -> Any:
        """The dtype that it counts as, where it meets an array of dtype `other`.

        Codes have no float precision to keep, so float32 gives way to a 16-bit float.
        """
        gives_way = self.dtype == jnp.float32 and other in (jnp.bfloat16, jnp.float16)
        return jnp.dtype(other if gives_way else self.dtype)

    @property
    def lookup_dtype(self) -> Any:
        """The dtype of a table's rows, which meet no other array: bfloat16 after a cast to it."""
        floats = [self.scale, self.tensor_scale, self.codes if self.format.bits == 8 else None]
        cast = any(leaf.dtype == jnp.bfloat16 for leaf in jax.tree.leaves(floats))
        return self.dtype_beside(jnp.bfloat16) if cast else self.dtype

    def by_tensor(self) -> "QArray":
        """With one scale for the rows' equal, positive ones. It is NaN if any of them is."""
        own_axes = tuple(range(-self.ndim, 0))
        scale, zero_point = self.scale, self.zero_point
        if scale is not None:
            diverged = jnp.isnan(scale).any(own_axes, keepdims=True)
            largest = jnp.max(scale.astype(jnp.float32), own_axes, keepdims=True, initial=0)
            scale = jnp.where(diverged, jnp.nan, largest).astype(scale.dtype)
        if zero_point is not None:
            lowest = jnp.iinfo(zero_point.dtype).min
            zero_point = jnp.max(zero_point, own_axes, keepdims=True, initial=lowest)
        groups = dataclasses.replace(self.groups, granularity="tensor")
        return dataclasses.replace(self, scale=scale, zero_point=zero_point, groups=groups)

    def _usable_codes(self) -> Array:
        """The codes in their format's own dtype, or an error if a cast has spoiled them."""
        format, codes = self.format, self.codes
        lost = self.zero_point is not None and self.zero_point.dtype == bool
        if lost or codes.dtype.name not in code_dtypes(format):
            dtype = "bfloat16 or another float" if lost or codes.dtype == bool else codes.dtype
            raise TypeError(f"The codes of {self} have been cast to {dtype}. {HOW_TO_CAST}")
        if not format.holds_nan:
            return codes
        if codes.dtype.itemsize == 1:
            codes = _untrainable(codes)
        codes = jax.lax.stop_gradient(codes)
        if codes.dtype == format.native:
            return codes
        # bfloat16 rounds float16's largest level up, and out of its range.
        return jnp.clip(codes.astype(jnp.float32), format.low, format.high).astype(format.native)

    def unpack(self) -> "Coded":
        """The levels and scales, ready to compute with."""
        format, groups, codes = self.format, self.groups, self._usable_codes()
        if format.native:
            flat = jnp.moveaxis(codes, -1, groups.position)
        else:
            flat = packing.unpack(codes, format.bits, groups.position, groups.length)
            flat = format.decode(flat)
        levels = groups.unflatten(flat)
        if self.zero_point is not None:
            levels = levels.astype(jnp.int32) - groups.expand(self.zero_point.astype(jnp.int32))
        levels = levels.astype(format.level_dtype(self.zero_point is not None))
        step = self.scale
        if step is not None and step.dtype.itemsize == 1:
            step = _untrainable(step)
        scale = Scale(step, self.zero_point, self.tensor_scale)
        return Coded(levels, scale, codes, format, groups, self.dtype)

    def take(self, indices: Array) -> "QArray":
        """The given rows of a matrix that was quantized along its last axis."""
        groups = dataclasses.replace(self.groups, shape=(len(indices), *self.shape[1:]))
        rows = lambda leaf: leaf[indices] if leaf.ndim and len(leaf) == self.shape[0] else leaf
        return dataclasses.replace(jax.tree.map(rows, self), groups=groups)

    @jax.jit
    def dequantize(self) -> Array:
        """The values that the codes stand for, in `dtype`."""
        if self.stack_shape:
            return jax.vmap(QArray.dequantize)(self)
        return self.unpack().values()

    def __repr__(self) -> str:
        return f"QArray({self.format.name}, shape={self.shape}, dtype={jnp.dtype(self.dtype)})"


def product_dtype(dtype: Any, kernel: Array | QArray) -> Any:
    """The dtype in which an activation of `dtype` is multiplied by `kernel`."""
    own = kernel.dtype_beside(dtype) if isinstance(kernel, QArray) else kernel.dtype
    return jnp.promote_types(dtype, own)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Coded:
    """A quantized array inside a jitted computation, where whatever goes unused costs nothing.

    Attributes:
        levels: code - zero point, in the array's own shape and `format.level_dtype`.
        scale: The scales, one for each group.
        codes: `QArray.codes`, if they are at hand already.
    """

    levels: Array
    scale: Scale
    codes: Array | None
    format: Format = _static()
    groups: Groups = _static()
    dtype: Any = _static()

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return self.groups.shape

    @property
    def step(self) -> Array | None:
        """The factor from level to value, which broadcasts against the array. None for 1."""
        return full_step(self.scale, self.groups)

    def unscaled(self) -> "Coded":
        """The same levels with scale 1."""
        return dataclasses.replace(self, scale=Scale(None, self.scale.zero_point))

    def masked(self, mask: Array) -> "Coded":
        """The array with zeros where `mask` is false."""
        levels = jnp.where(mask, self.levels, jnp.zeros((), self.levels.dtype))
        format = FORMATS["ternary"] if self.format.name == "binary" else self.format
        return dataclasses.replace(self, levels=levels, codes=None, format=format)

    def values(self, dtype: Any = None) -> Array:
        """The dequantized array."""
        if self.format.bits == 32:
            return self.levels.astype(dtype or self.dtype)
        return to_values(self.levels, self.step, dtype or self.dtype)

    def for_backward(self) -> "Coded | QArray":
        """The smallest form, to save for the backward pass."""
        native = self.format.native
        if self.codes is None and native and self.levels.dtype == native:
            return self  # These are the codes, and in the layout that the backward products want.
        return self.pack()

    def pack(self) -> QArray:
        """The stored form."""
        format, groups, codes = self.format, self.groups, self.codes
        if codes is None:
            levels, zero_point = self.levels, self.scale.zero_point
            if zero_point is not None:
                levels = levels.astype(jnp.int32) + groups.expand(zero_point.astype(jnp.int32))
            flat = groups.flatten(levels)
            if format.native:
                codes = jnp.moveaxis(flat.astype(format.native), groups.position, -1)
            else:
                word = packing.word_dtype(groups.length, format.bits)
                codes = packing.pack(format.encode(flat), format.bits, groups.position, word)
        return QArray(codes, *self.scale, format, groups, self.dtype)
