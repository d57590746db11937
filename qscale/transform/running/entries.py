"""`Entry`: a loop, branch or other call, with its bodies rewritten."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from qscale.transform.equations import Body, Call, Equation
from qscale.transform.running.sites import Context
from qscale.transform.running.tracked import tracked_if_packed
from qscale.transform.tallies import Tallies

Results = tuple[list[Any], Tallies]
Rewritten = Callable[[Sequence[Any], Context], Results]
"""A rewritten body, as a function of its inputs and context."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """A call that is being entered.

    Attributes:
        equation: Its equation.
        call: Its bodies and parameters.
        bodies: The rewritten bodies.
        operands: Its operands.
        context: The context at the equation.
        handed_on: For each result that is only an operand handed on, that operand's position.
        rewrite_later: Rewrites a `custom_vjp`'s forward rule.
    """

    equation: Equation
    call: Call
    bodies: Sequence[Rewritten]
    operands: Sequence[Any]
    context: Context
    handed_on: dict[int, int]
    rewrite_later: Callable[[Body], Rewritten]

    def run(self, number: int, inputs: Sequence[Any], context: Context | None = None) -> Results:
        """Runs a body. The results that are handed on are None."""
        context = (context or self.context).within(~number)
        results, found = self.bodies[number](list(map(tracked_if_packed, inputs)), context)
        results = [None if i in self.handed_on else x for i, x in enumerate(results)]
        return results, {~number: found} if found else {}
