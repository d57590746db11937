"""Quantized arrays: `QArray` as they are stored, and `Coded` as they are computed with."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import serialization
from jax import Array

from qscale.numerics import packing
from qscale.numerics.formats import FORMATS, Format
from qscale.numerics.groups import Groups
from qscale.numerics.scales import Scale


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


def full_step(scale: Scale, groups: Groups) -> Array | None:
    """The float32 factor from level to value, made to broadcast against the array."""
    if scale.step is None:
        return None
    step = scale.step.astype(jnp.float32)
    return groups.expand(step if scale.tensor is None else step * scale.tensor)


def to_values(levels: Array, step: Array | None, dtype: Any) -> Array:
    """levels * step, saturating in `dtype`."""
    values = levels.astype(jnp.float32)
    if step is None and jnp.finfo(dtype).bits >= 32:
        return values.astype(dtype)
    largest = min(float(jnp.finfo(dtype).max), float(jnp.finfo(jnp.float32).max))
    return jnp.clip(values if step is None else values * step, -largest, largest).astype(dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QArray:
    """A packed, quantized array. It is a pytree, and `qscale.quantize` makes one.

    `codes` has the flat view's shape (see `Groups`), in the layout that multiplies fastest. Codes
    that fill a dtype have their rows moved last. Narrower ones are packed along their rows.
    Under `nn.scan` or `vmap` the leaves gain leading axes, and `shape` stays one array's.

    Attributes:
        codes: The packed codes.
        scale: One scale for each group, or None where it is 1.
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

    def unpack(self) -> "Coded":
        """The levels and scales, ready to compute with."""
        format, groups = self.format, self.groups
        if self.codes.dtype not in ((format.native,) if format.native else (jnp.uint8, jnp.uint32)):
            raise TypeError(
                f"The codes of {self} have been cast to {self.codes.dtype}. To cast packed "
                "variables, skip the kernels: is_leaf=lambda x: isinstance(x, qscale.QArray)."
            )
        if format.native:
            flat = jnp.moveaxis(self.codes, -1, groups.position)
        else:
            flat = packing.unpack(self.codes, format.bits, groups.position, groups.length)
            flat = format.decode(flat)
        levels = groups.unflatten(flat)
        if self.zero_point is not None:
            levels = levels.astype(jnp.int32) - groups.expand(self.zero_point.astype(jnp.int32))
        levels = levels.astype(format.level_dtype(self.zero_point is not None))
        scale = Scale(self.scale, self.zero_point, self.tensor_scale)
        return Coded(levels, scale, self.codes, format, groups, self.dtype)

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


_LEAVES = "codes", "scale", "zero_point", "tensor_scale"
serialization.register_serialization_state(
    QArray,
    lambda packed: {name: getattr(packed, name) for name in _LEAVES},
    lambda packed, state: dataclasses.replace(packed, **state),
)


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
