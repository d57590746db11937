"""Each kind of Flax layer as a pure function of its input and parameters, quantized.

A layer is described by its *twin*: the stock Linen layer with the same options, unbound. The twin's
own body runs around our product, so shapes, padding and dtypes follow Flax. Equal layers have equal
twins, so a repeated layer is traced once. Linen and NNX layers both come here.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qscale.layers.call import Operands
from qscale.numerics.encoding import Request
from qscale.numerics.groups import Axes
from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer
from qscale.ops.config import QuantConfig
from qscale.ops.conv import conv_general_dilated, is_scaled_by_position, mask_kernel
from qscale.ops.dot import dot_general, einsum, parse_einsum
from qscale.ops.primitives import Convolution, channels_last, resolve_precision
from qscale.ops.product import product
from qscale.ops.quantize import fake_quantize_operand, with_noise

_HOOKS = ("dot_general", "conv_general_dilated")


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _frozen(value.tolist())
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def make_twin(base: type[nn.Module], layer: Any, **changes: Any) -> Any:
    """The unbound `base` layer with the options that `layer` has under the same names."""
    for hook in (*_HOOKS, *(f"{hook}_cls" for hook in _HOOKS)):
        if getattr(layer, hook, None) not in (None, getattr(jax.lax, hook, None)):
            raise ValueError(
                f"A layer with its own {hook} cannot be quantized: qscale's replaces it."
            )
    names = (f.name for f in dataclasses.fields(base))
    skipped = ("parent", "name", "mask", *_HOOKS, *changes)
    fields = {n: getattr(layer, n) for n in names if n not in skipped and hasattr(layer, n)}
    fields |= {f.name: nn.initializers.zeros for f in dataclasses.fields(base) if "_init" in f.name}
    return base(**{n: _frozen(v) for n, v in (fields | changes).items()}, parent=None)


def _stand_in(kernel: Array | QArray, x: Array, bias: Array | None) -> Array:
    """What Flax's body checks and promotes in place of a packed kernel. XLA drops it."""
    if not isinstance(kernel, QArray):
        return kernel
    others = x if bias is None else bias  # A bias has the dtype that the kernel would have had.
    return jnp.zeros(kernel.shape, kernel.dtype_beside(jnp.result_type(others)))


def _apply(twin: nn.Module, x: Array, kernel: Array | QArray, bias: Array | None) -> Array:
    params = {"kernel": _stand_in(kernel, x, bias)} | ({} if bias is None else {"bias": bias})
    return twin.apply({"params": params}, x)  # type: ignore[return-value]


def _as_promoted(kernel: Array | QArray, promoted: Array) -> Array | QArray:
    if isinstance(kernel, QArray):
        return dataclasses.replace(kernel, dtype=promoted.dtype)
    return promoted


def _promote(twin: Any, operands: Operands) -> tuple[Array, Array | QArray, Array | None]:
    x, kernel, bias = operands.x, operands.kernel, operands.bias
    x, promoted, bias = twin.promote_dtype(x, _stand_in(kernel, x, bias), bias, dtype=twin.dtype)
    return x, _as_promoted(kernel, promoted), bias


def _dense(twin: Any, operands: Operands, **options: Any) -> Array:
    def hook(x: Array, kernel: Array, numbers: Any, **kwargs: Any) -> Array:
        return dot_general(x, _as_promoted(operands.kernel, kernel), numbers, **kwargs, **options)

    return _apply(twin.clone(dot_general=hook), *operands[:3])


def _conv(twin: Any, operands: Operands, **options: Any) -> Array:
    causal = twin.padding == "CAUSAL"
    if causal and (operands.kernel.ndim != 3 or twin.input_dilation not in (None, 1, (1,))):
        raise ValueError("CAUSAL padding is for 1-D convolutions with no input dilation.")

    def hook(x: Array, kernel: Array, strides: Any, padding: Any, **kwargs: Any) -> Array:
        if causal:  # Flax would pad before we quantize, and binary turns a zero into +1.
            padding = [((len(kernel) - 1) * kwargs["rhs_dilation"][0], 0)]
        rhs = _as_promoted(operands.kernel, kernel)
        return conv_general_dilated(x, rhs, strides, padding, **kwargs, **options, mask=mask)

    # The kernel has been multiplied by the mask. Only its zeros must outlast quantizing.
    mask = None if operands.mask is None else operands.mask != 0
    hooked = twin.clone(conv_general_dilated=hook, padding="VALID" if causal else twin.padding)
    return _apply(hooked, *operands[:3])


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TransposedConv(Convolution):
    """`nn.ConvTranspose` has no hook, so its body, less the bias, is the bilinear function."""

    twin: nn.ConvTranspose

    def __call__(self, lhs: Array, rhs: Array, out_dtype: Any = None) -> Array:
        preferred = out_dtype or self.twin.preferred_element_type
        twin = self.twin.clone(use_bias=False, dtype=lhs.dtype, preferred_element_type=preferred)
        return _apply(twin, lhs, rhs, None)


def _conv_transpose(twin: Any, operands: Operands, config: QuantConfig, **options: Any) -> Array:
    if config.pad_value:
        raise ValueError(f"A transposed convolution has no pad_value, got {config.pad_value}.")
    x, kernel, bias = _promote(twin, operands)
    rank = kernel.ndim - 2
    numbers = channels_last(rank)
    if twin.transpose_kernel:
        numbers = numbers._replace(rhs_spec=(rank, rank + 1, *range(rank)))
    by_position = is_scaled_by_position(config, rank, operands.mask is not None, looks_ahead=False)
    twin = twin.clone(precision=resolve_precision(twin.precision))
    op = _TransposedConv(numbers=numbers, by_position=by_position, twin=twin)
    batch, example = x.shape[: -rank - 1], x.shape[-rank - 1 :]
    mask = mask_kernel(kernel, operands.mask)[1]
    flat = x.reshape(math.prod(batch), *example)
    y = product(op, flat, kernel, config=config, mask=mask, **options)
    y = y.reshape(*batch, *y.shape[1:])
    return y if bias is None else y + jnp.expand_dims(bias, range(y.ndim - 1))


def _einsum(twin: Any, operands: Operands, **options: Any) -> Array:
    x, kernel, bias = _promote(twin, operands)
    if kernel.shape != tuple(twin.shape):
        raise ValueError(f"The kernel has shape {kernel.shape}, but the layer's is {twin.shape}.")
    types = dict(precision=twin.precision, preferred_element_type=twin.preferred_element_type)
    y = einsum(twin.einsum_str, x, kernel, **types, **options)
    if bias is None:
        return y
    _, rhs, out = parse_einsum(twin.einsum_str, x.shape, kernel.shape)
    return y + jnp.expand_dims(bias, [a for a, letter in enumerate(out) if letter not in rhs])


def _attend(twin: Any, operands: Operands, **options: Any) -> Array:
    x, table, _ = _promote(twin, operands)
    return dot_general(x, table, (((x.ndim - 1,), (1,)), ((), ())), **options)


def _look_up(
    twin: Any, operands: Operands, config: QuantConfig, key: Any, implementation: str, scales: Any
) -> Array:
    """Of all roles only `weight` applies, as a lookup multiplies nothing."""
    ids, table, role = operands.x, operands.kernel, config.weight
    table = table.astype(table.lookup_dtype) if isinstance(table, QArray) else table

    def rows(table: Array) -> Array:
        return twin.apply({"params": {"embedding": table}}, ids)

    if isinstance(table, QArray) and not (isinstance(role, Quantizer) and role.noise):
        if table.groups.axes != (1,):
            return rows(table.dequantize())
        # Flax's own lookup in a column of ones gives its dtype, and NaN for an id out of range.
        valid = twin.clone(features=1).apply(
            {"params": {"embedding": jnp.ones((table.shape[0], 1), table.dtype)}}, ids
        )
        values = table.take(ids.ravel()).dequantize().reshape(*ids.shape, table.shape[1])
        return values.astype(valid.dtype) * valid
    if isinstance(table, QArray):
        assert isinstance(role, Quantizer)
        return rows(with_noise(table.dequantize(), table.dequantize(), role, key, "weight"))
    (table,) = twin.promote_dtype(table, dtype=twin.dtype, inexact=False)
    if isinstance(role, Quantizer):
        request, state = Request(role, (1,)), scales.get("weight")
        return rows(fake_quantize_operand(table, state, key, request, implementation, "weight"))
    return rows(table if role is None else role(table))


def _dense_general_axes(twin: Any, x: Array, ndim: int) -> Axes:
    first = np.size(twin.batch_dims)
    return tuple(range(first, first + np.size(twin.axis)))


def _conv_transpose_axes(twin: Any, x: Array, ndim: int) -> Axes:
    return (*range(ndim - 2), ndim - 1 if twin.transpose_kernel else ndim - 2)


def _einsum_axes(twin: Any, x: Array, ndim: int) -> Axes:
    _, rhs, out = parse_einsum(twin.einsum_str, jnp.shape(x), tuple(twin.shape))
    return tuple(a for a, letter in enumerate(rhs) if letter not in out)


class Kind(NamedTuple):
    """One method of one Flax layer.

    Attributes:
        name: What tables call it.
        base: The Linen layer.
        function: `function(twin, operands, config=, key=, implementation=, scales=)`.
        axes: `axes(twin, x, kernel.ndim)`, the kernel's contracted axes.
        parameter: The kernel's name among the parameters.
    """

    name: str
    base: type[nn.Module]
    function: Callable[..., Array]
    axes: Callable[[Any, Array, int], Axes]
    parameter: str = "kernel"


DENSE = Kind("dense", nn.Dense, _dense, lambda twin, x, ndim: (0,))
DENSE_GENERAL = Kind("dense", nn.DenseGeneral, _dense, _dense_general_axes)
CONV = Kind("conv", nn.Conv, _conv, lambda twin, x, ndim: tuple(range(ndim - 1)))
CONV_TRANSPOSE = Kind("conv_transpose", nn.ConvTranspose, _conv_transpose, _conv_transpose_axes)
EINSUM = Kind("einsum", nn.Einsum, _einsum, _einsum_axes)
LOOK_UP = Kind("lookup", nn.Embed, _look_up, lambda twin, x, ndim: (1,), "embedding")
ATTEND = Kind("attend", nn.Embed, _attend, lambda twin, x, ndim: (1,), "embedding")


@functools.partial(jax.jit, static_argnames=("kind", "twin", "config", "implementation"))
def run(kind: Kind, twin: Any, operands: Operands, **options: Any) -> Array:
    """The layer's output. `options` are `config`, `key`, `implementation` and `scales`."""
    return kind.function(twin, operands, **options)
