"""A packed kernel as columns, one for each output, in a form that decodes elementwise.

Unpacking puts neighbouring codes of one word in neighbouring lanes, which a CPU does one by one.
Here a column is cut into *strands* instead: strand i holds the i-th code of each word. All its
codes are decoded by the same instructions, and it is the activation that is reordered to match.
"""

import abc
import dataclasses
import functools
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from qscale.numerics import packing
from qscale.numerics.formats import Binary, Format, Integer
from qscale.numerics.groups import Groups, ceil_divide
from qscale.numerics.qarray import Coded, full_step, to_values

OUTER, INNER = 0, 2
"""The axes that number the columns."""

_LANES = 16  # The floats in the widest vector register.


@functools.cache
def _table(format: Format) -> np.ndarray:
    """The level of each bit pattern."""
    patterns = np.arange(2**format.bits, dtype=np.uint8)
    with jax.ensure_compile_time_eval():
        return np.asarray(format.decode(jnp.asarray(patterns, jnp.int32)), np.float32)


def _looked_up(format: Format, patterns: Array) -> Array:
    """A load for each code is cheaper than a small float's arithmetic, or than nf4's selects."""
    entries = jnp.asarray(_table(format)).at[patterns.astype(jnp.int32)]
    return entries.get(mode="promise_in_bounds", wrap_negative_indices=False)


def _in_place(format: Integer, words: Array, strand: Array | np.uint32) -> Array:
    """The level of each word's code, with no shift and no conversion of its own.

    The code stays where it lies, as mantissa bits under an exponent that makes their unit 1.
    """
    shift = strand * np.uint32(format.bits)
    in_half, sign_bit = shift % np.uint32(16), np.uint32(format.signed << (format.bits - 1))
    field = (words >> (shift - in_half)) & (np.uint32(2**format.bits - 1) << in_half)
    zero = (np.uint32(127 + 23) - in_half) << np.uint32(23) | sign_bit << in_half
    as_float = lambda bits: lax.bitcast_convert_type(bits, jnp.float32)
    return as_float(field ^ zero) - as_float(zero)


def _from_fp8(format: Format, patterns: Array) -> Array:
    """By way of float16, which the CPU converts in one instruction. e5m2 is its upper byte."""
    bits = patterns.astype(jnp.uint16)
    as_float = lambda bits: lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32)
    if format.native == jnp.float8_e5m2:
        return as_float(bits << 8)
    sign, magnitude = bits & 0x80, bits & 0x7F
    is_nan = (magnitude + 1) & 0x80  # It lands on the fifth bit of the exponent.
    return as_float(sign << 8 | (is_nan | magnitude) << 7) * 2**8  # The biases differ by 8.


def _padded(x: Array, length: int) -> Array:
    """`x` with zeros that bring its axis 1 to `length`."""
    widths = [(0, length - size if axis == 1 else 0) for axis, size in enumerate(x.shape)]
    return jnp.pad(x, widths) if x.shape[1] < length else x


@dataclasses.dataclass(frozen=True)
class Columns(abc.ABC):
    """A kernel [outer, length, inner], whose middle axis is summed over.

    Attributes:
        codes: [outer, words, inner], or as a subclass says.
        step: float32 [outer, blocks, inner], or None.
        zero_point: Likewise.
        format: The format of one code.
        length: The number of codes in a column.
        block: The number of them that share a scale, or None for all.
    """

    codes: Array
    step: Array | None
    zero_point: Array | None
    format: Format = jax.tree.static()
    length: int = jax.tree.static()
    block: int | None = jax.tree.static()

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """(outer, inner)."""

    @property
    def size(self) -> int:
        """The number of weights."""
        return math.prod(self.shape) * self.length

    @property
    def is_fp8(self) -> bool:
        """Whether its codes are 8-bit floats."""
        return self.format.holds_nan and self.format.bits == 8

    def _values_of(self, levels: Array, step: Array | None) -> Array:
        """Rounding a zero point is what can take a value beyond float32, so only that saturates."""
        if step is None:
            return levels
        if self.zero_point is None:
            return levels * step.astype(levels.dtype)
        return to_values(levels, step, levels.dtype)

    def slab(self, start: Array, size: int, axis: int) -> Self:
        """`size` columns along `OUTER` or `INNER`."""
        cut = lambda part: lax.dynamic_slice_in_dim(part, start, size, axis)
        return jax.tree.map(cut, self)

    def in_bytes(self) -> Self:
        """With fp8 codes as their bit patterns. XLA moves fp8 by converting each element twice."""
        if not self.is_fp8:
            return self
        return dataclasses.replace(self, codes=lax.bitcast_convert_type(self.codes, jnp.uint8))

    @abc.abstractmethod
    def strands_of(self, x: Array) -> Array:
        """An activation [rows, length] as strands, each of which broadcasts to `partial_sums`."""

    @abc.abstractmethod
    def partial_sums(self, strands: Array) -> Array:
        """[outer, parts, rows, inner], or if inner is 1 [outer, rows, ...] with the parts last.

        It is one elementwise expression. The rows lie inside, so they read their codes from the
        cache, and threads share out the kernel.
        """

    @abc.abstractmethod
    def expanded(self, x: Array) -> tuple[Array, Array]:
        """`x` [rows, terms], and the values [outer, ..., inner] with as many terms in between."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InWords(Columns):
    """Codes that are packed into words. A *run* is the fewest codes that fill whole words."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[OUTER], self.codes.shape[INNER]

    @property
    def _run(self) -> int:
        return packing.run_length(self.format.bits, self.codes.dtype)

    @property
    def _runs(self) -> int:
        return ceil_divide(self.length, self._run)

    @property
    def _new_axis(self) -> int:
        """Where rows or strands go in [outer, runs, inner]. The words must lie along the last."""
        return 1 if self.shape[1] == 1 else 2

    def _along_new_axis(self, size: int) -> list[int]:
        return [size if axis == self._new_axis else 1 for axis in range(4)]

    def _for_each_run(self, part: Array) -> Array:
        if self.block is not None:
            part = jnp.repeat(part, self.block // self._run, 1)[:, : self._runs]
        return jnp.expand_dims(part, self._new_axis)

    def _levels(self, strand: Array | np.uint32, count: int, dtype: DTypeLike) -> Array:
        """[outer, runs, inner] with a new axis, along which `count` strands or rows lie."""
        format, words, axis = self.format, self.codes, self._new_axis
        patterns = lambda: packing.unpack_strand(words, format.bits, self.length, strand, axis)
        if dtype == jnp.int8 or isinstance(format, Binary):
            levels = format.decode(patterns().astype(jnp.int32))
        elif not isinstance(format, Integer):
            # Each row looks up for itself. XLA would write a lookup that they share to memory.
            for_each = patterns() | jnp.zeros(self._along_new_axis(count), jnp.uint32)
            levels = _looked_up(format, for_each)
        elif format.bits in (1, 2, 4):
            levels = _in_place(format, jnp.expand_dims(words.astype(jnp.uint32), axis), strand)
        else:
            levels = _in_place(format, patterns(), np.uint32(0))
        if self.zero_point is not None:
            levels -= self._for_each_run(self.zero_point).astype(levels.dtype)
        return levels.astype(dtype)

    @property
    def _step(self) -> Array | None:
        return None if self.step is None else self._for_each_run(self.step)

    def _in_runs(self, x: Array) -> Array:
        return _padded(x, self._runs * self._run).reshape(len(x), self._runs, self._run)

    def strands_of(self, x: Array) -> Array:
        strands = jnp.moveaxis(self._in_runs(x), (2, 0), (0, self._new_axis))
        return strands[:, None, :, :, None]

    def partial_sums(self, strands: Array) -> Array:
        rows = strands[0].shape[self._new_axis]
        terms = (x * self._levels(np.uint32(i), rows, x.dtype) for i, x in enumerate(strands))
        sums, step = functools.reduce(jnp.add, terms), self._step
        return sums if step is None else sums * step.astype(sums.dtype)

    def expanded(self, x: Array) -> tuple[Array, Array]:
        strands = lax.broadcasted_iota(jnp.uint32, self._along_new_axis(self._run), self._new_axis)
        values = self._values_of(self._levels(strands, self._run, x.dtype), self._step)
        return jnp.moveaxis(self._in_runs(x), -1, self._new_axis).reshape(len(x), -1), values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Whole(Columns):
    """Codes that fill a dtype, as [columns, length]. A strand is a stretch of each column."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), 1

    @property
    def _units(self) -> int:
        """The number of blocks, or else of codes."""
        return ceil_divide(self.length, self.block or 1)

    def _in_units(self, x: Array) -> Array:
        if self.block is None:
            return x
        return _padded(x, self._units * self.block).reshape(len(x), self._units, self.block)

    def _values(self, stretch: slice, dtype: DTypeLike) -> Array:
        """[columns, codes] or [columns, blocks, block]."""
        codes = self._in_units(self.in_bytes().codes)[:, stretch]
        values = _from_fp8(self.format, codes) if self.is_fp8 else codes.astype(jnp.float32)
        of_stretch = lambda part: part[:, stretch] if self.block else part[:, 0]
        if self.zero_point is not None:
            values -= of_stretch(self.zero_point)
        return self._values_of(values, jax.tree.map(of_stretch, self.step)).astype(dtype)

    def _stretches(self) -> list[slice]:
        """About a dozen of one length. The last may overlap the one before it."""
        count, units = 12 if self.size < 2**22 else 32, self._units
        multiple = 1 if self.block else _LANES
        size = min(ceil_divide(units, count * multiple) * multiple, units)
        starts = (min(start, units - size) for start in range(0, units, size))
        return [slice(start, start + size) for start in starts]

    def strands_of(self, x: Array) -> Array:
        x, stretches = self._in_units(x), self._stretches()
        size = stretches[0].stop
        if overlap := len(stretches) * size - self._units:
            before_last = (len(stretches) - 1) * size
            head, tail = x[:, :before_last], x[:, before_last:]
            x = jnp.concatenate([_padded(head, before_last + overlap), tail], 1)
        return x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)[:, None]

    def partial_sums(self, strands: Array) -> Array:
        values = (self._values(stretch, strands.dtype)[:, None] for stretch in self._stretches())
        return functools.reduce(jnp.add, (x * w for x, w in zip(strands, values)))

    def expanded(self, x: Array) -> tuple[Array, Array]:
        return self._in_units(x).reshape(len(x), -1), self._values(slice(None), x.dtype)


def has_columns(kernel: Coded) -> bool:
    """Whether `as_columns` takes it: its codes are at hand, and no scale changes within a run."""
    if kernel.codes is None:
        return False
    if kernel.format.native or not kernel.groups.block:
        return True
    return kernel.groups.block % packing.run_length(kernel.format.bits, kernel.codes.dtype) == 0


def as_columns(kernel: Coded) -> Columns:
    """The kernel's columns, in the order of its axes that are not summed over."""
    format, groups, codes = kernel.format, kernel.groups, kernel.codes
    assert codes is not None
    flat = groups.flat_shape(1)
    outer, inner = math.prod(flat[: groups.position]), math.prod(flat[groups.position :])

    def per_group(part: Array) -> Array:
        if not groups.block:
            part = jnp.broadcast_to(part, groups.shape_with_rows(1))
        part = part.astype(jnp.float32).reshape(outer, -1, inner)
        return part.swapaxes(1, 2).reshape(outer * inner, -1, 1) if format.native else part

    step = full_step(kernel.scale, Groups((), ()))
    step, zero_point = jax.tree.map(per_group, (step, kernel.scale.zero_point))
    rest = step, zero_point, format, groups.length, groups.block
    if format.native:
        return Whole(codes.reshape(outer * inner, -1), *rest)
    return InWords(codes.reshape(outer, -1, inner), *rest)
