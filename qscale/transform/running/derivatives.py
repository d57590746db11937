"""Runs a function that has its own derivative again, around its rewritten body."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics.tangents import with_value
from qscale.ops.notes import deferring
from qscale.transform import equations
from qscale.transform.equations import Body
from qscale.transform.running.entries import Entry, Results
from qscale.transform.running.sites import Context
from qscale.transform.running.tracked import floats


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def custom_jvp(entry: Entry) -> Results:
    """The rewritten body gives the values, and the user's rule the derivatives."""
    values, found = entry.run(0, lax.stop_gradient(entry.operands))
    carriers = equations.rebind(entry.equation, list(map(floats, entry.operands)))
    pairs = zip(carriers, map(floats, values))
    return [with_value(carrier, x) if _is_inexact(x) else x for carrier, x in pairs], found


def custom_vjp(entry: Entry) -> Results:
    """The body and the forward rule are rewritten alike. The backward rule runs as written."""
    closed_over = entry.call.params["num_consts"]
    numbered = list(enumerate(map(floats, entry.operands)))
    # These only take the cotangents. The values come from the operands, with their scales and keys.
    carriers = {i: x for i, x in numbered[closed_over:] if _is_inexact(x)}

    def forward_rule(*operands: Array) -> Any:
        def call(varied: dict[int, Array]) -> list[Any]:
            given = [varied.get(i, x) for i, x in enumerate(operands)]
            return equations.rebind(entry.equation, given)

        return jax.vjp(call, {i: operands[i] for i in carriers})

    @jax.custom_vjp
    def run(carriers: Any, operands: Sequence[Any], context: Context) -> list[Any]:
        return list(map(floats, entry.run(0, operands, context)[0]))

    def run_forward(carriers: Any, operands: Sequence[Any], context: Context) -> Any:
        with deferring(True):
            jaxpr, shapes = jax.make_jaxpr(forward_rule, return_shape=True)(*map(floats, operands))
        results, _ = entry.rewrite_later(Body.of(jaxpr))(operands, context.within(~0))
        return jax.tree.unflatten(jax.tree.structure(shapes), map(floats, results))

    run.defvjp(run_forward, lambda pullback, cotangents: (*pullback(cotangents), None, None))
    operands, context = lax.stop_gradient((entry.operands, entry.context))
    found = entry.run(0, operands, context)[1] if context.observer.is_active else {}
    return run(carriers, operands, context), found
