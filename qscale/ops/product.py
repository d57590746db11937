"""The quantized product: the one `custom_vjp` that every op and layer reaches.

Each quantized operand comes in twice: as codes, which give the value, and as a *carrier*, which
takes the cotangent back through the estimator. The backward pass keeps only packed codes.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from qscale.numerics import fence
from qscale.numerics.groups import Axes, is_known
from qscale.numerics.qarray import Coded, QArray, product_dtype
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.scales import State
from qscale.numerics.tangents import first_order_only
from qscale.ops import backend, roles
from qscale.ops.bilinear import Bilinear, Pass, Target, Tensor
from qscale.ops.config import ConfigLike, QuantConfig, as_config
from qscale.ops.methods import table
from qscale.ops.methods.job import Operand, make_job
from qscale.ops.notes import Claim, Reach, claimed, deferring, stand_in
from qscale.ops.quantize import (
    as_float,
    encode_operand,
    fake_quantize_operand,
    require_key,
    rounding_seed,
    with_noise,
)
from qscale.ops.sharding import on_auto_axes, vary_like

Scales = Mapping[str, State]
"""Stored scales, by role."""


class Factors(NamedTuple):
    """Constants that multiply the output, and that replace that one in each operand's gradient.

    They apply to the accumulators, so quantizers see the tensors without them. The kernel's
    gradient is also divided by `rows`, which may be a symbolic size.
    """

    out: float = 1.0
    lhs: float = 1.0
    rhs: float = 1.0
    rows: Any = 1

    def of(self, target: Target) -> float | Array:
        """What multiplies the product that gives `target`."""
        if target != "rhs":
            return getattr(self, target)
        return self.rhs / (max(self.rows, 1) if is_known(self.rows) else jnp.float32(self.rows))


UNSCALED = Factors()


@dataclasses.dataclass(frozen=True)
class _Setup:
    """The static part of a call, which its three products share."""

    forward: Pass
    config: QuantConfig
    implementation: str
    factors: Factors
    dtype: Any
    out_dtype: Any

    def given(self, group_sizes: Array | None) -> "_Setup":
        """The setup, with the sizes that a ragged product needs in order to multiply."""
        forward = dataclasses.replace(self.forward, op=self.forward.op.given(group_sizes))
        return dataclasses.replace(self, forward=forward)

    def multiply(
        self, target: Target, a: Operand, b: Operand, passes: Array | None = None
    ) -> Array:
        """The product that gives `target`, times its factor. See `Job` for `passes`."""
        dtypes = self.dtype, self.out_dtype if target == "out" else self.dtype
        product, factor = self.forward.to(target), self.factors.of(target)
        job = make_job(product, a, b, *dtypes, factor, self.implementation)
        return table.multiply(dataclasses.replace(job, passes=passes))


class _Side(NamedTuple):
    """What an operand brings besides its carrier. None of it has a gradient."""

    coded: Coded | None  # None: the carrier is the value.
    original: Array | None = None  # What `act_bwd` or `weight_bwd` quantizes.
    passes: Array | None = None  # The estimator's mask, if the backward product is to apply it.


class _Pattern(NamedTuple):
    """Which elements of the kernel meet the activation, where only the running program knows."""

    mask: Array | None
    group_sizes: Array | None


def apply_function(function: Any, x: Array, name: str) -> Array:
    """What the role called `name` makes of `x`, where it is a function."""
    y = function(x)
    if jnp.shape(y) != x.shape:
        raise ValueError(f"The function for {name} turned shape {x.shape} into {jnp.shape(y)}.")
    return y.astype(x.dtype)


def _apply_role(
    name: str, x: Array, tensor: Tensor, axes: Axes, state: State | None, key: Any, setup: _Setup
) -> tuple[Array, _Side]:
    """The carrier and codes of `x` in a role, or its float value and no codes."""
    role = roles.role_of(setup.config, name)
    if not isinstance(role, Quantizer):
        return x if role is None else apply_function(role, x, name), _Side(None)
    if role.element.bits == 32 and not role.noise and x.dtype.itemsize <= 4:
        return x, _Side(None)
    request = roles.request(name, role, roles.role_axes(role, setup.forward, tensor, axes))
    arguments = x, state, key, request, setup.implementation, name
    if role.noise:
        return fake_quantize_operand(*arguments), _Side(None)
    carrier, encoded = encode_operand(*arguments)
    if request.only_masks and backend.tries_untested(setup.implementation):
        # The backward product applies the mask, so x carries its own gradient.
        return x, _Side(encoded.coded, passes=encoded.mask)
    return carrier, _Side(encoded.coded)


def _masked(operand: Operand, mask: Array | None) -> Operand:
    if mask is None:
        return operand
    if isinstance(operand, Coded):
        return operand.masked(mask)
    return jnp.where(mask, operand, 0)


def _forward_product(
    setup: _Setup,
    lhs: Array,
    rhs: Array | None,
    sides: tuple[_Side, _Side],
    pattern: _Pattern,
    key: Any,
) -> Array:
    a = sides[0].coded or lhs
    b = _masked(sides[1].coded or rhs, pattern.mask)  # type: ignore[arg-type]
    return setup.given(pattern.group_sizes).multiply("out", a, b)


_first_order_only = functools.partial(
    first_order_only,
    "A quantized product cannot be differentiated twice, as its backward pass reads codes. "
    "Give the roles functions, which keep floats: functools.partial(qscale.fake_quantize, ...).",
)


def _save(target: Target, carrier: Any, side: _Side, key: Any, setup: _Setup) -> QArray | Operand:
    """What the backward product that gives `target` reads of the other operand."""
    name, role = roles.cotangent_role(setup.config, target)
    if isinstance(role, Quantizer) and role.random:
        require_key(key, role, name)  # Here, where the user's own call is still on the stack.
    value, coded = carrier, side.coded
    if side.original is not None:
        product, name = setup.forward.to(target), "weight_bwd" if target == "lhs" else "act_bwd"
        axes = product.b.axes_missing_from(product.result)
        value, side = _apply_role(name, side.original, product.b, axes, None, key, setup)
        coded = side.coded
    elif carrier is not None and coded is not None and coded.format.native:
        # A kernel may have written codes too, but they lie as the forward product needs them.
        coded = dataclasses.replace(coded, codes=None)
    return value if coded is None else coded.for_backward()


def _multiply_forward(
    setup: _Setup,
    lhs: Array,
    rhs: Array | None,
    sides: tuple[_Side, _Side],
    pattern: _Pattern,
    key: Any,
) -> tuple[Array, Any]:
    saved = {"lhs": _save("lhs", rhs, sides[1], key, setup)}
    if rhs is not None:
        saved["rhs"] = _save("rhs", lhs, sides[0], key, setup)
    out = _forward_product(setup, lhs, rhs, sides, pattern, key)
    if jax.tree.leaves(sides):
        out, saved = _first_order_only((out, saved), (lhs, rhs))
    passes = {"lhs": sides[0].passes, "rhs": sides[1].passes}
    return out, (saved, passes, pattern, key)


def _quantize_cotangent(
    cotangent: Array, folds: dict[Target, Array | None], key: Any, setup: _Setup
) -> dict[Target, Operand]:
    """The cotangent as each backward product reads it."""
    result: dict[Target, Operand] = {}
    uses = {}
    for target, fold in folds.items():
        (name, role), product = roles.cotangent_role(setup.config, target), setup.forward.to(target)
        if not isinstance(role, Quantizer):
            result[target] = cotangent if role is None else apply_function(role, cotangent, name)
        elif role.element.bits == 32 and not role.noise:
            result[target] = cotangent
        else:
            axes = product.out.axes_missing_from(product.result)
            request = roles.request(name, role, roles.role_axes(role, product, product.out, axes))
            uses[target] = fold, rounding_seed(key, role, name), request
    source = lax.stop_gradient(cotangent)
    encoded = backend.encode_cotangent(source, list(uses.values()), setup.implementation)
    for (target, (fold, _, request)), (coded, _) in zip(uses.items(), encoded):
        operand: Operand = coded
        if request.quantizer.noise:
            folded = source if fold is None else source.astype(fold.dtype) * fold
            name = f"grad of {target}"
            operand = with_noise(coded.values(), folded, request.quantizer, key, name)
        result[target] = _first_order_only(operand, cotangent)
    return result


def _multiply_backward(setup: _Setup, residuals: Any, cotangent: Array) -> tuple[Any, ...]:
    saved, passes, (mask, group_sizes), key = residuals
    setup = setup.given(group_sizes)
    if any(isinstance(operand, QArray | Coded) for operand in saved.values()):
        saved, cotangent = fence.after(saved, cotangent)
    operands, folds = {}, {}
    for target, operand in saved.items():
        operand = operand.unpack() if isinstance(operand, QArray) else operand
        operand = _masked(operand, mask if target == "lhs" else None)
        role = roles.cotangent_role(setup.config, target)[1]
        folds[target] = roles.fold(setup.forward.to(target), operand, role)
        if isinstance(operand, Coded) and folds[target] is not None:
            operand = operand.unscaled()
        operands[target] = operand
    gradients = {
        target: setup.multiply(target, quantized, operands[target], passes[target])
        for target, quantized in _quantize_cotangent(cotangent, folds, key, setup).items()
    }
    return gradients.get("lhs"), gradients.get("rhs"), None, None, None


_multiply = jax.custom_vjp(_forward_product, nondiff_argnums=(0,))
_multiply.defvjp(_multiply_forward, _multiply_backward)


def _quantize_and_multiply(
    setup: _Setup, lhs: Array, rhs: Array | QArray, pattern: _Pattern, scales: Scales, key: Any
) -> Array:
    config, forward = setup.config, setup.forward
    lhs, rhs, scales = vary_like((lhs, rhs, scales), pattern, key)
    axes = forward.op.row_axes(forward.lhs, forward.out)
    left, left_side = _apply_role("act", lhs, forward.lhs, axes, scales.get("act"), key, setup)
    if config.act_bwd is not None:
        left_side = left_side._replace(original=lax.stop_gradient(lhs))
    if isinstance(rhs, QArray):
        coded = rhs.unpack()
        right, right_side = None, _Side(coded)
        rhs = coded.values(setup.dtype)
        if isinstance(config.weight, Quantizer) and config.weight.noise:
            right, right_side = with_noise(rhs, rhs, config.weight, key, "weight"), _Side(None)
    else:
        axes = forward.rhs.axes_missing_from(forward.out)
        right, right_side = _apply_role(
            "weight", rhs, forward.rhs, axes, scales.get("weight"), key, setup
        )
    if config.weight_bwd is not None:
        right_side = right_side._replace(original=lax.stop_gradient(rhs))
    return _multiply(setup, left, right, (left_side, right_side), pattern, key)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _product(
    op: Bilinear,
    config: QuantConfig,
    implementation: str,
    factors: Factors,
    lhs: Array,
    rhs: Array | QArray,
    pattern: _Pattern,
    scales: Scales,
    key: Array | None,
) -> Array:
    dtype = product_dtype(lhs.dtype, rhs)
    lhs, rhs = lhs.astype(dtype), rhs if isinstance(rhs, QArray) else rhs.astype(dtype)
    shapes, free = (lhs.shape, rhs.shape), op.abstractly()
    operands = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    out = jax.eval_shape(free.given(pattern.group_sizes), *operands)
    setup = _Setup(
        Pass.forward(free, *shapes, out.shape), config, implementation, factors, dtype, out.dtype
    )

    def like() -> Array:
        kernel = rhs.dequantize().astype(dtype) if isinstance(rhs, QArray) else rhs
        return op.given(pattern.group_sizes)(*lax.stop_gradient((lhs, kernel)))

    run = functools.partial(_quantize_and_multiply, setup)
    return on_auto_axes(run, like, lhs, rhs, pattern, scales, key)


def is_deferred(rhs: Any, config: QuantConfig, factors: Factors) -> bool:
    """Whether a product is more than JAX's own, and is part of a model that will be rewritten."""
    return deferring.value and (isinstance(rhs, QArray) or not config.empty or factors != UNSCALED)


def deferred(
    lhs: ArrayLike,
    rhs: ArrayLike | QArray,
    config: QuantConfig,
    key: Array | None,
    implementation: str,
    scales: Scales | None,
    factors: Factors,
) -> tuple[Array, Array]:
    """A product's operands as floats, with a note that has the rewrite of a model quantize it."""
    lhs, is_packed = as_float(lhs), isinstance(rhs, QArray)
    rhs = rhs.unboxed() if isinstance(rhs, QArray) else as_float(rhs)
    dtype = product_dtype(lhs.dtype, rhs)
    claim = Claim(
        config=None if config.empty and not is_packed else config,
        reach=Reach.ALL,
        implementation=implementation,
        direct=True,
        factors=None if factors == UNSCALED else factors,
    )
    kernel = stand_in(rhs) if isinstance(rhs, QArray) else rhs
    return lhs.astype(dtype), claimed(kernel, claim, key, scales).astype(dtype)


def product(
    op: Bilinear,
    lhs: ArrayLike,
    rhs: ArrayLike | QArray,
    *,
    config: ConfigLike = None,
    key: Array | None = None,
    implementation: str = "auto",
    scales: Scales | None = None,
    factors: Factors = UNSCALED,
    mask: Array | None = None,
    group_sizes: Array | None = None,
) -> Array:
    """`op(lhs, rhs)`, with the operands of all three products quantized as `config` says.

    Args:
        op: The bilinear function.
        lhs: The activation.
        rhs: The kernel. A `QArray` is used as it is.
        config: What to quantize. If nothing, and there are no factors, this is `op` itself.
        key: A random key, for stochastic rounding and noise.
        implementation: "auto", "xla", "pallas" or "interpret".
        scales: The states of stored scales, under "act" and "weight".
        factors: Unit scaling's constants.
        mask: Booleans, false where the kernel is zero whatever its codes say.
        group_sizes: For a ragged `op`, the number of rows that go to each expert.
    """
    config = as_config(config)
    backend.check_implementation(implementation)
    if is_deferred(rhs, config, factors):
        operands = deferred(lhs, rhs, config, key, implementation, scales, factors)
        return op.given(group_sizes)(*operands)
    if isinstance(rhs, QArray):
        rhs = rhs.unboxed().unstacked()
    elif config.empty and factors == UNSCALED:
        return op.given(group_sizes)(lhs, rhs)  # type: ignore[arg-type]
    else:
        rhs = as_float(rhs)
    scales, pattern = dict(scales or {}), _Pattern(mask, group_sizes)
    return _product(op, config, implementation, factors, as_float(lhs), rhs, pattern, scales, key)
