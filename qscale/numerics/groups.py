"""Which elements of an array share a scale."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_tuple

Axes = tuple[int, ...]
Shape = tuple[int, ...]
T = TypeVar("T")


def is_known(*sizes: int) -> bool:
    """Whether these are numbers, and not the symbolic sizes of `jax.export`."""
    return not any(map(jax.export.is_symbolic_dim, sizes))


def ceil_divide(count: int, size: int) -> int:
    """How many parts of `size` hold `count` things. `count` may be symbolic."""
    return -(-count // size)


def canonical_axes(axis: int | Sequence[int], ndim: int) -> Axes:
    """Sorted, non-negative axes. A scalar counts as a row of one."""
    if axis is None:
        raise TypeError(
            "axis is an int or a tuple, not None. For one scale, use granularity='tensor'."
        )
    if ndim == 0 and axis in (0, -1):
        return ()
    return tuple(sorted(normalize_axis_tuple(axis, ndim, "axis")))  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Groups:
    """An array's shape, cut into the groups that share a scale.

    A *row* is a slice along `axes`. The *flat* view merges those axes into one, at `position`.

    Attributes:
        shape: The array's shape.
        axes: The sorted axes that a product contracts.
        granularity: "axis" for a group a row, "tensor", or the length of a block within a row.
    """

    shape: Shape
    axes: Axes
    granularity: str | int = "axis"

    @property
    def length(self) -> int:
        """The number of elements in a row."""
        return math.prod(self.shape[a] for a in self.axes)

    @property
    def block(self) -> int | None:
        """The block length, if a row has several blocks."""
        size = self.granularity
        several = isinstance(size, int) and (not is_known(self.length) or size < self.length)
        return int(size) if several else None

    @property
    def span(self) -> Axes:
        """The axes that a scale spans where there are no blocks."""
        return tuple(range(len(self.shape))) if self.granularity == "tensor" else self.axes

    @property
    def position(self) -> int:
        """The axis of the flat view that rows run along."""
        return self.axes[0] if self.axes else len(self.shape)

    def flat_shape(self, length: int) -> Shape:
        """The flat view's shape, with rows of `length`."""
        kept = [n for a, n in enumerate(self.shape) if a not in self.axes]
        return (*kept[: self.position], length, *kept[self.position :])

    def shape_with_rows(self, size: int) -> Shape:
        """The array's shape, with `size` on each axis that rows run along."""
        return tuple(size if a in self.axes else n for a, n in enumerate(self.shape))

    @property
    def scale_shape(self) -> Shape:
        """A shape that broadcasts against the array; with blocks, the flat view's."""
        if self.block:
            return self.flat_shape(ceil_divide(self.length, self.block))
        return tuple(1 if a in self.span else n for a, n in enumerate(self.shape))

    @property
    def _order(self) -> list[int]:
        kept = [a for a in range(len(self.shape)) if a not in self.axes]
        return [*kept[: self.position], *self.axes, *kept[self.position :]]

    def flatten(self, x: Array) -> Array:
        """The flat view of `x`."""
        return lax.transpose(x, self._order).reshape(self.flat_shape(self.length))

    def unflatten(self, flat: Array) -> Array:
        """The array whose flat view is `flat`."""
        order = self._order
        x = flat.reshape([self.shape[a] for a in order])
        return lax.transpose(x, [order.index(a) for a in range(len(order))])

    def reduce(self, statistic: Callable[[Array, Axes], T], x: Array) -> T:
        """Arrays of `scale_shape` from `statistic(x, axes)`, which must keep the reduced axes."""
        if x.size == 0:
            single = statistic(jnp.zeros(1, x.dtype), (0,))
            return jax.tree.map(lambda s: jnp.full(self.scale_shape, s[0]), single)
        if not self.block:
            return statistic(x, self.span)
        flat, at = self.flatten(x), self.position

        def over_blocks(start: int, count: int, size: int) -> T:
            part = lax.slice_in_dim(flat, start, start + count * size, axis=at)
            part = part.reshape(*flat.shape[:at], count, size, *flat.shape[at + 1 :])
            return jax.tree.map(lambda s: s.squeeze(at + 1), statistic(part, (at + 1,)))

        if not is_known(self.length):  # `encoding.measure` has checked that zeros change nothing.
            count = self.scale_shape[at]
            spare = count * self.block - self.length
            flat = jnp.pad(flat, [(0, spare if a == at else 0) for a in range(flat.ndim)])
            return over_blocks(0, count, self.block)
        count, rest = divmod(self.length, self.block)
        whole = over_blocks(0, count, self.block)
        if not rest:
            return whole
        # Measured apart, since zero padding would lower a mean or a percentile.
        last = over_blocks(count * self.block, 1, rest)
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, at), whole, last)

    def expand(self, per_group: Array) -> Array:
        """An array of `scale_shape`, made to broadcast against the array."""
        if not self.block:
            return per_group
        at, shape = self.position, per_group.shape
        repeated = jnp.broadcast_to(
            jnp.expand_dims(per_group, at + 1), (*shape[: at + 1], self.block, *shape[at + 1 :])
        ).reshape(self.flat_shape(shape[at] * self.block))
        return self.unflatten(lax.slice_in_dim(repeated, 0, self.length, axis=self.position))
