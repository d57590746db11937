"""The NNX layers. Each is Flax's own layer, rewritten as `quantize_model` rewrites a model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax import Array

from qscale.numerics.qarray import QArray
from qscale.numerics.random import text_salt
from qscale.ops.config import ConfigLike, QuantConfig, as_config
from qscale.transform.adapters.nnx import set_view
from qscale.transform.adapters.nnx_calls import call_method
from qscale.transform.rules import Rules
from qscale.transform.stored import RUNNING


def _own_key(rngs: nnx.Rngs) -> Array:
    """A key for one layer. Drawing on the parameters' stream would change later initial values."""
    if RUNNING in rngs:
        return rngs[RUNNING]()
    stream = rngs["params"]
    salted = jax.random.fold_in(stream.key[...], text_salt(RUNNING))
    return jax.random.fold_in(salted, stream.count[...])


class QuantLayer(nnx.Module):
    """What every quantized NNX layer adds to the arguments of Flax's.

    Args:
        config: A `QuantConfig`, a mapping of its fields, a preset's name, or None for float.
        implementation: "auto", "xla", "pallas" or "interpret".
        axis_name: The devices' axis under `pmap` or `shard_map`. Scale state is reduced over it,
            and its index is folded into the random key.
    """

    def __init__(
        self,
        *args: Any,
        config: ConfigLike = None,
        implementation: str = "auto",
        axis_name: Any = None,
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        rules = Rules.make(config, None, implementation, axis_name, is_layer=True)
        super().__init__(*args, rngs=rngs, **kwargs)  # type: ignore[call-arg]
        self.layer_rules = rules
        stream = nnx.RngStream(_own_key(rngs), tag=RUNNING) if rules.is_random else None
        self.quant_rngs = nnx.data(stream)
        # BatchNorm's name, which `model.eval()` and `model.train()` set.
        self.use_running_average = False

    @property
    def config(self) -> QuantConfig:
        """The layer's own config."""
        return as_config(self.layer_rules.config)

    @config.setter
    def config(self, config: ConfigLike) -> None:
        self.layer_rules = dataclasses.replace(self.layer_rules, config=as_config(config))

    set_view = set_view


def _call(layer: Any, method: Callable[..., Array], *args: Any, rng: Array | None) -> Array:
    """Flax's `method` of the layer. A key may follow the input, as in `layer(x, rng)`."""
    rules = layer.layer_rules
    if rng is None:
        rng = next((x for x in args[1:] if isinstance(x, Array)), None)
        args = (args[0], *(None if x is rng else x for x in args[1:]))
    kernel = layer.embedding if isinstance(layer, nnx.Embed) else layer.kernel
    if rules.config.empty and not isinstance(kernel.get_raw_value(), QArray):
        return method(layer, *args)
    if rng is not None and layer.quant_rngs is not None:
        # A layer does not know its path, so its own seed tells it from others given the same key.
        rng = jax.random.fold_in(rng, jax.random.key_data(layer.quant_rngs.key[...])[-1])
    return call_method(layer, rules, method, args, {}, rng)


class QuantLinear(QuantLayer, nnx.Linear):
    """`nnx.Linear`, quantized as `config` says. `rng` replaces the layer's random stream."""

    def __call__(self, inputs: Array, out_sharding: Any = None, rng: Array | None = None) -> Array:
        return _call(self, nnx.Linear.__call__, inputs, out_sharding, rng=rng)


class QuantLinearGeneral(QuantLayer, nnx.LinearGeneral):
    """`nnx.LinearGeneral`, quantized as `config` says. `rng` replaces the layer's random stream."""

    def __call__(self, inputs: Array, out_sharding: Any = None, rng: Array | None = None) -> Array:
        return _call(self, nnx.LinearGeneral.__call__, inputs, out_sharding, rng=rng)


class QuantConv(QuantLayer, nnx.Conv):
    """`nnx.Conv`, quantized as `config` says. `rng` replaces the layer's random stream."""

    def __call__(self, inputs: Array, out_sharding: Any = None, rng: Array | None = None) -> Array:
        return _call(self, nnx.Conv.__call__, inputs, out_sharding, rng=rng)


class QuantConvTranspose(QuantLayer, nnx.ConvTranspose):
    """`nnx.ConvTranspose`, quantized as `config` says. `rng` replaces the layer's random stream."""

    def __call__(self, inputs: Array, rng: Array | None = None) -> Array:
        return _call(self, nnx.ConvTranspose.__call__, inputs, rng=rng)


class QuantEinsum(QuantLayer, nnx.Einsum):
    """`nnx.Einsum`, quantized as `config` says. `rng` replaces the layer's random stream."""

    def __call__(
        self,
        inputs: Array,
        einsum_str: str | None = None,
        out_sharding: Any = None,
        rng: Array | None = None,
    ) -> Array:
        return _call(self, nnx.Einsum.__call__, inputs, einsum_str, out_sharding, rng=rng)


class QuantEmbed(QuantLayer, nnx.Embed):
    """`nnx.Embed`, quantized with a scale for each row. A lookup uses only the `weight` role."""

    def __call__(self, inputs: Array, out_sharding: Any = None, rng: Array | None = None) -> Array:
        return _call(self, nnx.Embed.__call__, inputs, out_sharding, rng=rng)

    def attend(self, query: Array, out_sharding: Any = None, rng: Array | None = None) -> Array:
        """The product of `query` with every row of the table."""
        return _call(self, nnx.Embed.attend, query, out_sharding, rng=rng)
