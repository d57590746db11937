"""Maps a function over an array piece by piece, with operands that broadcast against it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from qscale import compat
from qscale.kernels import squares
from qscale.kernels.launch import Ref, index_divmod, launch
from qscale.kernels.tiling import Tiling
from qscale.numerics.groups import Axes, Shape, ceil_divide

Key = TypeVar("Key", bound=Hashable)

# Which of a tile's three axes a value has.
SCALAR, ROW, COLUMN, FULL, VECTOR = (), (0,), (1, 2), (0, 1, 2), (0, 1)
TRANSPOSED = (1, 2, 0)  # For outputs, with `Squares`.


def axes_of(operand: Shape, shape: Shape, split: int) -> Axes:
    """How an operand varies, where the axes of `shape` from `split` on are the columns."""
    if operand == shape:
        return FULL
    operand = (1,) * (len(shape) - len(operand)) + operand
    down, across = math.prod(operand[:split]) > 1, math.prod(operand[split:]) > 1
    return (ROW if down else ()) + (COLUMN if across else ())


@dataclasses.dataclass(frozen=True)
class Output:
    """An array that a kernel writes: which of a tile's axes it has, and its dtype."""

    axes: Axes
    dtype: DTypeLike


@dataclasses.dataclass(frozen=True)
class Piece:
    """A part of a tile that is held in registers, and what a kernel body can do with it."""

    tiling: Tiling
    row: Array
    vector: Array
    vectors: int
    interpret: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        """Rows, vectors, and the elements of a vector."""
        return self.tiling.tile[0], self.vectors, self.tiling.tile[2]

    def _layout(self, axes: Axes) -> Any:
        missing = tuple(a for a in FULL if a not in axes)
        return self.tiling.layout.reduce(missing) if missing else self.tiling.layout

    def _laid_out(self, value: Array, axes: Axes) -> Array:
        return value if self.interpret else plgpu.layout_cast(value, self._layout(axes))

    def _window(self, ref: Ref, axes: Axes) -> Ref:
        spans = pl.ds(self.row, self.shape[0]), pl.ds(self.vector, self.vectors), slice(None)
        if axes in (FULL, VECTOR) and self.shape[0] == 1 and not self.interpret:
            # In jax 0.10, a slice of one row keeps strides that Mosaic cannot fold into the layout.
            row = ref.at[(self.row, *(spans[a] for a in axes[1:]))]
            return row.reshape((1, *row.shape))
        return ref.at[tuple(spans[a] for a in axes)]

    def spread(self, value: Array, axes: Axes) -> Array:
        """A value that has only `axes`, repeated over the piece."""
        if axes == FULL or not jnp.ndim(value):
            return value
        return self._laid_out(lax.broadcast_in_dim(value, self.shape, axes), FULL)

    def read(self, ref: Ref, axes: Axes) -> Array:
        """An operand's values for the piece's elements."""
        if axes == SCALAR:
            return ref[0]
        if axes == ROW and self.shape[0] == 1:
            return ref[self.row]
        window = self._window(ref, axes)
        value = window[...] if self.interpret else compat.load(window, self._layout(axes))
        return self.spread(value, axes)

    def write(self, ref: Ref, value: Array, axes: Axes) -> None:
        """Stores the piece's share of an output. With `COLUMN`, each row of tiles has its own."""
        if axes == TRANSPOSED:
            columns = pl.ds(self.vector * self.shape[2], squares.COLUMNS)
            window = ref.at[columns, pl.ds(self.row, squares.HEIGHT)]
            self._store(window, squares.transposed(value.astype(ref.dtype), self.interpret))
            return
        if axes == COLUMN:
            ref = ref.at[index_divmod(self.row, self.shape[0])[0]]
        if axes == FULL and not self.interpret:
            ref = ref.reshape(self.tiling.padded)
        window, value = self._window(ref, axes), value.astype(ref.dtype)
        if axes == ROW and self.shape[0] == 1:
            ref[self.row] = value
            return
        if not value.ndim:
            value = self._laid_out(jnp.broadcast_to(value, window.shape), axes)
        self._store(window, value)

    def _store(self, window: Ref, value: Array) -> None:
        if self.interpret:
            window[...] = value
        else:
            compat.store(window, value)

    def _iota(self, axis: int) -> Array:
        if self.interpret:
            return lax.broadcasted_iota(jnp.uint32, self.shape, axis)
        return plgpu.broadcasted_iota(jnp.uint32, self.shape, axis, layout=self._layout(FULL))

    def index(self) -> Array:
        """Each element's row-major position in the array, modulo 2³²."""
        columns, width = np.uint32(self.tiling.columns % 2**32), np.uint32(self.shape[2])
        row = self._iota(0) + self.row.astype(jnp.uint32)
        vector = self._iota(1) + self.vector.astype(jnp.uint32)
        return row * columns + vector * width + self._iota(2)

    def pool(self, value: Array) -> Array:
        """The largest of the magnitudes `value` in each group. A single row gives a scalar."""
        if self.interpret:  # The CPU's maximum of floats can lose a NaN. Their bits sort alike.
            value = lax.bitcast_convert_type(jnp.abs(value), jnp.int32)
        if self.tiling.pools == "column":
            value = value.max(0)
        else:
            value = value.max(2).max(1)
            value = value.max(0) if len(value) == 1 else value
        return lax.bitcast_convert_type(value, jnp.float32) if self.interpret else value

    def pack(self, codes: Array, bits: int) -> Array:
        """The low `bits` bits of each vector's codes in one word, lowest bits first."""
        shifts = self._iota(2) * np.uint32(bits)
        if codes.dtype == bool:
            return jnp.where(codes, np.uint32(1) << shifts, np.uint32(0)).sum(2, jnp.uint32)
        codes = lax.bitcast_convert_type(codes, jnp.uint32) & np.uint32(2**bits - 1)
        return (codes << shifts).sum(2, jnp.uint32)


Reader = Callable[[Piece], Array]
Writer = Callable[[Piece, Array], None]
Body = Callable[[list[Piece], Any, dict[Key, Writer]], None]
"""Takes a tile's pieces, the operands' pytree of `Reader`s, and a writer for each output."""


def _arrange(operand: Array, shape: Shape, split: int, axes: Axes, tiling: Tiling) -> Array:
    """An operand in the padded shape of its axes."""
    if axes == SCALAR:
        return operand.reshape(1)
    down, across = 0 in axes, 1 in axes
    row_shape = shape[:split] if down else (1,) * split
    column_shape = shape[split:] if across else (1,) * (len(shape) - split)
    rows, vectors, width = tiling.padded
    matrix = jnp.broadcast_to(operand, row_shape + column_shape)
    matrix = matrix.reshape(tiling.rows if down else 1, -1)
    sizes = rows if down else 1, vectors * width if across else 1
    matrix = jnp.pad(matrix, [(0, size - n) for size, n in zip(sizes, matrix.shape)])
    return matrix.reshape([tiling.padded[a] for a in axes])


def _restore(result: Array, axes: Axes, tiling: Tiling) -> Array:
    """An output as a matrix, without its padding."""
    if axes == TRANSPOSED:
        return result
    matrix = result.reshape(len(result), -1)
    columns = ceil_divide(tiling.columns, tiling.tile[2]) if axes == VECTOR else tiling.columns
    return matrix[: tiling.rows, :columns]


def map_pieces(
    body: Body[Key],
    operands: Any,
    outputs: dict[Key, Output],
    shape: Shape,
    split: int,
    tiling: Tiling,
    name: str,
    interpret: bool,
) -> dict[Key, Array]:
    """Runs `body` on every tile, and returns each output as a matrix.

    Args:
        body: See `Body`.
        operands: A pytree of arrays that broadcast against `shape`.
        outputs: What the body writes.
        shape: The array's shape.
        split: The first of the axes that make up the matrix's columns.
        tiling: The tiles of that matrix.
        name: The kernel's name in a profile.
        interpret: Whether to use the interpreter.
    """
    leaves, tree = jax.tree.flatten(operands)
    kinds = [axes_of(leaf.shape, shape, split) for leaf in leaves]
    inputs = [_arrange(leaf, shape, split, axes, tiling) for leaf, axes in zip(leaves, kinds)]
    (rows, vectors, _), (down, across) = tiling.padded, tiling.grid

    def kernel(step: Array, *refs: Ref) -> None:
        row, vector = index_divmod(step, across)
        row = jnp.minimum(row * tiling.tile[0], rows - tiling.tile[0])
        vector = jnp.minimum(vector * tiling.tile[1], vectors - tiling.tile[1])
        pieces = [Piece(tiling, row, vector + at, size, interpret) for at, size in tiling.pieces]
        readers = [functools.partial(Piece.read, ref=r, axes=a) for r, a in zip(refs, kinds)]
        writers: dict[Key, Writer] = {
            key: functools.partial(_write, ref, out.axes)
            for (key, out), ref in zip(outputs.items(), refs[len(leaves) :])
        }
        body(pieces, jax.tree.unflatten(tree, readers), writers)

    def array(out: Output) -> jax.ShapeDtypeStruct:
        if out.axes == TRANSPOSED:
            return jax.ShapeDtypeStruct((tiling.columns, tiling.rows), out.dtype)
        sizes = [tiling.padded[a] for a in out.axes]
        # Given a reshape to undo, XLA's GPU backend transposes codes there and back.
        if out.axes == FULL and not interpret:
            sizes = [rows, math.prod(sizes[1:])]
        return jax.ShapeDtypeStruct([down, *sizes] if out.axes == COLUMN else sizes, out.dtype)

    types = [array(out) for out in outputs.values()]
    results = launch(kernel, inputs, types, down * across, name, interpret)
    return {key: _restore(y, out.axes, tiling) for (key, out), y in zip(outputs.items(), results)}


def _write(ref: Ref, axes: Axes, piece: Piece, value: Array) -> None:
    piece.write(ref, value, axes)
