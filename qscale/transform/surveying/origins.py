"""Where each value of a jaxpr comes from: data, constants, or a parameter through its views."""

import dataclasses
import enum
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from qscale.numerics.groups import Axes
from qscale.ops.notes import Claim
from qscale.transform.equations import DOT, Body, Equation
from qscale.transform.views import View

Place = tuple[int, ...]
"""The way to an operand or a body: an equation's index, then for an operand its position, or for
body number n, ~n and so on inside it."""

Padding = tuple[tuple[int, int], ...]
"""For each axis, a number of elements before it and after it."""


class Level(enum.IntEnum):
    """The most that a value depends on, parameters aside."""

    CONSTANT = enum.auto()
    STATE = enum.auto()  # The model's other variables, random keys, and the counters of loops.
    CLOSED_OVER = enum.auto()
    INPUT = enum.auto()


class Fact(enum.Enum):
    """What else may be known of a value."""

    ZERO = enum.auto()
    ONE_HOT = enum.auto()
    RESULT = enum.auto()  # It is its latest product's result, or a view of it.


@dataclasses.dataclass(eq=False)
class Frame:
    """One visit to a body. A body that is called twice has two.

    Attributes:
        body: The body.
        place: Its place in the whole program.
        repeats: How often it runs, by the scans around it.
        inputs: Where its inputs come from.
        children: The visits to each equation's bodies, by the equation's index.
        findings: What the walk has found in it, in order, with the children among them.
        actions: What the rewrite is to do at each equation, by its index, as an ordered set.
    """

    body: Body
    place: Place
    repeats: int
    inputs: list["Origin"]
    children: dict[int, list["Frame"]] = dataclasses.field(default_factory=dict)
    findings: list[Any] = dataclasses.field(default_factory=list)
    actions: dict[int, dict[Any, None]] = dataclasses.field(default_factory=dict)

    def all_findings(self) -> Iterator[Any]:
        """The findings here and in the bodies inside, in the program's order."""
        for finding in self.findings:
            if isinstance(finding, Frame):
                yield from finding.all_findings()
            else:
                yield finding


class Spot(NamedTuple):
    """An operand of an equation, in one visit."""

    frame: Frame
    equation_index: int
    position: int = 0

    @property
    def equation(self) -> Equation:
        """The equation."""
        return self.frame.body.jaxpr.eqns[self.equation_index]

    @property
    def aval(self) -> Any:
        """The operand's type."""
        return self.equation.invars[self.position].aval

    @property
    def place(self) -> Place:
        """The operand's place in the whole program."""
        return (*self.frame.place, self.equation_index, self.position)

    def at(self, position: int) -> "Spot":
        """Another operand of the equation."""
        return Spot(self.frame, self.equation_index, position)

    def add(self, action: Any) -> None:
        """Plans an action at the equation, once."""
        self.frame.actions.setdefault(self.equation_index, {})[action] = None


@dataclasses.dataclass(eq=False)
class Step:
    """The last step of the way from a parameter to a value. The first is a claim.

    Attributes:
        before: The step before.
        spot: The operand that this step takes.
        aval: The type of what it gives.
        view: How its axes follow the operand's. None if they do not.
        claim: The claim, if the step is a note.
        computes: Whether it changes the elements.
        result: Which of the equation's results it gives, if it computes.
        mask: The level of the mask, if it multiplies by one.
        root: The first step, which stands for the parameter.
        is_view: Whether no step so far computes.
        has_axes: Whether every step so far has a view.
        rank: The fewest axes longer than 1 that any step so far has given.
    """

    before: "Step | None"
    spot: Spot
    aval: Any
    view: View | None
    claim: Claim | None = None
    computes: bool = False
    result: int = 0
    mask: Level | None = None

    def __post_init__(self) -> None:
        before, rank = self.before, sum(size != 1 for size in self.aval.shape)
        self.root: Step = before.root if before else self
        self.is_view: bool = not self.computes and (not before or before.is_view)
        self.has_axes: bool = self.view is not None and (not before or before.has_axes)
        self.rank: int = min(rank, before.rank) if before else rank

    @property
    def size(self) -> int:
        """The number of elements that it gives."""
        return math.prod(self.aval.shape)

    def way(self) -> list["Step"]:
        """All the steps, from the first to this one."""
        steps = [self]
        while steps[-1].before:
            steps.append(steps[-1].before)
        return steps[::-1]


class Origin(NamedTuple):
    """Where a value comes from.

    Attributes:
        level: What it depends on besides parameters.
        step: The way to it from a parameter, if it is a view of one or is computed from some.
        latest: The last product of data that it depends on.
        fact: What else is known of it.
        builders: The products with no data among their operands that it was computed by.
        is_activation: Whether it depends on a product of data with a parameter, or on a lookup.
        scores: The products of two activations that it comes from, with no product since.
        exponentials: Those of them that have passed through `exp` on the way.
        may_be_packed: Whether it depends on a `QArray` other than through a product.
        padding: For each axis, how many zeros an earlier equation has put before and after it.
    """

    level: Level
    step: Step | None = None
    latest: "Product | None" = None
    fact: Fact | None = None
    builders: frozenset["Product"] = frozenset()
    is_activation: bool = False
    scores: frozenset["Product"] = frozenset()
    exponentials: frozenset["Product"] = frozenset()
    may_be_packed: bool = False
    padding: Padding | None = None

    @property
    def is_data(self) -> bool:
        """Whether it is an activation."""
        return self.step is None and self.level >= Level.CLOSED_OVER


CONSTANT, ZERO = Origin(Level.CONSTANT), Origin(Level.CONSTANT, fact=Fact.ZERO)


@dataclasses.dataclass(eq=False)
class Product:
    """Found: a dot, a convolution or a ragged dot.

    Attributes:
        spot: Its equation.
        operands: Where its two operands come from.
        order: How many products come before it.
        weight: The position of the operand that comes from a parameter, or of the likelier one.
        builds_kernel: Whether its result goes into another product's kernel.
        is_scores: Whether it is the first of attention's two products.
        probabilities: If it is the second, the position of that operand.
    """

    spot: Spot
    operands: list[Origin]
    order: int
    weight: int | None
    builds_kernel: bool = False
    is_scores: bool = False
    probabilities: int | None = None

    @property
    def kernel_spot(self) -> Spot:
        """The operand that is `weight`."""
        assert self.weight is not None
        return self.spot.at(self.weight)

    @property
    def kernel(self) -> Step:
        """The way to that operand."""
        step = self.operands[self.kernel_spot.position].step
        assert step is not None
        return step

    @property
    def act(self) -> Origin:
        """Where the other operand comes from."""
        return self.operands[1 - self.kernel_spot.position]

    @property
    def may_attend(self) -> bool:
        """Whether it is a dot of which no operand is a parameter, viewed or scaled."""
        has_kernel = any(x.step is not None and x.step.has_axes for x in self.operands)
        return self.spot.equation.primitive.name == DOT and not has_kernel

    @property
    def is_attention(self) -> bool:
        """Whether it is one of attention's two products."""
        return self.is_scores or self.probabilities is not None


class Lookup(NamedTuple):
    """Found: vectors along `axes` are gathered from a parameter."""

    spot: Spot
    step: Step
    axes: Axes


class Read(NamedTuple):
    """Found: some other equation takes a view of a parameter.

    Attributes:
        spot: The operand.
        step: The way to it.
        added_to: The product to whose result it is added, if that is what the equation does.
        is_hidden: Whether the equation may multiply it by data, where the rewrite cannot see.
    """

    spot: Spot
    step: Step
    added_to: Product | None = None
    is_hidden: bool = False
