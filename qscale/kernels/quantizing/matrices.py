"""Sees an array as the matrix that suits a kernel."""

import math
from typing import NamedTuple

import jax
from jax import Array

from qscale.kernels import pieces, tiling
from qscale.kernels.quantizing.variants import Variant
from qscale.kernels.squares import Squares
from qscale.kernels.tiling import Tiling
from qscale.numerics.block_formats import SharedExponent
from qscale.numerics.groups import Shape
from qscale.numerics.scales import AbsMax, MinMax

# These measure a maximum, which neither zero padding nor reading an element twice can change.
POOLED_BY_MAX = (AbsMax, MinMax, SharedExponent)


class Matrix(NamedTuple):
    """A shape for the array, the first of its axes that are columns, and the tiles."""

    shape: Shape
    split: int
    tiling: Tiling


def _rows_and_columns(shape: Shape, split: int) -> tuple[int, int]:
    return math.prod(shape[:split]), math.prod(shape[split:])


def elementwise(shape: Shape, operands: list[Array], width: int) -> Matrix:
    """The matrix that moves the fewest bytes, then the one with the longest rows."""

    def candidate(split: int) -> tuple[int, Matrix]:
        kinds = [pieces.axes_of(operand.shape, shape, split) for operand in operands]
        tiled = tiling.elementwise(*_rows_and_columns(shape, split), pieces.COLUMN in kinds, width)
        sizes = [math.prod(tiled.padded[a] for a in axes) for axes in kinds]
        padded_copy = math.prod(tiled.padded) if tiled.pads else 0
        return sum(sizes) + padded_copy, Matrix(shape, split, tiled)

    splits = range(max(len(shape), 1))
    _, best = min(map(candidate, splits), key=lambda pair: pair[0])
    return best


def in_squares(shape: Shape, split: int) -> Matrix:
    """A matrix whose tiles the kernel can also write transposed."""
    return Matrix(shape, split, Squares(*_rows_and_columns(shape, split)))


def can_serve_others(matrix: Matrix | None, shape: Shape) -> bool:
    """Whether a kernel with this matrix can also round for variants whose scales are given."""
    if matrix is None or matrix.shape != shape:
        return False
    return matrix.tiling.pools == "row" and matrix.tiling.columns <= tiling.LONGEST_SHARED_ROW


def grouped(shape: Shape, variant: Variant, width: int) -> Matrix | None:
    """A matrix whose tiles hold whole groups of `variant`, if the kernel can measure them."""
    request, groups = variant.request, variant.request.groups(shape)
    if request.flags_rows:
        if any(value.size > 1 for value in jax.tree.leaves(variant.state)):
            return None
    elif type(request.quantizer.rule) not in POOLED_BY_MAX:
        return None
    span = groups.span
    length = groups.block or math.prod(shape[axis] for axis in span)
    if not span or span != tuple(range(span[0], span[-1] + 1)):
        return None
    if groups.block and groups.length % length:
        return None
    split = span[-1] + 1
    if split < len(shape):
        if length not in tiling.COLUMN_LENGTHS:
            return None
        return Matrix(shape, split, tiling.by_column(*_rows_and_columns(shape, split), length))
    plain = variant.seed is None and variant.fold is None and not request.masks
    if length > (tiling.LONGEST_PLAIN_ROW if plain else tiling.LONGEST_ROW):
        return None
    if not groups.block:
        return Matrix(shape, span[0], tiling.by_row(*_rows_and_columns(shape, span[0]), width))
    if variant.fold is not None or length % tiling.WIDTH:
        return None
    blocks = math.prod(shape) // length, length
    return Matrix(blocks, 1, tiling.by_row(*blocks, width))
