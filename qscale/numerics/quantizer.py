"""`Quantizer`: a format, with the choices of how to reach it."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any, TypeVar

from qscale.numerics.block_formats import BLOCK_FORMATS
from qscale.numerics.estimators import ESTIMATORS, Estimator
from qscale.numerics.formats import FORMATS, Binary, Format
from qscale.numerics.scales import RULES, Fixed, Grid, ScaleRule, default_rule

T = TypeVar("T")


class _Unchosen(str):
    """A default that a role in a `QuantConfig` may replace with its own."""


def _look_up(field: str, value: object, named: Mapping[str, T], base: type, others: str) -> T:
    if isinstance(value, base):
        if type(value).__hash__ is None:
            raise TypeError(f"{field}={value!r} must be hashable: make it a frozen dataclass.")
        return value  # type: ignore[return-value]
    if isinstance(value, str) and value in named:
        return named[value]
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"Unknown {field} {value!r}. Choose {', '.join(map(repr, named))}, {others}.")


def _check_format(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"A format is a name such as 'int8', got {name!r}.")
    if name == "int1":
        raise ValueError("There is no format 'int1'. Use 'binary' for ±1, or 'uint1' for 0 and 1.")
    if name not in FORMATS and name not in BLOCK_FORMATS:
        others = [n for n in {**FORMATS, **BLOCK_FORMATS} if not n.startswith(("int", "uint"))]
        raise ValueError(
            f"Unknown format {name!r}. Choose int2 to int16, uint1 to uint16, {', '.join(others)}."
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Quantizer:
    """How to quantize an array: value = (code - zero point) * scale.

    Attributes:
        format: A name such as "int8", "uint4", "e4m3", "binary" or "mxfp4".
        scale: A number, "absmax", "minmax", "absmean" or a `ScaleRule`. The format has a default.
        granularity: "axis" (a scale for each slice that a product contracts), "tensor", or a block
            length.
        rounding: "nearest" (ties to even) or "stochastic".
        estimator: "clipped", "identity", "approx_sign" or an `Estimator`. The format has a default.
        noise: p adds max|x| * p * U(-1, 1) to the rounded values each time they are used.
    """

    format: str
    _: dataclasses.KW_ONLY
    scale: float | str | ScaleRule | None = None
    granularity: str | int = _Unchosen("axis")
    rounding: str = "nearest"
    estimator: str | Estimator | None = None
    noise: float = 0.0

    def __post_init__(self) -> None:
        _check_format(self.format)
        if self.format in BLOCK_FORMATS:
            self._adopt_block()
        self.rule.check(self.element)
        self.gradient.check(self.element)
        self._check_granularity()
        if self.rounding not in ("nearest", "stochastic"):
            raise ValueError(f"Unknown rounding {self.rounding!r}. Choose 'nearest', 'stochastic'.")
        if self.stochastic and self.element.bits == 32:
            raise ValueError("'float32' does not round, so rounding cannot be 'stochastic'.")
        if not isinstance(self.noise, numbers.Real) or not 0 <= self.noise < math.inf:
            raise ValueError(f"noise must be a finite number, at least 0, got {self.noise!r}.")

    def _adopt_block(self) -> None:
        block = BLOCK_FORMATS[self.format].block
        if self.scale is not None:
            raise ValueError(f"{self.format!r} has its own scale rule, got scale={self.scale!r}.")
        if not isinstance(self.granularity, _Unchosen) and self.granularity != block:
            raise ValueError(
                f"{self.format!r} has its own block of {block}, "
                f"got granularity={self.granularity!r}."
            )
        object.__setattr__(self, "granularity", block)

    def _check_granularity(self) -> None:
        size = self.granularity
        if size in ("axis", "tensor"):
            return
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
            raise ValueError(
                f"Unknown granularity {size!r}. Choose 'axis', 'tensor' or a positive block length."
            )
        if not self.rule.measured:
            raise ValueError(f"Blocks (granularity={size}) need a measured scale, not {self.rule}.")
        object.__setattr__(self, "granularity", int(size))

    @property
    def element(self) -> Format:
        """The format of one code."""
        block = BLOCK_FORMATS.get(self.format)
        return FORMATS[block.element if block else self.format]

    @functools.cached_property
    def rule(self) -> ScaleRule:
        """The rule that `scale` names."""
        if self.format in BLOCK_FORMATS:
            return BLOCK_FORMATS[self.format].rule
        if self.scale is None:
            return default_rule(self.element)
        if isinstance(self.scale, numbers.Real) and not isinstance(self.scale, bool):
            return Fixed(float(self.scale))
        return _look_up("scale", self.scale, RULES, ScaleRule, "a number or a rule such as Lsq()")

    @functools.cached_property
    def gradient(self) -> Estimator:
        """The estimator that `estimator` names."""
        name = self.estimator
        if name is None:
            unmasked = self.format in ("ternary", "int2", *BLOCK_FORMATS)
            name = "identity" if unmasked and self.rule.collection != "params" else "clipped"
        return _look_up("estimator", name, ESTIMATORS, Estimator, "SwishSign(β) or Ewgs(δ)")

    @property
    def stochastic(self) -> bool:
        """Whether rounding is stochastic."""
        return self.rounding == "stochastic"

    @property
    def random(self) -> bool:
        """Whether quantizing needs a random key."""
        return self.stochastic or self.noise > 0

    @property
    def grid(self) -> Grid:
        """The levels in use."""
        low, high = self.element.low, self.element.high
        return Grid(
            self.element, max(low, -high) if self.rule.narrow else low, high, self.stochastic
        )

    @property
    def masks(self) -> bool:
        """Whether the backward pass needs one bit an element, for where the gradient passes."""
        clips = isinstance(self.element, Binary) or self.rule.clips(self.grid)
        return self.gradient.masked and clips

    def replace(self, **changes: Any) -> "Quantizer":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def by_tensor_unless_chosen(self) -> "Quantizer":
        """A copy with one scale for the tensor, unless a granularity was given."""
        return (
            self.replace(granularity="tensor") if isinstance(self.granularity, _Unchosen) else self
        )

    def __repr__(self) -> str:
        chosen = (f for f in dataclasses.fields(self)[1:] if getattr(self, f.name) != f.default)
        options = "".join(f", {f.name}={getattr(self, f.name)!r}" for f in chosen)
        return f"Quantizer({self.format!r}{options})"


def as_quantizer(value: Quantizer | str) -> Quantizer:
    """`value`, or the quantizer of the format that it names."""
    if not isinstance(value, Quantizer | str):
        raise TypeError(f"Expected a Quantizer or a format's name such as 'int8', got {value!r}.")
    return value if isinstance(value, Quantizer) else Quantizer(value)
