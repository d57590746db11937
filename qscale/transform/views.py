"""Views: the equations that only move or select an array's elements.

A view says which axes of its result come from which of its operand. It can also be applied to a
*companion*: an array that broadcasts against the operand and has one more, last axis. The codes and
scales of a `QArray`'s rows are companions, and so are the indices of a kernel's stored scales.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics.groups import Axes, Shape
from qscale.transform.equations import Equation, operand_type, result_type

Mover = Callable[[Array, Sequence[Array]], Array]


@dataclasses.dataclass(frozen=True)
class View:
    """One view of an array.

    Attributes:
        before: The operand's shape.
        after: The result's shape.
        links: Pairs of the operand's axes and the result's that hold the same elements, in order.
            An axis that is new, or is gone, is in none.
        move: `move(companion, the equation's other operands)` views a companion. None if it cannot.
        cut: The operand's axes of which it takes a part.
        picked: Those of which it takes one index at a time, as of a stack of layers.
        flipped: The operand's axes that it reverses.
        summed: The operand's axes that it sums, as an einsum does before its product.
    """

    before: Shape
    after: Shape
    links: tuple[tuple[Axes, Axes], ...]
    move: Mover | None
    cut: frozenset[int] = frozenset()
    picked: frozenset[int] = frozenset()
    flipped: frozenset[int] = frozenset()
    summed: frozenset[int] = frozenset()

    @property
    def changes_nothing(self) -> bool:
        """Whether every element stays in its place."""
        in_place = self.before == self.after and self.links == _in_place(len(self.before))
        return in_place and not self.flipped

    def sources(self, axes: Iterable[int]) -> Axes:
        """The operand's axes that have a part in these axes of the result."""
        axes = set(axes)
        return tuple(sorted(a for old, new in self.links if axes & set(new) for a in old))

    def whole_sources(self, axes: Iterable[int]) -> Axes:
        """The operand's axes that lie wholly within these axes of the result."""
        axes = set(axes)
        return tuple(sorted(a for old, new in self.links if axes >= set(new) for a in old))

    def targets(self, axes: Iterable[int]) -> Axes:
        """The result's axes that have a part in these axes of the operand."""
        axes = set(axes)
        return tuple(sorted(a for old, new in self.links if axes & set(old) for a in new))

    def keeps_rows(self, before: Axes, after: Axes) -> bool:
        """Whether each row along `after` has just the elements of one row along `before`."""
        length = lambda shape, axes: math.prod(shape[axis] for axis in axes)
        mixed = length(self.before, self.sources(after)) != length(self.before, before)
        same_length = length(self.before, before) == length(self.after, after)
        return same_length and not mixed and not self.cut & set(before) and not self.summed

    def keeps_order(self, before: Axes) -> bool:
        """Whether the elements of a row along `before` stay in their order."""
        long = {axis for axis in before if self.before[axis] != 1}
        by_place = sorted(self.links, key=lambda link: link[1])
        order = [axis for old, _ in by_place for axis in old if axis in long]
        return order == sorted(order) and not self.flipped & long


def _in_place(rank: int) -> tuple[tuple[Axes, Axes], ...]:
    return tuple(((axis,), (axis,)) for axis in range(rank))


def same(shape: Shape) -> View:
    """The view that changes nothing."""
    return View(shape, shape, _in_place(len(shape)), lambda x, _: x)


def transposed(shape: Shape, permutation: Sequence[int]) -> View:
    """`lax.transpose`."""
    links = tuple(((old,), (new,)) for new, old in enumerate(permutation))
    move = lambda x, _: lax.transpose(x, (*permutation, len(shape)))
    return View(shape, tuple(shape[axis] for axis in permutation), links, move)


def _reshape_links(before: Shape, after: Shape) -> tuple[tuple[Axes, Axes], ...]:
    """The shortest runs of axes that have equal sizes, less the axes of size 1."""
    old = [axis for axis, size in enumerate(before) if size != 1]
    new = [axis for axis, size in enumerate(after) if size != 1]
    ends = {math.prod(after[: axis + 1]): count for count, axis in enumerate(new, 1)}
    links, first_old, first_new = [], 0, 0
    for count, axis in enumerate(old, 1):
        if (end := ends.get(math.prod(before[: axis + 1]))) is not None:
            links.append((tuple(old[first_old:count]), tuple(new[first_new:end])))
            first_old, first_new = count, end
    return tuple(links)


def reshaped(before: Shape, after: Shape) -> View:
    """`lax.reshape`."""
    links = _reshape_links(before, after)

    def move(x: Array, _: Any) -> Array:
        varying = [link for link in links if any(x.shape[axis] != 1 for axis in link[0])]
        only = lambda shape, side: (
            size if any(axis in link[side] for link in varying) else 1
            for axis, size in enumerate(shape)
        )
        whole = jnp.broadcast_to(x, (*only(before, 0), x.shape[-1]))
        return whole.reshape(*only(after, 1), x.shape[-1])

    return View(before, after, links, move)


def _transposed_and_reshaped(before: Shape, after: Shape, order: Sequence[int]) -> View:
    first = transposed(before, order)
    second = reshaped(first.after, after)
    links = tuple((tuple(order[axis] for axis in old), new) for old, new in second.links)
    return View(before, after, links, lambda x, _: second.move(first.move(x, ()), ()))  # type: ignore[misc]


def _broadcast(before: Shape, after: Shape, places: Sequence[int]) -> View:
    links = tuple(((old,), (new,)) for old, new in enumerate(places) if before[old] == after[new])

    def move(x: Array, _: Any) -> Array:
        sizes = dict(zip(places, x.shape))
        shape = (*(sizes.get(axis, 1) for axis in range(len(after))), x.shape[-1])
        return lax.broadcast_in_dim(x, shape, (*places, len(after)))

    return View(before, after, links, move)


def _part(before: Shape, sizes: Shape, move: Mover | None) -> View:
    """A part of each axis, with the rank unchanged."""
    cut = frozenset(axis for axis, size in enumerate(sizes) if size != before[axis])
    picked = frozenset(axis for axis in cut if sizes[axis] == 1)
    return View(before, sizes, _in_place(len(before)), move, cut, picked)


def _sliced(before: Shape, after: Shape, ranges: dict[int, tuple[int, int, int]]) -> View:
    def move(x: Array, _: Any) -> Array:
        for axis, (start, limit, stride) in ranges.items():
            if x.shape[axis] != 1 and after[axis] != before[axis]:
                x = lax.slice_in_dim(x, start, limit, stride, axis)
        return x

    return _part(before, after, move)


def _dynamically_sliced(before: Shape, after: Shape) -> View:
    def move(x: Array, starts: Sequence[Array]) -> Array:
        sizes = (1 if own == 1 else size for own, size in zip(x.shape, after))
        return lax.dynamic_slice(x, (*starts, jnp.zeros_like(starts[0])), (*sizes, x.shape[-1]))

    return _part(before, after, move)


def _without(before: Shape, axes: Iterable[int], move: Mover | None) -> View:
    kept = [axis for axis in range(len(before)) if axis not in axes]
    links = tuple(((old,), (new,)) for new, old in enumerate(kept))
    return View(before, tuple(before[axis] for axis in kept), links, move)


def member(before: Shape, axis: int, index: int | None = None) -> View:
    """One index along `axis`, which goes. With no index, it stands for each step of a scan."""

    def move(x: Array, _: Any) -> Array:
        return lax.index_in_dim(x, index if x.shape[axis] != 1 else 0, axis, keepdims=False)  # type: ignore[arg-type]

    view = _without(before, (axis,), None if index is None else move)
    return dataclasses.replace(view, cut=frozenset({axis}), picked=frozenset({axis}))


def shard(before: Shape, after: Shape) -> View:
    """A device's part, under `shard_map`."""
    return dataclasses.replace(_part(before, after, None), picked=frozenset())


def _gathered(before: Shape, after: Shape, params: dict[str, Any]) -> View:
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(before)) if axis not in gone]
    links = tuple(((old,), (new,)) for old, new in zip(kept, numbers.offset_dims))
    cut = frozenset(a for a, size in enumerate(sizes) if size != before[a] or a in gone)

    def move(x: Array, indices: Sequence[Array]) -> Array:
        shape = [before[axis] if axis in cut else size for axis, size in enumerate(x.shape)]
        own_sizes = [sizes[axis] if axis in cut else size for axis, size in enumerate(shape)]
        own_numbers = numbers._replace(offset_dims=(*numbers.offset_dims, len(after)))
        return lax.gather(
            jnp.broadcast_to(x, shape), indices[0], own_numbers, own_sizes, mode="clip"
        )

    picked = frozenset(axis for axis in cut if sizes[axis] == 1)
    return View(before, after, links, move, cut, picked)


def _flipped(shape: Shape, axes: Sequence[int]) -> View:
    flip = lambda x, _: lax.rev(x, axes)
    return dataclasses.replace(same(shape), move=flip, flipped=frozenset(axes))


UNCHANGING = frozenset(
    {"convert_element_type", "copy", "stop_gradient", "name", "optimization_barrier"}
    | {"sharding_constraint", "layout_constraint", "reshard", "mesh_cast", "pvary", "device_put"}
)
"""The views whose result number i has the elements of operand number i, in place."""

VIEWS = (
    UNCHANGING
    | {"transpose", "reshape", "squeeze", "broadcast_in_dim", "rev", "reduce_sum"}
    | {"slice", "dynamic_slice", "split", "unstack", "gather"}
)


def viewed_operand(equation: Equation, result: int) -> int:
    """The position of the operand that a result of one of `VIEWS` shows."""
    return result if equation.primitive.name in UNCHANGING else 0


def view_of(equation: Equation, result: int) -> View | None:
    """The view that a result of one of `VIEWS` is, if it is one."""
    name, params = equation.primitive.name, equation.params
    operand = operand_type(equation, viewed_operand(equation, result))
    aval = result_type(equation, result)
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (operand, aval)):
        return None
    before, after = operand.shape, aval.shape
    if name in UNCHANGING:
        return same(before)
    if 0 in before:
        return None
    match name:
        case "transpose":
            return transposed(before, params["permutation"])
        case "reshape" if params["dimensions"] is None:
            return reshaped(before, after)
        case "reshape":
            return _transposed_and_reshaped(before, after, params["dimensions"])
        case "squeeze":
            axes = params["dimensions"]
            return _without(before, axes, lambda x, _: lax.squeeze(x, axes))
        case "broadcast_in_dim":
            return _broadcast(before, after, params["broadcast_dimensions"])
        case "slice":
            strides = params["strides"] or (1,) * len(before)
            ranges = zip(params["start_indices"], params["limit_indices"], strides)
            return _sliced(before, after, dict(enumerate(ranges)))
        case "split":
            start = sum(params["sizes"][:result])
            return _sliced(
                before, after, {params["axis"]: (start, start + params["sizes"][result], 1)}
            )
        case "unstack":
            return member(before, params["axis"], result)
        case "dynamic_slice" if before:
            return _dynamically_sliced(before, after)
        case "gather":
            return _gathered(before, after, params)
        case "rev":
            return _flipped(before, params["dimensions"])
        case "reduce_sum":
            axes = frozenset(params["axes"])
            return dataclasses.replace(_without(before, axes, None), summed=axes)
    return None
