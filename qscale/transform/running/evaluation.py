"""Evaluates a jaxpr as its plan says."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from qscale.ops.notes import Claim, Packed, note_p
from qscale.transform import actions, equations, tallies, views
from qscale.transform.actions import Plan, Task
from qscale.transform.equations import Body, Call, Control, Equation
from qscale.transform.running import control, multiplying, rounding, viewing, writes
from qscale.transform.running.entries import Entry, Results, Rewritten
from qscale.transform.running.sites import PROBE, Context, Result, Site
from qscale.transform.running.tracked import MASK, Tracked, floats, track
from qscale.transform.tallies import Tallies
from qscale.transform.trees import is_concrete

_NO_TASK = Task()
_WITH_RULES = Control.CUSTOM_JVP, Control.CUSTOM_VJP


def _stand_ins(plan: Plan) -> set[Any]:
    """The variables that hold the values of packed arrays, which nothing reads but their notes."""
    notes = (plan.body.jaxpr.eqns[i] for i, task in plan.tasks if task.one(actions.Noted))
    return {note.invars[0] for note in notes if isinstance(note.params["note"], Packed)}


def evaluate(plan: Plan, inputs: Sequence[Any], context: Context) -> Results:
    """The results of a body, and its tallies."""
    jaxpr, tasks, unread = plan.body.jaxpr, dict(plan.tasks), _stand_ins(plan)
    values = dict(zip(jaxpr.constvars, plan.body.constants)) | dict(zip(jaxpr.invars, inputs))
    read = lambda v: v.val if isinstance(v, Literal) else values.get(v)
    found: Tallies = {}
    for index, equation in enumerate(jaxpr.eqns):
        if unread.intersection(equation.outvars):
            continue
        operands = list(map(read, equation.invars))
        with equations.in_place_of(equation):
            if equation.primitive is note_p:
                results = [_take_note(equation, tasks.get(index, _NO_TASK), operands)]
            elif index in tasks or any(isinstance(x, Tracked) for x in operands):
                task = tasks.get(index, _NO_TASK)
                results, own = _carry_out(equation, task, operands, context.within(index))
                tallies.put(found, index, own)
            else:
                results = equations.rebind(equation, operands)
        values.update(zip(equation.outvars, results))
    return list(map(read, jaxpr.outvars)), found


def _take_note(equation: Equation, task: Task, operands: list[Any]) -> Any:
    note, x = equation.params["note"], operands[0]
    arrays = jax.tree.unflatten(equation.params["tree"], map(floats, operands[1:]))
    if isinstance(note, Packed):
        return Tracked(arrays.astype(equations.result_type(equation).dtype))
    holds = task.all(actions.Hold)
    if not isinstance(note, Claim) or not (holds or "key" in arrays or isinstance(x, Tracked)):
        return x
    x = track(x)
    for hold in holds:
        state = arrays.get("scales", {}).get(hold.role, {})
        x = x.replace(
            companions=x.companions | {hold.role: hold.layout.slots()},
            scales=x.scales | {hold.role: {entry: jnp.ravel(a) for entry, a in state.items()}},
            counts=(*x.counts, (hold.role, hold.layout.size)),
        )
    return x.replace(key=arrays.get("key", x.key), is_parameter=True)


def _carry_out(equation: Equation, task: Task, operands: list[Any], context: Context) -> Results:
    found: Tallies = {}
    for action in task.all(actions.Round):
        at = action.position
        operands[at], own = rounding.round_operand(action, operands[at], context.within(at))
        tallies.put(found, at, own)
    site = task.one(actions.Multiply | actions.Mask | actions.Unpack)
    if site is None:
        results, inner = _other(equation, task, operands, context)
        found |= inner
    else:
        result, own = _SITES[type(site)](equation, site, operands, context.within(site.position))
        results = [result]
        tallies.put(found, site.position, own)
    for action in task.all(actions.Inherit):
        results[action.result] = _inherited(
            action, operands[action.position], results[action.result]
        )
    return results, found


def _inherited(action: actions.Inherit, source: Any, result: Any) -> Any:
    if not isinstance(source, Tracked):
        return result
    if not action.is_view:
        return source.computed(floats(result))
    return source if source.is_packed else source.replace(value=floats(result))


def _masked(
    equation: Equation, action: actions.Mask, operands: Sequence[Any], context: Context
) -> tuple[Tracked, Tallies]:
    kernel, mask = track(operands[action.position]), floats(operands[1 - action.position])
    if not (kernel.is_packed and action.is_in_codes):
        (masked,) = equations.rebind(equation, list(map(floats, operands)))
        kernel = kernel.replace(value=masked, is_rounded=False)
    kept = (jnp.asarray(mask) != 0)[..., None] & kernel.companions.get(MASK, True)
    kernel = kernel.replace(companions=kernel.companions | {MASK: kept})
    return kernel, context.observer.watch_mask(mask)


def _look_up(
    equation: Equation, action: actions.Unpack, operands: Sequence[Any], context: Context
) -> Result:
    table = track(operands[0])
    role = None if table.is_rounded else "weight"
    site = Site(settings=action.settings, role=role, axes=action.axes, kernel=table.value)
    (rows,) = viewing.results(equation, [Tracked(table.value), *operands[1:]])
    return context.observer.watch(site, floats(rows), context.probes.get(PROBE))


_SITES: dict[type, Any] = {
    actions.Multiply: multiplying.multiply,
    actions.Mask: _masked,
    actions.Unpack: _look_up,
}


def _other(equation: Equation, task: Task, operands: list[Any], context: Context) -> Results:
    """An equation that is no site of a parameter, but has work inside it or a tracked operand."""
    name = equation.primitive.name
    if name == equations.DOT:
        attend, has_codes = task.one(actions.Attend), any(track(x).is_packed for x in operands)
        dtypes = (equations.operand_type(equation, position).dtype for position in (0, 1))
        if (attend or has_codes) and all(jnp.issubdtype(x, jnp.floating) for x in dtypes):
            return [multiplying.of_activations(equation, attend, operands, context)], {}
    elif call := equations.as_call(equation):
        if call.control not in _WITH_RULES or any(plan.tasks for plan in task.plans):
            return control.enter(_entry(equation, call, task, operands, context))
    elif name in views.VIEWS:
        return viewing.results(equation, operands), {}
    elif written := writes.write(equation, operands, task.one(actions.Choose)):
        return [written], {}
    return equations.rebind(equation, list(map(floats, operands))), {}


@functools.lru_cache(maxsize=256)
def _jitted(plan: Plan, name: str) -> Rewritten:
    """Equal plans share this function, and so its traces."""
    run = lambda inputs, context: evaluate(plan, inputs, context)
    run.__name__ = name
    return jax.jit(run)


def _entry(
    equation: Equation, call: Call, task: Task, operands: list[Any], context: Context
) -> Entry:
    plans = task.plans or tuple(map(Plan, call.bodies))
    bodies: list[Rewritten] = [functools.partial(evaluate, plan) for plan in plans]
    stays_jitted = call.control is Control.CALL and not context.observer.opens_jits
    if stays_jitted and is_concrete(plans[0].body.constants):
        bodies = [_jitted(plans[0], call.params.get("name", "call"))]

    def rewrite_later(body: Body) -> Rewritten:
        return functools.partial(evaluate, task.one(actions.ForwardRule).plan(body))

    handed_on = dict(forward.pairs) if (forward := task.one(actions.Forward)) else {}
    return Entry(equation, call, bodies, operands, context, handed_on, rewrite_later)
