"""A call that becomes a kernel or XLA's own code only when the program is lowered.

Not until then is it known which platform it is for, whether XLA will split its arrays over
devices, and which of its results are used. XLA cannot drop a kernel's unused output.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, mlir, partial_eval

from qscale import compat
from qscale.kernels.partitioning import request_for_devices

HOPPER = 9
T = TypeVar("T")


class Gpu(NamedTuple):
    """An NVIDIA GPU's major compute capability, and its number of multiprocessors."""

    generation: int
    multiprocessors: int


H100 = Gpu(HOPPER, 132)


class Lowering(NamedTuple):
    """What a kernel is being built for.

    Attributes:
        interpret: Whether it runs in the interpreter.
        partitioned: Whether XLA may split its arrays over devices.
        optional: Whether it should run only if it is faster than XLA.
        wanted: The results' pytree, with True for each that is used.
        gpu: The GPU that will run it.
    """

    interpret: bool
    partitioned: bool
    optional: bool
    wanted: Any
    gpu: Gpu = H100


@functools.cache
def local_gpu() -> Gpu | None:
    """This machine's NVIDIA GPU, if it has one."""
    device = jax.local_devices()[0]
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return None
    return Gpu(int(device.compute_capability.split(".")[0]), device.core_count)


def gpu_generation() -> int | None:
    """Its major compute capability."""
    gpu = local_gpu()
    return None if gpu is None else gpu.generation


@dataclasses.dataclass(frozen=True, eq=False)
class _Alternatives:
    """Two ways from a list of arrays to another. `kernel` takes a `Lowering` first."""

    reference: Callable[..., list[Array]]
    kernel: Callable[..., list[Array]]
    implementation: str


_call_p = Primitive("qscale_kernel")
_call_p.multiple_results = True


def _select(values: Sequence[T], wanted: tuple[bool, ...]) -> list[T]:
    return [value for value, used in zip(values, wanted) if used]


@_call_p.def_impl
def _run(*args: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_call_p.bind, **params))(*args)


@_call_p.def_abstract_eval
def _types(*avals: Any, call: _Alternatives, wanted: tuple[bool, ...], **params: Any) -> list[Any]:
    return _select(jax.make_jaxpr(call.reference)(*avals).out_avals, wanted)


def _batch(
    args: Sequence[Array], dims: Sequence[int | None], *, call: _Alternatives, **params: Any
) -> tuple[list[Array], list[int]]:
    def kernel(lowering: Lowering, *args: Array) -> list[Array]:
        return jax.vmap(functools.partial(call.kernel, lowering), tuple(dims))(*args)

    reference = jax.jit(jax.vmap(call.reference, tuple(dims)))
    batched = _Alternatives(reference, kernel, call.implementation)
    results = _call_p.bind(*args, call=batched, **params)
    return results, [0] * len(results)


def _drop_unused(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if not any(used):
        return [False] * len(eqn.invars), None
    remaining = iter(used)
    wanted = tuple(before and next(remaining) for before in eqn.params["wanted"])
    outvars = _select(eqn.outvars, tuple(used))
    eqn = eqn.replace(outvars=outvars, params={**eqn.params, "wanted": wanted})
    return [True] * len(eqn.invars), eqn


def _is_partitioned(context: Any) -> bool:
    if hasattr(context, "manual_axes"):
        sizes = context.mesh.shape.items()
        return any(size > 1 and name not in context.manual_axes for name, size in sizes)
    return getattr(context, "num_devices", 1) > 1


def _bare(avals: Sequence[jax.core.ShapedArray]) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]


def _lower(
    cuda: bool, ctx: Any, *args: Any, call: _Alternatives, wanted: tuple[bool, ...], **params: Any
) -> Any:
    implementation = call.implementation
    exported = ctx.module_context.lowering_parameters.for_export
    # An exported program will run elsewhere, so this machine's GPU has no say in it.
    gpu = H100 if exported else local_gpu() or H100
    if implementation == "pallas" and (not cuda or gpu.generation < HOPPER):
        where = f"compute capability {gpu.generation}" if cuda else ctx.module_context.platforms[0]
        raise ValueError(
            "implementation='pallas' needs an NVIDIA GPU of compute capability 9 (H100) or later, "
            f"but this program is for {where}. Use 'interpret' to run the kernels in Pallas's "
            "interpreter, or 'xla' or 'auto' to do without them."
        )
    partitioned = _is_partitioned(ctx.module_context.axis_context)
    optional = implementation == "auto"
    lowering = Lowering(implementation == "interpret", partitioned, optional, wanted, gpu)
    declined = optional and (partitioned or exported or not cuda)
    function = call.reference if declined else functools.partial(call.kernel, lowering)
    # Types that are explicitly sharded or that vary over devices have been checked already.
    ctx = ctx.replace(avals_in=_bare(ctx.avals_in), avals_out=_bare(ctx.avals_out))
    return mlir.lower_fun(lambda *args: _select(function(*args), wanted))(ctx, *args)


batching.primitive_batchers[_call_p] = _batch
partial_eval.dce_rules[_call_p] = compat.dce_rule(_drop_unused)
mlir.register_lowering(_call_p, functools.partial(_lower, False))
mlir.register_lowering(_call_p, functools.partial(_lower, True), platform="cuda")


def dispatch(
    reference: Callable[..., Any], kernel: Callable[..., Any], implementation: str, *args: Any
) -> Any:
    """`reference(*args)`, or `kernel(lowering, *args)`. No argument may carry a gradient.

    Both take and give the same pytrees of arrays. The kernel may put None in place of a result
    that it leaves to the reference, and may return None if it leaves all.
    """
    leaves, inputs = jax.tree.flatten(args)
    whole = jax.jit(lambda *leaves: reference(*jax.tree.unflatten(inputs, leaves)))
    outputs: Any = jax.tree.structure(jax.eval_shape(whole, *leaves))

    def flat_reference(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(whole(*leaves))

    def flat_kernel(lowering: Lowering, *leaves: Array) -> list[Array]:
        lowering = lowering._replace(wanted=outputs.unflatten(lowering.wanted))
        by_kernel = kernel(lowering, *jax.tree.unflatten(inputs, leaves))
        by_xla = flat_reference(*leaves)
        if by_kernel is None:
            return by_xla
        pairs = zip(outputs.flatten_up_to(by_kernel), by_xla)
        return [fallback if result is None else result for result, fallback in pairs]

    results = _call_p.bind(
        *leaves,
        call=_Alternatives(flat_reference, flat_kernel, implementation),
        wanted=(True,) * outputs.num_leaves,
        needs=None if implementation == "auto" else request_for_devices(),
    )
    return outputs.unflatten(results)
