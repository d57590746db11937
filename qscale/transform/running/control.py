"""Runs JAX's calls, checkpoints and branches again, around rewritten bodies."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from qscale.numerics.quantizer import Quantizer
from qscale.ops import checkpoint
from qscale.ops.notes import Kept, note_p
from qscale.transform import tallies
from qscale.transform.equations import Control
from qscale.transform.running import derivatives, loops, shards
from qscale.transform.running.entries import Entry, Results
from qscale.transform.running.tracked import Tracked, bare, stored_as, track, tracked_if_packed
from qscale.transform.tallies import Tallies
from qscale.transform.trees import is_packed


def _constrained(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    def constrain(x: Any, sharding: Any) -> Any:
        applies = isinstance(sharding, jax.sharding.Sharding) and not isinstance(x, Tracked)
        return lax.with_sharding_constraint(x, sharding) if applies else x

    return list(itertools.starmap(constrain, itertools.zip_longest(values, shardings)))


def _call(entry: Entry) -> Results:
    params = entry.call.params
    results, found = entry.run(0, _constrained(entry.operands, params.get("in_shardings", ())))
    return _constrained(results, params.get("out_shardings", ())), found


def _kept_inputs(entry: Entry) -> dict[int, Quantizer]:
    """The operands that `qscale.checkpoint` keeps as codes, if this stands for one."""
    jaxpr = entry.call.bodies[0].jaxpr
    notes = {id(e.invars[0]): e.params["note"] for e in jaxpr.eqns if e.primitive is note_p}
    return {
        position: note.quantizer
        for position, note in enumerate(notes.get(id(variable)) for variable in jaxpr.invars)
        if isinstance(note, Kept) and not isinstance(entry.operands[position], Tracked)
    }


def _remat(entry: Entry) -> Results:
    operands, params = entry.operands, entry.call.params
    if kept := _kept_inputs(entry):

        def run(firsts: dict[int, Any]) -> Results:
            return entry.run(0, [firsts.get(i, x) for i, x in enumerate(operands)])

        return checkpoint.call(run, next(iter(kept.values())), {i: operands[i] for i in kept})
    prevents = params["prevent_cse"]
    prevents = any(prevents) if isinstance(prevents, tuple) else prevents
    body = functools.partial(entry.run, 0)
    recomputed = jax.checkpoint(body, policy=params["policy"], prevent_cse=prevents)
    return recomputed(operands, entry.context)


def _cond(entry: Entry) -> Results:
    index, *operands = entry.operands
    numbers = range(len(entry.bodies))

    def as_it_comes(number: int) -> Results:
        results, found = entry.run(number, operands)
        return list(map(bare, results)), found

    # All branches must give the same structure. A result is packed only if it is in all of them.
    forms: list[Any] = [None] * len(entry.equation.outvars)
    nothing: Tallies = {}
    if entry.context.observer.is_active or any(track(x).is_packed for x in operands):
        shapes = [jax.eval_shape(functools.partial(as_it_comes, number)) for number in numbers]
        by_result = zip(*(results for results, _ in shapes))
        forms = [each[0] if all(map(is_packed, each)) else None for each in by_result]
        nothing = {part: branch for _, found in shapes for part, branch in found.items()}

    def branch(number: int) -> Callable[[], Results]:
        def run() -> Results:
            results, found = as_it_comes(number)
            return list(map(stored_as, results, forms)), tallies.blank(nothing) | found

        return run

    platforms = entry.call.params.get("branches_platforms")
    if platforms is None:
        return lax.switch(index, list(map(branch, numbers)))
    named = {name: branch(n) for n, names in enumerate(platforms) for name in names or ["default"]}
    return lax.platform_dependent(**named)


_RULES: dict[Control, Callable[[Entry], Results]] = {
    Control.CALL: _call,
    Control.REMAT: _remat,
    Control.SCAN: loops.scan,
    Control.WHILE: loops.while_loop,
    Control.COND: _cond,
    Control.SHARD_MAP: shards.shard_map,
    Control.CUSTOM_JVP: derivatives.custom_jvp,
    Control.CUSTOM_VJP: derivatives.custom_vjp,
}


def enter(entry: Entry) -> Results:
    """The call's results, and the tallies of its bodies."""
    results, found = _RULES[entry.call.control](entry)
    results = list(map(tracked_if_packed, results))
    for result, position in entry.handed_on.items():
        results[result] = entry.operands[position]
    return results, found
