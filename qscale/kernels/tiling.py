"""How an array is cut into tiles, and how a tile is spread over a warpgroup's 128 threads.

The array is seen as a matrix, and each row as *vectors* of a few elements, which one thread moves
at once. So a tile has three axes: rows, vectors and the elements of a vector.

Mosaic GPU has no masked loads. Instead, a tile that would cross an edge is moved back inside, and
writes some of its neighbour's results again. Only a matrix that is smaller than a tile, or whose
rows are not whole vectors, is padded.
"""

import dataclasses
import math
from typing import Any, Literal

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from qscale.numerics.groups import Axes, Shape, ceil_divide

THREADS, WARP, WARPS = 128, 32, 4
WIDTH = 8
"""The usual elements in a vector. Their mask is one byte."""

LONGEST_ROW, LONGEST_PLAIN_ROW = 8192, 16384
"""What stays in a warpgroup's registers between measuring and rounding. A plain row has no mask,
fold or random numbers."""
LONGEST_SHARED_ROW = 2048
"""Beyond this, rounding a row twice takes so many registers that a second kernel is faster."""
COLUMN_LENGTHS = (16, 32, 64, 128)

_VECTORS_OF_A_THREAD = 4
_FEWEST_THREADS_ON_A_ROW = 8

Pools = Literal["row", "column"] | None


def _floor_power(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def _ceil_power(n: int) -> int:
    return 1 << (n - 1).bit_length()


def tiled_layout(tiles: tuple[Shape, ...], warp_axes: Axes, lane_axes: Axes) -> Any:
    """A register layout. Of the tiled shape's axes, the last is the one that a register holds."""
    layout = mgpu.TiledLayout(plgpu.Tiling(tiles), warp_axes, lane_axes, -1, _check_canonical=False)
    layout = layout.canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A matrix and its tiles.

    Attributes:
        rows: The matrix's rows.
        columns: Its columns.
        tile: A tile's rows, vectors and elements in a vector.
        threads: How many threads lie across a tile's rows, and how many across its vectors.
        warps: The same for warps.
        pools: Whether each row of a tile is one group to take a maximum over, or each column.
    """

    rows: int
    columns: int
    tile: tuple[int, int, int]
    threads: tuple[int, int]
    warps: tuple[int, int]
    pools: Pools = None

    @property
    def padded(self) -> tuple[int, int, int]:
        """The three-axis shape that the kernel sees."""
        rows, vectors, width = self.tile
        return max(self.rows, rows), max(ceil_divide(self.columns, width), vectors), width

    @property
    def pads(self) -> bool:
        """Whether the array must be copied to a larger one."""
        return math.prod(self.padded) != self.rows * self.columns

    @property
    def grid(self) -> tuple[int, int]:
        """The number of tiles down and across."""
        rows, vectors, _ = self.padded
        return ceil_divide(rows, self.tile[0]), ceil_divide(vectors, self.tile[1])

    @property
    def pieces(self) -> list[tuple[int, int]]:
        """(first vector, vectors) of the parts of a tile that the threads divide evenly."""
        vectors, across = self.tile[1], self.threads[1]
        whole = vectors - vectors % across
        return [(0, whole)] + ([(vectors - across, across)] if whole < vectors else [])

    @property
    def layout(self) -> Any:
        """The register layout of a tile."""
        width = self.tile[2]
        lanes = [threads // warps for threads, warps in zip(self.threads, self.warps)]
        return tiled_layout(((*self.threads, width), (*lanes, width), (width,)), (-7, -6), (-4, -3))


def _spread(
    rows: int, columns: int, *, across: int, vectors: int, width: int, pools: Pools = None
) -> Tiling:
    """A tiling with `across` threads on a row of `vectors`, and rows enough to keep each busy."""
    down = THREADS // across
    vectors_of_a_row = ceil_divide(vectors, across)
    rows_of_a_thread = max(min(_VECTORS_OF_A_THREAD // vectors_of_a_row, rows // down), 1)
    warps_across = max(across // WARP, 1)
    return Tiling(
        rows,
        columns,
        tile=(down * rows_of_a_thread, vectors, width),
        threads=(down, across),
        warps=(WARPS // warps_across, warps_across),
        pools=pools,
    )


def elementwise(rows: int, columns: int, by_column: bool, width: int) -> Tiling:
    """Tiles with no groups. They are tall if `by_column`, so as to reuse a column's operands."""
    vectors = ceil_divide(columns, width)
    if by_column and rows >= 32:
        across = min(_floor_power(vectors), WARP)
        return _spread(rows, columns, across=across, vectors=across, width=width)
    across = min(_floor_power(vectors), THREADS)
    each = min(vectors // across, _VECTORS_OF_A_THREAD)
    return _spread(rows, columns, across=across, vectors=across * each, width=width)


def by_row(rows: int, columns: int, width: int) -> Tiling:
    """Tiles of whole rows."""
    vectors = ceil_divide(columns, width)
    enough_for_the_row = _ceil_power(ceil_divide(vectors, _VECTORS_OF_A_THREAD))
    fewest = min(_floor_power(vectors), _FEWEST_THREADS_ON_A_ROW)
    across = min(max(enough_for_the_row, fewest), THREADS)
    return _spread(rows, columns, across=across, vectors=vectors, width=width, pools="row")


def by_column(rows: int, columns: int, length: int) -> Tiling:
    """Tiles of `length` rows, one of `COLUMN_LENGTHS`. No column is split between warps."""
    down = length // 8
    across = THREADS // down
    return Tiling(
        rows,
        columns,
        tile=(length, across, WIDTH),
        threads=(down, across),
        warps=(1, WARPS),
        pools="column",
    )
