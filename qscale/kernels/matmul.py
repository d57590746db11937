"""A product of 8-bit matrices on Hopper's tensor cores, with the scales applied on the way out.

XLA writes such a product's 32-bit sums to memory, and scales them in a second pass.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from qscale import compat
from qscale.kernels.dispatch import H100, HOPPER, Lowering
from qscale.kernels.launch import Ref, index_divmod, swizzled

_CONSUMERS = 2  # Warpgroups that multiply. One more only copies.
_ROW_BYTES = 128  # Of a tile in shared memory, which is the widest that can be swizzled.
_WORD_BITS = 32


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The kernel's sizes.

    Attributes:
        rows: The rows of the result that one warpgroup holds.
        columns: Its columns.
        stages: How many slices of the operands are in shared memory at once.
        cluster: How many blocks share each load of the right operand.
        band: Tiles are visited in bands of this many clusters' rows, to stay in the L2 cache.
        blocks: How many blocks loop over the tiles. At best, one for each multiprocessor.
        promotes: Whether each slice's sums are added to a float32 total. The tensor cores' own
            accumulator keeps fewer bits of fp8 products.
    """

    rows: int = 64
    columns: int = 256
    stages: int = 4
    cluster: int = 2
    band: int = 4
    blocks: int = H100.multiprocessors
    promotes: bool = False

    @property
    def height(self) -> int:
        """The rows of the result that one cluster holds."""
        return self.rows * _CONSUMERS * self.cluster


PROMOTING = Schedule(columns=128, stages=6, promotes=True)
"""The total takes as many registers as the sums do, so a tile is half as wide."""


@dataclasses.dataclass(frozen=True)
class _ThreadBlock:
    """One block's memory, and the work of its warpgroups."""

    schedule: Schedule
    a: Ref
    b: Ref
    row_scale: Ref
    column_scale: Ref
    passes: Ref  # None if there is no mask.
    out: Ref
    a_slices: Ref
    b_slices: Ref
    staging: Ref
    filled: Ref
    emptied: Ref

    @property
    def grid(self) -> tuple[int, int]:
        rows, columns = self.out.shape
        return pl.cdiv(rows, self.schedule.height), pl.cdiv(columns, self.schedule.columns)

    @property
    def depth(self) -> int:
        return pl.cdiv(self.a.shape[1], _ROW_BYTES)

    def turns(self) -> Array:
        """How many tiles this block computes."""
        down, across = self.grid
        clusters = lax.axis_size("cluster")
        rounded_up = down * across + clusters - 1
        return index_divmod(rounded_up - lax.axis_index("cluster"), clusters)[0]

    def corner(self, turn: Array) -> tuple[Array, Array]:
        """The first row and column of this block's tile."""
        schedule = self.schedule
        down, across = self.grid
        position = turn * lax.axis_size("cluster") + lax.axis_index("cluster")
        band, position = index_divmod(position, schedule.band * across)
        height = jnp.minimum(schedule.band, down - band * schedule.band)
        row = (band * schedule.band + lax.rem(position, height)) * schedule.height
        if schedule.cluster > 1:
            row += lax.axis_index("member") * schedule.rows * _CONSUMERS
        return row, lax.div(position, height) * schedule.columns

    def produce(self) -> None:
        """Copies slices of both operands to shared memory. Beyond an edge, they are zeros."""
        schedule = self.schedule
        shared: Any = {"collective_axes": "member"} if schedule.cluster > 1 else {}

        @pl.loop(0, self.turns())
        def _(turn: Array) -> None:
            row, column = self.corner(turn)

            @pl.loop(0, self.depth)
            def _(k: Array) -> None:
                lap, slot = index_divmod(turn * self.depth + k, schedule.stages)
                pl.when(lap > 0)(lambda: plgpu.barrier_wait(self.emptied.at[slot]))
                span, filled = pl.ds(k * _ROW_BYTES, _ROW_BYTES), self.filled.at[slot]
                a = self.a.at[pl.ds(row, schedule.rows * _CONSUMERS), span]
                b = self.b.at[pl.ds(column, schedule.columns), span]
                plgpu.copy_gmem_to_smem(a, self.a_slices.at[slot], filled)
                plgpu.copy_gmem_to_smem(b, self.b_slices.at[slot], filled, **shared)

        # A block must outlive the signals that the others in its cluster send to it.
        @pl.loop(0, jnp.minimum(self.turns() * self.depth, schedule.stages))
        def _(slot: Array) -> None:
            plgpu.barrier_wait(self.emptied.at[slot])

    def consume(self, group: Array) -> None:
        """Multiplies the slices, for one warpgroup's rows of each tile."""
        schedule = self.schedule
        shape = schedule.rows, schedule.columns
        dtype = jnp.int32 if self.a.dtype == jnp.int8 else jnp.float32
        registers = plgpu.ACC(shape, dtype)

        def slot_of(turn: Array, k: Array | int) -> Array:
            return index_divmod(turn * self.depth + k, schedule.stages)[1]

        def start(turn: Array, k: Array, sums: Ref) -> None:
            slot = slot_of(turn, k)
            plgpu.barrier_wait(self.filled.at[slot])
            a = self.a_slices.at[slot, pl.ds(group * schedule.rows, schedule.rows)]
            plgpu.wgmma(sums, a, self.b_slices.at[slot].transpose((1, 0)))

        def release(turn: Array, k: Array | int) -> None:
            plgpu.barrier_arrive(self.emptied.at[slot_of(turn, k)])

        def all_slices(turn: Array, sums: Ref) -> Array:
            @pl.loop(0, self.depth)
            def _(k: Array) -> None:
                start(turn, k, sums)
                plgpu.wgmma_wait(1)
                pl.when(k > 0)(lambda: release(turn, k - 1))

            return sums[...]

        def one_slice(turn: Array, k: Array, sums: Ref) -> Array:
            start(turn, k, sums)
            return sums[...]

        def promote(turn: Array, k: Array, total: Array) -> Array:
            sums = pl.run_scoped(functools.partial(one_slice, turn, k), registers)
            release(turn, k)
            return total + sums

        @pl.loop(0, self.turns())
        def _(turn: Array) -> None:
            if schedule.promotes:
                zeros = plgpu.layout_cast(jnp.zeros(shape, dtype), plgpu.Layout.WGMMA)
                sums = lax.fori_loop(0, self.depth, functools.partial(promote, turn), zeros)
            else:
                sums = pl.run_scoped(functools.partial(all_slices, turn), registers)
                release(turn, self.depth - 1)
            row, column = self.corner(turn)
            self.write(sums, group, row + group * schedule.rows, column)

        plgpu.wait_smem_to_gmem(0)

    def masked(self, strip: Array, row: Array, column: Array) -> Array:
        """The strip with that corner, with zeros where its bits of the mask are clear."""
        if self.passes is None:
            return strip
        layout, (height, width) = plgpu.Layout.WGMMA, strip.shape
        first_word, _ = index_divmod(column, _WORD_BITS)
        place = plgpu.broadcasted_iota(jnp.int32, strip.shape, 1, layout=layout)

        def word(index: int) -> Array:
            window = self.passes.at[pl.ds(row, height), first_word + index]
            words = lax.broadcast_in_dim(compat.load(window, layout.reduce(1)), strip.shape, (0,))
            return plgpu.layout_cast(words, layout)

        words = word(0)
        for index in range(1, width // _WORD_BITS):
            words = jnp.where(place < index * _WORD_BITS, words, word(index))
        bits = (words >> (place & (_WORD_BITS - 1))) & 1
        return jnp.where(bits == 1, strip, 0)

    def write(self, sums: Array, group: Array, row: Array, column: Array) -> None:
        """Scales the sums and sends them out in strips. What lies beyond an edge is dropped."""
        layout = plgpu.Layout.WGMMA
        _, buffers, height, width = self.staging.shape
        strips = [
            (i, j) for i in range(0, len(sums), height) for j in range(0, sums.shape[1], width)
        ]
        for count, (i, j) in enumerate(strips):
            spans = pl.ds(row + i, height), pl.ds(column + j, width)
            strip = sums[i : i + height, j : j + width].astype(jnp.float32)
            for axis, scale in enumerate((self.row_scale, self.column_scale)):
                factor = compat.load(scale.at[spans[axis]], layout.reduce(1 - axis))
                strip *= plgpu.layout_cast(
                    lax.broadcast_in_dim(factor, strip.shape, (axis,)), layout
                )
            strip = self.masked(strip, row + i, column + j)
            buffer = self.staging.at[group, count % buffers]
            plgpu.wait_smem_to_gmem(buffers - 1, wait_read_only=True)
            buffer[...] = strip.astype(self.out.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(buffer, self.out.at[spans])


def _body(schedule: Schedule, operands: Any, *refs: Ref) -> None:
    """`operands` is the structure of the first `refs`, among which the mask may be missing."""
    inputs, others = refs[: operands.num_leaves], refs[operands.num_leaves :]
    block = _ThreadBlock(schedule, *operands.unflatten(inputs), *others)
    group = lax.axis_index("group")

    @pl.when(group == _CONSUMERS)
    def _() -> None:
        plgpu.set_max_registers(40, action="decrease")
        block.produce()

    @pl.when(group < _CONSUMERS)
    def _() -> None:
        plgpu.set_max_registers(232, action="increase")
        block.consume(group)


def can_multiply(a: Array, b: Array, dtype: DTypeLike, lowering: Lowering) -> bool:
    """Whether `scaled_matmul` can give `a @ b.T` in `dtype`, in the program being lowered."""
    on_one_hopper = lowering.gpu.generation == HOPPER and not lowering.partitioned
    aligned = len(a) % 8 == 0 and len(b) % 64 == 0 and a.shape[1] % _ROW_BYTES == 0
    large = min(len(a), len(b)) >= 256
    can_write = dtype in (jnp.float32, jnp.bfloat16, jnp.float16)
    return compat.HAS_8_BIT_WGMMA and on_one_hopper and aligned and large and can_write


def scaled_matmul(
    a: Array,
    b: Array,
    row_scale: Array,
    column_scale: Array,
    dtype: DTypeLike,
    schedule: Schedule | None = None,
    passes: Array | None = None,
) -> Array:
    """`(a @ b.T) * row_scale[:, None] * column_scale` in `dtype`.

    It is 0 where a bit of `passes`, which is from `pack_mask`, is clear.
    The copy engine needs whole tiles of 8 rows by 128 bytes in a, b and the result.
    """
    schedule = schedule or Schedule()
    down, across = pl.cdiv(len(a), schedule.height), pl.cdiv(len(b), schedule.columns)
    spare_rows, spare_columns = down * schedule.height - len(a), across * schedule.columns - len(b)
    row_scale = jnp.pad(row_scale, (0, spare_rows))
    column_scale = jnp.pad(column_scale, (0, spare_columns))
    if passes is not None:
        passes = jnp.pad(passes, ((0, spare_rows), (0, spare_columns // 8))).view(jnp.int32)
    arrays, operands = jax.tree.flatten((a, b, row_scale, column_scale, passes))
    signals: Any = {"num_arrivals": _CONSUMERS, "num_barriers": schedule.stages}
    clustered = schedule.cluster > 1
    scratch = (
        swizzled((schedule.stages, schedule.rows * _CONSUMERS, _ROW_BYTES), a.dtype),
        swizzled((schedule.stages, schedule.columns, _ROW_BYTES), b.dtype),
        swizzled((_CONSUMERS, 2, 64, _ROW_BYTES // jnp.dtype(dtype).itemsize), dtype),
        plgpu.Barrier(num_arrivals=2, num_barriers=schedule.stages),
        plgpu.ClusterBarrier(collective_axes=("member",), **signals)
        if clustered
        else plgpu.Barrier(**signals),
    )
    return plgpu.kernel(
        functools.partial(_body, schedule, operands),
        out_type=jax.ShapeDtypeStruct((len(a), len(b)), dtype),
        scratch_types=scratch,
        grid=(min(schedule.blocks // schedule.cluster, down * across),),
        grid_names=("cluster",),
        cluster=(schedule.cluster,) if clustered else (),
        cluster_names=("member",) if clustered else (),
        num_threads=_CONSUMERS + 1,
        thread_name="group",
        kernel_name="qscale_matmul",
        compiler_params=compat.compiler_params(),
    )(*arrays)
