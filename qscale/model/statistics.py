"""What quantizing does to each tensor of a layer, measured as the product quantizes it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qscale.layers.call import Site
from qscale.numerics import encoding, reductions
from qscale.numerics.encoding import Request
from qscale.numerics.formats import Binary, Float, Format, Table
from qscale.numerics.groups import Axes, canonical_axes
from qscale.numerics.qarray import Coded, QArray
from qscale.numerics.quantizer import Quantizer
from qscale.ops import roles
from qscale.ops.bilinear import Bilinear, Pass, Target, Tensor
from qscale.ops.config import Role
from qscale.ops.dot import parse_einsum
from qscale.ops.primitives import Conv, Dot, Einsum, channels_last
from qscale.ops.quantize import encode_operand, with_noise


class Measured(NamedTuple):
    """One tensor in one call. Shares are of all its elements, and the range is in log₂."""

    count: Any
    rms: Any
    error_rms: Any
    underflow: Any
    saturation: Any
    log_smallest: Any
    log_largest: Any


class Use(NamedTuple):
    """A tensor, and how a product quantizes it. `fold` multiplies it first."""

    name: str
    role: Role
    x: Array | QArray
    axes: Axes
    fold: Array | None = None


def _product(site: Site, output: tuple[int, ...]) -> Pass:
    """The layer's forward product. A convolution's batch axes are merged."""
    x, kernel, twin = jnp.shape(site.operands.x), site.operands.kernel.shape, site.twin
    op: Bilinear
    if site.kind.startswith("conv"):
        rank = len(kernel) - 2
        x, output = ((math.prod(s[: -rank - 1]), *s[-rank - 1 :]) for s in (x, output))
        numbers = channels_last(rank)
        if rank not in site.axes:
            numbers = numbers._replace(rhs_spec=(rank, rank + 1, *range(rank)))
        # Only its labels are used, and no stride or padding changes those.
        unused: Any = dict.fromkeys(("strides", "padding", "lhs_dilation", "rhs_dilation"), ())
        by_position = rank == 1 or site.operands.mask is not None
        op = Conv(
            numbers=numbers, by_position=by_position, feature_groups=1, batch_groups=1, **unused
        )
    elif site.kind == "einsum":
        op = Einsum(*parse_einsum(twin.einsum_str, x, kernel))
    else:
        summed = canonical_axes(getattr(twin, "axis", -1), len(x))
        batch = canonical_axes(getattr(twin, "batch_dims", ()), len(x))
        op = Dot(((summed, site.axes), (batch, batch)))
    return Pass.forward(op, x, kernel, output)


def _use(name: str, role: Role, x: Any, product: Pass, tensor: Tensor, axes: Axes) -> Use:
    axes = roles.role_axes(role, product, tensor, axes)
    return Use(name, role, x if isinstance(x, QArray) else x.reshape(tensor.shape), axes)


def forward_uses(site: Site, output: tuple[int, ...]) -> Iterator[Use]:
    """The input, the kernel and the bias, and what the backward pass reads of the first two."""
    config, (x, kernel, bias, _) = site.config, site.operands
    if site.kind == "lookup":
        yield Use("weight", config.weight, kernel, site.axes)
        return
    product = _product(site, output)
    lhs, rhs, out = product.lhs, product.rhs, product.out
    x = jnp.asarray(x, site.rounded_to or jnp.promote_types(x.dtype, kernel.dtype))
    yield _use("act", config.act, x, product, lhs, product.op.row_axes(lhs, out))
    yield Use("weight", config.weight, kernel, site.axes)
    if config.bias is not None and bias is not None:
        yield Use("bias", config.bias, bias, tuple(range(bias.ndim)))
    if config.act_bwd is not None:
        yield _use("act_bwd", config.act_bwd, x, product, lhs, lhs.axes_missing_from(rhs))
    if config.weight_bwd is not None and not isinstance(kernel, QArray):
        yield Use("weight_bwd", config.weight_bwd, kernel, rhs.axes_missing_from(lhs))


def _coded(site: Site, use: Use) -> Coded | None:
    if isinstance(use.x, QArray):
        return use.x.unpack()
    if not isinstance(use.role, Quantizer):
        return None
    request = roles.request(use.name, use.role, use.axes)
    x = use.x if use.fold is None else use.x * use.fold
    return encode_operand(x, site.scales.get(use.name), _key(site), request, "xla", use.name)[1]


def _key(site: Site) -> Array:
    return jax.random.key(0) if site.key is None else site.key


def backward_uses(site: Site, cotangent: Array) -> Iterator[Use]:
    """The cotangent: once if it stays in float, else as each backward product quantizes it."""
    config = site.config
    if site.kind == "lookup" or not (config.grad or config.grad_dx or config.grad_dw):
        yield Use("grad", None, cotangent, ())
        return
    forward = _product(site, cotangent.shape)
    saved = {use.name: use for use in forward_uses(site, cotangent.shape)}
    others: dict[Target, str] = {"lhs": "weight", "rhs": "act"}
    for target, other in others.items():
        product, (name, role) = forward.to(target), roles.cotangent_role(config, target)
        axes = product.out.axes_missing_from(product.result)
        operand = saved.get(f"{other}_bwd", saved[other])
        noisy = isinstance(operand.role, Quantizer) and operand.role.noise
        fold = roles.fold(product, None if noisy else _coded(site, operand), role)
        yield _use(name, role, cotangent, product, product.out, axes)._replace(fold=fold)


def _smallest_level(format: Format) -> float:
    if isinstance(format, Float):
        return 2.0 ** (format.min_exponent - format.mantissa)
    return min(abs(v) for v in format.levels if v) if isinstance(format, Table) else 1.0


def _rms(x: Array) -> Array:
    return reductions.power_mean(x.ravel(), (0,), 2)[0]


def _saturated(site: Site, use: Use, x: Array, coded: Coded) -> Array:
    """Where `x`, folded already, rounds to a level beyond the last. For `binary`, where |x| is."""
    role: Any = use.role
    scaled = encoding.divide(x, coded.step)
    if isinstance(coded.format, Binary):
        return jnp.abs(scaled) > 1
    state = encoding.usable_state(site.scales.get(use.name), x.shape, Request(role, use.axes))
    low, high = role.rule.bounds(state, role.grid)
    zero_point = coded.scale.zero_point
    code = coded.format.round(scaled)
    code = code if zero_point is None else code + coded.groups.expand(zero_point)
    return (code < low) | (code > high) | jnp.isinf(x)


def _in_floats(use: Use) -> tuple[Array, Array, tuple[Any, Any]]:
    """The values in use, where they saturate, and log₂ of the range, for a role with no codes."""
    x, function = jnp.asarray(use.x), use.role
    if callable(function):  # It does not say what its range is.
        return function(x), jnp.isinf(x), (math.nan, math.nan)
    limits = jnp.finfo(x.dtype)
    return x, jnp.isinf(x), (math.log2(limits.smallest_subnormal), math.log2(limits.max))


def _in_codes(site: Site, use: Use, x: Array, coded: Coded) -> tuple[Array, Array, tuple[Any, Any]]:
    """The same for a quantized tensor, with any fold undone."""
    fold = jnp.float32(1) if use.fold is None else use.fold
    values, saturated = coded.values(jnp.float32), jnp.zeros((), bool)
    if isinstance(use.role, Quantizer) and not isinstance(use.x, QArray):
        saturated = _saturated(site, use, x * fold, coded)
        values = with_noise(values, x * fold, use.role, _key(site), use.name)
    # Where the fold is zero, so is all that the element is multiplied by, and nothing is lost.
    values = jnp.where(jnp.abs(fold) > 0, values / fold, x)
    step = jnp.broadcast_to(jnp.abs((1 if coded.step is None else coded.step) / fold), x.shape)
    typical = jnp.mean(jnp.log2(step), where=(step > 0) & (step < math.inf))
    smallest, largest = _smallest_level(coded.format), coded.format.high
    return values, saturated, (typical + math.log2(smallest), typical + math.log2(largest))


def measure(site: Site, use: Use) -> Measured:
    """The statistics of a tensor that is not empty, in its own units."""
    coded = _coded(site, use)
    x = (use.x.dequantize() if isinstance(use.x, QArray) else use.x).astype(jnp.float32)
    values, saturated, logs = _in_floats(use) if coded is None else _in_codes(site, use, x, coded)
    values = x if isinstance(use.x, QArray) else values.astype(jnp.float32)
    if use.name.startswith("weight") and site.operands.mask is not None:
        x, values = (jnp.where(site.operands.mask != 0, array, 0) for array in (x, values))
    underflow = jnp.mean((values == 0) & (x != 0))
    return Measured(float(x.size), _rms(x), _rms(values - x), underflow, jnp.mean(saturated), *logs)
