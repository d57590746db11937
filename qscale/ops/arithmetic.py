"""Picks the fastest way to multiply, by platform, format and shape.

Every way gives the float product of the dequantized operands, to rounding.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics.qarray import Coded
from qscale.ops import streaming, xnor
from qscale.ops.bilinear import Pass
from qscale.ops.sharding import is_partitioned

Operand = Coded | Array
Method = Callable[[Pass, Any, Any], Array]

# Levels reach 128 in magnitude, so a longer sum could wrap an int32.
_LONGEST_INT8_SUM = 2**31 // 128**2 - 1
# On the CPU backend of these versions, int8 is slower than float where rows are contracted.
_SLOW_TRANSPOSED_INT8 = jax.__version_info__ < (0, 12)
_FP8 = (jnp.float8_e4m3fn, jnp.float8_e5m2)


def _int8(product: Pass, a: Coded, b: Coded) -> Array:
    return product.dot(a.levels, b.levels, jnp.int32)


def _int8_few_rows(product: Pass, a: Coded, b: Coded) -> Array:
    """The CPU repacks the right operand at each call, so the large one goes left."""
    if math.prod(a.shape) > a.groups.length:
        return product.swapped_dot(a.levels, b.levels, jnp.int32)
    # A single row takes a scalar loop, so it gets a twin.
    twice = jax.vmap(lambda row: product.swapped_dot(row, b.levels, jnp.int32))
    return twice(jnp.stack([a.levels, jnp.zeros_like(a.levels)]))[0]


def _fp8(out_dtype: Any, product: Pass, a: Coded, b: Coded) -> Array:
    return product.dot(a.levels, b.levels, out_dtype)


def _floats(dtype: Any, wide: bool, out_dtype: Any, product: Pass, a: Operand, b: Operand) -> Array:
    """Multiplies in `dtype`; if `wide`, into a float32 result."""

    def values(x: Operand, dtype: Any) -> Array:
        if not isinstance(x, Coded):
            return x
        return x.levels.astype(dtype) if x.scale.step is None else x.values(dtype)

    left, right = values(a, dtype), values(b, dtype)
    if wide and product.is_dot and left.dtype == right.dtype:
        return product.dot(left, right, jnp.float32, getattr(product.op, "precision", None))
    if wide:
        return product(left.astype(jnp.float32), right.astype(jnp.float32), jnp.float32)
    if product.target != "out":
        left = left.astype(jnp.promote_types(left.dtype, dtype))
    return product(left, right.astype(dtype), out_dtype if product.target == "out" else None)


def _method(product: Pass, a: Operand, b: Operand, cpu: bool, fp8: Method, floats: Method) -> Method:
    """The one place that chooses. Scales that could move to the result are gone from a and b."""
    rows = math.prod(n for label, n in zip(product.a.labels, a.shape) if label in product.out.labels)
    few_rows = product.target == "out" and rows <= 64 and math.prod(b.shape) >= 2**19
    loops = cpu and product.target == "out" and not is_partitioned(a, b)
    if isinstance(a, Coded) and isinstance(b, Coded) and a.scale.step is None is b.scale.step:
        if loops and xnor.applies(product, a, b):
            return xnor.multiply
        length = math.prod(a.shape[i] for i in product.a.axes_missing_from(product.result))
        if product.is_dot and a.levels.dtype == b.levels.dtype == jnp.int8:
            slow = cpu and _SLOW_TRANSPOSED_INT8 and product.target == "rhs"
            if length <= _LONGEST_INT8_SUM and not slow:
                return _int8_few_rows if cpu and few_rows else _int8
        if product.is_dot and not cpu and a.levels.dtype in _FP8 and b.levels.dtype in _FP8:
            return fp8
    if loops and few_rows and isinstance(b, Coded) and streaming.applies(product, b):
        return streaming.multiply
    return floats


def _overflows_float16(x: Operand) -> bool:
    """Whether x's levels are too large for float16, or its values may be too small for it."""
    if not isinstance(x, Coded):
        return x.dtype != jnp.float16
    return x.format.high > 65504 or (x.scale.step is not None and x.dtype != jnp.float16)


def contract(
    product: Pass, a: Operand, b: Operand, dtype: Any, out_dtype: Any, factor: float
) -> Array:
    """`factor * product(a, b)` in `out_dtype`. Floats are multiplied in `dtype`."""
    operands, factors = [], []
    for x, tensor in ((a, product.a), (b, product.b)):
        step = x.step if isinstance(x, Coded) else None
        outer = None if step is None else tensor.carry(step, product.result)
        if isinstance(x, Coded) and outer is not None:
            x = x.unscaled()
            factors.append(outer)
        operands.append(x)
    a, b = operands
    if factor != 1:
        factors.append(factor)  # type: ignore[arg-type]
    # Before its factors, a float16 result could overflow. bfloat16 has float32's range.
    wide = dtype == jnp.float16 and bool(factors)
    if dtype == jnp.float16 and any(isinstance(x, Coded) for x in operands):
        if any(map(_overflows_float16, operands)):
            dtype, wide = jnp.float32, True
    floats = functools.partial(_floats, dtype, wide, out_dtype)
    fp8 = functools.partial(_fp8, jnp.float32 if wide else out_dtype)

    def run(method: Method) -> Array:
        result = method(product, a, b)
        if factors:
            result = result.astype(jnp.promote_types(out_dtype, jnp.float32))
        return functools.reduce(jnp.multiply, factors, result).astype(out_dtype)

    on_cpu, elsewhere = (_method(product, a, b, cpu, fp8, floats) for cpu in (True, False))
    if on_cpu is elsewhere:
        return run(on_cpu)
    return lax.platform_dependent(cpu=lambda: run(on_cpu), default=lambda: run(elsewhere))
