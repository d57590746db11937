"""Keeps `jax.tree.map` and `jax.grad` from spoiling a `QArray`'s parts in silence."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import meta
from jax import Array

from qscale.numerics.groups import Shape


def is_float_array(part: object) -> bool:
    """Whether `part`, which a pytree function may have made anything, holds floats."""
    part = part.value if isinstance(part, meta.Partitioned) else part
    return isinstance(part, Array | np.ndarray) and jnp.issubdtype(part.dtype, jnp.floating)


def blanked(part: Any, shapes: list[Shape]) -> Any:
    """False in place of an array that ends in one of `shapes`. A norm or a mean of it stays."""

    def blank(x: Array | np.ndarray) -> Array | np.ndarray:
        if not any(x.shape[x.ndim - len(shape) :] == shape for shape in shapes):
            return x
        return np.zeros_like(x, bool) if isinstance(x, np.ndarray) else jnp.zeros_like(x, bool)

    return jax.tree.map(blank, part)


@jax.custom_jvp
def _untrainable(part: Array) -> Array:
    return part


@_untrainable.defjvp
def _refuse_gradient(primals: tuple[Array], tangents: tuple[Array]) -> NoReturn:
    raise TypeError(
        f"A QArray cannot be differentiated with respect to its {primals[0].dtype} codes or "
        "scales: an optimizer turns even their zero gradient into NaN. Take the gradient with "
        "respect to the other variables only."
    )


def frozen_if_8_bit(part: Array) -> Array:
    """The float `part`. If it has 8 bits, differentiating with respect to it is an error."""
    return _untrainable(part) if part.dtype.itemsize == 1 else part
