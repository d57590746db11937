"""An NNX model's variables, stored scales and random streams. It imports NNX."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from flax import errors, nnx, traverse_util
from jax import Array

from qscale.numerics.qarray import QArray
from qscale.numerics.random import text_salt
from qscale.ops.config import FORWARD_ROLES, Role
from qscale.ops.notes import Claim
from qscale.transform import stored
from qscale.transform.programs import PARAMS, Key
from qscale.transform.rules import Rules
from qscale.transform.stored import RUNNING
from qscale.transform.trees import Path, joined

STREAM = "quant_rngs"


class QuantState(nnx.Variable):
    """A running scale, such as `Ema`'s. Learned scales are `nnx.Param`s."""


VARIABLE_TYPES = {RUNNING: QuantState, PARAMS: nnx.Param}


def value_of(variable: Any) -> Any:
    """The value of a variable, or an array that a module holds as it is."""
    return variable.get_raw_value() if isinstance(variable, nnx.Variable) else variable


def node_at(root: Any, path: Path) -> Any:
    """The module, container or variable at a path."""

    def child(node: Any, key: Any) -> Any:
        return node[key] if isinstance(key, int) or isinstance(node, dict) else getattr(node, key)

    return functools.reduce(child, path, root)


def scale_key(path: Path, collection: str, role: str, entry: str) -> Key:
    """`Program.scale_key`. A list has no attributes, so the scales of its items lie beside it."""
    depth = max(i for i, part in enumerate(path) if not isinstance(part, int) or not i)
    name = "_".join(map(str, path[depth:]))
    return (collection, *path[:depth], stored.scale_name(name, role, entry))


def set_value(root: Any, path: Path, value: Any) -> None:
    """Sets the variable or array at a path."""
    if isinstance(variable := node_at(root, path), nnx.Variable):
        variable.set_raw_value(value)
    else:
        nnx.update(root, traverse_util.unflatten_dict({path: value}))


def _streams(model: Any) -> Iterator[Any]:
    modules = (module for _, module in nnx.iter_modules(model))
    return filter(None, (vars(module).get(STREAM) for module in modules))


def draw_key(model: Any, rules: Rules) -> Array | None:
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


def stream_key(path: Path, shape: tuple[int, ...], seed: Array | None = None) -> Array:
    """The key of the stream of the module at `path`, or a stack of keys."""
    key = jax.random.fold_in(jax.random.key(0) if seed is None else seed, text_salt(joined(path)))
    return jax.random.split(key, math.prod(shape)).reshape(shape) if shape else key


def variables(tree: Any) -> dict[Path, Any]:
    """The value of each variable of a model or state, by its path."""
    state = tree if isinstance(tree, nnx.State) else nnx.state(tree)
    return {path: value_of(variable) for path, variable in nnx.to_flat_state(state)}


def _owner(model: Any, path: Path) -> tuple[dict[str, Any], Path]:
    """The attributes of the innermost module around a variable, and the variable's path in it."""
    for depth in reversed(range(len(path))):
        node = node_at(model, path[:depth])
        if isinstance(node, nnx.Module) and not isinstance(node, nnx.List | nnx.Dict):
            return vars(node), path[depth:]
    return {}, path


def _claims(model: Any, path: Path) -> list[Claim]:
    """The claims that its module makes on a parameter: as part of a model, and as a layer."""
    attributes, own_path = _owner(model, path)
    rules = filter(None, (attributes.get("quant_rules"), attributes.get("layer_rules")))
    return [own.claim(own_path) for own in rules]


def claim_of_owner(model: Any, path: Path) -> Claim:
    """The claim that governs a parameter."""
    return next(iter(_claims(model, path)), Claim())


def _configs(model: Any) -> Iterator[tuple[Path, Any]]:
    """Each parameter's path, with each config that may apply to it."""
    for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        yield from ((path, claim.config) for claim in _claims(model, path))


def weight_roles(model: Any) -> dict[Path, tuple[Role, ...]]:
    """The `weight` roles that may apply to each parameter that has any config."""
    roles: dict[Path, dict[Role, None]] = {}
    for path, config in _configs(model):
        if not config.empty:
            roles.setdefault(path, {})[config.weight] = None
    return {path: tuple(found) for path, found in roles.items()}


def _scale_types(model: Any) -> dict[Path, type]:
    keys = (
        scale_key(path, role.rule.collection or "", name, entry)
        for path, config in _configs(model)
        for name, role in stored.stored_roles(config).items()
        for entry in stored.entries(role)
    )
    return {key[1:]: VARIABLE_TYPES[key[0]] for key in keys}  # type: ignore[index]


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
        set_value(model, path, value)
        variable = node_at(model, path)
        has_names = isinstance(variable, nnx.Variable) and variable.has_metadata("out_sharding")
        if isinstance(value, QArray) and has_names:
            variable.del_metadata("out_sharding")  # It names the axes of the float kernel.
