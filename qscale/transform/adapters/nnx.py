"""`quantize_model` for NNX: a clone whose modules run their methods rewritten."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import jax
from flax import nnx
from jax import Array

from qscale.transform.adapters.nnx_calls import base_class, call_method
from qscale.transform.adapters.nnx_state import STREAM, stream_key, value_of
from qscale.transform.rules import Rules
from qscale.transform.stored import RUNNING
from qscale.transform.trees import Path

_CONTAINERS = nnx.List, nnx.Dict


def _owns_matrix(module: Any) -> bool:
    """Whether a module holds a parameter of rank 2 or more, other than in another module."""
    if isinstance(module, _CONTAINERS):
        return False
    is_leaf = lambda x: isinstance(x, nnx.Module | nnx.Variable) and not isinstance(x, _CONTAINERS)
    params = (x for x in jax.tree.leaves(vars(module), is_leaf) if isinstance(x, nnx.Param))
    return any(getattr(value_of(param), "ndim", 0) > 1 for param in params)


def _quantized_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def quantized(self: Any, *args: Any, **keywords: Any) -> Any:
        if (rules := vars(self).get("quant_rules")) is None:
            return method(self, *args, **keywords)
        try:
            return call_method(self, rules, method, args, keywords)
        except jax.errors.JAXTypeError:
            # Python looks at values, as a sampling loop does. The modules that it calls have the
            # rules themselves, so that is fine unless the method may multiply a kernel too.
            if method.__name__ == "__call__" or _owns_matrix(self):
                raise
        return method(self, *args, **keywords)

    return quantized


def set_view(self: Any, use_running_average: bool | None = None) -> None:
    """For `nnx.view`: whether running scales stand still."""
    if use_running_average is not None:
        self.use_running_average = use_running_average


def _new_instance(base: type) -> Any:
    return object.__new__(_quantized_class(base))


@functools.cache
def _quantized_class(base: type) -> type:
    owners = (cls for cls in reversed(base.__mro__) if cls not in nnx.Module.__mro__)
    own = {name: value for cls in owners for name, value in vars(cls).items()}
    is_way_in = lambda name: name == "__call__" or not (name.startswith("__") or name == "set_view")
    members: dict[str, Any] = {
        name: _quantized_method(value)
        for name, value in own.items()
        if inspect.isfunction(value) and is_way_in(name)
    }
    members["__reduce_ex__"] = lambda self, protocol: (_new_instance, (base,), self.__getstate__())
    members |= {"_qscale_base": base, "__module__": base.__module__, "__doc__": base.__doc__}
    return type(base)(base.__name__, (base,), {"set_view": own.get("set_view", set_view)} | members)


def _stack_shape(layer: Any) -> tuple[int, ...] | None:
    """The leading axes that `nnx.vmap` has given one of Flax's layers. None for other modules."""
    if isinstance(layer, nnx.LinearGeneral):
        rank = len(layer.batch_axis) + len(layer.in_features) + len(layer.out_features)
    elif isinstance(layer, nnx.Conv | nnx.ConvTranspose | nnx.Einsum):
        rank = len(layer.kernel_shape)
    elif isinstance(layer, nnx.Linear | nnx.Embed):
        rank = 2
    else:
        return None
    kernel = value_of(layer.embedding if isinstance(layer, nnx.Embed) else layer.kernel)
    return kernel.shape[: kernel.ndim - rank]


def _add_streams(modules: dict[Path, Any], rules: Rules, seed: Array | None) -> None:
    """Flax's layers get a stream each. In a model with none, each module with a matrix does."""
    stacks = {}
    for path, layer in modules.items():
        shape, is_table = _stack_shape(layer), isinstance(layer, nnx.Embed)
        claim: Any = rules.claim((*path, "embedding" if is_table else "kernel"))
        if shape is None or (is_table and claim.pattern is None):  # A QuantEmbed keeps its own.
            continue
        if claim.config.random:
            stacks[path] = shape
        elif STREAM in vars(layer):
            setattr(layer, STREAM, nnx.data(None))
    if rules.is_random and not stacks:
        stacks = {path: () for path, module in modules.items() if not path or _owns_matrix(module)}
    for path, shape in stacks.items():
        stream = nnx.RngStream(stream_key(path, shape, seed), tag=RUNNING)
        setattr(modules[path], STREAM, nnx.data(stream))


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, nnx.List | list | tuple):
        return enumerate(node)
    if isinstance(node, nnx.Pytree):
        return vars(node).items()
    return node.items() if isinstance(node, dict) else ()


def _parameter_names(model: Any) -> list[list[Path]]:
    """All the paths of each parameter. `nnx.state` gives only the first."""
    names: dict[int, list[Path]] = {}

    def visit(node: Any, path: Path, above: tuple[int, ...]) -> None:
        if isinstance(node, nnx.Param):
            names.setdefault(id(node), []).append(path)
        elif id(node) not in above:
            for key, child in _children(node):
                visit(child, (*path, key), (*above, id(node)))

    visit(model, (), ())
    return list(names.values())


def _is_evaluating(modules: Iterable[Any]) -> bool:
    """Whether the model has had `eval()`, as far as its batch norms and dropouts tell."""
    flags = "use_running_average", "deterministic"
    return {getattr(module, flag, None) for module in modules for flag in flags} - {None} == {True}


def quantize_nnx(model: Any, rules: Rules, rngs: Any) -> Any:
    """A clone of `model` under `rules`, which replace any that it had."""
    if rngs is not None and not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, got {type(rngs).__name__}.")
    model = nnx.clone(model)
    names = _parameter_names(model)
    shared = tuple(tuple(paths) for paths in names if len(paths) > 1)
    rules = dataclasses.replace(rules, aliases=shared)
    rules.check(paths[0] for paths in names)
    modules: dict[Path, Any] = dict(nnx.iter_modules(model))
    is_evaluating = _is_evaluating(modules.values())
    holders = {path[:n] for paths in names for path in paths for n in range(len(path))} | {()}
    for path, module in modules.items():
        if path in holders and not isinstance(module, _CONTAINERS):
            object.__setattr__(module, "__class__", _quantized_class(base_class(module)))
            module.quant_rules = rules.below(path)
            # BatchNorm's name, which `model.eval()` and `model.train()` set.
            if not hasattr(module, "use_running_average"):
                module.use_running_average = is_evaluating
    _add_streams(modules, rules, None if rngs is None else rngs[RUNNING]())
    return model
