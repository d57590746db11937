"""The NNX layers. Each is Flax's layer, with its call sent through `call_nnx`."""

import dataclasses
import functools
from typing import Any

import jax
from flax import nnx
from jax import Array

from qscale.layers import kinds
from qscale.layers.call import Options
from qscale.layers.state import COLLECTION
from qscale.nnx.call import call_nnx, obstacle
from qscale.numerics.random import text_salt
from qscale.ops.config import ConfigLike, QuantConfig, as_config


def _own_key(rngs: nnx.Rngs) -> Array:
    """A key for one layer. Drawing on the parameters' stream would change later initial values."""
    if COLLECTION in rngs:
        return rngs[COLLECTION]()
    stream = rngs["params"]
    salted = jax.random.fold_in(stream.key[...], text_salt(COLLECTION))
    return jax.random.fold_in(salted, stream.count[...])


class QuantLayer(nnx.Module):
    """What every quantized NNX layer adds to the arguments of Flax's.

    Args:
        config: A `QuantConfig`, a mapping of its fields, a preset's name, or None for float.
        implementation: "auto", "xla", "pallas" or "interpret".
        axis_name: The devices' axis under `pmap` or `shard_map`. Scale state is reduced over it,
            and its index is folded into the random key.
    """

    # `calibrate` sets this on a copy, to learn the shapes of the scales that it must make.
    quant_initializing = False

    def __init__(
        self,
        *args: Any,
        config: ConfigLike = None,
        implementation: str = "auto",
        axis_name: Any = None,
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        options = Options.make(config, implementation, axis_name)
        super().__init__(*args, rngs=rngs, **kwargs)  # type: ignore[call-arg]
        if reason := obstacle(self):
            raise ValueError(f"{type(self).__name__} cannot be quantized: {reason}.")
        self.set_quantization(options, _own_key(rngs) if options.config.random else None)

    def set_quantization(
        self, options: Options, key: Array | None, path: tuple[str, ...] = ()
    ) -> None:
        """Sets the options, the seed of the layer's stream, and the path that messages name."""
        self.quant_options, self.quant_path = options, path
        self.quant_rngs = nnx.data(None if key is None else nnx.RngStream(key, tag=COLLECTION))
        # BatchNorm's name, which `model.eval()` and `model.train()` set.
        self.use_running_average = getattr(self, "use_running_average", False)

    @property
    def config(self) -> QuantConfig:
        """The layer's config."""
        return self.quant_options.config

    @config.setter
    def config(self, config: ConfigLike) -> None:
        self.quant_options = dataclasses.replace(self.quant_options, config=as_config(config))

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`: whether running scales stand still."""
        if use_running_average is not None:
            self.use_running_average = use_running_average


def _sorted(out_sharding: Any, rng: Array | None) -> tuple[Array | None, Any]:
    """(rng, out_sharding), so that `layer(x, rng)` works as it does in Linen."""
    return (out_sharding, None) if isinstance(out_sharding, Array) else (rng, out_sharding)


class QuantLinear(QuantLayer, nnx.Linear):
    """`nnx.Linear`, quantized. `rng` replaces the layer's random stream."""

    def __call__(self, inputs: Array, out_sharding: Any = None, rng: Array | None = None) -> Array:
        rng, out_sharding = _sorted(out_sharding, rng)
        flax = functools.partial(super().__call__, inputs, out_sharding)
        return call_nnx(self, kinds.DENSE, flax, inputs, rng, out_sharding)


class QuantLinearGeneral(QuantLayer, nnx.LinearGeneral):
    """`nnx.LinearGeneral`, quantized. `rng` replaces the layer's random stream."""

    def __call__(self, inputs: Array, out_sharding: Any = None, rng: Array | None = None) -> Array:
        rng, out_sharding = _sorted(out_sharding, rng)
        flax = functools.partial(super().__call__, inputs, out_sharding)
        kind, batch = kinds.DENSE_GENERAL, tuple(self.batch_axis)
        return call_nnx(self, kind, flax, inputs, rng, out_sharding, batch_dims=batch)


class QuantConv(QuantLayer, nnx.Conv):
    """`nnx.Conv`, quantized. `rng` replaces the layer's random stream."""

    def __call__(self, inputs: Array, out_sharding: Any = None, rng: Array | None = None) -> Array:
        rng, out_sharding = _sorted(out_sharding, rng)
        flax = functools.partial(super().__call__, inputs, out_sharding)
        return call_nnx(self, kinds.CONV, flax, inputs, rng, out_sharding)


class QuantConvTranspose(QuantLayer, nnx.ConvTranspose):
    """`nnx.ConvTranspose`, quantized. `rng` replaces the layer's random stream."""

    def __call__(self, inputs: Array, rng: Array | None = None) -> Array:
        flax = functools.partial(super().__call__, inputs)
        return call_nnx(self, kinds.CONV_TRANSPOSE, flax, inputs, rng)


class QuantEinsum(QuantLayer, nnx.Einsum):
    """`nnx.Einsum`, quantized. `rng` replaces the layer's random stream."""

    def __call__(
        self,
        inputs: Array,
        einsum_str: str | None = None,
        out_sharding: Any = None,
        rng: Array | None = None,
    ) -> Array:
        rng, einsum_str = _sorted(einsum_str, rng)
        flax = functools.partial(super().__call__, inputs, einsum_str, out_sharding)
        fields = dict(einsum_str=einsum_str or self.einsum_str, shape=self.kernel_shape)
        return call_nnx(self, kinds.EINSUM, flax, inputs, rng, out_sharding, **fields)


class QuantEmbed(QuantLayer, nnx.Embed):
    """`nnx.Embed`, quantized with a scale for each row. A lookup uses only the `weight` role."""

    def __call__(self, inputs: Array, out_sharding: Any = None, rng: Array | None = None) -> Array:
        rng, out_sharding = _sorted(out_sharding, rng)
        flax = functools.partial(super().__call__, inputs, out_sharding)
        return call_nnx(self, kinds.LOOK_UP, flax, inputs, rng, out_sharding)

    def attend(self, query: Array, out_sharding: Any = None, rng: Array | None = None) -> Array:
        """The product of `query` with every row of the table."""
        rng, out_sharding = _sorted(out_sharding, rng)
        flax = functools.partial(super().attend, query, out_sharding)
        return call_nnx(self, kinds.ATTEND, flax, query, rng, out_sharding)
