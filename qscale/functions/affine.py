"""PyTorch's affine fake quantization, with a given scale and zero point."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from qscale.numerics.formats import round_to_integer
from qscale.numerics.qarray import to_values
from qscale.numerics.stored_scales import positive
from qscale.numerics.tangents import pass_where, with_value
from qscale.ops.quantize import as_float


@functools.partial(jax.jit, static_argnames=("qmin", "qmax"))
def _fake_quantize(x: Array, scale: Array, zero_point: Array, qmin: int, qmax: int) -> Array:
    learned_step = positive(scale)
    wide, step, zero = lax.stop_gradient((x.astype(jnp.float32), learned_step, zero_point))
    zero = jnp.clip(round_to_integer(zero), qmin, qmax)
    scaled = wide * (1 / step)
    rounded = round_to_integer(scaled)
    levels = jnp.clip(rounded, qmin - zero, qmax - zero)
    inside = levels == rounded
    carrier = (
        pass_where(jnp.broadcast_to(x, inside.shape), inside).astype(jnp.float32)
        + learned_step * jnp.where(inside, levels - scaled, levels)
        - zero_point * jnp.where(inside, 0, step)
    )
    return with_value(carrier.astype(x.dtype), to_values(levels, step, x.dtype))


def fake_quantize_affine(
    x: ArrayLike, scale: ArrayLike, zero_point: ArrayLike, qmin: int, qmax: int
) -> Array:
    """scale * (clip(round(x / scale) + zero_point, qmin, qmax) - zero_point).

    It is differentiable in its first three arguments, as PyTorch's learnable op is with a gradient
    factor of 1. `scale` and `zero_point` broadcast against `x`: [rows, 1] gives one a row.
    The scale is used as max(|scale|, tiny), and the zero point is rounded.
    """
    if not qmin < qmax:
        raise ValueError(f"qmin must be below qmax, got {qmin!r} and {qmax!r}.")
    scale, zero_point = jnp.asarray(scale, jnp.float32), jnp.asarray(zero_point, jnp.float32)
    return _fake_quantize(as_float(x), scale, zero_point, int(qmin), int(qmax))
