"""Losses whose gradients have unit scale at any batch size. They are computed in float32."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from qscale.ops.quantize import as_float
from qscale.ops.sharding import on_auto_axes, vary_like
from qscale.unit.factors import check_positive, inverse, mean_over, scaling, widen
from qscale.unit.lookup import as_ids, at_index, batched_gather, check_one_per_row


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _surprise(mult: float, scores: Array, ids: Array) -> Array:
    """Each row's negative log likelihood. Its gradient leaves out `mult`."""
    return _surprise_forward(mult, scores, ids)[0]


def _surprise_forward(mult: float, scores: Array, ids: Array) -> tuple[Array, Any]:
    # Measured from the peak, so that a large score common to a row costs no precision.
    peak = widen(scores.max(-1))
    log_total = jnp.log(jnp.exp(mult * (widen(scores) - peak[..., None])).sum(-1))
    surprise = log_total - mult * (widen(batched_gather(scores, ids)) - peak)
    return surprise, (scores, ids, peak, log_total, surprise)


def _surprise_backward(mult: float, residuals: Any, cotangent: Array) -> tuple[Array, None]:
    @functools.partial(jnp.vectorize, signature="(v),(),(),(),(),()->(v)")
    def gradient(
        row: Array, target: Array, peak: Array, log_total: Array, surprise: Array, weight: Array
    ) -> Array:
        # A masked row may hold anything. An unmasked one with a bad id must show in the gradient.
        masked, weight = weight == 0, jnp.where(jnp.isnan(surprise), surprise, weight)
        weighted = lambda x: jnp.where(masked, 0, weight * x).astype(row.dtype)
        others = weighted(jnp.exp(mult * (widen(row) - peak) - log_total))
        # One entry is written in place, instead of subtracting a one-hot array.
        return at_index(others, target).set(weighted(jnp.expm1(-surprise)), mode="drop")

    return gradient(*residuals, cotangent), None


_surprise.defvjp(_surprise_forward, _surprise_backward)


@functools.partial(jax.jit, static_argnames="mult")
def softmax_cross_entropy(
    scores: ArrayLike, ids: ArrayLike, mask: ArrayLike | None = None, mult: float = 1.0
) -> tuple[Array, Array]:
    """The mean cross entropy of `softmax(mult * scores)` over the unmasked positions.

    An unmasked id out of range gives NaN. With everything masked, the loss and its gradient are 0.

    Args:
        scores: `[..., V]`. A class that cannot occur may score minus infinity.
        ids: `[...]`, the right classes.
        mask: `[...]`: booleans, or a weight for each position. Masked positions may hold anything.
        mult: The inverse temperature. It is left out of the gradient's scale.

    Returns:
        The loss, and the sum of the mask.
    """
    check_positive("mult", mult)
    scores, ids = as_float(scores), as_ids("ids", ids)
    mask = jnp.ones_like(ids, bool) if mask is None else jnp.asarray(mask)
    check_one_per_row("ids", ids, scores)
    check_one_per_row("mask", mask, scores)
    scores, ids = vary_like((scores, ids), mask)
    surprise = on_auto_axes(functools.partial(_surprise, mult), lambda: ids, scores, ids)
    classes = scores.shape[-1]
    surprise = scaling(backward=ids.size * classes * inverse(classes - 1, 0.5))(surprise)
    count = widen(mask).sum() if jnp.issubdtype(mask.dtype, jnp.floating) else mask.sum()
    total = (jnp.where(mask.astype(bool), surprise, 0) * mask.astype(surprise.dtype)).sum()
    return total / jnp.where(count == 0, 1, count).astype(total.dtype), count


@jax.jit
def mse_loss(predictions: ArrayLike, targets: ArrayLike) -> Array:
    """The mean squared error. Its gradient is `(predictions - targets) / sqrt(2)`."""
    predictions, targets = widen(predictions), widen(targets)
    if predictions.shape != targets.shape:
        raise ValueError(
            f"targets must have the predictions' shape {predictions.shape}, got {targets.shape}."
        )
    error = scaling(backward=targets.size / math.sqrt(8))(predictions - targets)
    return jnp.square(error).sum() * mean_over(targets.size)
