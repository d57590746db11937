"""`QuantConfig`: what to do to each operand of a layer's three products, and the presets."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from jax import Array

from qscale.numerics.quantizer import Quantizer
from qscale.numerics.scales import MinMax

Role = Quantizer | Callable[[Array], Array] | None

FORWARD_ROLES = ("weight", "act", "bias")
COTANGENT_ROLES = ("grad", "grad_dx", "grad_dw")
SAVED_ROLES = ("weight_bwd", "act_bwd")
BACKWARD_ROLES = COTANGENT_ROLES + SAVED_ROLES


def is_tensor_wide(role: Any) -> bool:
    """Whether a role measures a scale over its whole tensor."""
    if not isinstance(role, Quantizer) or not role.rule.measured:
        return False
    return role.granularity == "tensor" or role.format == "nvfp4"


def _as_role(name: str, value: Any) -> Role:
    if isinstance(value, str):
        value = Quantizer(value)
    if not isinstance(value, Quantizer):
        if value is None or (callable(value) and not isinstance(value, type)):
            return value
        raise TypeError(
            f"{name} must be a Quantizer, a format's name, a function or None, got {value!r}."
        )
    stored = value.rule.collection is not None
    if stored and name in BACKWARD_ROLES:
        raise ValueError(f"{name} cannot have a stored scale, got {value}. Use a measured one.")
    if name in COTANGENT_ROLES and value.grid.low == 0 and not isinstance(value.rule, MinMax):
        raise ValueError(
            f"{name} is {value}, which would turn every negative gradient into 0. Use a signed "
            "format, or scale='minmax'."
        )
    if name == "bias" or (stored and name == "act"):
        value = value.by_tensor_unless_chosen()
    if stored and name == "act" and value.granularity != "tensor":
        raise ValueError(f"A stored scale for act needs granularity='tensor', got {value}.")
    return value


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class QuantConfig:
    """Each role takes a `Quantizer`, a format's name, a function of an array, or None for float.

    Attributes:
        weight: The kernel, in the forward product.
        act: The input, in the forward product.
        bias: The bias.
        grad: The output's cotangent, in both backward products.
        grad_dx: Replaces `grad` in the product that gives the input's gradient.
        grad_dw: Replaces `grad` in the product that gives the kernel's gradient.
        weight_bwd: The kernel as the backward pass reads it. By default, the forward codes.
        act_bwd: The input as the backward pass reads it. By default, the forward codes.
        pad_value: The constant that pads a convolution's quantized input.
    """

    weight: Role = None
    act: Role = None
    bias: Role = None
    grad: Role = None
    grad_dx: Role = None
    grad_dw: Role = None
    weight_bwd: Role = None
    act_bwd: Role = None
    pad_value: float = 0.0

    def __init__(self, *, pad_value: float = 0.0, **roles: Role | str) -> None:
        for name, value in roles.items():
            if name not in FORWARD_ROLES + BACKWARD_ROLES:
                fields = ", ".join(f.name for f in dataclasses.fields(self))
                raise ValueError(f"Unknown config field {name!r}. Choose from {fields}.")
            object.__setattr__(self, name, _as_role(name, value))
        if not isinstance(pad_value, numbers.Real) or not math.isfinite(pad_value):
            raise ValueError(f"pad_value must be a finite number, got {pad_value!r}.")
        object.__setattr__(self, "pad_value", float(pad_value))

    def chosen(self) -> dict[str, Any]:
        """The fields that are not at their defaults."""
        values = ((f, getattr(self, f.name)) for f in dataclasses.fields(self))
        return {f.name: value for f, value in values if value != f.default}

    @property
    def empty(self) -> bool:
        """Whether this is the float op."""
        return not self.chosen()

    @property
    def random(self) -> bool:
        """Whether any role uses a random key."""
        return any(isinstance(q, Quantizer) and q.random for q in self.chosen().values())

    def replace(self, **changes: Any) -> "QuantConfig":
        """A copy with some fields changed."""
        return QuantConfig(**{**self.chosen(), **changes})

    def __repr__(self) -> str:
        return f"QuantConfig({', '.join(f'{k}={v!r}' for k, v in self.chosen().items())})"


ConfigLike = QuantConfig | Mapping[str, Any] | str | None


def _in_every_product(name: str, rounding: str) -> QuantConfig:
    grad = Quantizer(name, rounding=rounding)
    return QuantConfig(weight=name, act=name, weight_bwd=name, act_bwd=name, grad=grad)


_INT4 = Quantizer("int4", granularity=128)
_E4M3_CAST = Quantizer("e4m3", scale=1.0)

PRESETS = {
    "w8": QuantConfig(weight="int8"),
    "w8a8": QuantConfig(weight="int8", act="int8"),
    "w4": QuantConfig(weight=_INT4),
    "w4a8": QuantConfig(weight=_INT4, act="int8"),
    "w4a4": QuantConfig(weight=_INT4, act="uint4"),
    "w8a8g8": QuantConfig(weight="int8", act="int8", grad=Quantizer("int8", rounding="stochastic")),
    "fp8": QuantConfig(weight="e4m3", act="e4m3", grad="e5m2"),
    "fp8_static": QuantConfig(weight=_E4M3_CAST, act=_E4M3_CAST, grad=Quantizer("e5m2", scale=1.0)),
    "mxfp8": _in_every_product("mxfp8", "nearest"),
    "mxfp4": _in_every_product("mxfp4", "stochastic"),
    "nvfp4": _in_every_product("nvfp4", "stochastic"),
    "binary": QuantConfig(weight="binary", act="binary"),
    "bitnet": QuantConfig(weight=Quantizer("ternary", granularity="tensor"), act="int8"),
}


def preset(name: str) -> QuantConfig:
    """The config of a preset, such as "w8a8"."""
    if name not in PRESETS:
        raise ValueError(
            f"Unknown preset {name!r}. Choose from {', '.join(PRESETS)}, or give each role a "
            "format, as in {'weight': 'int4', 'act': 'int8'}."
        )
    return PRESETS[name]


def as_config(config: ConfigLike) -> QuantConfig:
    """Whatever `config=` accepts, as a `QuantConfig`."""
    if isinstance(config, QuantConfig):
        return config
    if isinstance(config, str):
        return preset(config)
    if config is None or isinstance(config, Mapping):
        return QuantConfig(**(config or {}))
    raise TypeError(
        f"config must be a QuantConfig, a mapping of its fields, a preset's name or None, "
        f"got {config!r}."
    )
