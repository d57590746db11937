"""Follows a model's variables through its jaxpr, to the layers and the other ops that read them.

A layer's path does not say that its kernel is the variable there: `nn.WeightNorm` rewrites it, and
other code may read it too. The jaxpr does, and it also holds the length of each scan.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend import core, source_info_util

from qscale.layers.call import LAYER_SCOPE

Source = int | None
"""The index of the input of the whole jaxpr that a value is, if it is one."""

_MARK = "qscale_site_"
_TRANSPARENT = {"sharding_constraint", "reshard", "stop_gradient", "copy", "pvary", "name"}
_PRODUCTS = {"dot_general", "conv_general_dilated", "ragged_dot_general"}


class Visit(NamedTuple):
    """A marked call.

    Attributes:
        index: What it was marked with.
        sources: Where each of the marked arrays comes from.
        repeats: How often it runs, by the scans and vmaps around it.
        outputs: The size of its output, each time.
    """

    index: int  # type: ignore[assignment]
    sources: list[Source]
    repeats: int
    outputs: int


@dataclasses.dataclass(frozen=True)
class Product:
    """A product of floats.

    Attributes:
        path: The Linen module that computes it, or the layer.
        op: JAX's primitive, or the layer's kind.
        shapes: The operands' shapes.
        macs: Its multiply-adds, over all the steps of any scan.
        source: The file and line that call it. Empty for a layer.
    """

    path: str
    op: str
    shapes: tuple[tuple[int, ...], ...]
    macs: int
    source: str = ""


@dataclasses.dataclass
class Flow:
    """What a jaxpr does.

    Attributes:
        visits: Its marked calls.
        products: Its products outside any layer.
        read: The inputs that it computes with outside any layer.
        intact: For each input that it transposes, how many of the last axes always stay in place.
            A vmap around a scan swaps only stacked axes, which is harmless.
    """

    visits: list[Visit] = dataclasses.field(default_factory=list)
    products: list[Product] = dataclasses.field(default_factory=list)
    read: set[Source] = dataclasses.field(default_factory=set)
    intact: dict[Source, int] = dataclasses.field(default_factory=dict)


def mark(index: int, arrays: list[Array], output: Array) -> None:
    """Leaves an equation in the jaxpr, which `follow` reports as a visit."""

    def marker(arrays: list[Array], output: Array) -> list[Array]:
        # A vmap over any axis but the first shows as a transpose before these broadcasts.
        return [lax.expand_dims(x, (0,)) for x in arrays]

    marker.__name__ = f"{_MARK}{index}_{len(arrays)}_{output.size}"
    jax.jit(marker)(*lax.stop_gradient((arrays, output)))


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _note_visit(equation: Any, sources: list[Source], repeats: int, flow: Flow) -> None:
    index, count, size = map(int, equation.params["name"].removeprefix(_MARK).split("_"))
    if len(sources) <= count:
        return  # A dead fragment, which nn.scan's search for constants leaves in Flax 0.12.8.
    _descend(equation, sources, _Place(), Flow(intact=flow.intact))
    mapped = equation.invars[-1].aval.size // max(size, 1)
    flow.visits.append(Visit(index, sources[:-1], repeats * mapped, size))


def _macs(equation: Any) -> int:
    lhs, rhs = (v.aval.shape for v in equation.invars[:2])
    size, params = equation.outvars[0].aval.size, equation.params
    if equation.primitive.name == "conv_general_dilated":
        outputs = rhs[params["dimension_numbers"].rhs_spec[0]]
        return size * math.prod(rhs) // max(outputs * math.prod(params["lhs_dilation"]), 1)
    numbers = params.get("dimension_numbers")
    (summed, _), _ = numbers or params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return size * math.prod(lhs[axis] for axis in summed)


def _is_quantized_op(equation: Any) -> bool:
    """Whether this is a call of one of qscale's functions, such as `dot_general`, on codes."""
    if equation.params.get("name") != "_product":
        return False
    scopes = (str(e.source_info.name_stack) for e in _equations(equation.params["jaxpr"]))
    return any("qscale_quantize_" in scope for scope in scopes) or any(
        not jax.numpy.issubdtype(v.aval.dtype, jax.numpy.floating) for v in equation.invars[:2]
    )


class _Place(NamedTuple):
    scopes: tuple[str, ...] = ()
    repeats: int = 1


def _enter(equation: Any, place: _Place) -> _Place:
    # Transforms are in the stack too, but only scopes are entries of the class Scope.
    stack = equation.source_info.name_stack.stack
    scopes = place.scopes + tuple(s.name for s in stack if type(s).__name__ == "Scope")
    steps = equation.params["length"] if equation.primitive.name == "scan" else 1
    return place._replace(scopes=scopes, repeats=place.repeats * steps)


def _product(equation: Any, place: _Place) -> Product:
    # The first scope is the model's class, and `jnp.einsum` adds its equation.
    path = "/".join(scope for scope in place.scopes[1:] if "->" not in scope)
    shapes = tuple(v.aval.shape for v in equation.invars[:2])
    source = source_info_util.summarize(equation.source_info)
    return Product(path, equation.primitive.name, shapes, place.repeats * _macs(equation), source)


def _note_transpose(permutation: Sequence[int], source: Source, flow: Flow) -> None:
    moved = [place for place, axis in enumerate(permutation) if place != axis]
    count = len(permutation) - 1 - max(moved, default=-1)
    flow.intact[source] = min(count, flow.intact.get(source, count))


def _descend(equation: Any, sources: list[Source], place: _Place, flow: Flow) -> list[Source]:
    """Walks an equation's inner jaxprs, whose inputs are the last of its own."""
    passed, results = 0, [None] * len(equation.outvars)
    for inner in core.jaxprs_in_params(equation.params):
        count = len(inner.invars)
        is_condition = inner is getattr(equation.params.get("cond_jaxpr"), "jaxpr", None)
        if is_condition or count > len(sources):
            _walk(inner, [None] * count, place, flow)
            continue
        passed = max(passed, count)
        outputs = _walk(inner, sources[len(sources) - count :], place, flow)
        results = outputs if len(outputs) == len(results) else results  # type: ignore[assignment]
    flow.read.update(sources[: len(sources) - passed])
    return results  # type: ignore[return-value]


def _walk(jaxpr: Any, inputs: Sequence[Source], outer: _Place, flow: Flow) -> list[Source]:
    known = dict(zip(jaxpr.invars, inputs))
    source = lambda v: None if isinstance(v, core.Literal) else known.get(v)
    for equation in jaxpr.eqns:
        sources, place = list(map(source, equation.invars)), _enter(equation, outer)
        name = equation.primitive.name
        if name in _TRANSPARENT:
            known |= zip(equation.outvars, sources)
        elif name == "transpose" and LAYER_SCOPE not in place.scopes:
            known[equation.outvars[0]] = sources[0]
            _note_transpose(equation.params["permutation"], sources[0], flow)
        elif str(equation.params.get("name")).startswith(_MARK):
            _note_visit(equation, sources, place.repeats, flow)
        elif LAYER_SCOPE in place.scopes:
            continue
        elif _is_quantized_op(equation):
            flow.read.update(sources)
        else:
            if name in _PRODUCTS:
                flow.products.append(_product(equation, place))
            known |= zip(equation.outvars, _descend(equation, sources, place, flow))
    return list(map(source, jaxpr.outvars))


def follow(function: Callable[..., Any], *args: Any) -> Flow:
    """Traces `function(*args)`. A source counts the leaves of `args`."""
    jaxpr, flow = jax.make_jaxpr(function)(*args).jaxpr, Flow()
    flow.read.update(_walk(jaxpr, range(len(jaxpr.invars)), _Place(), flow))
    return flow
