"""A few rows times a large quantized kernel, on the CPU.

Dequantizing the whole kernel would cost ten times the product. Here int8 codes are multiplied as
they are, and other codes are expanded a piece at a time, while the piece is in the cache.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics import reductions
from qscale.numerics.encoding import divide
from qscale.numerics.formats import Table, round_to_integer
from qscale.numerics.groups import Groups
from qscale.numerics.qarray import Coded, QArray, full_step
from qscale.numerics.scales import Scale, step_for
from qscale.ops.bilinear import Pass
from qscale.ops.sharding import vary_like

_PIECE = 128
_MOST_ROWS_IN_DIGITS = 16
_UNROLL = 32
# On jax 0.10, `_one_row` is slower than int8 pieces.
_FUSES_LONG_SUMS = jax.__version_info__ >= (0, 12)
_BASE = 254  # A rounding error of at most 1/2, times this, is again an int8.


def applies(product: Pass, b: Coded) -> bool:
    """Whether `multiply` can do this forward product."""
    if not product.is_matmul or b.groups.axes != product.rhs.axes_missing_from(product.out):
        return False
    whole_pieces = b.groups.length % _piece_length(b.groups) == 0
    return bool(b.format.native) or (b.format.bits in (1, 2, 4) and whole_pieces)


def _piece_length(groups: Groups, rows: int = 1) -> int:
    """One block if that lets few rows run in int8. More rows want fewer passes over their sums."""
    longest = math.gcd(groups.length, 4 * _PIECE)
    return math.lcm(_PIECE, groups.block or longest, longest if rows > 64 else 1)


def _as_digits(x: Array) -> tuple[Array, Callable[[Array], Array]]:
    """Float rows as three int8 rows each, which hold 24 bits; and how to add up their products."""
    step = step_for(reductions.absmax(x, (1,)), 127)
    rest, digits = divide(x, step), []
    for _ in range(3):
        digits.append(round_to_integer(rest))
        rest = (rest - digits[-1]) * _BASE

    def combine(products: Array) -> Array:
        high, middle, low = jnp.split(products.astype(jnp.float32), 3)
        return (high + (middle + low * (1 / _BASE)) * (1 / _BASE)) * step

    return jnp.concatenate(digits).astype(jnp.int8), combine


def _as_matrix(b: Coded) -> QArray:
    """The packed kernel, with its contracted axes merged and its other axes merged."""
    length, packed = b.groups.length, b.pack()
    columns = math.prod(b.shape) // length
    groups = Groups((length, columns), (0,), b.groups.block or "axis")

    def per_group(x: Array) -> Array:
        return jnp.broadcast_to(x.reshape(groups.scale_shape[0], -1), groups.scale_shape)

    codes = packed.codes.reshape((columns, length) if b.format.native else (-1, columns))
    scale, zero_point = jax.tree.map(per_group, (packed.scale, packed.zero_point))
    return QArray(codes, scale, zero_point, packed.tensor_scale, b.format, groups, jnp.float32)


def _piece(kernel: QArray, shape: tuple[int, int], codes: Array, scale: Any, zero: Any) -> Coded:
    groups = dataclasses.replace(kernel.groups, shape=shape)
    return dataclasses.replace(
        kernel, codes=codes, scale=scale, zero_point=zero, groups=groups
    ).unpack()


def _by_columns(x: Array, kernel: QArray) -> Array:
    """For codes that are stored [columns, length]."""

    def column(leaves: Any) -> Array:
        codes = lax.bitcast_convert_type(leaves[0], kernel.codes.dtype)
        piece = _piece(kernel, (kernel.shape[0], 1), codes, *leaves[1:])
        if is_fp8:
            levels = kernel.format.decode(leaves[0].astype(jnp.int32)).T
            levels = jnp.where(jnp.abs(levels) > kernel.format.high, jnp.nan, levels)
            piece = dataclasses.replace(piece, levels=levels)
        return piece.values()[:, 0] @ x.T

    # As bytes, since XLA slices and converts fp8 one element at a time.
    is_fp8 = kernel.format.holds_nan and kernel.format.bits == 8
    codes = lax.bitcast_convert_type(kernel.codes, jnp.uint8) if is_fp8 else kernel.codes
    scales = jax.tree.map(lambda s: s.T[..., None], (kernel.scale, kernel.zero_point))
    return lax.map(column, (codes[:, None], *scales), batch_size=_PIECE).T


def _by_rows(x: Array, rows: int, combine: Callable[[Array], Array], kernel: QArray) -> Array:
    """For codes that are stored [words, columns]."""
    (length, columns), size = kernel.shape, _piece_length(kernel.groups, rows)
    scales = kernel.scale, kernel.zero_point

    def in_steps(leaf: Array) -> Array:
        return leaf.reshape(length // size, -1, columns)

    def step(total: Array, inputs: Any) -> tuple[Array, None]:
        part, codes, block_scales = inputs
        piece = _piece(kernel, (size, columns), codes, *(block_scales or scales))
        if part.dtype != jnp.int8:
            return total + part @ piece.values(), None
        sums = combine(jnp.matmul(part, piece.levels, preferred_element_type=jnp.int32))
        return total + (sums if piece.step is None else sums * piece.step), None

    parts = x.reshape(len(x), length // size, size).swapaxes(0, 1)
    block_scales = jax.tree.map(in_steps, scales) if kernel.groups.block else None
    dtype = jnp.promote_types(x.dtype, jnp.float32)
    zeros = vary_like(jnp.zeros((rows, columns), dtype), x, kernel)
    return lax.scan(step, zeros, (parts, in_steps(kernel.codes), block_scales))[0]


def _one_row(x: Array, kernel: QArray) -> Array:
    """For 4-bit codes in blocks. One loop unpacks and multiplies, and writes no piece at all."""
    (length, columns), block = kernel.shape, kernel.groups.block or 0
    step = full_step(Scale(kernel.scale, None, kernel.tensor_scale), Groups((), ()))
    assert step is not None

    def add(total: Array, inputs: Any) -> tuple[Array, None]:
        part, words, place = inputs
        codes = [(words[i // 8] >> (i % 8 * 4)).astype(jnp.int32) & 15 for i in range(_UNROLL)]
        terms = [part[i] * kernel.format.decode(c).astype(x.dtype) for i, c in enumerate(codes)]
        return total + sum(terms[1:], terms[0]) * step[place // block], None

    words = kernel.codes.reshape(length // _UNROLL, -1, columns)
    inputs = x.reshape(-1, _UNROLL), words, jnp.arange(0, length, _UNROLL)
    return lax.scan(add, vary_like(jnp.zeros(columns, x.dtype), x, kernel), inputs)[0]


def multiply(product: Pass, a: Coded | Array, b: Coded) -> Array:
    """The product, in float32 or wider."""
    kernel, length = _as_matrix(b), b.groups.length
    x = a.values(jnp.float32) if isinstance(a, Coded) else a
    x = x.reshape(-1, length).astype(jnp.promote_types(x.dtype, jnp.float32))
    arithmetic = b.format.bits == 4 and not isinstance(b.format, Table)
    in_blocks = arithmetic and (b.groups.block or 1) % _UNROLL == 0
    if _FUSES_LONG_SUMS and len(x) == 1 and in_blocks and b.scale.zero_point is None:
        return _one_row(x[0], kernel).reshape(product.out.shape)
    rows, combine = len(x), lambda sums: sums[:rows]
    if b.format.native:
        whole = b.format.native == jnp.int8 and b.scale.step is None is b.scale.zero_point
    else:
        whole = b.levels.dtype == jnp.int8 and b.groups.block in (
            None,
            _piece_length(b.groups, rows),
        )
    if whole and isinstance(a, Coded) and a.levels.dtype == jnp.int8 and a.scale.step is None:
        # A single row would take a scalar loop, so it gets a twin.
        x = jnp.pad(a.levels.reshape(rows, length), ((0, int(rows == 1)), (0, 0)))
    elif whole and x.dtype == jnp.float32 and rows <= _MOST_ROWS_IN_DIGITS:
        x, combine = _as_digits(x)
    if not b.format.native:
        result = _by_rows(x, rows, combine, kernel)
    elif x.dtype == jnp.int8:
        # The right operand is repacked at every call, so the kernel goes left. Without the
        # barrier XLA would swap them back.
        sums = lax.dot_general(kernel.codes, x, (((1,), (1,)), ((), ())), None, jnp.int32)
        result = combine(lax.optimization_barrier(sums).T)
    else:
        result = _by_columns(x, kernel)
    return result.reshape(product.out.shape)
