"""What each parameter of a quantized model is, and a penalty on the model's size."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from qscale.analysis.sizes import Size, model_size, quantized_uses
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.scales import require_positive
from qscale.transform.models import open_model
from qscale.transform.surveying import holding
from qscale.transform.trees import Path, plain_path


def labels(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Names each parameter's kind, for `optax.partition`.

    Args:
        model: A quantized Linen or NNX model, or a function from `quantize_fn`.
        *arguments: The variables or parameters, unless the model is NNX's, and then its inputs.
        **keywords: For `model.apply`, the function, or the NNX model's call.

    Returns:
        A tree like `variables["params"]`, the function's parameters, or `nnx.state(model,
        nnx.Param)`. Kernels are "binary" or "quantized" according to their `weight` role, stored
        scales are "scale", and all else is "float".
    """
    opened, inputs = open_model(model, arguments, keywords)
    found: dict[Path, str] = {}
    for use in quantized_uses(opened, inputs):
        path, role = use.path or (), use.role
        if role is not None and use.kind != "bias":
            is_binary = isinstance(role, Quantizer) and role.format == "binary"
            found[path] = "binary" if is_binary else "quantized"
        for name, stored in holding.needed_roles(use).items():
            found |= {
                key[1:]: "scale" for key in opened.program.scale_keys(path, name, stored).values()
            }

    def label(keys: Any, _: Any) -> str:
        path = plain_path(keys)  # It goes on into a box, a variable or a QArray.
        prefixes = (path[:length] for length in range(len(path), -1, -1))
        return next((found[prefix] for prefix in prefixes if prefix in found), "float")

    return jax.tree.map_with_path(label, opened.parameters)


def size_penalty(
    model: Any,
    /,
    *arguments: Any,
    weights: float | None = None,
    activations: float | None = None,
    largest_activation: float | None = None,
    strength: float = 1.0,
    fill: bool = False,
    **keywords: Any,
) -> Array:
    """strength * Σ max(size / budget - 1, 0)², over the budgets given. Add it to the loss.

    Budgets are in bytes, and each bounds the field of `model_size` that has its name. With
    `fill`, a size under its budget is penalized too, so that training spends all of it.
    """
    given = zip(Size._fields, (weights, activations, largest_activation))
    budgets = {name: budget for name, budget in given if budget is not None}
    if not budgets:
        raise ValueError(f"size_penalty needs a budget in bytes: any of {', '.join(Size._fields)}.")
    size, total = model_size(model, *arguments, **keywords), jnp.float32(0)
    for name, budget in budgets.items():
        require_positive(f"The budget for {name}", budget)
        excess = getattr(size, name) - budget
        total += ((excess if fill else jnp.maximum(excess, 0)) / budget) ** 2
    return strength * total
