"""The quantizing kernel. One read of an array serves every use that can share its tiles.

Where a tile holds whole groups, the kernel measures them too. Otherwise XLA does that first.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale.kernels import tiles, tiling, views
from qscale.kernels.dispatch import Target
from qscale.kernels.partitioning import on_shards
from qscale.kernels.results import Result, Use, reference
from qscale.kernels.tiles import Output, Piece
from qscale.kernels.views import View
from qscale.numerics import encoding, packing, random, reductions
from qscale.numerics.encoding import Request
from qscale.numerics.qarray import full_step, to_values
from qscale.numerics.scales import Fixed, Scale


class _Operands(NamedTuple):
    """The arrays of one use, which all broadcast against x. In a kernel body, their readers."""

    fold: Any
    state: Any
    seed: Any
    step: Any = None
    zero_point: Any = None
    index: Any = ()  # Terms that add up to an element's position, where x is only a shard.


@dataclasses.dataclass(frozen=True)
class _Job:
    """The static part of one use.

    Attributes:
        request: The quantizer and its use.
        dtypes: The outputs to write, by name.
        measures: Whether the kernel chooses the scale.
        packs: Whether it packs the mask.
    """

    request: Request
    dtypes: dict[str, Any]
    measures: bool
    packs: bool

    def outputs(self, group: tiles.Axes) -> dict[str, Output]:
        axes = {"step": group, "zero_point": group, "codes": tiles.VECTOR}
        if self.packs:
            axes["mask"] = tiles.VECTOR
        return {name: Output(axes.get(name, tiles.FULL), d) for name, d in self.dtypes.items()}


def _read(readers: Any, piece: Piece) -> Any:
    return jax.tree.map(lambda read: read(piece), readers)


def _choose_scale(job: _Job, pieces: list[Piece], xs: list[Array], state: Any) -> Scale:
    """The scale of each of a tile's groups."""
    request, quantizer = job.request, job.request.quantizer

    def pooled(piece: Piece, x: Array) -> Any:
        if request.flags_rows:
            return piece.pool(reductions.absmax(x, ()))
        return jax.tree.map(piece.pool, quantizer.rule.measure(x, (), request.grid))

    largest = lambda *parts: functools.reduce(jnp.maximum, parts)
    statistic = jax.tree.map(largest, *map(pooled, pieces, xs))
    if request.flags_rows:
        return encoding.choose_scale(_read(state, pieces[0]), statistic, request)
    return encoding.choose_scale(statistic, None, request)


def _round(job: _Job, piece: Piece, x: Array, given: _Operands, write: dict[str, Any]) -> None:
    """Rounds a piece, and writes it in each form that is wanted."""
    format, u = job.request.quantizer.element, None
    if given.seed is not None:
        index = functools.reduce(jnp.add, given.index or [piece.index()])
        u = random.uniform(given.seed, index)
    step, zero_point = given.step, given.zero_point
    levels, inside = encoding.round_levels(x, step, zero_point, u, given.state, job.request)
    if "levels" in write:
        write["levels"](piece, levels)
    if "values" in write:
        write["values"](piece, to_values(levels, step, job.dtypes["values"]))
    if "codes" in write:
        codes = format.encode(levels if zero_point is None else levels + zero_point)
        write["codes"](piece, piece.pack(codes, format.bits))
    if "mask" in write and inside is not None:
        write["mask"](piece, piece.pack(inside, 1) if job.packs else inside)


def _write_scale(job: _Job, piece: Piece, scale: Scale, write: dict[str, Any]) -> None:
    step: Any = scale.step
    if job.dtypes.get("step") == jnp.uint8:  # Hopper has no conversion to e8m0.
        step = lax.bitcast_convert_type(step, jnp.int32) >> 23
    for name, value in (("step", step), ("zero_point", scale.zero_point)):
        if name in write:
            write[name](piece, value)


def _launch(
    jobs: list[_Job],
    view: View | None,
    width: int,
    interpret: bool,
    x: Array,
    operands: list[_Operands],
) -> list[dict[str, Array]]:
    """Runs one kernel. Outputs with a value for each element have x's shape."""
    view = view or views.elementwise(x.shape, jax.tree.leaves(operands), width)
    group = tiles.COLUMN if view.tiling.pools == "column" else tiles.ROW
    outputs = {(i, k): out for i, job in enumerate(jobs) for k, out in job.outputs(group).items()}

    def body(pieces: list[Piece], readers: Any, writers: Any) -> None:
        source = [readers[0](piece).astype(jnp.float32) for piece in pieces]
        for i, (job, read) in enumerate(zip(jobs, readers[1])):
            write = {name: writers[i, name] for name in job.dtypes}
            given = [_read(read, piece) for piece in pieces]
            xs = [x if g.fold is None else x * g.fold for x, g in zip(source, given)]
            if job.measures:
                scale = _choose_scale(job, pieces, xs, read.state)
                _write_scale(job, pieces[0], scale, write)
            for piece, x, g in zip(pieces, xs, given):
                if job.measures:
                    spread = jax.tree.map(functools.partial(piece.spread, axes=group), scale)
                    g = g._replace(step=spread.step, zero_point=spread.zero_point)
                _round(job, piece, x, g, write)

    name = "qscale_quantize_" + "_".join(job.request.quantizer.format for job in jobs)
    arrays = x.reshape(view.shape), operands
    results = tiles.map_tiles(body, arrays, outputs, *view, name, interpret)
    shaped = lambda key: results[key].reshape(x.shape if outputs[key].axes == tiles.FULL else -1)
    return [{name: shaped((i, name)) for name in job.dtypes} for i, job in enumerate(jobs)]


def _job(use: Use, types: Any, wanted: Result, measures: bool, whole: bool) -> _Job:
    """`whole`: whether the kernel sees whole rows, so that it can pack along them."""
    shape, bits = types.levels.shape, use.request.quantizer.element.bits
    packs = whole and bool(shape) and shape[-1] % 8 == 0
    dtypes = {}
    if wanted.levels or (wanted.codes and not whole):
        dtypes["levels"] = types.levels.dtype
    if wanted.values:
        dtypes["values"] = types.values.dtype
    if wanted.codes and whole:
        dtypes["codes"] = jnp.dtype(f"uint{8 * bits}")
    if wanted.mask:
        dtypes["mask"] = jnp.uint8
    if measures and wanted.scale.step:
        dtypes["step"] = jnp.float32 if types.scale.step.dtype.itemsize == 4 else jnp.uint8
    if measures and wanted.scale.zero_point:
        dtypes["zero_point"] = jnp.float32
    return _Job(use.request, dtypes, measures, packs)


def _operands(x: Array, use: Use, measures: bool, sharded: bool) -> tuple[_Operands, Scale | None]:
    """A use's operands, and its stored scale if XLA is to choose it."""
    fold = None if use.fold is None else use.fold.astype(jnp.float32)
    operands = _Operands(fold, use.state, use.seed)
    if measures:
        return operands, None
    groups = use.request.groups(x.shape)
    scale = encoding.whole_scale(use.folded(x), use.state, use.request)
    zero_point = None if scale.zero_point is None else groups.expand(scale.zero_point)
    index = random.index_terms(x.shape) if sharded and use.seed is not None else ()
    operands = operands._replace(step=full_step(scale, groups), zero_point=zero_point, index=index)
    return operands, encoding.store_scale(scale, groups, use.request)


def _as_words(packed: Array, like: Any) -> Array:
    """Rows of little-endian words, as words of another size."""
    rows = lax.bitcast_convert_type(packed, jnp.uint8).reshape(*like.shape[:-1], -1)
    if like.dtype == jnp.uint8:
        return rows
    rows = jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, 4 * like.shape[-1] - rows.shape[-1])])
    return lax.bitcast_convert_type(rows.reshape(*like.shape, 4), like.dtype)


def _result(
    use: Use, job: _Job, written: dict[str, Array], scale: Scale | None, types: Any
) -> Result:
    """A kernel's outputs in the reference's types. Those that it lacks are None."""
    if scale is None:
        step, zero_point = written.get("step"), written.get("zero_point")
        if step is not None:
            step = step.view(types.scale.step.dtype).reshape(types.scale.step.shape)
        if zero_point is not None:
            like = types.scale.zero_point
            zero_point = zero_point.astype(like.dtype).reshape(like.shape)
        scale = Scale(step, zero_point)
    levels, codes, mask = (written.get(name) for name in ("levels", "codes", "mask"))
    if mask is not None:
        mask = mask.reshape(types.mask.shape) if job.packs else packing.pack_mask(mask)
    if codes is not None:
        codes = _as_words(codes, types.codes)
    elif types.codes is not None and levels is not None and not job.measures:
        codes = Result(levels, scale, None, None, types.values).encoded(use).coded.pack().codes
    return Result(levels, scale, codes, mask, written.get("values"))


def _width(x: Array, wanted: list[Result]) -> int:
    """A vector's elements. Stores of float32 are fastest in fours, but packing needs eights."""
    only_floats = all(w.values and not (w.mask or w.codes) for w in wanted)
    return 4 if only_floats and x.dtype == jnp.float32 else tiling.WIDTH


def _is_cast(use: Use) -> bool:
    """Whether the levels depend on nothing but the element, whatever the axes."""
    constant = isinstance(use.request.quantizer.rule, Fixed) and not use.request.flags_rows
    return constant and use.fold is None and use.seed is None


def _batches(
    x: Array, uses: list[Use], width: int, fuse: bool
) -> list[tuple[View | None, dict[int, bool]]]:
    """For each kernel, its view and whether it measures each of its uses, by position."""
    batches: dict[View | None, dict[int, bool]] = {}
    for i, use in enumerate(uses):
        view = views.grouped(x.shape, use, width) if fuse else None
        batches.setdefault(view, {})[i] = view is not None
    host = next((view for view in batches if views.can_serve_others(view, x.shape)), None)
    if host:
        batches[host].update(batches.pop(None, {}))
    return list(batches.items())


def quantize(x: Array, uses: list[Use], target: Target) -> list[Result]:
    """The wanted results of each use."""
    alike = len({(use.request.quantizer, w) for use, w in zip(uses, target.wanted)}) == 1
    if len(uses) > 1 and alike and all(map(_is_cast, uses)):
        (first,) = quantize(x, uses[:1], target._replace(wanted=target.wanted[:1]))
        return [first._replace(scale=Scale(None))] * len(uses)
    results: dict[int, Result] = {}
    types, sharded = jax.eval_shape(reference, x, uses), target.partitioned
    if x.dtype not in (jnp.bfloat16, jnp.float16):
        x = x.astype(jnp.float32)
    width = _width(x, target.wanted)
    for view, measures in _batches(x, uses, width, not sharded):
        jobs = [
            _job(uses[i], types[i], target.wanted[i], m, not sharded) for i, m in measures.items()
        ]
        operands, scales = zip(*(_operands(x, uses[i], m, sharded) for i, m in measures.items()))
        run = functools.partial(_launch, jobs, view, width, target.interpret)
        if not any(job.dtypes for job in jobs):
            written: Any = [{}] * len(jobs)
        else:
            written = on_shards(run, x, operands) if sharded else run(x, operands)
        for i, job, outputs, scale in zip(measures, jobs, written, scales):
            results[i] = _result(uses[i], job, outputs, scale, types[i])
    return [results[i] for i in range(len(uses))]
