"""`quantize_model` for Linen: a subclass of the model, whose methods run the original's, rewritten."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import errors, traverse_util
from flax.core import lift
from flax.core.scope import in_filter

from qscale.transform.programs import PARAMS, Claims, Program, Variables, parameter_paths
from qscale.transform.rewriting import Call, call_quantized, new_cache
from qscale.transform.rules import Rules
from qscale.transform.stored import RUNNING
from qscale.transform.trees import Path, plain_path

_cache = new_cache()


def flat(variables: Any, keep_empty: bool = False) -> Variables:
    """Linen's nested variables, by key."""
    if not isinstance(variables, Mapping):
        raise TypeError(
            "A Linen model needs its variables, as in {'params': ...}, before its inputs. "
            f"Got {type(variables).__name__}."
        )
    found = traverse_util.flatten_dict(variables, keep_empty_nodes=keep_empty)
    return {key: {} if x is traverse_util.empty_node else x for key, x in found.items()}


def nested(variables: Variables) -> dict[str, Any]:
    """The inverse of `flat`."""
    return traverse_util.unflatten_dict(variables)


def _gives_variables(keywords: Mapping[str, Any]) -> bool:
    return keywords.get("mutable", False) is not False or bool(
        keywords.get("capture_intermediates")
    )


@dataclasses.dataclass(frozen=True)
class Apply(Program):
    """`module.apply`. Flax's logical axis rules are in it, since a trace depends on them."""

    module: nn.Module
    axis_rules: Any = dataclasses.field(default_factory=lambda: repr(nn.get_logical_axis_rules()))

    def run(self, variables: Variables, inputs: Any) -> tuple[Any, Variables]:
        args, keywords = inputs
        result: Any = self.module.apply(nested(variables), *args, **keywords)
        return (
            (result[0], flat(result[1], keep_empty=True))
            if _gives_variables(keywords)
            else (result, {})
        )


@dataclasses.dataclass(frozen=True)
class _Origin:
    """What a quantized class is made from."""

    base: type[nn.Module]
    rules: Rules


def _origin(module: Any) -> _Origin | None:
    return vars(type(module)).get("_qscale_origin")


def _base(module: nn.Module) -> type[nn.Module]:
    origin = _origin(module)
    return type(module) if origin is None else origin.base


def _as_class(module: nn.Module, cls: type[nn.Module]) -> Any:
    """The module as an instance of another class, with the same name, scope and identity."""
    twin = object.__new__(cls)
    vars(twin).update(vars(module))
    return twin


def _with_scales(
    changed: Variables,
    variables: Variables,
    program: Program,
    rules: Rules,
    is_mutable: Callable[[Any], bool],
) -> Variables:
    """All the variables of the mutable collections. The float model has not seen the scales."""
    scales = {
        key: variables[key]
        for key in Claims.make(program, rules, variables).scale_keys
        if is_mutable(key[0])
    }
    filled = {key[:length] for key in (*scales, *changed) for length in range(1, len(key))}
    return scales | {key: x for key, x in changed.items() if key not in filled}


def _apply(module: nn.Module, rules: Rules, given: Any, args: Any, keywords: dict[str, Any]) -> Any:
    variables, method = flat(given), keywords.get("method")
    mutable, rngs = keywords.get("mutable", False), keywords.get("rngs")
    if in_filter(mutable, PARAMS) and not any(key[0] == PARAMS for key in variables):
        return module.apply(given, *args, **keywords)  # This makes the parameters.
    is_main = not rules.prefix and getattr(method, "__name__", method) in (None, "__call__")
    call = Call(Apply(module), rules, in_filter(mutable, RUNNING), is_main)
    key = rngs.get(RUNNING) if isinstance(rngs, Mapping) and rules.is_random else None
    # A closure is a new function at each call, and may hold tracers.
    is_closure = (
        callable(method)
        and getattr(inspect.unwrap(method), "__closure__", None)
        and "self" not in inspect.signature(method).parameters
    )
    output, changed = call_quantized(
        call, variables, (args, keywords), key, None if is_closure else _cache
    )  # type: ignore[misc]
    if not _gives_variables(keywords):
        return output
    is_mutable = functools.partial(in_filter, mutable)
    return output, nested(_with_scales(changed, variables, call.program, rules, is_mutable))


@dataclasses.dataclass(frozen=True, eq=False)
class _Lifted(Program):
    """A method of a bound module. The variables of other modules that it holds follow a number."""

    run_on: Callable[[list[Any]], tuple[Any, Any]]
    prefixes: list[Path]

    def flatten(self, trees: Any) -> Variables:
        pairs = (
            (prefix, item)
            for prefix, tree in zip(self.prefixes, trees)
            for item in flat(tree).items()
        )
        return {(key[0], *prefix, *key[1:]): x for prefix, (key, x) in pairs}

    def unflatten(self, variables: Variables) -> tuple[Any, ...]:
        trees: list[Variables] = [{} for _ in self.prefixes]
        for (collection, *path), x in variables.items():
            prefix = tuple(path[:1]) if tuple(path[:1]) in self.prefixes else ()
            trees[self.prefixes.index(prefix)][collection, *path[len(prefix) :]] = x
        return tuple(map(nested, trees))

    def run(self, variables: Variables, inputs: Any) -> tuple[Any, Variables]:
        output, changed = self.run_on(self.unflatten(variables), inputs)
        return output, self.flatten(changed)


def _lift(function: Callable[..., Any], module: nn.Module, rules: Rules, is_main: bool) -> Any:
    """A Flax transform that runs a function of scopes, rewritten."""
    own = {id(x) for x in jax.tree.leaves(module.variables.get(PARAMS))}
    key = module.make_rng(RUNNING) if rules.is_random and module.has_rng(RUNNING) else None

    def rewritten(
        make_scope: Any, repack: Any, groups: Any, rngs: Any, *args: Any, **keywords: Any
    ) -> Any:
        def run_on(trees: Any, inputs: Any) -> tuple[Any, Any]:
            scope = make_scope((trees,), rngs)
            return function(scope, *inputs[0], **inputs[1]), repack(scope)[0]

        (trees,) = groups
        holds_own = [any(id(x) in own for x in jax.tree.leaves(tree.get(PARAMS))) for tree in trees]
        first = holds_own.index(True) if any(holds_own) else len(trees) - 1
        program = _Lifted(run_on, [() if i == first else (i,) for i in range(len(trees))])
        call = Call(program, rules, module.is_mutable_collection(RUNNING), is_main)
        output, changed = call_quantized(call, program.flatten(trees), (args, keywords), key, None)  # type: ignore[misc]
        return output, (program.unflatten(changed),)

    return lift.pack(rewritten, (True,), (True,), (True,), name="quantize", enable_kwargs=True)


def _call_bound(module: nn.Module, method: Callable[..., Any], args: Any, keywords: Any) -> Any:
    origin = _origin(module)
    assert origin is not None
    plain = _as_class(module, origin.base)
    is_main = not origin.rules.prefix and method.__name__ == "__call__"
    lifted = nn.transforms.lift_transform(_lift, method, module, origin.rules, is_main)
    return lifted(plain, *args, **keywords)


def _is_entry(module: Any, method: Callable[..., Any]) -> bool:
    """Whether this call of a method is the way into a quantized model."""
    is_bound = _origin(module) is not None and module.scope is not None
    return is_bound and method.__name__ != "setup" and not module.is_initializing()


def _call(
    module: Any, method: Callable[..., Any], args: Any, keywords: Any, plainly: Callable[[], Any]
) -> Any:
    if not _is_entry(module, method):
        return plainly()
    try:
        return _call_bound(module, method, args, keywords)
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
    return {
        name: _method(value)
        for name, value in members.items()
        if hasattr(value, "method_handler_wrapped")
        and inspect.isfunction(value)
        and name != "setup"
    }


def _hand_down(module: nn.Module, rules: Rules, name: str, value: Any) -> Any:
    """Gives the rules to submodules that are fetched from outside, as in `bound.encoder(x)`."""
    if name == "parent" or name.startswith("__") or name in vars(nn.Module):
        return value
    if not isinstance(value, nn.Module | tuple | list | Mapping):
        return value
    children = [x for x in jax.tree.leaves(value) if isinstance(x, nn.Module)]
    below = lambda child, path: _quantized_class(_Origin(_base(child), rules.below(path)))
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
def _quantized_class(origin: _Origin) -> type[nn.Module]:
    base: Any = origin.base
    rules = origin.rules

    def apply(self: nn.Module, variables: Any, *args: Any, **keywords: Any) -> Any:
        return _apply(_as_class(self, base), rules, variables, args, keywords)

    def init_with_output(self: nn.Module, *args: Any, **keywords: Any) -> Any:
        output, variables = _as_class(self, base).init_with_output(*args, **keywords)
        rules.check(parameter_paths(flat(variables)))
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

    added: Any = (
        apply,
        init_with_output,
        _call_wrapped_method,
        __getattribute__,
        __getattr__,
        __reduce__,
    )
    members = _methods(base) | {function.__name__: nn.nowrap(function) for function in added}
    members |= {"_qscale_origin": origin, "__module__": base.__module__, "__doc__": base.__doc__}
    # The same name, since Flax names a submodule, and so its variables, after its class.
    return type(base.__name__, (base,), members)


def quantize_linen(model: nn.Module, rules: Rules) -> nn.Module:
    """`model` under `rules`, which replace any that it had."""
    if model.parent is None:
        model = _as_class(model, _base(model)).clone()  # Flax would share variables with `model`.
    return _as_class(model, _quantized_class(_Origin(_base(model), rules)))
