"""Keeps XLA from undoing the saving of codes.

Left alone, XLA expands saved codes to floats as soon as they exist, or keeps the floats that they
came from. A fence makes the codes unreadable until the cotangent that needs them has arrived.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")

# On this version's CPU backend, barriers are dropped before fusion and scheduling.
_CPU_IGNORES_BARRIERS = jax.__version_info__ < (0, 11)


def _empty_loop(values: T) -> T:
    """A loop of zero trips. XLA would delete one that changed nothing, or whose count it knew."""

    def changed(x: Array) -> Array:
        if jnp.issubdtype(x.dtype, jnp.floating):
            return -x
        return ~x if jnp.issubdtype(x.dtype, jnp.integer) else x

    def step(carry: tuple[Array, T]) -> tuple[Array, T]:
        return carry[0] - 1, jax.tree.map(changed, carry[1])

    trips = lax.optimization_barrier(jnp.int32(0))
    return lax.while_loop(lambda carry: carry[0] > 0, step, (trips, values))[1]


@jax.custom_jvp
def fence(values: T) -> T:
    """The identity on a pytree, none of whose leaves is available before all are."""
    if _CPU_IGNORES_BARRIERS:
        return lax.platform_dependent(values, cpu=_empty_loop, default=lax.optimization_barrier)
    return lax.optimization_barrier(values)


@fence.defjvp
def _fence_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    return fence(*primals), tangents[0]
