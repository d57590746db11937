"""Turns what a walk has found into uses, each with its config. The manual has these rules."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax import lax

from qscale.numerics.groups import Axes
from qscale.ops.notes import Reach
from qscale.transform import equations
from qscale.transform.surveying import uses
from qscale.transform.surveying.origins import Fact, Level, Lookup, Product, Read, Spot, Step
from qscale.transform.surveying.uses import Span, Use
from qscale.transform.trees import joined


def _is_a_layers(product: Product) -> bool:
    """Whether a product is a stock layer's, as its kernel's name says. Those are not exempt."""
    if product.weight is None or not product.kernel.is_view:
        return False
    path = uses.claims(product.kernel.way())[0].path or ()
    return path[-1:] in (("kernel",), ("readout",))


def _has_weight(product: Product) -> bool:
    """Whether a product's operand from parameters is a kernel, and no activation of its own."""
    if product.weight is None:
        return False
    if any(claim.direct for claim in uses.claims(product.kernel.way())):
        return True
    equation = product.spot.equation
    if equation.primitive.name == equations.RAGGED_DOT:
        has_experts = equation.params["ragged_dot_dimension_numbers"].rhs_group_dimensions
        return product.weight == 1 and bool(has_experts)
    has_data = any(x.level >= Level.CLOSED_OVER for x in product.operands)
    comes_from_layers = any(map(_is_a_layers, product.operands[product.weight].builders))
    return product.kernel.has_axes or (
        has_data and not product.is_attention and not comes_from_layers
    )


def _is_vector(way: list[Step]) -> bool:
    """Whether the parameter has one axis, apart from those that count layers."""
    picked = uses.spans_along(way, Span(()))[0].stack
    return way[-1].has_axes and way[0].aval.ndim - len(picked) < 2


def _is_exempt(product: Product) -> bool:
    """Whether a product is quantized only by an override that names its parameter."""
    way, act = product.kernel.way(), product.act
    is_adapter = any(claim.adapter for claim in uses.claims(way))
    is_constant = act.level is Level.CONSTANT and act.step is None and not _is_a_layers(product)
    contracts = equations.contracted_axes(product.spot.equation, product.kernel_spot.position)
    return product.builds_kernel or is_adapter or is_constant or not contracts or _is_vector(way)


def _product_span(product: Product, way: list[Step]) -> Span:
    """What a product contracts of its kernel, and along which axes it has several kernels."""
    equation, position = product.spot.equation, product.kernel_spot.position
    axes, shape = equations.contracted_axes(equation, position), way[-1].aval.shape
    if equation.primitive.name != equations.DOT:
        return Span(axes)
    batch = equations.dot_dimensions(equation)[1][position]

    def is_new(axis: int) -> bool:
        """Whether a gather or a broadcast has made the axis."""
        sources: Sequence[int] = (axis,)
        for step in reversed(way):
            sources = step.view.sources(sources) if step.view else sources
        return not sources and shape[axis] != 1

    free = (axis for axis in range(len(shape)) if axis not in (*axes, *batch))
    return Span(axes, tuple(sorted((*batch, *filter(is_new, free)))))


def _kind(product: Product, is_table: bool) -> str:
    equation = product.spot.equation
    if equation.primitive.name == equations.CONVOLUTION:
        return "conv_transpose" if math.prod(equation.params["lhs_dilation"]) > 1 else "conv"
    if equation.primitive.name == equations.RAGGED_DOT:
        return "ragged"
    return "attend" if is_table else "dense"


def _spans_from_parameter(use: Use, rows: Axes) -> list[Span]:
    """The spans of a read, which contracts nothing itself, given the parameter's own rows."""
    spans = [Span(rows, tuple(axis for axis in use.spans[0].stack if axis not in rows))]
    for step in use.way:
        known, view = spans[-1], step.view
        is_lost = known.axes is None or view is None
        spans.append(Span(None) if is_lost else Span(*map(view.targets, known)))  # type: ignore[union-attr, arg-type]
    return spans


def _is_bias(read: Read, biased: Use) -> bool:
    """Whether an addend has no more elements than the product has channels."""
    kernel = biased.spot.aval.shape
    terms = math.prod(kernel[axis] for axis in biased.spans[-1].axes or ())
    return min(step.size for step in read.step.way()) * terms <= math.prod(kernel)


def _bias_span(rank: int, biased: Use) -> Span:
    """A product's batch axes lead its result, and so its bias."""
    equation = biased.spot.equation
    is_dot = equation.primitive.name == equations.DOT
    count = min(len(equations.dot_dimensions(equation)[1][0]), rank) if is_dot else 0
    return Span(tuple(range(count, rank)), tuple(range(count)))


def _refuse_opaque(read: Read, way: list[Step]) -> None:
    if uses.config_of(uses.governing(way, Reach.KERNELS)).empty or _is_vector(way):
        return
    path = joined(uses.claims(way)[0].path or ())
    raise ValueError(
        f"The kernel /{path} goes into {read.spot.equation.primitive.name}, which qscale cannot "
        f"see into, so it would stay in float. To allow that, give overrides={{{path!r}: None}}."
    )


class Decisions:
    """The uses of a program's parameters.

    Attributes:
        reads: For each parameter's first step, the equations that take it as it is, in floats.
    """

    def __init__(self, claimed: list[Step], axis_name: Any) -> None:
        """Takes each step that is a claim, and the devices' axis of the model as a whole."""
        self.reads: dict[Step, list[Read]] = collections.defaultdict(list)
        self._axis_name = axis_name
        self._tables = {step.root for step in claimed if step.claim and step.claim.table}
        self._kernels: set[Step] = set()
        self._by_product: dict[Product | None, Use] = {}
        self._rows: dict[Step, Axes | None] = {}

    def uses(self, findings: list[Any]) -> list[Use]:
        """The uses among a walk's findings, in their order."""
        products = [x for x in findings if isinstance(x, Product) and _has_weight(x)]
        lookups = [x for x in findings if isinstance(x, Lookup)]
        self._classify(products, lookups)
        self._by_product |= {product: self._product_use(product) for product in products}
        own: dict[Any, Use] = {lookup: self._lookup_use(lookup) for lookup in lookups}
        own = {product: self._by_product[product] for product in products} | own
        self._rows |= {use.parameter: use.spans[0].axes for use in own.values()}
        found: list[Use | None] = []
        for finding in findings:
            found.append(self._read_use(finding) if isinstance(finding, Read) else own.get(finding))
            if isinstance(finding, Product):
                found += map(self._read_use, _other_reads(finding, finding in own))
        return list(filter(None, found))

    def _classify(self, products: list[Product], lookups: list[Lookup]) -> None:
        """Finds the tables, the products that build kernels, and then the kernels."""
        self._tables |= {lookup.step.root for lookup in lookups}
        one_hot = (x for x in products if x.act.fact is Fact.ONE_HOT and not _is_a_layers(x))
        self._tables |= {product.kernel.root for product in one_hot}
        for product in products:
            if product.act.level >= Level.CLOSED_OVER:
                for builder in product.operands[product.kernel_spot.position].builders:
                    builder.builds_kernel = True
        self._kernels |= {x.kernel.root for x in products if not _is_exempt(x)}

    def _exists(self, axis_name: Any) -> bool:
        """The axis of a layer inside the model may have come and gone within its trace."""
        try:
            return axis_name == self._axis_name or lax.axis_size(axis_name) is not None
        except NameError:
            return False

    def _use(self, kind: str, spot: Spot, way: list[Step], span: Span, claim: Step | None) -> Use:
        settings = uses.settings_of(way, claim)
        if settings.axis_name is not None and not self._exists(settings.axis_name):
            settings = dataclasses.replace(settings, axis_name=None)
        return Use(kind, spot, way, uses.spans_along(way, span), settings, claim)

    def _product_use(self, product: Product) -> Use:
        way, is_table = product.kernel.way(), product.kernel.root in self._tables
        # A kernel stays one in its product with a constant, such as a recurrent cell's first state.
        is_kernel = product.kernel.root in self._kernels and not product.builds_kernel
        applies = is_kernel or not _is_exempt(product) or uses.governing(way, Reach.ALL)
        claim = (
            uses.governing(way, Reach.TABLES if is_table else Reach.KERNELS) if applies else None
        )
        span = _product_span(product, way)
        use = self._use(_kind(product, is_table), product.kernel_spot, way, span, claim)
        use.product = product
        return use

    def _lookup_use(self, lookup: Lookup) -> Use:
        way = lookup.step.way()
        claim = uses.governing(way, Reach.TABLES)
        return self._use("lookup", lookup.spot, way, Span(lookup.axes), claim)

    def _read_use(self, read: Read) -> Use | None:
        """The use that a read is, if it quantizes the parameter."""
        way, root = read.step.way(), read.step.root
        if read.is_hidden and root not in self._tables:
            _refuse_opaque(read, way)
        claim = uses.governing(way, Reach.TABLES if root in self._tables else Reach.ALL)
        # A kernel's floats are left to weight decay and the like. Other parameters have no product.
        has_no_other_use = root in self._tables or root not in self._kernels
        if (
            has_no_other_use
            and uses.config_of(claim).weight is not None
            and not uses.is_direct(claim)
        ):
            use = self._use("read", read.spot, way, Span(None), claim)
            last_axis = tuple(range(root.aval.ndim))[-1:]
            use.spans = _spans_from_parameter(use, self._rows.get(root) or last_axis)
            return use
        biased = self._by_product.get(read.added_to)
        if biased and biased.config.bias is not None and _is_bias(read, biased):
            span = _bias_span(read.spot.aval.ndim, biased)
            use = self._use("bias", read.spot, way, span, uses.governing(way, Reach.KERNELS))
            use.settings = dataclasses.replace(biased.settings, factors=None)
            return use
        self.reads[root].append(read)
        return None


def _other_reads(product: Product, has_weight: bool) -> list[Read]:
    """A product's operands that are views of parameters, and are not its kernel."""
    return [
        Read(product.spot.at(position), x.step)
        for position, x in enumerate(product.operands)
        if x.step and x.step.is_view and not (has_weight and position == product.weight)
    ]
