"""Flax's partitioning boxes, for codes whose rows are packed into words.

A row has fewer words than elements, so devices that divide the float kernel's axis may not divide
the words. Which devices those are is known only when the box is asked for its sharding.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax import struct
from jax.sharding import NamedSharding, PartitionSpec

from qscale.numerics.qarray import QArray

Names = tuple[Any, ...]

# With no mesh at hand, a name goes where it suits every count up to this that suits the floats.
_MOST_DEVICES = 32


def _moved(names: Names, shape: tuple[int, ...], axis: int, devices: int) -> Names:
    """`names`, with that of `axis` on a free axis, or on none, unless its devices divide it."""
    if shape[axis] % devices == 0:
        return names
    free = (a for a in reversed(range(len(shape))) if names[a] is None and shape[a] % devices == 0)
    changes = {axis: None, next(free, None): names[axis]}
    return tuple(changes.get(a, name) for a, name in enumerate(names))


def _devices(name: Any, mesh: Any) -> int | None:
    """How many devices the mesh has along the named axes. None if it lacks one of them."""
    axes = name if isinstance(name, tuple) else (name,)
    known = all(axis in mesh.shape for axis in axes)
    return math.prod(mesh.shape[axis] for axis in axes) if known else None


def fitted(names: Names, shape: tuple[int, ...], mesh: Any) -> Names:
    """`names`, rearranged so that the mesh's devices divide each axis of `shape`."""
    for axis in range(len(shape)):
        names = _moved(names, shape, axis, _devices(names[axis], mesh) or 1)
    return names


@dataclasses.dataclass(frozen=True)
class _Words:
    """One array's codes: their shape, the axis of words, and the elements that a row holds."""

    shape: tuple[int, ...]
    axis: int
    length: int

    def spec(self, names: Names, devices_of: Callable[[int], int | None]) -> PartitionSpec:
        """The spec for `names`, stacked axes first. `devices_of` takes an index into them."""
        depth = len(names) - len(self.shape)
        devices = devices_of(depth + self.axis)
        if devices is None:
            devices = math.lcm(*(n for n in range(1, _MOST_DEVICES + 1) if self.length % n == 0))
        return PartitionSpec(*names[:depth], *_moved(names[depth:], self.shape, self.axis, devices))


class PartitionedWords(nn.Partitioned):
    """An `nn.Partitioned` whose sharding always divides the words."""

    words: Any = struct.field(default=None, pytree_node=False)

    def _spec_on(self, mesh: Any) -> PartitionSpec:
        return self.words.spec(self.names, lambda axis: _devices(self.names[axis], mesh))

    def get_partition_spec(self) -> PartitionSpec:
        return self._spec_on(self.mesh or jax.sharding.get_abstract_mesh())

    def get_sharding(self, mesh: jax.sharding.Mesh) -> NamedSharding:
        return NamedSharding(mesh, self._spec_on(mesh))


class LogicallyPartitionedWords(nn.LogicallyPartitioned):
    """An `nn.LogicallyPartitioned` whose sharding always divides the words."""

    words: Any = struct.field(default=None, pytree_node=False)

    def get_partition_spec(self) -> PartitionSpec:
        mesh = self.mesh or jax.sharding.get_abstract_mesh()
        physical: Any = nn.logical_to_mesh_axes(self.names, self.rules)  # type: ignore[arg-type]
        return self.words.spec(self.names, lambda axis: _devices(physical[axis], mesh))


def with_word_box(packed: QArray) -> QArray:
    """`packed`, with one of the boxes above if Flax's own names the axis of its words."""
    box: Any = packed.codes
    kinds = {nn.Partitioned: PartitionedWords, nn.LogicallyPartitioned: LogicallyPartitionedWords}
    if packed.format.native or type(box) not in kinds:
        return packed
    groups, shape = packed.groups, getattr(box.value, "shape", ())
    depth = len(shape) - len(groups.flat_shape(0))
    if depth < 0 or len(box.names) != len(shape) or box.names[depth + groups.position] is None:
        return packed
    fields = {field.name: getattr(box, field.name) for field in dataclasses.fields(box)}
    words = _Words(shape[depth:], groups.position, groups.length)
    return dataclasses.replace(packed, codes=kinds[type(box)](**fields, words=words))
