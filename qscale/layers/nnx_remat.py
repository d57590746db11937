"""`checkpoint` for functions of NNX modules."""

from collections.abc import Callable
from typing import Any

from flax import nnx

from qscale.numerics.quantizer import Quantizer
from qscale.ops import checkpoint
from qscale.ops.arguments import Arguments


def call_checkpointed(
    function: Callable[..., Any], quantizer: Quantizer, args: tuple[Any, ...], kwargs: Any
) -> Any:
    """Keeps the first argument that is no module as codes, and the modules' changes of state."""
    given = Arguments.of(args, kwargs)
    places = [place for place, x in given.items() if isinstance(x, nnx.Module | nnx.Rngs)]
    first = given.first(function, skipped=places)
    modules = [given[place] for place in places]
    graph, state = nnx.split(modules)

    def pure(x: Any) -> tuple[Any, Any]:
        copies = nnx.merge(graph, state, copy=True)
        result = given.call(function, dict(zip(places, copies)) | {first: x})
        return result, nnx.state(copies, nnx.Not(nnx.Param))

    result, changed = checkpoint.call(pure, quantizer, given[first])
    nnx.update(modules, changed)
    return result
