"""NNX models as programs. Import it only once a model is known to be NNX's."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import errors, nnx, traverse_util
from jax import Array

from qscale.numerics.qarray import QArray
from qscale.numerics.random import text_salt
from qscale.ops.config import FORWARD_ROLES, Role
from qscale.transform import stored
from qscale.transform.programs import PARAMS, Key, Program, Variables
from qscale.transform.rewriting import Call, call_quantized, new_cache
from qscale.transform.rules import Rules
from qscale.transform.stored import RUNNING
from qscale.transform.trees import Path, joined

STREAM = "quant_rngs"
_STATE = "state"
_cache = new_cache()


class QuantState(nnx.Variable):
    """A running scale, such as `Ema`'s. Learned scales are `nnx.Param`s."""


_VARIABLE_TYPES = {RUNNING: QuantState, PARAMS: nnx.Param}


def _value(variable: Any) -> Any:
    return variable.get_raw_value() if isinstance(variable, nnx.Variable) else variable


def node_at(root: Any, path: Path) -> Any:
    """The module, container or variable at a path."""

    def child(node: Any, key: Any) -> Any:
        return node[key] if isinstance(key, int) or isinstance(node, dict) else getattr(node, key)

    return functools.reduce(child, path, root)


def _key(path: Path, variable: Any) -> Key:
    """The key of a variable of the model, which is node 0, or of another node."""
    types = (name for name, cls in _VARIABLE_TYPES.items() if isinstance(variable, cls))
    collection = next(types, None) if path[0] == 0 else None
    return (collection, *path[1:]) if collection else (_STATE, *path)


def _path(key: Key) -> Path:
    return key[1:] if key[0] == _STATE else (0, *key[1:])


def _by_key(state: Any) -> dict[Key, Any]:
    return {_key(path, variable): variable for path, variable in nnx.to_flat_state(state)}


@dataclasses.dataclass(frozen=True)
class _Node:
    """Stands for an NNX object among the inputs."""

    number: int


def _is_node(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


@dataclasses.dataclass(frozen=True)
class Method(Program):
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
    ) -> tuple["Method", Variables]:
        """The program for a model and other nodes, and the values of their variables."""
        graph, state = nnx.split(nodes)
        found = _by_key(state)
        shell = lambda v: jax.tree.structure(
            v, lambda x: x is not v or not isinstance(v, nnx.Variable)
        )
        shells = tuple((key, shell(variable)) for key, variable in found.items())
        adapters = frozenset(k[1:] for k, v in found.items() if isinstance(v, nnx.LoRAParam))
        values = {key: _value(variable) for key, variable in found.items()}
        return cls(function, graph, shells, adapters, is_plain), values

    def _merge(self, variables: Variables) -> tuple[Any, ...]:
        """New nodes with these variables. Those that are missing are stored scales."""
        flat = ((_path(key), shell.unflatten([variables.get(key)])) for key, shell in self.shells)
        nodes = nnx.merge(self.graph, nnx.from_flat_state(flat))
        for key, _ in self.shells:
            if key not in variables:
                delattr(node_at(nodes[0], key[1:-1]), key[-1])  # type: ignore[arg-type]
        if self.is_plain:
            for _, module in list(nnx.iter_modules(nodes[0])):
                _make_plain(module)
        return nodes

    def run(self, variables: Variables, inputs: Any) -> tuple[Any, Variables]:
        nodes = self._merge(variables)
        args, keywords = jax.tree.map(
            lambda x: nodes[x.number] if isinstance(x, _Node) else x, inputs
        )
        before = nnx.graphdef(nodes)
        output = self.function(nodes[0], *args, **keywords)
        graph, state = nnx.split(nodes)
        changed = {key: _value(x) for key, x in _by_key(state).items() if key in variables}
        return (output, None if graph == before else (graph, state)), changed

    def scale_key(self, path: Path, collection: str, role: str, entry: str) -> Key:
        return _scale_key(path, collection, role, entry)

    def is_adapter(self, path: Path) -> bool:
        return path in self.adapters


def _scale_key(path: Path, collection: str, role: str, entry: str) -> Key:
    """A list has no attributes, so the scales of its items lie beside it."""
    depth = max(i for i, part in enumerate(path) if not isinstance(part, int) or not i)
    name = "_".join(map(str, path[depth:]))
    return (collection, *path[:depth], stored.scale_name(name, role, entry))


def _set(root: Any, path: Path, value: Any) -> None:
    if isinstance(variable := node_at(root, path), nnx.Variable):
        variable.set_raw_value(value)
    else:
        nnx.update(root, traverse_util.unflatten_dict({path: value}))


def _adopt(nodes: tuple[Any, ...], changed: tuple[Any, ...]) -> None:
    """Gives the nodes the attributes that a method has added to their copies, or set, as `sow` does."""
    own = dict(nnx.iter_graph(nodes))
    for path, copy in list(nnx.iter_graph(changed)):
        if not isinstance(node := own.get(path), nnx.Module):
            continue
        for name, value in vars(copy).items():
            old = vars(node).get(name)
            is_kept = (
                name == STREAM
                or name.startswith("_pytree__")
                or (_is_node(old) and _is_node(value))
            )
            if not is_kept and (name not in vars(node) or not _is_equal(old, value)):
                setattr(
                    node,
                    name,
                    nnx.data(value) if any(map(nnx.is_data, jax.tree.leaves(value))) else value,
                )


def _is_equal(a: Any, b: Any) -> bool:
    """Whether two attributes are the same, but for the values of their arrays."""
    leaves = lambda tree: [x for x in jax.tree.leaves(tree) if not hasattr(x, "shape")]
    return jax.tree.structure(a) == jax.tree.structure(b) and leaves(a) == leaves(b)


def _streams(model: Any) -> Iterator[Any]:
    modules = (module for _, module in nnx.iter_modules(model))
    return filter(None, (vars(module).get(STREAM) for module in modules))


def _draw_key(model: Any, rules: Rules) -> Array | None:
    """A new key from the first stream in the model, which may be a stack of layers'."""
    if (stream := next(_streams(model), None)) is None:
        return None
    key, count = stream.key[...], stream.count[...]
    try:
        stream.count.set_raw_value(count + 1)
    except errors.TraceContextError:
        # A transform closes over the model. That is fine if only gradients need a key.
        roles = (getattr(config, name) for config in rules.configs for name in FORWARD_ROLES)
        if any(getattr(role, "random", False) for role in (*roles, rules.attention)):
            raise
        return None
    return jax.random.fold_in(key.ravel()[0], count.ravel()[0])


def call_method(
    model: Any,
    rules: Rules,
    method: Callable[..., Any],
    args: tuple[Any, ...],
    keywords: Mapping[str, Any],
    key: Array | None = None,
) -> Any:
    """`method(model, *args, **keywords)`, quantized. `key` replaces one from the model's streams."""
    nodes = [model]

    def numbered(x: Any) -> Any:
        if not _is_node(x):
            return x
        nodes.append(x)
        return _Node(len(nodes) - 1)

    inputs = jax.tree.map(numbered, (args, dict(keywords)), is_leaf=_is_node)
    key = _draw_key(model, rules) if key is None and rules.is_random else key
    program, variables = Method.split(method, tuple(nodes), is_plain=True)
    owners = {key: node_at(model, key[1:-1]) for key in variables if key[0] == RUNNING}
    frozen = {key for key, owner in owners.items() if getattr(owner, "use_running_average", False)}
    is_main = method.__name__ == "__call__" and not rules.prefix and not rules.is_layer
    call = Call(program, rules, len(frozen) < len(owners), is_main, may_decline=not rules.is_layer)
    if (result := call_quantized(call, variables, inputs, key, _cache)) is None:
        return method(model, *args, **keywords)
    (output, restructured), changed = result
    for name, value in changed.items():
        if value is not variables[name] and name not in frozen:
            _set(tuple(nodes), _path(name), value)
    if restructured:
        _adopt(tuple(nodes), nnx.merge(*restructured))
    return output


def _owns_matrix(module: Any) -> bool:
    params = (x for x in vars(module).values() if isinstance(x, nnx.Param))
    return any(getattr(_value(param), "ndim", 0) > 1 for param in params)


def _quantized_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def quantized(self: Any, *args: Any, **keywords: Any) -> Any:
        if (rules := vars(self).get("quant_rules")) is None:
            return method(self, *args, **keywords)
        try:
            return call_method(self, rules, method, args, keywords)
        except jax.errors.JAXTypeError:
            # Python looks at values, as a sampling loop does. The modules that it calls have the
            # rules themselves, so that is fine unless the method may multiply a kernel too.
            if method.__name__ == "__call__" or _owns_matrix(self):
                raise
        return method(self, *args, **keywords)

    return quantized


def set_view(self: Any, use_running_average: bool | None = None) -> None:
    """For `nnx.view`: whether running scales stand still."""
    if use_running_average is not None:
        self.use_running_average = use_running_average


def _new_instance(base: type) -> Any:
    return object.__new__(_quantized_class(base))


@functools.cache
def _quantized_class(base: type) -> type:
    owners = (cls for cls in reversed(base.__mro__) if cls not in nnx.Module.__mro__)
    own = {name: value for cls in owners for name, value in vars(cls).items()}
    is_way_in = lambda name: name == "__call__" or not (name.startswith("__") or name == "set_view")
    members: dict[str, Any] = {
        name: _quantized_method(value)
        for name, value in own.items()
        if inspect.isfunction(value) and is_way_in(name)
    }
    members["__reduce_ex__"] = lambda self, protocol: (_new_instance, (base,), self.__getstate__())
    members |= {"_qscale_base": base, "__module__": base.__module__, "__doc__": base.__doc__}
    return type(base)(base.__name__, (base,), {"set_view": own.get("set_view", set_view)} | members)


def _base(module: Any) -> type:
    return vars(type(module)).get("_qscale_base", type(module))


def _make_plain(module: Any) -> None:
    """Takes all that is qscale's off a copy, which the model's own transforms might trip over."""
    object.__setattr__(module, "__class__", _base(module))
    vars(module).pop("quant_rules", None)
    if vars(module).get(STREAM) is not None:
        setattr(module, STREAM, None)


def stream_key(path: Path, shape: tuple[int, ...], seed: Array | None = None) -> Array:
    """The key of the stream of the module at `path`, or a stack of keys."""
    key = jax.random.fold_in(jax.random.key(0) if seed is None else seed, text_salt(joined(path)))
    return jax.random.split(key, math.prod(shape)).reshape(shape) if shape else key


def _stack_shape(layer: Any) -> tuple[int, ...] | None:
    """The leading axes that `nnx.vmap` has given one of Flax's layers. None for any other module."""
    if isinstance(layer, nnx.LinearGeneral):
        rank = len(layer.batch_axis) + len(layer.in_features) + len(layer.out_features)
    elif isinstance(layer, nnx.Conv | nnx.ConvTranspose | nnx.Einsum):
        rank = len(layer.kernel_shape)
    elif isinstance(layer, nnx.Linear | nnx.Embed):
        rank = 2
    else:
        return None
    kernel = _value(layer.embedding if isinstance(layer, nnx.Embed) else layer.kernel)
    return kernel.shape[: kernel.ndim - rank]


def _add_streams(modules: dict[Path, Any], rules: Rules, seed: Array | None) -> None:
    """Flax's layers get a stream each. In a model with none, each module with a matrix does."""
    stacks = {}
    for path, layer in modules.items():
        if (shape := _stack_shape(layer)) is not None:
            is_table = isinstance(layer, nnx.Embed)
            claim: Any = rules.claim((*path, "embedding" if is_table else "kernel"))
            if is_table and claim.pattern is None:
                continue  # A QuantEmbed keeps its own.
            if claim.config.random or not claim.config.empty or STREAM in vars(layer):
                setattr(layer, STREAM, nnx.data(None))
            if claim.config.random:
                stacks[path] = shape
    if rules.is_random and not stacks:
        stacks = {path: () for path, module in modules.items() if not path or _owns_matrix(module)}
    for path, shape in stacks.items():
        stream = nnx.RngStream(stream_key(path, shape, seed), tag=RUNNING)
        setattr(modules[path], STREAM, nnx.data(stream))


def _parameter_names(
    node: Any, path: Path = (), above: tuple[int, ...] = ()
) -> Iterator[tuple[int, Path]]:
    """The identity of each parameter under each of its names. `nnx.state` gives only the first."""
    if isinstance(node, nnx.Variable):
        yield from [(id(node), path)] if isinstance(node, nnx.Param) else ()
    elif id(node) not in above:
        if isinstance(node, nnx.List | list | tuple):
            children: Any = enumerate(node)
        else:
            children = (
                vars(node)
                if isinstance(node, nnx.Pytree)
                else node
                if isinstance(node, dict)
                else {}
            ).items()
        for key, child in children:
            yield from _parameter_names(child, (*path, key), (*above, id(node)))


def quantize_nnx(model: Any, rules: Rules, rngs: Any) -> Any:
    """A clone of `model` under `rules`, which replace any that it had."""
    if rngs is not None and not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, got {type(rngs).__name__}.")
    model = nnx.clone(model)
    names: dict[int, list[Path]] = {}
    for identity, path in _parameter_names(model):
        names.setdefault(identity, []).append(path)
    rules = dataclasses.replace(
        rules, aliases=tuple(tuple(p) for p in names.values() if len(p) > 1)
    )
    rules.check(paths[0] for paths in names.values())
    modules = dict(nnx.iter_modules(model))
    modes = {
        getattr(m, n, None)
        for m in modules.values()
        for n in ("use_running_average", "deterministic")
    }
    is_evaluating = modes - {None} == {True}  # The model has had `eval()`.
    holders = {path[:n] for paths in names.values() for path in paths for n in range(len(path))}
    for path, module in modules.items():
        if (path in holders or not path) and not isinstance(module, nnx.List | nnx.Dict):
            object.__setattr__(module, "__class__", _quantized_class(_base(module)))
            module.quant_rules = rules.below(path)
            # BatchNorm's name, which `model.eval()` and `model.train()` set.
            if not hasattr(module, "use_running_average"):
                module.use_running_average = is_evaluating
    _add_streams(modules, rules, None if rngs is None else rngs[RUNNING]())
    return model


def variables(tree: Any) -> dict[Path, Any]:
    """The value of each variable of a model or state, by its path."""
    state = tree if isinstance(tree, nnx.State) else nnx.state(tree)
    return {path: _value(variable) for path, variable in nnx.to_flat_state(state)}


def _configs(model: Any) -> Iterator[tuple[Path, Any]]:
    """Each parameter's path, with each config that the modules above it give it."""
    for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        for depth in range(len(path)):
            own = getattr(node_at(model, path[:depth]), "__dict__", {})
            for rules in filter(None, (own.get("quant_rules"), own.get("layer_rules"))):
                yield path, rules.claim(path[depth:]).config


def weight_roles(model: Any) -> dict[Path, tuple[Role, ...]]:
    """The `weight` roles that may apply to each parameter that has any config."""
    roles: dict[Path, dict[Role, None]] = {}
    for path, config in _configs(model):
        if not config.empty:
            roles.setdefault(path, {})[config.weight] = None
    return {path: tuple(found) for path, found in roles.items()}


def _scale_types(model: Any) -> dict[Path, type]:
    keys = (
        _scale_key(path, role.rule.collection or "", name, entry)
        for path, config in _configs(model)
        for name, role in stored.stored_roles(config).items()
        for entry in stored.entries(role)
    )
    return {key[1:]: _VARIABLE_TYPES[key[0]] for key in keys}  # type: ignore[index]


def scale_paths(model: Any) -> set[Path]:
    """The paths of all the stored scales that the model can have, made yet or not."""
    return set(_scale_types(model))


def assign(model: Any, values: Mapping[Path, Any]) -> None:
    """Sets variables in place. Those that the model lacks are stored scales."""
    existing = dict(nnx.to_flat_state(nnx.state(model)))
    types = _scale_types(model) if values.keys() - existing.keys() else {}
    for path, value in values.items():
        if path not in existing:
            setattr(node_at(model, path[:-1]), path[-1], types[path](value))
            continue
        _set(model, path, value)
        variable = node_at(model, path)
        if (
            isinstance(value, QArray)
            and isinstance(variable, nnx.Variable)
            and variable.has_metadata("out_sharding")
        ):
            variable.del_metadata("out_sharding")  # It names the axes of the float kernel.
