"""`checkpoint` for functions: recompute in the backward pass, from codes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from qscale.numerics.fence import fence
from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer, as_quantizer
from qscale.ops.quantize import quantize


def _evaluate(jaxpr: Any, firsts: list[Array], others: list[Array]) -> list[Array]:
    return jaxpr_as_fun(ClosedJaxpr(jaxpr, others))(*firsts)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run(jaxpr: Any, quantizer: Quantizer, firsts: list[Array], others: list[Array]) -> list[Array]:
    return _evaluate(jaxpr, firsts, others)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _fence(values: Any, others: list[Array]) -> tuple[Any, list[Array]]:
    """Fences vectors along with `values`, or XLA broadcasts every block's biases at the start."""
    vectors = {i: x for i, x in enumerate(others) if x.ndim == 1 and _is_float(x)}
    values, vectors = fence((values, vectors))
    return values, [vectors.get(i, x) for i, x in enumerate(others)]


def _run_forward(jaxpr: Any, quantizer: Quantizer, *args: Any) -> tuple[list[Array], Any]:
    firsts, others = custom_vjp_primal_tree_values(args)
    saved = [quantize(x, quantizer) if _is_float(x) and x.ndim else x for x in firsts]
    # Otherwise XLA keeps the floats, and quantizes them just before the backward pass.
    (saved, firsts), fenced = _fence((saved, firsts), others)
    return _evaluate(jaxpr, firsts, fenced), (saved, others)


def _restore(x: QArray, original: Any) -> Array:
    explicit = original.sharding.mesh.explicit_axes
    return jax.reshard(x.dequantize(), original.sharding) if explicit else x.dequantize()


def _run_backward(jaxpr: Any, quantizer: Quantizer, residuals: Any, cotangents: Any) -> Any:
    used = [i for i, c in enumerate(cotangents) if not isinstance(c, SymbolicZero)]
    (saved, cotangents), others = _fence(
        (residuals[0], [cotangents[i] for i in used]), residuals[1]
    )
    firsts = [
        _restore(x, v.aval) if isinstance(x, QArray) else x for x, v in zip(saved, jaxpr.invars)
    ]

    def outputs(firsts: list[Array], others: list[Array]) -> list[Array]:
        results = _evaluate(jaxpr, firsts, others)
        return [results[i] for i in used]

    return jax.vjp(outputs, firsts, others)[1](cotangents)


_run.defvjp(_run_forward, _run_backward, symbolic_zeros=True)


def checkpoint_quantizer(quantizer: Quantizer | str) -> Quantizer:
    """`quantizer`, if a checkpoint can use it."""
    quantizer = as_quantizer(quantizer)
    if quantizer.random or quantizer.rule.collection:
        raise ValueError(f"checkpoint has no random key and no stored scale, got {quantizer}.")
    return quantizer


def checkpoint(function: Callable[..., Any], quantizer: Quantizer) -> Callable[..., Any]:
    """Like `jax.checkpoint`, but the float arrays in the first argument are kept as codes."""

    def checkpointed(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        # All else is closed over: flags stay Python values, and arrays become the constants.
        trace = jax.make_jaxpr(lambda first: function(first, *args, **kwargs), return_shape=True)
        closed, shapes = trace(first)
        firsts = [jnp.asarray(x) for x in jax.tree.leaves(first)]
        results = _run(closed.jaxpr, quantizer, firsts, [jnp.asarray(x) for x in closed.consts])
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return checkpointed
