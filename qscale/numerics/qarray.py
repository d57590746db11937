"""Quantized arrays: `QArray` as they are stored, and `Coded` as they are computed with."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from qscale.numerics import foreign, guards, indexing
from qscale.numerics.formats import FORMATS, Format
from qscale.numerics.groups import Axes, Groups, Shape
from qscale.numerics.parts import (
    HOW_TO_CAST,
    PARTS,
    code_dtypes,
    code_shape,
    pack_codes,
    unpack_codes,
)
from qscale.numerics.rows import from_rows, to_rows
from qscale.numerics.scales import Scale


def full_step(scale: Scale, groups: Groups) -> Array | None:
    """The float32 factor from level to value, made to broadcast against the array."""
    if scale.step is None:
        return None
    step = scale.step.astype(jnp.float32)
    if scale.tensor is not None:
        step = step * scale.tensor.astype(jnp.float32)
    return groups.expand(step)


def to_values(levels: Array, step: Array | None, dtype: DTypeLike) -> Array:
    """levels * step, saturating in `dtype`."""
    values = levels.astype(jnp.float32)
    if step is None and jnp.finfo(dtype).bits >= 32:
        return values.astype(dtype)
    largest = min(float(jnp.finfo(dtype).max), float(jnp.finfo(jnp.float32).max))
    scaled = values if step is None else values * step
    return jnp.clip(scaled, -largest, largest).astype(dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QArray:
    """A packed, quantized array. It is a pytree, and `qscale.quantize` makes one.

    `codes` has the flat view's shape (see `Groups`), in the layout that multiplies fastest. Codes
    that fill a dtype have their rows moved last. Narrower ones are packed along their rows.
    Under `nn.scan` or `vmap` the leaves gain leading axes: it is then a *stack* of arrays, each
    of which `groups` describes, and `shape` starts with those axes.

    Attributes:
        codes: The packed codes.
        scale: One scale for each group, of either sign, or None where it is 1.
        zero_point: One code for each group that stands for zero, or None.
        tensor_scale: A second scale for the whole array (nvfp4), or None.
        format: The format of one code.
        groups: One array's shape, and which of its elements share a scale.
        dtype: The dtype of the array that was quantized.
    """

    codes: Array
    scale: Array | None
    zero_point: Array | None
    tensor_scale: Array | None
    format: Format = jax.tree.static()
    groups: Groups = jax.tree.static()
    dtype: jnp.dtype = jax.tree.static()

    def __post_init__(self) -> None:
        # `jax.tree.map` rebuilds a QArray around an optimizer's updates, or around a cast. Floats
        # in place of integers are no codes, and adding even 0.0 to a word loses its low bits. So
        # they become False, which adds exactly, and which `unpack` refuses.
        if guards.is_float_array(self.codes) and not self.format.holds_nan:
            shapes = [code_shape(self.format, self.groups, w) for w in (jnp.uint8, jnp.uint32)]
            object.__setattr__(self, "codes", guards.blanked(self.codes, shapes))
        if guards.is_float_array(self.zero_point):
            blanked = guards.blanked(self.zero_point, [self.groups.scale_shape])
            object.__setattr__(self, "zero_point", blanked)

    @classmethod
    def from_codes(
        cls,
        codes: ArrayLike,
        scale: ArrayLike | None,
        zero_point: ArrayLike | None = None,
        *,
        format: str,
        axis: int | Sequence[int] = -1,
        granularity: str | int = "axis",
        dtype: DTypeLike = jnp.float32,
    ) -> "QArray":
        """Packs codes that were made elsewhere. Their values are (codes - zero_point) * scale.

        Args:
            codes: One for each element, as `levels` gives them: whole numbers for the int and uint
                formats, ±1 for binary, and the levels themselves for the floats and nf4. They are
                checked unless they are traced.
            scale: One for each group, of either sign, or None for 1. 16-bit scales stay so. For
                codes [n, k] and `axis=-1` its shape is [n] or [n, 1], or [n, blocks] with blocks.
                A scalar serves every group.
            zero_point: The code that stands for zero in each group, shaped as `scale` is.
            format: A format's name, such as "int4". One such as "mxfp4" brings its block length.
            axis: The axis or axes that one scale spans, and that blocks run along.
            granularity: "axis", "tensor", or a block length.
            dtype: The float dtype of the values.

        Returns:
            A `QArray` with the shape of `codes`.
        """
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dtype is that of the values, a float, got {jnp.dtype(dtype)}.")
        unpacked, scales, element, groups = foreign.checked(
            codes, scale, zero_point, format, axis, granularity
        )
        return cls(
            pack_codes(unpacked, element, groups), *scales, element, groups, jnp.dtype(dtype)
        )

    @property
    def parts(self) -> dict[str, Any]:
        """Those of the codes, scale, zero point and tensor scale that it has, by name."""
        return {name: part for name in PARTS if (part := getattr(self, name)) is not None}

    @property
    def shape(self) -> Shape:
        """The shape of the array that it stands for, with the axes of a stack first."""
        return self.stack_shape + self.groups.shape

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
    def stack_shape(self) -> Shape:
        """The leading axes that `nn.scan` or `vmap` added to the leaves."""
        # The codes may be in a Flax box, or be no array: `jax.tree.map` puts anything there.
        leaves = jax.tree.leaves(self.codes)
        shape = tuple(getattr(leaves[0], "shape", ())) if leaves else ()
        depth = len(shape) - len(self.groups.flat_shape(0))
        return shape[: max(depth, 0)]

    @property
    def row_axes(self) -> Axes:
        """The axes of `shape` that rows run along."""
        depth = len(self.stack_shape)
        return tuple(depth + axis for axis in self.groups.axes)

    @property
    def levels(self) -> Array:
        """The unpacked codes, in `shape`, as `from_codes` takes them.

        The zero point is not subtracted: the values are (levels - zero_point) * scale.
        """
        whole = self.unboxed().unstacked()
        unpacked = unpack_codes(whole._usable_codes(), whole.format, whole.groups)
        return unpacked.astype(self.format.code_dtype)

    def astype(self, dtype: DTypeLike) -> "QArray":
        """The same codes and scales, for values of the float `dtype`."""
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"The values of {self} are floats, not {jnp.dtype(dtype)}. Dequantize it first."
            )
        return dataclasses.replace(self, dtype=jnp.dtype(dtype))

    def dtype_beside(self, other: DTypeLike) -> DTypeLike:
        """The dtype that it counts as, where it meets an array of dtype `other`.

        Codes have no float precision to keep, so float32 gives way to a 16-bit float.
        """
        gives_way = self.dtype == jnp.float32 and other in (jnp.bfloat16, jnp.float16)
        return jnp.dtype(other if gives_way else self.dtype)

    @property
    def lookup_dtype(self) -> DTypeLike:
        """The dtype of a table's rows, which meet no other array: bfloat16 after a cast to it."""
        fp8_codes = self.codes if self.format.bits == 8 else None
        floats = self.scale, self.tensor_scale, fp8_codes
        cast = any(leaf.dtype == jnp.bfloat16 for leaf in jax.tree.leaves(floats))
        return self.dtype_beside(jnp.bfloat16) if cast else self.dtype

    def by_tensor(self) -> "QArray":
        """With one scale for the rows' equal, positive ones. It is NaN if any of them is."""
        own_axes = tuple(range(-len(self.groups.shape), 0))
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

    def unboxed(self) -> "QArray":
        """With plain arrays in place of the Flax boxes that may hold its parts."""
        arrays = {name: jax.tree.leaves(part)[0] for name, part in self.parts.items()}
        return dataclasses.replace(self, **arrays)

    def unscaled(self) -> "QArray":
        """The same codes and zero points, with scale 1."""
        return dataclasses.replace(self, scale=None, tensor_scale=None)

    def _with_scales_of_shape(self, shape: Shape, groups: Groups) -> "QArray":
        scale, zero_point = jax.tree.map(
            lambda part: part if part.shape == shape else jnp.broadcast_to(part, shape),
            (self.scale, self.zero_point),
        )
        return dataclasses.replace(self, scale=scale, zero_point=zero_point, groups=groups)

    def unstacked(self) -> "QArray":
        """The same values as one array, whose leading axes are the stack's.

        What each array of the stack had one of, a scale or a tensor scale, goes to its rows.
        """
        if not self.stack_shape:
            return self
        by_tensor = self.groups.granularity == "tensor"
        groups = Groups(self.shape, self.row_axes, "axis" if by_tensor else self.groups.granularity)
        whole = self
        if self.tensor_scale is not None:
            whole = self.unboxed()
            assert whole.scale is not None and whole.tensor_scale is not None
            own_axes = range(whole.tensor_scale.ndim, whole.scale.ndim)
            outer = jnp.expand_dims(whole.tensor_scale.astype(jnp.float32), own_axes)
            scale = guards.frozen_if_8_bit(whole.scale).astype(jnp.float32) * outer
            whole = dataclasses.replace(whole, scale=scale, tensor_scale=None)
        if by_tensor:
            return whole._with_scales_of_shape(groups.scale_shape, groups)
        return dataclasses.replace(whole, groups=groups)

    def stacked(self, depth: int = 1) -> "QArray":
        """The same values as a stack over `depth` leading axes, for `scan` or `vmap` to slice."""
        if depth == len(self.stack_shape):
            return self
        if not 0 <= depth <= min(self.row_axes, default=self.ndim):
            raise ValueError(
                f"{self} cannot be a stack over {depth} leading axes: its rows run along the axes "
                f"{self.row_axes}, and a stack must leave them whole."
            )
        whole, stack = self.unstacked(), self.shape[:depth]
        axes = tuple(axis - depth for axis in self.row_axes)
        groups = Groups(self.shape[depth:], axes, whole.groups.granularity)
        tensor_scale = jax.tree.map(lambda part: jnp.broadcast_to(part, stack), whole.tensor_scale)
        whole = dataclasses.replace(whole, tensor_scale=tensor_scale)
        return whole._with_scales_of_shape(stack + groups.scale_shape, groups)

    def rows(self) -> dict[str, Array]:
        """The codes, scale and zero point of `unstacked()`, row by row.

        Each has the array's own axes and then one that holds a row. It has size 1 on `row_axes`,
        and on every axis if it is a tensor's one scale.
        """
        whole = self.unboxed().unstacked()
        return {
            name: to_rows(name, part, whole.format, whole.groups)
            for name, part in whole.parts.items()
            if name != "tensor_scale"
        }

    def with_rows(
        self, rows: Mapping[str, Array], shape: Sequence[int], axes: Sequence[int]
    ) -> "QArray":
        """The inverse of `rows`, for an array of `shape` whose rows now run along `axes`."""
        whole = self.unboxed().unstacked()
        granularity = whole.groups.granularity
        several_scales = any(part.size != 1 for name, part in rows.items() if name != "codes")
        if granularity == "tensor" and several_scales:
            granularity = "axis"
        groups = Groups(tuple(shape), tuple(axes), granularity)
        if groups.length != whole.groups.length or list(axes) != sorted(axes):
            raise ValueError(
                f"The rows of {self} have {whole.groups.length} elements in a fixed order, so they "
                f"cannot run along the axes {groups.axes} of shape {groups.shape}."
            )
        parts: dict[str, Any] = {
            name: from_rows(name, part, self.format, groups) for name, part in rows.items()
        }
        return dataclasses.replace(whole, groups=groups, **parts)

    def __getitem__(self, index: indexing.Index) -> "QArray":
        """The `QArray` of exactly `dequantize()[index]`.

        An index that picks whole rows only moves codes. Any other gives each element its own scale,
        which takes more bytes than floats do.
        """
        whole = self.unboxed().unstacked()
        groups = whole.groups
        picked = indexing.as_row_index(index, groups)
        if picked is None:
            return whole._elements(index)
        rows = whole.rows()
        moving = ["codes"] if groups.granularity == "tensor" else list(rows)
        rows |= {name: jnp.asarray(rows[name])[picked.for_parts] for name in moving}
        return whole.with_rows(rows, picked.shape, picked.axes)

    def _elements(self, index: indexing.Index) -> "QArray":
        """The elements at `index`, each as a row of its own."""

        def for_each_element(part: Array) -> Array:
            return jnp.broadcast_to(self.groups.expand(part), self.shape)[index]

        unpacked = self.levels[index]
        groups = Groups(unpacked.shape, ())
        scale, zero_point = jax.tree.map(for_each_element, (self.scale, self.zero_point))
        codes = pack_codes(unpacked, self.format, groups)
        return QArray(codes, scale, zero_point, self.tensor_scale, self.format, groups, self.dtype)

    # Python would iterate by `__getitem__` without end, since JAX clamps an index.
    __iter__ = None

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(f"{self} is packed. Call .dequantize() on it for an array of its values.")

    def _usable_codes(self) -> Array:
        """The codes in their format's own dtype, or an error if a cast has spoiled them."""
        format, codes = self.format, self.codes
        lost = self.zero_point is not None and self.zero_point.dtype == bool
        if lost or codes.dtype.name not in code_dtypes(format):
            dtype = "bfloat16 or another float" if lost or codes.dtype == bool else codes.dtype
            raise TypeError(f"The codes of {self} have been cast to {dtype}. {HOW_TO_CAST}")
        if not format.holds_nan:
            return codes
        codes = jax.lax.stop_gradient(guards.frozen_if_8_bit(codes))
        if codes.dtype == format.native:
            return codes
        # bfloat16 rounds float16's largest level up, and out of its range.
        return jnp.clip(codes.astype(jnp.float32), format.low, format.high).astype(format.native)

    def unpack(self) -> "Coded":
        """The levels and scales of one array, ready to compute with."""
        format, groups, codes = self.format, self.groups, self._usable_codes()
        levels = unpack_codes(codes, format, groups)
        if self.zero_point is not None:
            levels = levels.astype(jnp.int32) - groups.expand(self.zero_point.astype(jnp.int32))
        levels = levels.astype(format.level_dtype(self.zero_point is not None))
        step = None if self.scale is None else guards.frozen_if_8_bit(self.scale)
        scale = Scale(step, self.zero_point, self.tensor_scale)
        return Coded(levels, scale, codes, format, groups, self.dtype)

    @jax.jit
    def dequantize(self) -> Array:
        """The values that the codes stand for, in `dtype`."""
        if self.stack_shape:
            return jax.vmap(QArray.dequantize)(self)
        return self.unboxed().unpack().values()

    def __repr__(self) -> str:
        return f"QArray({self.format.name}, shape={self.shape}, dtype={jnp.dtype(self.dtype)})"


def product_dtype(dtype: DTypeLike, kernel: Array | QArray) -> DTypeLike:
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
    format: Format = jax.tree.static()
    groups: Groups = jax.tree.static()
    dtype: jnp.dtype = jax.tree.static()

    @property
    def shape(self) -> Shape:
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

    def values(self, dtype: DTypeLike | None = None) -> Array:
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

    def pack(self, word: DTypeLike | None = None) -> QArray:
        """The stored form. `word` replaces the usual dtype of the words that hold narrow codes."""
        format, groups, codes = self.format, self.groups, self.codes
        if codes is None:
            levels, zero_point = self.levels, self.scale.zero_point
            if zero_point is not None:
                levels = levels.astype(jnp.int32) + groups.expand(zero_point.astype(jnp.int32))
            codes = pack_codes(levels, format, groups, word)
        return QArray(codes, *self.scale, format, groups, self.dtype)
