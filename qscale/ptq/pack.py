"""`pack`: a trained model's kernels become codes."""

import dataclasses
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qscale.numerics.qarray import QArray
from qscale.ptq import placement
from qscale.ptq.kernels import Kernel, encoder, find_kernels
from qscale.transform import tallies
from qscale.transform.models import OpenModel, open_model
from qscale.transform.programs import PARAMS
from qscale.transform.running.sites import Observer
from qscale.transform.tallies import Tallies, Tally
from qscale.transform.tracing import Traced
from qscale.transform.trees import Skeleton, is_concrete


@dataclasses.dataclass(frozen=True)
class _MaskObserver(Observer):
    """Finds the least and the greatest value that each element of a mask ever has."""

    def watch_mask(self, mask: Array) -> Tallies:
        mask = jnp.asarray(mask, jnp.float32)
        return {"mask": Tally({"greatest": mask, "negated least": -mask}, {})}


def _find_masks(opened: OpenModel, traced: Traced, inputs: Any) -> Tallies:
    """A model may compute its masks, so it has to run. XLA drops all else that it does."""
    skeleton, arrays = Skeleton.split((list(opened.variables.values()), inputs))

    def run(arrays: list[Any]) -> Tallies:
        values, inputs = skeleton.fill(arrays)
        variables = dict(zip(opened.variables, values))
        return traced.run(variables, inputs, jax.random.key(0), _MaskObserver())[2]

    zeros = lambda x: np.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x
    return jax.jit(run)(jax.tree.map(zeros, arrays))


def _with_mask(kernel: Kernel, found: Tallies) -> tuple[Kernel, Any]:
    """The kernel's one mask, or else the kernel with the reason why it has none."""
    spots = {step.spot for use in kernel.uses for step in use.masks}
    if not kernel.to_pack or not spots:
        return kernel, None
    seen = [tallies.at(found, (*spot.place, "mask")).most for spot in spots]
    mask = seen[0]["greatest"]
    own = (n for axis, n in enumerate(kernel.value.shape) if axis not in kernel.span.stack)
    fits = mask.size == math.prod(own)
    if is_concrete(seen):
        bounds = (x for own in seen for x in (own["greatest"], -own["negated least"]))
        obstacle = (
            "" if fits and all(np.array_equal(x, mask) for x in bounds) else "it has several masks"
        )
    else:
        is_once = len(spots) == 1 and all(spot.frame.repeats == 1 for spot in spots)
        obstacle = "" if fits and is_once else "its mask is not known"
    return dataclasses.replace(kernel, obstacle=obstacle), mask


def _without_unit_scale(packed: QArray, name: str) -> QArray:
    """Drops scales that are 1, or NaN for a row that has diverged. It never drops a NaN."""
    if packed.scale is None:
        return packed
    diverged = jnp.isnan(packed.scale).any()
    if is_concrete(diverged):
        return packed if diverged else dataclasses.replace(packed, scale=None)

    def check(diverged: np.ndarray) -> np.bool_:
        if diverged:
            raise FloatingPointError(
                f"The kernel of /{name} has NaN, which {packed.format.name} codes with no scale "
                "cannot hold. Outside jit, pack keeps a NaN scale for such a kernel."
            )
        return np.True_

    # A traced result's structure cannot depend on values, so the check waits until they exist.
    true = jax.ShapeDtypeStruct((), bool)
    is_sound = jax.pure_callback(check, true, diverged, vmap_method="sequential")
    return dataclasses.replace(packed, codes=jnp.where(is_sound, packed.codes, 0), scale=None)


def _pack_kernel(kernel: Kernel, mask: Any) -> QArray:
    def encode(value: Array, state: Any, mask: Any) -> QArray:
        packed = encoder(kernel)(value, state, mask)
        return _without_unit_scale(packed, kernel.name) if kernel.has_unit_scale else packed

    return placement.encoded_in_place(encode, kernel.value, kernel.state, mask)


def pack(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Turns each quantized kernel into the `QArray` that the model would compute.

    All other variables stay as they are. So does a kernel whose role is a function, and, with a
    warning, one that the model also needs as floats. Stochastic rounding becomes nearest.

    Args:
        model: A quantized Linen or NNX model, or a function from `quantize_fn`.
        *arguments: The variables or parameters, unless the model is NNX's, and then its inputs.
            Those only show what runs, so one small batch or a `jax.ShapeDtypeStruct` will do.
        **keywords: For `model.apply`, the function, or the NNX model's call.

    Returns:
        The variables or parameters in their own form, or a new NNX model.
    """
    opened, inputs = open_model(model, arguments, keywords)
    traced, inputs = opened.trace(inputs)
    kernels = find_kernels(opened, traced.survey)
    if not any(use.role for kernel in kernels for use in kernel.uses):
        warnings.warn(
            "pack found no layer with a quantized weight. Give it the model that quantize_model "
            "or quantize_fn returned.",
            stacklevel=2,
        )
    masked = any(kernel.to_pack and kernel.uses[0].masks for kernel in kernels)
    masks, packed = _find_masks(opened, traced, inputs) if masked else {}, {}
    for kernel, mask in (_with_mask(kernel, masks) for kernel in kernels):
        key = (PARAMS, *kernel.path)
        if kernel.to_pack:
            packed[key] = placement.boxed_like(_pack_kernel(kernel, mask), opened.variables[key])
        elif kernel.obstacle:
            warnings.warn(
                f"The kernel of /{kernel.name} stays in float, and is quantized at each call: "
                f"{kernel.obstacle}.",
                stacklevel=2,
            )
    return opened.rebuild(packed)
