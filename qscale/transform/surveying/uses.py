"""`Use`: the one record of how a model uses a parameter, which the rewrite and every tool read."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp

from qscale.numerics.groups import Axes
from qscale.ops.config import QuantConfig, Role
from qscale.ops.notes import Claim, Reach
from qscale.transform import equations
from qscale.transform.actions import Settings
from qscale.transform.stored import KERNEL_NAMES, Layout
from qscale.transform.surveying.origins import Product, Spot, Step
from qscale.transform.trees import Path, joined

FLOAT = QuantConfig()


class Span(NamedTuple):
    """How a use divides an array.

    Attributes:
        axes: The axes that it contracts, or None if a computation has lost track of them.
        stack: The axes that count layers or experts, each of which is quantized by itself.
    """

    axes: Axes | None
    stack: Axes = ()

    def before(self, step: Step) -> "Span":
        """The same for the operand of a step that gives this array."""
        view = step.view
        if view is None:
            return Span(None)
        axes = (
            None if self.axes is None else tuple(sorted({*view.sources(self.axes), *view.summed}))
        )
        mapped = range(step.claim.mapped if step.claim else 0)
        stack = {*view.whole_sources(self.stack), *view.picked, *mapped} - set(axes or ())
        return Span(axes, tuple(sorted(stack)))


@dataclasses.dataclass(eq=False)
class Use:
    """One use of a parameter, or of a value that is computed from parameters.

    Attributes:
        kind: "dense", "conv", "conv_transpose", "ragged", "attend" or "lookup"; or else "bias", or
            "read" for any other use of a parameter that is quantized in every use.
        spot: The operand.
        way: The steps from the parameter to it.
        spans: The span at each step's operand, and last at this one.
        settings: How it is quantized.
        claim: The step whose claim those come from, if any has a config for it.
        product: The product, if it is an operand of one.
        rounding: Where it is quantized to floats, if the product does not get its codes.
        layouts: How each role's stored scales lie along the parameter.
        holder: The step from which the parameter carries those.
    """

    kind: str
    spot: Spot
    way: list[Step]
    spans: list[Span]
    settings: Settings
    claim: Step | None
    product: Product | None = None
    rounding: Spot | None = None
    layouts: dict[str, Layout] = dataclasses.field(default_factory=dict)
    holder: Step | None = None

    @property
    def parameter(self) -> Step:
        """The first step, which stands for the parameter."""
        return self.way[0]

    @property
    def path(self) -> Path | None:
        """The parameter's path, if it is a variable of the model."""
        return claims(self.way)[0].path

    @property
    def config(self) -> QuantConfig:
        """The roles."""
        return self.settings.config

    @property
    def role_name(self) -> str:
        """The name of the role that the parameter has."""
        return "bias" if self.kind == "bias" else "weight"

    @property
    def role(self) -> Role:
        """The role that the parameter has."""
        return getattr(self.config, self.role_name)

    @property
    def act(self) -> Any:
        """The type of a product's other operand."""
        return self.spot.at(1 - self.spot.position).aval

    @property
    def dtype(self) -> Any:
        """The narrowest dtype to which the parameter is cast on its way."""
        dtypes = (jnp.dtype(step.aval.dtype) for step in self.way)
        floats = (dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating))
        return min(floats, key=lambda dtype: dtype.itemsize)

    @property
    def masks(self) -> list[Step]:
        """The steps that multiply it by a mask."""
        return [step for step in self.way if step.mask is not None]

    @property
    def multiply_adds(self) -> int:
        """Its product's multiply-adds, over all the steps of any scan."""
        return total_multiply_adds(self.product) if self.product else 0

    def span_at(self, step: Step) -> Span:
        """The span at the operand of one of its steps."""
        return self.spans[self.way.index(step)]

    def places_of(self, role: str) -> list[tuple[int, ...]]:
        """The places at which a role's tensor may be measured."""
        spots = {self.spot, self.rounding} if role == self.role_name else {self.spot}
        return [spot.place for spot in spots if spot]


def total_multiply_adds(product: Product) -> int:
    """A product's multiply-adds, over all the steps of any scan."""
    return product.spot.frame.repeats * equations.multiply_adds(product.spot.equation)


def layer_name(path: Path | None) -> str:
    """What tables call a parameter: its path, less a last part such as "kernel"."""
    path = path or ()
    return joined(path[:-1] if path and path[-1] in KERNEL_NAMES else path)


def claims(way: Iterable[Step]) -> list[Claim]:
    """The claims on a way, from the outermost model's on."""
    return [step.claim for step in way if step.claim]


def spans_along(way: list[Step], last: Span) -> list[Span]:
    """The span at each step's operand, then `last`, which is that at the end of the way."""
    spans = [last]
    for step in reversed(way):
        spans.append(spans[-1].before(step))
    return spans[::-1]


def governing(way: list[Step], reach: Reach) -> Step | None:
    """The step whose claim sets the config: a direct call's, or else the outermost with `reach`."""
    steps = [(step, step.claim) for step in way if step.claim and step.claim.config is not None]
    direct = [step for step, claim in steps if claim.direct]
    reaching = [step for step, claim in steps if claim.reach >= reach]
    return direct[-1] if direct else next(iter(reaching), None)


def config_of(step: Step | None) -> QuantConfig:
    """The config of a governing step's claim. With none, nothing is quantized."""
    return (step and step.claim and step.claim.config) or FLOAT


def is_direct(step: Step | None) -> bool:
    """Whether a step is the claim of a call such as `qscale.dot_general`."""
    return bool(step and step.claim and step.claim.direct)


def settings_of(way: list[Step], step: Step | None) -> Settings:
    """The settings that a governing step gives, with what it leaves to the claims inside it."""
    factors = next((claim.factors for claim in claims(way) if claim.factors is not None), None)
    own = claims(way[way.index(step) :]) if step else []
    implementation = next((c.implementation for c in own if c.implementation != "auto"), "auto")
    axis_name = next((c.axis_name for c in own if c.axis_name is not None), None)
    return Settings(config_of(step), implementation, axis_name, factors)
