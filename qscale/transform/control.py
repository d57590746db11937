"""Runs JAX's loops, branches and other calls again, around rewritten bodies."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from qscale.numerics.qarray import QArray
from qscale.numerics.tangents import with_value
from qscale.ops import checkpoint
from qscale.ops.notes import Kept, deferring, note_p
from qscale.transform import equations, tallies
from qscale.transform.equations import Body, Call, Control, Equation
from qscale.transform.sites import Context
from qscale.transform.tallies import Tallies
from qscale.transform.tracked import Tracked, bare, floats, stored_as, track, tracked_if_packed

Results = tuple[list[Any], Tallies]
Function = Callable[[Sequence[Any], Context], Results]


@dataclasses.dataclass(frozen=True)
class Entry:
    """A call that is being entered.

    Attributes:
        equation: Its equation.
        call: Its bodies and parameters.
        functions: The rewritten bodies.
        operands: Its operands.
        context: The context at the equation.
        handed_on: For each result that is only an operand handed on, that operand's position.
        rewrite_later: Rewrites a `custom_vjp`'s forward rule.
    """

    equation: Equation
    call: Call
    functions: Sequence[Function]
    operands: Sequence[Any]
    context: Context
    handed_on: dict[int, int]
    rewrite_later: Callable[[Body], Function] | None

    def run(self, number: int, inputs: Sequence[Any], context: Context | None = None) -> Results:
        """Runs a body. The results that are handed on are None."""
        context = (context or self.context).within(~number)
        results, found = self.functions[number](list(map(tracked_if_packed, inputs)), context)
        results = [None if i in self.handed_on else x for i, x in enumerate(results)]
        return results, {~number: found} if found else {}


def _call(entry: Entry) -> Results:
    params = entry.call.params

    def constrained(values: Sequence[Any], shardings: Any) -> list[Any]:
        return [
            lax.with_sharding_constraint(x, sharding)
            if isinstance(sharding, jax.sharding.Sharding) and not isinstance(x, Tracked)
            else x
            for x, sharding in itertools.zip_longest(values, shardings)
        ]

    results, found = entry.run(0, constrained(entry.operands, params.get("in_shardings", ())))
    return constrained(results, params.get("out_shardings", ())), found


def _kept_inputs(body: Body) -> dict[int, Kept]:
    """The inputs that `qscale.checkpoint` keeps as codes, if this body is one's."""
    inputs = {variable: index for index, variable in enumerate(body.jaxpr.invars)}
    notes = (
        e for e in body.jaxpr.eqns if e.primitive is note_p and isinstance(e.params["note"], Kept)
    )
    return {inputs[e.invars[0]]: e.params["note"] for e in notes if e.invars[0] in inputs}


def _remat(entry: Entry) -> Results:
    operands, params = entry.operands, entry.call.params
    kept = {
        i: note
        for i, note in _kept_inputs(entry.call.bodies[0]).items()
        if not isinstance(operands[i], Tracked)
    }
    if kept:
        run = lambda firsts: entry.run(0, [firsts.get(*item) for item in enumerate(operands)])
        quantizer = next(iter(kept.values())).quantizer
        return checkpoint.call(run, quantizer, {i: operands[i] for i in kept})
    prevents = params["prevent_cse"]
    prevents = any(prevents) if isinstance(prevents, tuple) else prevents
    run = lambda operands, context: entry.run(0, operands, context)
    return jax.checkpoint(run, policy=params["policy"], prevent_cse=prevents)(
        operands, entry.context
    )


def _carries(entry: Entry, parts: equations.LoopParts) -> dict[int, Any]:
    """The first value of each carry that changes, by its operand's position."""
    changing = (i for result, i in enumerate(parts.carries) if result not in entry.handed_on)
    return {i: bare(entry.operands[i]) for i in changing}


def _step(entry: Entry, parts: equations.LoopParts, given: dict[int, Any], context: Context) -> Any:
    """One step of a loop: the next carries, the other results, and the tallies."""
    inputs = [given.get(i, entry.operands[i]) for i in itertools.chain(*parts)]
    results, found = entry.run(0, inputs, context)
    carries = {i: stored_as(x, given[i]) for i, x in zip(parts.carries, results) if i in given}
    return carries, list(map(bare, results[len(parts.carries) :])), found


def _scan(entry: Entry) -> Results:
    params, context = entry.call.params, entry.context
    parts = equations.loop_parts(entry.equation, entry.call)
    sliced, members = {}, {}
    for i in parts.sliced:
        operand = entry.operands[i]
        sliced[i], members[i] = (
            operand.members(0) if isinstance(operand, Tracked) else (operand, lambda x: x)
        )
    counts = None if context.salt is None else jnp.arange(params["length"], dtype=jnp.uint32)

    def step(carries: dict[int, Any], scanned: Any) -> Any:
        count, slices = scanned
        given = carries | {i: members[i](x) for i, x in slices.items()}
        carries, *stacked = _step(entry, parts, given, context.salted(count))
        return carries, stacked

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carries, (stacked, found) = lax.scan(step, _carries(entry, parts), (counts, sliced), **options)
    stacked = [x.unstacked() if isinstance(x, QArray) else x for x in stacked]
    return [*map(carries.get, parts.carries), *stacked], tallies.pool_stack(found)


def _while(entry: Entry) -> Results:
    context, parts = entry.context, equations.loop_parts(entry.equation, entry.call)
    first, found = _carries(entry, parts), {}
    if context.observer.is_active:
        found = tallies.blank(jax.eval_shape(lambda: _step(entry, parts, first, context)[2]))

    def goes_on(state: Any) -> Any:
        tested = (*range(parts.constants.start), *parts.carries)
        inputs = [tracked_if_packed(state[1].get(i, entry.operands[i])) for i in tested]
        return entry.functions[1](inputs, context.salted(state[0]).within(~1))[0][0]

    def step(state: Any) -> Any:
        count, carries, found = state
        carries, _, new = _step(entry, parts, carries, context.salted(count))
        return None if count is None else count + 1, carries, tallies.pool([found, new])

    count = None if context.salt is None else jnp.int32(0)
    _, carries, found = lax.while_loop(goes_on, step, (count, first, found))
    return list(map(carries.get, parts.carries)), found


def _cond(entry: Entry) -> Results:
    index, *operands = entry.operands
    numbers = range(len(entry.functions))

    def as_it_comes(number: int) -> Results:
        results, found = entry.run(number, operands)
        return list(map(bare, results)), found

    # All branches must give the same structure, so any that is packed or tallied in one is in all.
    forms: list[Any] = [None] * len(entry.equation.outvars)
    nothing: Tallies = {}
    if entry.context.observer.is_active or any(track(x).is_packed for x in operands):
        for number in numbers:
            results, found = jax.eval_shape(lambda number=number: as_it_comes(number))
            forms = [form if isinstance(form, QArray) else x for form, x in zip(forms, results)]
            nothing |= found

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


def _shard_map(entry: Entry) -> Results:
    params = entry.call.params
    axes = tuple(params["newly_manual_axes"])
    operands, pieces, specs = [], [], []
    for operand, spec in zip(map(track, entry.operands), params["in_specs"]):
        packed = operand.value
        if isinstance(packed, QArray) and any(a < len(spec) and spec[a] for a in packed.row_axes):
            operand = operand.unpacked()
        rows = operand.value.rows() if isinstance(operand.value, QArray) else None
        own = (operand.companions, rows)
        where_it_varies = lambda x, spec=spec: jax.P(
            *(None if n == 1 else name for n, name in zip(x.shape, spec))
        )
        operands.append(operand)
        pieces.append((None if rows else operand.value, own, operand.scales, operand.key))
        specs.append((spec, jax.tree.map(where_it_varies, own), jax.P(), jax.P()))

    def on_device(pieces: list[Any], context: Context) -> tuple[tuple[Any, ...], Tallies]:
        inputs = []
        for operand, piece, variable in zip(operands, pieces, entry.call.bodies[0].jaxpr.invars):
            value, (companions, rows), scales, key = piece
            if isinstance(packed := operand.value, QArray):
                value = packed.with_rows(rows, variable.aval.shape, packed.row_axes)
            inputs.append(
                operand.replace(value=value, companions=companions, scales=scales, key=key)
            )
        inputs = [
            x if isinstance(given, Tracked) else x.value for x, given in zip(inputs, entry.operands)
        ]
        results, found = entry.run(0, inputs, context.salted(lax.axis_index(axes)))
        return tuple(map(floats, results)), tallies.pool_devices(found, axes)

    results, found = jax.shard_map(
        on_device,
        mesh=params["mesh"],
        in_specs=(specs, jax.P()),
        out_specs=(tuple(params["out_specs"]), jax.P()),
        axis_names=frozenset(axes),
        check_vma=params["check_vma"],
    )(pieces, entry.context)
    return list(results), found


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.inexact)


def _custom_jvp(entry: Entry) -> Results:
    """The rewritten body gives the values, and the user's rule the derivatives."""
    values, found = entry.run(0, lax.stop_gradient(entry.operands))
    carriers = equations.rebind(entry.equation, list(map(floats, entry.operands)))
    pairs = zip(carriers, map(floats, values))
    return [with_value(carrier, x) if _is_float(x) else x for carrier, x in pairs], found


def _custom_vjp(entry: Entry) -> Results:
    """The body and the forward rule are rewritten alike. The backward rule runs as written."""
    closed_over = entry.call.params["num_consts"]
    plain = list(map(floats, entry.operands))
    differentiable = {i: x for i, x in enumerate(plain) if i >= closed_over and _is_float(x)}
    fixed = lax.stop_gradient((entry.operands, entry.context))

    def forward_rule(*operands: Any) -> Any:
        call = lambda varied: equations.rebind(
            entry.equation, [varied.get(*x) for x in enumerate(operands)]
        )
        return jax.vjp(call, {i: operands[i] for i in differentiable})

    @jax.custom_vjp
    def run(_: Any, operands: Any, context: Context) -> list[Any]:
        return list(map(floats, entry.run(0, operands, context)[0]))

    def run_forward(_: Any, operands: Any, context: Context) -> Any:
        assert entry.rewrite_later is not None
        with deferring(True):
            jaxpr, shapes = jax.make_jaxpr(forward_rule, return_shape=True)(*map(floats, operands))
        results = entry.rewrite_later(Body.of(jaxpr))(operands, context.within(~0))[0]
        return jax.tree.unflatten(jax.tree.structure(shapes), map(floats, results))

    run.defvjp(run_forward, lambda pullback, cotangents: (*pullback(cotangents), None, None))
    found = entry.run(0, *fixed)[1] if entry.context.observer.is_active else {}
    return run(differentiable, *fixed), found


_RULES: dict[Control, Callable[[Entry], Results]] = {
    Control.CALL: _call,
    Control.REMAT: _remat,
    Control.SCAN: _scan,
    Control.WHILE: _while,
    Control.COND: _cond,
    Control.SHARD_MAP: _shard_map,
    Control.CUSTOM_JVP: _custom_jvp,
    Control.CUSTOM_VJP: _custom_vjp,
}


def enter(entry: Entry) -> Results:
    """The call's results, and the tallies of its bodies."""
    results, found = _RULES[entry.call.control](entry)
    results = list(map(tracked_if_packed, results))
    for result, position in entry.handed_on.items():
        results[result] = entry.operands[position]
    return results, found
