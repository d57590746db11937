"""Turns a stock NNX layer, or a user's subclass of one, into its quantized twin."""

import functools
from collections.abc import Callable
from typing import Any

from flax import nnx

from qscale.nnx import layers
from qscale.nnx.call import reached

_TWINS: dict[type, type] = {
    nnx.Linear: layers.QuantLinear,
    nnx.LinearGeneral: layers.QuantLinearGeneral,
    nnx.Conv: layers.QuantConv,
    nnx.ConvTranspose: layers.QuantConvTranspose,
    nnx.Einsum: layers.QuantEinsum,
    nnx.Embed: layers.QuantEmbed,
}


def has_twin(module: Any) -> bool:
    """Whether `module` is a layer that can be quantized."""
    return isinstance(module, tuple(_TWINS))


def stack_shape(layer: Any) -> tuple[int, ...]:
    """The leading axes of a layer that was made under `nnx.vmap`."""
    kernel = (layer.embedding if isinstance(layer, nnx.Embed) else layer.kernel).get_value()
    if hasattr(kernel, "stack_shape"):
        return kernel.stack_shape
    if isinstance(layer, nnx.LinearGeneral):
        rank = len(layer.batch_axis) + len(layer.in_features) + len(layer.out_features)
    else:
        rank = len(layer.kernel_shape) if hasattr(layer, "kernel_shape") else 2
    return kernel.shape[: kernel.ndim - rank]


def refusal(layer: Any, path: tuple[str, ...], reason: str) -> ValueError:
    """The error for a layer that cannot be quantized."""
    name = "/".join(path)
    return ValueError(
        f"{type(layer).__name__} at /{name} cannot be quantized: {reason}. "
        f"Keep it in float with overrides={{{name!r}: None}}."
    )


def _checked(method: Callable[..., Any], stock: type) -> Callable[..., Any]:
    """A subclass's method, which raises rather than leave its product in float."""

    @functools.wraps(method)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        outer, inner = reached.get(), []  # type: ignore[var-annotated]
        token = reached.set(inner)
        try:
            result = method(self, *args, **kwargs)
        finally:
            reached.reset(token)
        if outer is not None:
            outer += inner
        # By path, since a transform inside the method works on a copy of the layer.
        if not self.quant_options.config.empty and all(
            layer.quant_path != self.quant_path for layer in inner
        ):
            reason = f"its {method.__name__} does not call nnx.{stock.__name__}'s through super()"
            raise refusal(self, self.quant_path, reason)
        return result

    return checked


@functools.cache
def _twin_class(cls: type) -> type:
    stock = next(base for base in cls.__mro__ if base in _TWINS)
    if cls is stock:
        return _TWINS[stock]
    names = (name for name in ("__call__", "attend") if hasattr(stock, name))
    own = (name for name in names if getattr(cls, name) is not getattr(stock, name))
    members: dict[str, Any] = {name: _checked(getattr(cls, name), stock) for name in own}
    # The subclass may have a `config` of its own, which our property would hide.
    members |= {"config": getattr(cls, "config", None), "__module__": cls.__module__}
    # Our layer comes between the user's class and Flax's, so that `super()` reaches it.
    return type(cls)(cls.__name__, (cls, _TWINS[stock]), members)


def convert(layer: Any) -> None:
    """Changes a layer's class in place. `set_quantization` must follow."""
    if not isinstance(layer, layers.QuantLayer):
        cls: Any = type(layer)
        object.__setattr__(layer, "__class__", _twin_class(cls))
