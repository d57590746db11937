"""Traces a program, and runs it with its products quantized."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from qscale.numerics.qarray import QArray
from qscale.ops.notes import deferring
from qscale.transform import holding, stored, tallies
from qscale.transform.equations import Body
from qscale.transform.evaluation import evaluate
from qscale.transform.origins import Level, Origin
from qscale.transform.planning import Survey
from qscale.transform.programs import (
    PARAMS,
    Claims,
    Key,
    Program,
    Variables,
    parameter_paths,
    with_stand_ins,
)
from qscale.transform.rules import Rules
from qscale.transform.sites import Context, Observer
from qscale.transform.tallies import Tallies, Tally
from qscale.transform.tracked import bare, is_alike, stored_as
from qscale.transform.trees import Path, Skeleton, is_hashable, is_packed
from qscale.transform.uses import Use


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Unchanged:
    """Stands for a variable that the model has only handed on."""


@jax.tree_util.register_pytree_node_class
class _Ordered(dict[Key, Any]):
    """Variables as a pytree. JAX would sort a dict's keys, whose parts have mixed types."""

    def tree_flatten(self) -> tuple[list[Any], tuple[Key, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple[Key, ...], values: list[Any]) -> "_Ordered":
        return cls(zip(keys, values))


def _run_noted(
    program: Program, rules: Rules, variables: Variables, inputs: Any, key: Array | None
) -> tuple[Any, Variables]:
    """Runs the float model on noted variables. It gives the variables that it has changed."""
    given = Claims.make(program, rules, variables).noted(variables, key)
    output, changed = program.run(given, with_stand_ins(inputs))

    def is_same(name: Key) -> bool:
        before, after = (jax.tree.leaves(x) for x in (given.get(name), changed[name]))
        return (
            name in given
            and len(before) == len(after)
            and all(a is b for a, b in zip(before, after))
        )

    return output, _Ordered({n: _Unchanged() if is_same(n) else x for n, x in changed.items()})


class Traced:
    """A program's jaxpr for some shapes, with the plan to quantize it.

    Attributes:
        survey: What it does with its parameters.
    """

    def __init__(
        self,
        program: Program,
        rules: Rules,
        variables: Variables,
        inputs: Any,
        measures_scales: bool = False,
    ) -> None:
        """Traces `program`. With `measures_scales`, stored scales are measured and not read."""
        skeleton, arrays = Skeleton.split((_Ordered(variables), inputs))

        def run(arrays: list[Any]) -> Any:
            return Skeleton.split(_run_noted(program, rules, *skeleton.fill(arrays), None))  # type: ignore[call-arg]

        with deferring(True):
            jaxpr, (self._skeleton, shapes) = jax.make_jaxpr(run, return_shape=True)(arrays)
        self._structure = jax.tree.structure(shapes)
        own = len(jax.tree.leaves(Skeleton.split(_Ordered(variables))[1]))
        body = Body.of(jaxpr)
        levels = (Level.STATE if i < own else Level.INPUT for i in range(len(body.jaxpr.invars)))
        self.survey = Survey(body, list(map(Origin, levels)), rules.outer, measures_scales)

    def run(
        self,
        variables: Variables,
        inputs: Any,
        key: Array | None,
        observer: Observer,
        probes: dict[Any, Any] | None = None,
    ) -> tuple[Any, Variables, Tallies]:
        """The quantized model's output, the variables that it has changed, and the tallies."""
        arrays = Skeleton.split((_Ordered(variables), inputs))[1]
        is_random = self.survey.is_random
        context = Context(
            observer, key if is_random else None, np.uint32(0) if is_random else None, probes or {}
        )
        with deferring(False):
            results, found = evaluate(self.survey.plan, jax.tree.leaves(arrays), context)
            forms = {(x.shape, x.format): x for x in arrays if isinstance(x, QArray)}
            results = [_as_given(bare(x), forms) for x in results]
            output, changed = self._skeleton.fill(self._structure.unflatten(results))
            for name, value in changed.items():
                # However the model has written to a packed cache, it stays packed.
                before = variables.get(name)
                if (
                    name[0] != PARAMS
                    and is_packed(before)
                    and getattr(value, "ndim", None) == before.ndim
                ):
                    changed[name] = stored_as(value, before)
        return output, changed, found


def _as_given(result: Any, forms: dict[Any, QArray]) -> Any:
    """A packed result, stacked as the input that it comes from was."""
    form = forms.get((result.shape, result.format)) if isinstance(result, QArray) else None
    return stored_as(result, form) if form is not None and is_alike(result, form) else result


def scale_tallies(
    uses: list[Use], found: Tallies
) -> dict[tuple[Path, str], tuple[list[Use], Tally]]:
    """For each parameter's path and role, its uses and what they measured for its stored scales."""
    by_scale: dict[tuple[Path, str], list[Use]] = {}
    for use in uses:
        if use.holder is use.parameter and not (use.claim and use.claim.claim.direct):  # type: ignore[union-attr]
            for name in use.layouts:
                by_scale.setdefault((use.path or (), name), []).append(use)
    measured = {}
    for (path, name), own in by_scale.items():
        places = dict.fromkeys(place for use in own for place in use.places_of(name))
        seen = [x for place in places if (x := tallies.at(found, (*place, "scales", name)))]
        if seen:
            measured[path, name] = own, tallies.pool(seen)
    return measured


def _updated_scales(
    program: Program, variables: Variables, uses: list[Use], found: Tallies
) -> Variables:
    measured, updated = scale_tallies(uses, found), {}
    skip = stored.has_diverged([tally for _, tally in measured.values()]) if measured else None
    for (path, name), (own, tally) in measured.items():
        role = holding.needed_roles(own[0])[name]
        old: Any = program.read_scale(variables, path, name, role)
        new = stored.updated_scale(role, old, tally, skip)  # type: ignore[arg-type]
        updated |= {key: new[entry] for entry, key in program.scale_keys(path, name, role).items()}
    return updated


class Call(NamedTuple):
    """The static part of one call of a quantized model.

    Attributes:
        program: The float model's call.
        rules: Its rules.
        updates_scales: Whether running scales move.
        is_main: Whether it is the model's main call, which must have something to quantize.
        may_decline: Whether it gives None, rather than run, if it has nothing to quantize.
    """

    program: Program
    rules: Rules
    updates_scales: bool = False
    is_main: bool = False
    may_decline: bool = False


def _refuse_idle(survey: Survey) -> None:
    tables = sum(use.kind in ("lookup", "attend") for use in survey.uses)
    raise ValueError(
        f"The model has nothing for its configs to quantize. Of its {len(survey.products)} "
        "products, none multiplies data by a matrix that is among its parameters and has a config. "
        "A function's parameters are its first argument: arrays that it closes over are data. "
        + ("Only an override quantizes a table. " if tables else "")
        + "qscale.summary lists what stays in float."
    )


def _check_main(rules: Rules, survey: Survey) -> None:
    if rules.attention is not None and not survey.attends:
        raise ValueError(
            f"attention={rules.attention} found no attention: no product of two activations goes "
            "through a softmax into another. It cannot see into a fused kernel."
        )
    asks = any(not config.empty for config in rules.configs)
    overridden = rules.overrides and any(use.claim for use in survey.uses)
    if asks and not (survey.quantizes or overridden):
        _refuse_idle(survey)


def _quantized(call: Call, skeleton: Skeleton, arrays: list[Any], key: Array | None) -> Any:
    variables, inputs = skeleton.fill(arrays)
    program, rules = call.program, call.rules
    rules.check(parameter_paths(variables))
    if deferring.value:
        return Skeleton.split(_run_noted(program, rules, variables, inputs, key))
    traced = Traced(program, rules, variables, inputs)
    survey, has_codes = traced.survey, any(map(is_packed, arrays))
    if call.is_main and not has_codes:
        _check_main(rules, survey)
    if call.may_decline and not (survey.quantizes or has_codes):
        return Skeleton.split(None)
    running = (role for use in survey.uses for role in holding.needed_roles(use).values())
    observer = Observer(call.updates_scales and any(map(stored.is_running, running)))
    output, changed, found = traced.run(variables, inputs, key, observer)
    changed.update(_updated_scales(program, variables, survey.uses, found))
    return Skeleton.split((output, changed))


def new_cache() -> Callable[..., Any]:
    """A function for `call_quantized`, which traces each distinct call once while it lives."""
    quantized = functools.partial(_quantized)
    quantized.__name__ = "quantized"  # type: ignore[attr-defined]
    return jax.jit(quantized, static_argnums=(0, 1))


def call_quantized(
    call: Call,
    variables: Variables,
    inputs: Any,
    key: Array | None,
    cache: Callable[..., Any] | None,
) -> tuple[Any, Variables] | None:
    """Runs a model quantized, or inside another's trace, notes what it would have quantized.

    Args:
        call: What to run.
        variables: The model's variables.
        inputs: A pytree of its other arguments. Leaves that are not arrays are static.
        key: The key for stochastic rounding and noise.
        cache: From `new_cache`, or None to trace at each call.

    Returns:
        The output and the changed variables, running scales too. One that the model has only
        handed on is the very object that came in. None if the call has declined.
    """
    skeleton, arrays = Skeleton.split((_Ordered(variables), inputs))
    run = cache if cache and is_hashable((call, skeleton)) else _quantized
    result_skeleton, results = run(call, skeleton, arrays, key)
    if (result := result_skeleton.fill(results)) is None:
        return None
    output, changed = result
    return output, {n: variables[n] if isinstance(x, _Unchanged) else x for n, x in changed.items()}
