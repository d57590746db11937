"""Runs an NNX layer on the core, through the Linen layer that has the same options."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.nnx.nn import dtypes
from jax import Array

from qscale.layers import kinds
from qscale.layers.call import Operands, call_layer, is_plain
from qscale.layers.linen import TWIN
from qscale.nnx.host import NnxHost
from qscale.ops.dot import parse_einsum

reached: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("reached", default=None)
"""While a subclass's method runs, the layers that have come through `call_nnx`."""


@dataclasses.dataclass(frozen=True)
class _Promotion:
    """NNX's `promote_dtype` takes a tuple, where Linen's takes several arguments."""

    function: Callable[..., Any]

    def __call__(self, *arrays: Any, **options: Any) -> Any:
        return self.function(arrays, **options)


@dataclasses.dataclass(frozen=True)
class _WithKeywords:
    """A kind's function, with keywords for its product that the Linen layer has no field for."""

    function: Callable[..., Array]
    keywords: tuple[tuple[str, Any], ...]

    def __call__(self, twin: Any, operands: Operands, **options: Any) -> Array:
        return self.function(twin, operands, **dict(self.keywords), **options)


def obstacle(layer: Any) -> str | None:
    """Why `call_nnx` would not compute what the layer does, if it would not."""
    stock = {"einsum_op": jnp.einsum, "dot_general_cls": None}
    stock |= {name: getattr(jax.lax, name) for name in ("dot_general", "conv_general_dilated")}
    custom = (hook for hook, op in stock.items() if getattr(layer, hook, None) not in (None, op))
    return next((f"it has its own {hook}" for hook in custom), None)


def _twin(layer: Any, kind: kinds.Kind, changes: dict[str, Any]) -> Any:
    promote = layer.promote_dtype
    promote = nn.dtypes.promote_dtype if promote is dtypes.promote_dtype else _Promotion(promote)
    if kind.parameter == "kernel":
        changes["use_bias"] = layer.bias is not None
        if kind is not kinds.EINSUM:
            changes["features"] = layer.out_features
    return kinds.make_twin(kind.base, layer, name=TWIN, promote_dtype=promote, **changes)


def _function(layer: Any, kind: kinds.Kind, twin: Any, out_sharding: Any) -> Callable[..., Array]:
    keywords = {"out_sharding": None if kind is kinds.LOOK_UP else out_sharding}
    if not hasattr(twin, "preferred_element_type"):
        keywords["preferred_element_type"] = getattr(layer, "preferred_element_type", None)
    if given := tuple(item for item in keywords.items() if item[1] is not None):
        kind = kind._replace(function=_WithKeywords(kind.function, given))
    run = functools.partial(kinds.run, kind, twin)
    if kind is not kinds.LOOK_UP or out_sharding is None:
        return run

    def look_up(operands: Operands, config: Any, implementation: str, **arrays: Any) -> Array:
        static = dict(config=config, implementation=implementation)
        sharded = jax.sharding.auto_axes(
            lambda operands, arrays: run(operands, **static, **arrays), out_sharding=out_sharding
        )
        return sharded(operands, arrays)

    return look_up


def _einsum_bias(twin: Any, x: Array, bias: Array) -> Array:
    """NNX takes a bias of any shape that has the right size."""
    _, rhs, out = parse_einsum(twin.einsum_str, jnp.shape(x), twin.shape)
    return bias.reshape([twin.shape[rhs.index(letter)] for letter in out if letter in rhs])


def call_nnx(
    layer: Any,
    kind: kinds.Kind,
    float_call: Callable[[], Array],
    x: Array,
    rng: Array | None,
    out_sharding: Any = None,
    **changes: Any,
) -> Array:
    """`call_linen` for an NNX layer. `changes` are the twin's fields that NNX names otherwise."""
    if (layers := reached.get()) is not None:
        layers.append(layer)
    host, options = NnxHost(layer), layer.quant_options
    kernel = host.read("params", kind.parameter)
    if is_plain(options, kernel):
        return float_call()
    twin = _twin(layer, kind, changes)
    bias = host.read("params", "bias") if kind.parameter == "kernel" else None
    if kind is kinds.EINSUM and bias is not None:
        bias = _einsum_bias(twin, x, bias)
    mask = host.read("params", "mask") if kind.name.startswith("conv") else None
    if rng is not None and layer.quant_rngs is not None:
        # A layer may not know its path, so its own seed tells it from others given the same key.
        rng = jax.random.fold_in(rng, jax.random.key_data(layer.quant_rngs.key[...])[-1])
    return call_layer(
        host,
        options,
        Operands(x, kernel, bias, mask),
        _function(layer, kind, twin, out_sharding),
        kind=kind.name,
        axes=kind.axes(twin, x, kernel.ndim),
        parameter=kind.parameter,
        dtype=layer.dtype,
        rng=rng,
        twin=twin,
    )
