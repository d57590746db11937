"""Picks the fastest way to multiply, by platform, format and shape.

Every way gives the float product of the dequantized operands, to rounding.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qscale.numerics.qarray import Coded
from qscale.ops import backend, streaming, xnor
from qscale.ops.bilinear import Pass, Tensor
from qscale.ops.sharding import is_partitioned

Operand = Coded | Array
Method = Callable[[Pass, Any, Any], Array]

# Levels reach 128 in magnitude, so a longer sum could wrap an int32.
_LONGEST_INT8_SUM = 2**31 // 128**2 - 1
# Fast fp8 accumulation drops low bits of each term, so its error grows with the sum's length.
_LONGEST_FAST_FP8_SUM = 8192
# On the CPU backend of these versions, int8 is slower than float where rows are contracted.
_SLOW_TRANSPOSED_INT8 = jax.__version_info__ < (0, 12)
_FP8 = {jnp.float8_e4m3fn.dtype.type, jnp.float8_e5m2.dtype.type}


def _as_stored(x: Coded, tensor: Tensor) -> tuple[Array, Tensor]:
    """The levels in the layout that they have in memory. A transpose can cost the fast GEMM."""
    if x.codes is None or not x.format.native or x.scale.zero_point is not None:
        return x.levels, tensor
    order = [*(a for a in range(len(x.shape)) if a not in x.groups.axes), *x.groups.axes]
    tensor = Tensor(tuple(tensor.shape[a] for a in order), tuple(tensor.labels[a] for a in order))
    return x.codes.reshape(tensor.shape), tensor


def _needs_exact_sums(product: Pass) -> bool:
    """Whether an fp8 product must give up the tensor cores' fast, truncated accumulation."""
    length = math.prod(product.a.shape[i] for i in product.a.axes_missing_from(product.result))
    asked = getattr(product.op, "precision", None) not in (None, "default", lax.Precision.DEFAULT)
    return asked or length > _LONGEST_FAST_FP8_SUM


def _narrow(out_dtype: Any, product: Pass, a: Coded, b: Coded, fence: Any = None) -> Array:
    """Multiplies int8 or fp8 levels as they are."""
    (left, left_tensor), (right, right_tensor) = _as_stored(a, product.a), _as_stored(b, product.b)
    left, right = fence((left, right)) if fence else (left, right)
    precision = "highest" if left.dtype.type in _FP8 and _needs_exact_sums(product) else None
    if product.target == "rhs":  # The input's features come first in a kernel.
        return product.with_operands(right_tensor, left_tensor).dot(
            right, left, out_dtype, precision
        )
    return product.with_operands(left_tensor, right_tensor).dot(left, right, out_dtype, precision)


_int8 = functools.partial(_narrow, jnp.int32)


def _is_safe_on_gpu(product: Pass, length: int) -> bool:
    """Whether XLA's int8 GEMM gets sums of 64 terms or more, after it splits a small result's.

    On a Hopper GPU it doubled some sums of 16 to 40 terms. Floats hold short sums exactly too.
    """
    size = math.prod(product.result.shape)
    return length >= 1024 or (length >= 256 and backend.is_known(size) and size >= 2**16)


def _int8_from_memory(product: Pass, a: Coded, b: Coded) -> Array:
    """Keeps the rounding out of XLA's GPU GEMM, whose wrong results all had it fused in."""
    return _narrow(jnp.int32, product, a, b, lax.optimization_barrier)


def _values(x: Operand, dtype: Any) -> Array:
    if not isinstance(x, Coded):
        return x
    return x.levels.astype(dtype) if x.scale.step is None else x.values(dtype)


def _floats(dtype: Any, wide: bool, out_dtype: Any, product: Pass, a: Operand, b: Operand) -> Array:
    """Multiplies in `dtype`; if `wide`, into a float32 result."""
    left, right = _values(a, dtype), _values(b, dtype)
    if wide and product.is_dot and left.dtype == right.dtype:
        return product.dot(left, right, jnp.float32, getattr(product.op, "precision", None))
    if wide:
        return product(left.astype(jnp.float32), right.astype(jnp.float32), jnp.float32)
    if product.target != "out":
        left = left.astype(jnp.promote_types(left.dtype, dtype))
    return product(left, right.astype(dtype), out_dtype if product.target == "out" else None)


def _has_batch_axes(product: Pass, a: Operand, b: Operand) -> bool:
    several = len(product.lhs.axes_missing_from(product.rhs)) > 1 and 0 not in a.shape + b.shape
    return product.target == "rhs" and product.is_matmul and several and not is_partitioned(a, b)


def _over_flat_rows(dtype: Any, product: Pass, a: Operand, b: Operand) -> Array:
    """A kernel's gradient. Over several batch axes, the CPU would transpose the cotangent first."""
    count = math.prod(a.shape[: len(product.lhs.axes_missing_from(product.rhs))])
    inputs, cotangent = (_values(x, dtype).reshape(count, -1) for x in (b, a))
    wide = jnp.promote_types(dtype, jnp.float32)
    sums = lax.dot_general(inputs, cotangent, (((0,), (0,)), ((), ())), None, wide)
    return sums.reshape(product.rhs.shape)


def _method(
    product: Pass, a: Operand, b: Operand, cpu: bool, fp8: Method, floats: Method
) -> Method:
    """The one place that chooses. Scales that could move to the result are gone from a and b."""
    length = math.prod(a.shape[i] for i in product.a.axes_missing_from(product.result))
    sizes = (*a.shape, *b.shape, *product.out.shape)
    if not isinstance(b, Coded) or 0 in sizes or not backend.is_known(length):
        return floats
    # XLA would gather a sharded kernel to loop over it.
    loops = cpu and product.target == "out" and not is_partitioned(a, b)
    bare = isinstance(a, Coded) and a.scale.step is None and b.scale.step is None
    if loops and bare and xnor.applies(product, a, b):  # type: ignore[arg-type]
        return xnor.multiply
    if not product.is_dot or length > _LONGEST_INT8_SUM:
        return floats
    dtypes = {x.levels.dtype.type for x in (a, b) if bare and isinstance(x, Coded)}
    if loops and backend.is_known(*sizes) and streaming.applies(product, b):
        rows, size = math.prod(a.shape) // length, math.prod(b.shape)
        # Past 32 MiB, a dequantized kernel is fresh memory from the system at every call.
        in_floats = dtypes != {np.int8} and size >= 2**23 and rows <= 512
        if in_floats or (size >= 2**19 and rows <= 64):
            return streaming.multiply
    if dtypes == {np.int8}:
        if not cpu:
            return _int8_from_memory if _is_safe_on_gpu(product, length) else floats
        return floats if _SLOW_TRANSPOSED_INT8 and product.target == "rhs" else _int8
    return fp8 if dtypes and dtypes <= _FP8 and not cpu else floats


def _overflows_float16(x: Operand) -> bool:
    """Whether x's levels are too large for float16, or its values may be too small for it."""
    if not isinstance(x, Coded):
        return x.dtype != jnp.float16
    return x.format.high > 65504 or (x.scale.step is not None and x.dtype != jnp.float16)


def contract(
    product: Pass,
    a: Operand,
    b: Operand,
    dtype: Any,
    out_dtype: Any,
    factor: float,
    implementation: str,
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
    quantized = any(isinstance(x, Coded) for x in operands)
    if dtype == jnp.float16 and quantized and any(map(_overflows_float16, operands)):
        dtype, wide = jnp.float32, True
    floats = functools.partial(_floats, dtype, wide, out_dtype)
    fp8 = functools.partial(_narrow, jnp.float32 if wide else out_dtype)

    def run(method: Method, a: Operand, b: Operand, factors: list[Array]) -> Array:
        result = method(product, a, b)
        if factors:
            result = result.astype(jnp.promote_types(out_dtype, jnp.float32))
        return functools.reduce(jnp.multiply, factors, result).astype(out_dtype)

    on_cpu, elsewhere = (_method(product, a, b, cpu, fp8, floats) for cpu in (True, False))
    # With nothing to quantize or scale, the sums keep JAX's own order, and so its exact results.
    if on_cpu is floats and (quantized or factors) and _has_batch_axes(product, a, b):
        on_cpu = functools.partial(_over_flat_rows, dtype)
    cpu, default = (functools.partial(run, method, a, b, factors) for method in (on_cpu, elsewhere))
    fast = elsewhere is _int8_from_memory or (elsewhere is fp8 and not _needs_exact_sums(product))
    if fast and backend.may_fuse_product(product, implementation):
        reference = functools.partial(run, elsewhere)
        default = lambda: backend.scaled_product(  # type: ignore[assignment]
            reference, product, a, b, factors, out_dtype, implementation
        )
    elif on_cpu is elsewhere:
        return cpu()
    return lax.platform_dependent(cpu=cpu, default=default)
