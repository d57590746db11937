"""Keeps `nn.jit` from reusing one module's trace for another that must differ from it.

`nn.jit` leaves a module's path out of its cache key, so two equal blocks share the trace of the
first, and with it the first one's overrides and path. The structure of the variables is in that
key. A tag makes the structures differ, and is invisible to code that looks a variable up by name.
"""

from collections.abc import Callable, Hashable
from typing import Any

from flax.core import FrozenDict

from qscale.model.rules import Path


class _TaggedName(str):
    """Equal to the plain name, and to another tagged one only if the tags are equal too."""

    tag: Hashable
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _TaggedName) and self.tag != other.tag:
            return False
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _rename(tree: Any, rename: Callable[[Path, str], str], path: Path = ()) -> Any:
    if type(tree) not in (dict, FrozenDict):
        return tree
    renamed = {}
    for name, value in tree.items():
        if type(value) in (dict, FrozenDict):
            renamed[name] = _rename(value, rename, (*path, name))
        else:
            renamed[rename(path, name) if isinstance(name, str) else name] = value
    return type(tree)(renamed)


def tagged(tree: Any, tag: Callable[[Path], Hashable] = tuple) -> Any:
    """`tree`, with the name of each variable tagged by `tag(the path of its dict)`."""

    def rename(path: Path, name: str) -> str:
        if isinstance(name, _TaggedName):  # By a tool, which tells all modules apart.
            return name
        result = _TaggedName(name)
        result.tag = tag(path)
        return result

    return _rename(tree, rename)


def untagged(tree: Any) -> Any:
    """`tree` with plain names again."""
    return _rename(tree, lambda path, name: str(name))
