"""Sums of unit-scale tensors: `add`, and residual connections."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from qscale.numerics.fence import fence
from qscale.ops.quantize import as_float
from qscale.unit.factors import check_positive, check_scale_for, constrain, inverse, scaling, widen


@functools.partial(jax.jit, static_argnums=2)
def _add(x: Array, y: Array, scale_for: str) -> Array:
    size = math.prod(jnp.broadcast_shapes(x.shape, y.shape))
    forward, *backward = constrain(
        scale_for,
        1.0 if 1 in (x.size, y.size) else math.sqrt(0.5),
        *(inverse(size * inverse(term.size), 0.5) for term in (x, y)),
    )
    left, right = (scaling(backward=b)(widen(term)) for term, b in zip((x, y), backward))
    return scaling(forward)(left + right).astype(jnp.result_type(x, y))


def add(x: ArrayLike, y: ArrayLike, scale_for: str = "forward") -> Array:
    """`(x + y) / sqrt(2)`, or the plain sum if either has one element.

    Unconstrained, a term that is broadcast n times gets its gradient divided by sqrt(n).
    """
    check_scale_for(scale_for)
    if isinstance(x, numbers.Real) or isinstance(y, numbers.Real):
        return jnp.add(x, y)
    return _add(as_float(x), as_float(y), scale_for)


@jax.custom_vjp
def _storing_cotangent(x: Array) -> Array:
    """On the CPU, XLA would recompute the stream's cotangent from all later layers at each use."""
    return x


@jax.jit
def _store(_: None, cotangent: Array) -> tuple[Array]:
    return (lax.platform_dependent(cotangent, cpu=fence, default=lambda x: x),)


_storing_cotangent.defvjp(lambda x: (x, None), _store)


def residual(fn: Callable[[Array], Array], x: ArrayLike, tau: float | Array = 1.0) -> Array:
    """`(tau * fn(x) + x) / sqrt(1 + tau**2)`, with its exact gradient for x.

    The branch's weight is applied to its gradient last, so cotangents inside `fn` have unit scale.
    `tau` may be traced, as under `nn.scan`. It gets no gradient.
    """
    x = as_float(x)
    if isinstance(tau, Array):
        tau = lax.stop_gradient(widen(tau))
    skip = (1 + tau**2) ** -0.5
    branch = fn(scaling(backward=tau * skip)(x))
    if jnp.shape(branch) != x.shape:
        raise ValueError(f"The residual branch turned shape {x.shape} into {jnp.shape(branch)}.")
    total = scaling(tau * skip)(widen(branch)) + skip * widen(x)
    return _storing_cotangent(total.astype(jnp.result_type(x, branch)))


def transformer_tau(
    branch: int | Array, depth: int, residual_mult: float = 1.0, residual_attn_ratio: float = 1.0
) -> Any:
    """u-µP's `tau` for one branch of a transformer, under which depth leaves the scale alone.

    Args:
        branch: From 0 to `2 * depth - 1`. Layer i's attention is 2i, and its MLP 2i + 1. It may be
            traced, as under `nn.scan`.
        depth: The number of layers.
        residual_mult: The weight of all branches together against the embedding.
        residual_attn_ratio: The weight of the attention branches against the MLPs.
    """
    check_positive("depth", depth)
    check_positive("residual_mult", residual_mult)
    check_positive("residual_attn_ratio", residual_attn_ratio)
    if isinstance(branch, numbers.Real) and branch not in range(2 * depth):
        raise ValueError(
            f"branch must be from 0 to {2 * depth - 1} at depth {depth}, got {branch}."
        )
    mlp = residual_mult * math.sqrt(2 / (1 + residual_attn_ratio**2))
    attention = residual_attn_ratio * mlp
    layer, is_mlp = branch // 2, branch % 2
    variance_so_far = depth + (layer + is_mlp) * attention**2 + layer * mlp**2
    return (is_mlp * mlp + (1 - is_mlp) * attention) / variance_so_far**0.5
