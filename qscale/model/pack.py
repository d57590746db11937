"""`pack`: a trained model's kernels become codes."""

import collections
import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from qscale.layers.call import Site
from qscale.model.kernels import Kernel, encoder, find_kernels, is_concrete
from qscale.model.program import Program, make_program, split_arrays
from qscale.model.rules import Path, joined
from qscale.model.sites import is_variable, observing, send_out, trace, variable_path
from qscale.numerics.qarray import QArray
from qscale.ptq import placement


def _inputs(program: Program) -> list[Any]:
    zeros = lambda x: np.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x
    return list(map(zeros, program.arrays))


def _masks(program: Program) -> dict[Path, list[Any]]:
    """Every mask that each layer is called with. A model may compute them, so it has to run."""
    seen: dict[Path, list[np.ndarray]] = collections.defaultdict(list)

    def listener(site: Site, run: Any) -> Array:
        output, mask = run(site.operands), site.operands.mask
        return output if mask is None else send_out(seen[site.path].append, mask, output)

    with observing(listener):
        run = jax.jit(lambda *arguments: split_arrays(program.run(*arguments))[0])
        jax.block_until_ready(run(program.variables, _inputs(program)))
    return seen if any(seen.values()) else _traced_masks(program)


def _traced_masks(program: Program) -> dict[Path, list[Any]]:
    """The masks where nothing runs, as under `eval_shape`. None for one inside a scan."""
    seen: dict[Path, list[Any]] = collections.defaultdict(list)
    outermost = get_opaque_trace_state()

    def listener(site: Site, run: Any) -> Array:
        if (mask := site.operands.mask) is not None:
            usable = is_concrete([mask]) or get_opaque_trace_state() == outermost
            seen[site.path].append(mask if usable else None)
        return run(site.operands)

    with observing(listener):
        program.run(program.variables, _inputs(program))
    return seen


def _same_mask(a: Any, b: Any) -> bool:
    return a is b or (is_concrete([a, b]) and np.array_equal(a, b))


def _with_mask(kernel: Kernel, masks: dict[Path, list[Any]]) -> tuple[Kernel, Any]:
    if not kernel.to_pack or kernel.site.operands.mask is None:
        return kernel, None
    seen = [mask for call in kernel.calls for mask in masks.get(call.site.path, ())]
    known = seen and all(mask is not None for mask in seen)
    if known and all(_same_mask(mask, seen[0]) for mask in seen):
        return kernel, seen[0]
    obstacle = "it has several masks" if known else "its mask is not known"
    return dataclasses.replace(kernel, obstacle=obstacle), None


def _without_unit_scale(packed: QArray, path: Path) -> QArray:
    """Drops scales that are 1, or NaN for a row that has diverged. It never drops a NaN."""
    if packed.scale is None:
        return packed
    diverged = jnp.isnan(packed.scale).any()
    if is_concrete([diverged]):
        return packed if diverged else dataclasses.replace(packed, scale=None)

    def refuse(diverged: np.ndarray) -> None:
        if diverged:
            raise FloatingPointError(
                f"The kernel of /{joined(path)} has NaN, which {packed.format.name} codes with no "
                "scale cannot hold. Outside jit, pack keeps a NaN scale for such a kernel."
            )

    # A traced result's structure cannot depend on values, so the check waits until they exist.
    return dataclasses.replace(packed, codes=send_out(refuse, diverged, packed.codes), scale=None)


def _pack_kernel(kernel: Kernel, mask: Any) -> QArray:
    def encode(value: Array, state: Any, mask: Any) -> QArray:
        packed = encoder(kernel)(value, state, mask)
        return _without_unit_scale(packed, kernel.site.path) if kernel.has_unit_scale else packed

    return placement.encoded_in_place(encode, kernel.value, kernel.state, mask)


def pack(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Turns each quantized kernel into the `QArray` that its layer would compute.

    Call `pack(model, variables, *inputs)` for Linen, and `pack(model, *inputs)` for NNX. The inputs
    only show which layers run, so one small batch or a `jax.ShapeDtypeStruct` will do. Further
    keywords go to `model.apply`, or to the NNX model's call.

    All other variables stay as they are. So does a kernel whose role is a function, and, with a
    warning, one that the model also needs as floats. Stochastic rounding becomes nearest.

    Returns:
        Variables for `model.apply`, or a new NNX model.
    """
    program = make_program(model, arguments, keywords)
    kernels = find_kernels(program, trace(program))
    if not any(call.site.config.weight for kernel in kernels for call in kernel.calls):
        warnings.warn(
            "pack found no layer with a quantized weight. Give it the model that quantize_model "
            "returned.",
            stacklevel=2,
        )
    masked = any(kernel.to_pack and kernel.site.operands.mask is not None for kernel in kernels)
    masks, packed = _masks(program) if masked else {}, {}
    for kernel, mask in (_with_mask(kernel, masks) for kernel in kernels):
        if kernel.to_pack:
            packed[kernel.path] = _pack_kernel(kernel, mask)
        elif kernel.obstacle:
            warnings.warn(
                f"The kernel of /{joined(kernel.site.path)} stays in float, and is quantized at "
                f"each call: {kernel.obstacle}.",
                stacklevel=2,
            )

    def replace(keys: Any, variable: Any) -> Any:
        codes = packed.get(variable_path(keys))
        return variable if codes is None else placement.boxed_like(codes, variable)

    return program.rebuild(jax.tree.map_with_path(replace, program.variables, is_leaf=is_variable))
