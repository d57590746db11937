"""A few rows times a large quantized kernel, on the CPU.

Dequantizing the whole kernel would cost ten times the product. Here it is expanded a piece at a
time, and each piece is used while it is in the cache.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics.groups import Groups
from qscale.numerics.qarray import Coded, QArray
from qscale.ops.bilinear import Pass
from qscale.ops.sharding import vary_like

_PIECE = 128


def _piece_length(b: Coded) -> int:
    return math.lcm(_PIECE, b.groups.block or 1)


def applies(product: Pass, b: Coded) -> bool:
    """Whether `multiply` can do this forward product."""
    if not product.is_matmul or b.groups.axes != product.rhs.axes_missing_from(product.out):
        return False
    if b.format.native:
        return math.prod(b.shape) // b.groups.length >= 2 * _PIECE
    return b.format.bits in (1, 2, 4) and b.groups.length % _piece_length(b) == 0


def _as_matrix(b: Coded) -> QArray:
    """The packed kernel, with its contracted axes merged and its other axes merged."""
    length, packed = b.groups.length, b.pack()
    groups = Groups((length, math.prod(b.shape) // length), (0,), b.groups.block or "axis")

    def per_group(x: Array | None) -> Array | None:
        if x is None:
            return None
        if not b.groups.block:
            x = jnp.broadcast_to(x, dataclasses.replace(b.groups, granularity="axis").scale_shape)
        return x.reshape(groups.scale_shape)

    columns = groups.shape[1]
    codes = packed.codes.reshape((columns, length) if b.format.native else (-1, columns))
    scale, zero_point = per_group(packed.scale), per_group(packed.zero_point)
    return QArray(codes, scale, zero_point, packed.tensor_scale, b.format, groups, jnp.float32)


def _by_columns(x: Array, kernel: QArray) -> Array:
    """For codes that are stored [columns, length]."""
    length, columns = kernel.shape
    groups = dataclasses.replace(kernel.groups, shape=(length, 1))

    def column(leaves: tuple[Any, ...]) -> Array:
        codes, scale, zero_point = leaves
        piece = dataclasses.replace(
            kernel, codes=codes, scale=scale, zero_point=zero_point, groups=groups
        )
        return piece.unpack().values()[:, 0] @ x.T

    scales = jax.tree.map(lambda s: s.T[..., None], (kernel.scale, kernel.zero_point))
    return lax.map(column, (kernel.codes[:, None], *scales), batch_size=_PIECE).T


def _by_rows(x: Array, kernel: QArray, size: int) -> Array:
    """For codes that are stored [words, columns]."""
    (length, columns), blocks = kernel.shape, kernel.groups.block
    groups, steps = dataclasses.replace(kernel.groups, shape=(size, columns)), length // size

    def in_steps(leaf: Array) -> Array:
        return leaf.reshape(steps, -1, columns)

    def step(total: Array, inputs: tuple[Any, ...]) -> tuple[Array, None]:
        rows, codes, scales = inputs
        scale, zero_point = scales or (kernel.scale, kernel.zero_point)
        piece = dataclasses.replace(
            kernel, codes=codes, scale=scale, zero_point=zero_point, groups=groups
        ).unpack()
        if groups.block or piece.step is None:
            return total + rows @ piece.values(), None
        return total + (rows @ piece.levels.astype(jnp.float32)) * piece.step, None

    scales = jax.tree.map(in_steps, (kernel.scale, kernel.zero_point)) if blocks else None
    rows = x.reshape(len(x), steps, size).swapaxes(0, 1)
    zeros = vary_like(jnp.zeros((len(x), columns), x.dtype), x, kernel)
    return lax.scan(step, zeros, (rows, in_steps(kernel.codes), scales))[0]


def multiply(product: Pass, a: Coded | Array, b: Coded) -> Array:
    """The product, in float32 or wider."""
    x = a.values(jnp.float32) if isinstance(a, Coded) else a
    x = x.reshape(-1, b.groups.length).astype(jnp.promote_types(x.dtype, jnp.float32))
    kernel = _as_matrix(b)
    result = _by_columns(x, kernel) if b.format.native else _by_rows(x, kernel, _piece_length(b))
    return result.reshape(product.out.shape)
