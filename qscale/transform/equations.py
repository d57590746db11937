"""What the rewrite knows of JAX's equations: which hold jaxprs, and how to bind one again."""

import contextlib
import dataclasses
import enum
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core, source_info_util

from qscale import compat

Equation = core.JaxprEqn

DOT, CONVOLUTION, RAGGED_DOT = "dot_general", "conv_general_dilated", "ragged_dot_general"
PRODUCTS = DOT, CONVOLUTION, RAGGED_DOT


def operand_type(equation: Equation, position: int = 0) -> Any:
    """The shape and dtype of an operand."""
    return equation.invars[position].aval


def result_type(equation: Equation, result: int = 0) -> Any:
    """The shape and dtype of a result."""
    return equation.outvars[result].aval


@dataclasses.dataclass(frozen=True)
class Body:
    """A jaxpr with its constants. Two are equal if their jaxprs are the same object."""

    jaxpr: Any
    constants: list[Any] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, jaxpr: Any) -> "Body":
        """The body of an open or closed jaxpr."""
        return cls(*compat.open_jaxpr(jaxpr))


class Control(enum.Enum):
    """The equations that the rewrite enters."""

    CALL = enum.auto()
    REMAT = enum.auto()
    SCAN = enum.auto()
    WHILE = enum.auto()
    COND = enum.auto()
    SHARD_MAP = enum.auto()
    CUSTOM_JVP = enum.auto()
    CUSTOM_VJP = enum.auto()


_CONTROLS = {
    "jit": (Control.CALL, "jaxpr"),
    "closed_call": (Control.CALL, "call_jaxpr"),
    "core_call": (Control.CALL, "call_jaxpr"),
    "remat2": (Control.REMAT, "jaxpr"),
    "scan": (Control.SCAN, "jaxpr"),
    "while": (Control.WHILE, "body_jaxpr", "cond_jaxpr"),
    "cond": (Control.COND, "branches"),
    "shard_map": (Control.SHARD_MAP, "jaxpr"),
    "custom_jvp_call": (Control.CUSTOM_JVP, "call_jaxpr"),
    "custom_vjp_call": (Control.CUSTOM_VJP, "call_jaxpr"),
}


class Call(NamedTuple):
    """An equation that the rewrite enters. A loop's first body is its step."""

    control: Control
    bodies: tuple[Body, ...]
    params: dict[str, Any]


def as_call(equation: Equation) -> Call | None:
    """The equation's bodies, if the rewrite knows how to enter them."""
    name, params = compat.call_of(equation)
    if name not in _CONTROLS:
        return None
    control, *keys = _CONTROLS[name]
    jaxprs = params["branches"] if control is Control.COND else (params[key] for key in keys)  # type: ignore[index]
    return Call(control, tuple(map(Body.of, jaxprs)), params)  # type: ignore[arg-type]


class LoopParts(NamedTuple):
    """The positions of a loop's operands. Its first results are the carries."""

    constants: range
    carries: range
    sliced: range

    @property
    def tested(self) -> tuple[int, ...]:
        """The positions of what a while loop's condition takes."""
        return (*range(self.constants.start), *self.carries)


def loop_parts(equation: Equation, call: Call) -> LoopParts:
    """Tells a loop's operands apart. A scan's are told by rank, as its parameters differ."""
    count, step = len(equation.invars), call.bodies[0].jaxpr
    if call.control is Control.WHILE:
        first = call.params["cond_nconsts"]
        carried = first + call.params["body_nconsts"]
        return LoopParts(range(first, carried), range(carried, count), range(count, count))
    rank = lambda variable: getattr(variable.aval, "ndim", 0)
    sliced = sum(rank(outer) > rank(inner) for outer, inner in zip(equation.invars, step.invars))
    carries = sum(
        rank(outer) == rank(inner) for outer, inner in zip(equation.outvars, step.outvars)
    )
    constants = count - sliced - carries
    return LoopParts(
        range(constants), range(constants, count - sliced), range(count - sliced, count)
    )


@functools.cache
def _ordinary_primitives() -> frozenset[Any]:
    exported = (*vars(lax).values(), *vars(lax.linalg).values(), *vars(core.primitives).values())
    return frozenset(value for value in exported if isinstance(value, core.Primitive))


def nested_equations(equation: Equation) -> Iterator[Equation]:
    """All the equations inside this one, at any depth."""
    for jaxpr in core.jaxprs_in_params(compat.call_of(equation)[1]):
        for inner in jaxpr.eqns:
            yield inner
            yield from nested_equations(inner)


def is_opaque(equation: Equation) -> bool:
    """Whether an equation that the rewrite does not enter may hide a product."""
    name = equation.primitive.name
    if not equation.outvars or name.startswith("qscale"):
        return False
    if equation.primitive not in _ordinary_primitives() or "dot" in name:
        return True
    return any(inner.primitive.name in PRODUCTS for inner in nested_equations(equation))


def dot_dimensions(equation: Equation) -> Any:
    """((contracted axes), (batch axes)) of a plain or ragged dot, each for both operands."""
    if equation.primitive.name == DOT:
        return equation.params["dimension_numbers"]
    return equation.params["ragged_dot_dimension_numbers"].dot_dimension_numbers


def contracted_axes(equation: Equation, position: int) -> tuple[int, ...]:
    """The axes of a product's operand that each of its sums runs over."""
    if equation.primitive.name == CONVOLUTION:
        return tuple(sorted(equation.params["dimension_numbers"][position][1:]))
    return tuple(sorted(dot_dimensions(equation)[0][position]))


def multiply_adds(equation: Equation) -> int:
    """A product's multiply-adds. The zeros that dilate a convolution's input are free."""
    lhs, rhs = (operand_type(equation, position).shape for position in (0, 1))
    results = math.prod(result_type(equation).shape)
    if equation.primitive.name != CONVOLUTION:
        return results * math.prod(lhs[axis] for axis in contracted_axes(equation, 0))
    terms = math.prod(rhs[axis] for axis in contracted_axes(equation, 1))
    return results * terms // math.prod(equation.params["lhs_dilation"])


@contextlib.contextmanager
def in_place_of(equation: Equation) -> Iterator[None]:
    """Gives what is traced inside the equation's source line, named scopes and context."""
    origin = equation.source_info
    scopes = source_info_util.current_name_stack() + origin.name_stack
    with source_info_util.user_context(origin.traceback, name_stack=scopes), equation.ctx.manager:
        yield


def rebind(equation: Equation, operands: Sequence[Any]) -> list[Any]:
    """The equation's results, for other operands."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]
