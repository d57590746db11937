"""Evaluates a jaxpr as its plan says."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from qscale.numerics.qarray import QArray
from qscale.ops.notes import Claim, Packed, note_p
from qscale.transform import actions, control, equations, products, views, writes
from qscale.transform.actions import Plan, Task
from qscale.transform.control import Entry, Function, Results
from qscale.transform.equations import Body, Call, Control, Equation
from qscale.transform.sites import Context, Site
from qscale.transform.tracked import MASK, Tracked, floats, track

_NO_TASK = Task()
_WITH_RULES = Control.CUSTOM_JVP, Control.CUSTOM_VJP


def evaluate(plan: Plan, inputs: Sequence[Any], context: Context) -> Results:
    """The results of a body, and its tallies."""
    jaxpr, tasks, found = plan.body.jaxpr, dict(plan.tasks), {}
    values = dict(zip(jaxpr.constvars, plan.body.constants)) | dict(zip(jaxpr.invars, inputs))
    read = lambda v: v.val if isinstance(v, Literal) else values.get(v)
    noted = (jaxpr.eqns[index] for index, task in plan.tasks if task.one(actions.Noted))
    stand_ins = {e.invars[0] for e in noted if isinstance(e.params["note"], Packed)}
    for index, equation in enumerate(jaxpr.eqns):
        if (
            stand_ins
            and equation.primitive is not note_p
            and stand_ins.intersection(equation.outvars)
        ):
            continue
        operands = list(map(read, equation.invars))
        with equations.in_place_of(equation):
            if index in tasks or any(isinstance(x, Tracked) for x in operands):
                task = tasks.get(index, _NO_TASK)
                results, own = _carry_out(equation, task, operands, context, index)
                found |= {index: own} if own else {}
            else:
                results = equations.rebind(equation, operands)
        values.update(zip(equation.outvars, results))
    return list(map(read, jaxpr.outvars)), found


@functools.lru_cache(maxsize=256)
def _jitted(plan: Plan, name: str) -> Function:
    """Equal plans share this function, and so its traces."""
    run = lambda inputs, context: evaluate(plan, inputs, context)
    run.__name__ = name
    return jax.jit(run)


def _carry_out(
    equation: Equation, task: Task, operands: list[Any], outer: Context, index: int
) -> Results:
    if equation.primitive is note_p:
        return [_take_note(equation, task, operands)], {}
    context, found = outer.within(index), {}
    for rounding in task.all(actions.Round):
        at = rounding.position
        operands[at], own = products.round_operand(rounding, operands[at], context.within(at))
        found |= {at: own} if own else {}
    results, own = _results(equation, task, operands, context)
    for place, branch in own.items():
        found[place] = found.get(place, {}) | branch if place >= 0 else branch
    for inherit in task.all(actions.Inherit):
        source, result = operands[inherit.position], inherit.result
        if isinstance(source, Tracked) and inherit.is_view:
            results[result] = (
                source if source.is_packed else source.replace(value=floats(results[result]))
            )
        elif isinstance(source, Tracked):
            results[result] = source.computed(floats(results[result]))
    return results, found


def _results(equation: Equation, task: Task, operands: list[Any], context: Context) -> Results:
    name = equation.primitive.name
    at = lambda position, found: {position: found} if found else {}
    if action := task.one(actions.Multiply):
        result, found = products.multiply(
            equation, action, operands, context.within(action.position)
        )
        return [result], at(action.position, found)
    if action := task.one(actions.Mask):
        mask = floats(operands[1 - action.position])
        found = context.observer.watch_mask(mask)
        return [_masked(equation, action, operands, mask)], at(action.position, found)
    if action := task.one(actions.Unpack):
        result, found = _look_up(equation, action, operands, context.within(0))
        return [result], at(0, found)
    if name in equations.PRODUCTS:
        attend, has_codes = task.one(actions.Attend), any(track(x).is_packed for x in operands)
        is_float = all(jnp.issubdtype(v.aval.dtype, jnp.floating) for v in equation.invars)
        if name == equations.DOT and is_float and (attend or has_codes):
            return [products.of_activations(equation, attend, operands, context)], {}
    elif call := equations.as_call(equation):
        if call.control not in _WITH_RULES or any(plan.tasks for plan in task.plans):
            return _enter(equation, call, task, operands, context)
    elif name in views.VIEWS:
        return _views(equation, operands), {}
    elif written := writes.write(equation, operands):
        return [written], {}
    return equations.rebind(equation, list(map(floats, operands))), {}


def _enter(
    equation: Equation, call: Call, task: Task, operands: list[Any], context: Context
) -> Results:
    plans = task.plans or tuple(map(Plan, call.bodies))
    functions: list[Function] = [functools.partial(evaluate, plan) for plan in plans]
    # `jnp.take` and the like are jitted, and a packed array that is only handed on must stay itself.
    if call.control is Control.CALL and not any(
        isinstance(x, jax.core.Tracer) for x in plans[0].body.constants
    ):
        functions = [_jitted(plans[0], call.params.get("name", "call"))]
    forward, rule = task.one(actions.Forward), task.one(actions.ForwardRule)

    def rewrite_later(body: Body) -> Function:
        return functools.partial(evaluate, rule.plan(body))

    handed_on = dict(forward.pairs) if forward else {}
    return control.enter(
        Entry(equation, call, functions, operands, context, handed_on, rewrite_later)
    )


def _take_note(equation: Equation, task: Task, operands: list[Any]) -> Any:
    note, x = equation.params["note"], operands[0]
    arrays = jax.tree.unflatten(equation.params["tree"], map(floats, operands[1:]))
    if isinstance(note, Packed):
        return Tracked(arrays.astype(equation.outvars[0].aval.dtype))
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


def _masked(equation: Equation, action: actions.Mask, operands: list[Any], mask: Any) -> Tracked:
    kernel = track(operands[action.position])
    if not (kernel.is_packed and action.is_in_codes):
        kernel = kernel.replace(
            value=equations.rebind(equation, list(map(floats, operands)))[0], is_rounded=False
        )
    kept = (jnp.asarray(mask) != 0)[..., None] & kernel.companions.get(MASK, True)
    return kernel.replace(companions=kernel.companions | {MASK: kept})


def _look_up(
    equation: Equation, action: actions.Unpack, operands: list[Any], context: Context
) -> Any:
    table = track(operands[0])
    role = None if table.is_rounded else "weight"
    site = Site(settings=action.settings, role=role, axes=action.axes, kernel=table.value)
    rows = floats(_views(equation, [Tracked(table.value), *operands[1:]])[0])
    return context.observer.watch(site, rows, context.probes.get(products.PROBE))


def _views(equation: Equation, operands: list[Any]) -> list[Any]:
    """The results of a view. Those of a packed array stay packed where they can."""

    @functools.cache
    def in_floats() -> list[Any]:
        return equations.rebind(equation, list(map(floats, operands)))

    results = []
    for result, variable in enumerate(equation.outvars):
        source, view = (
            operands[views.viewed_operand(equation, result)],
            views.view_of(equation, result),
        )
        if view is None or not isinstance(source, Tracked):
            results.append(in_floats()[result])
            continue
        fill = _fill_value(equation)
        if equation.primitive.name == "reshard" or (
            fill is not None and fill != 0 and not math.isnan(fill)
        ):
            source = source.unpacked()
        viewed = source.viewed(view, operands[1:], lambda _, result=result: in_floats()[result])
        if isinstance(packed := viewed.value, QArray):
            packed = packed if fill is None else _filled(packed, equation, operands[1])
            viewed = viewed.replace(value=packed.astype(variable.aval.dtype))
        results.append(viewed)
    return results


def _fill_value(equation: Equation) -> float | None:
    """What a gather gives for an index out of range, if it does not clip it."""
    if equation.params.get("mode") != jax.lax.GatherScatterMode.FILL_OR_DROP:
        return None
    fill = equation.params["fill_value"]
    return math.nan if fill is None else float(fill)


def _filled(packed: QArray, equation: Equation, indices: Any) -> QArray:
    """Gathered rows, with NaN or 0 for the scale of each that was out of range."""
    operand = equation.invars[0].aval
    ones = equations.rebind(equation, [jnp.ones(operand.shape, operand.dtype), indices])[0]
    first = tuple(slice(1) if axis in packed.row_axes else slice(None) for axis in range(ones.ndim))
    rows, factor = packed.rows(), ones[first][..., None].astype(jnp.float32)
    blocks = packed.groups.scale_shape[packed.groups.position] if packed.groups.block else 1
    scale = rows.get("scale", jnp.ones(blocks, jnp.float32)).astype(jnp.float32) * factor
    if "zero_point" in rows:
        rows["zero_point"] = jnp.broadcast_to(rows["zero_point"], scale.shape)
    return packed.with_rows(rows | {"scale": scale}, packed.shape, packed.row_axes)
