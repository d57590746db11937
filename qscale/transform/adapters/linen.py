"""`quantize_model` for Linen: a subclass of the model, whose methods run the original rewritten."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import errors

from qscale.transform.adapters import linen_calls
from qscale.transform.programs import parameter_paths
from qscale.transform.rules import Rules
from qscale.transform.trees import plain_path


@dataclasses.dataclass(frozen=True)
class _Lineage:
    """What a quantized class is made from."""

    base: type[nn.Module]
    rules: Rules


def _lineage(module: Any) -> _Lineage | None:
    return vars(type(module)).get("_qscale_lineage")


def _base(module: nn.Module) -> type[nn.Module]:
    lineage = _lineage(module)
    return type(module) if lineage is None else lineage.base


def _as_class(module: nn.Module, cls: type[nn.Module]) -> Any:
    """The module as an instance of another class, with the same name, scope and identity."""
    copy = object.__new__(cls)
    vars(copy).update(vars(module))
    return copy


def _call(
    module: Any, method: Callable[..., Any], args: Any, keywords: Any, plainly: Callable[[], Any]
) -> Any:
    """Runs a method rewritten, if this call is the way into a quantized model."""
    lineage = _lineage(module)
    if (
        lineage is None
        or module.scope is None
        or method.__name__ == "setup"
        or module.is_initializing()
    ):
        return plainly()
    try:
        plain = _as_class(module, lineage.base)
        return linen_calls.call_bound(plain, lineage.rules, method, args, keywords)
    except errors.TransformedMethodReturnValueError:
        return plainly()  # It only fetches a submodule, which has the rules itself.


def _method(method: Callable[..., Any]) -> Callable[..., Any]:
    @nn.nowrap
    @functools.wraps(method)
    def wrapped(self: nn.Module, *args: Any, **keywords: Any) -> Any:
        return _call(self, method, args, keywords, lambda: method(self, *args, **keywords))

    return wrapped


def _methods(base: type[nn.Module]) -> dict[str, Any]:
    """The model's own methods, each of which may be the way in."""
    owners = (cls for cls in reversed(base.__mro__) if cls not in nn.Module.__mro__)
    members = {name: value for cls in owners for name, value in vars(cls).items()}
    functions = {name: x for name, x in members.items() if inspect.isfunction(x)}
    # Flax marks those that it takes for methods of the module, as it does not `nowrap` helpers.
    return {n: _method(x) for n, x in functions.items() if hasattr(x, "method_handler_wrapped")}


def _hand_down(module: nn.Module, rules: Rules, name: str, value: Any) -> Any:
    """Gives the rules to submodules that are fetched from outside, as in `bound.encoder(x)`."""
    if name == "parent" or name.startswith("__") or name in vars(nn.Module):
        return value
    if not isinstance(value, nn.Module | tuple | list | Mapping):
        return value
    children = [x for x in jax.tree.leaves(value) if isinstance(x, nn.Module)]
    below = lambda child, path: _quantized_class(_Lineage(_base(child), rules.below(path)))
    if children and module.scope is None:

        def adopted(keys: Any, x: Any) -> Any:
            own_name = "_".join(map(str, (name, *plain_path(keys))))  # As Flax will name it.
            is_child = isinstance(x, nn.Module) and x.scope is None
            return _as_class(x, below(x, (own_name,))) if is_child else x

        return jax.tree.map_with_path(adopted, value)
    for child in children:
        if child.scope and child.path[: len(module.path)] == module.path:
            object.__setattr__(child, "__class__", below(child, child.path[len(module.path) :]))
    return value


@functools.cache
def _quantized_class(lineage: _Lineage) -> type[nn.Module]:
    base: Any = lineage.base
    rules = lineage.rules

    def apply(self: nn.Module, variables: Any, *args: Any, **keywords: Any) -> Any:
        return linen_calls.apply(_as_class(self, base), rules, variables, args, keywords)

    def init_with_output(self: nn.Module, *args: Any, **keywords: Any) -> Any:
        output, variables = _as_class(self, base).init_with_output(*args, **keywords)
        rules.check(parameter_paths(linen_calls.flat(variables)))
        return output, variables

    # `nn.apply(Model.encode, model)` runs the float class's function, which no override can reach
    # but this one, through which Flax sends every method.
    def _call_wrapped_method(self: nn.Module, method: Any, args: Any, keywords: Any) -> Any:
        plainly = lambda: base._call_wrapped_method(self, method, args, keywords)
        return _call(self, method, args, keywords, plainly)

    def __getattribute__(self: nn.Module, name: str) -> Any:
        return _hand_down(self, rules, name, base.__getattribute__(self, name))

    def __getattr__(self: nn.Module, name: str) -> Any:
        return _hand_down(self, rules, name, base.__getattr__(self, name))

    def __reduce__(self: nn.Module) -> Any:
        return quantize_linen, (_as_class(self, base), rules)

    ways_in = apply, init_with_output, _call_wrapped_method
    added: Any = (*ways_in, __getattribute__, __getattr__, __reduce__)
    members = _methods(base) | {function.__name__: nn.nowrap(function) for function in added}
    members |= {"_qscale_lineage": lineage, "__module__": base.__module__, "__doc__": base.__doc__}
    # The same name, since Flax names a submodule, and so its variables, after its class.
    return type(base.__name__, (base,), members)


def quantize_linen(model: nn.Module, rules: Rules) -> nn.Module:
    """`model` under `rules`, which replace any that it had."""
    if model.parent is None:
        model = _as_class(model, _base(model)).clone()
    return _as_class(model, _quantized_class(_Lineage(_base(model), rules)))
