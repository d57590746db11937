"""`checkpoint`, for functions and Linen modules."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
from flax.core import lift

from qscale.numerics.quantizer import Quantizer
from qscale.ops import checkpoint as functional


def _lifted(function: Callable[..., Any], quantizer: Quantizer) -> Callable[..., Any]:
    """`functional.checkpoint` for a function of a Flax scope."""

    def with_variables(
        make_scope: Any, repack: Any, variables: Any, rngs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        def pure(*args: Any, **kwargs: Any) -> Any:
            scope = make_scope(variables, rngs)
            return function(scope, *args, **kwargs), repack(scope)

        return functional.checkpoint(pure, quantizer)(*args, **kwargs)

    return lift.pack(with_variables, (True,), (True,), (True,), name="checkpoint")


def checkpoint(fn: Any, quantizer: Quantizer | str = "int8") -> Any:
    """Like `jax.checkpoint`, but it keeps `fn`'s first argument as codes.

    Forward values, other arguments and parameters stay exact. The backward pass recomputes `fn`
    from the codes, so gradients carry their rounding. Python values among the other arguments stay
    static, with no `static_argnums`.

    Args:
        fn: A function, or a Linen module class, for which this is `nn.remat`'s counterpart.
        quantizer: How to store the float arrays in the first argument, along their last axis.

    Returns:
        A function or class that is used as `fn` is.
    """
    if isinstance(fn, type) and issubclass(fn, nn.Module):
        quantizer = functional.checkpoint_quantizer(quantizer)
        return nn.transforms.lift_transform(_lifted, fn, quantizer)
    if isinstance(fn, nn.Module) or not callable(fn):
        raise TypeError(f"checkpoint takes a function or a Linen module's class, got {fn!r}.")
    return functional.checkpoint(fn, quantizer)
