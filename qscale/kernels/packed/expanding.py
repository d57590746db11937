"""Turns words of eight 4-bit codes into 16-bit levels, two or four codes to an instruction.

`Format.decode` takes up to fifteen instructions for one code, and a GPU that is to keep up with its
memory has about four. So it is called once, on all sixteen codes, and the kernel reproduces that.
"""

import abc
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from qscale.kernels.packed.registers import LANES, as_left_operand, pick_bytes
from qscale.numerics.formats import Format, Integer

CODES_IN_A_WORD = 8
RUN = LANES * CODES_IN_A_WORD
"""The codes of a column that are expanded together: a word in each of its threads."""

_BOTH_HALVES = 0x0001_0001
_ZIP_FIRST_TWO, _ZIP_LAST_TWO = 0x5140, 0x7362  # Selectors that interleave two words' bytes.


def _bits(levels: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    return levels.astype(dtype).view(np.uint16)


@dataclasses.dataclass(frozen=True)
class Expander(abc.ABC):
    """A way to expand codes. It leaves them out of order, so the inputs are reordered to match.

    Attributes:
        levels: The level of each code.
        dtype: bfloat16 or float16.
        simulated: Whether the kernel runs in the simulator.
    """

    levels: np.ndarray
    dtype: DTypeLike
    simulated: bool

    @property
    @abc.abstractmethod
    def constants(self) -> np.ndarray:
        """Words for the kernel to read from memory, and to pass to each call.

        If the assembler knew them, it would load one into a register before each use.
        """

    @abc.abstractmethod
    def __call__(self, words: Array, zero_point: Array | None, constants: list[Array]) -> Array:
        """The levels [columns, RUN] of `words` [4, columns], less each column's zero point."""

    @abc.abstractmethod
    def reorder(self, x: Array) -> Array:
        """`x` [rows, length], with each run in the order in which its levels come out."""


class _Counting(Expander):
    """For integers. A code is written to the mantissa of a float whose last bit is worth one."""

    @property
    def constants(self) -> np.ndarray:
        return np.array([15 * _BOTH_HALVES], np.uint32)

    def __call__(self, words: Array, zero_point: Array | None, constants: list[Array]) -> Array:
        base = 2.0 ** jnp.finfo(self.dtype).nmant
        # Flipping the lowest level's bits makes the codes count up from it.
        lowest = int(self.levels.argmin())
        pattern = np.uint32((int(_bits(np.array(base), self.dtype)) | lowest) * _BOTH_HALVES)
        (nibbles,) = constants
        pairs = [((words >> 4 * code) & nibbles) ^ pattern for code in range(4)]
        counts = as_left_operand(pairs, self.dtype, self.simulated)
        offset = base - float(self.levels[lowest])
        if zero_point is None:
            return counts - offset
        offsets = (zero_point.astype(jnp.float32) + offset).astype(self.dtype)
        return counts - lax.broadcast_in_dim(offsets, counts.shape, (0,))

    def reorder(self, x: Array) -> Array:
        # A register has codes i and i + 4.
        by_word_half_register = x.reshape(len(x), -1, LANES, 2, 4)
        return by_word_half_register.transpose(0, 1, 4, 2, 3).reshape(x.shape)


class _Lookup(Expander):
    """For any levels. Their low bytes and their high ones are looked up, four codes at a time."""

    @property
    def constants(self) -> np.ndarray:
        bits = _bits(self.levels, self.dtype)
        tables = np.concatenate([bits & 255, bits >> 8]).astype(np.uint8).view(np.uint32)
        return np.append(tables, np.uint32(0x4444_4444))

    def __call__(self, words: Array, zero_point: Array | None, constants: list[Array]) -> Array:
        assert zero_point is None, "Only integers have zero points."

        def pick(low: Array | int, high: Array | int, selectors: Array | int) -> Array:
            a, b, c = (jnp.full(words.shape, x, jnp.uint32) for x in (low, high, selectors))
            return pick_bytes(a, b, c, self.simulated)

        def look_up(table: list[Array], places: Array, sides: Array) -> Array:
            """An instruction picks among eight bytes, so each half of the table is tried."""
            first, second, third, fourth = table
            return pick(pick(first, second, places), pick(third, fourth, places), sides)

        low_bytes, high_bytes, fours = constants[:4], constants[4:8], constants[8]
        # Byte i is to come from the table's second half if code i has its top bit set.
        sides = ((words >> 1) & fours) | np.uint32(0x3210_3210)
        places = words & np.uint32(0x7777_7777)
        pairs = []
        for shift in (0, 16):
            selectors = places >> shift, sides >> shift
            low, high = look_up(low_bytes, *selectors), look_up(high_bytes, *selectors)
            pairs += [pick(low, high, _ZIP_FIRST_TWO), pick(low, high, _ZIP_LAST_TWO)]
        return as_left_operand(pairs, self.dtype, self.simulated)

    def reorder(self, x: Array) -> Array:
        # A register has codes 2i and 2i + 1.
        by_word_register_half = x.reshape(len(x), -1, LANES, 4, 2)
        return by_word_register_half.transpose(0, 1, 3, 2, 4).reshape(x.shape)


def expander(format: Format, dtype: DTypeLike, simulated: bool) -> Expander:
    """The fastest way to expand a 4-bit format to `dtype`."""
    with jax.ensure_compile_time_eval():
        levels = np.asarray(format.decode(jnp.arange(16, dtype=jnp.int32)), np.float32)
    kind = _Counting if isinstance(format, Integer) else _Lookup
    return kind(levels, dtype, simulated)
