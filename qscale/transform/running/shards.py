"""Runs a `shard_map` again, around its rewritten body."""

from typing import Any, NamedTuple

import jax
from jax import Array, lax

from qscale.numerics.qarray import QArray
from qscale.transform import tallies
from qscale.transform.running.entries import Entry, Results
from qscale.transform.running.sites import Context
from qscale.transform.running.tracked import Tracked, floats
from qscale.transform.tallies import Tallies


class _Arrays(NamedTuple):
    """The arrays of a `Tracked`, or their specs. It has either `floats` or `rows`."""

    floats: Any
    rows: Any
    companions: Any
    shared: Any


def _with_whole_rows(operand: Any, spec: Any) -> Any:
    """Codes are split only between rows."""
    packed = operand.value if isinstance(operand, Tracked) else None
    split = {axis for axis, names in enumerate(spec) if names}
    is_cut = isinstance(packed, QArray) and split & set(packed.row_axes)
    return operand.unpacked() if is_cut else operand


def _arrays(operand: Any) -> Any:
    if not isinstance(operand, Tracked):
        return operand
    value, shared = operand.value, (operand.scales, operand.key)
    if isinstance(value, QArray):
        return _Arrays(None, value.rows(), operand.companions, shared)
    return _Arrays(value, None, operand.companions, shared)


def _specs(arrays: Any, spec: Any) -> Any:
    def where_it_varies(x: Array) -> Any:
        return jax.P(*(None if size == 1 else names for size, names in zip(x.shape, spec)))

    if not isinstance(arrays, _Arrays):
        return spec
    rows, companions = jax.tree.map(where_it_varies, (arrays.rows, arrays.companions))
    return _Arrays(spec, rows, companions, jax.P())


def _part(operand: Any, arrays: Any, shape: tuple[int, ...]) -> Any:
    """A device's part of an operand, from its part of the arrays."""
    if not isinstance(operand, Tracked):
        return arrays
    whole, (scales, key) = operand.value, arrays.shared
    is_packed = isinstance(whole, QArray)
    value = whole.with_rows(arrays.rows, shape, whole.row_axes) if is_packed else arrays.floats  # type: ignore[union-attr]
    return operand.replace(value=value, companions=arrays.companions, scales=scales, key=key)


def shard_map(entry: Entry) -> Results:
    """`jax.shard_map`. Each device rounds with its own numbers, and their tallies pool."""
    params = entry.call.params
    axes = tuple(params["newly_manual_axes"])
    operands = list(map(_with_whole_rows, entry.operands, params["in_specs"]))
    shapes = [variable.aval.shape for variable in entry.call.bodies[0].jaxpr.invars]
    arrays = list(map(_arrays, operands))

    def on_device(arrays: list[Any], context: Context) -> tuple[tuple[Any, ...], Tallies]:
        inputs = list(map(_part, operands, arrays, shapes))
        results, found = entry.run(0, inputs, context.salted(lax.axis_index(axes)))
        return tuple(map(floats, results)), tallies.pool_devices(found, axes)

    results, found = jax.shard_map(
        on_device,
        mesh=params["mesh"],
        in_specs=(list(map(_specs, arrays, params["in_specs"])), jax.P()),
        out_specs=(tuple(params["out_specs"]), jax.P()),
        axis_names=frozenset(axes),
        check_vma=params["check_vma"],
    )(arrays, entry.context)
    return list(results), found
