"""Finds the layers of a model by tracing it, without computing anything."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util
from jax import Array

from qscale.layers.call import Listener, Site, listening
from qscale.model import dataflow
from qscale.model.interception import Frame, imposing
from qscale.model.program import Program, make_program
from qscale.model.rules import Path
from qscale.numerics.qarray import QArray


class Call(NamedTuple):
    """One call of a layer.

    Attributes:
        site: The call, with shapes in place of its arrays.
        kernel: The path of the variable that is its kernel. None if the model computes the kernel.
        scales: The paths of the weight's stored scale, by entry, likewise.
        repeats: How often it runs, by the scans and vmaps around it.
        outputs: The size of its output, each time.
    """

    site: Site
    kernel: Path | None
    scales: dict[str, Path | None]
    repeats: int
    outputs: int


class Trace(NamedTuple):
    """A model's layer calls in order, and the rest of `dataflow.Flow`, by the variables' paths."""

    calls: list[Call]
    products: list[dataflow.Product]
    read: set[Path]
    intact: dict[Path, int]


def is_variable(node: Any) -> bool:
    """Whether a pytree's node is one variable, though it has leaves."""
    return isinstance(node, QArray | nn.meta.AxisMetadata)


def variable_path(keys: Any) -> Path:
    """JAX's path to a variable, as plain keys."""
    return tuple(getattr(k, "key", getattr(k, "idx", getattr(k, "name", k))) for k in keys)


def by_path(variables: Any) -> dict[Path, Any]:
    """Each variable by its path, in the order of the leaves."""
    found = jax.tree.leaves_with_path(variables, is_leaf=is_variable)
    return {variable_path(keys): variable for keys, variable in found}


@contextlib.contextmanager
def observing(listener: Listener) -> Iterator[None]:
    """`listening`, to the stock layers of a float Linen model too."""
    with listening(listener), imposing(Frame(None)):
        yield


def send_out(receive: Callable[[Any], None], values: Any, carrier: Array) -> Array:
    """Gives `values` to `receive` on the host, whenever the returned `carrier` is computed.

    `jax.debug.callback` needs no carrier, but `nn.scan` refuses a body that has an effect.
    """

    def callback(values: Any) -> np.bool_:
        receive(jax.tree.map(np.array, values))
        return np.True_

    true = jax.ShapeDtypeStruct((), bool)
    sent = jax.pure_callback(
        callback, true, jax.lax.stop_gradient(values), vmap_method="sequential"
    )
    return jax.numpy.where(sent, carrier, 0)


def _abstract(site: Site) -> Site:
    shape = lambda x: jax.ShapeDtypeStruct(jax.numpy.shape(x), jax.typeof(x).dtype)
    names = "operands", "scales", "key", "stored"
    return dataclasses.replace(site, **{n: jax.tree.map(shape, getattr(site, n)) for n in names})


def trace(program: Program, float_layers: bool = True) -> Trace:
    """Traces a program. `float_layers` says whether a float model's stock layers are calls too."""
    sites: list[Site] = []

    def listener(site: Site, run: Any) -> Array:
        output = run(site.operands)
        kernel = site.stored.codes if isinstance(site.stored, QArray) else site.stored
        dataflow.mark(len(sites), [kernel, *jax.tree.leaves(site.scales.get("weight"))], output)
        sites.append(_abstract(site))
        return output

    with (observing if float_layers else listening)(listener):
        # Variables that the output merely holds are not read, and it may hold more than arrays.
        run = lambda variables, arrays: program.run(variables, arrays) is None
        flow = dataflow.follow(run, program.variables, program.arrays)
    paths = (p for p, value in by_path(program.variables).items() for _ in jax.tree.leaves(value))
    path_of: dict[int | None, Path] = dict(enumerate(paths))
    calls = []
    for index, (kernel, *scales), repeats, outputs in flow.visits:
        entries = sorted(sites[index].scales.get("weight", ()))
        found = {entry: path_of.get(source) for entry, source in zip(entries, scales)}
        calls.append(Call(sites[index], path_of.get(kernel), found, repeats, outputs))
    read = {path_of[source] for source in flow.read if source in path_of}
    intact = {path_of[source]: count for source, count in flow.intact.items() if source in path_of}
    return Trace(calls, flow.products, read, intact)


def find_sites(model: nn.Module, variables: Any, *inputs: Any, **keywords: Any) -> list[Site]:
    """Every call of a quantized layer that has parameters, with shapes in place of its arrays.

    The body of an `nn.scan` or `nn.vmap` shows once, with one layer's shapes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"This takes a Linen module and its variables, got {type(model).__name__}.")
    calls = trace(make_program(model, (variables, *inputs), keywords), float_layers=False).calls
    params = traverse_util.flatten_dict(variables.get("params", {}))
    return [site for site, *_ in calls if (*site.path, site.parameter) in params]
