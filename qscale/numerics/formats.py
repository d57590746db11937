"""Element formats: the levels that a code can stand for, and how to round to them.

Only operations that Pallas Mosaic GPU lowers are used (no `floor`, no `isfinite`), since kernel
bodies call these methods.
"""

import abc
import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

TINY = float(np.finfo(np.float32).tiny)
HUGE = float(np.finfo(np.float32).max)


def widen(x: Array) -> Array:
    """A float array in at least float32."""
    return x if x.dtype.itemsize >= 4 else x.astype(jnp.float32)


def nan_unless(sound: Array, x: Array) -> Array:
    """Float `x`, or NaN where it is not `sound`. No gradient flows through it.

    It writes NaN's bits, since with jit off `jax_debug_nans` stops at a constant NaN too. For
    `jax_debug_infs`, likewise, the numerics compare with `HUGE` and not with ∞.
    """
    integer = jnp.dtype(f"int{8 * x.dtype.itemsize}")
    bits = jnp.where(sound, lax.bitcast_convert_type(x, integer), np.iinfo(integer).max)
    return lax.bitcast_convert_type(bits, x.dtype)


def exponent(x: Array) -> Array:
    """⌊log₂|x|⌋ of a float32, from its bits: a logarithm is wrong just below a power of two."""
    return ((lax.bitcast_convert_type(x, jnp.int32) >> 23) & 0xFF) - 127


def power_of_two(e: Array) -> Array:
    """2**e as a float32, exactly, for int32 e in [-126, 127]."""
    return lax.bitcast_convert_type((e + 127) << 23, jnp.float32)


def round_to_integer(v: Array, u: Array | None = None) -> Array:
    """Rounds with ties to even, or without bias given `u`, uniform in [0, 1)."""
    nearest = lax.round(v, lax.RoundingMethod.TO_NEAREST_EVEN)
    if u is None:
        return nearest
    error = v - nearest
    return jnp.where(u < error, nearest + 1, jnp.where(u < -error, nearest - 1, nearest))


def sign(x: Array) -> Array:
    """-1 below zero and +1 from zero up, in x's dtype. NaN stays."""
    one = jnp.ones((), x.dtype)
    return jnp.where(x < 0, -one, jnp.where(x >= 0, one, x))


@dataclasses.dataclass(frozen=True)
class Format(abc.ABC):
    """A set of levels, and the `bits`-wide codes that name them."""

    name: str
    bits: int

    @property
    @abc.abstractmethod
    def high(self) -> float:
        """The largest level."""

    @property
    def low(self) -> float:
        """The smallest level."""
        return -self.high

    @property
    def native(self) -> DTypeLike | None:
        """The dtype whose values are exactly the codes, or None if codes are bit-packed."""
        return None

    @property
    def holds_nan(self) -> bool:
        """Whether a code can be NaN. If not, the scale must carry it."""
        return self.native is not None and jnp.issubdtype(self.native, jnp.floating)

    @property
    def code_dtype(self) -> DTypeLike:
        """The dtype of an unpacked code, and of a zero point."""
        return self.level_dtype(shifted=False)

    def level_dtype(self, shifted: bool) -> DTypeLike:
        """The narrowest dtype that holds every level, less a zero point if `shifted`."""
        return self.native or jnp.float32

    @abc.abstractmethod
    def round(self, v: Array, u: Array | None = None) -> Array:
        """Rounds float32 `v` to a level, stochastically given `u`. The caller clips."""

    def encode(self, levels: Array) -> Array:
        """The bit patterns of `levels`, in the low bits of an integer."""
        return levels.astype(jnp.int32)

    def decode(self, codes: Array) -> Array:
        """The levels of int32 bit patterns."""
        return codes


@dataclasses.dataclass(frozen=True)
class Integer(Format):
    """Whole numbers, in two's complement if signed."""

    signed: bool

    @property
    def high(self) -> float:
        return 2 ** (self.bits - self.signed) - 1

    @property
    def low(self) -> float:
        return -self.high - 1 if self.signed else 0

    @property
    def native(self) -> DTypeLike | None:
        return jnp.dtype(self.name) if self.bits in (8, 16) else None

    @property
    def code_dtype(self) -> DTypeLike:
        kind = "int" if self.signed else "uint"
        return jnp.dtype(f"{kind}{8 if self.bits <= 8 else 16}")

    def level_dtype(self, shifted: bool) -> DTypeLike:
        largest = 2**self.bits - 1 if shifted else self.high
        return jnp.int8 if largest <= 127 else jnp.float32

    def round(self, v: Array, u: Array | None = None) -> Array:
        return round_to_integer(v, u)

    def decode(self, codes: Array) -> Array:
        spare = 32 - self.bits
        return (codes << spare) >> spare if self.signed else codes


@dataclasses.dataclass(frozen=True)
class Ternary(Integer):
    """-1, 0 and +1."""

    @property
    def low(self) -> float:
        return -1


@dataclasses.dataclass(frozen=True)
class Binary(Format):
    """+1 (bit 0) and -1 (bit 1), so that a product of levels is an XOR of bits."""

    @property
    def high(self) -> float:
        return 1

    def level_dtype(self, shifted: bool) -> DTypeLike:
        return jnp.int8

    def round(self, v: Array, u: Array | None = None) -> Array:
        return sign(v if u is None else v - (2 * u - (1 - 2.0**-23)))

    def encode(self, levels: Array) -> Array:
        return levels < 0

    def decode(self, codes: Array) -> Array:
        return 1 - 2 * codes


@dataclasses.dataclass(frozen=True)
class Float(Format):
    """Sign, exponent and mantissa, with subnormals."""

    mantissa: int
    min_exponent: int
    largest: float
    dtype: DTypeLike | None = None

    @property
    def high(self) -> float:
        return self.largest

    @property
    def native(self) -> DTypeLike | None:
        return self.dtype

    def step_exponent(self, v: Array) -> Array:
        """log₂ of the distance between the levels around `v`."""
        lowest = max(self.min_exponent - self.mantissa, -126)
        return jnp.clip(exponent(v) - self.mantissa, lowest, 126)  # 2⁻¹²⁷ is not normal.

    def round(self, v: Array, u: Array | None = None) -> Array:
        # Not a cast and back: XLA may delete such a pair, and a cast cannot be stochastic.
        if self.bits == 32:
            return v
        e = self.step_exponent(v)
        return round_to_integer(v * power_of_two(-e), u) * power_of_two(e)

    def encode(self, levels: Array) -> Array:
        e = self.step_exponent(levels)
        steps = (jnp.abs(levels) * power_of_two(-e)).astype(jnp.int32)
        magnitude = ((e + self.mantissa - self.min_exponent) << self.mantissa) + steps
        return jnp.where(levels < 0, magnitude | (1 << (self.bits - 1)), magnitude)

    def decode(self, codes: Array) -> Array:
        magnitude = codes & ((1 << (self.bits - 1)) - 1)
        binade = jnp.maximum((magnitude >> self.mantissa) - 1, 0)
        steps = (magnitude - (binade << self.mantissa)).astype(jnp.float32)
        value = steps * power_of_two(binade + self.min_exponent - self.mantissa)
        return jnp.where(codes == magnitude, value, -value)


@dataclasses.dataclass(frozen=True)
class Table(Format):
    """Ascending levels, coded by position. A midpoint rounds down."""

    levels: tuple[float, ...]

    @property
    def high(self) -> float:
        return self.levels[-1]

    def _pick(self, v: Array, u: Array | None, choices: np.ndarray) -> Array:
        result = jnp.full(v.shape, choices[0])
        pairs = itertools.pairwise(np.array(self.levels, np.float32))
        for (below, above), choice in zip(pairs, choices[1:]):
            passed = v > (below + above) / 2 if u is None else v - below > (above - below) * u
            result = jnp.where(passed, choice, result)
        return result

    def round(self, v: Array, u: Array | None = None) -> Array:
        return self._pick(v, u, np.array(self.levels, np.float32))

    def encode(self, levels: Array) -> Array:
        return self._pick(levels, None, np.arange(len(self.levels), dtype=np.int32))

    def decode(self, codes: Array) -> Array:
        return lax.select_n(codes, *(jnp.full(codes.shape, v, jnp.float32) for v in self.levels))


# The NormalFloat levels of QLoRA (Dettmers et al. 2023).
_NF4 = (
    *(-1.0, -0.696192801, -0.525073051, -0.394917488, -0.284441382, -0.18477343, -0.0910500363),
    *(0.0, 0.0795802996, 0.160930201, 0.246112302, 0.337915242, 0.440709829, 0.562617004),
    *(0.722956836, 1.0),
)

FORMATS: dict[str, Format] = {
    f.name: f
    for f in (
        *(Integer(f"int{bits}", bits, signed=True) for bits in range(2, 17)),
        *(Integer(f"uint{bits}", bits, signed=False) for bits in range(1, 17)),
        Float("e4m3", 8, 3, -6, 448.0, jnp.float8_e4m3fn),
        Float("e5m2", 8, 2, -14, 57344.0, jnp.float8_e5m2),
        Float("e3m2", 6, 2, -2, 28.0),
        Float("e2m3", 6, 3, 0, 7.5),
        Float("e2m1", 4, 1, 0, 6.0),
        Binary("binary", 1),
        Ternary("ternary", 2, signed=True),
        Float("float16", 16, 10, -14, 65504.0, jnp.float16),
        Float("bfloat16", 16, 7, -126, float(jnp.finfo(jnp.bfloat16).max), jnp.bfloat16),
        Float("float32", 32, 23, -126, HUGE, jnp.float32),
        Table("nf4", 4, _NF4),
    )
}
