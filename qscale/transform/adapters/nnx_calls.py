"""A method of an NNX model as a program. Import it only once a model is known to be NNX's."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx
from jax import Array

from qscale.ops.notes import Claim
from qscale.transform.adapters.nnx_state import (
    STREAM,
    VARIABLE_TYPES,
    claim_of_owner,
    draw_key,
    node_at,
    scale_key,
    set_value,
    value_of,
)
from qscale.transform.programs import Key, Program, Variables
from qscale.transform.rewriting import DECLINED, Invocation, call_quantized, new_cache
from qscale.transform.rules import Rules
from qscale.transform.stored import RUNNING
from qscale.transform.trees import Path, is_array

_STATE = "state"
_cache = new_cache()


def _key(path: Path, variable: Any) -> Key:
    """The key of a variable of the model, which is node 0, or of another node."""
    types = (name for name, cls in VARIABLE_TYPES.items() if isinstance(variable, cls))
    collection = next(types, None) if path[0] == 0 else None
    return (collection, *path[1:]) if collection else (_STATE, *path)


def _path(key: Key) -> Path:
    return key[1:] if key[0] == _STATE else (0, *key[1:])


def _shell(variable: Any) -> Any:
    """A variable's structure as a pytree, with its whole value as the one leaf."""
    is_value = lambda x: x is not variable or not isinstance(variable, nnx.Variable)
    return jax.tree.structure(variable, is_value)


def _by_key(state: Any) -> dict[Key, Any]:
    return {_key(path, variable): variable for path, variable in state}


@dataclasses.dataclass(frozen=True)
class _Node:
    """Stands for an NNX object among the inputs."""

    number: int


def _is_node(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


@dataclasses.dataclass(frozen=True)
class ModuleCall(Program):
    """A function of an NNX model. It gives its output, and the graph if it has changed that.

    Attributes:
        function: `function(model, *args, **keywords)`.
        graph: That of the model and the NNX objects among the inputs.
        shells: Each variable's key, and its structure as a pytree around its value.
        adapters: The paths of LoRA parameters.
        is_plain: Whether it runs the model without the rules that its modules have.
    """

    function: Callable[..., Any]
    graph: Any
    shells: tuple[tuple[Key, Any], ...]
    adapters: frozenset[Path]
    is_plain: bool

    @classmethod
    def split(
        cls, function: Callable[..., Any], nodes: tuple[Any, ...], is_plain: bool
    ) -> tuple["ModuleCall", Variables]:
        """The program for a model and other nodes, and the values of their variables."""
        graph, state = nnx.flatten(nodes)
        found = _by_key(state)
        shells = tuple((key, _shell(variable)) for key, variable in found.items())
        adapters = frozenset(k[1:] for k, v in found.items() if isinstance(v, nnx.LoRAParam))
        values = {key: value_of(variable) for key, variable in found.items()}
        return cls(function, graph, shells, adapters, is_plain), values

    def _unflatten(self, variables: Variables) -> Any:
        return nnx.unflatten(self.graph, [x.unflatten([variables.get(k)]) for k, x in self.shells])

    def _merge(self, variables: Variables) -> tuple[Any, ...]:
        """New nodes with these variables. Those that are missing are stored scales."""
        nodes = self._unflatten(variables)
        for key, _ in self.shells:
            if key not in variables:
                delattr(node_at(nodes[0], key[1:-1]), key[-1])  # type: ignore[arg-type]
        if self.is_plain:
            for _, module in list(nnx.iter_modules(nodes[0])):
                _make_plain(module)
        return nodes

    def run(self, variables: Variables, inputs: Any) -> tuple[Any, Variables]:
        nodes = self._merge(variables)
        restored = lambda x: nodes[x.number] if isinstance(x, _Node) else x
        args, keywords = jax.tree.map(restored, inputs)
        before, _ = nnx.flatten(nodes)
        output = self.function(nodes[0], *args, **keywords)
        graph, state = nnx.flatten(nodes)
        changed = {key: value_of(x) for key, x in _by_key(state).items() if key in variables}
        return (output, None if graph == before else (graph, state.leaves)), changed

    def scale_key(self, path: Path, collection: str, role: str, entry: str) -> Key:
        return scale_key(path, collection, role, entry)

    @functools.cached_property
    def _model(self) -> Any:
        """The model's modules, with no values."""
        return self._unflatten({})[0]

    def claim(self, rules: Rules, path: Path) -> Claim:
        # A module that was put in after `quantize_model` keeps its own rules, or its floats.
        is_models = self.is_plain and not rules.is_layer
        claim = claim_of_owner(self._model, path) if is_models else rules.claim(path)
        return dataclasses.replace(claim, path=path, adapter=path in self.adapters)


def base_class(module: Any) -> type:
    """The class that a module had before `quantize_model`."""
    return vars(type(module)).get("_qscale_base", type(module))


def _make_plain(module: Any) -> None:
    """Takes all that is qscale's off a copy, which the model's own transforms might trip over."""
    object.__setattr__(module, "__class__", base_class(module))
    vars(module).pop("quant_rules", None)
    if vars(module).get(STREAM) is not None:
        setattr(module, STREAM, None)


def _is_equal(a: Any, b: Any) -> bool:
    """Whether two attributes are the same, but for the values of their arrays."""
    if _is_node(a) and _is_node(b):
        return True  # What is in a module is compared in its turn.
    (first, structure), (second, other) = jax.tree.flatten(a), jax.tree.flatten(b)
    static = lambda leaves: [x for x in leaves if not is_array(x)]
    return (structure, static(first)) == (other, static(second))


def _adopt(nodes: tuple[Any, ...], copies: tuple[Any, ...]) -> None:
    """Gives the nodes the attributes that a method has set on their copies, as `sow` does."""
    originals = dict(nnx.iter_graph(nodes))
    for path, copy in list(nnx.iter_graph(copies)):
        if not isinstance(module := originals.get(path), nnx.Module):
            continue
        for name, value in vars(copy).items():
            is_internal = name == STREAM or name.startswith("_pytree__")
            if is_internal or (name in vars(module) and _is_equal(vars(module)[name], value)):
                continue
            holds_data = any(map(nnx.is_data, jax.tree.leaves(value)))
            setattr(module, name, nnx.data(value) if holds_data else value)


def call_method(
    model: Any,
    rules: Rules,
    method: Callable[..., Any],
    args: tuple[Any, ...],
    keywords: Mapping[str, Any],
    key: Array | None = None,
) -> Any:
    """`method(model, *args, **keywords)`, quantized. `key` replaces one from its streams."""
    nodes = [model]

    def numbered(x: Any) -> Any:
        if not _is_node(x):
            return x
        nodes.append(x)
        return _Node(len(nodes) - 1)

    inputs = jax.tree.map(numbered, (args, dict(keywords)), is_leaf=_is_node)
    key = draw_key(model, rules) if key is None else key
    program, variables = ModuleCall.split(method, tuple(nodes), is_plain=True)
    owners = {key: node_at(model, key[1:-1]) for key in variables if key[0] == RUNNING}
    frozen = {key for key, owner in owners.items() if getattr(owner, "use_running_average", False)}
    is_main = method.__name__ == "__call__" and not rules.prefix and not rules.is_layer
    updates_scales, may_decline = len(frozen) < len(owners), not rules.is_layer
    invocation = Invocation(program, rules, updates_scales, is_main, may_decline)
    result, changed = call_quantized(invocation, variables, inputs, key, _cache)
    if result is DECLINED:  # It has nothing to quantize, as `init_cache` has not.
        return method(model, *args, **keywords)
    output, restructured = result
    for name, value in changed.items():
        if value is not variables[name] and name not in frozen:
            set_value(tuple(nodes), _path(name), value)
    if restructured:
        _adopt(tuple(nodes), nnx.unflatten(*restructured))
    return output
