"""`checkpoint`, for functions, Linen modules and NNX modules."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
from flax.core import lift

from qscale.numerics.quantizer import Quantizer
from qscale.ops import checkpoint as functional
from qscale.ops.arguments import Arguments
from qscale.transform.trees import from_nnx


def _call(
    function: Callable[..., Any], quantizer: Quantizer, original: Any, args: Any, kwargs: Any
) -> Any:
    """Calls `function`, which takes the arguments of the user's `original`."""
    given = Arguments.of(args, kwargs)
    first = given.first(original)
    if isinstance(given[first], Mapping) and "params" in given[first]:
        raise TypeError(
            "checkpoint rounds its function's first argument, so that must be the activation, "
            "not the variables: checkpoint(lambda x: model.apply(variables, x))."
        )
    return functional.call(lambda x: given.call(function, {first: x}), quantizer, given[first])


def _lifted(function: Callable[..., Any], quantizer: Quantizer, original: Any) -> Any:
    """`_call` for a function of a Flax scope."""

    def with_variables(
        make_scope: Any, repack: Any, variables: Any, rngs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        def pure(*args: Any, **kwargs: Any) -> Any:
            scope = make_scope(variables, rngs)
            return function(scope, *args, **kwargs), repack(scope)

        return _call(pure, quantizer, original, args, kwargs)

    return lift.pack(
        with_variables, (True,), (True,), (True,), name="checkpoint", enable_kwargs=True
    )


def checkpoint(fn: Any, quantizer: Quantizer | str = "int8") -> Any:
    """Like `jax.checkpoint`, but it keeps `fn`'s first argument as codes.

    Forward values, other arguments and parameters stay exact. The backward pass recomputes `fn`
    from the codes, so gradients carry their rounding. Python values among the other arguments stay
    static, with no `static_argnums`. If the first argument holds several float arrays, those that
    get no gradient, such as a mask, stay exact. Differentiating the codes again is a TypeError.

    Args:
        fn: A function; or a Linen module's class or method, for which this is `nn.remat`'s
            counterpart; or an NNX module, or a function that takes some, as for `nnx.remat`.
            Modules do not count as the first argument.
        quantizer: How to store the float arrays in the first argument, along their last axis.

    Returns:
        A function or class that is used as `fn` is.
    """
    quantizer = functional.checkpoint_quantizer(quantizer)
    if isinstance(fn, type) and issubclass(fn, nn.Module):
        return nn.transforms.lift_transform(_lifted, fn, quantizer, fn.__call__)
    if isinstance(fn, nn.Module | type) or not callable(fn):
        raise TypeError(
            f"checkpoint takes a function, a Linen module's class or an NNX module, got {fn!r}."
        )
    if from_nnx(fn, "Module"):
        return functools.partial(checkpoint(type(fn).__call__, quantizer), fn)

    @functools.wraps(fn)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if any(from_nnx(x, "Module", "Rngs") for x in (*args, *kwargs.values())):
            from qscale.layers.nnx_remat import call_checkpointed

            return call_checkpointed(fn, quantizer, args, kwargs)
        if args and isinstance(args[0], nn.Module):
            return nn.transforms.lift_transform(_lifted, fn, quantizer, fn)(*args, **kwargs)
        return _call(fn, quantizer, fn, args, kwargs)

    return checkpointed
