"""Decides which of a model's kernels can be stored as codes, and makes the codes."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qscale.numerics.formats import FORMATS, Format
from qscale.numerics.groups import Axes
from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.scales import Fixed, State
from qscale.numerics.stored_scales import StepAndRange
from qscale.ops.config import is_tensor_wide
from qscale.ops.quantize import quantize
from qscale.transform import views
from qscale.transform.models import OpenModel
from qscale.transform.programs import PARAMS, unboxed
from qscale.transform.running.tracked import packed_view
from qscale.transform.stored import Layout
from qscale.transform.surveying import holding, uses
from qscale.transform.surveying.origins import Level, Step
from qscale.transform.surveying.survey import Survey
from qscale.transform.surveying.uses import Span, Use
from qscale.transform.trees import Path, is_array, is_concrete

_COMPUTED = "it is computed or rearranged on its way to the layer"


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A parameter that is multiplied or looked up, or that an override quantizes.

    Attributes:
        path: Its place among the parameters.
        uses: Its uses.
        value: Its value, stacked layers and all.
        state: The stored scale of the weight, if it has one.
        obstacle: Why it stays in float although its role is a quantizer, if it does.
    """

    path: Path
    uses: list[Use]
    value: Any
    state: State | None = None
    obstacle: str = ""

    @property
    def name(self) -> str:
        """What tables call it."""
        return uses.layer_name(self.path)

    @property
    def span(self) -> Span:
        """How its uses divide it."""
        return holding.common_span(use.spans[0] for use in self.uses)

    @property
    def is_due(self) -> bool:
        """Whether it is in floats that some use rounds."""
        roles = (use.role for use in self.uses)
        rounds = any(isinstance(role, Quantizer) and role.element.bits < 32 for role in roles)
        return rounds and not isinstance(self.value, QArray)

    @property
    def to_pack(self) -> bool:
        """Whether `pack` turns it into codes."""
        return self.is_due and not self.obstacle

    @property
    def quantizer(self) -> Quantizer:
        """The weight's role, as packing uses it: a file holds the nearest codes."""
        role: Any = self.uses[0].role
        return role.replace(rounding="nearest")

    @property
    def has_unit_scale(self) -> bool:
        """Whether every scale is 1, so that it need be stored only to flag a NaN."""
        return self.quantizer.rule == Fixed(1.0)


def _keeps_axes(step: Step, before: Span, after: Span) -> bool:
    """Whether a step at most moves or slices the axes of a stack, as Flax's transforms do."""
    view = step.view
    if view is None or step.mask is not None or view.flipped or view.summed:
        return False
    own = lambda shape, span: [axis for axis in range(len(shape)) if axis not in span.stack]
    links = [((old,), (new,)) for old, new in zip(own(view.before, before), own(view.after, after))]
    return set(links) <= set(view.links) and view.cut <= set(before.stack)


def _is_handed_on(use: Use, count: int) -> bool:
    """Whether the first `count` steps of a use, which the user's own code takes, suit a QArray."""
    stack = use.spans[0].stack
    is_leading = stack == tuple(range(len(stack)))
    steps = zip(use.way[1:count], use.spans[1:], use.spans[2:])
    return count == 1 or (is_leading and all(itertools.starmap(_keeps_axes, steps)))


def _route_obstacle(use: Use) -> str:
    """What keeps codes from getting to a use."""
    # A convolution's codes hold its one mask, unless that depends on the inputs.
    levels = [step.mask for step in use.masks]
    mask_is_held = use.kind.startswith("conv") and len(levels) == 1 and Level.INPUT not in levels
    if not use.way[-1].is_view or (levels and not mask_is_held):
        return _COMPUTED
    for count, step in enumerate(use.way):
        if step.claim and step.claim.config is not None and not step.claim.direct:
            return "" if _is_handed_on(use, count) else _COMPUTED
    return "only a direct call quantizes it. Give pack the result of quantize_model or quantize_fn"


def _obstacle(kernel: Kernel, survey: Survey) -> str:
    if not is_array(kernel.value):
        return "it is only a part of a variable"
    if found := next(filter(None, (_route_obstacle(use) for use in kernel.uses if use.claim)), ""):
        return found
    if survey.reads.get(kernel.uses[0].parameter):
        return "the model also reads it outside its products"

    def manner(use: Use) -> tuple[Any, ...]:
        span, shape = use.spans[0], kernel.value.shape
        axes = [axis for axis in span.axes or () if shape[axis] != 1]
        stack = span.stack if is_tensor_wide(use.role) else ()
        return use.role, axes, stack, bool(use.masks)

    dtypes = {use.dtype for use in kernel.uses if use.product}
    alike = len(dtypes) < 2 and all(manner(use) == manner(kernel.uses[0]) for use in kernel.uses)
    return "" if alike else "its uses quantize it in different ways"


def find_kernels(opened: OpenModel, survey: Survey) -> list[Kernel]:
    """The kernels of a traced model, in the order of their first uses."""
    by_path: dict[Path, list[Use]] = {}
    for use in survey.uses:
        if use.kind != "bias" and use.path is not None and (PARAMS, *use.path) in opened.variables:
            by_path.setdefault(use.path, []).append(use)
    kernels = []
    for path, own in by_path.items():
        value = unboxed(opened.variables[PARAMS, *path])
        kernel, role = Kernel(path, own, value), own[0].role
        if isinstance(role, Quantizer) and role.rule.collection:
            state = opened.program.read_scale(opened.variables, path, "weight", role)
            kernel = dataclasses.replace(kernel, state=state)
        obstacle = _obstacle(kernel, survey) if kernel.is_due else ""
        kernels.append(dataclasses.replace(kernel, obstacle=obstacle))
    return kernels


def _format(kernel: Kernel) -> Format:
    """The format of the codes: the role's, or a narrower one if that is what it has learned."""
    quantizer, state = kernel.quantizer, kernel.state
    rule, element = quantizer.rule, quantizer.element
    if not isinstance(rule, StepAndRange) or state is None or not is_concrete(state):
        return element
    with jax.ensure_compile_time_eval():
        bits = int(np.max(rule.bits(state, quantizer.grid), initial=rule.min_bits))
    family = "int" if element.low < 0 else "uint"
    return FORMATS[f"{family}{bits}"] if bits < element.bits else element


@dataclasses.dataclass(frozen=True)
class _Packing:
    """The static part of making a kernel's codes. Equal kernels share a compiled function."""

    quantizer: Quantizer
    axes: Axes
    stack: Axes
    dtype: Any
    format: Format
    layout: Layout | None

    def one(self, kernel: Array, state: State | None, mask: Array | None) -> QArray:
        """The codes of one member of the stack."""
        if mask is not None:
            kernel = kernel * mask.reshape(kernel.shape).astype(kernel.dtype)
        kernel = kernel.astype(self.dtype).astype(kernel.dtype)
        axes = tuple(axis - sum(a < axis for a in self.stack) for axis in self.axes)
        packed = quantize(kernel, self.quantizer, axis=axes, state=state, implementation="xla")
        if self.quantizer.granularity == "tensor" and packed.groups.granularity != "tensor":
            packed = packed.by_tensor()  # Each row had a copy of the scale, to flag its own NaN.
        if self.format == packed.format:
            return packed
        return dataclasses.replace(packed.unpack(), format=self.format, codes=None).pack()


@functools.partial(jax.jit, static_argnums=0)
def _encode(packing: _Packing, kernel: Array, state: State | None, mask: Array | None) -> QArray:
    stack = packing.stack
    order = (*stack, *(axis for axis in range(kernel.ndim) if axis not in stack))

    def for_each_member(scales: Array) -> Array:
        assert packing.layout is not None
        scales = packing.layout.spread(scales)
        shape = [kernel.shape[a] if a in stack else n for a, n in enumerate(scales.shape)]
        return jnp.broadcast_to(scales, shape).transpose(order)

    encode: Any = packing.one
    for _ in stack:
        encode = jax.vmap(encode, (0, 0, None))
    packed = encode(kernel.transpose(order), jax.tree.map(for_each_member, state), mask)
    back = views.transposed(packed.shape, np.argsort(order).tolist())
    return packed_view(packed, back, ())  # type: ignore[return-value]


def encoder(kernel: Kernel) -> Callable[..., QArray]:
    """The function of (value, state, mask) that gives the codes which the model would compute."""
    first, span, layout = kernel.uses[0], kernel.span, None
    span = span._replace(axes=first.spans[0].axes or ())
    if kernel.state:
        given = next(iter(kernel.state.values())).shape
        layout = holding.role_layout("weight", kernel.quantizer, first.parameter, span, given)
        if kernel.quantizer.granularity == "tensor":
            span = span._replace(stack=tuple(sorted({*span.stack, *layout.axes})))
    dtype = next((use for use in kernel.uses if use.product), first).dtype
    packing = _Packing(
        kernel.quantizer, span.axes or (), span.stack, dtype, _format(kernel), layout
    )
    return functools.partial(_encode, packing)
