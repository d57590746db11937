"""Identities with a chosen derivative, from which estimators are built.

All work in forward and reverse mode, and to any order.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from qscale.numerics.formats import widen
from qscale.numerics.packing import pack_mask, unpack_mask

_Pair = tuple[Array, Array]


@jax.custom_jvp
def _with_value(carrier: Array, value: Array) -> Array:
    return value


@_with_value.defjvp
def _with_value_jvp(primals: _Pair, tangents: _Pair) -> tuple[Array, Array]:
    return _with_value(*primals), tangents[0]


def with_value(carrier: Array, value: Array) -> Array:
    """`value`, with the derivative of `carrier`. Unlike x + stop_gradient(y - x), it is exact."""
    return _with_value(carrier, lax.stop_gradient(value))


@jax.custom_jvp
def scale_tangent(x: Array, slope: Array) -> Array:
    """`x`, with derivative `slope`. Where that is 0, so is the gradient, whatever arrives."""
    return x


@scale_tangent.defjvp
def _scale_tangent_jvp(primals: _Pair, tangents: _Pair) -> tuple[Array, Array]:
    x, slope = primals
    wide = widen(tangents[0])
    tangent = jnp.where(slope.astype(bool), slope.astype(wide.dtype) * wide, 0)
    return scale_tangent(x, slope), tangent.astype(x.dtype)


@jax.custom_jvp
def mask_tangent(x: Array, mask: Array) -> Array:
    """`x`, with derivative 1 where the packed `mask` is set and 0 elsewhere."""
    return x


@mask_tangent.defjvp
def _mask_tangent_jvp(primals: _Pair, tangents: _Pair) -> tuple[Array, Array]:
    return mask_tangent(*primals), _gate_p.bind(tangents[0], primals[1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def first_order_only(refusal: str, codes: Any, source: Any) -> Any:
    """`codes`, for a rule that is itself a derivative. Codes would make the next one silently 0.

    Differentiating by `source`, which they were made from, raises a TypeError that says `refusal`.
    """
    return codes


@first_order_only.defjvp
def _refuse(refusal: str, primals: Any, tangents: Any) -> Any:
    raise TypeError(refusal)


def pass_where(x: Array, condition: Array) -> Array:
    """`x`, with a gradient only where `condition` holds. It keeps one bit an element."""
    sharding = jax.typeof(condition).sharding
    if condition.ndim and sharding.spec[-1] and sharding.shard_shape(condition.shape)[-1] % 8:
        return scale_tangent(x, condition)  # A byte would span two devices.
    return mask_tangent(x, pack_mask(condition))


# A primitive, since JAX would otherwise unpack the mask in the forward pass and save that.
_gate_p = Primitive("qscale_gate")


def _gate(tangent: Array, mask: Array) -> Array:
    return jnp.where(unpack_mask(mask, tangent.shape), tangent, 0)


def _gate_batched(
    axis: Any, args: _Pair, dims: tuple[int | None, int | None]
) -> tuple[Array, int | None]:
    if all(dim is None for dim in dims):
        return _gate_p.bind(*args), None
    tangent, mask = (
        jnp.broadcast_to(a, (axis.size, *a.shape)) if dim is None else jnp.moveaxis(a, dim, 0)
        for a, dim in zip(args, dims)
    )
    if tangent.ndim == 1:  # A batch of scalars, each with a byte of its own.
        return _gate_p.bind(tangent[:, None], mask)[:, 0], 0
    return _gate_p.bind(tangent, mask), 0


_gate_p.def_impl(jax.jit(_gate))
_gate_p.def_abstract_eval(lambda tangent, mask: tangent)
mlir.register_lowering(_gate_p, mlir.lower_fun(_gate, multiple_results=False))
ad.deflinear2(_gate_p, lambda cotangent, tangent, mask: (_gate_p.bind(cotangent, mask), None))
ad.defjvp(_gate_p, lambda dot, tangent, mask: _gate_p.bind(dot, mask), None)
batching.fancy_primitive_batchers[_gate_p] = _gate_batched
