"""`checkpoint` for functions: recompute in the backward pass, from codes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from qscale import compat
from qscale.numerics import outliers, packing
from qscale.numerics.encoding import Request
from qscale.numerics.fence import fence
from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer, as_quantizer
from qscale.numerics.tangents import first_order_only
from qscale.ops.notes import Kept, deferring, noted
from qscale.ops.quantize import quantize_operand
from qscale.ops.sharding import in_whole_parts

_NO_SECOND_DERIVATIVE = (
    "qscale.checkpoint cannot be differentiated twice, as its backward pass reads codes. "
    "Use jax.checkpoint where a second derivative passes."
)

# Two masks, as of -1e9 and -∞, often meet in a row. Each size costs a bit for every element.
_SIZES_OF_OUTLIER = 2


class _Stored(NamedTuple):
    """A float array between the passes."""

    codes: QArray
    outliers: list[outliers.Outliers]


@functools.partial(jax.jit, static_argnums=1)
def _keep(x: Array, quantizer: Quantizer) -> _Stored:
    last, shrunk = (x.ndim - 1,), []
    for _ in range(_SIZES_OF_OUTLIER if quantizer.rule.measured else 0):
        x, huge = outliers.shrink(x.astype(jnp.float32))
        shrunk.append(huge._replace(where=packing.pack_mask(in_whole_parts(huge.where, last, 8))))
    request = Request(quantizer, last, saved=True)
    return _Stored(quantize_operand(x, None, None, request, "auto"), shrunk)


@functools.partial(jax.jit, static_argnums=1)
def _restore(kept: _Stored, original: Any) -> Array:
    def placed(x: Array) -> Array:
        return jax.reshard(x, original.sharding) if original.sharding.mesh.explicit_axes else x

    x = placed(kept.codes.dequantize())
    for huge in reversed(kept.outliers):
        where = placed(packing.unpack_mask(huge.where, x.shape))
        x = outliers.restore(x, huge._replace(where=where))
    return x.astype(original.dtype)


def _evaluate(jaxpr: Any, firsts: list[Array], others: list[Array]) -> list[Array]:
    return jaxpr_as_fun(ClosedJaxpr(jaxpr, others))(*firsts)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Recomputed:
    """What is recomputed, and how its input is kept."""

    jaxpr: Any
    quantizer: Quantizer


@jax.custom_vjp
def _run(block: _Recomputed, firsts: list[Array], others: list[Array]) -> list[Array]:
    return _evaluate(block.jaxpr, firsts, others)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _fence(values: Any, others: list[Array]) -> tuple[Any, list[Array]]:
    """Fences vectors along with `values`, or XLA broadcasts every block's biases at the start."""
    vectors = {i: x for i, x in enumerate(others) if x.ndim == 1 and _is_float(x)}
    values, vectors = fence((values, vectors))
    return values, [vectors.get(i, x) for i, x in enumerate(others)]


def _to_round(firsts: list[Any]) -> list[int]:
    """Which leaves become codes. One of several that gets no gradient is a mask or the like."""
    arrays = (x.value for x in firsts)
    floats = [i for i, x in enumerate(arrays) if _is_float(x) and x.ndim and x.size != 0]
    return [i for i in floats if firsts[i].perturbed] if len(floats) > 1 else floats


def _run_forward(block: _Recomputed, *args: Any) -> tuple[list[Array], Any]:
    firsts, others = custom_vjp_primal_tree_values(args)
    rounded = {i: firsts[i] for i in _to_round(args[0])}
    kept = {i: _keep(lax.stop_gradient(x), block.quantizer) for i, x in rounded.items()}
    # Otherwise XLA keeps the floats, and quantizes them just before the backward pass.
    (kept, rounded), fenced = _fence((kept, rounded), others)
    results = _evaluate(block.jaxpr, [rounded.get(i, x) for i, x in enumerate(firsts)], fenced)
    kept = first_order_only(_NO_SECOND_DERIVATIVE, kept, rounded)
    exact = {i: x for i, x in enumerate(firsts) if i not in kept}
    # None for each of the others that needs no gradient, such as a packed kernel's fp8 codes.
    wanted = [() if x.perturbed else None for x in args[1]]
    return results, (block, kept, exact, others, wanted)


def _run_backward(residuals: Any, cotangents: Any) -> Any:
    block, kept, exact, others, wanted = residuals
    jaxpr = block.jaxpr
    used = [i for i, c in enumerate(cotangents) if not isinstance(c, SymbolicZero)]
    (kept, cotangents), others = _fence((kept, [cotangents[i] for i in used]), others)
    firsts = [
        _restore(kept[i], v.aval) if i in kept else exact[i] for i, v in enumerate(jaxpr.invars)
    ]

    def outputs(firsts: list[Array], others: list[Array]) -> list[Array]:
        others = [lax.stop_gradient(x) if w is None else x for x, w in zip(others, wanted)]
        results = _evaluate(jaxpr, firsts, others)
        return [results[i] for i in used]

    return None, *jax.vjp(outputs, firsts, others)[1](cotangents)


_run.defvjp(_run_forward, _run_backward, symbolic_zeros=True)


def checkpoint_quantizer(quantizer: Quantizer | str) -> Quantizer:
    """`quantizer`, if a checkpoint can use it."""
    quantizer = as_quantizer(quantizer)
    if quantizer.random or quantizer.rule.collection:
        raise ValueError(f"checkpoint has no random key and no stored scale, got {quantizer}.")
    return quantizer


def call(function: Callable[[Any], Any], quantizer: Quantizer, first: Any) -> Any:
    """`function(first)` as under `jax.checkpoint`, but with the floats in `first` kept as codes.

    All else is closed over: flags stay Python values, and arrays become the jaxpr's constants.
    """
    if deferring.value:
        kept = lambda first: jax.tree.map(lambda x: noted(x, Kept(quantizer)), first)
        return jax.checkpoint(lambda first: function(kept(first)))(first)
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(first)
    firsts = [jnp.asarray(x) for x in jax.tree.leaves(first)]
    others = [jnp.asarray(x) for x in closed.consts]
    results = _run(_Recomputed(compat.without_constants(closed), quantizer), firsts, others)
    # What is only handed on goes around, or the next block would take it to have a gradient.
    given = dict(zip(closed.jaxpr.invars, firsts))
    results = [
        x if isinstance(variable, Literal) else given.get(variable, x)
        for variable, x in zip(closed.jaxpr.outvars, results)
    ]
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
