"""What the ops must know about meshes."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType

T = TypeVar("T")


def _varying(x: Array) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def vary_like(values: T, *others: Any) -> T:
    """Under `shard_map`, marks `values` as varying over every axis that any argument varies over.

    A custom derivative must give each input a cotangent of that input's own type. After this, the
    sum over devices is the transpose of the marking, which JAX does.
    """
    axes = frozenset().union(*map(_varying, jax.tree.leaves((values, others))))

    def mark(x: Array) -> Array:
        missing = tuple(axes - _varying(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, values)


def _meshes(values: Any) -> list[Any]:
    own = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(values)]
    return [*own, jax.sharding.get_abstract_mesh()]


def explicit_mesh(*values: Any) -> AbstractMesh | None:
    """The mesh with explicit axes that these arrays are on, or that is set, if there is one."""
    return next((mesh for mesh in _meshes(values) if mesh.explicit_axes), None)


def is_partitioned(*values: Any) -> bool:
    """Whether XLA may be splitting any of these arrays over devices."""
    return any(
        size > 1 and kind != AxisType.Manual
        for mesh in _meshes(values)
        for size, kind in zip(mesh.axis_sizes, mesh.axis_types or ())
    )


def in_whole_parts(x: Array, axes: tuple[int, ...], multiple: int) -> Array:
    """Gathers `axes` if explicit sharding splits their row into other than such multiples."""
    sharding = jax.typeof(x).sharding
    split = [axis for axis in axes if sharding.spec[axis]]
    part = math.prod(sharding.shard_shape(x.shape)[axis] for axis in axes) if split else 0
    if not split or (split == [axes[0]] and part % multiple == 0):
        return x
    spec = (None if axis in axes else names for axis, names in enumerate(sharding.spec))
    return jax.reshard(x, sharding.update(spec=jax.P(*spec)))


def on_auto_axes(function: Callable[..., T], like: Callable[[], Any], *args: Any) -> T:
    """`function(*args)`, leaving the shardings inside it to XLA even on a mesh of explicit axes.

    Packing reshapes arrays in ways that explicit sharding refuses to follow. The result is
    sharded as `like()` would be, which is traced only on such a mesh.
    """
    mesh = explicit_mesh(args)
    if mesh is None:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        shardings = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, like())
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(
            *args
        )
