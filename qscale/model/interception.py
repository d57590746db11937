"""Sends the calls of stock Linen layers through `call_linen`, by `nn.intercept_methods`."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
from jax import lax

from qscale.layers import kinds
from qscale.layers.call import Options
from qscale.layers.linen import TWIN, LinenHost, QuantModule, call_linen, imposed, set_up_embedding
from qscale.model.rules import Path, Rules, joined
from qscale.numerics.qarray import QArray
from qscale.ops.config import QuantConfig

FLOAT = Options(QuantConfig())

_signature = functools.cache(inspect.signature)
_KINDS = {
    "__call__": (
        *(kinds.DENSE, kinds.DENSE_GENERAL, kinds.CONV, kinds.CONV_TRANSPOSE),
        *(kinds.EINSUM, kinds.LOOK_UP),
    ),
    "attend": (kinds.ATTEND,),
}


@dataclasses.dataclass(frozen=True)
class Frame:
    """The rules in force while a model runs.

    Attributes:
        rules: None leaves every layer its own options.
        model: The class of the model that has the rules.
        root: That model's path.
        prefix: Where the rules place it, if it was taken out of a larger model.
        caller: The options of the running module, for any model that it applies by itself.
    """

    rules: Rules | None
    model: type | None = None
    root: Path = ()
    prefix: Path = ()
    caller: Options = FLOAT

    def covers(self, path: Path) -> bool:
        """Whether the rules apply to the module at `path`."""
        return self.rules is not None and path[: len(self.root)] == self.root

    def options(self, module: nn.Module, own: Options) -> Options:
        """What replaces a module's `own` options."""
        if self.rules is None or module.scope is None or not self.covers(module.path):
            return own
        path = self.prefix + module.path[len(self.root) :]
        return self.rules.options(path, own, "num_embeddings" in module.__dataclass_fields__)

    def _is_root(self, module: nn.Module) -> bool:
        # A lifted transform runs an instance of the class that it was given, a base of the model's.
        model = self.model or type(module)
        return not self.root and (isinstance(module, model) or issubclass(model, type(module)))

    def inside(self, module: nn.Module) -> "Frame":
        """The frame in which `module` runs."""
        if self.rules is None or module.scope is None:
            return self
        if not module.path and not self._is_root(module):  # Another `apply`, with other paths.
            return Frame(Rules(self.caller), caller=self.caller)
        return dataclasses.replace(self, caller=self.options(module, FLOAT))


_intercepting = contextvars.ContextVar("intercepting", default=False)
_reached: contextvars.ContextVar[set[Path] | None] = contextvars.ContextVar("reached", default=None)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[Any]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextlib.contextmanager
def imposing(frame: Frame) -> Iterator[None]:
    """Runs the Linen layers inside as `frame` says."""
    once = contextlib.nullcontext() if _intercepting.get() else nn.intercept_methods(_intercept)
    with imposed(frame), once, _setting(_intercepting, True):
        yield


def _refusal(module: nn.Module, reason: str) -> ValueError:
    return ValueError(
        f"{type(module).__name__} at /{joined(module.path)} cannot be quantized: {reason}. "
        f"Keep it in float with overrides={{{joined(module.path)!r}: None}}."
    )


def _obstacle(module: nn.Module, kind: kinds.Kind) -> str | None:
    """Why `call_linen` would not compute what the layer does, if it would not."""
    if type(module).param is not nn.Module.param:
        return "it overrides `param`, which a packed kernel does not pass through"
    for hook in kind.base.__dataclass_fields__:
        if "_general" in hook and getattr(module, hook) not in (None, getattr(lax, hook, None)):
            return f"it has its own {hook}"
    return None


def _call_stock(
    module: Any, kind: kinds.Kind, options: Options, call: Callable[..., Any], *args: Any, **kw: Any
) -> Any:
    flax = functools.partial(call, *args, **kw)
    if (reached := _reached.get()) is not None:
        reached.add(module.path)
    if reason := _obstacle(module, kind):
        if options.config.empty and not isinstance(
            LinenHost(module).read("params", kind.parameter), QArray
        ):
            return flax()
        raise _refusal(module, reason)
    stock: Any = getattr(kind.base, "attend" if kind is kinds.ATTEND else "__call__")
    x, *rest = _signature(stock).bind(module, *args, **kw).args[1:]
    changes = {}
    if kind is kinds.EINSUM:
        given = rest[0] if rest else None
        changes["einsum_str"] = nn.merge_param("einsum_str", module.einsum_str, given)
    return call_linen(module, kind, options, flax, x, **changes)


def _call_layer(
    frame: Frame, call: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    module, name = context.module, context.method_name
    is_stock = lambda base: context.orig_method.func is inspect.unwrap(getattr(base, name))
    if name == "setup" and isinstance(module, nn.Embed) and is_stock(nn.Embed):
        return set_up_embedding(module, call)
    kind = next((kind for kind in _KINDS.get(name, ()) if isinstance(module, kind.base)), None)
    if kind is None:
        return call(*args, **kwargs)
    options = frame.options(module, FLOAT)
    if is_stock(kind.base):
        return _call_stock(module, kind, options, call, *args, **kwargs)
    with _setting(_reached, set()) as reached:
        result = call(*args, **kwargs)
    if (outer := _reached.get()) is not None:
        outer |= reached
    if module.path not in reached and not options.config.empty:
        raise _refusal(module, f"its {name} does not call nn.{kind.base.__name__}'s")
    return result


def _intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    frame, module = imposed.value, context.module
    if frame is None or module.scope is None or module.name == TWIN:
        return call(*args, **kwargs)
    frame = frame.inside(module)
    with imposed(frame):
        if isinstance(module, QuantModule):  # It asks the frame by itself.
            return call(*args, **kwargs)
        return _call_layer(frame, call, args, kwargs, context)
