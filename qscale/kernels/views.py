"""Sees an array as the matrix that suits a kernel."""

import math
from typing import NamedTuple

import jax
from jax import Array

from qscale.kernels import tiles, tiling
from qscale.kernels.results import Use
from qscale.kernels.tiles import Shape
from qscale.kernels.tiling import Tiling
from qscale.numerics.block_formats import SharedExponent
from qscale.numerics.scales import AbsMax, MinMax

# These measure a maximum, which neither zero padding nor reading an element twice can change.
POOLED_BY_MAX = (AbsMax, MinMax, SharedExponent)


class View(NamedTuple):
    """A shape for the array, the first of its axes that are columns, and the tiles."""

    shape: Shape
    split: int
    tiling: Tiling


def _matrix(shape: Shape, split: int) -> tuple[int, int]:
    return math.prod(shape[:split]), math.prod(shape[split:])


def elementwise(shape: Shape, operands: list[Array], width: int) -> View:
    """The view that moves the fewest bytes, then the one with the longest rows."""

    def candidate(split: int) -> tuple[int, View]:
        kinds = [tiles.axes_of(operand.shape, shape, split) for operand in operands]
        tiled = tiling.elementwise(*_matrix(shape, split), tiles.COLUMN in kinds, width)
        sizes = [math.prod(tiled.padded[a] for a in axes) for axes in kinds]
        return sum(sizes) + tiled.pads * math.prod(tiled.padded), View(shape, split, tiled)

    return min(map(candidate, range(max(len(shape), 1))), key=lambda pair: pair[0])[1]


def can_serve_others(view: View | None, shape: Shape) -> bool:
    """Whether a kernel with this view can also round for uses whose scales are given."""
    if view is None or view.shape != shape:
        return False
    return view.tiling.pools == "row" and view.tiling.columns <= tiling.LONGEST_SHARED_ROW


def grouped(shape: Shape, use: Use, width: int) -> View | None:
    """A view whose tiles hold whole groups of `use`, if there is one and the kernel can measure."""
    request, groups = use.request, use.request.groups(shape)
    if request.flags_rows:
        if any(value.size > 1 for value in jax.tree.leaves(use.state)):
            return None
    elif type(request.quantizer.rule) not in POOLED_BY_MAX:
        return None
    span, length = groups.span, groups.block or math.prod(shape[a] for a in groups.span)
    if not span or span != tuple(range(span[0], span[-1] + 1)):
        return None
    if groups.block and groups.length % length:
        return None
    split = span[-1] + 1
    if split < len(shape):
        if length not in tiling.COLUMN_LENGTHS:
            return None
        return View(shape, split, tiling.by_column(*_matrix(shape, split), length))
    plain = use.seed is None and use.fold is None and not request.masks
    if length > (tiling.LONGEST_PLAIN_ROW if plain else tiling.LONGEST_ROW):
        return None
    if not groups.block:
        return View(shape, span[0], tiling.by_row(*_matrix(shape, span[0]), width))
    if use.fold is not None or length % tiling.WIDTH:
        return None
    blocks = math.prod(shape) // length, length
    return View(blocks, 1, tiling.by_row(*blocks, width))
