"""One call of a quantized model: trace it once, run it rewritten, update its running scales."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from qscale.ops.notes import deferring
from qscale.transform import stored
from qscale.transform.programs import (
    PARAMS,
    Program,
    Variables,
    parameter_paths,
)
from qscale.transform.rules import Rules
from qscale.transform.running.sites import Observer
from qscale.transform.surveying import holding
from qscale.transform.surveying.survey import Survey
from qscale.transform.surveying.uses import Use
from qscale.transform.tallies import Tallies
from qscale.transform.tracing import Ordered, Traced, Unchanged, run_noted, scale_tallies
from qscale.transform.trees import Skeleton, can_cache, is_packed


def _updated_scales(
    program: Program, variables: Variables, uses: list[Use], found: Tallies
) -> Variables:
    if not (measured := scale_tallies(uses, found)):
        return {}
    skip = stored.has_diverged([tally for _, tally in measured.values()])
    updated: Variables = {}
    for (path, name), (own, tally) in measured.items():
        role = holding.needed_roles(own[0])[name]
        old: Any = program.read_scale(variables, path, name, role)
        new = stored.updated_scale(role, old, tally, skip)
        updated |= {key: new[entry] for entry, key in program.scale_keys(path, name, role).items()}
    return updated


DECLINED = object()
"""The output of a call that may decline, and has."""


class Invocation(NamedTuple):
    """The static part of one call of a quantized model.

    Attributes:
        program: The float model's invocation.
        rules: Its rules.
        updates_scales: Whether running scales move.
        is_main: Whether it is the model's main call, which must have something to quantize.
        may_decline: Whether it gives `DECLINED`, rather than run, if it has nothing to quantize.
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
    if rules.attention is not None and not survey.attending:
        raise ValueError(
            f"attention={rules.attention} found no attention: no product of two activations goes "
            "through a softmax into another. It cannot see into a fused kernel."
        )
    asks = any(not config.empty for config in rules.configs)
    overridden = rules.overrides and any(use.claim for use in survey.uses)
    if asks and not (survey.quantizes or overridden):
        _refuse_idle(survey)


def _quantized(
    invocation: Invocation, skeleton: Skeleton, arrays: list[Any], key: Array | None
) -> Any:
    variables, inputs = skeleton.fill(arrays)
    program, rules = invocation.program, invocation.rules
    rules.check(parameter_paths(variables))
    if deferring.value:
        return Skeleton.split(run_noted(program, rules, variables, inputs, key))
    traced = Traced(program, rules, variables, inputs)
    survey, has_codes = traced.survey, any(map(is_packed, arrays))
    if invocation.is_main and not has_codes:
        _check_main(rules, survey)
    others = jax.tree.leaves(
        ([x for k, x in variables.items() if k[0] != PARAMS], inputs), is_packed
    )
    reads_codes = any(map(is_packed, others)) or (has_codes and survey.uses)
    if invocation.may_decline and not (survey.quantizes or reads_codes):
        return Skeleton.split((DECLINED, Ordered()))
    running = (role for use in survey.uses for role in holding.needed_roles(use).values())
    observer = Observer(invocation.updates_scales and any(map(stored.is_running, running)))
    output, changed, found = traced.run(variables, inputs, key, observer)
    changed.update(_updated_scales(program, variables, survey.uses, found))
    return Skeleton.split((output, changed))


def new_cache() -> Callable[..., Any]:
    """A function for `call_quantized`, which traces each distinct call once while it lives."""
    quantized = functools.partial(_quantized)
    quantized.__name__ = "quantized"  # type: ignore[attr-defined]
    return jax.jit(quantized, static_argnums=(0, 1))


def call_quantized(
    invocation: Invocation,
    variables: Variables,
    inputs: Any,
    key: Array | None,
    cache: Callable[..., Any] | None,
) -> tuple[Any, Variables]:
    """Runs a model quantized, or inside another's trace, notes what it would have quantized.

    Args:
        invocation: What to run.
        variables: The model's variables.
        inputs: A pytree of its other arguments. Leaves that are not arrays are static.
        key: The key for stochastic rounding and noise.
        cache: From `new_cache`, or None to trace at each invocation.

    Returns:
        The output and the changed variables, running scales too. One that the model has only
        handed on is the very object that came in.
    """
    skeleton, arrays = Skeleton.split((Ordered(variables), inputs))
    run = cache if cache and can_cache((invocation, skeleton)) else _quantized
    result_skeleton, results = run(invocation, skeleton, arrays, key)
    output, changed = result_skeleton.fill(results)
    return output, {n: variables[n] if isinstance(x, Unchanged) else x for n, x in changed.items()}
