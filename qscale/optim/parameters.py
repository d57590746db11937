"""What each parameter of a quantized model is, and how many bytes the model takes."""

import functools
import math
import operator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from qscale.layers.call import Site
from qscale.model.sites import find_sites
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.scales import require_positive
from qscale.numerics.stored_scales import StepAndRange


def labels(model: nn.Module, variables: Any, *inputs: Any, **keywords: Any) -> Any:
    """A tree like `variables["params"]` that names each parameter's kind, for `optax.partition`.

    Kernels are "binary" or "quantized" according to their `weight` role, learned scales are
    "scale", and all else is "float". `inputs` and `keywords` go to `model.apply`.
    """
    found = {}
    for site in find_sites(model, variables, *inputs, **keywords):
        role = site.config.weight
        if role is not None:
            binary = isinstance(role, Quantizer) and role.format == "binary"
            found[*site.path, site.parameter] = "binary" if binary else "quantized"
        for name, state in site.scales.items():
            found |= {(*site.path, f"{name}_{entry}"): "scale" for entry in state}

    def label(path: Any, _: Any) -> str:
        keys = tuple(entry.key for entry in path if isinstance(entry, jax.tree_util.DictKey))
        return found.get(keys, "float")

    return jax.tree.map_with_path(label, variables["params"])


class Size(NamedTuple):
    """Bytes of codes in the quantized layers. Scales and biases are left out.

    Attributes:
        weights: All the kernels.
        activations: All the layers' inputs, for one example.
        largest_activation: The largest of those inputs.
    """

    weights: Array
    activations: Array
    largest_activation: Array


def _bits(site: Site, name: str, params: dict[str, Array], dtype: Any) -> Array:
    role = getattr(site.config, name)
    if not isinstance(role, Quantizer):
        return jnp.float32(8 * dtype.itemsize)
    if not isinstance(role.rule, StepAndRange):
        return jnp.float32(role.element.bits)
    state = {entry: params[f"{name}_{entry}"] for entry in role.rule.names(role.grid)}
    return role.rule.bits(state, role.grid)


def model_size(model: nn.Module, variables: Any, *inputs: Any, **keywords: Any) -> Size:
    """The model's size, differentiable in the widths that `StepAndRange` learns.

    Only the shapes of `inputs` matter, and their first axis counts examples. They and `keywords`
    go to `model.apply`, which is traced but not run.
    """
    weights, totals, largest = {}, {}, [jnp.float32(0)]
    for site in find_sites(model, variables, *inputs, **keywords):
        params = nn.meta.unbox(functools.reduce(operator.getitem, site.path, variables["params"]))
        x, kernel, stored = site.operands.x, site.operands.kernel, params[site.parameter]
        weights[site.path] = stored.size / 8 * _bits(site, "weight", params, kernel.dtype).mean()
        if site.kind != "lookup":
            size = math.prod(x.shape[x.ndim > 1 :]) / 8 * _bits(site, "act", params, x.dtype)
            totals[site.path] = size.mean() * (stored.size // max(kernel.size, 1))  # nn.scan
            largest.append(size.max())
    zero = largest[0]
    return Size(sum(weights.values(), zero), sum(totals.values(), zero), jnp.stack(largest).max())


def size_penalty(
    model: nn.Module,
    variables: Any,
    *inputs: Any,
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
    size, total = model_size(model, variables, *inputs, **keywords), jnp.float32(0)
    for name, budget in budgets.items():
        require_positive(f"The budget for {name}", budget)
        excess = getattr(size, name) - budget
        total += ((excess if fill else jnp.maximum(excess, 0)) / budget) ** 2
    return strength * total
