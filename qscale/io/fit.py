"""Whether a kernel from a file is packed as the model that loads it would pack it."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qscale.numerics.formats import Format
from qscale.numerics.groups import Axes
from qscale.numerics.parts import meaning
from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.stored_scales import StepAndRange
from qscale.ops.config import Role
from qscale.ops.quantize import initial_state, quantize

_MOST_PROBLEMS = 3


class Contraction(NamedTuple):
    """The rank of one layer's kernel, and those of its axes that the layer contracts."""

    rank: int
    axes: Axes


def refusal(target: Any, problems: list[str], advice: str) -> ValueError:
    """The error for a file that does not fit `target`."""
    shown, more = problems[:_MOST_PROBLEMS], len(problems) - _MOST_PROBLEMS
    text = "; ".join(shown) + (f", and {more} more" if more > 0 else "")
    return ValueError(f"The file does not fit this {type(target).__name__}: {text}. {advice}")


def in_words(packed: QArray) -> str:
    """All that decides how the codes of `packed` are read."""
    return meaning(packed.format, packed.groups, packed.parts)


def are_alike(a: QArray, b: QArray) -> bool:
    """Whether two kernels of one shape are packed alike, whichever of them is stacked."""
    if len(a.stack_shape) == len(b.stack_shape):
        return in_words(a) == in_words(b)

    def layout(x: QArray) -> tuple[Any, ...]:
        axes = [len(x.stack_shape) + axis for axis in x.groups.axes]
        return x.format.name, axes, x.groups.block, x.zero_point is None

    return layout(a) == layout(b)


@functools.lru_cache(maxsize=256)
def _abstract(role: Quantizer, shape: tuple[int, ...], axes: Axes) -> QArray:
    def packed(kernel: jax.Array) -> QArray:
        state = initial_state(kernel, role, axis=axes) if role.rule.collection else None
        nearest = role.replace(rounding="nearest")
        return quantize(kernel, nearest, axis=axes, state=state, implementation="xla")

    return jax.eval_shape(packed, jax.ShapeDtypeStruct(shape, jnp.float32))


def _is_learned_width(format: Format, role: Quantizer) -> bool:
    rule, widest = role.rule, role.element
    if not isinstance(rule, StepAndRange):
        return False
    family = "int" if widest.low < 0 else "uint"
    return format.name == f"{family}{format.bits}" and rule.min_bits <= format.bits <= widest.bits


def expected_axes(stored: QArray, contraction: Contraction | None) -> Axes:
    """The axes of `stored` that the layer contracts. A stack's axes may lie among the layer's.

    With no `contraction`, only the model's call could say, so the file is believed.
    """
    if contraction is None:
        return stored.groups.axes
    rank = len(stored.groups.shape)
    if rank <= contraction.rank:  # The layer's own batch axes may be the stack's.
        stacked = contraction.rank - rank
        return tuple(axis - stacked for axis in contraction.axes if axis >= stacked)
    placings = itertools.combinations(range(rank), contraction.rank)
    choices = [tuple(placing[axis] for axis in contraction.axes) for placing in placings]
    return stored.groups.axes if stored.groups.axes in choices else choices[-1]


def _repeats_its_scales(stored: QArray) -> bool:
    """Whether its scales for each row are copies of one for each tensor in a stack."""
    groups = stored.groups
    if groups.block or groups.granularity == "tensor" or stored.scale is None:
        return False
    scale = np.nan_to_num(np.asarray(stored.scale, np.float32))
    kept = (len(stored.stack_shape) + a for a in range(len(groups.shape)) if a not in groups.axes)
    is_constant = lambda axis: (scale == scale.take([0], axis)).all()
    return scale.size == 0 or any(map(is_constant, kept))


def _may_hold_tensor_scales(stored: QArray) -> bool:
    """Whether it can be a stack whose tensor scales `unstacked` has multiplied into the others."""
    kept_axes = len(stored.groups.shape) - len(stored.groups.axes)
    return kept_axes > 1 and stored.scale is not None and stored.scale.dtype == jnp.float32


def difference(stored: QArray, role: Role, axes: Axes) -> str | None:
    """How `stored` differs from what `role` makes of a kernel that contracts `axes`, if it does."""
    there = in_words(stored)
    if not isinstance(role, Quantizer):
        return f"{there} there, and not packed here"
    own = _abstract(role, stored.groups.shape, axes)
    if stored.tensor_scale is None and _may_hold_tensor_scales(stored):
        own = dataclasses.replace(own, tensor_scale=None)
    format = stored.format if _is_learned_width(stored.format, role) else own.format
    if there == meaning(format, own.groups, own.parts):
        return None
    if role.granularity == "tensor":  # `quantize` repeats a stored scale for each row.
        by_row = dataclasses.replace(own.groups, granularity="axis")
        if there == meaning(format, by_row, own.parts) and _repeats_its_scales(stored):
            return None
        own = jax.eval_shape(QArray.by_tensor, own)
    here = meaning(format, own.groups, own.parts)
    return None if there == here else f"{there} there, and {here} here"
