"""`Traced`: a program's jaxpr, with the plan to quantize it."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from qscale.numerics.qarray import QArray
from qscale.ops.notes import deferring
from qscale.transform import tallies
from qscale.transform.equations import Body
from qscale.transform.programs import (
    PARAMS,
    Claims,
    Key,
    Program,
    Variables,
    with_stand_ins,
)
from qscale.transform.rules import Rules
from qscale.transform.running.evaluation import evaluate
from qscale.transform.running.sites import Context, Observer
from qscale.transform.running.tracked import bare, is_alike, stored_as
from qscale.transform.surveying.origins import Level, Origin
from qscale.transform.surveying.survey import Survey
from qscale.transform.surveying.uses import Use, is_direct
from qscale.transform.tallies import Tallies, Tally
from qscale.transform.trees import Path, Skeleton, is_packed


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Unchanged:
    """Stands for a variable that the model has only handed on."""


@jax.tree_util.register_pytree_node_class
class Ordered(dict[Key, Any]):
    """Variables as a pytree. JAX would sort a dict's keys, whose parts have mixed types."""

    def tree_flatten(self) -> tuple[list[Any], tuple[Key, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple[Key, ...], values: list[Any]) -> "Ordered":
        return cls(zip(keys, values))


class _Same:
    """Compares an array by identity, and keeps it alive so that no other can take its place."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __eq__(self, other: Any) -> bool:
        return self.array is other.array


def _contents(variable: Any) -> tuple[Any, list[_Same]]:
    leaves, structure = jax.tree.flatten(variable)
    return structure, list(map(_Same, leaves))


def run_noted(
    program: Program, rules: Rules, variables: Variables, inputs: Any, key: Array | None
) -> tuple[Any, Variables]:
    """Runs the float model on noted variables. It gives the variables that it has changed."""
    given = Claims.make(program, rules, variables).noted(variables, key)
    # The model may change a container in place, as `nnx.capture` does.
    before = {name: _contents(value) for name, value in given.items()}
    output, changed = program.run(given, with_stand_ins(inputs))
    is_same = lambda name: before.get(name) == _contents(changed[name])
    return output, Ordered({n: Unchanged() if is_same(n) else x for n, x in changed.items()})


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
        skeleton, arrays = Skeleton.split((Ordered(variables), inputs))

        def run(arrays: list[Any]) -> Any:
            variables, inputs = skeleton.fill(arrays)
            return Skeleton.split(run_noted(program, rules, variables, inputs, None))

        with deferring(True):
            jaxpr, (self._skeleton, shapes) = jax.make_jaxpr(run, return_shape=True)(arrays)
        self._structure: Any = jax.tree.structure(shapes)
        own = len(jax.tree.leaves(Skeleton.split(Ordered(variables))[1]))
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
        arrays = Skeleton.split((Ordered(variables), inputs))[1]
        context = Context(observer, probes=probes or {})
        if self.survey.is_random:
            context = dataclasses.replace(context, key=key, salt=np.uint32(0))
        with deferring(False):
            results, found = evaluate(self.survey.plan, jax.tree.leaves(arrays), context)
            forms = {(x.shape, x.format): x for x in arrays if isinstance(x, QArray)}
            results = [_as_given(bare(x), forms) for x in results]
            output, changed = self._skeleton.fill(self._structure.unflatten(results))
            # However the model has written to a packed cache, it stays packed.
            caches = (n for n in changed if n[0] != PARAMS and is_packed(variables.get(n)))
            written = [name for name in caches if not isinstance(changed[name], Unchanged)]
            changed.update({name: stored_as(changed[name], variables[name]) for name in written})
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
        if use.holder is use.parameter and not is_direct(use.claim):
            for name in use.layouts:
                by_scale.setdefault((use.path or (), name), []).append(use)
    measured = {}
    for (path, name), own in by_scale.items():
        places = dict.fromkeys(place for use in own for place in use.places_of(name))
        seen = [x for place in places if (x := tallies.at(found, (*place, "scales", name)))]
        if seen:
            measured[path, name] = own, tallies.pool(seen)
    return measured
