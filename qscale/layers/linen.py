"""The Linen layers. Each is Flax's own layer, rewritten as `quantize_model` rewrites a model."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax import Array

from qscale.numerics.qarray import QArray
from qscale.numerics.random import text_salt
from qscale.ops.config import ConfigLike
from qscale.transform.adapters.linen_calls import nested
from qscale.transform.programs import PARAMS, Program, Variables, is_box
from qscale.transform.rewriting import Invocation, call_quantized, new_cache
from qscale.transform.rules import Rules
from qscale.transform.stored import KERNEL_NAMES, RUNNING
from qscale.transform.trees import joined

_cache = new_cache()

# The running scales as they were when an `apply` began. A layer that it calls twice uses those both
# times, or its second output would depend on the whole of its first batch.
_first_scales: weakref.WeakKeyDictionary[Any, dict[Any, Variables]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class _FloatLayer(Program):
    """A method of an unbound float layer. Its inputs are the arguments, and a kernel's mask."""

    layer: nn.Module
    method: str

    def run(self, variables: Variables, inputs: Any) -> tuple[Any, Variables]:
        args, mask = inputs
        layer = self.layer if mask is None else self.layer.clone(mask=mask)
        return layer.apply(nested(variables), *args, method=self.method), {}


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _frozen(value.tolist())
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _float_layer(base: type[nn.Module], layer: nn.Module) -> nn.Module:
    """The unbound `base` with the layer's options, and none that would keep equal layers apart."""
    skipped = ("parent", "name", "mask", "config", "implementation", "axis_name")
    names = (field.name for field in dataclasses.fields(base) if field.name not in skipped)
    fields = {n: nn.initializers.zeros if n.endswith("_init") else getattr(layer, n) for n in names}
    return base(**{name: _frozen(value) for name, value in fields.items()}, parent=None)


def _own_variables(layer: nn.Module) -> Variables:
    collections = ((name, layer.scope.variables().get(name, {})) for name in (PARAMS, RUNNING))  # type: ignore[union-attr]
    items = ((name, *item) for name, collection in collections for item in collection.items())
    return {(name, key): x for name, key, x in items if not isinstance(x, Mapping)}


def _with_first_scales(layer: nn.Module, variables: Variables) -> Variables:
    running = {key: x for key, x in variables.items() if key[0] == RUNNING}
    if not running:
        return variables
    by_layer = _first_scales.setdefault(layer.scope.root, {})  # type: ignore[union-attr]
    return variables | by_layer.setdefault(layer.path, running)


class QuantModule(nn.Module):
    """The fields that every quantized Linen layer adds.

    Attributes:
        config: A `QuantConfig`, a mapping of its fields, a preset's name, or None for float.
        implementation: "auto", "xla", "pallas" or "interpret".
        axis_name: The devices' axis under `pmap` or `shard_map`. Scale state is reduced over it,
            and its index is folded into the random key.
    """

    config: ConfigLike = None
    implementation: str = "auto"
    axis_name: Any = None

    def __post_init__(self) -> None:
        # Checked now, and stored in a form that can be hashed.
        rules = _rules(self)
        self.config, self.axis_name = rules.config, rules.axis_name
        super().__post_init__()


def _rules(layer: QuantModule) -> Rules:
    return Rules.make(layer.config, None, layer.implementation, layer.axis_name, is_layer=True)


def _key(layer: nn.Module, rules: Rules, rng: Array | None) -> Array | None:
    if rng is not None:  # Users give one key to many layers.
        return jax.random.fold_in(rng, text_salt(joined(layer.path)))
    return layer.make_rng(RUNNING) if rules.is_random and layer.has_rng(RUNNING) else None


def call_layer(
    layer: QuantModule,
    base: type[nn.Module],
    in_floats: Callable[..., Array],
    *args: Any,
    rng: Array | None,
    method: str = "__call__",
) -> Array:
    """Runs a bound layer quantized.

    Args:
        layer: The layer.
        base: The class that computes the same in floats, with no `config`.
        in_floats: The layer's own float computation, which also makes its parameters.
        *args: The arguments of that, and of `base`'s method.
        rng: The key that the user passed to the call.
        method: The name of the method.
    """
    rules, variables = _rules(layer), _own_variables(layer)
    kernels = [variables[PARAMS, name] for name in KERNEL_NAMES if (PARAMS, name) in variables]
    is_float = layer.config.empty and not any(isinstance(x, QArray) for x in kernels)  # type: ignore[union-attr]
    if is_float or not kernels or layer.is_initializing():
        return in_floats(*args)
    if base is nn.Embed:  # A subclass's `setup` may have changed the table.
        variables[PARAMS, "embedding"] = layer.embedding
    program = _FloatLayer(_float_layer(base, layer), method)
    call = Invocation(program, rules, updates_scales=layer.is_mutable_collection(RUNNING))
    inputs = args, layer.mask if base in (nn.Conv, nn.ConvTranspose) else None
    try:
        variables = _with_first_scales(layer, variables)
        output, changed = call_quantized(call, variables, inputs, _key(layer, rules, rng), _cache)
    except Exception as error:
        error.add_note(f"This happened in the layer at /{joined(layer.path)}.")
        raise
    for (collection, name), value in changed.items():
        old = variables[collection, name]
        layer.put_variable(collection, name, old.replace_boxed(value) if is_box(old) else value)  # type: ignore[arg-type]
    return output


class QuantDense(QuantModule, nn.Dense):
    """`nn.Dense`, quantized as `config` says. `rng` replaces the "quant" random stream."""

    @nn.compact
    def __call__(self, inputs: Array, rng: Array | None = None) -> Array:
        return call_layer(self, nn.Dense, super().__call__, inputs, rng=rng)


class QuantDenseGeneral(QuantModule, nn.DenseGeneral):
    """`nn.DenseGeneral`, quantized as `config` says. `rng` replaces the "quant" random stream."""

    @nn.compact
    def __call__(self, inputs: Array, rng: Array | None = None) -> Array:
        return call_layer(self, nn.DenseGeneral, super().__call__, inputs, rng=rng)


class QuantConv(QuantModule, nn.Conv):
    """`nn.Conv`, quantized as `config` says. `rng` replaces the "quant" random stream."""

    @nn.compact
    def __call__(self, inputs: Array, rng: Array | None = None) -> Array:
        return call_layer(self, nn.Conv, super().__call__, inputs, rng=rng)


class QuantConvTranspose(QuantModule, nn.ConvTranspose):
    """`nn.ConvTranspose`, quantized as `config` says. `rng` replaces the "quant" random stream."""

    @nn.compact
    def __call__(self, inputs: Array, rng: Array | None = None) -> Array:
        return call_layer(self, nn.ConvTranspose, super().__call__, inputs, rng=rng)


class QuantEinsum(QuantModule, nn.Einsum):
    """`nn.Einsum`, quantized as `config` says. `rng` replaces the "quant" random stream."""

    @nn.compact
    def __call__(
        self, inputs: Array, einsum_str: str | None = None, rng: Array | None = None
    ) -> Array:
        if rng is None and isinstance(einsum_str, Array):  # layer(x, rng), as for the other layers.
            einsum_str, rng = None, einsum_str
        return call_layer(self, nn.Einsum, super().__call__, inputs, einsum_str, rng=rng)


class QuantEmbed(QuantModule, nn.Embed):
    """`nn.Embed`, quantized with a scale for each row. A lookup uses only the `weight` role."""

    def setup(self) -> None:
        table: Any = self.get_variable(PARAMS, "embedding")
        if isinstance(table, QArray):  # Flax's check of the table's shape would refuse it.
            self.embedding = table  # type: ignore[assignment]
        else:
            super().setup()

    def __call__(self, inputs: Array, rng: Array | None = None) -> Array:
        return call_layer(self, nn.Embed, super().__call__, inputs, rng=rng)

    def attend(self, query: Array, rng: Array | None = None) -> Array:
        """The product of `query` with every row of the table."""
        return call_layer(self, nn.Embed, super().attend, query, rng=rng, method="attend")
