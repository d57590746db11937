"""An NNX layer's variables and random stream, as the core sees them."""

from typing import Any

from flax import errors, nnx
from jax import Array

from qscale.layers.state import COLLECTION, Host, is_calibrating
from qscale.numerics.quantizer import Quantizer
from qscale.ops.config import FORWARD_ROLES, QuantConfig


class QuantState(nnx.Variable):
    """A running scale, such as `Ema`'s. Learned scales are `nnx.Param`s."""


VARIABLE_TYPES = {COLLECTION: QuantState, "params": nnx.Param}


def stored_names(config: QuantConfig) -> dict[str, str]:
    """The collection of each stored scale that a layer with `config` can have, by its name."""
    roles = ((name, getattr(config, name)) for name in FORWARD_ROLES)
    return {
        f"{name}_{entry}": role.rule.collection
        for name, role in roles
        if isinstance(role, Quantizer) and role.rule.collection
        for entry in role.rule.names(role.grid)  # type: ignore[attr-defined]
    }


class NnxHost(Host):
    """Scales are attributes of the layer. Running ones stand still after `model.eval()`."""

    how_to_calibrate = "Make it with qscale.calibrate(model, batches)."

    def __init__(self, layer: Any) -> None:
        self.layer, self.path = layer, layer.quant_path
        self.initializing = layer.quant_initializing

    def read(self, collection: str, name: str) -> Any:
        value = getattr(self.layer, name, None)
        return value.get_value() if isinstance(value, nnx.Variable) else value

    def write(self, collection: str, name: str, value: Array) -> None:
        getattr(self.layer, name).set_value(value)

    def mutable(self, collection: str) -> bool:
        return is_calibrating() or not self.layer.use_running_average

    def key(self) -> Array | None:
        try:
            return None if self.layer.quant_rngs is None else self.layer.quant_rngs()
        except errors.TraceContextError:
            # A transform closes over the model. That is fine if only gradients need a key.
            roles = (getattr(self.layer.quant_options.config, name) for name in FORWARD_ROLES)
            if any(isinstance(role, Quantizer) and role.random for role in roles):
                raise
            return None
