"""Decides which of a model's kernels can be stored as codes, and makes the codes."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qscale.layers.call import Site
from qscale.model.program import Program
from qscale.model.rules import Path
from qscale.model.sites import Call, Trace, by_path
from qscale.numerics.formats import FORMATS, Format
from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.scales import Fixed, State
from qscale.numerics.stored_scales import StepAndRange
from qscale.ops.conv import mask_kernel
from qscale.ops.quantize import quantize
from qscale.ptq.placement import unboxed


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A kernel with the calls that use it.

    Attributes:
        path: Its place among the variables, or None if the model computes it.
        calls: The calls.
        value: The variable's value, stacked layers and all, or else the shape of what is computed.
        state: The stored scale of the weight, if it has one.
        obstacle: Why it stays in float although its role is a quantizer, if it does.
    """

    path: Path | None
    calls: list[Call]
    value: Any
    state: State | None = None
    obstacle: str = ""

    @property
    def site(self) -> Site:
        """The first call."""
        return self.calls[0].site

    @property
    def to_pack(self) -> bool:
        """Whether `pack` turns it into codes."""
        return _is_due(self.site) and not self.obstacle

    @property
    def quantizer(self) -> Quantizer:
        """The weight's role, as packing uses it: a file holds the nearest codes."""
        role: Any = self.site.config.weight
        return role.replace(rounding="nearest")

    @property
    def has_unit_scale(self) -> bool:
        """Whether every scale is 1, so that it need be stored only to flag a NaN."""
        return self.quantizer.rule == Fixed(1.0)


def _is_due(site: Site) -> bool:
    role = site.config.weight
    rounds = isinstance(role, Quantizer) and role.element.bits < 32
    return rounds and not isinstance(site.stored, QArray)


def _arrives_whole(call: Call, traced: Trace) -> bool:
    """Whether the layer gets its kernel and scales as they are stored, but for stacked axes."""
    site = call.site
    needs = [(path, site.scales["weight"][name].ndim) for name, path in call.scales.items()]
    needs.append((call.kernel, site.stored.ndim))
    return all(path is not None and traced.intact.get(path, ndim) >= ndim for path, ndim in needs)


def _obstacle(calls: list[Call], value: Any, traced: Trace) -> str:
    if not any(_is_due(call.site) for call in calls):
        return ""
    if calls[0].kernel in traced.read:
        return "the model also reads it outside the layer"
    one = calls[0].site.stored.shape  # Under shard_map, a part of the variable.
    if not all(_arrives_whole(c, traced) for c in calls) or value.shape[-len(one) :] != one:
        return "it is computed or rearranged on its way to the layer"
    uses = {
        (site.config.weight, site.axes, site.rounded_to, site.operands.mask is None, *s.values())
        for site, _, s, *_ in calls
    }
    return "layers that share it quantize it in different ways" if len(uses) > 1 else ""


def find_kernels(program: Program, traced: Trace) -> list[Kernel]:
    """The kernels of a traced program, in the order of their first calls."""
    variables, uses = by_path(program.variables), {}  # type: ignore[var-annotated]
    for call in traced.calls:
        site = call.site
        uses.setdefault(call.kernel or (None, site.path, site.stored.shape), []).append(call)
    kernels = []
    for calls in uses.values():
        site, path, scales, *_ = calls[0]
        value = site.stored if path is None else unboxed(variables[path])
        obstacle = _obstacle(calls, value, traced)
        state = None if obstacle else {n: unboxed(variables[p]) for n, p in scales.items() if p}
        kernels.append(Kernel(path, calls, value, state or None, obstacle))
    return kernels


def is_concrete(arrays: Iterable[Any]) -> bool:
    """Whether all the arrays have values."""
    return not any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in arrays)


def _format(kernel: Kernel) -> Format:
    """The format of the codes: the role's, or a narrower one if that is what it has learned."""
    quantizer, state = kernel.quantizer, kernel.state
    rule, element = quantizer.rule, quantizer.element
    if not isinstance(rule, StepAndRange) or state is None or not is_concrete(state.values()):
        return element
    with jax.ensure_compile_time_eval():
        bits = int(np.max(rule.bits(state, quantizer.grid), initial=rule.min_bits))
    return (
        FORMATS[f"{'int' if element.low < 0 else 'uint'}{bits}"] if bits < element.bits else element
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _encode(
    quantizer: Quantizer,
    axes: Any,
    dtype: Any,
    format: Format,
    kernel: Array,
    state: Any,
    mask: Any,
) -> QArray:
    kernel = mask_kernel(kernel, mask)[0]
    kernel = kernel.astype(dtype or kernel.dtype).astype(kernel.dtype)
    packed = quantize(kernel, quantizer, axis=axes, state=state, implementation="xla")
    if quantizer.granularity == "tensor" and packed.groups.granularity != "tensor":
        packed = packed.by_tensor()  # Each row had a copy of the scale, to flag its own NaN.
    if format == packed.format:
        return packed
    return dataclasses.replace(packed.unpack(), format=format, codes=None).pack()


def encoder(kernel: Kernel) -> Any:
    """The function of (value, state, mask) that gives the codes which the layer would compute."""
    site = kernel.site
    encode = functools.partial(
        _encode, kernel.quantizer, site.axes, site.rounded_to, _format(kernel)
    )
    one = site.scales.get("weight", {})
    stacks = {n: jnp.ndim(value) - one[n].ndim for n, value in (kernel.state or {}).items()}
    for level in range(kernel.value.ndim - site.stored.ndim):
        state_axes = {name: 0 if depth > level else None for name, depth in stacks.items()}
        encode = jax.vmap(encode, (0, state_axes or None, None))  # type: ignore[assignment]
    return encode
