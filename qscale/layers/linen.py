"""The Linen layers. Each is Flax's layer, with its call sent through `call_linen`."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from jax import Array

from qscale.layers import kinds
from qscale.layers.call import Operands, Options, call_layer, is_plain
from qscale.layers.state import COLLECTION, Host
from qscale.numerics.qarray import QArray
from qscale.ops.config import ConfigLike

imposed = jax.make_user_context(None)
"""What `quantize_model` puts in force: a value with the method `options(module, own_options)`.

A user context is part of every jit cache's key, so a model and its twin never share a trace.
"""

TWIN = "qscale_twin"
"""The name of every twin, by which `quantize_model` knows to leave it alone."""


class LinenHost(Host):
    """A bound Linen module's variables and random stream."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.path, self.initializing = module, module.path, module.is_initializing()

    def read(self, collection: str, name: str) -> Any:
        return nn.meta.unbox(self.module.get_variable(collection, name))

    def write(self, collection: str, name: str, value: Array) -> None:
        self.module.put_variable(collection, name, value)

    def mutable(self, collection: str) -> bool:
        return self.module.is_mutable_collection(collection)

    def key(self) -> Array | None:
        return self.module.make_rng(COLLECTION) if self.module.has_rng(COLLECTION) else None


def call_linen(
    module: Any,
    kind: kinds.Kind,
    options: Options,
    float_call: Callable[[], Array],
    x: Array,
    rng: Array | None = None,
    **changes: Any,
) -> Array:
    """Runs a bound Flax layer quantized.

    Args:
        module: The layer.
        kind: Which method of which Flax layer is being called.
        options: How to quantize it.
        float_call: Flax's own method, on the same arguments.
        x: The input.
        rng: The key that the user passed to the call.
        **changes: Options of the layer that this call replaces.
    """
    host = LinenHost(module)
    names = (kind.parameter, "bias") if getattr(module, "use_bias", False) else (kind.parameter,)
    parameters = [host.read("params", name) for name in names]
    if is_plain(options, parameters[0]):
        return float_call()
    if any(parameter is None for parameter in parameters):
        float_call()  # Flax makes the parameters, or says why it cannot.
        parameters = [host.read("params", name) for name in names]
    if isinstance(module, nn.Embed):  # A subclass's `setup` may have changed the table.
        parameters = [module.embedding]
    twin = kinds.make_twin(kind.base, module, name=TWIN, **changes)

    def function(operands: Operands, **options: Any) -> Array:
        with imposed(None):  # Equal layers of all models then share one trace.
            return kinds.run(kind, twin, operands, **options)

    mask = module.mask if isinstance(module, nn.Conv | nn.ConvTranspose) else None
    return call_layer(
        host,
        options,
        Operands(x, *parameters)._replace(mask=mask),
        function,
        kind=kind.name,
        axes=kind.axes(twin, x, parameters[0].ndim),
        parameter=kind.parameter,
        dtype=module.dtype,
        rng=rng,
        twin=twin,
    )


def set_up_embedding(module: Any, float_setup: Callable[[], None]) -> None:
    """`nn.Embed.setup`, whose check of the table's shape would refuse a packed one."""
    table = LinenHost(module).read("params", "embedding")
    if isinstance(table, QArray):
        module.embedding = table
    else:
        float_setup()


class QuantModule(nn.Module):
    """The fields that every quantized Linen layer adds.

    Attributes:
        config: A `QuantConfig`, a mapping of its fields, a preset's name, or None for float.
        implementation: "auto", "xla", "pallas" or "interpret".
        axis_name: The devices' axis under `pmap` or `shard_map`. Scale state is reduced over it,
            and its index is folded into the random key.
    """

    config: ConfigLike = None
    implementation: str = "auto"
    axis_name: Any = None

    def __post_init__(self) -> None:
        # Checked now, and stored in a form that can be hashed.
        options = Options.make(self.config, self.implementation, self.axis_name)
        self.config, self.axis_name = options.config, options.axis_name
        super().__post_init__()

    @property
    def options(self) -> Options:
        """The three fields together, or what `quantize_model` puts in their place."""
        own = Options.make(self.config, self.implementation, self.axis_name)
        return own if imposed.value is None else imposed.value.options(self, own)


class QuantDense(QuantModule, nn.Dense):
    """`nn.Dense`, quantized. `rng` replaces the "quant" random stream."""

    @nn.compact
    def __call__(self, inputs: Array, rng: Array | None = None) -> Array:
        flax = functools.partial(super().__call__, inputs)
        return call_linen(self, kinds.DENSE, self.options, flax, inputs, rng)


class QuantDenseGeneral(QuantModule, nn.DenseGeneral):
    """`nn.DenseGeneral`, quantized. `rng` replaces the "quant" random stream."""

    @nn.compact
    def __call__(self, inputs: Array, rng: Array | None = None) -> Array:
        flax = functools.partial(super().__call__, inputs)
        return call_linen(self, kinds.DENSE_GENERAL, self.options, flax, inputs, rng)


class QuantConv(QuantModule, nn.Conv):
    """`nn.Conv`, quantized. `rng` replaces the "quant" random stream."""

    @nn.compact
    def __call__(self, inputs: Array, rng: Array | None = None) -> Array:
        flax = functools.partial(super().__call__, inputs)
        return call_linen(self, kinds.CONV, self.options, flax, inputs, rng)


class QuantConvTranspose(QuantModule, nn.ConvTranspose):
    """`nn.ConvTranspose`, quantized. `rng` replaces the "quant" random stream."""

    @nn.compact
    def __call__(self, inputs: Array, rng: Array | None = None) -> Array:
        flax = functools.partial(super().__call__, inputs)
        return call_linen(self, kinds.CONV_TRANSPOSE, self.options, flax, inputs, rng)


class QuantEinsum(QuantModule, nn.Einsum):
    """`nn.Einsum`, quantized. `rng` replaces the "quant" random stream."""

    @nn.compact
    def __call__(
        self, inputs: Array, einsum_str: str | None = None, rng: Array | None = None
    ) -> Array:
        if rng is None and isinstance(einsum_str, Array):  # layer(x, rng), as for the other layers.
            einsum_str, rng = None, einsum_str
        flax = functools.partial(super().__call__, inputs, einsum_str)
        merged = nn.merge_param("einsum_str", self.einsum_str, einsum_str)
        return call_linen(self, kinds.EINSUM, self.options, flax, inputs, rng, einsum_str=merged)


class QuantEmbed(QuantModule, nn.Embed):
    """`nn.Embed`, quantized with a scale for each row. A lookup uses only the `weight` role."""

    def setup(self) -> None:
        set_up_embedding(self, super().setup)

    def __call__(self, inputs: Array, rng: Array | None = None) -> Array:
        flax = functools.partial(super().__call__, inputs)
        return call_linen(self, kinds.LOOK_UP, self.options, flax, inputs, rng)

    def attend(self, query: Array, rng: Array | None = None) -> Array:
        """The product of `query` with every row of the table."""
        flax = functools.partial(super().attend, query)
        return call_linen(self, kinds.ATTEND, self.options, flax, query, rng)
