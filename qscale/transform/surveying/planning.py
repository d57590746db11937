"""Plans the actions that carry out each use."""

import math

from qscale.numerics.groups import Axes
from qscale.numerics.quantizer import Quantizer
from qscale.ops.config import is_tensor_wide
from qscale.transform.actions import Inherit, Mask, Multiply, Plan, Round, Task, Unpack
from qscale.transform.surveying.origins import Frame, Step
from qscale.transform.surveying.uses import Span, Use
from qscale.transform.views import View


def _commutes(role: Quantizer, view: View, before: Span, after: Span) -> bool:
    """Whether quantizing a view gives the view of the quantized array."""
    if before.axes is None or after.axes is None or not view.keeps_rows(before.axes, after.axes):
        return False
    if is_tensor_wide(role) and not view.cut <= set(before.stack):
        return False
    return not isinstance(role.granularity, int) or view.keeps_order(before.axes)


def _first_obstacle(use: Use) -> Step | None:
    """The first view that quantizing cannot follow. The whole parameter is quantized before it."""
    role = use.role
    if not isinstance(role, Quantizer) or not use.way[-1].is_view or use.claim is None:
        return None
    first = use.way.index(use.claim) + 1
    for step, before, after in zip(use.way[first:], use.spans[first:], use.spans[first + 1 :]):
        if step.view and not _commutes(role, step.view, before, after):
            return step
    return None


def _plan_rounding(use: Use) -> None:
    """A product quantizes its own kernel if it can. Any other use takes it rounded."""
    step = _first_obstacle(use)
    if use.role is None or (use.product and step is None):
        return
    spot, span = (step.spot, use.span_at(step)) if step else (use.spot, use.spans[-1])
    dtype = use.dtype if use.dtype.itemsize < spot.aval.dtype.itemsize else None
    spot.add(Round(spot.position, use.role_name, use.settings, span.axes or (), span.stack, dtype))
    use.rounding = spot


def _merged_convolutions(use: Use) -> int:
    """How many convolutions `vmap` has merged into one, by joining their kernels' channels."""
    axes: Axes = (use.spot.equation.params["dimension_numbers"].rhs_spec[0],)
    for view in (step.view for step in reversed(use.way)):
        if view is None:
            return 1
        merged = next((old for old, new in view.links if new == axes and len(old) > 1), None)
        if merged and len(view.before) > use.spot.aval.ndim:
            return math.prod(view.before[axis] for axis in merged[:-1])
        axes = view.sources(axes)
    return 1


def plan_use(use: Use) -> None:
    """Adds a use's actions to the equations on its way."""
    is_convolution = use.kind.startswith("conv")
    _plan_rounding(use)
    for step in use.way:
        if step.mask is not None:
            step.spot.add(Mask(step.spot.position, is_in_codes=is_convolution))
        elif step.computes and not use.config.empty:
            step.spot.add(Inherit(step.spot.position, step.result))
    if use.kind == "lookup":
        use.spot.add(Unpack(use.settings, use.spans[-1].axes or ()))
    elif use.product and is_convolution and use.spot.position == 1:
        members, padding = _merged_convolutions(use), use.product.act.padding
        use.spot.add(Multiply(1, use.settings, members=members, padding=padding))
    elif use.product:
        use.spot.add(Multiply(use.spot.position, use.settings, use.spans[-1].stack))


def plan_of(frame: Frame) -> Plan:
    """All that has been planned in a frame, and in those inside it."""
    tasks = {}
    for index in sorted(frame.actions.keys() | frame.children.keys()):
        plans = tuple(map(plan_of, frame.children.get(index, ())))
        if index in frame.actions or any(plan.tasks for plan in plans):
            tasks[index] = Task(tuple(frame.actions.get(index, ())), plans)
    return Plan(frame.body, tuple(tasks.items()))
