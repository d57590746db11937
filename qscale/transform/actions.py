"""The plan of a rewrite: what to do at which equations.

A plan names no parameter, so equal blocks that share a jitted body share its rewritten trace too.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from qscale.numerics.groups import Axes
from qscale.numerics.quantizer import Quantizer
from qscale.ops.config import QuantConfig
from qscale.transform.equations import Body
from qscale.transform.stored import Layout


@dataclasses.dataclass(frozen=True)
class Settings:
    """How to quantize one use of a parameter.

    Attributes:
        config: The roles.
        implementation: "auto", "xla", "pallas" or "interpret".
        axis_name: The devices' axis.
        factors: The constants of unit scaling, if there are any.
    """

    config: QuantConfig
    implementation: str = "auto"
    axis_name: Any = None
    factors: Any = None


@dataclasses.dataclass(frozen=True)
class Noted:
    """Drop a note, and take up its arrays."""


@dataclasses.dataclass(frozen=True)
class Hold:
    """From this claim on, the parameter carries its stored scales for `role`."""

    role: str
    layout: Layout


@dataclasses.dataclass(frozen=True)
class Inherit:
    """A result carries what the operand at `position` does."""

    position: int
    result: int
    is_view: bool = False


@dataclasses.dataclass(frozen=True)
class Mask:
    """The kernel at `position` is multiplied by a mask, which a packed one may have been."""

    position: int
    is_in_codes: bool


@dataclasses.dataclass(frozen=True)
class Choose:
    """A `select_n` that may write into a packed array. Its choice changes along `varying` alone."""

    varying: Axes


@dataclasses.dataclass(frozen=True)
class Forward:
    """Pairs of a result of control flow and the operand that it only hands on."""

    pairs: tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class Round:
    """Quantize an operand to floats, before the equation takes it.

    Attributes:
        position: The operand's position.
        role: "weight" or "bias".
        settings: How.
        axes: The axes that one scale spans.
        stack: The axes along which even a tensor's scale varies.
        dtype: The dtype to which it is cast later, if that is narrower.
    """

    position: int
    role: str
    settings: Settings
    axes: Axes
    stack: Axes
    dtype: Any = None


@dataclasses.dataclass(frozen=True)
class Unpack:
    """A lookup of vectors along `axes`. Its result is an activation, so it does not stay packed."""

    settings: Settings
    axes: Axes
    position: int = 0


@dataclasses.dataclass(frozen=True)
class Multiply:
    """Send a product to the quantized one.

    Attributes:
        position: The kernel's position.
        settings: How.
        stack: The kernel's axes along which even a tensor's scale varies.
        members: For a convolution, how many of them `vmap` has merged into this one.
        padding: For a convolution, the zeros that its input already has around each axis.
    """

    position: int
    settings: Settings
    stack: Axes = ()
    members: int = 1
    padding: tuple[tuple[int, int], ...] | None = None


@dataclasses.dataclass(frozen=True)
class Attend:
    """Quantize one of attention's products. `probabilities` is None for the first."""

    quantizer: Quantizer
    implementation: str
    probabilities: int | None


@dataclasses.dataclass(frozen=True)
class ForwardRule:
    """`plan(body)` plans a `custom_vjp`'s forward rule, which JAX traces only if it needs it."""

    plan: Callable[[Body], "Plan"] = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Task:
    """What to do at one equation: its actions, and the plans of its bodies."""

    actions: tuple[Any, ...] = ()
    plans: tuple["Plan", ...] = ()

    def all(self, kind: Any) -> list[Any]:
        """The actions of one class."""
        return [action for action in self.actions if isinstance(action, kind)]

    def one(self, kind: Any) -> Any:
        """The action of one class, or None."""
        return next(iter(self.all(kind)), None)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A body, and the tasks at its equations, by their indices."""

    body: Body
    tasks: tuple[tuple[int, Task], ...] = ()

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.body, self.tasks))

    def __hash__(self) -> int:
        return self._hash
