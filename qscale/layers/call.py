"""One call of a quantized layer, in any framework: its key, its stored scales and its bias."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, ParamSpec

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale.layers.state import Host, stored_scale
from qscale.numerics.encoding import Request
from qscale.numerics.groups import Axes
from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.random import text_salt
from qscale.numerics.scales import State
from qscale.ops.backend import check_implementation
from qscale.ops.config import FORWARD_ROLES, ConfigLike, QuantConfig, as_config
from qscale.ops.conv import mask_kernel
from qscale.ops.quantize import fake_quantize_operand

P = ParamSpec("P")


@dataclasses.dataclass(frozen=True)
class Options:
    """What a quantized layer takes beyond its float counterpart."""

    config: QuantConfig
    implementation: str = "auto"
    axis_name: Any = None

    @classmethod
    def make(cls, config: ConfigLike, implementation: str, axis_name: Any) -> "Options":
        """Checks users' values."""
        check_implementation(implementation)
        names = tuple(axis_name) if isinstance(axis_name, list) else axis_name
        return cls(as_config(config), implementation, names)


class Operands(NamedTuple):
    """A layer's arrays."""

    x: Array
    kernel: Array | QArray
    bias: Array | None = None
    mask: Array | None = None


@dataclasses.dataclass(frozen=True)
class Site:
    """A call, as a listener sees it.

    Attributes:
        path: The module's path, which is also its place in the variables.
        kind: "dense", "conv", "conv_transpose", "einsum", "attend" or "lookup".
        parameter: The kernel's name among the module's parameters.
        axes: The kernel's contracted axes.
        config: The layer's config.
        operands: The arrays. The kernel is masked, and rounded to the layer's dtype if it has one.
        scales: The stored scales, by role.
        key: The layer's random key, if it has one.
        stored: The kernel as the layer read it from its variables.
        rounded_to: The layer's dtype, if it names one.
        twin: The stock Linen layer with the same options, if there is one.
    """

    path: tuple[str, ...]
    kind: str
    parameter: str
    axes: Axes
    config: QuantConfig
    operands: Operands
    scales: dict[str, State]
    key: Array | None
    stored: Array | QArray
    rounded_to: Any = None
    twin: Any = None


Listener = Callable[[Site, Callable[[Operands], Array]], Array]
"""`listener(site, run)` returns the layer's output, which `run(site.operands)` computes."""

# A user context is part of every jit cache's key, so no cached trace hides a layer from a listener.
_listener = jax.make_user_context(None)

LAYER_SCOPE = "qscale_layer"
"""The named scope of all that a layer computes."""


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Sends each layer call traced inside through `listener`. Layers ignore `axis_name`."""
    with _listener(lambda site, run: listener(site, run)):  # A new value, so a new cache entry.
        yield


def is_plain(options: Options, kernel: Any) -> bool:
    """Whether the call can be left to the float layer."""
    return options.config.empty and not isinstance(kernel, QArray) and _listener.value is None


def _key(host: Host, options: Options, rng: Array | None, axis_name: Any) -> Array | None:
    if not options.config.random:
        return None
    if rng is not None:  # Users give one key to many layers.
        key = jax.random.fold_in(rng, text_salt("/".join(host.path)))
    elif (key := host.key()) is None:  # type: ignore[assignment]
        # A dummy, where only shapes matter. Drawing on "params" would change the initial values.
        return jax.random.key(0) if host.initializing else None
    return key if axis_name is None else jax.random.fold_in(key, lax.axis_index(axis_name))


def _rounded_to(dtype: Any, x: Any) -> Any:
    return x if dtype is None or not isinstance(x, Array) else x.astype(dtype).astype(x.dtype)


def _quantize_bias(site: Site, bias: Array | None, implementation: str) -> Array | None:
    role = site.config.bias
    if bias is None or role is None:
        return bias
    if not isinstance(role, Quantizer):
        return role(bias)
    request, state = Request(role, tuple(range(bias.ndim))), site.scales.get("bias")
    return fake_quantize_operand(bias, state, site.key, request, implementation, "bias")


def _in_layer_scope(function: Callable[P, Array]) -> Callable[P, Array]:
    @functools.wraps(function)
    def scoped(*args: P.args, **kwargs: P.kwargs) -> Array:
        with jax.named_scope(LAYER_SCOPE):
            return function(*args, **kwargs)

    return scoped


@_in_layer_scope
def call_layer(
    host: Host,
    options: Options,
    operands: Operands,
    function: Callable[..., Array],
    *,
    kind: str,
    axes: Axes,
    parameter: str = "kernel",
    dtype: Any = None,
    rng: Array | None = None,
    twin: Any = None,
) -> Array:
    """Calls `function(operands, config=, key=, implementation=, scales=)` for a layer.

    Args:
        host: The layer's variables and random stream.
        options: Its quantization options.
        operands: Its input and parameters. `function` gets the kernel masked, the bias quantized.
        function: Its arithmetic.
        kind: See `Site`.
        axes: The kernel's contracted axes.
        parameter: The kernel's name among the parameters.
        dtype: The dtype that the layer computes in, if it names one.
        rng: The key that the user passed to the call.
        twin: See `Site`.
    """
    config, listener = options.config, _listener.value
    axis_name = options.axis_name if host.on_devices and listener is None else None
    stored = jax.tree.map(jnp.asarray, operands.kernel)
    kernel = mask_kernel(stored, operands.mask)[0]
    bias = None if operands.bias is None else _rounded_to(dtype, jnp.asarray(operands.bias))
    operands = operands._replace(kernel=_rounded_to(dtype, kernel), bias=bias)
    tensors: dict[str, tuple[Any, Axes] | None] = {
        "weight": None if isinstance(kernel, QArray) else (operands.kernel, axes),
        "act": None if kind == "lookup" else (operands.x, ()),
        "bias": None if bias is None else (bias, tuple(range(bias.ndim))),
    }
    scales = {}
    for name in FORWARD_ROLES:
        role, tensor = getattr(config, name), tensors[name]
        if isinstance(role, Quantizer) and role.rule.collection and tensor is not None:
            scales[name] = stored_scale(host, name, role, *tensor, axis_name)
    key = _key(host, options, rng, axis_name)
    site = Site(
        host.path, kind, parameter, axes, config, operands, scales, key, stored, dtype, twin
    )

    def run(operands: Operands) -> Array:
        implementation = options.implementation
        operands = operands._replace(bias=_quantize_bias(site, operands.bias, implementation))
        return function(
            operands, config=config, key=key, implementation=implementation, scales=scales
        )

    try:
        return run(operands) if listener is None else listener(site, run)
    except Exception as error:
        error.add_note(f"This happened in the layer at /{'/'.join(host.path)}.")
        raise
