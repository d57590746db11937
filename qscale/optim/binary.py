"""Training binary weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from qscale.numerics.formats import sign
from qscale.numerics.scales import require_positive


def _require_params(params: Any, name: str) -> None:
    if params is None:
        raise ValueError(f"{name} needs the parameters: call update(grads, state, params).")


def clip_weights(limit: float = 1.0) -> optax.GradientTransformation:
    """Shortens updates so that the weights stay in [-limit, limit]. Put it last in a chain."""
    require_positive("limit", limit)

    def shorten(update: Array, weight: Array) -> Array:
        moved = weight + update
        clipped = (jnp.clip(moved, -limit, limit) - weight).astype(update.dtype)
        # Rounding could leave a weight just outside, where a clipped estimator stops its gradient.
        far = jnp.finfo(update.dtype).max
        inward = jnp.nextafter(clipped, jnp.where(moved > 0, -far, far))
        clipped = jnp.where(jnp.abs(weight + clipped) > limit, inward, clipped)
        return jnp.where(jnp.abs(moved) > limit, clipped, update)

    def update(updates: Any, params: Any) -> Any:
        _require_params(params, "clip_weights")
        return jax.tree.map(shorten, updates, params)

    return optax.stateless(update)


class BopState(NamedTuple):
    """The number of steps taken, and the running mean of each gradient."""

    steps: Array
    momentum: Any


def bop(
    threshold: optax.ScalarOrSchedule = 1e-8, gamma: optax.ScalarOrSchedule = 1e-4
) -> optax.GradientTransformation:
    """The binary optimizer of Helwegen et al. 2019, which keeps no latent weights.

    A weight flips where its product with the gradient's running mean exceeds `threshold`. A weight
    that is not ±1 becomes its sign, so the first update makes all of them ±1.

    Args:
        threshold: A number or a schedule, at least 0.
        gamma: The running mean's rate: a number or a schedule, in (0, 1].
    """
    if isinstance(gamma, int | float):
        require_positive("gamma", gamma, most=1)
    if isinstance(threshold, int | float) and not threshold >= 0:
        raise ValueError(f"threshold must be at least 0, got {threshold!r}.")

    def init(params: Any) -> BopState:
        # In 16 bits, a step as small as gamma would be rounded away.
        momentum = jax.tree.map(lambda w: jnp.zeros_like(w, jnp.float32), params)
        return BopState(jnp.zeros((), jnp.int32), momentum)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, BopState]:
        _require_params(params, "bop")
        limit, rate = (v(state.steps) if callable(v) else v for v in (threshold, gamma))

        def step(weight: Array, mean: Array) -> Array:
            flips = (weight.astype(mean.dtype) * mean > limit) & (jnp.abs(weight) == 1)
            target = jnp.where(flips, -weight, sign(weight))
            return jnp.where(jnp.isnan(mean), mean.astype(weight.dtype), target - weight)

        average = lambda mean, gradient: mean + rate * (gradient.astype(mean.dtype) - mean)
        momentum = jax.tree.map(average, state.momentum, updates)
        steps = jnp.asarray(optax.safe_increment(state.steps))
        return jax.tree.map(step, params, momentum), BopState(steps, momentum)

    return optax.GradientTransformation(init, update)


def flip_ratio(before: Any, after: Any) -> Array:
    """The share of elements whose sign (-1, 0 or +1) differs between two arrays or pytrees."""
    changed = jax.tree.leaves(jax.tree.map(lambda a, b: jnp.sign(a) != jnp.sign(b), before, after))
    flips = sum((c.sum(dtype=jnp.float32) for c in changed), jnp.float32(0))
    return flips / float(max(sum(c.size for c in changed), 1))
