"""Every difference between the supported versions of JAX and Flax.

Pallas is imported by the functions that need it, so a program with no kernel never loads it.
"""

from typing import Any

import flax.linen.module
import jax
from jax import Array
from jax.extend.core import ClosedJaxpr

_VERSION = jax.__version_info__

CPU_IGNORES_BARRIERS = _VERSION < (0, 11)
"""Whether the CPU backend drops barriers before it fuses."""

CPU_MAX_DROPS_NAN = _VERSION < (0, 12)
"""Whether the CPU backend's `max` and `min` drop NaN from 4096 elements up."""

CPU_SLOW_TRANSPOSED_INT8 = _VERSION < (0, 12)
"""Whether the CPU backend is slower in int8 than in floats where rows are contracted."""

CUDA_DOUBLES_8_BIT_SUMS = _VERSION < (0, 12, 2)
"""Whether XLA may give an 8-bit product a tile of 16 terms on CUDA.

The instruction takes 32, and gets the same 16 twice, so the result is twice the product. Most of
these versions also accumulate fp8 fast whatever the `precision`.
"""

HAS_8_BIT_WGMMA = _VERSION >= (0, 11)
"""Whether Mosaic GPU's `wgmma` takes every pair of 8-bit operands."""


def _mosaic() -> Any:
    from jax.experimental.pallas import mosaic_gpu

    return mosaic_gpu


def compiler_params(**options: Any) -> Any:
    """Lane semantics, which takes layouts as they are given and is the default only in 0.10."""
    return _mosaic().CompilerParams(lowering_semantics=_mosaic().LoweringSemantics.Lane, **options)


def load(ref: Any, layout: Any) -> Array:
    """In a kernel, reads global memory into registers."""
    index = [()] if _VERSION < (0, 11) else []
    return _mosaic().load(ref, *index, layout=layout, optimized=False)


def store(ref: Any, value: Array) -> None:
    """In a kernel, writes registers to global memory."""
    if hasattr(_mosaic(), "store"):
        _mosaic().store(ref, value, optimized=False)
    else:
        ref[...] = value


_HIJAX_CALLS = {
    "RematTraced": "remat2",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "Scan3": "scan",
}


def call_of(equation: Any) -> tuple[str, dict[str, Any]]:
    """An equation's primitive and parameters, as they are without flags such as `jax_remat3`."""
    name, params = equation.primitive.name, equation.params
    if name != "call_hi_primitive":
        return name, params
    kind, params = type(params["_prim"]).__name__, params["_prim"].params
    if "traced" in params:
        params = {"call_jaxpr": params["traced"].jaxpr, "num_consts": 0}
    defaults = {"prevent_cse": True, "reverse": False, "unroll": 1}
    return _HIJAX_CALLS.get(kind, kind), defaults | params


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and its constants. `ClosedJaxpr` and `Jaxpr` are one class from 0.12 on."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def without_constants(closed: ClosedJaxpr) -> Any:
    """The jaxpr, holding no tracer. From 0.12 on it keeps its constants, so zeros replace them."""
    return ClosedJaxpr(closed.jaxpr, [0] * len(closed.consts)).jaxpr


def dce_rule(rule: Any) -> Any:
    """`rule(used_outputs, equation)` as JAX calls it. From 0.12, more comes between the two."""
    return lambda used_outputs, *others: rule(used_outputs, others[-1])


def flax_has_interceptors() -> bool:
    """Whether `nn.intercept_methods` is in force. Flax has no public way to ask."""
    return bool(vars(flax.linen.module)["_global_interceptor_stack"])


def transposed(ref: Any) -> Any:
    """In a kernel, a matrix in shared memory with its axes swapped."""
    return _mosaic().transpose_ref(ref, (1, 0)) if _VERSION < (0, 11) else ref.transpose((1, 0))
