"""`quantize_model` for Linen: a subclass of the model whose methods put its rules in force."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import traverse_util

from qscale.layers.linen import imposed
from qscale.model.interception import Frame, imposing
from qscale.model.rules import Path, Rules
from qscale.model.tags import tagged, untagged


@dataclasses.dataclass(frozen=True)
class _Plan:
    """What a quantized class is made from. `prefix` is its place in the model with the rules."""

    base: type[nn.Module]
    rules: Rules
    prefix: Path = ()

    def frame(self, path: Path) -> Frame:
        depth = len(path) - len(self.prefix)
        if depth >= 0 and path[depth:] == self.prefix:
            return Frame(self.rules, self.base, path[:depth])
        return Frame(self.rules, self.base, path, self.prefix)

    def tag(self, variables: Any) -> Any:
        return tagged(variables, lambda path: self.rules.override(self.prefix + path[1:]))

    def check(self, variables: Any) -> None:
        params = variables.get("params") if isinstance(variables, Mapping) else None
        if self.rules.overrides and not self.prefix and params:
            self.rules.check(path[:-1] for path in traverse_util.flatten_dict(params))


def _in_force(module: nn.Module) -> bool:
    """Whether a model around this one, or this one, has put its rules in force. Those stand."""
    return imposed.value is not None and imposed.value.covers(module.path)


def _method(plan: _Plan, method: Callable[..., Any]) -> Callable[..., Any]:
    @nn.nowrap
    @functools.wraps(method)
    def wrapped(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self.scope is None or _in_force(self):
            return method(self, *args, **kwargs)
        run = method
        if plan.rules.overrides and not self.is_initializing():
            plan.check(self.variables)
            if method.__name__ != "setup" and not hasattr(method, "nowrap"):
                # The variables are an outer model's, or were bound, so only a lift can tag them.
                mutable = self.is_mutable_collection("params")
                run = nn.map_variables(method, "params", plan.tag, untagged, mutable=mutable)
        with imposing(plan.frame(self.path)):
            return run(self, *args, **kwargs)

    return wrapped


def _hand_down(plan: _Plan, module: nn.Module, name: str, value: Any) -> Any:
    """Gives the rules to submodules that are fetched from outside, as in `bound.encoder(x)`."""
    if name == "parent" or name.startswith("__") or name in vars(nn.Module):
        return value
    if not isinstance(value, nn.Module | tuple | list | Mapping):
        return value
    if module.scope is None or _in_force(module):
        return value
    path = module.path
    for child in jax.tree.leaves(value):
        if isinstance(child, nn.Module) and child.scope and child.path[: len(path)] == path:
            below = _Plan(_base(child), plan.rules, plan.prefix + child.path[len(path) :])
            object.__setattr__(child, "__class__", _quantized_class(below))
    return value


def _methods(plan: _Plan) -> dict[str, Any]:
    """The model's own methods, each of which may be the way in."""
    owners = (cls for cls in reversed(plan.base.__mro__) if cls not in nn.Module.__mro__)
    members = {name: value for cls in owners for name, value in vars(cls).items()}
    return {
        name: _method(plan, value)
        for name, value in members.items()
        if inspect.isfunction(value)
        and name not in plan.base.__dataclass_fields__
        and (name == "__call__" or not name.startswith("__"))
    }


@functools.cache
def _quantized_class(plan: _Plan) -> type[nn.Module]:
    base: Any = plan.base

    # `method=` may be any function, so the rules are put in force around all of `apply`.
    def apply(self: nn.Module, variables: Any, *args: Any, **kwargs: Any) -> Any:
        plan.check(variables)
        if not plan.rules.overrides:
            with imposing(plan.frame(())):
                return base.apply(self, variables, *args, **kwargs)
        with imposing(plan.frame(())):
            result = base.apply(self, plan.tag(variables), *args, **kwargs)
        return result if kwargs.get("mutable", False) is False else (result[0], untagged(result[1]))

    def init_with_output(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with imposing(plan.frame(())):
            output, variables = base.init_with_output(self, *args, **kwargs)
        plan.check(variables)
        return output, variables

    def __getattribute__(self: nn.Module, name: str) -> Any:
        return _hand_down(plan, self, name, base.__getattribute__(self, name))

    def __getattr__(self: nn.Module, name: str) -> Any:
        return _hand_down(plan, self, name, base.__getattr__(self, name))

    def __reduce__(self: nn.Module) -> Any:
        return _instance, (plan, _fields(self))

    added: Any = apply, init_with_output, __getattribute__, __getattr__, __reduce__
    members = _methods(plan) | {function.__name__: nn.nowrap(function) for function in added}
    members |= {"_qscale_plan": plan, "__module__": base.__module__, "__doc__": base.__doc__}
    # The same name, since Flax names a submodule, and so its variables, after its class.
    return type(base.__name__, (base,), members)


def _base(model: nn.Module) -> type[nn.Module]:
    plan = vars(type(model)).get("_qscale_plan")
    return type(model) if plan is None else plan.base


def _fields(model: nn.Module) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(model) if field.init)
    return {name: getattr(model, name) for name in names if name != "parent"}


def _instance(plan: _Plan, fields: dict[str, Any]) -> nn.Module:
    return _quantized_class(plan)(**fields, parent=None)


def quantize_linen(model: nn.Module, rules: Rules) -> nn.Module:
    """`model` under `rules`, which replace any that it had."""
    plan = _Plan(_base(model), rules)
    if model.parent is None:
        return _instance(plan, _fields(model))
    # It is bound, or another module is making it and has given it a name, which only one may have.
    twin = object.__new__(_quantized_class(plan))
    vars(twin).update(vars(model))
    return twin
