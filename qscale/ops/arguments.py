"""The arguments of a call that is to be checkpointed."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

Place = int | str
"""A position, or a keyword."""


class Arguments(dict[Place, Any]):
    """Each argument by its place."""

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Arguments":
        """A call's arguments."""
        return cls([*enumerate(args), *kwargs.items()])

    def first(self, signature_of: Callable[..., Any], skipped: Collection[Place] = ()) -> Place:
        """The place of the first argument, in the order of a function's parameters."""
        places = [place for place in self if place not in skipped]
        if not places:
            raise TypeError("checkpoint needs an argument to keep, other than modules.")
        if isinstance(places[0], int):
            return places[0]
        named = [name for name in inspect.signature(signature_of).parameters if name in places]
        return (named or places)[0]

    def call(self, function: Callable[..., Any], changes: Mapping[Place, Any]) -> Any:
        """`function` of these arguments, but for `changes`."""
        given = {**self, **changes}
        args = [x for place, x in given.items() if isinstance(place, int)]
        return function(*args, **{k: x for k, x in given.items() if isinstance(k, str)})
