"""`checkpoint` for functions of NNX modules."""

from collections.abc import Callable
from typing import Any

from flax import nnx

from qscale.numerics.quantizer import Quantizer
from qscale.ops.checkpoint import checkpoint


def call_checkpointed(
    function: Callable[..., Any], quantizer: Quantizer, args: tuple[Any, ...], kwargs: Any
) -> Any:
    """Keeps the first argument that is no module as codes, and the modules' changes of state."""
    given = {**dict(enumerate(args)), **kwargs}
    places = [place for place, x in given.items() if isinstance(x, nnx.Module | nnx.Rngs)]
    first = next((place for place in range(len(args)) if place not in places), None)
    if first is None:
        raise TypeError("checkpoint needs a positional argument other than modules, to keep.")
    modules = [given[place] for place in places]
    graph, state = nnx.split(modules)

    def pure(x: Any) -> tuple[Any, Any]:
        copies = nnx.merge(graph, state, copy=True)
        arguments = given | dict(zip(places, copies)) | {first: x}
        positional = [arguments[place] for place in range(len(args))]
        result = function(*positional, **{name: arguments[name] for name in kwargs})
        return result, nnx.state(copies, nnx.Not(nnx.Param))

    result, changed = checkpoint(pure, quantizer)(args[first])
    nnx.update(modules, changed)
    return result
