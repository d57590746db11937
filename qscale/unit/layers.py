"""The unit-scaled Linen layers. Kernels start at variance 1. Biases and gains are off by default.

A dataclass lists its bases' fields first, so each layer's positional fields are in a base class.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from qscale.layers.linen import QuantModule, call_layer
from qscale.ops.quantize import as_float
from qscale.unit import features, lookup, products
from qscale.unit.factors import check_scale_for

_UNIT_NORMAL = nn.initializers.normal(1.0)


def _features_of(x: Array, spatial: int = 0) -> int:
    if x.ndim <= spatial:
        raise ValueError(
            f"inputs must have rank {spatial + 1} or more, with the features last, got shape "
            f"{x.shape}."
        )
    return x.shape[-1]


class _KernelLayer(QuantModule):
    """A scaled product with a kernel, then a bias."""

    use_bias: bool = False
    scale_for: str = "forward"
    dtype: Any = None
    param_dtype: Any = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: nn.initializers.Initializer = _UNIT_NORMAL
    bias_init: nn.initializers.Initializer = nn.initializers.zeros

    def __post_init__(self) -> None:
        check_scale_for(self.scale_for)
        super().__post_init__()

    @nn.nowrap
    def _multiply(
        self, op: Callable[..., Array], x: Array, shape: tuple[int, ...], name: str = "kernel"
    ) -> Array:
        """The layer in floats."""
        kernel, bias = self.param(name, self.kernel_init, shape, self.param_dtype), None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, shape[-1:], self.param_dtype)
        # A packed kernel has a weak dtype, and a bias has the one that it would have had.
        dtype = self.dtype or jnp.result_type(x, kernel, *([] if bias is None else [bias]))
        y = op(
            x.astype(dtype),
            kernel.astype(dtype),
            scale_for=self.scale_for,
            precision=self.precision,
        )
        return y if bias is None else features.add_bias(y, bias.astype(dtype))


class _DenseShape(nn.Module):
    features: int


class Dense(_KernelLayer, _DenseShape):
    """`pointwise` with a kernel of its own. The call's `rng` replaces the "quant" random stream.

    Attributes:
        features: The number of outputs.
        config: What to quantize. `implementation` and `axis_name` are as in `qscale.QuantDense`.
        use_bias: Whether to add a bias, after the factor.
        scale_for: As in `pointwise`. "forward" carries learning rates across width.
        dtype: As in `nn.Dense`, as are `param_dtype`, `precision`, `kernel_init` and `bias_init`.
    """

    @nn.compact
    def __call__(self, inputs: Array, rng: Array | None = None) -> Array:
        def in_floats(x: Array) -> Array:
            return self._multiply(products.pointwise, x, (_features_of(x), self.features))

        return call_layer(self, Dense, in_floats, as_float(inputs), rng=rng)


class Readout(_KernelLayer, _DenseShape):
    """A model's last layer, with `Dense`'s fields. Its kernel is named "readout", for `adamw`."""

    scale_for: str = "separate"

    @nn.compact
    def __call__(self, inputs: Array, rng: Array | None = None) -> Array:
        def in_floats(x: Array) -> Array:
            return self._multiply(products.readout, x, (_features_of(x), self.features), "readout")

        return call_layer(self, Readout, in_floats, as_float(inputs), rng=rng)


class _ConvShape(_DenseShape):
    kernel_size: int | Sequence[int]
    strides: int | Sequence[int] = 1
    padding: products.Padding = "SAME"
    kernel_dilation: int | Sequence[int] = 1
    feature_group_count: int = 1


class Conv(_KernelLayer, _ConvShape):
    """`conv` of `[*batch, *spatial, features]` with a kernel of its own.

    It has `Dense`'s fields, and `nn.Conv`'s `kernel_size`, `strides`, `kernel_dilation` and
    `feature_group_count`. `padding` is as in `conv`.
    """

    @nn.compact
    def __call__(self, inputs: Array, rng: Array | None = None) -> Array:
        rank = len(self.kernel_size) if isinstance(self.kernel_size, Sequence) else 1
        x, window = as_float(inputs), products.per_axis("kernel_size", self.kernel_size, rank)
        fan_in, groups = _features_of(x, rank), self.feature_group_count
        if groups < 1 or fan_in % groups or self.features % groups:
            raise ValueError(
                f"feature_group_count must divide {fan_in} inputs and {self.features} outputs, "
                f"got {groups!r}."
            )

        def convolve(x: Array, kernel: Array, **options: Any) -> Array:
            batch, example = x.shape[: -rank - 1], x.shape[-rank - 1 :]
            flat = x.reshape(math.prod(batch), *example)
            options["dilation"] = self.kernel_dilation
            y = products.conv(flat, kernel, self.strides, self.padding, **options)
            return y.reshape(*batch, *y.shape[1:])

        shape = (*window, fan_in // groups, self.features)
        return call_layer(self, Conv, lambda x: self._multiply(convolve, x, shape), x, rng=rng)


class _EmbedShape(nn.Module):
    num_embeddings: int
    features: int


class Embed(QuantModule, _EmbedShape):
    """`embedding` with a table of its own, and `nn.Embed`'s fields. It uses the `weight` role."""

    dtype: Any = None
    param_dtype: Any = jnp.float32
    embedding_init: nn.initializers.Initializer = _UNIT_NORMAL

    @nn.compact
    def __call__(self, inputs: Array, rng: Array | None = None) -> Array:
        def in_floats(ids: Array) -> Array:
            shape = self.num_embeddings, self.features
            table = self.param("embedding", self.embedding_init, shape, self.param_dtype)
            # As in `nn.Embed`, it is the table in the layer's dtype that is quantized.
            rounded = table.astype(self.dtype or table.dtype).astype(table.dtype)
            return lookup.embedding(ids, rounded, dtype=self.dtype)

        return call_layer(self, Embed, in_floats, jnp.asarray(inputs), rng=rng)


class _Norm(nn.Module):
    epsilon: float = 1e-5
    use_scale: bool = False
    param_dtype: Any = jnp.float32

    @nn.nowrap
    def _vector(self, used: bool, name: str, init: Any, x: Array) -> Array | None:
        return self.param(name, init, (_features_of(x),), self.param_dtype) if used else None


class RMSNorm(_Norm):
    """`rms_norm`, in the input's dtype. It has a gain if `use_scale`."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self._vector(self.use_scale, "scale", nn.initializers.ones, x)
        return features.rms_norm(x, scale, self.epsilon)


class LayerNorm(_Norm):
    """`layer_norm`, in the input's dtype. `use_scale` adds a gain, and `use_bias` a bias."""

    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self._vector(self.use_scale, "scale", nn.initializers.ones, x)
        bias = self._vector(self.use_bias, "bias", nn.initializers.zeros, x)
        return features.layer_norm(x, scale, bias, self.epsilon)
