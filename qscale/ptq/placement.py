"""Carries a kernel's sharding over to its codes and scales, whose axes are not the kernel's."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from qscale.numerics.parts import PARTS
from qscale.numerics.qarray import QArray
from qscale.ptq.boxes import Names, fitted, with_word_box


def _names_by_part(packed: QArray, names: Sequence[Any]) -> dict[str, Names]:
    """The name of each axis of each leaf, given those of the kernel's axes, stacked ones first."""
    groups, depth = packed.groups, len(packed.stack_shape)
    names = (*names, *[None] * (packed.ndim - len(names)))
    stack, own = names[:depth], names[depth:]
    kept = [name for axis, name in enumerate(own) if axis not in groups.axes]
    merged = next((own[axis] for axis in groups.axes if own[axis] is not None), None)
    flat = lambda name, at: (*stack, *kept[:at], name, *kept[at:])
    # Blocks are few, and their count need not divide among the devices.
    per_row = (*stack, *(None if axis in groups.span else name for axis, name in enumerate(own)))
    scale = flat(None, groups.position) if groups.block else per_row
    codes = flat(merged, len(kept) if packed.format.native else groups.position)
    return dict(zip(PARTS, (codes, scale, scale, stack)))


def _each_part(packed: QArray, names: Sequence[Any], function: Any) -> QArray:
    by_part = _names_by_part(packed, names)
    changes = {part: function(leaf, by_part[part]) for part, leaf in packed.parts.items()}
    return dataclasses.replace(packed, **changes)


def _sharding(kernel: Any) -> NamedSharding | None:
    sharding = None if isinstance(kernel, jax.core.Tracer) else getattr(kernel, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return None
    if isinstance(sharding.mesh, jax.sharding.Mesh):
        return sharding
    # An abstract model's mesh has no devices. Those of `jax.set_mesh` are meant, if it is the same.
    if sharding.mesh.empty or sharding.mesh != jax.sharding.get_abstract_mesh():
        return None
    return NamedSharding(jax.sharding.get_mesh(), sharding.spec)


def _on_auto_mesh(x: Any) -> Any:
    """`x` on the same devices, with its sharding left to XLA, which can follow the packing."""
    sharding = _sharding(x)
    if sharding is None or not sharding.mesh.explicit_axes:
        return x
    mesh = sharding.mesh.update(axis_types=(AxisType.Auto,) * len(sharding.mesh.axis_names))
    return jax.device_put(x, NamedSharding(mesh, sharding.spec))


def _without_mesh() -> Any:
    """A context that suspends `jax.set_mesh`, so that arrays from `_on_auto_mesh` can be used."""
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    return jax.set_mesh(None) if explicit else contextlib.nullcontext()


def placed_like(packed: Any, kernel: Any) -> Any:
    """`packed`, a `QArray` or an array, sharded as `kernel` is, which may be packed itself."""
    if isinstance(packed, QArray) and isinstance(kernel, QArray):
        own = kernel.parts
        alike = (name for name, x in packed.parts.items() if jnp.shape(own.get(name, 0)) == x.shape)
        changes = {name: placed_like(getattr(packed, name), own.get(name)) for name in alike}
        return dataclasses.replace(packed, **changes)
    if (sharding := _sharding(kernel)) is None:
        return packed
    if not isinstance(packed, QArray):
        return jax.device_put(packed, sharding)

    def put(leaf: Any, names: Names) -> Any:
        spec = PartitionSpec(*fitted(names, leaf.shape, sharding.mesh))
        return jax.device_put(leaf, sharding.update(spec=spec))

    return _each_part(packed, tuple(sharding.spec), put)


def encoded_in_place(encode: Callable[..., QArray], kernel: Any, *others: Any) -> QArray:
    """`encode(kernel, *others)`, sharded as `kernel` is."""
    sharding = jax.typeof(kernel).sharding
    mesh = jax.sharding.get_abstract_mesh() if sharding.mesh.empty else sharding.mesh
    if not (isinstance(kernel, jax.core.Tracer) and mesh.explicit_axes):
        arguments = jax.tree.map(_on_auto_mesh, (kernel, *others))
        with _without_mesh():
            packed = encode(*arguments)
        return placed_like(packed, kernel)

    def run(specs: Any) -> QArray:
        on_auto_axes = jax.sharding.auto_axes(encode, axes=mesh.explicit_axes, out_sharding=specs)
        return on_auto_axes(kernel, *others)

    spec = lambda leaf, names: PartitionSpec(*fitted(names, leaf.shape, mesh))
    with jax.sharding.use_abstract_mesh(mesh):
        shapes = jax.eval_shape(lambda: run(PartitionSpec()))
        return run(_each_part(shapes, tuple(sharding.spec), spec))


def boxed_like(packed: QArray, variable: Any) -> Any:
    """`packed`, with a Linen `variable`'s axis names on each leaf, where Flax looks for them."""
    if not isinstance(variable, nn.Partitioned):
        return nn.meta.replace_boxed(variable, packed)
    box = lambda leaf, names: variable.replace(value=leaf, names=names)
    return with_word_box(_each_part(packed, variable.names, box))
