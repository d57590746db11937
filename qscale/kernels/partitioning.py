"""Runs an elementwise kernel on each device's shard. XLA would gather its operands."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Jaxpr
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def _meshless() -> AbstractContextManager[None]:
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def _rule(shape: tuple[int, ...], operands: list[Array], results: int) -> str:
    """Shardy's rule: each axis that an operand shares with the first one is split alike."""

    def factors(i: int, sizes: tuple[int, ...]) -> str:
        return " ".join(f"a{a}" if n == shape[a] else f"b{i}_{a}" for a, n in enumerate(sizes))

    inputs = [factors(i, operand.shape) for i, operand in enumerate(operands)]
    return f"{', '.join(inputs)} -> {', '.join([inputs[0]] * results)}"


def _shardings(mesh: Mesh, arguments: Any) -> list[NamedSharding]:
    x = arguments[0]
    spec = [*x.sharding.spec, *[None] * (x.ndim - len(x.sharding.spec))]

    def follow(shape: tuple[int, ...]) -> NamedSharding:
        kept = (names if n == full else None for names, n, full in zip(spec, shape, x.shape))
        return NamedSharding(mesh, PartitionSpec(*kept))

    return [follow(argument.shape) for argument in arguments]


def _partitioned(function: Callable[..., list[Array]], *operands: Array) -> list[Array]:
    @jax.custom_batching.custom_vmap
    def run(*operands: Array) -> list[Array]:
        count = len(jax.eval_shape(function, *operands))

        def local(*shards: Array) -> list[Array]:
            with _meshless():
                return function(*shards)

        def partition(mesh: Mesh, arguments: Any, results: Any) -> tuple[Any, ...]:
            shardings = _shardings(mesh, arguments)
            return mesh, local, [shardings[0]] * count, tuple(shardings)

        call = custom_partitioning(lambda *operands: function(*operands))
        rule = _rule(operands[0].shape, list(operands), count)
        call.def_partition(partition, sharding_rule=rule)
        return call(*operands)

    @run.def_vmap
    def _(size: int, batched: list[bool], *operands: Array) -> tuple[list[Array], list[bool]]:
        stacked = [
            x if is_batched else jnp.broadcast_to(x, (size, *x.shape))
            for x, is_batched in zip(operands, batched)
        ]
        results = _partitioned(jax.vmap(function), *stacked)
        return results, [True] * len(results)

    return run(*operands)


def on_shards(function: Callable[..., Any], x: Array, *operands: Any) -> Any:
    """`function(x, *operands)`, whose results have x's shape and whose operands broadcast to it."""
    if not x.ndim:
        return function(x, *operands)
    leaves, tree = jax.tree.flatten((x, *operands))
    leaves = [jnp.expand_dims(leaf, range(x.ndim - leaf.ndim)) for leaf in leaves]
    results = jax.tree.structure(jax.eval_shape(function, *jax.tree.unflatten(tree, leaves)))

    def flat(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves)))

    return jax.tree.unflatten(results, _partitioned(flat, *leaves))


@functools.cache
def request_for_devices() -> Jaxpr:
    """A program that uses `on_shards`. JAX lowers that only if it saw such a program beforehand."""
    x = jax.ShapeDtypeStruct((1,), jnp.float32)
    with _meshless():
        return jax.make_jaxpr(functools.partial(on_shards, jnp.negative))(x).jaxpr
