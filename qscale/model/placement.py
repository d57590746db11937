"""Carries a kernel's sharding over to its codes and scales, whose axes are not the kernel's."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from qscale.numerics.qarray import QArray

Names = tuple[Any, ...]
PARTS = ("codes", "scale", "zero_point", "tensor_scale")


def _names_by_part(packed: QArray, names: Sequence[Any]) -> dict[str, Names]:
    """The name of each axis of each leaf, given those of the kernel's axes, stacked ones first."""
    groups, depth = packed.groups, len(packed.stack_shape)
    names = (*names, *[None] * (depth + packed.ndim - len(names)))
    stack, own = names[:depth], names[depth:]
    kept = [name for axis, name in enumerate(own) if axis not in groups.axes]
    merged = next((own[axis] for axis in groups.axes if own[axis] is not None), None)
    flat = lambda name, at: (*stack, *kept[:at], name, *kept[at:])
    # Blocks are few, and their count need not divide among the devices.
    per_row = (*stack, *(None if axis in groups.span else name for axis, name in enumerate(own)))
    scale = flat(None, groups.position) if groups.block else per_row
    codes = flat(merged, len(kept) if packed.format.native else groups.position)
    return dict(zip(PARTS, (codes, scale, scale, stack)))


def _dividing(names: Names, shape: tuple[int, ...], mesh: Any) -> Names:
    """`names`, less those whose devices do not divide their axis, which packing has shortened."""

    def devices(name: Any) -> int:
        sizes = {} if mesh is None else mesh.shape
        return math.prod(sizes.get(n, 1) for n in (name if isinstance(name, tuple) else (name,)))

    return tuple(None if size % devices(name) else name for name, size in zip(names, shape))


def _each_part(packed: QArray, names: Sequence[Any], mesh: Any, function: Any) -> QArray:
    changes = {
        part: function(leaf, _dividing(names, leaf.shape, mesh))
        for part, names in _names_by_part(packed, names).items()
        if (leaf := getattr(packed, part)) is not None
    }
    return dataclasses.replace(packed, **changes)


def _sharding(kernel: Any) -> NamedSharding | None:
    sharding = None if isinstance(kernel, jax.core.Tracer) else getattr(kernel, "sharding", None)
    placed = isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh)
    return sharding if placed else None


def on_auto_mesh(x: Any) -> Any:
    """`x` on the same devices, with its sharding left to XLA, which can follow the packing."""
    sharding = _sharding(x)
    if sharding is None or not sharding.mesh.explicit_axes:
        return x
    mesh = sharding.mesh.update(axis_types=(AxisType.Auto,) * len(sharding.mesh.axis_names))
    return jax.device_put(x, NamedSharding(mesh, sharding.spec))


def without_mesh() -> Any:
    """A context that suspends `jax.set_mesh`, so that arrays from `on_auto_mesh` can be used."""
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    return jax.set_mesh(None) if explicit else contextlib.nullcontext()


def placed_like(packed: Any, kernel: Any) -> Any:
    """`packed`, a `QArray` or an array, sharded as the float `kernel` is."""
    if (sharding := _sharding(kernel)) is None:
        return packed
    if not isinstance(packed, QArray):
        return jax.device_put(packed, sharding)
    put = lambda leaf, names: jax.device_put(leaf, sharding.update(spec=PartitionSpec(*names)))
    return _each_part(packed, tuple(sharding.spec), sharding.mesh, put)


def boxed_like(packed: QArray, variable: Any) -> Any:
    """`packed`, with a Linen `variable`'s axis names on each leaf, where Flax looks for them."""
    if not isinstance(variable, nn.Partitioned):
        return nn.meta.replace_boxed(variable, packed)
    sharding = _sharding(variable.value)
    mesh = variable.mesh or (sharding and sharding.mesh)
    box = lambda leaf, names: variable.replace(value=leaf, names=names)
    return _each_part(packed, variable.names, mesh, box)


def unboxed(variable: Any) -> Any:
    """A variable's value. Unlike `nn.meta.unbox`, this leaves its sharding alone."""
    is_box = lambda node: isinstance(node, nn.meta.AxisMetadata)

    def value(node: Any) -> Any:
        if not is_box(node):
            return node
        return unboxed(node.value if isinstance(node, nn.Partitioned) else node.unbox())

    return jax.tree.map(value, variable, is_leaf=is_box)
