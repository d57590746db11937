"""One view of Linen and NNX models: nested dicts of variables, and a pure function of them."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from qscale.layers.state import COLLECTION
from qscale.model.tags import tagged


def from_nnx(value: Any, *names: str) -> bool:
    """Whether `value` is of one of the named NNX classes, without importing NNX, which can fail."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, tuple(getattr(nnx, name) for name in names))


def is_nnx(model: Any) -> bool:
    """Whether `model` is an NNX model. Raises if it is no Linen model either."""
    if not isinstance(model, nn.Module) and not from_nnx(model, "Module"):
        got = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"model must be an instance of a Linen or NNX Module, got {got}.")
    return not isinstance(model, nn.Module)


def apply_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`apply`'s keywords, with a fixed key for stochastic rounding unless the user gave one."""
    rngs = keywords.get("rngs")
    streams = dict(rngs) if isinstance(rngs, Mapping) else {} if rngs is None else {"params": rngs}
    return {**keywords, "rngs": {COLLECTION: jax.random.key(0), **streams}}


def split_arrays(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The arrays in `tree`, and how to put others in their place. Flags stay Python values."""
    leaves, structure = jax.tree.flatten(tree)
    traced = [isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct) for x in leaves]
    static = [None if is_array else x for x, is_array in zip(leaves, traced)]

    def restore(arrays: list[Any]) -> Any:
        rest = iter(arrays)
        return jax.tree.unflatten(
            structure, [next(rest) if t else x for x, t in zip(static, traced)]
        )

    return [x for x, is_array in zip(leaves, traced) if is_array], restore


@dataclasses.dataclass(frozen=True)
class Program:
    """A model with its inputs.

    Attributes:
        variables: Nested dicts of arrays and `QArray`s, which Linen may have boxed.
        arrays: The arrays among the inputs.
        run: `run(variables, arrays)` is the model's output.
        rebuild: Gives variables the form that the user's had: for NNX, a new model.
    """

    variables: Any
    arrays: list[Any]
    run: Callable[[Any, list[Any]], Any]
    rebuild: Callable[[Any], Any]


def check_variables(variables: Any) -> None:
    """Raises unless `variables` could be a Linen model's."""
    if not isinstance(variables, Mapping):
        raise TypeError(
            "A Linen model needs its variables, as in {'params': ...}, before its inputs. "
            f"Got {type(variables).__name__}."
        )


def make_program(model: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Program:
    """`arguments` are the inputs, which for Linen follow the variables."""
    if is_nnx(model):
        from qscale.model import nnx

        return nnx.make_program(model, arguments, keywords)
    variables = arguments[0] if arguments else None
    check_variables(variables)
    arrays, restore = split_arrays(arguments[1:])
    # The tools keep no result, so batch statistics may move.
    keywords = {"mutable": nn.DenyList("params"), **apply_keywords(keywords)}

    def run(variables: Any, arrays: list[Any]) -> Any:
        result = model.apply(tagged(variables), *restore(arrays), **keywords)
        return result if keywords["mutable"] is False else result[0]

    return Program(variables, arrays, run, lambda variables: variables)
