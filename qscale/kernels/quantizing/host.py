"""Shares variants out among launches of the quantizing kernel, and shapes their outputs."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from qscale.kernels import tiling
from qscale.kernels.dispatch import Lowering
from qscale.kernels.partitioning import on_shards
from qscale.kernels.quantizing import device, matrices
from qscale.kernels.quantizing.device import Recipe, VariantArrays
from qscale.kernels.quantizing.matrices import Matrix
from qscale.kernels.quantizing.variants import Forms, Variant, reference, transposes_codes
from qscale.numerics import encoding, packing, random
from qscale.numerics.qarray import full_step
from qscale.numerics.scales import Fixed, Scale


def _matrix_for_codes(variant: Variant, types: Forms, wanted: Forms) -> Matrix | None:
    """The matrix that the kernel needs in order to write the codes, if they are transposed."""
    if not (wanted.codes and transposes_codes(variant, types.levels)):
        return None
    return matrices.in_squares(types.levels.shape, len(variant.request.axes))


def _recipe(
    variant: Variant,
    types: Forms,
    wanted: Forms,
    matrix: Matrix | None,
    measures: bool,
    sharded: bool,
) -> Recipe:
    """What the kernel is to write. It packs only whole rows, which a shard may not have."""
    shape, bits = types.levels.shape, variant.request.quantizer.element.bits
    dtypes: dict[str, DTypeLike] = {}
    needed = _matrix_for_codes(variant, types, wanted)
    xla_packs = sharded or needed not in (None, matrix)
    if wanted.levels or (wanted.codes and xla_packs):
        dtypes["levels"] = types.levels.dtype
    if wanted.values:
        dtypes["values"] = types.values.dtype
    if wanted.codes and not xla_packs:
        if needed is None:
            dtypes["codes"] = jnp.dtype(f"uint{8 * bits}")
        else:
            dtypes["transposed"] = types.codes.dtype
    if wanted.mask:
        dtypes["mask"] = jnp.uint8
    if measures and wanted.scale.step:
        assert types.scale.step is not None
        dtypes["step"] = jnp.float32 if types.scale.step.dtype.itemsize == 4 else jnp.uint8
    if measures and wanted.scale.zero_point:
        dtypes["zero_point"] = jnp.float32
    rows_fill_bytes = bool(shape) and shape[-1] % 8 == 0
    return Recipe(variant.request, dtypes, measures, packs_mask=rows_fill_bytes and not sharded)


def _arrays(
    x: Array, variant: Variant, measures: bool, sharded: bool
) -> tuple[VariantArrays, Scale | None]:
    """A variant's arrays, and its stored scale if XLA is to choose it."""
    fold = None if variant.fold is None else variant.fold.astype(jnp.float32)
    arrays = VariantArrays(fold, variant.state, variant.seed)
    if measures:
        return arrays, None
    groups = variant.request.groups(x.shape)
    scale = encoding.whole_scale(variant.folded(x), variant.state, variant.request)
    zero_point = None if scale.zero_point is None else groups.expand(scale.zero_point)
    if sharded and variant.seed is not None:
        arrays = arrays._replace(index_terms=random.index_terms(x.shape))
    arrays = arrays._replace(step=full_step(scale, groups), zero_point=zero_point)
    return arrays, encoding.store_scale(scale, groups, variant.request)


def _as_words(packed: Array, like: jax.ShapeDtypeStruct) -> Array:
    """Rows of little-endian words, as words of another size."""
    rows = lax.bitcast_convert_type(packed, jnp.uint8).reshape(*like.shape[:-1], -1)
    if like.dtype == jnp.uint8:
        return rows
    spare_bytes = 4 * like.shape[-1] - rows.shape[-1]
    rows = jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, spare_bytes)])
    return lax.bitcast_convert_type(rows.reshape(*like.shape, 4), like.dtype)


def _measured_scale(written: dict[str, Array], types: Scale) -> Scale:
    step = zero_point = None
    if "step" in written and types.step is not None:
        step = written["step"].view(types.step.dtype).reshape(types.step.shape)
    if "zero_point" in written and types.zero_point is not None:
        like = types.zero_point
        zero_point = written["zero_point"].astype(like.dtype).reshape(like.shape)
    return Scale(step, zero_point)


def _forms(
    variant: Variant, recipe: Recipe, written: dict[str, Array], scale: Scale | None, types: Forms
) -> Forms:
    """A kernel's outputs in the reference's types. Those that it lacks are None."""
    if scale is None:
        scale = _measured_scale(written, types.scale)
    levels, codes, mask = (written.get(name) for name in ("levels", "codes", "mask"))
    if mask is not None:
        mask = mask.reshape(types.mask.shape) if recipe.packs_mask else packing.pack_mask(mask)
    if codes is not None:
        codes = _as_words(codes, types.codes)
    elif "transposed" in written:
        codes = written["transposed"].reshape(types.codes.shape)
    elif types.codes is not None and levels is not None and not recipe.measures:
        unpacked = Forms(levels, scale, codes=None, mask=None, values=types.values)
        codes = unpacked.encoded(variant).coded.pack().codes
    return Forms(levels, scale, codes, mask, written.get("values"))


def _width(x: Array, wanted: list[Forms]) -> int:
    """A vector's elements. Stores of float32 are fastest in fours, but packing needs eights."""
    only_floats = all(forms.values and not (forms.mask or forms.codes) for forms in wanted)
    return 4 if only_floats and x.dtype == jnp.float32 else tiling.WIDTH


def _is_cast(variant: Variant) -> bool:
    """Whether the levels depend on nothing but the element, whatever the axes."""
    constant = isinstance(variant.request.quantizer.rule, Fixed) and not variant.request.flags_rows
    return constant and variant.fold is None and variant.seed is None


def _are_one_cast(variants: list[Variant], wanted: list[Forms]) -> bool:
    kinds = {(variant.request.quantizer, forms) for variant, forms in zip(variants, wanted)}
    return len(kinds) == 1 and all(map(_is_cast, variants))


def _launches(
    x: Array, variants: list[Variant], width: int, sharded: bool
) -> dict[Matrix | None, dict[int, bool]]:
    """For each launch, its matrix and whether it measures each of its variants, by position."""
    launches: dict[Matrix | None, dict[int, bool]] = {}
    for position, variant in enumerate(variants):
        matrix = None if sharded else matrices.grouped(x.shape, variant, width)
        launches.setdefault(matrix, {})[position] = matrix is not None
    hosts = [matrix for matrix in launches if matrices.can_serve_others(matrix, x.shape)]
    if hosts:
        launches[hosts[0]].update(launches.pop(None, {}))
    return launches


def run_variants(x: Array, variants: list[Variant], lowering: Lowering) -> list[Forms]:
    """The wanted forms of `x`, for each variant."""
    wanted, sharded = lowering.wanted, lowering.partitioned
    if len(variants) > 1 and _are_one_cast(variants, wanted):
        (first,) = run_variants(x, variants[:1], lowering._replace(wanted=wanted[:1]))
        return [first._replace(scale=Scale(None))] * len(variants)
    types = jax.eval_shape(reference, x, variants)
    if x.dtype not in (jnp.bfloat16, jnp.float16):
        x = x.astype(jnp.float32)
    width = _width(x, wanted)
    results: dict[int, Forms] = {}
    for matrix, measures in _launches(x, variants, width, sharded).items():
        if matrix is None and not sharded:
            needs = (_matrix_for_codes(variants[i], types[i], wanted[i]) for i in measures)
            matrix = next(filter(None, needs), None)
        recipes = [
            _recipe(variants[i], types[i], wanted[i], matrix, measures[i], sharded)
            for i in measures
        ]
        arrays, scales = zip(*(_arrays(x, variants[i], measures[i], sharded) for i in measures))
        run = functools.partial(device.run, recipes, matrix, width, lowering.interpret)
        written: list[dict[str, Array]] = [{} for _ in recipes]
        if any(recipe.dtypes for recipe in recipes):
            written = on_shards(run, x, arrays) if sharded else run(x, arrays)
        for i, recipe, outputs, scale in zip(measures, recipes, written, scales):
            results[i] = _forms(variants[i], recipe, outputs, scale, types[i])
    return [results[i] for i in range(len(variants))]
