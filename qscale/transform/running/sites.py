"""Sites: the places where the rewritten program quantizes, and who may watch them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qscale.numerics.groups import Axes
from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.scales import State
from qscale.ops.bilinear import Bilinear
from qscale.ops.quantize import initial_state
from qscale.transform import stored, tallies
from qscale.transform.actions import Settings
from qscale.transform.running.tracked import Tracked
from qscale.transform.tallies import Tallies

Result = tuple[Array, Tallies]
"""A site's output, and its tallies by name."""

PROBE = 0
"""The key of a site's own probe, in the probes at its place."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Site:
    """One product, lookup or rounding as it runs, for one layer or expert.

    Attributes:
        settings: How it quantizes.
        op: The product's function. None for the others.
        role: The kernel's role, or None if another site has quantized it.
        axes: The kernel's axes that one scale spans.
        x: The activation, for a product.
        kernel: The kernel, table or bias.
        mask: Where the kernel may be other than zero.
        group_sizes: A ragged product's.
        scales: The stored scales in use, by role.
        key: The site's own random key.
    """

    settings: Settings = jax.tree.static()
    op: Bilinear | None = jax.tree.static(default=None)
    role: str | None = jax.tree.static(default="weight")
    axes: Axes = jax.tree.static()
    x: Array | None = None
    kernel: Array | QArray
    mask: Array | None = None
    group_sizes: Array | None = None
    scales: dict[str, State] = dataclasses.field(default_factory=dict)
    key: Array | None = None


@dataclasses.dataclass(frozen=True)
class Observer:
    """What a run measures. This one measures nothing.

    Attributes:
        updates_scales: Whether it measures what running scales need for their update.
        opens_jits: Whether it runs a jitted body equation by equation, so that equal layers in it
            are compiled once.
    """

    updates_scales: bool = False
    opens_jits: bool = False

    @property
    def is_active(self) -> bool:
        """Whether it may give any tally."""
        return self != Observer()

    def watch(self, site: Site, output: Array | None, probe: Any) -> tuple[Any, Tallies]:
        """Sees a site, and gives its output and tallies by name.

        `output` is None for a rounding. The cotangent of `probe` is a way out of the backward pass.
        """
        return output, {}

    def watch_mask(self, mask: Array) -> Tallies:
        """Sees a kernel's mask."""
        return {}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What every body of a rewritten program gets besides its inputs.

    Attributes:
        observer: What to measure.
        key: The model's random key.
        salt: A uint32 that tells this run of the body from all others. None if nothing is random.
        probes: The observer's inputs for the sites in here, nested as tallies are.
    """

    observer: Observer = jax.tree.static()
    key: Array | None = None
    salt: Any = None
    probes: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def within(self, part: int) -> "Context":
        """The context at one part of a place."""
        if self.salt is None and not self.probes:
            return self
        return dataclasses.replace(self.salted(part % 2**32), probes=self.probes.get(part, {}))

    def salted(self, number: Any) -> "Context":
        """The context of one step of a loop, or of one device."""
        if self.salt is None:
            return self
        # It stays a NumPy scalar, and out of the jaxpr, until a loop's counter comes into it.
        number = np.uint32(number) if isinstance(number, int) else number.astype(jnp.uint32)
        with np.errstate(over="ignore"):
            salt = self.salt * np.uint32(_GOLDEN) + number + np.uint32(1)
        return dataclasses.replace(self, salt=salt)

    def site_key(self, own: Array | None = None, axis_name: Any = None) -> Array | None:
        """The key of the site that this is the context of. A layer's `own` replaces the model's."""
        key = self.key if own is None else own
        if key is None:
            return None
        salted = self if axis_name is None else self.salted(lax.axis_index(axis_name))
        return jax.random.fold_in(key, salted.salt)


_GOLDEN = 0x9E3779B1  # 2³² over the golden ratio, which spreads small numbers widely.


def with_key(kernel: Tracked, settings: Settings, context: Context) -> Tracked:
    """The kernel with the random key of its site, if that needs one."""
    needed = settings.config.random
    return kernel.replace(key=context.site_key(kernel.key, settings.axis_name) if needed else None)


def with_scales(site: Site, kernel: Tracked, observer: Observer) -> tuple[Site, Tallies]:
    """The site with the stored scales that it uses, and what it has measured for them."""
    tensors: dict[str | None, Any] = {"act": site.x, site.role: site.kernel}
    scales, found = {}, {}
    for name, role in stored.stored_roles(site.settings.config).items():
        x = tensors.get(name)
        if x is None or isinstance(x, QArray):
            continue
        axes = () if name == "act" else site.axes
        slots, given = _slots(kernel, name, role, x, axes), kernel.scales.get(name)
        if given:
            scales[name] = {entry: values[slots] for entry, values in given.items()}
        if given and not (observer.updates_scales and stored.is_running(role)):
            continue
        one_for_all = role.replace(granularity="tensor") if slots.size == 1 else role
        measured = initial_state(x, one_for_all, axis=axes)
        scales.setdefault(name, measured)
        count = dict(kernel.counts)[name]
        found[name] = stored.tally_scale(role, x, measured, slots, count, name)
    if site.settings.axis_name is not None:
        found = tallies.pool_devices(found, site.settings.axis_name)
    return dataclasses.replace(site, scales=scales), {"scales": found} if found else {}


def _slots(kernel: Tracked, name: str, role: Quantizer, x: Array, axes: Axes) -> Array:
    """The index of each of the scales that a tensor needs."""
    slots = kernel.companions[name][..., 0]
    if slots.size == 1:
        return slots.reshape(())
    if name == "act" or role.granularity == "tensor" or any(slots.shape[a] != 1 for a in axes):
        raise ValueError(
            f"The stored scales for {name}={role} vary within one product. Run qscale.calibrate "
            "again."
        )
    return jnp.broadcast_to(slots, [1 if a in axes else n for a, n in enumerate(x.shape)])
