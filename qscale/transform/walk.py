"""Walks a jaxpr, and finds what its products, lookups and other equations take from parameters."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from qscale.ops.notes import Claim, note_p
from qscale.transform import equations, views
from qscale.transform.actions import Forward, Inherit, Noted
from qscale.transform.equations import Body, Call, Control, Equation
from qscale.transform.origins import Fact, Frame, Level, Lookup, Origin, Product, Read, Spot, Step

_CONSTANT, _ZERO = Origin(Level.CONSTANT), Origin(Level.CONSTANT, fact=Fact.ZERO)
_KEEP_FACTS = views.VIEWS - {"reduce_sum"}
_KEEP_RESULT = views.VIEWS | {"pad"}
_SCALINGS = "mul", "div", "select_n"


def _literal(value: Any) -> Origin:
    is_number = isinstance(value, int | float) or getattr(value, "shape", None) == ()
    return _ZERO if is_number and np.asarray(value) == 0 else _CONSTANT


def _is_key(aval: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(aval, "dtype", bool), jax.dtypes.prng_key)


def _latest(operands: Sequence[Origin]) -> Origin:
    """The operand that the result's latest product comes from. Attention's outranks later ones."""

    def rank(x: Origin) -> tuple[bool, int]:
        return x.fact is Fact.EXPONENTIAL, x.latest.order if x.latest else -1

    return max(operands, key=rank, default=_CONSTANT)


def _fact(name: str, operands: Sequence[Origin], latest: Origin) -> Fact | None:
    if latest.fact is Fact.EXPONENTIAL:
        return latest.fact
    if name in ("exp", "exp2") and latest.latest and not latest.latest.has_kernel:
        return Fact.EXPONENTIAL
    if name == "eq" and any(x.level is Level.CONSTANT and not x.step for x in operands):
        return Fact.ONE_HOT
    fact = operands[0].fact if operands else None
    return fact if name in (_KEEP_RESULT if fact is Fact.RESULT else _KEEP_FACTS) else None


def _padding(equation: Equation, operands: Sequence[Origin]) -> Any:
    """The zeros around the result, which a convolution must add after it has quantized."""
    name, earlier = equation.primitive.name, operands[0].padding
    if name == "pad":
        edges = equation.params["padding_config"]
        is_plain = all(isinstance(n, int | np.integer) and n >= 0 for edge in edges for n in edge)
        if operands[1].fact is not Fact.ZERO or not is_plain or any(edge[2] for edge in edges):
            return None
        earlier = earlier or ((0, 0),) * len(edges)
        return tuple(
            (int(a + low), int(b + high)) for (a, b), (low, high, _) in zip(earlier, edges)
        )
    view = views.view_of(equation, 0) if earlier and len(equation.outvars) == 1 else None
    if view is None or view.cut or view.flipped:
        return None
    moved = {new: earlier[old[0]] for old, new in view.links if len(old) == len(new) == 1}  # type: ignore[index]
    return tuple(moved.get((axis,), (0, 0)) for axis in range(len(view.after)))


def _weight_position(equation: Equation, operands: Sequence[Origin]) -> int | None:
    """A direct call's kernel, or else a matrix before a vector, a view before a computed value,
    and the right operand before the left."""

    def rank(position: int) -> tuple[bool, ...]:
        step: Any = operands[position].step
        is_direct = any(s.claim and s.claim.direct for s in step.way())
        return is_direct, step.root.aval.ndim > 1, step.is_view, position == 1

    avals = (variable.aval for variable in equation.invars[:2])
    if not all(jax.dtypes.issubdtype(aval.dtype, np.floating) for aval in avals):
        return None
    return max((i for i in (0, 1) if operands[i].step), key=rank, default=None)


class Walk:
    """One walk over a program."""

    def __init__(self) -> None:
        self._order = itertools.count()

    def body(
        self, body: Body, inputs: Sequence[Origin], place: tuple[int, ...] = (), repeats: int = 1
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
            return [_note(spot, operands[0])]
        if name in equations.PRODUCTS:
            return [self._product(spot, operands)]
        if call := equations.as_call(equation):
            return self._call(spot, call, operands)
        if name in views.VIEWS and any(x.step for x in operands):
            results = [_view(spot, operands, result) for result in range(len(equation.outvars))]
            if None not in results:
                return results  # type: ignore[return-value]
        return _compute(spot, operands)

    def _product(self, spot: Spot, operands: list[Origin]) -> Origin:
        pair = operands[:2]
        product = Product(spot, pair, next(self._order), _weight_position(spot.equation, pair))
        spot.frame.findings.append(product)
        if all(x.level < Level.CLOSED_OVER for x in pair):
            result = _computed(spot, pair, 0, has_axes=False)
            builders = result.builders | {product}
            return result._replace(latest=product, fact=Fact.RESULT, builders=builders)
        for position, x in enumerate(pair):
            is_dot = spot.equation.primitive.name == equations.DOT
            if x.fact is Fact.EXPONENTIAL and x.latest and is_dot and not product.has_kernel:
                x.latest.is_scores, product.probabilities = True, position
        return Origin(max(x.level for x in pair), latest=product, fact=Fact.RESULT)

    def _enter(
        self, spot: Spot, call: Call, number: int, inputs: Sequence[Origin]
    ) -> tuple[Frame, list[Origin]]:
        outer = spot.frame
        steps = call.params["length"] if call.control is Control.SCAN else 1
        place = (*outer.place, spot.equation_index, ~number)
        return self.body(call.bodies[number], inputs, place, outer.repeats * steps)

    def _call(self, spot: Spot, call: Call, operands: list[Origin]) -> list[Origin]:
        if call.control in (Control.SCAN, Control.WHILE):
            frames, results = self._loop(spot, call, operands)
        elif call.control is Control.COND:
            frames, results = self._branches(spot, call, operands)
        elif call.control is Control.SHARD_MAP:
            frames, results = self._shards(spot, call, operands)
        else:
            frame, results = self._enter(spot, call, 0, operands)
            frames = [frame]
            if call.control in (Control.CUSTOM_JVP, Control.CUSTOM_VJP):
                results = [_through_rule(spot, operands, *result) for result in enumerate(results)]
        spot.frame.children[spot.equation_index] = frames
        spot.frame.findings += frames
        return results

    def _loop(
        self, spot: Spot, call: Call, operands: list[Origin]
    ) -> tuple[list[Frame], list[Origin]]:
        parts = equations.loop_parts(spot.equation, call)
        level = max(Level.STATE, *(x.level for x in operands), Level.STATE)
        inputs = dict(enumerate(operands))
        for position in parts.sliced:
            shape = spot.at(position).aval.shape
            inner = call.bodies[0].jaxpr.invars[position].aval
            inputs[position] = _seen(
                spot.at(position), inputs[position], views.member(shape, 0), inner
            )

        def changing(position: int) -> Origin:
            is_counter = (
                operands[position].level is Level.CONSTANT and not spot.at(position).aval.shape
            )
            return Origin(Level.STATE if is_counter else level, latest=operands[position].latest)

        # A parameter among the carries is still one if each step hands it on.
        inputs |= {i: changing(i) for i in parts.carries if not operands[i].step}
        while True:
            frame, results = self._enter(
                spot, call, 0, [inputs[i] for i in itertools.chain(*parts)]
            )
            changed = [
                i for i, x in zip(parts.carries, results) if inputs[i].step and x is not inputs[i]
            ]
            if not changed:
                break
            inputs |= {i: changing(i) for i in changed}
        frames = [frame]
        if call.control is Control.WHILE:
            tested = (*range(parts.constants.start), *parts.carries)
            frames.append(self._enter(spot, call, 1, [inputs[i] for i in tested])[0])
        for position in parts.carries:
            if not inputs[position].step:
                _read(spot.at(position), operands[position])
        sources = [
            *([i] for i in parts.carries),
            *[parts.sliced] * (len(results) - len(parts.carries)),
        ]
        handed_on = [
            next((i for i in positions if x.step and x is inputs[i]), None)
            for x, positions in zip(results, sources)
        ]
        return frames, _leave(spot, operands, [[x] for x in results], handed_on)

    def _branches(
        self, spot: Spot, call: Call, operands: list[Origin]
    ) -> tuple[list[Frame], list[Origin]]:
        visits = [self._enter(spot, call, n, operands[1:]) for n in range(len(call.bodies))]
        results = list(zip(*(results for _, results in visits)))
        handed_on = [
            next((i for i, x in enumerate(operands) if x.step and all(y is x for y in each)), None)
            for each in results
        ]
        return [frame for frame, _ in visits], _leave(spot, operands, results, handed_on)

    def _shards(
        self, spot: Spot, call: Call, operands: list[Origin]
    ) -> tuple[list[Frame], list[Origin]]:
        inputs = []
        for position, variable in enumerate(call.bodies[0].jaxpr.invars):
            view = views.shard(spot.at(position).aval.shape, variable.aval.shape)
            inputs.append(_seen(spot.at(position), operands[position], view, variable.aval))
        frame, results = self._enter(spot, call, 0, inputs)
        specs = call.params["in_specs"], call.params["out_specs"]
        handed_on = [
            next(
                (i for i, x in enumerate(inputs) if y.step and y is x and specs[0][i] == spec), None
            )
            for y, spec in zip(results, specs[1])
        ]
        return [frame], _leave(spot, operands, [[x] for x in results], handed_on)


def _seen(spot: Spot, origin: Origin, view: views.View, aval: Any) -> Origin:
    """The origin of a view of a value."""
    step = origin.step and Step(origin.step, spot, aval, view)
    return origin._replace(step=step, padding=None)


def _note(spot: Spot, origin: Origin) -> Origin:
    spot.add(Noted())
    note = spot.equation.params["note"]
    if not isinstance(note, Claim):
        return origin
    step = Step(origin.step, spot, spot.aval, views.same(spot.aval.shape), claim=note)
    spot.frame.findings.append(step)
    return origin._replace(step=step, fact=None, padding=None)


def _view(spot: Spot, operands: list[Origin], result: int) -> Origin | None:
    equation = spot.equation
    name, position = equation.primitive.name, views.viewed_operand(equation, result)
    origin, view = operands[position], views.view_of(equation, result)
    if view is None or origin.step is None:
        return origin if name in views.UNCHANGING and origin.step is None else None
    indices = (
        Level.CONSTANT
        if name in views.UNCHANGING
        else max(x.level for x in [*operands[1:], _CONSTANT])
    )
    by_data = name == "gather" or (name == "dynamic_slice" and indices >= Level.CLOSED_OVER)
    left = [axis for axis, size in enumerate(view.before) if axis not in view.cut and size != 1]
    if by_data and view.picked and len(left) < 2:
        whole = tuple(axis for axis in range(len(view.before)) if axis not in view.cut)
        if not whole or not origin.step.has_axes:
            return None
        spot.frame.findings.append(Lookup(spot, origin.step, whole))
        return Origin(max(indices, origin.level, Level.STATE))
    return _seen(spot.at(position), origin, view, equation.outvars[result].aval)


def _read(spot: Spot, origin: Origin, **details: Any) -> None:
    if origin.step and origin.step.is_view:
        spot.frame.findings.append(Read(spot, origin.step, **details))


def _computed(spot: Spot, operands: Sequence[Origin], result: int, has_axes: bool = True) -> Origin:
    """The origin of a value that is computed with no data, or by scaling a kernel with some."""
    level, aval = max(x.level for x in operands), spot.equation.outvars[result].aval
    builders = frozenset().union(*(x.builders for x in operands))
    sources = [(position, x.step) for position, x in enumerate(operands) if x.step]
    if not sources or not hasattr(aval, "shape"):
        return Origin(level, builders=builders)
    position, before = max(sources, key=lambda source: (source[1].root.size, source[1].size))
    view = views.same(aval.shape) if has_axes and aval.shape == before.aval.shape else None
    step = Step(before, spot.at(position), aval, view, computes=True, result=result)
    return Origin(level, step, builders=builders)


def _scaled_kernel(spot: Spot, operands: Sequence[Origin]) -> int | None:
    """The position of a matrix from a parameter that the equation scales element by element."""
    equation = spot.equation
    if equation.primitive.name not in _SCALINGS:
        return None
    shape = equation.outvars[0].aval.shape
    fits = lambda step: step and step.rank > 1 and step.aval.shape == shape
    return next((position for position, x in enumerate(operands) if fits(x.step)), None)


def _masked(spot: Spot, operands: Sequence[Origin], position: int) -> Origin | None:
    """The origin of a kernel times a mask of its own shape, if that is what the equation gives."""
    kernel, mask = operands[position], operands[1 - position] if len(operands) == 2 else None
    if spot.equation.primitive.name != "mul" or mask is None or mask.step or mask.builders:
        return None
    aval = spot.at(position).aval
    own = spot.at(1 - position).aval.shape
    shared = tuple(itertools.dropwhile(lambda size: size == 1, own))  # By the kernels of a `vmap`.
    fits = own == aval.shape or (len(shared) > 2 and shared == aval.shape[-len(shared) :])
    if not kernel.step or not kernel.step.is_view or not fits:
        return None
    step = Step(kernel.step, spot.at(position), aval, views.same(aval.shape), mask=mask.level)
    return kernel._replace(step=step)


def _compute(spot: Spot, operands: list[Origin]) -> list[Origin]:
    """The results of an equation that is no view of a parameter, no product and no call."""
    equation = spot.equation
    name, has_data = equation.primitive.name, any(x.is_data for x in operands)
    if any(inner.primitive is note_p for inner in equations.nested_equations(equation)):
        raise ValueError(
            f"A quantized layer or function is called inside {name}, where the rewrite of the "
            "model around it cannot go. Call it outside, or use a float one there."
        )
    if any(x.step or x.builders for x in operands):
        scaled = _scaled_kernel(spot, operands)
        if scaled is not None and (masked := _masked(spot, operands, scaled)):
            return [masked]
        is_hidden = has_data and equations.is_opaque(equation)
        added_to = next((x.latest for x in operands if x.fact is Fact.RESULT), None)
        for position, x in enumerate(operands):
            _read(
                spot.at(position),
                x,
                is_hidden=is_hidden,
                added_to=added_to if name == "add" else None,
            )
        if not has_data or scaled is not None:
            return [_computed(spot, operands, result) for result in range(len(equation.outvars))]
    if equation.invars and _is_key(equation.invars[0].aval):
        return [Origin(Level.STATE)] * len(equation.outvars)
    level = max((x.level for x in operands), default=Level.CONSTANT)
    latest = _latest(operands)
    padded = name == "pad" or (name in views.VIEWS and operands[0].padding)
    padding = _padding(equation, operands) if padded else None
    is_read = name in ("get", "swap")  # Anything may have been written to a mutable array.
    result = Origin(
        Level.INPUT if is_read else level,
        None,
        latest.latest,
        _fact(name, operands, latest),
        padding=padding,
    )
    return [result] * len(equation.outvars)


def _through_rule(spot: Spot, operands: list[Origin], result: int, origin: Origin) -> Origin:
    """A result of a function with its own derivative, whose views the rewrite does not redo."""
    if origin.step is None:
        return origin
    position = next((i for i, x in enumerate(operands) if x is origin), None)
    if position is None:
        return _leave_one(spot, operands, [origin], result)
    spot.add(Inherit(position, result, is_view=True))
    return _seen(spot.at(position), origin, views.same(origin.step.aval.shape), origin.step.aval)


def _leave_one(spot: Spot, operands: list[Origin], inner: Sequence[Origin], result: int) -> Origin:
    """A result of a call that keeps no track of parameters, from its origins inside."""
    for origin in inner:
        _read(spot.at(next((i for i, x in enumerate(operands) if x is origin), 0)), origin)
    level = max(Level.STATE, *(x.level for x in inner))
    builders = frozenset().union(*(x.builders for x in inner))
    roots = {x.step.root for x in inner if x.step}
    if not roots or any(x.is_data for x in inner):
        latest = _latest(inner)
        fact = latest.fact if latest.fact in (Fact.EXPONENTIAL, Fact.RESULT) else None
        return Origin(level, None, latest.latest, fact, builders)
    sources = [x if x.step and x.step.root in roots else _CONSTANT for x in operands]
    computed = _computed(spot, sources or [_CONSTANT], result)
    return computed._replace(level=level, builders=builders)


def _leave(
    spot: Spot,
    operands: list[Origin],
    results: Sequence[Sequence[Origin]],
    handed_on: Sequence[int | None],
) -> list[Origin]:
    """The results of control flow, given which operand each is, if it is only handed on."""
    pairs = tuple(pair for pair in enumerate(handed_on) if pair[1] is not None)
    if pairs:
        spot.add(Forward(pairs))  # type: ignore[arg-type]
    return [
        _leave_one(spot, operands, inner, result) if position is None else operands[position]
        for result, (inner, position) in enumerate(zip(results, handed_on))
    ]
