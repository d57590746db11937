"""A kernel for any elementwise function, such as `sign`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from qscale.kernels import tiling
from qscale.kernels.dispatch import Target
from qscale.kernels.partitioning import on_shards
from qscale.kernels.tiles import FULL, Output, Piece, map_tiles


def pointwise(function: Callable[[Array], Array], x: Array, target: Target) -> Array:
    """`function(x)`, where that keeps the shape and dtype and gives the same at any width."""
    # Mosaic GPU has no arithmetic on bytes, and no bfloat16 constants.
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    wide = x.dtype if x.dtype.itemsize >= 4 else jnp.float32 if floating else jnp.int32

    def body(pieces: list[Piece], read: Any, write: Any) -> None:
        for piece in pieces:
            write["y"](piece, function(read(piece).astype(wide)))

    def run(x: Array) -> Array:
        width = 16 // x.dtype.itemsize
        tiles = tiling.elementwise(1, x.size, False, width)
        outputs = {"y": Output(FULL, x.dtype)}
        results = map_tiles(body, x, outputs, x.shape, 0, tiles, "qscale_map", target.interpret)
        return results["y"].reshape(x.shape)

    return on_shards(run, x) if target.partitioned else run(x)
