"""One level of any pytree: its children by name, and how to put others in their place."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from qscale.transform.trees import plain_path


class Branch(NamedTuple):
    """A node that has children.

    Attributes:
        children: Each child by its key, field name or position.
        rebuild: Makes a node of the same class from new children, under the same keys.
    """

    children: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]


def _registered(node: Any) -> Branch | None:
    is_child = lambda other: other is not node
    entries, structure = jax.tree.flatten_with_path(node, is_leaf=is_child)
    if any(not path for path, _ in entries):
        return None
    keys: list[Any] = [plain_path(path)[0] for path, _ in entries]
    are_names = all(isinstance(key, str | int) for key in keys) and len(set(keys)) == len(keys)
    if not are_names:
        keys = list(range(len(entries)))
    children = {key: child for key, (_, child) in zip(keys, entries)}
    return Branch(children, lambda new: jax.tree.unflatten(structure, [new[key] for key in keys]))


def branch(node: Any) -> Branch | None:
    """The top level of `node`, or None if it is a leaf or None."""
    if node is None:
        return None
    if type(node) is dict:  # JAX would sort its keys, and cannot if they are of two types.
        return Branch(node, dict)
    registered = _registered(node)
    if not isinstance(node, Mapping):
        return registered
    if registered is not None and registered.children.keys() == set(node):
        return registered
    mapping: Any = type(node)
    return Branch(dict(node), mapping)
