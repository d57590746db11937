"""`Survey`: what a program does with its parameters, and the plan to quantize it."""

import functools
from collections.abc import Sequence
from typing import Any

from qscale.ops.notes import Claim
from qscale.transform import equations
from qscale.transform.actions import Attend, ForwardRule, Plan
from qscale.transform.equations import Body, Control
from qscale.transform.surveying import planning, uses
from qscale.transform.surveying.deciding import Decisions
from qscale.transform.surveying.holding import Holdings
from qscale.transform.surveying.origins import Frame, Origin, Product, Spot, Step
from qscale.transform.surveying.uses import Use
from qscale.transform.surveying.walk import Walk


class Survey:
    """The survey of one jaxpr.

    Attributes:
        uses: Every use of a parameter as a kernel or a table, or that is quantized otherwise.
        products: Every product.
        attending: Those of attention's products that are quantized.
        claims: Every claim, on a parameter that is used or not.
        reads: For each parameter's first step, the equations that take it as it is, in floats.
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
        self._walk = Walk()
        frame = self._walk.body(body, inputs)[0]
        findings = list(frame.all_findings())
        claimed = [x for x in findings if isinstance(x, Step)]
        self.claims = uses.claims(claimed)
        self._attention = next((x for x in (outer, *self.claims) if x.attention), outer)
        self._decisions = Decisions(claimed, outer.axis_name)
        self.uses, self.reads = self._decisions.uses(findings), self._decisions.reads
        self.products = [x for x in findings if isinstance(x, Product)]
        self.attending = self._attend(findings, self.uses)
        self._holdings = Holdings(self.uses, claimed, measures_scales)
        self.plan = self._plan(frame, self.uses)

    @property
    def quantizes(self) -> bool:
        """Whether any config applies to anything."""
        return bool(self.attending) or any(not use.config.empty for use in self.uses)

    @property
    def is_random(self) -> bool:
        """Whether anything may need a key."""
        attention = self._attention.attention
        return bool(attention and attention.random) or any(use.config.random for use in self.uses)

    def _attend(self, findings: list[Any], found: list[Use]) -> set[Product]:
        quantizer, implementation = self._attention.attention, self._attention.implementation
        if quantizer is None:
            return set()
        products = {x for x in findings if isinstance(x, Product) and x.is_attention}
        products -= {use.product for use in found}
        for product in products:
            product.spot.add(Attend(quantizer, implementation, product.probabilities))
        return products

    def _plan(self, frame: Frame, found: list[Use]) -> Plan:
        for use in found:
            self._holdings.attach(use)
            planning.plan_use(use)
        self._plan_forward_rules(frame)
        return planning.plan_of(frame)

    def _plan_forward_rules(self, frame: Frame) -> None:
        for index, children in frame.children.items():
            for child in children:
                self._plan_forward_rules(child)
            spot = Spot(frame, index)
            call = equations.as_call(spot.equation)
            if call and call.control is Control.CUSTOM_VJP and planning.plan_of(children[0]).tasks:
                spot.add(ForwardRule(functools.partial(self._plan_later, children[0].inputs)))

    def _plan_later(self, inputs: Sequence[Origin], body: Body) -> Plan:
        """The plan of a body that is traced after the program, and takes `inputs` from it."""
        frame = self._walk.body(body, inputs)[0]
        findings = list(frame.all_findings())
        found = self._decisions.uses(findings)
        self._attend(findings, found)
        return self._plan(frame, found)
