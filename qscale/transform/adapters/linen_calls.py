"""A Linen model's calls as programs: its `apply`, and a method of a bound module."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import traverse_util
from flax.core import lift
from flax.core.scope import in_filter

from qscale import compat
from qscale.transform.programs import PARAMS, Claims, Program, Variables
from qscale.transform.rewriting import Invocation, call_quantized, new_cache
from qscale.transform.rules import Rules
from qscale.transform.stored import RUNNING
from qscale.transform.trees import Path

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
    is_mutable = keywords.get("mutable", False) is not False
    return is_mutable or bool(keywords.get("capture_intermediates"))


@dataclasses.dataclass(frozen=True)
class Apply(Program):
    """`module.apply`. Flax's logical axis rules are in it, since a trace depends on them."""

    module: nn.Module
    axis_rules: Any = dataclasses.field(default_factory=lambda: repr(nn.get_logical_axis_rules()))

    def run(self, variables: Variables, inputs: Any) -> tuple[Any, Variables]:
        args, keywords = inputs
        result: Any = self.module.apply(nested(variables), *args, **keywords)
        if not _gives_variables(keywords):
            return result, {}
        return result[0], flat(result[1], keep_empty=True)


def _with_scales(changed: Variables, scales: Variables) -> Variables:
    """The variables of the mutable collections, with the scales that the model has not seen."""
    branches = {key[:length] for key in (*scales, *changed) for length in range(1, len(key))}
    return scales | {key: x for key, x in changed.items() if key not in branches}


def _can_reuse_trace(module: nn.Module, method: Any) -> bool:
    """A function from outside the model may hold tracers, or read globals that change."""
    is_own = not callable(method) or getattr(method, "__name__", "") in dir(type(module))
    return is_own and not compat.flax_has_interceptors()


def apply(module: nn.Module, rules: Rules, given: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """`module.apply(given, *args, **keywords)`, under `rules`."""
    variables, method = flat(given), keywords.get("method")
    is_mutable = functools.partial(in_filter, keywords.get("mutable", False))
    if is_mutable(PARAMS) and not any(key[0] == PARAMS for key in variables):
        return module.apply(given, *args, **keywords)  # This makes the parameters.
    is_main = not rules.prefix and getattr(method, "__name__", method) in (None, "__call__")
    invocation = Invocation(Apply(module), rules, is_mutable(RUNNING), is_main)
    rngs, cache = keywords.get("rngs"), _cache if _can_reuse_trace(module, method) else None
    key = rngs.get(RUNNING) if isinstance(rngs, Mapping) and rules.is_random else None
    output, changed = call_quantized(invocation, variables, (args, keywords), key, cache)
    if not _gives_variables(keywords):
        return output
    scale_keys = Claims.make(invocation.program, rules, variables).scale_keys
    scales = {name: variables[name] for name in scale_keys if is_mutable(str(name[0]))}
    return output, nested(_with_scales(changed, scales))


@dataclasses.dataclass(frozen=True, eq=False)
class _Lifted(Program):
    """A method of a bound module, which may hold modules that are bound elsewhere.

    Attributes:
        run_on: The output and the changed trees, given a tree of variables for each scope.
        prefixes: What the paths in each scope start with: a number, unless it is the module's own.
    """

    run_on: Callable[[Any, Any], tuple[Any, Any]]
    prefixes: list[Path]

    def flatten(self, trees: Any) -> Variables:
        """The variables in a tree for each scope."""
        variables: Variables = {}
        for prefix, tree in zip(self.prefixes, trees):
            variables |= {(key[0], *prefix, *key[1:]): x for key, x in flat(tree).items()}
        return variables

    def unflatten(self, variables: Variables) -> tuple[Any, ...]:
        """The inverse of `flatten`."""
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
        call = Invocation(program, rules, module.is_mutable_collection(RUNNING), is_main)
        output, changed = call_quantized(call, program.flatten(trees), (args, keywords), key, None)
        return output, (program.unflatten(changed),)

    return lift.pack(rewritten, (True,), (True,), (True,), name="quantize", enable_kwargs=True)


def call_bound(
    module: nn.Module, rules: Rules, method: Callable[..., Any], args: Any, keywords: Any
) -> Any:
    """A method of a bound module, under `rules`. It is traced at each call."""
    is_main = not rules.prefix and method.__name__ == "__call__"
    lifted = nn.transforms.lift_transform(_lift, method, module, rules, is_main)
    return lifted(module, *args, **keywords)
