"""Attention, and rotary positions."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from qscale.ops.quantize import as_float
from qscale.unit.activations import dropout
from qscale.unit.factors import blend, check_positive, inverse, widen


def _check_shapes(q: Array, k: Array, v: Array) -> None:
    all_but_time = lambda x: (*x.shape[:-3], *x.shape[-2:])
    ranks_fit = q.ndim == k.ndim >= 3
    if not ranks_fit or all_but_time(q) != all_but_time(k) or k.shape[:-1] != v.shape[:-1]:
        raise ValueError(
            "q, k and v must have one rank, 3 or more, and shapes [..., queries, heads, d], "
            f"[..., keys, heads, d] and [..., keys, heads, e], got {q.shape}, {k.shape}, {v.shape}."
        )


def _as_mask(mask: ArrayLike, shape: tuple[int, ...]) -> Array:
    mask = jnp.asarray(mask)
    # Any other rank would line a batch of masks up with the heads.
    fits = all(size in (1, full) for size, full in zip(mask.shape[::-1], shape[::-1]))
    if mask.ndim not in (2, len(shape)) or not fits:
        raise ValueError(
            f"mask must have shape [queries, keys] = {shape[-2:]} or [..., heads, queries, keys] = "
            f"{shape}, where any axis may be 1, got shape {mask.shape}."
        )
    return jnp.array(mask.astype(bool), ndmin=len(shape))


@functools.partial(jax.jit, static_argnames=("is_causal", "mult", "dropout_rate", "length"))
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    is_causal: bool = False,
    mult: float = 1.0,
    *,
    dropout_rate: float = 0.0,
    key: Array | None = None,
    length: int | None = None,
) -> Array:
    """`softmax(mult * q @ k.T / e) @ v` for each head, scaled. It divides by e, not its root.

    Args:
        q: `[..., queries, heads, d]`.
        k: `[..., keys, heads, d]`.
        v: `[..., keys, heads, e]`.
        mask: `[queries, keys]` or `[..., heads, queries, keys]`, nonzero where a query may look.
            A query that may look nowhere gives zeros.
        is_causal: Whether to hide later keys. Fewer queries than keys are the last positions.
        mult: The inverse temperature.
        dropout_rate: The share of attention weights to drop.
        key: A random key, for dropout.
        length: The number of keys that sets the factor, by default the actual one. To run a model
            on a prefix, or from a cache, give the length that it was trained at.
    """
    q, k, v = as_float(q), as_float(k), as_float(v)
    _check_shapes(q, k, v)
    queries, keys, depth = q.shape[-3], k.shape[-3], v.shape[-1]
    length = max(keys, 1) if length is None else length
    check_positive("mult", mult)
    check_positive("length", length)
    # The variance of a uniform average over the keys in view.
    variance = (math.log(length) if is_causal and length > 1 else 1) / length
    factor = 1 / blend(mult, 4 * depth, math.sqrt(variance), 1)

    # Each factor joins an elementwise step that is there anyway.
    q = (widen(q) * (mult * inverse(depth))).astype(q.dtype)
    logits = widen(jnp.einsum("...qhd,...khd->...hqk", q, k))
    visible = None if mask is None else _as_mask(mask, logits.shape)
    if is_causal:
        past = _as_mask(jnp.tri(queries, keys, keys - queries, dtype=bool), logits.shape)
        visible = past if visible is None else visible & past
    if visible is not None:
        logits = jnp.where(visible, logits, jnp.finfo(logits.dtype).min)
    weights = dropout(jax.nn.softmax(logits), dropout_rate, key).astype(v.dtype)
    y = widen(jnp.einsum("...hqk,...khe->...qhe", weights, v)) * factor
    if visible is not None and (mask is not None or queries > keys):
        y = jnp.where(visible.any(-1).mT[..., None], y, 0)
    return y.astype(v.dtype)


@functools.partial(jax.jit, static_argnames="base")
def rotary(x: ArrayLike, positions: ArrayLike | None = None, base: float = 10_000.0) -> Array:
    """Rotary positions (arXiv 2104.09864). A rotation keeps the scale, so there is no factor.

    Args:
        x: `[..., time, heads, d]`, with d even. Feature i is paired with feature i + d / 2.
        positions: `[time]` or `[..., time]`. By default 0, 1, 2, ...
        base: Pair i turns by `base ** (-2 * i / d)` radians a position.
    """
    check_positive("base", base)
    x = as_float(x)
    if x.ndim < 3 or x.shape[-1] % 2:
        raise ValueError(f"x must have shape [..., time, heads, d] with d even, got {x.shape}.")
    positions = jnp.arange(x.shape[-3]) if positions is None else jnp.asarray(positions)
    if positions.shape not in (x.shape[-3:-2], x.shape[:-2]):
        raise ValueError(
            f"positions must have shape {x.shape[-3:-2]} or {x.shape[:-2]}, got {positions.shape}."
        )
    first, second = jnp.split(widen(x), 2, -1)
    half = first.shape[-1]
    speeds = jnp.array(base ** (-jnp.arange(half, dtype=first.dtype) / half), ndmin=x.ndim)
    angles = jnp.array(positions[..., None, None], first.dtype, ndmin=x.ndim) * speeds
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    turned = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate([part.astype(x.dtype) for part in turned], -1)
