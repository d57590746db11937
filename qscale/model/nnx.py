"""The whole-model tools' side of NNX. Import it only once a model is known to be NNX's."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util

from qscale.io import fit
from qscale.layers import kinds
from qscale.layers.state import COLLECTION, TALLY, calibrating
from qscale.model.interception import FLOAT
from qscale.model.program import Program, split_arrays
from qscale.model.rules import Path, Rules, joined
from qscale.model.sites import trace
from qscale.nnx import convert
from qscale.nnx.call import obstacle
from qscale.nnx.host import VARIABLE_TYPES, stored_names
from qscale.nnx.layers import QuantLayer
from qscale.numerics.groups import Axes
from qscale.numerics.qarray import QArray
from qscale.numerics.random import text_salt
from qscale.ptq import placement


def _layers(model: Any) -> Iterator[tuple[Path, Any]]:
    return ((path, m) for path, m in list(nnx.iter_modules(model)) if convert.has_twin(m))


def _names(path: Path) -> tuple[str, ...]:
    return tuple(map(str, path))


def _flat(tree: Any) -> dict[Path, Any]:
    """The value of each variable of a model or state, by its path."""
    state = tree if isinstance(tree, nnx.State) else nnx.state(tree)
    value = lambda x: x.get_value() if isinstance(x, nnx.Variable) else x
    return {path: value(variable) for path, variable in nnx.to_flat_state(state)}


def values(tree: Any) -> dict[Any, Any]:
    """The variables of a model or state, as nested dicts."""
    return traverse_util.unflatten_dict(_flat(tree))


def _layer_key(key: jax.Array, path: Path, stack: tuple[int, ...]) -> jax.Array:
    key = jax.random.fold_in(key, text_salt(joined(path)))
    return jax.random.split(key, math.prod(stack)).reshape(stack) if stack else key


def quantize_nnx(model: Any, rules: Rules, rngs: Any) -> Any:
    """A clone of `model` under `rules`."""
    if rngs is not None and not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, got {type(rngs).__name__}.")
    model = nnx.clone(model)
    rules.check(path[:-1] for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param)))
    seed = jax.random.key(0) if rngs is None else rngs[COLLECTION]()
    modules = (module for _, module in nnx.iter_graph(model) if isinstance(module, nnx.Module))
    modes = {getattr(m, n, None) for m in modules for n in ("use_running_average", "deterministic")}
    for path, layer in _layers(model):
        own = layer.quant_options if isinstance(layer, QuantLayer) else FLOAT
        options = rules.options(path, own, table=isinstance(layer, nnx.Embed))
        if options.config.empty and own is FLOAT:
            continue
        if reason := obstacle(layer):
            raise convert.refusal(layer, _names(path), reason)
        convert.convert(layer)
        key = _layer_key(seed, path, convert.stack_shape(layer)) if options.config.random else None
        layer.set_quantization(options, key, _names(path))
        if modes - {None} == {True}:  # The model has had `eval()`.
            layer.use_running_average = True
    return model


def instrumented(model: Any) -> Any:
    """A clone in which every layer, float ones too, knows its path and speaks to a listener."""
    model = nnx.clone(model)
    for path, layer in _layers(model):
        if isinstance(layer, QuantLayer):
            layer.quant_path = _names(path)
        elif not obstacle(layer):
            convert.convert(layer)
            layer.set_quantization(FLOAT, None, _names(path))
    return model


def _scale_types(model: Any) -> dict[Path, Any]:
    """The type of each stored scale that the model's layers can have, made yet or not."""
    return {
        (*path, name): VARIABLE_TYPES[collection]
        for path, layer in _layers(model)
        if isinstance(layer, QuantLayer)
        for name, collection in stored_names(layer.quant_options.config).items()
    }


def _assign(model: Any, flat: Mapping[Path, Any]) -> None:
    """Sets variables in place. Those that the model lacks are scales, or their tallies."""
    variables, modules = dict(nnx.to_flat_state(nnx.state(model))), dict(_layers(model))
    types, arrays = _scale_types(model), {}
    for path, value in flat.items():
        variable = variables.get(path)
        if variable is None:
            setattr(
                modules[path[:-1]], path[-1], types.get(path, VARIABLE_TYPES[COLLECTION])(value)
            )
        elif not isinstance(variable, nnx.Variable):
            arrays[path] = value
        else:
            variable.set_raw_value(value)
            if isinstance(value, QArray) and variable.has_metadata("out_sharding"):
                variable.del_metadata("out_sharding")  # It names the axes of the float kernel.
    nnx.update(model, traverse_util.unflatten_dict(arrays))


def _flat_like(nested: Mapping[Any, Any], paths: Any) -> dict[Path, Any]:
    """`nested` by path, down to the variables at `paths`, which may hold dicts themselves."""
    return traverse_util.flatten_dict(nested, is_leaf=lambda path, _: path in paths)


def with_values(model: Any, nested: Mapping[Any, Any]) -> Any:
    """A clone of `model` that holds other values."""
    model = nnx.clone(model)
    _assign(model, _flat_like(nested, _flat(model)))
    return model


def _call(model: Any, inputs: Any, keywords: Mapping[str, Any]) -> Any:
    keywords = nnx.clone(dict(keywords))  # An `Rngs` among them may change only at its own level.
    method = keywords.pop("method", None) or "__call__"
    method = getattr(model, method) if isinstance(method, str) else functools.partial(method, model)
    return method(*nnx.clone(inputs), **keywords)


def make_program(model: Any, inputs: tuple[Any, ...], keywords: Mapping[str, Any]) -> Program:
    """The model's call as a pure function."""
    copy, (arrays, restore) = instrumented(model), split_arrays(inputs)
    run = lambda nested, arrays: _call(with_values(copy, nested), restore(arrays), keywords)
    return Program(values(copy), arrays, run, functools.partial(with_values, model))


def _blank_scales(model: Any, inputs: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
    """Zeros for the scales and tallies of the layers that run. A scan's carry cannot grow."""
    probe, blank = nnx.clone(model), {}
    for _, layer in _layers(probe):
        if isinstance(layer, QuantLayer):
            layer.quant_initializing = True
            for name in stored_names(layer.quant_options.config).keys() & vars(layer).keys():
                delattr(layer, name)
    layers = {_names(path): (path, layer) for path, layer in _layers(probe)}
    with calibrating(False):
        calls = trace(make_program(probe, inputs, keywords)).calls
    for site, *_ in calls:
        for role, state in site.scales.items():
            path, layer = layers[site.path]
            shapes = {f"{role}_{name}": x.shape for name, x in state.items()} | {role + TALLY: ()}
            for name, shape in shapes.items():
                blank[*path, name] = jnp.zeros(convert.stack_shape(layer) + shape, jnp.float32)
    return traverse_util.unflatten_dict(blank)


def calibrate_nnx(model: Any, over_batches: Callable[..., Any], keywords: Mapping[str, Any]) -> Any:
    """Gives `model` its stored scales, and changes nothing else of it."""
    copy, scales = instrumented(model), _scale_types(model)

    @jax.jit
    def observe(seen: Any, inputs: tuple[Any, ...], start: Any) -> Any:
        seen = traverse_util.flatten_dict(seen)
        working = with_values(copy, start)
        _assign(working, seen)
        _call(working, inputs, keywords)
        return traverse_util.unflatten_dict({p: v for p, v in _flat(working).items() if p in seen})

    def step(seen: Any, inputs: tuple[Any, ...]) -> Any:
        seen = _blank_scales(copy, inputs, keywords) if seen is None else seen
        return observe(seen, inputs, values(copy))

    seen = over_batches(step, None)
    _assign(model, {p: v for p, v in traverse_util.flatten_dict(seen).items() if p in scales})
    return model


def _shape(value: Any) -> Any:
    if isinstance(value, QArray):
        return value.stack_shape + value.shape
    return jax.tree.map(jnp.shape, value)


def _contracted_axes(layer: Any, kernel: QArray) -> Axes:
    if isinstance(layer, nnx.Embed):
        return (1,)
    if isinstance(layer, nnx.LinearGeneral):
        return tuple(range(len(layer.batch_axis), len(layer.batch_axis) + len(layer.in_features)))
    if isinstance(layer, nnx.ConvTranspose):
        return kinds.CONV_TRANSPOSE.axes(layer, None, kernel.ndim)  # type: ignore[arg-type]
    if isinstance(layer, nnx.Einsum):  # Each call may bring its own equation.
        return kernel.groups.axes
    return tuple(range(kernel.ndim - 1))


def _problems(model: Any, own: dict[Path, Any], flat: dict[Path, Any]) -> Iterator[str]:
    scales, layers = _scale_types(model), dict(_layers(model))
    yield from (f"the file lacks /{joined(path)}" for path in own if path not in flat)
    for path, value in flat.items():
        name = f"/{joined(path)}"
        if path not in own:
            if path not in scales:
                yield f"the model lacks {name}"
        elif _shape(value) != _shape(own[path]):
            yield f"{name} is {_shape(value)} there and {_shape(own[path])} here"
        elif isinstance(value, QArray):
            layer = layers.get(path[:-1])
            if not isinstance(layer, QuantLayer):
                yield f"{name} is packed, but its layer is not quantized"
            elif how := fit.difference(value, layer.config.weight, _contracted_axes(layer, value)):
                yield f"{name} is {how}"


def _fresh_stream(path: Path, value: Any) -> Any:
    """A part of a layer's random stream, which an abstract model has only the shape of."""
    if not isinstance(value, jax.ShapeDtypeStruct):
        return value
    if path[-1] == "key":
        return _layer_key(jax.random.key(0), path[:-2], value.shape)
    return jnp.zeros(value.shape, value.dtype)


def restore(model: Any, nested: Mapping[Any, Any]) -> Any:
    """Fills `model` with loaded values, if all of them fit."""
    own = _flat(model)
    # Only some configs have streams for rounding, and a file fits with or without them.
    flat = {p: _fresh_stream(p, value) for p, value in own.items() if "quant_rngs" in p}
    flat |= {p: v for p, v in _flat_like(nested, own).items() if p in own or "quant_rngs" not in p}
    if problems := list(_problems(model, own, flat)):
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise ValueError(
            f"The file does not fit this {type(model).__name__}: {'; '.join(problems[:3])}{more}. "
            "Build and quantize the model as the saved one was."
        )
    _assign(model, {path: placement.placed_like(v, own.get(path)) for path, v in flat.items()})
    return model
