"""Larq's ternary and k-bit quantizers."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from qscale.functions.binary import straight_through
from qscale.numerics import reductions
from qscale.numerics.formats import round_to_integer
from qscale.numerics.groups import Groups
from qscale.numerics.tangents import pass_where, with_value
from qscale.ops.quantize import as_float


@functools.partial(jax.jit, static_argnames=("threshold", "twn", "clip"))
def ste_tern(
    x: ArrayLike, threshold: float = 0.05, twn: bool = False, clip: float | None = 1.0
) -> Array:
    """±1 where |x| ≥ threshold and 0 elsewhere, with gradient 1 where |x| ≤ clip.

    With `twn`, the threshold is 0.7 mean|x|, as in Ternary Weight Networks (Li et al. 2016).
    """
    if not threshold >= 0:
        raise ValueError(f"threshold must be at least 0, got {threshold!r}.")
    x = as_float(x)
    wide, limit = lax.stop_gradient(x).astype(jnp.float32), jnp.float32(threshold)
    if twn:
        mean = functools.partial(reductions.power_mean, power=1)
        limit = 0.7 * Groups(x.shape, (), "tensor").reduce(mean, wide)
    levels = jnp.where(jnp.abs(wide) < limit, 0, jnp.sign(wide))
    levels = jnp.where(jnp.isnan(limit), limit, levels)
    return with_value(straight_through(x, clip), levels.astype(x.dtype))


@functools.partial(jax.jit, static_argnames=("bits", "mode"))
def dorefa(x: ArrayLike, bits: int = 2, mode: str = "activations") -> Array:
    """DoReFa-Net's quantizer (Zhou et al. 2016), with 2**bits evenly spaced levels.

    "activations" clips to [0, 1]. "weights" spreads tanh(x) / max|tanh(x)| over [-1, 1].
    """
    if isinstance(bits, bool) or not isinstance(bits, int) or not 1 <= bits <= 24:
        raise ValueError(f"bits must be a whole number from 1 to 24, got {bits!r}.")
    if mode not in ("activations", "weights"):
        raise ValueError(f"Unknown mode {mode!r}. Choose 'activations' or 'weights'.")
    x = as_float(x)
    wide, steps = x.astype(jnp.float32), 2**bits - 1
    if mode == "activations":
        levels = round_to_integer(jnp.clip(wide, 0, 1) * steps) / steps
        return with_value(pass_where(x, (x >= 0) & (x <= 1)), levels.astype(x.dtype))
    squashed = jnp.tanh(wide)
    largest = Groups(x.shape, (), "tensor").reduce(reductions.absmax, lax.stop_gradient(squashed))
    spread = jnp.where(largest == 0, 0, squashed / jnp.where(largest == 0, 1, largest))
    levels = 2 * round_to_integer((spread / 2 + 0.5) * steps) / steps - 1
    return with_value(spread, levels).astype(x.dtype)
