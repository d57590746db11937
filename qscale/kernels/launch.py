"""Runs a kernel body once for each step of a grid, on a GPU or in Pallas's interpreter."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from qscale import compat

Ref: TypeAlias = Any
"""A kernel's reference to memory or to a barrier, or a window of one. Pallas has no one type."""


def launch(
    body: Callable[..., None],
    inputs: Sequence[Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    steps: int,
    name: str,
    interpret: bool,
) -> list[Array]:
    """Calls `body(step, *input_refs, *output_refs)` on whole arrays, a warpgroup for each step.

    The steps may run in any order, and none may read an output.
    """

    @jax.custom_batching.custom_vmap
    def run(*inputs: Array) -> list[Array]:
        if interpret:
            like = jax.typeof(inputs[0]).manual_axis_type  # Under shard_map, it must be stated.
            # Mosaic GPU's own interpreter has ordered effects, which pmap and remat refuse.
            kernel = pl.pallas_call(
                lambda *refs: body(pl.program_id(0), *refs),
                out_shape=tuple(out.update(manual_axis_type=like) for out in outputs),
                grid=(steps,),
                name=name,
                interpret=True,
            )
        else:
            kernel = plgpu.kernel(
                lambda *refs: body(lax.axis_index("step"), *refs),
                out_type=tuple(outputs),
                grid=(steps,),
                grid_names=("step",),
                kernel_name=name,
                compiler_params=compat.compiler_params(unsafe_no_auto_barriers=True),
            )
        return list(kernel(*inputs))

    @run.def_vmap
    def _(size: int, batched: list[bool], *inputs: Array) -> tuple[list[Array], list[bool]]:
        # Pallas would add a grid axis, and CUDA limits all axes but one to 65,535.
        def each(step: Array, *refs: Ref) -> None:
            example, step = index_divmod(step, steps)
            flags = [*batched, *[True] * len(outputs)]
            body(step, *(ref.at[example] if flag else ref for ref, flag in zip(refs, flags)))

        stacked = [jax.ShapeDtypeStruct((size, *out.shape), out.dtype) for out in outputs]
        return launch(each, inputs, stacked, size * steps, name, interpret), [True] * len(outputs)

    return run(*inputs)


def index_divmod(index: Array, size: int) -> tuple[Array, Array]:
    """`divmod` of a non-negative int32, without the cost of Python's rule for signs."""
    return lax.div(index, np.int32(size)), lax.rem(index, np.int32(size))


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, row_bytes: int = 128) -> Any:
    """Shared memory in tiles of 8 rows, each of `row_bytes`, which are spread over its banks."""
    tiling = plgpu.TilingTransform((8, row_bytes // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(row_bytes)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))
