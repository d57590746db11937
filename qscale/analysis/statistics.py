"""What quantizing does to each tensor of a layer, measured as the product quantizes it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qscale.analysis.tables import role_name
from qscale.numerics import encoding, reductions
from qscale.numerics.encoding import Request
from qscale.numerics.formats import Binary, Float, Format, Table
from qscale.numerics.groups import Axes
from qscale.numerics.qarray import Coded, QArray
from qscale.numerics.quantizer import Quantizer
from qscale.ops import roles
from qscale.ops.bilinear import Pass, Target
from qscale.ops.config import QuantConfig, Role
from qscale.ops.quantize import encode_operand, with_noise
from qscale.transform.running.sites import Site

# A float32's square can leave float32's range, so powers are summed in bands of this many octaves.
_OCTAVES, _BANDS = 32, np.arange(-4, 4)


class Measured(NamedTuple):
    """Sums over the elements of one tensor, which add up over calls.

    Attributes:
        count: The elements.
        power: Their squares, by band.
        error_power: The squares of their errors, by band.
        underflows: Those that become zero and were not.
        saturations: Those beyond the range.
        ranges: The calls that had a scale, which one on nothing but zeros has not.
        log_smallest: log₂ of the smallest magnitude above zero in each of those.
        log_largest: The same for the largest.
    """

    count: Any
    power: Any
    error_power: Any
    underflows: Any
    saturations: Any
    ranges: Any
    log_smallest: Any
    log_largest: Any

    @classmethod
    def nothing(cls) -> "Measured":
        """The sums over no element."""
        zero, bands = np.float32(0), np.zeros(len(_BANDS), np.float32)
        return cls(zero, bands, bands, zero, zero, zero, zero, zero)


def total_power(bands: Any) -> float:
    """The sum of the squares in all bands."""
    return float(np.sum(np.asarray(bands, np.float64) * 4.0 ** (_OCTAVES * _BANDS)))


def _banded_power(x: Array) -> Array:
    rms = reductions.power_mean(x.ravel(), (0,), 2)[0]
    band = jnp.clip(jnp.frexp(rms)[1] // _OCTAVES, _BANDS[0], _BANDS[-1])
    return jnp.where(band == _BANDS, x.size * jnp.square(jnp.ldexp(rms, -_OCTAVES * band)), 0)


class Quantity(NamedTuple):
    """A tensor, and how a product quantizes it. `fold` multiplies it first."""

    name: str
    role: Role
    x: Array | QArray
    axes: Axes
    fold: Array | None = None

    @property
    def format(self) -> str:
        """What tables call its format."""
        if isinstance(self.x, QArray) and self.role is None:
            return self.x.format.name
        return role_name(self.role, self.x.dtype)


def _forward_pass(site: Site, output: tuple[int, ...]) -> Pass:
    assert site.op is not None and site.x is not None
    op = site.op.abstractly().given(site.group_sizes)
    return Pass.forward(op, site.x.shape, site.kernel.shape, output)


def _operands(site: Site, output: tuple[int, ...]) -> Iterator[Quantity]:
    config, x, kernel = site.settings.config, site.x, site.kernel
    assert x is not None
    product = _forward_pass(site, output)
    lhs, rhs = product.lhs, product.rhs
    rows = product.op.row_axes(lhs, product.out)
    yield Quantity("act", config.act, x, roles.role_axes(config.act, product, lhs, rows))
    yield Quantity("weight", config.weight, kernel, site.axes)
    if config.act_bwd is not None:
        axes = roles.role_axes(config.act_bwd, product, lhs, lhs.axes_missing_from(rhs))
        yield Quantity("act_bwd", roles.role_of(config, "act_bwd"), x, axes)
    if config.weight_bwd is not None and not isinstance(kernel, QArray):
        role = roles.role_of(config, "weight_bwd")
        yield Quantity("weight_bwd", role, kernel, rhs.axes_missing_from(lhs))


def forward_tensors(site: Site, output: tuple[int, ...] | None) -> list[Quantity]:
    """The tensors that a site quantizes, and what the backward pass reads of a product's."""
    if site.op is not None and output is not None:
        return [x for x in _operands(site, output) if x.name != "weight" or site.role]
    if site.role is None:
        return []
    return [Quantity(site.role, getattr(site.settings.config, site.role), site.kernel, site.axes)]


def _coded(site: Site, tensor: Quantity) -> Coded | None:
    if isinstance(tensor.x, QArray):
        return tensor.x.unstacked().unpack()
    if not isinstance(tensor.role, Quantizer):
        return None
    request = roles.request(tensor.name, tensor.role, tensor.axes)
    x = tensor.x if tensor.fold is None else tensor.x * tensor.fold
    state = site.scales.get(tensor.name)
    return encode_operand(x, state, _key(site), request, "xla", tensor.name)[1].coded


def _key(site: Site) -> Array:
    return jax.random.key(0) if site.key is None else site.key


def cotangent_roles(config: QuantConfig, is_product: bool) -> dict[str, Role]:
    """The cotangent's roles by name: one if it stays in float, else one for each product."""
    if not is_product or not (config.grad or config.grad_dx or config.grad_dw):
        return {"grad": None}
    return dict(roles.cotangent_role(config, target) for target in ("lhs", "rhs"))


def backward_tensors(site: Site, cotangent: Array) -> Iterator[Quantity]:
    """The cotangent in each of its roles."""
    config = site.settings.config
    if "grad" in cotangent_roles(config, site.op is not None):
        yield Quantity("grad", None, cotangent, ())
        return
    forward = _forward_pass(site, cotangent.shape)
    saved = {tensor.name: tensor for tensor in _operands(site, cotangent.shape)}
    others: dict[Target, str] = {"lhs": "weight", "rhs": "act"}
    for target, other in others.items():
        product, (name, role) = forward.to(target), roles.cotangent_role(config, target)
        axes = roles.role_axes(
            role, product, product.out, product.out.axes_missing_from(product.result)
        )
        operand = saved.get(f"{other}_bwd", saved[other])
        noisy = isinstance(operand.role, Quantizer) and operand.role.noise
        fold = roles.fold(product, None if noisy else _coded(site, operand), role)
        yield Quantity(name, role, cotangent, axes, fold)


def _smallest_level(format: Format) -> float:
    if isinstance(format, Float):
        return 2.0 ** (format.min_exponent - format.mantissa)
    return min(abs(v) for v in format.levels if v) if isinstance(format, Table) else 1.0


def _saturated(site: Site, tensor: Quantity, x: Array, coded: Coded) -> Array:
    """Where `x`, folded already, rounds to a level beyond the last. For `binary`, where |x| is."""
    role: Any = tensor.role
    scaled = encoding.divide(x, coded.step)
    if isinstance(coded.format, Binary):
        return jnp.abs(scaled) > 1
    state = encoding.usable_state(site.scales.get(tensor.name), x.shape, Request(role, tensor.axes))
    low, high = role.rule.bounds(state, role.grid)
    zero_point = coded.scale.zero_point
    code = coded.format.round(scaled)
    code = code if zero_point is None else code + coded.groups.expand(zero_point)
    return (code < low) | (code > high) | jnp.isinf(x)


def _in_floats(tensor: Quantity) -> tuple[Array, Array, tuple[Any, Any]]:
    """The values in use, where they saturate, and log₂ of the range, for a role with no codes."""
    x, function = jnp.asarray(tensor.x), tensor.role
    if callable(function):  # It does not say what its range is.
        return function(x), jnp.isinf(x), (math.nan, math.nan)
    limits = jnp.finfo(x.dtype)
    return x, jnp.isinf(x), (math.log2(limits.smallest_subnormal), math.log2(limits.max))


def _in_codes(
    site: Site, tensor: Quantity, x: Array, coded: Coded
) -> tuple[Array, Array, tuple[Any, Any]]:
    """The same for a quantized tensor, with any fold undone."""
    fold = jnp.float32(1) if tensor.fold is None else tensor.fold
    values, saturated = coded.values(jnp.float32), jnp.zeros((), bool)
    if isinstance(tensor.role, Quantizer) and not isinstance(tensor.x, QArray):
        saturated = _saturated(site, tensor, x * fold, coded)
        values = with_noise(values, x * fold, tensor.role, _key(site), tensor.name)
    # Where the fold is zero, so is all that the element is multiplied by, and nothing is lost.
    values = jnp.where(jnp.abs(fold) > 0, values / fold, x)
    step = jnp.broadcast_to(jnp.abs((1 if coded.step is None else coded.step) / fold), x.shape)
    typical = jnp.mean(jnp.log2(step), where=(step > 0) & (step < math.inf))
    smallest, largest = _smallest_level(coded.format), coded.format.high
    return values, saturated, (typical + math.log2(smallest), typical + math.log2(largest))


def measure(site: Site, tensor: Quantity) -> Measured:
    """The statistics of a tensor, in its own units."""
    if not tensor.x.size:
        return Measured.nothing()
    coded = _coded(site, tensor)
    x = (tensor.x.dequantize() if isinstance(tensor.x, QArray) else tensor.x).astype(jnp.float32)
    values, saturated, logs = (
        _in_floats(tensor) if coded is None else _in_codes(site, tensor, x, coded)
    )
    values = x if isinstance(tensor.x, QArray) else values.astype(jnp.float32)
    if tensor.name.startswith("weight") and site.mask is not None:
        x, values = (jnp.where(site.mask, array, 0) for array in (x, values))
    has_range = jnp.isfinite(logs[0])
    return Measured(
        count=jnp.float32(x.size),
        power=_banded_power(x),
        error_power=_banded_power(values - x),
        underflows=jnp.sum((values == 0) & (x != 0), dtype=jnp.float32),
        saturations=jnp.mean(saturated, dtype=jnp.float32) * x.size,
        ranges=has_range.astype(jnp.float32),
        log_smallest=jnp.where(has_range, logs[0], 0).astype(jnp.float32),
        log_largest=jnp.where(has_range, logs[1], 0).astype(jnp.float32),
    )
