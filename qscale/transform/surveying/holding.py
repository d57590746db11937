"""Decides which claim supplies each use's stored scales, and how they lie along the parameter."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

import jax

from qscale.numerics.quantizer import Quantizer
from qscale.transform import stored
from qscale.transform.actions import Hold
from qscale.transform.surveying import uses
from qscale.transform.surveying.origins import Step
from qscale.transform.surveying.uses import Span, Use

HOW_TO_CALIBRATE = (
    "Make it with qscale.calibrate(model, variables, batches), and use all that this returns; for "
    "NNX, with qscale.calibrate(model, batches). A Quant layer under nn.scan or nn.vmap in a "
    f"float model also needs {stored.RUNNING!r} in variable_axes."
)


def given_scales(step: Step) -> dict[str, dict[str, Any]]:
    """The types of the stored scales that come with a claim, by role and entry."""
    equation = step.spot.equation
    avals = [variable.aval for variable in equation.invars[1:]]
    return jax.tree.unflatten(equation.params["tree"], avals).get("scales", {})


def needed_roles(use: Use) -> dict[str, Quantizer]:
    """The roles with a stored scale that a use applies."""
    names = (use.role_name, "act") if use.product else (use.role_name,)
    return {n: role for n, role in stored.stored_roles(use.config).items() if n in names}


def common_span(spans: Iterable[Span]) -> Span:
    """The span that all these agree on. Its axes are None if they contract different ones."""
    first, *others = spans
    axes = first.axes if all(span.axes == first.axes for span in others) else None
    return Span(axes, tuple(a for a in first.stack if all(a in span.stack for span in others)))


def role_layout(name: str, role: Quantizer, parameter: Step, span: Span, given: Any) -> Any:
    """The layout of a role's scales, or None if those of shape `given` fit none."""
    by_row = name == "weight" and role.granularity != "tensor"
    spanned = span.axes if by_row else None
    return stored.find_layout(role, parameter.aval.shape, spanned, span.stack, given)


class Holdings:
    """The stored scales of one program."""

    def __init__(self, found: list[Use], claimed: list[Step], measures_scales: bool) -> None:
        self._measures_scales = measures_scales
        self._spans: dict[Step | None, list[Span]] = collections.defaultdict(list)
        for use in found:
            if needed_roles(use) and (holder := self._holder(use)):
                self._spans[holder].append(use.span_at(holder))
        self._calibrated = {role for step in claimed for role in given_scales(step)}

    def _holder(self, use: Use) -> Step | None:
        is_being_made = self._measures_scales and not uses.is_direct(use.claim)
        return use.parameter if is_being_made else use.claim

    def attach(self, use: Use) -> None:
        """Plans for the use's parameter to carry the scales that it needs."""
        holder = self._holder(use)
        if holder is None:
            return
        use.holder = holder
        for name, role in needed_roles(use).items():
            state = given_scales(holder).get(name)
            if state is None and holder.claim and holder.claim.config is not None:
                self._do_without(use, name, role)
                continue
            span = common_span(self._spans.get(holder) or [use.span_at(holder)])
            given = state and next(iter(state.values())).shape
            layout = role_layout(name, role, holder, span, given)
            if layout is None:
                expected = role_layout(name, role, holder, span, None).shape
                raise ValueError(
                    f"The stored scale for {name}={role} at /{uses.layer_name(use.path)} has shape "
                    f"{given}, but the layer needs {expected}. Run qscale.calibrate again."
                )
            use.layouts[name] = layout
            holder.spot.add(Hold(name, layout))

    def _do_without(self, use: Use, name: str, role: Quantizer) -> None:
        """A layer that calibration never reached measures its scale at each call."""
        if name not in self._calibrated:
            raise ValueError(
                f"The layer at /{uses.layer_name(use.path)} has no stored scale for {name}={role} "
                f"in {role.rule.collection!r}. {HOW_TO_CALIBRATE}"
            )
        measured = role.replace(scale=None, granularity="tensor" if name == "bias" else "axis")
        config = use.config.replace(**{name: measured})
        use.settings = dataclasses.replace(use.settings, config=config)
