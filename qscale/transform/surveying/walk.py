"""Walks a jaxpr and the bodies inside it, and follows each value's origin through them."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from qscale.ops.notes import note_p
from qscale.transform import equations, views
from qscale.transform.actions import Forward, Inherit
from qscale.transform.equations import Body, Call, Control, LoopParts
from qscale.transform.surveying import flow
from qscale.transform.surveying.origins import (
    CONSTANT,
    ZERO,
    Fact,
    Frame,
    Level,
    Origin,
    Place,
    Spot,
)

Visit = tuple[list[Frame], list[Origin]]
"""The frames of a call's bodies, and the origins of its results."""


def _literal(value: Any) -> Origin:
    is_number = isinstance(value, int | float) or getattr(value, "shape", None) == ()
    return ZERO if is_number and np.asarray(value) == 0 else CONSTANT


def _position_of(origin: Origin, among: Iterable[tuple[int, Origin]]) -> int | None:
    """Where a value that comes from a parameter is among some numbered ones, if it is."""
    return next((position for position, x in among if x is origin and x.step), None)


class Walk:
    """One walk over a program."""

    def __init__(self) -> None:
        self._order = itertools.count()

    def body(
        self, body: Body, inputs: Sequence[Origin], place: Place = (), repeats: int = 1
    ) -> tuple[Frame, list[Origin]]:
        """Visits a body, and gives the origins of its results too."""
        jaxpr, frame = body.jaxpr, Frame(body, place, repeats, list(inputs))
        known = dict.fromkeys(jaxpr.constvars, Origin(Level.CLOSED_OVER))
        known.update(zip(jaxpr.invars, inputs))
        origin = lambda v: _literal(v.val) if isinstance(v, Literal) else known[v]
        for index, equation in enumerate(jaxpr.eqns):
            operands = list(map(origin, equation.invars))
            known.update(zip(equation.outvars, self._equation(Spot(frame, index), operands)))
        return frame, list(map(origin, jaxpr.outvars))

    def _equation(self, spot: Spot, operands: list[Origin]) -> list[Origin]:
        equation = spot.equation
        name = equation.primitive.name
        if equation.primitive is note_p:
            return [flow.through_note(spot, operands[0])]
        if name in equations.PRODUCTS:
            return [flow.through_product(spot, operands[:2], next(self._order))]
        if call := equations.as_call(equation):
            frames, results = self._call(spot, call, operands)
            spot.frame.children[spot.equation_index] = frames
            spot.frame.findings += frames
            return results
        if name in views.VIEWS and any(x.step for x in operands):
            viewed = [flow.through_view(spot, operands, i) for i in range(len(equation.outvars))]
            if all(viewed):
                return list(filter(None, viewed))
        return flow.through_other(spot, operands)

    def _enter(
        self, spot: Spot, call: Call, number: int, inputs: Sequence[Origin]
    ) -> tuple[Frame, list[Origin]]:
        outer = spot.frame
        steps = call.params["length"] if call.control is Control.SCAN else 1
        place = (*outer.place, spot.equation_index, ~number)
        return self.body(call.bodies[number], inputs, place, outer.repeats * steps)

    def _call(self, spot: Spot, call: Call, operands: list[Origin]) -> Visit:
        if call.control in (Control.SCAN, Control.WHILE):
            return self._loop(spot, call, operands)
        if call.control is Control.COND:
            return self._branches(spot, call, operands)
        if call.control is Control.SHARD_MAP:
            return self._shards(spot, call, operands)
        frame, results = self._enter(spot, call, 0, operands)
        if call.control in (Control.CUSTOM_JVP, Control.CUSTOM_VJP):
            results = [_through_rule(spot, operands, *result) for result in enumerate(results)]
        return [frame], results

    def _loop(self, spot: Spot, call: Call, operands: list[Origin]) -> Visit:
        parts = equations.loop_parts(spot.equation, call)
        inputs = _first_inputs(spot, call, parts, operands)
        # A parameter among the carries is still one if each step hands it on.
        while True:
            step_inputs = [inputs[i] for i in itertools.chain(*parts)]
            frame, results = self._enter(spot, call, 0, step_inputs)
            carried = zip(parts.carries, results)
            changed = [i for i, result in carried if inputs[i].step and result is not inputs[i]]
            if not changed:
                break
            for position in changed:
                flow.note_read(spot.at(position), operands[position])
                inputs[position] = _changing(spot.at(position), operands)
        frames = [frame]
        if call.control is Control.WHILE:
            frames.append(self._enter(spot, call, 1, [inputs[i] for i in parts.tested])[0])
        slices = [(i, inputs[i]) for i in parts.sliced]
        handed_on = [i if inputs[i].step else None for i in parts.carries]
        handed_on += [_position_of(x, slices) for x in results[len(parts.carries) :]]
        return frames, _leave(spot, operands, [[x] for x in results], handed_on)

    def _branches(self, spot: Spot, call: Call, operands: list[Origin]) -> Visit:
        visits = [self._enter(spot, call, n, operands[1:]) for n in range(len(call.bodies))]
        results = list(zip(*(results for _, results in visits)))
        handed_on = [
            _position_of(first, enumerate(operands)) if all(x is first for x in others) else None
            for first, *others in results
        ]
        return [frame for frame, _ in visits], _leave(spot, operands, results, handed_on)

    def _shards(self, spot: Spot, call: Call, operands: list[Origin]) -> Visit:
        inputs = []
        for position, variable in enumerate(call.bodies[0].jaxpr.invars):
            view = views.shard(spot.at(position).aval.shape, variable.aval.shape)
            inputs.append(flow.seen(spot.at(position), operands[position], view, variable.aval))
        frame, results = self._enter(spot, call, 0, inputs)
        handed_on = []
        for result, spec in zip(results, call.params["out_specs"]):
            split_alike = (x for x in enumerate(inputs) if call.params["in_specs"][x[0]] == spec)
            handed_on.append(_position_of(result, split_alike))
        return [frame], _leave(spot, operands, [[x] for x in results], handed_on)


def _changing(spot: Spot, operands: list[Origin]) -> Origin:
    """A carry that steps change. It may come to depend on any operand, unless it is a counter."""
    first = operands[spot.position]
    is_counter = first.level is Level.CONSTANT and not spot.aval.shape
    level = Level.STATE if is_counter else max(Level.STATE, *(x.level for x in operands))
    return flow.merged([first])._replace(level=level, is_activation=not is_counter)


def _first_inputs(
    spot: Spot, call: Call, parts: LoopParts, operands: list[Origin]
) -> dict[int, Origin]:
    """What a loop's step takes for each operand, if it hands on the parameters that it carries."""
    inputs = dict(enumerate(operands))
    inputs |= {i: _changing(spot.at(i), operands) for i in parts.carries if not operands[i].step}
    for position in parts.sliced:
        view = views.member(spot.at(position).aval.shape, 0)
        aval = call.bodies[0].jaxpr.invars[position].aval
        inputs[position] = flow.seen(spot.at(position), operands[position], view, aval)
    return inputs


def _through_rule(spot: Spot, operands: list[Origin], result: int, origin: Origin) -> Origin:
    """A result of a function with its own derivative, which is a view only if it is an operand."""
    if origin.step is None:
        return origin
    position = _position_of(origin, enumerate(operands))
    if position is None:
        return _left(spot, operands, [origin], result)
    spot.add(Inherit(position, result, is_view=True))
    aval = origin.step.aval
    return flow.seen(spot.at(position), origin, views.same(aval.shape), aval)


def _left(spot: Spot, operands: list[Origin], inner: Sequence[Origin], result: int) -> Origin:
    """A result that is no operand handed on, from its origins in the call's bodies."""
    for origin in inner:
        flow.note_read(spot.at(_position_of(origin, enumerate(operands)) or 0), origin)
    level = max(Level.STATE, *(x.level for x in inner))
    builders = frozenset().union(*(x.builders for x in inner))
    roots = {x.step.root for x in inner if x.step}
    if not roots or any(x.is_data for x in inner):
        fact = Fact.RESULT if all(x.fact is Fact.RESULT for x in inner) else None
        return flow.merged(inner)._replace(level=level, fact=fact, builders=builders)
    sources = [x if x.step and x.step.root in roots else CONSTANT for x in operands]
    origin = flow.computed(spot, sources or [CONSTANT], result)
    return origin._replace(level=level, builders=builders)


def _leave(
    spot: Spot,
    operands: list[Origin],
    results: Sequence[Sequence[Origin]],
    handed_on: Sequence[int | None],
) -> list[Origin]:
    """The results of control flow, given which operand each is, if it is only handed on."""
    pairs = tuple((i, position) for i, position in enumerate(handed_on) if position is not None)
    if pairs:
        spot.add(Forward(pairs))
    return [
        _left(spot, operands, inner, result) if position is None else operands[position]
        for result, (inner, position) in enumerate(zip(results, handed_on))
    ]
