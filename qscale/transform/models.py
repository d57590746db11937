"""`quantize_model`, and the one way in which the tools open any model."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import flax.linen as nn
from flax import errors

from qscale.numerics.quantizer import Quantizer
from qscale.ops.config import ConfigLike
from qscale.transform.adapters import linen, linen_calls
from qscale.transform.adapters.functions import Function
from qscale.transform.programs import PARAMS, Program, Variables
from qscale.transform.rules import Rules
from qscale.transform.tracing import Traced
from qscale.transform.trees import from_nnx

M = TypeVar("M")

OBSERVING = Rules(None)
"""Rules that find every parameter, and leave it to the model how each is quantized."""


_WANTS_TO_WRITE = (
    errors.ModifyScopeVariableError,
    errors.ScopeCollectionNotFound,
    errors.ScopeVariableNotFoundError,
)


def _refuse(model: Any, choices: str) -> TypeError:
    got = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
    return TypeError(f"model must be an instance of a Linen or NNX Module{choices}, got {got}.")


def quantize_model(
    model: M,
    config: ConfigLike,
    *,
    overrides: Mapping[str, ConfigLike] | None = None,
    attention: Quantizer | str | None = None,
    axis_name: Any = None,
    implementation: str = "auto",
    rngs: Any = None,
) -> M:
    """A copy of a Linen or NNX model in which each product that reads a parameter is quantized.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, qscale
    >>> model, x = qscale.quantize_model(nn.Dense(4), "w4a8"), jnp.ones((3, 8))
    >>> model.apply(model.init(jax.random.key(0), x), x).shape
    (3, 4)

    Args:
        model: The model. It stays as it is.
        config: For every kernel that no override covers, but for tables. It replaces the config of
            layers that are qscale's already.
        overrides: Configs by glob pattern over the "/"-joined paths of modules or parameters, such
            as `{"head": None}`. `*` crosses "/", a pattern covers all that is below it, and the
            first match counts. One that matches nothing is an error: for Linen, in `init` and
            `apply`.
        attention: A quantizer or a format's name for attention's two products.
        axis_name: The devices' axis under `pmap` or `shard_map`.
        implementation: "auto", "xla", "pallas" or "interpret".
        rngs: For NNX, the `nnx.Rngs` that seeds stochastic rounding and noise. By default, seed 0.

    Returns:
        An instance of a subclass of the model's class, with the original's variables.
    """
    rules = Rules.make(config, overrides, implementation, axis_name, attention)
    if from_nnx(model, "Module"):
        from qscale.transform.adapters.nnx import quantize_nnx

        return quantize_nnx(model, rules, rngs)
    if not isinstance(model, nn.Module):
        raise _refuse(model, " (quantize_fn takes a function)")
    if rngs is not None:
        raise ValueError("rngs is for NNX. Give a Linen model apply(..., rngs={'quant': key}).")
    return linen.quantize_linen(model, rules)  # type: ignore[return-value]


@dataclasses.dataclass(frozen=True)
class OpenModel:
    """A model with its variables, as a tool has been given them.

    Attributes:
        program: The model's call, with whatever it quantizes.
        variables: Its variables.
        parameters: The user's own tree of the trainable ones.
        rebuild: Gives the user's variables with some changed or added. For NNX, it takes the model
            to change in place too, and by default changes a clone.
    """

    program: Program
    variables: Variables
    parameters: Any
    rebuild: Callable[..., Any]

    def trace(self, inputs: Any, measures_scales: bool = False) -> tuple[Traced, Any]:
        """Traces the model on (args, keywords), and gives the inputs to run that on."""
        trace = functools.partial(Traced, self.program, OBSERVING, self.variables)
        try:
            return trace(inputs, measures_scales), inputs
        except _WANTS_TO_WRITE:
            if not isinstance(self.program, linen_calls.Apply) or "mutable" in inputs[1]:
                raise
        # The tools keep no result, so batch statistics and caches may move.
        inputs = inputs[0], inputs[1] | {"mutable": nn.DenyList(PARAMS)}
        return trace(inputs, measures_scales), inputs


def _merged(tree: Mapping[Any, Any], changes: Mapping[Any, Any]) -> Any:
    """Nested mappings with some leaves changed or added. Each keeps its class."""
    deeper = lambda key, value: isinstance(value, Mapping) and key in tree
    changed = {k: _merged(tree[k], x) if deeper(k, x) else x for k, x in changes.items()}
    return type(tree)({**tree, **changed})  # type: ignore[call-arg]


def _call_named(method: Any, model: Any, /, *args: Any, **keywords: Any) -> Any:
    if isinstance(method, str):
        return getattr(model, method)(*args, **keywords)
    return method(model, *args, **keywords)


def open_nnx(model: Any, method: Any) -> OpenModel:
    """An NNX model, to be called by the name of a method or by a function of it."""
    from flax import nnx

    from qscale.transform.adapters.nnx_calls import ModuleCall
    from qscale.transform.adapters.nnx_state import assign

    def rebuild(changes: Variables, target: Any = None) -> Any:
        target = nnx.clone(model) if target is None else target
        assign(target, {key[1:]: value for key, value in changes.items()})
        return target

    program, variables = ModuleCall.split(
        functools.partial(_call_named, method), (model,), is_plain=False
    )
    return OpenModel(program, variables, nnx.state(model, nnx.Param), rebuild)


def open_function(function: Callable[..., Any], params: Any) -> OpenModel:
    """A function, and its first argument."""
    program, variables = Function.split(function, params)
    return OpenModel(program, variables, params, lambda changes: program.merge(variables | changes))


def open_model(
    model: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> tuple[OpenModel, Any]:
    """A tool's model, and its inputs as (args, keywords).

    Args:
        model: A Linen or NNX module, or a function.
        arguments: The inputs. Unless the model is NNX's, its variables come first.
        keywords: For `apply`, the function, or the NNX model's call, whose `method` it may name.
    """
    keywords = dict(keywords)
    if from_nnx(model, "Module"):
        return open_nnx(model, keywords.pop("method", None) or "__call__"), (arguments, keywords)
    if isinstance(model, type) or not (callable(model) or isinstance(model, nn.Module)):
        raise _refuse(model, ", or a function")
    given: Any = arguments[0] if arguments else None
    inputs = arguments[1:], keywords
    if not isinstance(model, nn.Module):
        return open_function(model, given), inputs
    variables = linen_calls.flat(given)
    rebuild = lambda changes: _merged(given, linen_calls.nested(changes))
    return OpenModel(linen_calls.Apply(model), variables, given.get(PARAMS, {}), rebuild), inputs
