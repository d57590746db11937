"""Gives a row's huge elements a scale of their own, at the cost of one bit an element.

Under one scale, a massive activation or a mask of -1e9 would leave the rest of its row no levels.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from qscale.numerics import reductions
from qscale.numerics.encoding import divide
from qscale.numerics.formats import HUGE, exponent, power_of_two

_GAP = 16


class Outliers(NamedTuple):
    """How to undo `shrink`.

    Attributes:
        where: The elements that were shrunk: booleans, which the caller may pack meanwhile.
        top: Each row's largest magnitude, which may be ∞.
        unit: What that was shrunk to.
    """

    where: Array
    top: Array
    unit: Array


def _largest(magnitude: Array, among: Array) -> Array:
    return jnp.where(among, magnitude, 0).max(-1, keepdims=True)


def shrink(x: Array) -> tuple[Array, Outliers]:
    """Float32 `x`, with the huge elements of each row brought down to the size of the others.

    A row has some if more of its elements lie under a sixteenth of the largest than between that
    and half of the largest. Other rows stay as they are.
    """
    magnitude, last = jnp.abs(x), (x.ndim - 1,)
    top = reductions.absmax(x, last)
    large = magnitude >= top / _GAP
    small = ~large & (magnitude > 0)
    between = large & (magnitude < top / 2)
    votes = (small.astype(jnp.float32) - between.astype(jnp.float32)).sum(last, keepdims=True)
    # Huge is what lies nearer to the largest than to the small ones, on a logarithmic scale.
    middle = jnp.sqrt(top) * jnp.sqrt(_largest(magnitude, small))
    huge = large & ~(magnitude < middle) & ((votes > 0) | (top > HUGE))
    rest = _largest(magnitude, ~huge)
    unit = jnp.where(rest > 0, rest, 1)
    # XLA divides by multiplying with the reciprocal, which is flushed to zero for the largest.
    down = power_of_two(-jnp.minimum(exponent(top), 126))
    share = jnp.where(magnitude < top, divide(x * down, top * down), jnp.sign(x))
    return jnp.where(huge, share * unit, x), Outliers(huge, top, unit)


def restore(shrunk: Array, outliers: Outliers) -> Array:
    """What `shrink` was given, from its result or an approximation of that."""
    share = jnp.clip(shrunk / outliers.unit, -1, 1)
    return jnp.where(outliers.where, share * outliers.top, shrunk)
