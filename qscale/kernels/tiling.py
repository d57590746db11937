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

THREADS, WARP, WARPS = 128, 32, 4
WIDTH = 8
"""The usual elements in a vector. Their mask is one byte."""

LONGEST_ROW, LONGEST_PLAIN_ROW = 8192, 16384
"""What stays in a warpgroup's registers between measuring and rounding. A plain row has no mask,
fold or random numbers."""
LONGEST_SHARED_ROW = 2048
"""Beyond this, rounding a row twice takes so many registers that a second kernel is faster."""
COLUMN_LENGTHS = (16, 32, 64, 128)


def _floor_power(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def _ceil_power(n: int) -> int:
    return 1 << (n - 1).bit_length()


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
    pools: Literal["row", "column"] | None = None

    @property
    def padded(self) -> tuple[int, int, int]:
        """The three-axis shape that the kernel sees."""
        rows, vectors, width = self.tile
        return max(self.rows, rows), max(-(-self.columns // width), vectors), width

    @property
    def pads(self) -> bool:
        """Whether the array must be copied to a larger one."""
        return math.prod(self.padded) != self.rows * self.columns

    @property
    def grid(self) -> tuple[int, int]:
        """The number of tiles down and across."""
        return -(-self.padded[0] // self.tile[0]), -(-self.padded[1] // self.tile[1])

    @property
    def pieces(self) -> list[tuple[int, int]]:
        """(first vector, vectors) of the parts of a tile that the threads divide evenly."""
        vectors, across = self.tile[1], self.threads[1]
        whole = vectors - vectors % across
        return [(0, whole)] + ([(vectors - across, across)] if whole < vectors else [])

    @property
    def layout(self) -> Any:
        """The register layout of a tile."""
        width, lanes = self.tile[2], [t // w for t, w in zip(self.threads, self.warps)]
        tiling = plgpu.Tiling(((*self.threads, width), (*lanes, width), (width,)))
        layout = mgpu.TiledLayout(tiling, (-7, -6), (-4, -3), -1, _check_canonical=False)
        layout = layout.canonicalize()
        return plgpu.Layout.TILED(
            layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim
        )


def _spread(
    rows: int, columns: int, across: int, vectors: int, each: int, width: int, pools: Any = None
) -> Tiling:
    """A tiling with `across` threads on a row, in which a thread holds about `each` vectors."""
    down, warps = THREADS // across, max(across // WARP, 1)
    repeats = max(min(each // -(-vectors // across), rows // down), 1)
    tile = (down * repeats, vectors, width)
    return Tiling(rows, columns, tile, (down, across), (WARPS // warps, warps), pools)


def elementwise(rows: int, columns: int, by_column: bool, width: int) -> Tiling:
    """Tiles with no groups. They are tall if `by_column`, so as to reuse a column's operands."""
    vectors = -(-columns // width)
    if by_column and rows >= 32:
        across = min(_floor_power(vectors), WARP)
        return _spread(rows, columns, across, across, 4, width)
    across = min(_floor_power(vectors), THREADS)
    return _spread(rows, columns, across, across * min(vectors // across, 4), 4, width)


def by_row(rows: int, columns: int, width: int) -> Tiling:
    """Tiles of whole rows."""
    vectors = -(-columns // width)
    across = min(max(_ceil_power(-(-vectors // 4)), min(_floor_power(vectors), 8)), THREADS)
    return _spread(rows, columns, across, vectors, 4, width, "row")


def by_column(rows: int, columns: int, length: int) -> Tiling:
    """Tiles of `length` rows, one of `COLUMN_LENGTHS`. No column is split between warps."""
    down = length // 8
    across = THREADS // down
    return Tiling(rows, columns, (length, across, WIDTH), (down, across), (1, WARPS), "column")
