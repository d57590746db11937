"""NNX models in files. Import it only once a model is known to be NNX's."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util

from qscale.io import fit
from qscale.numerics.qarray import QArray
from qscale.ops.config import Role
from qscale.ptq import placement
from qscale.transform.adapters.nnx_state import (
    assign,
    scale_paths,
    stream_key,
    variables,
    weight_roles,
)
from qscale.transform.trees import Path, joined

_STREAM = "quant_rngs"


def values(tree: Any) -> dict[Any, Any]:
    """The variables of a model or state, as nested dicts."""
    return traverse_util.unflatten_dict(variables(tree))


def _shape(value: Any) -> Any:
    return jax.tree.map(np.shape, value, is_leaf=lambda x: isinstance(x, QArray))


def _contraction(layer: Any, name: Any) -> fit.Contraction | None:
    """How a stock layer multiplies by its parameter `name`, if the layer alone says."""
    # A subclass may multiply in its own way, and each call of an Einsum may bring its equation.
    is_stock_call = type(layer).__call__.__module__.startswith(("flax.", "qscale."))
    if not is_stock_call or name not in ("kernel", "embedding"):
        return None
    if isinstance(layer, nnx.Embed):
        return fit.Contraction(rank=2, axes=(1,))
    if isinstance(layer, nnx.Linear):
        return fit.Contraction(rank=2, axes=(0,))
    if isinstance(layer, nnx.LinearGeneral):
        first = len(layer.batch_axis)
        end = first + len(layer.in_features)
        return fit.Contraction(rank=end + len(layer.out_features), axes=tuple(range(first, end)))
    if isinstance(layer, nnx.Conv | nnx.ConvTranspose):
        rank = len(layer.kernel_shape)
        inputs = rank - 1 if getattr(layer, "transpose_kernel", False) else rank - 2
        return fit.Contraction(rank=rank, axes=(*range(rank - 2), inputs))
    return None


def _packing_problem(
    stored: QArray, roles: tuple[Role, ...], contraction: fit.Contraction | None
) -> str | None:
    if not roles:
        return "packed, but its layer is not quantized"
    axes = fit.expected_axes(stored, contraction)
    differences = [fit.difference(stored, role, axes) for role in roles]
    return None if None in differences else differences[0]


def _problems(model: Any, own: dict[Path, Any], stored: dict[Path, Any]) -> Iterator[str]:
    scales, roles = scale_paths(model), weight_roles(model)
    modules = dict(nnx.iter_modules(model))
    # Any other variable, such as a cache, may be a QArray whatever the configs say.
    parameters = variables(nnx.state(model, nnx.Param))
    yield from (f"the file lacks /{joined(path)}" for path in own if path not in stored)
    for path, value in stored.items():
        name = f"/{joined(path)}"
        if path not in own:
            if path not in scales:
                yield f"the model lacks {name}"
        elif _shape(value) != _shape(own[path]):
            yield f"{name} is {_shape(value)} there and {_shape(own[path])} here"
        elif isinstance(value, QArray) and path in parameters:
            layer = modules.get(path[:-1])
            contraction = _contraction(layer, path[-1]) if callable(layer) else None
            if problem := _packing_problem(value, roles.get(path, ()), contraction):
                yield f"{name} is {problem}"


def _fresh_stream(path: Path, value: Any) -> Any:
    """A part of a module's random stream, which an abstract model has only the shape of."""
    if not isinstance(value, jax.ShapeDtypeStruct):
        return value
    if path[-1] == "key":
        return stream_key(path[: path.index(_STREAM)], value.shape)
    return jnp.zeros(value.shape, value.dtype)


def restore(model: Any, nested: Any) -> Any:
    """Fills `model` with loaded values, if all of them fit."""
    advice = "Build and quantize the model as the saved one was."
    if not isinstance(nested, Mapping):
        raise fit.refusal(model, [f"it holds no dict, but a {type(nested).__name__}"], advice)
    own = variables(model)
    # A variable may hold dicts itself, so the model says where the paths end.
    loaded = traverse_util.flatten_dict(nested, is_leaf=lambda path, _: path in own)
    # Only some configs have streams for rounding, and a file fits with or without them.
    stored = {path: _fresh_stream(path, value) for path, value in own.items() if _STREAM in path}
    stored |= {path: value for path, value in loaded.items() if path in own or _STREAM not in path}
    if problems := list(_problems(model, own, stored)):
        raise fit.refusal(model, problems, advice)
    placed = {path: placement.placed_like(value, own.get(path)) for path, value in stored.items()}
    assign(model, placed)
    return model
