"""Whether a kernel from a file is packed as a layer's weight role would pack it."""

import functools

import jax
import jax.numpy as jnp

from qscale.numerics.formats import Format
from qscale.numerics.groups import Axes
from qscale.numerics.parts import meaning
from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.stored_scales import StepAndRange
from qscale.ops.config import Role
from qscale.ops.quantize import initial_state, quantize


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


def difference(stored: QArray, role: Role, axes: Axes) -> str | None:
    """How `stored` differs from what `role` makes of a kernel that contracts `axes`, if it does."""
    there = meaning(stored.format, stored.groups, stored.parts)
    if not isinstance(role, Quantizer):
        return f"{there} there, and not packed here"
    own = _abstract(role, stored.shape, axes)
    format = stored.format if _is_learned_width(stored.format, role) else own.format
    if there == meaning(format, own.groups, own.parts):
        return None
    if role.granularity == "tensor":  # `quantize` repeats a stored scale for each row.
        own = jax.eval_shape(QArray.by_tensor, own)
    here = meaning(format, own.groups, own.parts)
    return None if there == here else f"{there} there, and {here} here"
