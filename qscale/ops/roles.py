"""How a config's roles meet the three products: which applies, along what, after which fold."""

from jax import Array

from qscale.numerics.encoding import Request
from qscale.numerics.groups import Axes
from qscale.numerics.qarray import Coded
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.scales import AbsMean
from qscale.ops.bilinear import Pass, Target, Tensor
from qscale.ops.config import COTANGENT_ROLES, SAVED_ROLES, QuantConfig, Role


def cotangent_role(config: QuantConfig, target: Target) -> tuple[str, Role]:
    """The name and role of the cotangent, in the backward product that gives `target`."""
    name = "grad_dx" if target == "lhs" else "grad_dw"
    return name, _unclipped(getattr(config, name) or config.grad)


def role_of(config: QuantConfig, name: str) -> Role:
    """The role called `name`, as it is applied to an operand."""
    role = getattr(config, name)
    return _unclipped(role) if name in SAVED_ROLES else role


def _unclipped(role: Role) -> Role:
    """In a backward product, "absmax" replaces a default scale that would shrink the gradient."""
    if not isinstance(role, Quantizer):
        return role
    stochastic_sign = role.format == "binary" and role.stochastic
    clips = role.scale is None and (isinstance(role.rule, AbsMean) or stochastic_sign)
    return role.replace(scale="absmax") if clips else role


def request(name: str, role: Quantizer, axes: Axes) -> Request:
    """How the role called `name` quantizes its tensor along `axes`."""
    return Request(role, axes, cotangent=name in COTANGENT_ROLES, saved=name in SAVED_ROLES)


def role_axes(role: Role, product: Pass, tensor: Tensor, contracted: Axes) -> Axes:
    """The axes to quantize `tensor` along: the `contracted` ones, or for blocks its features."""
    in_blocks = isinstance(role, Quantizer) and isinstance(role.granularity, int)
    return product.op.feature_axes(tensor, contracted) if in_blocks else contracted


def fold(product: Pass, operand: Coded | Array | None, role: Role) -> Array | None:
    """A saved operand's scale, laid along the cotangent, if it is to move there.

    It moves where the cotangent's scale is measured and it cannot be applied to the result, since
    only then can the backward product run on codes.
    """
    if not (isinstance(role, Quantizer) and role.rule.measured and isinstance(operand, Coded)):
        return None
    step = operand.step
    if step is None or product.op.carry(step, product.b, product.result) is not None:
        return None
    return product.op.carry(step, product.b, product.out)
