"""The origins of one equation's results, given those of its operands."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from qscale.numerics.groups import Axes
from qscale.ops.notes import Claim, Packed, note_p
from qscale.transform import equations, views
from qscale.transform.actions import Choose, Noted
from qscale.transform.equations import Equation, result_type
from qscale.transform.surveying.origins import (
    Fact,
    Level,
    Lookup,
    Origin,
    Padding,
    Product,
    Read,
    Spot,
    Step,
)

_KEEP_FACTS = views.VIEWS - {"reduce_sum"}
_KEEP_RESULT = views.VIEWS | {"pad"}
_ADJUSTMENTS = "mul", "div", "add", "sub", "select_n"
_NAMES_OF_KERNELS = "kernel", "weight", "w"
_READS_OF_MUTABLE_ARRAYS = "get", "swap"


def seen(spot: Spot, origin: Origin, view: views.View, aval: Any) -> Origin:
    """The origin of a view of a value."""
    step = origin.step and Step(origin.step, spot, aval, view)
    return origin._replace(step=step, padding=None)


def note_read(spot: Spot, origin: Origin, **details: Any) -> None:
    """Notes that an operand is taken as it is, if it is a view of a parameter."""
    if origin.step and origin.step.is_view:
        spot.frame.findings.append(Read(spot, origin.step, **details))


def merged(operands: Sequence[Origin]) -> Origin:
    """The origin of a value that depends on all of these, and is no parameter's."""
    if len(operands) == 1:
        return operands[0]._replace(step=None, fact=None, padding=None)
    products = (x.latest for x in operands if x.latest)
    return Origin(
        max((x.level for x in operands), default=Level.CONSTANT),
        latest=max(products, key=lambda product: product.order, default=None),
        is_activation=any(x.is_activation for x in operands),
        may_be_packed=any(x.may_be_packed for x in operands),
        scores=frozenset().union(*(x.scores for x in operands)),
        exponentials=frozenset().union(*(x.exponentials for x in operands)),
    )


def computed(spot: Spot, operands: Sequence[Origin], result: int, has_axes: bool = True) -> Origin:
    """The origin of a value that is computed with no data, or by adjusting a kernel with some."""
    level, aval = max(x.level for x in operands), result_type(spot.equation, result)
    builders = frozenset().union(*(x.builders for x in operands))
    sources = [(position, x.step) for position, x in enumerate(operands) if x.step]
    if not sources or not hasattr(aval, "shape"):
        return Origin(level, builders=builders)
    position, before = max(sources, key=lambda source: (source[1].root.size, source[1].size))
    view = views.same(aval.shape) if has_axes and aval.shape == before.aval.shape else None
    step = Step(before, spot.at(position), aval, view, computes=True, result=result)
    is_activation = any(x.is_activation for x in operands)
    return Origin(level, step, builders=builders, is_activation=is_activation)


def through_note(spot: Spot, origin: Origin) -> Origin:
    """A claim starts a parameter's way, or is a step on it."""
    spot.add(Noted())
    note = spot.equation.params["note"]
    if not isinstance(note, Claim):
        return origin._replace(may_be_packed=True) if isinstance(note, Packed) else origin
    step = Step(origin.step, spot, spot.aval, views.same(spot.aval.shape), claim=note)
    spot.frame.findings.append(step)
    return origin._replace(step=step, fact=None, may_be_packed=False, padding=None)


def _likeness(origin: Origin, step: Step) -> tuple[bool, ...]:
    """How much an operand from parameters looks like a kernel, by the strongest sign first."""
    claims = [s.claim for s in step.way() if s.claim]
    is_direct = any(claim.direct for claim in claims)
    has_name = step.has_axes and (claims[0].path or ("",))[-1] in _NAMES_OF_KERNELS
    return is_direct, step.root.aval.ndim > 1, origin.level < Level.INPUT, step.is_view, has_name


def _weight_position(spot: Spot, operands: Sequence[Origin]) -> int | None:
    """The position of a product's likelier kernel, if it has one. A tie goes to the right."""
    dtypes = [spot.at(position).aval.dtype for position in (0, 1)]
    if any(jax.dtypes.issubdtype(dtype, np.complexfloating) for dtype in dtypes):
        return None
    ranks = {
        position: (_likeness(x, x.step), position)
        for position, x in enumerate(operands)
        if x.step and jax.dtypes.issubdtype(dtypes[position], np.floating)
    }
    return max(ranks, key=ranks.__getitem__, default=None)


def through_product(spot: Spot, operands: list[Origin], order: int) -> Origin:
    """Notes a product, and pairs it with earlier ones if they are attention's."""
    product = Product(spot, operands, order, _weight_position(spot, operands))
    spot.frame.findings.append(product)
    if all(x.level < Level.CLOSED_OVER for x in operands):
        result = computed(spot, operands, 0, has_axes=False)
        builders = result.builders | {product}
        return result._replace(latest=product, fact=Fact.RESULT, builders=builders)
    for position, x in enumerate(operands if product.may_attend else ()):
        for earlier in x.exponentials:
            earlier.is_scores, product.probabilities = True, position
    may_be_scores = product.may_attend and product.probabilities is None
    return Origin(
        max(x.level for x in operands),
        latest=product,
        fact=Fact.RESULT,
        is_activation=any(x.step or x.is_activation for x in operands),
        scores=frozenset([product] if may_be_scores else []),
    )


def through_view(spot: Spot, operands: list[Origin], result: int) -> Origin | None:
    """A result of a view, which may be a lookup. None if it is not a view of a parameter."""
    equation = spot.equation
    name, position = equation.primitive.name, views.viewed_operand(equation, result)
    origin, view = operands[position], views.view_of(equation, result)
    if origin.step is None:
        return origin if name in views.UNCHANGING else None
    if view is None:
        return None
    indices = max((x.level for x in operands[1:]), default=Level.CONSTANT)
    is_indexed = name == "gather" or (name == "dynamic_slice" and indices >= Level.CLOSED_OVER)
    whole = tuple(axis for axis in range(len(view.before)) if axis not in view.cut)
    gives_vectors = sum(view.before[axis] != 1 for axis in whole) < 2
    if not (is_indexed and view.picked and gives_vectors):
        return seen(spot.at(position), origin, view, result_type(equation, result))
    if not whole or not origin.step.has_axes:
        return None
    spot.frame.findings.append(Lookup(spot, origin.step, whole))
    return Origin(max(indices, origin.level, Level.STATE), is_activation=True)


def _adjusted_kernel(equation: Equation, operands: Sequence[Origin]) -> int | None:
    """The position of a matrix from a parameter that the equation changes element by element.

    An activation is no such change, although with a batch of one it may have the matrix's shape.
    """
    if equation.primitive.name not in _ADJUSTMENTS or any(x.is_activation for x in operands):
        return None
    shape = result_type(equation).shape
    fits = lambda step: step and step.rank > 1 and step.aval.shape == shape
    return next((position for position, x in enumerate(operands) if fits(x.step)), None)


def _masked(spot: Spot, operands: Sequence[Origin]) -> Origin | None:
    """The origin of the kernel at `spot` times a mask of its shape, if that is what this is."""
    if spot.equation.primitive.name != "mul":
        return None
    kernel, mask = operands[spot.position], operands[1 - spot.position]
    shape, mask_shape = spot.aval.shape, spot.at(1 - spot.position).aval.shape
    # The convolutions of a `vmap` may share one.
    shared = tuple(itertools.dropwhile(lambda size: size == 1, mask_shape))
    fits = mask_shape == shape or (len(shared) > 2 and shared == shape[-len(shared) :])
    if not fits or mask.step or mask.builders or not (kernel.step and kernel.step.is_view):
        return None
    step = Step(kernel.step, spot, spot.aval, views.same(shape), mask=mask.level)
    return kernel._replace(step=step, level=max(kernel.level, mask.level))


def _from_parameters(spot: Spot, operands: list[Origin]) -> list[Origin] | None:
    """The results of an equation that takes something from parameters, unless they are data."""
    equation, has_data = spot.equation, any(x.is_data for x in operands)
    adjusted = _adjusted_kernel(equation, operands)
    if adjusted is not None and (masked := _masked(spot.at(adjusted), operands)):
        return [masked]
    is_hidden = has_data and equations.is_opaque(equation)
    products = (x.latest for x in operands if x.fact is Fact.RESULT)
    added_to = next(products, None) if equation.primitive.name == "add" else None
    for position, x in enumerate(operands):
        note_read(spot.at(position), x, is_hidden=is_hidden, added_to=added_to)
    if has_data and adjusted is None:
        return None
    return [computed(spot, operands, result) for result in range(len(equation.outvars))]


def _fact(name: str, operands: Sequence[Origin]) -> Fact | None:
    if name == "eq" and any(x.level is Level.CONSTANT and not x.step for x in operands):
        return Fact.ONE_HOT
    fact = operands[0].fact if operands else None
    return fact if name in (_KEEP_RESULT if fact is Fact.RESULT else _KEEP_FACTS) else None


def _padded(equation: Equation, operands: Sequence[Origin]) -> Padding | None:
    edges = equation.params["padding_config"]
    sizes = (size for edge in edges for size in edge)
    only_adds = all(isinstance(size, int | np.integer) and size >= 0 for size in sizes)
    if operands[1].fact is not Fact.ZERO or not only_adds or any(edge[2] for edge in edges):
        return None
    earlier = operands[0].padding or ((0, 0),) * len(edges)
    return tuple((int(a[0] + b[0]), int(a[1] + b[1])) for a, b in zip(earlier, edges))


def _padding(equation: Equation, operands: Sequence[Origin]) -> Padding | None:
    """The zeros around the result, which a convolution must add after it has quantized."""
    name = equation.primitive.name
    if name == "pad":
        return _padded(equation, operands)
    earlier = operands[0].padding if name in views.VIEWS and len(equation.outvars) == 1 else None
    view = views.view_of(equation, 0) if earlier else None
    if earlier is None or view is None or view.cut or view.flipped:
        return None
    moved = {new[0]: earlier[old[0]] for old, new in view.links if len(old) == len(new) == 1}
    return tuple(moved.get(axis, (0, 0)) for axis in range(len(view.after)))


def _varying_axes(spot: Spot) -> Axes:
    """The axes along which an operand may change, which are fewer if a broadcast has made it."""
    variable, earlier = spot.equation.invars[spot.position], spot.frame.body.jaxpr.eqns
    maker = next(
        (e for e in reversed(earlier[: spot.equation_index]) if variable in e.outvars), None
    )
    if maker is None or maker.primitive.name != "broadcast_in_dim":
        return tuple(range(spot.aval.ndim))
    sizes = equations.operand_type(maker).shape
    return tuple(a for a, size in zip(maker.params["broadcast_dimensions"], sizes) if size != 1)


def _takes_key(spot: Spot) -> bool:
    dtype = getattr(spot.aval, "dtype", bool) if spot.equation.invars else bool
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def through_other(spot: Spot, operands: list[Origin]) -> list[Origin]:
    """The results of an equation that is no view of a parameter, no product and no call."""
    equation = spot.equation
    name = equation.primitive.name
    if any(inner.primitive is note_p for inner in equations.nested_equations(equation)):
        raise ValueError(
            f"A quantized layer or function is called inside {name}, where the rewrite of the "
            "model around it cannot go. Call it outside, or use a float one there."
        )
    if any(x.step or x.builders for x in operands):
        results = _from_parameters(spot, operands)
        if results is not None:
            return results
    if _takes_key(spot):
        return [Origin(Level.STATE)] * len(equation.outvars)
    result = merged(operands)._replace(
        fact=_fact(name, operands), padding=_padding(equation, operands)
    )
    if name == "select_n" and result.may_be_packed:
        spot.add(Choose(_varying_axes(spot)))
    elif name in ("exp", "exp2"):
        result = result._replace(exponentials=result.exponentials | result.scores)
    elif name in _READS_OF_MUTABLE_ARRAYS:
        result = result._replace(level=Level.INPUT, is_activation=True)
    return [result] * len(equation.outvars)
