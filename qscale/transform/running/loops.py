"""Runs a scan or a while loop again, around its rewritten step."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics.qarray import QArray
from qscale.ops.sharding import vary_like
from qscale.transform import equations, tallies
from qscale.transform.equations import LoopParts
from qscale.transform.running.entries import Entry, Results
from qscale.transform.running.sites import Context
from qscale.transform.running.tracked import Tracked, bare, floats, stored_as, tracked_if_packed
from qscale.transform.tallies import Tallies

Carries = dict[int, Any]
"""The carries that steps change, by their operands' positions."""


def _step(
    entry: Entry, parts: LoopParts, given: dict[int, Any], context: Context
) -> tuple[Carries, list[Any], Tallies]:
    """One step on the `given` carries and slices: the next carries, other results and tallies."""
    inputs = [given.get(i, entry.operands[i]) for i in itertools.chain(*parts)]
    results, found = entry.run(0, inputs, context)
    carries = {i: bare(x) for i, x in zip(parts.carries, results) if i in given}
    return carries, list(map(bare, results[len(parts.carries) :])), found


def _first_carries(entry: Entry, parts: LoopParts, step: Callable[[Carries], Carries]) -> Carries:
    """A packed operand stays packed only if a step leaves it so, as it does a cache."""
    changing = (i for result, i in enumerate(parts.carries) if result not in entry.handed_on)
    carries = {i: bare(entry.operands[i]) for i in changing}
    while packed := [i for i, x in carries.items() if isinstance(x, QArray)]:
        after = jax.eval_shape(step, carries)
        if not (computed := [i for i in packed if not isinstance(after[i], QArray)]):
            break
        carries |= {i: floats(carries[i]) for i in computed}
    return carries


def _like(new: Carries, old: Carries) -> Carries:
    return {i: stored_as(x, old[i]) for i, x in new.items()}


def _is_8_bit_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 1


def _member(stack: Array, index: Array) -> Array:
    """`stack[index]`, in a loop out of which the CPU moves nothing that is done to the stack."""
    tied = lambda *both: lax.optimization_barrier(both)
    index = vary_like(index, stack)
    stack, index = lax.platform_dependent(stack, index, cpu=tied, default=lambda *both: both)
    return lax.dynamic_index_in_dim(stack, index, keepdims=False)


def _scan(step: Callable[[Any, Any], Any], first: Any, stacks: Any, length: Any, **how: Any) -> Any:
    """`lax.scan`. Left to slice 8-bit floats, the CPU would widen their whole stack first."""
    leaves, tree = jax.tree.flatten(stacks)
    held = {i: leaf for i, leaf in enumerate(leaves) if _is_8_bit_float(leaf) and leaf.size != 0}
    indices = [jnp.arange(leaf.shape[0]) if i in held else leaf for i, leaf in enumerate(leaves)]

    def slicing_step(carries: Any, slices: list[Array]) -> Any:
        members = [_member(held[i], x) if i in held else x for i, x in enumerate(slices)]
        return step(carries, jax.tree.unflatten(tree, members))

    return lax.scan(slicing_step, first, indices, length, **how)


def scan(entry: Entry) -> Results:
    """`lax.scan`. A kernel's stored scales are sliced along with it."""
    params, context = entry.call.params, entry.context
    parts = equations.loop_parts(entry.equation, entry.call)
    sliced, members = {i: entry.operands[i] for i in parts.sliced}, {}
    for position, operand in sliced.items():
        if isinstance(operand, Tracked):
            sliced[position], members[position] = operand.members(0)
    counts = None if context.salt is None else jnp.arange(params["length"], dtype=jnp.uint32)

    def take_step(carries: Carries, scanned: Any) -> tuple[Carries, list[Any], Tallies]:
        count, slices = scanned
        slices = slices | {i: member(slices[i]) for i, member in members.items()}
        return _step(entry, parts, carries | slices, context.salted(count))

    def step(carries: Carries, scanned: Any) -> Any:
        new, others, found = take_step(carries, scanned)
        return _like(new, carries), (others, found)

    def any_step(carries: Carries) -> Carries:
        slices = jax.tree.map(lambda x: jnp.take(x, 0, axis=0), (counts, sliced))
        return take_step(carries, slices)[0]

    options = {name: params[name] for name in ("reverse", "unroll")}
    length = None if sliced else params["length"]  # `lax.scan` refuses a symbolic one.
    first = _first_carries(entry, parts, any_step)
    carries, (stacked, found) = _scan(step, first, (counts, sliced), length, **options)
    stacked = [x.unstacked() if isinstance(x, QArray) else x for x in stacked]
    return [*map(carries.get, parts.carries), *stacked], tallies.pool_stack(found)


def _unless_done(goes_on: Array, new: Carries, old: Carries) -> Carries:
    """Under `vmap`, each member has a condition of its own, and keeps its carries once done."""

    def choose(new: Array, old: Array) -> Array:
        spread = lax.broadcast_in_dim(goes_on, new.shape, range(goes_on.ndim))
        return lax.select(spread, new, old)

    return jax.tree.map(choose, new, old) if goes_on.ndim else new


def while_loop(entry: Entry) -> Results:
    """`lax.while_loop`. Its tallies are one more carry."""
    context, parts = entry.context, equations.loop_parts(entry.equation, entry.call)
    first = _first_carries(entry, parts, lambda carries: _step(entry, parts, carries, context)[0])
    found: Tallies = {}
    if context.observer.is_active:
        found = tallies.blank(jax.eval_shape(lambda: _step(entry, parts, first, context)[2]))

    def condition(count: Array | None, carries: Carries) -> Array:
        inputs = [tracked_if_packed(carries.get(i, entry.operands[i])) for i in parts.tested]
        (goes_on,), _ = entry.bodies[1](inputs, context.salted(count).within(~1))
        return jnp.asarray(goes_on)

    def step(state: Any) -> Any:
        count, old, found = state
        new, _, own = _step(entry, parts, old, context.salted(count))
        carries = _unless_done(condition(count, old), _like(new, old), old)
        return None if count is None else count + 1, carries, tallies.pool([found, own])

    count = None if context.salt is None else jnp.int32(0)
    goes_on = lambda state: condition(*state[:2]).any()
    _, carries, found = lax.while_loop(goes_on, step, (count, first, found))
    return list(map(carries.get, parts.carries)), found
