"""`Job`: one multiplication, as every method is given it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from qscale.numerics.packing import unpack_mask
from qscale.numerics.parts import unpack_codes
from qscale.numerics.qarray import Coded
from qscale.ops.bilinear import Pass
from qscale.ops.sharding import is_partitioned

Operand = Coded | Array

_FP8 = jnp.float8_e4m3fn, jnp.float8_e5m2


def is_bare(x: Operand) -> bool:
    """Whether `x` is levels with no scale left to apply."""
    return isinstance(x, Coded) and x.scale.step is None


def levels_as_stored(x: Coded) -> Array | None:
    """The codes, if they are at hand and differ from the levels only in their layout."""
    if x.codes is None or not x.format.native or x.scale.zero_point is not None:
        return None
    return x.codes if x.codes.dtype == x.levels.dtype else None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Job:
    """`product(a, b)` times each of `factors`.

    Attributes:
        a: The first operand, less any scale that has become a factor.
        b: The second, likewise.
        factors: Float32 arrays that broadcast against the result.
        product: Which product of which function this is.
        dtype: The dtype in which floats are multiplied.
        out_dtype: The result's dtype.
        wide: Whether sums need float32 although `out_dtype` or `dtype` is narrower.
        implementation: "auto", "xla", "pallas" or "interpret".
        passes: Packed bits, one for each element of the result, which is 0 where they are clear.
    """

    a: Any
    b: Any
    factors: list[Array]
    product: Pass = jax.tree.static()
    dtype: DTypeLike = jax.tree.static()
    out_dtype: DTypeLike = jax.tree.static()
    wide: bool = jax.tree.static()
    implementation: str = jax.tree.static()
    passes: Array | None = None

    @property
    def length(self) -> int:
        """The number of terms in each sum, or for a convolution's gradients a bound on it."""
        b = self.product.b
        return math.prod(b.shape[axis] for axis in b.axes_missing_from(self.product.result))

    @property
    def is_empty(self) -> bool:
        """Whether an operand or the result has no elements."""
        return 0 in (*self.a.shape, *self.b.shape, *self.product.result.shape)

    @property
    def is_quantized(self) -> bool:
        """Whether either operand is in codes."""
        return isinstance(self.a, Coded) or isinstance(self.b, Coded)

    @property
    def on_levels(self) -> bool:
        """Whether there is something to multiply, and both operands are levels with no scale."""
        return is_bare(self.a) and is_bare(self.b) and not self.is_empty

    @property
    def on_int8(self) -> bool:
        """Whether both operands are int8 levels."""
        return self.on_levels and all(x.levels.dtype == jnp.int8 for x in (self.a, self.b))

    @property
    def on_fp8(self) -> bool:
        """Whether both operands are fp8 levels."""
        return self.on_levels and all(x.levels.dtype in _FP8 for x in (self.a, self.b))

    @property
    def can_loop(self) -> bool:
        """Whether a method may loop over the kernel's codes. XLA would gather a sharded one."""
        forward = self.product.target == "out" and isinstance(self.b, Coded)
        return forward and not self.is_empty and not is_partitioned(self.a, self.b)

    @property
    def wide_dtype(self) -> DTypeLike:
        """float32, or float64 for a job in that."""
        return jnp.float64 if jnp.float64 in (self.dtype, self.out_dtype) else jnp.float32

    def scaled(self, sums: Array) -> Array:
        """The result, given the sums."""
        if self.factors:
            sums = sums.astype(self.wide_dtype)
        factors = (factor.astype(self.wide_dtype) for factor in self.factors)
        return self.masked(functools.reduce(jnp.multiply, factors, sums).astype(self.out_dtype))

    def masked(self, result: Array) -> Array:
        """`result`, with zeros where `passes` says."""
        if self.passes is None:
            return result
        return jnp.where(unpack_mask(self.passes, result.shape), result, 0)


Multiply = Callable[[Job], Array]


def _has_short_range(dtype: DTypeLike) -> bool:
    """bfloat16 has float32's range, and float16 and fp8 do not."""
    return jnp.finfo(dtype).maxexp < jnp.finfo(jnp.float32).maxexp


def _fits_float16(x: Operand) -> bool:
    """Whether x's levels are small enough for float16, and its values large enough."""
    if not isinstance(x, Coded):
        return x.dtype == jnp.float16
    return x.format.high <= 65504 and (x.scale.step is None or x.dtype == jnp.float16)


def _read_from_codes(x: Operand) -> Operand:
    """`x`, whose levels are a view of any 8-bit codes. A kernel then need not write both."""
    if not isinstance(x, Coded) or (codes := levels_as_stored(x)) is None:
        return x
    return dataclasses.replace(x, levels=unpack_codes(codes, x.format, x.groups))


def make_job(
    product: Pass,
    a: Operand,
    b: Operand,
    dtype: DTypeLike,
    out_dtype: DTypeLike,
    factor: float | Array,
    implementation: str,
) -> Job:
    """The job of `factor * product(a, b)`, with each scale moved to the result if it can be."""
    operands, factors = [], []
    for x, tensor in ((a, product.a), (b, product.b)):
        step = x.step if isinstance(x, Coded) else None
        outer = None if step is None else product.op.carry(step, tensor, product.result)
        if isinstance(x, Coded) and outer is not None:
            x = x.unscaled()
            factors.append(outer)
        operands.append(x)
    if isinstance(factor, Array) or factor != 1:
        factors.append(jnp.expand_dims(jnp.asarray(factor), range(len(product.result.shape))))
    # Sums of levels can overflow a narrow dtype, although the result would not.
    narrows = jnp.dtype(out_dtype).itemsize < jnp.dtype(dtype).itemsize
    is_short = _has_short_range(dtype) or _has_short_range(out_dtype)
    wide = bool(factors) and (narrows or is_short)
    quantized = any(isinstance(x, Coded) for x in operands)
    fits = dtype == jnp.float16 and all(map(_fits_float16, operands))
    if quantized and _has_short_range(dtype) and not fits:
        dtype, wide = jnp.float32, True
    a, b = map(_read_from_codes, operands)
    return Job(a, b, factors, product, dtype, out_dtype, wide, implementation)
