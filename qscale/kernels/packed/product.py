"""The kernel: `x @ kernel`, computed as its transpose.

Only `wgmma`'s left operand can be in registers, and only its right one can have as few as 8 rows.
The levels are multiplied as they are, and each block's float32 sums are then scaled. So no scale is
rounded, and no value can leave float16's range.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from qscale import compat
from qscale.kernels.dispatch import H100
from qscale.kernels.launch import Ref, index_divmod, swizzled
from qscale.kernels.packed.expanding import CODES_IN_A_WORD, RUN, expander
from qscale.kernels.packed.registers import LANES, WORDS
from qscale.numerics.formats import nan_unless, power_of_two
from qscale.numerics.groups import ceil_divide
from qscale.numerics.qarray import QArray

MOST_ROWS = 64

_WIDTH = 128  # The columns of one thread block, which is one warpgroup.
_STRIP = 64  # The columns of one `wgmma`.
_STRIPS = range(0, _WIDTH, _STRIP)
_DEPTH = 128  # The inputs of one slice. Its codes take 8 KiB.
_TILE = 8 * CODES_IN_A_WORD  # The inputs of a tile of codes in shared memory, of 32 columns.
_STAGES = 4  # The slices that a thread block has in shared memory or on their way there.
# A warpgroup waits for each block's sums, so it takes several to keep a multiprocessor busy.
_MOST_RESIDENT_BLOCKS = 4
_SHARED_BYTES = 220 * 1024  # A multiprocessor's, less what each thread block needs besides slices.
# The partial sums may take this share of the bytes that the kernel would take as floats.
_PARTIAL_SUMS_SHARE = 1 / 12
_SCALE_DTYPES = jnp.float32, jnp.bfloat16, jnp.float16, jnp.float8_e8m0fnu

_Expand = Callable[[Array, Array | None], Array]


class _Operands(NamedTuple):
    """The arrays, or the references to them, or those to their slices in shared memory."""

    x: Any
    codes: Any
    scale: Any
    zero_point: Any


@dataclasses.dataclass(frozen=True)
class _Schedule:
    """How the sums are cut up.

    Attributes:
        slices: The slices of `_DEPTH` inputs in a whole sum.
        splits: How many thread blocks share a sum.
        block: The inputs that share a scale and a zero point, in whole runs.
    """

    slices: int
    splits: int
    block: int

    @property
    def span(self) -> int:
        """The inputs that are summed before a scale is applied."""
        return min(self.block, _DEPTH)

    @property
    def part(self) -> int:
        """The inputs of the innermost loop's step: as few as whole tiles allow.

        The assembler keeps the sums of all its blocks in registers at once.
        """
        return max(self.span, _TILE)

    @property
    def blocks_in_a_part(self) -> int:
        return self.part // self.span


def _as_float32(scale: Array) -> Array:
    if scale.dtype != jnp.uint8:
        return scale.astype(jnp.float32)
    biased = scale.astype(jnp.int32)  # An e8m0, which is an exponent alone.
    return nan_unless(biased != 255, power_of_two(biased - 127))


@dataclasses.dataclass(frozen=True)
class _Strip:
    """`_STRIP` columns from `column` on, in the given part of the slice in `slot`."""

    schedule: _Schedule
    expand: _Expand
    slices: _Operands
    slot: Array
    part: Array
    column: int

    def for_each_column(self, slices: Ref, block: int) -> Array:
        """A block's scales or zero points, each in the threads that have its column's sums."""
        row = self.part * self.schedule.blocks_in_a_part + block
        window = slices.at[self.slot, row, pl.ds(self.column, _STRIP)]
        return compat.load(window, plgpu.Layout.WGMMA.reduce(1))

    def block_sums(self, block: int, words: Array, sums: Ref) -> Array:
        """A block's unscaled sums, given the part's words."""
        zero_point = None
        if self.slices.zero_point is not None:
            zero_point = self.for_each_column(self.slices.zero_point, block).astype(jnp.int32)
        runs = self.schedule.span // RUN
        for run in range(block * runs, (block + 1) * runs):
            levels = self.expand(words[run * LANES : (run + 1) * LANES], zero_point)
            inputs = pl.ds(self.part * self.schedule.part + run * RUN, RUN)
            plgpu.wgmma(sums, levels, compat.transposed(self.slices.x.at[self.slot, :, inputs]))
        return sums[...]

    def added_to(self, total: Array) -> Array:
        """`total` plus each block's scaled sums."""
        count = self.schedule.part // CODES_IN_A_WORD
        window = self.slot, pl.ds(self.part * count, count), pl.ds(self.column, _STRIP)
        words = compat.load(self.slices.codes.at[window], WORDS)
        for block in range(self.schedule.blocks_in_a_part):
            registers = plgpu.ACC((_STRIP, total.shape[1]), jnp.float32)
            sums = pl.run_scoped(functools.partial(self.block_sums, block, words), registers)
            if self.slices.scale is not None:
                scale = _as_float32(self.for_each_column(self.slices.scale, block))
                sums *= lax.broadcast_in_dim(scale, sums.shape, (0,))
            total += sums
        return total


@dataclasses.dataclass(frozen=True)
class _ThreadBlock:
    """One thread block's memory and work: `_WIDTH` columns, over its share of the inputs."""

    schedule: _Schedule
    expand: _Expand
    arrays: _Operands
    slices: _Operands
    filled: Ref
    column: Array

    def fetch(self, index: Array, slot: Array) -> None:
        """Starts to copy a slice of each array to `slot`. Beyond an edge, they are zeros."""
        columns, start = pl.ds(self.column, _WIDTH), index * _DEPTH
        words = _DEPTH // CODES_IN_A_WORD
        first_block, _ = index_divmod(start, self.schedule.block)
        blocks = pl.ds(first_block, _DEPTH // self.schedule.span)
        windows = _Operands(
            x=(slice(None), pl.ds(start, _DEPTH)),
            codes=(pl.ds(index * words, words), columns),
            scale=(blocks, columns),
            zero_point=(blocks, columns),
        )
        for array, window, slices in zip(self.arrays, windows, self.slices):
            if array is not None:
                plgpu.copy_gmem_to_smem(array.at[window], slices.at[slot], self.filled.at[slot])

    def add_part(self, slot: Array, part: Array, totals: list[Array]) -> list[Array]:
        """Each strip's total, plus its sums in one part of a slice."""
        strip = functools.partial(_Strip, self.schedule, self.expand, self.slices, slot, part)
        return [strip(column).added_to(total) for column, total in zip(_STRIPS, totals)]

    def sums(self, first: Array, count: Array) -> list[Array]:
        """Each strip's sums [columns, rows] over `count` slices."""

        @pl.loop(0, jnp.minimum(count, _STAGES))
        def _(step: Array) -> None:
            self.fetch(first + step, step)

        def advance(step: Array, totals: list[Array]) -> list[Array]:
            _, slot = index_divmod(step, _STAGES)
            plgpu.barrier_wait(self.filled.at[slot])
            add_part = functools.partial(self.add_part, slot)
            totals = lax.fori_loop(0, _DEPTH // self.schedule.part, add_part, totals)

            @pl.when(step + _STAGES < count)
            def refill() -> None:
                plgpu.commit_smem()  # Every warp must have read the slot before it is overwritten.
                self.fetch(first + step + _STAGES, slot)

            return totals

        zeros = jnp.zeros((_STRIP, self.arrays.x.shape[0]), jnp.float32)
        zeros = plgpu.layout_cast(zeros, plgpu.Layout.WGMMA)
        return lax.fori_loop(0, count, advance, [zeros] * len(_STRIPS))


def can_multiply(dtype: DTypeLike, kernel: QArray) -> bool:
    """Whether `packed_matmul` takes rows of `dtype` and the matrix `kernel`."""
    (length, columns), block = kernel.shape, kernel.groups.block
    short_floats = dtype in (jnp.bfloat16, jnp.float16)
    in_words = kernel.format.bits == 4 and kernel.codes.dtype == jnp.uint32
    whole_tiles = length % _TILE == 0 and columns % 32 == 0
    whole_runs = block is None or block in (RUN, 2 * RUN) or block % _DEPTH == 0
    one_scale = kernel.scale is None or kernel.scale.dtype in _SCALE_DTYPES
    plain_scales = one_scale and kernel.tensor_scale is None
    return short_floats and in_words and whole_tiles and whole_runs and plain_scales


def _schedule(rows: int, kernel: QArray, multiprocessors: int) -> _Schedule:
    """As many splits as can run at once, so that no thread block waits for another to end."""
    length, columns = kernel.shape
    slices = ceil_divide(length, _DEPTH)
    slice_bytes = _DEPTH * (2 * rows + _WIDTH * kernel.nbytes / kernel.size)
    resident = min(int(_SHARED_BYTES / (_STAGES * slice_bytes)), _MOST_RESIDENT_BLOCKS)
    to_fill_the_gpu = multiprocessors * resident // ceil_divide(columns, _WIDTH)
    # For each column, a split writes 4 bytes a row, and a float kernel has 2 an input.
    affordable = int(_PARTIAL_SUMS_SHARE * 2 * length / (4 * rows))
    splits = max(min(to_fill_the_gpu, affordable, slices), 1)
    return _Schedule(slices, splits, block=kernel.groups.block or slices * _DEPTH)


def _slices(arrays: _Operands, schedule: _Schedule) -> _Operands:
    """The shared memory for each array's slices."""
    x, codes, *per_block = arrays
    blocks = _STAGES, _DEPTH // schedule.span, _WIDTH
    return _Operands(
        swizzled((_STAGES, len(x), _DEPTH), x.dtype, row_bytes=RUN * x.dtype.itemsize),
        swizzled((_STAGES, _DEPTH // CODES_IN_A_WORD, _WIDTH), codes.dtype),
        *jax.tree.map(lambda array: plgpu.SMEM(blocks, array.dtype), per_block),
    )


def packed_matmul(
    x: Array, kernel: QArray, multiprocessors: int = H100.multiprocessors, simulated: bool = False
) -> Array:
    """`x @ kernel.dequantize()` in float32.

    Args:
        x: [rows, length], with at most `MOST_ROWS` rows.
        kernel: [length, columns], with its rows along the first axis. See `can_multiply`.
        multiprocessors: The GPU's. Sums are split until each has enough thread blocks.
        simulated: Whether the kernel will run in Mosaic GPU's simulator.
    """
    (rows, length), columns = x.shape, kernel.shape[1]
    padded_rows, tiles = 8 * ceil_divide(rows, 8), ceil_divide(columns, _WIDTH)
    schedule = _schedule(padded_rows, kernel, multiprocessors)
    way = expander(kernel.format, x.dtype, simulated)
    padding = (0, padded_rows - rows), (0, schedule.slices * _DEPTH - length)
    scale = kernel.scale
    if scale is not None and scale.dtype == jnp.float8_e8m0fnu:
        scale = lax.bitcast_convert_type(scale, jnp.uint8)
    arrays = _Operands(jnp.pad(way.reorder(x), padding), kernel.codes, scale, kernel.zero_point)
    leaves = jax.tree.leaves(arrays)
    structure: Any = jax.tree.structure(arrays)

    def body(constants: Ref, *refs: Ref) -> None:
        expand = functools.partial(way, constants=[constants[i] for i in range(len(way.constants))])
        inputs, (out, *slices, filled) = refs[: len(leaves)], refs[len(leaves) :]
        split, tile = index_divmod(lax.axis_index("step"), tiles)
        first, _ = index_divmod(split * schedule.slices, schedule.splits)
        end, _ = index_divmod((split + 1) * schedule.slices, schedule.splits)
        memory = structure.unflatten(inputs), structure.unflatten(slices), filled
        block = _ThreadBlock(schedule, expand, *memory, column=tile * _WIDTH)
        for column, sums in zip(_STRIPS, block.sums(first, end - first)):
            compat.store(out.at[split, pl.ds(block.column + column, _STRIP)], sums)

    filled = plgpu.Barrier(num_arrivals=len(leaves), num_barriers=_STAGES)
    partial_sums = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((schedule.splits, tiles * _WIDTH, padded_rows), jnp.float32),
        scratch_types=(*structure.flatten_up_to(_slices(arrays, schedule)), filled),
        grid=(schedule.splits * tiles,),
        grid_names=("step",),
        kernel_name="qscale_packed_matmul",
        compiler_params=compat.compiler_params(),
    )(way.constants, *leaves)
    return partial_sums[:, :columns, :rows].sum(0).T
