"""A kernel for any elementwise function, such as `sign`."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from qscale.kernels import tiling
from qscale.kernels.dispatch import Lowering
from qscale.kernels.partitioning import on_shards
from qscale.kernels.pieces import FULL, Output, Piece, Reader, Writer, map_pieces


def pointwise(function: Callable[[Array], Array], x: Array, lowering: Lowering) -> Array:
    """`function(x)`, where that keeps the shape and dtype and gives the same at any width."""
    # Mosaic GPU has no arithmetic on bytes, and no bfloat16 constants.
    widened = jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32
    wide = x.dtype if x.dtype.itemsize >= 4 else widened

    def body(pieces: list[Piece], read: Reader, write: dict[str, Writer]) -> None:
        for piece in pieces:
            write["y"](piece, function(read(piece).astype(wide)))

    def run(x: Array) -> Array:
        width = 16 // x.dtype.itemsize
        tiles = tiling.elementwise(1, x.size, by_column=False, width=width)
        outputs = {"y": Output(FULL, x.dtype)}
        results = map_pieces(body, x, outputs, x.shape, 0, tiles, "qscale_map", lowering.interpret)
        return results["y"].reshape(x.shape)

    return on_shards(run, x) if lowering.partitioned else run(x)
