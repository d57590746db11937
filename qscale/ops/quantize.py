"""`quantize`, `fake_quantize` and `dequantize`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from qscale.numerics import encoding, imitation
from qscale.numerics.encoding import Encoded, Request
from qscale.numerics.groups import canonical_axes
from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer, as_quantizer
from qscale.numerics.random import Seed, make_seed
from qscale.numerics.scales import State
from qscale.numerics.tangents import with_value
from qscale.ops import backend
from qscale.ops.sharding import in_whole_parts, on_auto_axes, vary_like


def as_float(x: ArrayLike) -> Array:
    """`x` as a float array. Integers and booleans become float32."""
    if isinstance(x, QArray):
        raise TypeError(f"Expected a float array, got {x}. Call .dequantize() on it first.")
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"Only real arrays can be quantized, got {x.dtype}.")
    return x.astype(x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.float32)


def require_key(key: Array | None, quantizer: Quantizer, role: str) -> Array:
    """`key`, or an error that says how to give one."""
    if key is None:
        raise ValueError(
            f"{role} is {quantizer}, which needs a random key. Give a function key=..., one "
            "from quantize_fn quant_key=..., and a Linen model or layer either layer(x, rng) or "
            "apply(..., rngs={'quant': key}). A Quant layer under nn.scan or nn.vmap in a float "
            "model also needs 'quant' in split_rngs."
        )
    return key


def rounding_seed(key: Array | None, quantizer: Quantizer, role: str) -> Seed | None:
    """The seed for stochastic rounding in `role`, if it has any."""
    return make_seed(require_key(key, quantizer, role), role) if quantizer.stochastic else None


def with_noise(
    values: Array, x: Array, quantizer: Quantizer, key: Array | None, role: str
) -> Array:
    """The rounded `values` of `x`, with the quantizer's noise if it has any."""
    if not quantizer.noise:
        return values
    seed = make_seed(require_key(key, quantizer, role), f"{role} noise")
    return with_value(values, encoding.add_noise(values, x, quantizer.noise, seed))


def _examples(x: Array, role: str) -> int:
    return x.shape[0] if role == "act" and x.ndim > 1 else 1


def encode_operand(
    x: Array,
    state: State | None,
    key: Array | None,
    request: Request,
    implementation: str,
    role: str,
) -> tuple[Array, Encoded]:
    """The carrier of x's gradient (see `encoding.carrier`), and x's codes and mask."""
    state = encoding.usable_state(state, x.shape, request)
    seed = rounding_seed(key, request.quantizer, role)
    encoded = backend.encode(*lax.stop_gradient((x, state)), seed, request, implementation)
    return encoding.carrier(x, encoded, state, request, _examples(x, role)), encoded


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def fake_quantize_operand(
    x: Array,
    state: State | None,
    key: Array | None,
    request: Request,
    implementation: str,
    role: str,
) -> Array:
    """`fake_quantize`, with its arguments resolved."""

    def run(x: Array, state: State | None, key: Array | None) -> Array:
        x, state = vary_like((x, state), key)
        state = encoding.usable_state(state, x.shape, request)
        seed = rounding_seed(key, request.quantizer, role)
        values, encoded = backend.round_trip(
            *lax.stop_gradient((x, state)), seed, request, implementation
        )
        carrier = encoding.carrier(x, encoded, state, request, _examples(x, role))
        return with_value(carrier, with_noise(values, x, request.quantizer, key, role))

    return on_auto_axes(run, lambda: x, x, state, key)


@functools.partial(jax.jit, static_argnums=(3, 4))
def quantize_operand(
    x: Array, state: State | None, key: Array | None, request: Request, implementation: str
) -> QArray:
    """`quantize`, with its arguments resolved."""
    block, native = request.groups(x.shape).block, request.quantizer.element.native
    x = in_whole_parts(x, request.axes, math.lcm(block or 1, 1 if native else 32))
    return encode_operand(x, state, key, request, implementation, "The quantizer")[1].coded.pack()


def _request(x: Array, quantizer: Quantizer | str, axis: int | Sequence[int]) -> Request:
    return Request(as_quantizer(quantizer), canonical_axes(axis, x.ndim))


def quantize(
    x: ArrayLike,
    quantizer: Quantizer | str,
    *,
    axis: int | Sequence[int] = -1,
    key: Array | None = None,
    implementation: str = "auto",
    state: State | None = None,
) -> QArray:
    """Quantizes `x` to packed codes. No gradient flows through the result.

    Args:
        x: A real array.
        quantizer: A `Quantizer`, or a format's name.
        axis: The axis or axes that one scale spans, and that blocks run along.
        key: A random key, for stochastic rounding.
        implementation: "auto", "xla", "pallas" or "interpret".
        state: The stored scale, for a rule that has one. See `initial_state`.
    """
    backend.check_implementation(implementation)
    x = as_float(x)
    return quantize_operand(x, state, key, _request(x, quantizer, axis), implementation)


def fake_quantize(
    x: ArrayLike,
    quantizer: Quantizer | str,
    *,
    axis: int | Sequence[int] = -1,
    key: Array | None = None,
    implementation: str = "auto",
    state: State | None = None,
) -> Array:
    """`quantize(...).dequantize()` plus the quantizer's noise, with the estimator's gradient."""
    backend.check_implementation(implementation)
    x = as_float(x)
    request = _request(x, quantizer, axis)
    return fake_quantize_operand(x, state, key, request, implementation, "The quantizer")


def dequantize(tree: Any) -> Any:
    """Turns every `QArray` in a pytree into floats.

    Args:
        tree: A `QArray`, or a pytree such as packed variables. Flax boxes on the parts of a
            `QArray` are dropped, since they name the axes of its codes.

    Returns:
        The same tree, with an array of its own shape and dtype in place of each `QArray`.
    """

    def is_packed(node: Any) -> bool:
        return isinstance(node, QArray)

    return jax.tree.map(lambda x: x.dequantize() if is_packed(x) else x, tree, is_leaf=is_packed)


def quantize_like(x: ArrayLike, q: QArray, axes: int | Sequence[int]) -> QArray:
    """Quantizes new rows as those of `q` were, so that they can be written into it.

    Args:
        x: Real values, of any shape. No gradient flows to them.
        q: An array with a scale for each row or block, or with no scale.
        axes: The axes of `x` that its rows run along.

    Returns:
        A `QArray` with the shape of `x`, and the format, granularity and dtypes of `q`.
    """
    if q.tensor_scale is not None or (q.groups.granularity == "tensor" and q.scale is not None):
        raise ValueError(
            f"{q} has one scale for the whole tensor, but writes need a scale for each row. "
            "Quantize it with granularity='axis' or in blocks, in any format but 'nvfp4'."
        )
    x = lax.stop_gradient(as_float(x))
    axes = canonical_axes(axes, x.ndim)
    x = in_whole_parts(x, axes, math.lcm(q.groups.block or 1, 1 if q.format.native else 32))
    return imitation.encode_like(x, q.unboxed(), axes)


@functools.partial(jax.jit, static_argnums=1)
def _initial_state(x: Array, request: Request) -> State:
    axes = None if request.quantizer.granularity == "tensor" else request.axes
    return {name: value.squeeze(axes) for name, value in encoding.measure(x, request).items()}


def initial_state(
    x: ArrayLike, quantizer: Quantizer | str, *, axis: int | Sequence[int] = -1
) -> State:
    """The stored scale that suits `x`: scalars for a tensor's scale, else one for each row."""
    x = lax.stop_gradient(as_float(x))
    request = _request(x, quantizer, axis)
    if request.quantizer.rule.collection is None:
        raise ValueError(f"{request.quantizer} has no stored scale, so it needs no state.")
    return _initial_state(x, request)
