"""Keeps XLA from undoing the saving of codes.

Left alone, XLA expands saved codes to floats as soon as they exist, or keeps the floats that they
came from. A fence makes the codes unreadable until the cotangent that needs them has arrived.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale import compat

T = TypeVar("T")


def _empty_loop(values: T, gate: Array | bool = True) -> T:
    """A loop of zero trips. XLA would delete one that changed nothing, or whose count it knew."""

    def changed(x: Array) -> Array:
        if jnp.issubdtype(x.dtype, jnp.floating):
            return -x
        return ~x if jnp.issubdtype(x.dtype, jnp.integer) else x

    def step(carry: tuple[Array, T]) -> tuple[Array, T]:
        return carry[0] - 1, jax.tree.map(changed, carry[1])

    trips = lax.optimization_barrier(jnp.int32(0)) * jnp.int32(gate)
    return lax.while_loop(lambda carry: carry[0] > 0, step, (trips, values))[1]


@jax.custom_jvp
@jax.jit
def fence(values: T) -> T:
    """The identity on a pytree, none of whose leaves is available before all are."""
    # On the CPU, a barrier stops fusion at most, and does not bind the schedule.
    return lax.platform_dependent(values, cpu=_empty_loop, default=lax.optimization_barrier)


fence.defjvp(lambda primals, tangents: (fence(*primals), *tangents))


def after(saved: T, cotangent: Array) -> tuple[T, Array]:
    """The identity, with `saved` unavailable before `cotangent` is. Cheaper than `fence`."""

    def loop(saved: T, cotangent: Array) -> tuple[T, Array]:
        # One element is enough to wait for. In the loop, the whole cotangent would be copied.
        return _empty_loop(saved, cotangent[(0,) * cotangent.ndim] != 0), cotangent

    barrier = lambda *values: lax.optimization_barrier(values)
    if compat.CPU_IGNORES_BARRIERS and cotangent.size:
        return lax.platform_dependent(saved, cotangent, cpu=loop, default=barrier)
    return barrier(saved, cotangent)


def unfused(x: Array) -> Array:
    """The identity, across which the CPU backend fuses nothing."""
    return _empty_loop(x) if compat.CPU_IGNORES_BARRIERS else lax.optimization_barrier(x)


@jax.custom_batching.custom_vmap
def _true_after(x: Array) -> Array:
    """True, which XLA takes to depend on `x`. It is one value under `vmap` too."""
    first = x[(0,) * x.ndim]
    return ~((first > 0) & (first < 0))


_true_after.def_vmap(lambda count, is_mapped, x: (_true_after(x) if count else jnp.bool(1), False))


def gated(values: T, x: Array) -> T:
    """The identity, with no leaf available before the non-empty `x` is. It fuses, with no copy."""
    is_ready = _true_after(lax.stop_gradient(x))
    # Ones, since e8m0 has no zero.
    return jax.tree.map(lambda leaf: jnp.where(is_ready, leaf, jnp.ones((), leaf.dtype)), values)
