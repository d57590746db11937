"""Keeps XLA from undoing the saving of codes.

Left alone, XLA expands saved codes to floats as soon as they exist, or keeps the floats that they
came from. A fence makes the codes unreadable until the cotangent that needs them has arrived.
"""

import functools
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


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def fence(values: T, ordered: bool = False) -> T:
    """The identity on a pytree, none of whose leaves is available before all are.

    On the CPU a barrier only stops fusion, which is often enough. `ordered` binds the schedule.
    """
    if ordered or _CPU_IGNORES_BARRIERS:
        return lax.platform_dependent(values, cpu=_empty_loop, default=lax.optimization_barrier)
    return lax.optimization_barrier(values)


@fence.defjvp
def _fence_jvp(ordered: bool, primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    return fence(primals[0], ordered), tangents[0]
