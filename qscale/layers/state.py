"""A layer's stored scales: where they live, and how they start and change.

The entry `step` of the role `act` is the variable `act_step`, beside the layer's others in the
rule's collection.
"""

import abc
import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics.groups import Axes
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.scales import State
from qscale.numerics.stored_scales import Ema, StoredRule
from qscale.ops.quantize import initial_state

COLLECTION = "quant"
TALLY = "_calibrated"
"""The suffix of the variables in `COLLECTION` that count elements while calibrating."""

_UNDER_SCAN = f"Under nn.scan or nn.vmap, also list {COLLECTION!r} in variable_axes."

_calibrating = jax.make_user_context(False)


@contextlib.contextmanager
def calibrating(active: bool = True) -> Iterator[None]:
    """Makes the layers inside pool what they see into their stored scales, starting afresh.

    The caller deletes the `TALLY` variables at the end.
    """
    with _calibrating(active):
        yield


def is_calibrating() -> bool:
    """Whether this call is inside `calibrating`."""
    return _calibrating.value


class Host(abc.ABC):
    """What a framework gives a layer."""

    path: tuple[str, ...]
    initializing: bool
    how_to_calibrate = (
        "Make it with qscale.calibrate(model, variables, batches), and apply the model to all "
        f"that it returns. {_UNDER_SCAN}"
    )

    @abc.abstractmethod
    def read(self, collection: str, name: str) -> Array | None:
        """A variable of the layer, if it exists."""

    @abc.abstractmethod
    def write(self, collection: str, name: str, value: Array) -> None:
        """Sets a variable of the layer, or makes it."""

    @abc.abstractmethod
    def mutable(self, collection: str) -> bool:
        """Whether this call may change a collection."""

    @abc.abstractmethod
    def key(self) -> Array | None:
        """A new key from the "quant" stream, if there is one."""

    @property
    def on_devices(self) -> bool:
        """Whether the call is a real one, in which the layer's `axis_name` is bound."""
        return not self.initializing and not _calibrating.value


def _calibrate(host: Host, role: str, quantizer: Quantizer, new: State, size: int) -> State:
    rule: Any = quantizer.rule
    if not host.mutable(COLLECTION) or not host.mutable(rule.collection):
        raise ValueError(
            f"calibrate cannot write the scale of /{'/'.join(host.path)}. {_UNDER_SCAN}"
        )
    seen = host.read(COLLECTION, role + TALLY)
    state = dict(new)
    for name, value in new.items():
        if seen is not None:
            old: Any = host.read(rule.collection, f"{role}_{name}")
            if rule.pools_by_max(quantizer.grid):
                pooled = jnp.maximum(old, value)
            else:
                pooled = old + (value - old) * (size / jnp.maximum(seen + size, 1))
            state[name] = rule.unless_diverged(old, value, pooled)
        host.write(rule.collection, f"{role}_{name}", state[name])
    host.write(COLLECTION, role + TALLY, jnp.float32(size) + (0 if seen is None else seen))
    return state


def stored_scale(
    host: Host, role: str, quantizer: Quantizer, x: Array, axes: Axes, axis_name: Any
) -> State:
    """The state that this call uses for `x`. It updates the stored one if that is due."""
    rule = quantizer.rule
    assert isinstance(rule, StoredRule) and rule.collection
    if _calibrating.value:
        return _calibrate(
            host, role, quantizer, initial_state(x, quantizer, axis=axes), jnp.size(x)
        )
    state: Any = {n: host.read(rule.collection, f"{role}_{n}") for n in rule.names(quantizer.grid)}
    if any(value is None for value in state.values()):
        if host.initializing:
            return initial_state(x, quantizer, axis=axes)
        raise ValueError(
            f"The layer at /{'/'.join(host.path)} has no stored scale for {role}={quantizer} in "
            f"{rule.collection!r}. {host.how_to_calibrate}"
        )
    if isinstance(rule, Ema) and host.mutable(rule.collection):
        for name, new in initial_state(x, quantizer, axis=axes).items():
            if axis_name is not None:
                # As ∞, a NaN on one device makes all of them skip the update.
                new = jnp.where(jnp.isnan(new), jnp.inf, new)
                new = (lax.pmax if rule.pools_by_max(quantizer.grid) else lax.pmean)(new, axis_name)
            host.write(rule.collection, f"{role}_{name}", rule.update(state[name], new))
    return state
