"""Tallies: what a rewritten program measures on its way, and gives with its results.

They pool in any order, so they pass through every loop, branch and split over devices.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tally:
    """Float arrays by name, of which some pool by their maximum and the others by their sum."""

    most: dict[str, Array]
    total: dict[str, Array]


Tallies = dict[Any, Any]
"""Tallies in nested dicts, by the parts of a `Place` and then by a name."""


def _each(for_most: Callable[..., Array], for_total: Callable[..., Array], *trees: Any) -> Any:
    def apply(*tallies: Tally) -> Tally:
        most = jax.tree.map(for_most, *(tally.most for tally in tallies))
        return Tally(most, jax.tree.map(for_total, *(tally.total for tally in tallies)))

    return jax.tree.map(apply, *trees, is_leaf=lambda node: isinstance(node, Tally))


def pool(trees: Iterable[Any]) -> Any:
    """One tally, or one tree of them, for all of these."""
    return functools.reduce(functools.partial(_each, jnp.maximum, operator.add), trees)


def pool_stack(tree: Any) -> Any:
    """Pools along the leading axis, which a scan or `vmap` has added."""
    return _each(lambda x: x.max(0, initial=-jnp.inf), lambda x: x.sum(0), tree)


def pool_devices(tree: Any, axis_name: Any) -> Any:
    """Pools over the devices of a named axis."""
    return _each(lambda x: lax.pmax(x, axis_name), lambda x: lax.psum(x, axis_name), tree)


def blank(tree: Any) -> Any:
    """Tallies of the same shapes that have seen nothing."""
    filled = lambda value: lambda x: jnp.full(x.shape, value, x.dtype)
    return _each(filled(-jnp.inf), filled(0), tree)


def at(tree: Tallies, place: Iterable[Any]) -> Any:
    """The branch at `place`, or an empty one."""
    return functools.reduce(lambda branch, key: branch.get(key, {}), place, tree)


def put(tree: Tallies, part: int, branch: Tallies) -> None:
    """Adds to the branch at one part of a place. A branch with nothing in it is left out."""
    if branch:
        tree[part] = tree.get(part, {}) | branch
