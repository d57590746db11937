"""Turns what a walk has found into uses, and those into a plan. The manual has the rules."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from jax import lax

from qscale.numerics.quantizer import Quantizer
from qscale.ops.notes import Claim, Reach
from qscale.transform import equations, holding, uses
from qscale.transform.actions import (
    Attend,
    ForwardRule,
    Inherit,
    Mask,
    Multiply,
    Plan,
    Round,
    Unpack,
)
from qscale.transform.equations import Body, Control
from qscale.transform.origins import Fact, Frame, Level, Lookup, Origin, Product, Read, Spot, Step
from qscale.transform.trees import joined
from qscale.transform.uses import Span, Use
from qscale.transform.walk import Walk


def _is_bound(axis_name: Any) -> bool:
    try:
        return axis_name is not None and lax.axis_size(axis_name) is not None
    except NameError:
        return False


def _product_span(product: Product, way: list[Step]) -> Span:
    """What a product contracts of its kernel, and along which axes it has several kernels."""
    equation, position = product.spot.equation, product.weight or 0
    axes = equations.contracted_axes(equation, position)
    if equation.primitive.name != equations.DOT:
        return Span(axes)
    batch = equations.dot_numbers(equation)[1][position]

    def is_new(axis: int) -> bool:
        """Whether a gather or a broadcast has made the axis."""
        found: Sequence[int] = (axis,)
        for step in reversed(way):
            found = step.view.sources(found) if step.view else found
        return not found and way[-1].aval.shape[axis] != 1

    free = (axis for axis in range(way[-1].aval.ndim) if axis not in (*axes, *batch))
    return Span(axes, tuple(sorted((*batch, *filter(is_new, free)))))


def _kind(product: Product, is_table: bool) -> str:
    equation = product.spot.equation
    if equation.primitive.name == equations.CONVOLUTION:
        return "conv_transpose" if math.prod(equation.params["lhs_dilation"]) > 1 else "conv"
    if equation.primitive.name == equations.RAGGED_DOT:
        return "ragged"
    return "attend" if is_table else "dense"


def _is_vector(way: list[Step]) -> bool:
    """Whether the parameter has one axis, apart from those that count layers."""
    picked = uses.spans_along(way, Span(())).pop(0).stack
    return way[-1].has_axes and way[0].aval.ndim - len(picked) < 2


def _has_weight(product: Product) -> bool:
    """Whether a product's operand from parameters is a kernel, and no activation of its own."""
    if product.weight is None:
        return False
    step: Any = product.operands[product.weight].step
    if any(claim.direct for claim in uses.claims(step.way())):
        return True
    equation = product.spot.equation
    if equation.primitive.name == equations.RAGGED_DOT:
        if (
            product.weight != 1
            or not equation.params["ragged_dot_dimension_numbers"].rhs_group_dimensions
        ):
            return False
    if step.has_axes:
        return True
    has_data = any(x.level >= Level.CLOSED_OVER for x in product.operands)
    return has_data and not product.is_scores and product.probabilities is None


class Survey:
    """What a program does with its parameters, and the plan to quantize it.

    Attributes:
        uses: Every use of a parameter as a kernel or a table, or that is quantized otherwise.
        products: Every product.
        reads: For each parameter, the other equations that take it as floats.
        claims: Every claim, on a parameter that is used or not.
        attends: Whether any of attention's products is quantized.
        plan: The plan.
    """

    def __init__(
        self, body: Body, inputs: Sequence[Origin], outer: Claim, measures_scales: bool = False
    ) -> None:
        """Surveys a jaxpr.

        Args:
            body: The jaxpr.
            inputs: Where its inputs come from.
            outer: The attention, implementation and axis of the model as a whole.
            measures_scales: Whether stored scales are being made, for the outermost claims.
        """
        self._walk, self._outer, self._measures_scales = Walk(), outer, measures_scales
        self._tables: set[Step] = set()
        self.uses: list[Use] = []
        self.reads: dict[Step, list[Read]] = collections.defaultdict(list)
        self.attends = False
        frame = self._walk.body(body, inputs)[0]
        findings = list(frame.all_findings())
        self.products = [x for x in findings if isinstance(x, Product)]
        claimed = [x for x in findings if isinstance(x, Step)]
        self.claims = uses.claims(claimed)
        self._tables = {step.root for step in claimed if step.claim and step.claim.table}
        attending = (step.claim for step in claimed if step.claim and step.claim.attention)
        self._attention = outer if outer.attention else next(attending, None)
        self._decide(findings)
        self._holdings = holding.Holdings(self.uses, claimed, measures_scales)
        self.plan = self._plan(frame, self.uses)

    @property
    def quantizes(self) -> bool:
        """Whether any config applies to anything."""
        return self.attends or any(not use.config.empty for use in self.uses)

    @property
    def is_random(self) -> bool:
        """Whether anything may need a key."""
        attention = self._attention and self._attention.attention
        return bool(attention and attention.random) or any(use.config.random for use in self.uses)

    def _decide(self, findings: list[Any]) -> None:
        products = [x for x in findings if isinstance(x, Product)]
        self._tables |= {x.step.root for x in findings if isinstance(x, Lookup)}
        weighted = [product for product in products if _has_weight(product)]
        for product in weighted:
            kernel, act = (
                product.operands[i] for i in (product.weight or 0, 1 - (product.weight or 0))
            )
            if kernel.step and act.fact is Fact.ONE_HOT:
                self._tables.add(kernel.step.root)
            if act.level >= Level.CLOSED_OVER:
                for builder in kernel.builders:
                    builder.builds_kernel = True
        self._kernels = {
            p.operands[p.weight or 0].step.root for p in weighted if not self._is_exempt(p)
        }  # type: ignore[union-attr]
        found = {x: self._product_use(x) for x in weighted}
        rows = {use.parameter: use.spans[0].axes for use in found.values()}
        lookups = {id(x): self._lookup_use(x) for x in findings if isinstance(x, Lookup)}
        rows |= {use.parameter: use.spans[0].axes for use in lookups.values()}
        for x in findings:
            if isinstance(x, Product) and x in found:
                self.uses.append(found[x])
                other = x.spot.at(1 - (x.weight or 0))
                self._other_use(other, x.operands[other.position], found, rows)
            elif isinstance(x, Product):
                self._attend(x)
                for position, operand in enumerate(x.operands):
                    self._other_use(x.spot.at(position), operand, found, rows)
            elif isinstance(x, Lookup):
                self.uses.append(lookups[id(x)])
            elif isinstance(x, Read):
                self._read(x, found, rows)

    def _use(self, kind: str, spot: Spot, way: list[Step], span: Span, claim: Step | None) -> Use:
        is_bound = lambda name: (
            name is not None and (name == self._outer.axis_name or _is_bound(name))
        )
        settings = uses.settings_of(way, claim, is_bound)
        return Use(kind, spot, way, uses.spans_along(way, span), settings, claim)

    def _is_exempt(self, product: Product) -> bool:
        """Whether a product is quantized only by an override that names its parameter."""
        position = product.weight or 0
        step: Any = product.operands[position].step
        way = step.way()
        if product.builds_kernel or any(claim.adapter for claim in uses.claims(way)):
            return True
        return (
            _is_vector(way)
            or not equations.contracted_axes(product.spot.equation, position)
            or ((act := product.operands[1 - position]).level is Level.CONSTANT and not act.step)
        )

    def _product_use(self, product: Product) -> Use:
        position = product.weight or 0
        step: Any = product.operands[position].step
        way, is_table = step.way(), step.root in self._tables
        claim = uses.governing(way, Reach.TABLES if is_table else Reach.KERNELS)
        # A kernel stays one in its product with a constant, such as a recurrent cell's first state.
        is_kernel = step.root in self._kernels and not product.builds_kernel
        if self._is_exempt(product) and not is_kernel and not uses.governing(way, Reach.ALL):
            claim = None
        span = _product_span(product, way)
        use = self._use(_kind(product, is_table), product.spot.at(position), way, span, claim)
        use.product = product
        return use

    def _lookup_use(self, lookup: Lookup) -> Use:
        way = lookup.step.way()
        claim = uses.governing(way, Reach.TABLES)
        return self._use("lookup", lookup.spot, way, Span(lookup.axes), claim)

    def _other_use(self, spot: Spot, origin: Origin, found: Any, rows: Any) -> None:
        if origin.step and origin.step.is_view:
            self._read(Read(spot, origin.step), found, rows)

    def _read(self, read: Read, products: dict[Product, Use], rows: dict[Step, Any]) -> None:
        way, root = read.step.way(), read.step.root
        is_table = root in self._tables
        if read.is_hidden and not is_table:
            _refuse_opaque(read, way)
        claim = uses.governing(way, Reach.TABLES if is_table else Reach.ALL)
        biased = products.get(read.added_to)  # type: ignore[arg-type]
        if (
            claim
            and not claim.claim.direct
            and not claim.claim.config.empty
            and claim.claim.config.weight
        ):  # type: ignore[union-attr]
            use = self._use("read", read.spot, way, Span(None), claim)
            last = tuple(range(root.aval.ndim))[-1:]
            use.spans = _spans_from(use, rows.get(root) or last)
            self.uses.append(use)
        elif biased and biased.config.bias is not None and _is_bias(read, biased):
            stack = _bias_stack(read.spot.aval.shape, biased)
            axes = tuple(a for a in range(read.spot.aval.ndim) if a not in stack)
            use = self._use(
                "bias", read.spot, way, Span(axes, stack), uses.governing(way, Reach.KERNELS)
            )
            use.settings = dataclasses.replace(biased.settings, factors=None)
            self.uses.append(use)
        else:
            self.reads[root].append(read)

    def _attend(self, product: Product) -> None:
        claim = self._attention
        is_dot = product.spot.equation.primitive.name == equations.DOT
        if (
            claim
            and claim.attention
            and is_dot
            and (product.is_scores or product.probabilities is not None)
        ):
            product.spot.add(Attend(claim.attention, claim.implementation, product.probabilities))
            self.attends = True

    def _plan(self, frame: Frame, found: Iterable[Use]) -> Plan:
        for use in found:
            self._holdings.attach(use)
            _plan_use(use)
        self._plan_rules(frame)
        return Plan.of(frame)

    def _plan_rules(self, frame: Frame) -> None:
        for index, children in frame.children.items():
            for child in children:
                self._plan_rules(child)
            spot = Spot(frame, index)
            call: Any = equations.as_call(spot.equation)
            if call.control is Control.CUSTOM_VJP and Plan.of(children[0]).tasks:
                spot.add(ForwardRule(functools.partial(self._plan_later, children[0].inputs)))

    def _plan_later(self, inputs: Sequence[Origin], body: Body) -> Plan:
        """The plan of a body that is traced after the program, and takes `inputs` from it."""
        frame, known = self._walk.body(body, inputs)[0], len(self.uses)
        self._decide(list(frame.all_findings()))
        later, self.uses = self.uses[known:], self.uses[:known]
        return self._plan(frame, later)


def _spans_from(use: Use, axes: tuple[int, ...]) -> list[Span]:
    """The spans of a read, given the parameter's own rows. They hold up to the first real view."""
    stack = tuple(axis for axis in use.spans[0].stack if axis not in axes)
    spans = [Span(axes, stack)]
    for step in use.way:
        known, view = spans[-1], step.view
        if known.axes is None or view is None:
            spans.append(Span(None))
        else:
            spans.append(Span(view.targets(known.axes), view.targets(known.stack)))
    return spans


def _is_bias(read: Read, biased: Use) -> bool:
    """Whether an addend has no more elements than the product has channels."""
    kernel = biased.spot.aval
    terms = math.prod(kernel.shape[axis] for axis in biased.spans[-1].axes or ())
    return min(step.size for step in read.step.way()) * terms <= math.prod(kernel.shape)


def _bias_stack(shape: tuple[int, ...], biased: Use) -> tuple[int, ...]:
    """A product's batch axes lead its result, and so its bias."""
    equation = biased.spot.equation
    is_dot = equation.primitive.name == equations.DOT
    return tuple(range(len(equations.dot_numbers(equation)[1][0]) if is_dot else 0))[: len(shape)]


def _refuse_opaque(read: Read, way: list[Step]) -> None:
    step = uses.governing(way, Reach.KERNELS)
    config = step and step.claim and step.claim.config
    if not config or config.empty or _is_vector(way):
        return
    path = joined(uses.claims(way)[0].path or ())
    raise ValueError(
        f"The kernel /{path} goes into {read.spot.equation.primitive.name}, which qscale cannot "
        f"see into, so it would stay in float. To allow that, give overrides={{{path!r}: None}}."
    )


def _first_rounding(use: Use) -> Step | None:
    """The first view that quantizing cannot follow. The whole parameter is quantized before it."""
    role = use.role
    if not isinstance(role, Quantizer) or not use.way[-1].is_view or use.claim is None:
        return None
    first = use.way.index(use.claim) + 1
    for step, before, after in zip(use.way[first:], use.spans[first:], use.spans[first + 1 :]):
        if step.view and not uses.commutes(role, step.view, before, after):
            return step
    return None


def _plan_use(use: Use) -> None:
    if use.kind == "lookup":
        use.spot.add(Unpack(use.settings, use.spans[-1].axes or ()))
    step = _first_rounding(use)
    if use.role is not None and (step or use.product is None):
        use.rounding = step.spot if step else use.spot
        span = use.span_at(step) if step else use.spans[-1]
        dtype = use.dtype if use.dtype.itemsize < use.rounding.aval.dtype.itemsize else None
        axes = span.axes or ()
        position = use.rounding.position
        use.rounding.add(Round(position, use.role_name, use.settings, axes, span.stack, dtype))
    is_convolution = use.kind.startswith("conv")
    for step in use.way:
        if step.mask is not None:
            step.spot.add(Mask(step.spot.position, is_in_codes=is_convolution))
        elif step.computes and not use.config.empty:
            step.spot.add(Inherit(step.spot.position, step.result))
    if use.product:
        position = use.spot.position
        members = uses.convolution_members(use.way, use.spot) if is_convolution and position else 1
        padding = use.product.operands[0].padding if is_convolution and position else None
        use.spot.add(Multiply(position, use.settings, use.spans[-1].stack, members, padding))
