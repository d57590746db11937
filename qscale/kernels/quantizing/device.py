"""The quantizing kernel's body, and one launch of it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from qscale.kernels.pieces import (
    COLUMN,
    FULL,
    ROW,
    TRANSPOSED,
    VECTOR,
    Output,
    Piece,
    Writer,
    map_pieces,
)
from qscale.kernels.quantizing import matrices
from qscale.kernels.quantizing.matrices import Matrix
from qscale.numerics import encoding, random, reductions
from qscale.numerics.encoding import Request
from qscale.numerics.groups import Axes
from qscale.numerics.qarray import to_values
from qscale.numerics.scales import Scale, State


class VariantArrays(NamedTuple):
    """The arrays of one variant, which all broadcast against x. A body gets a reader for each.

    Attributes:
        fold: What x is multiplied by first.
        state: A stored rule's state.
        seed: For stochastic rounding.
        step: The scales, unless the kernel measures them.
        zero_point: Their zero points.
        index_terms: Terms that add up to an element's position, where x is only a shard.
    """

    fold: Array | None
    state: State
    seed: random.Seed | None
    step: Array | None = None
    zero_point: Array | None = None
    index_terms: tuple[Array, ...] = ()


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The static part of one variant.

    Attributes:
        request: The quantizer and its use.
        dtypes: The outputs to write, by name.
        measures: Whether the kernel chooses the scale.
        packs_mask: Whether it packs the mask.
    """

    request: Request
    dtypes: dict[str, DTypeLike]
    measures: bool
    packs_mask: bool

    def outputs(self, group_axes: Axes) -> dict[str, Output]:
        """What it writes, where a scale has the tile's `group_axes`."""
        axes = {
            "step": group_axes,
            "zero_point": group_axes,
            "codes": VECTOR,
            "transposed": TRANSPOSED,
        }
        if self.packs_mask:
            axes["mask"] = VECTOR
        return {name: Output(axes.get(name, FULL), dtype) for name, dtype in self.dtypes.items()}


def _read(readers: Any, piece: Piece) -> Any:
    return jax.tree.map(lambda read: read(piece), readers)


def _choose_scale(request: Request, pieces: list[Piece], xs: list[Array], state: State) -> Scale:
    """The scale of each of a tile's groups. `state` holds readers."""

    def pooled(piece: Piece, x: Array) -> Array | State:
        if request.flags_rows:
            return piece.pool(reductions.absmax(x, ()))
        return jax.tree.map(piece.pool, request.quantizer.rule.measure(x, (), request.grid))

    def largest(*parts: Array) -> Array:
        return functools.reduce(jnp.maximum, parts)

    statistic = jax.tree.map(largest, *map(pooled, pieces, xs))
    if request.flags_rows:
        return encoding.choose_scale(_read(state, pieces[0]), statistic, request)
    return encoding.choose_scale(statistic, None, request)


def _write_scale(recipe: Recipe, piece: Piece, scale: Scale, write: dict[str, Writer]) -> None:
    if "step" in write and scale.step is not None:
        step = scale.step
        if recipe.dtypes["step"] == jnp.uint8:  # Hopper has no conversion to e8m0.
            step = lax.bitcast_convert_type(step, jnp.int32) >> 23
        write["step"](piece, step)
    if "zero_point" in write and scale.zero_point is not None:
        write["zero_point"](piece, scale.zero_point)


def _round(
    recipe: Recipe, piece: Piece, x: Array, given: VariantArrays, write: dict[str, Writer]
) -> None:
    """Rounds a piece, and writes it in each form that is wanted."""
    format, u = recipe.request.quantizer.element, None
    if given.seed is not None:
        index = functools.reduce(jnp.add, given.index_terms or [piece.index()])
        u = random.uniform(given.seed, index)
    step, zero_point = given.step, given.zero_point
    levels, inside = encoding.round_levels(x, step, zero_point, u, given.state, recipe.request)
    if "levels" in write:
        write["levels"](piece, levels)
    if "transposed" in write:
        write["transposed"](piece, levels)
    if "values" in write:
        write["values"](piece, to_values(levels, step, recipe.dtypes["values"]))
    if "codes" in write:
        codes = format.encode(levels if zero_point is None else levels + zero_point)
        write["codes"](piece, piece.pack(codes, format.bits))
    if "mask" in write and inside is not None:
        write["mask"](piece, piece.pack(inside, 1) if recipe.packs_mask else inside)


def _quantize_tile(
    recipe: Recipe,
    group_axes: Axes,
    pieces: list[Piece],
    sources: list[Array],
    readers: VariantArrays,
    write: dict[str, Writer],
) -> None:
    """Quantizes a tile in one variant. Its pieces hold the float32 `sources`."""
    arrays = [_read(readers, piece) for piece in pieces]
    xs = [x if given.fold is None else x * given.fold for x, given in zip(sources, arrays)]
    if recipe.measures:
        scale = _choose_scale(recipe.request, pieces, xs, readers.state)
        _write_scale(recipe, pieces[0], scale, write)
    for piece, x, given in zip(pieces, xs, arrays):
        if recipe.measures:
            spread = jax.tree.map(functools.partial(piece.spread, axes=group_axes), scale)
            given = given._replace(step=spread.step, zero_point=spread.zero_point)
        _round(recipe, piece, x, given, write)


def run(
    recipes: list[Recipe],
    matrix: Matrix | None,
    width: int,
    interpret: bool,
    x: Array,
    arrays: Sequence[VariantArrays],
) -> list[dict[str, Array]]:
    """Runs one kernel, and gives each recipe's outputs by name.

    Those with a value for each element have x's shape, unless they are transposed. The others are
    flat. With no `matrix`, no recipe measures, and any tiles will do.
    """
    matrix = matrix or matrices.elementwise(x.shape, jax.tree.leaves(arrays), width)
    group_axes = COLUMN if matrix.tiling.pools == "column" else ROW
    outputs = {
        (variant, name): output
        for variant, recipe in enumerate(recipes)
        for name, output in recipe.outputs(group_axes).items()
    }

    def body(pieces: list[Piece], readers: Any, writers: dict[tuple[int, str], Writer]) -> None:
        read_x, variant_readers = readers
        sources = [read_x(piece).astype(jnp.float32) for piece in pieces]
        for variant, recipe in enumerate(recipes):
            write = {name: writers[variant, name] for name in recipe.dtypes}
            _quantize_tile(recipe, group_axes, pieces, sources, variant_readers[variant], write)

    formats = "_".join(recipe.request.quantizer.format for recipe in recipes)
    operands = x.reshape(matrix.shape), arrays
    results = map_pieces(body, operands, outputs, *matrix, f"qscale_quantize_{formats}", interpret)

    def shaped(variant: int, name: str) -> Array:
        result, axes = results[variant, name], outputs[variant, name].axes
        return result if axes == TRANSPOSED else result.reshape(x.shape if axes == FULL else -1)

    return [
        {name: shaped(variant, name) for name in recipe.dtypes}
        for variant, recipe in enumerate(recipes)
    ]
