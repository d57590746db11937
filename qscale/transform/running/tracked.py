"""`Tracked`: a value of the rewritten program that is more than a float array."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from qscale.numerics.groups import Axes
from qscale.numerics.qarray import QArray
from qscale.numerics.scales import State
from qscale.numerics.tangents import first_order_only
from qscale.ops.quantize import quantize_like
from qscale.transform import views
from qscale.transform.views import View

MASK = "mask"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tracked:
    """A packed array, or a kernel with what its product needs.

    Attributes:
        value: The array.
        companions: Arrays that are viewed along with it (see `views`): its mask, and for each role
            with stored scales, the index of each element's scale.
        scales: All the parameter's stored scales, flat, by role. A role that is being calibrated
            has none.
        key: The random key of the layer that claimed it, if that had its own.
        counts: How many stored scales each role has.
        is_parameter: Whether it is a parameter, so that what is joined to it is no write.
        is_rounded: Whether its floats have been quantized already.
    """

    value: Array | QArray
    companions: dict[str, Array] = dataclasses.field(default_factory=dict)
    scales: dict[str, State] = dataclasses.field(default_factory=dict)
    key: Array | None = None
    counts: tuple[tuple[str, int], ...] = jax.tree.static(default=())
    is_parameter: bool = jax.tree.static(default=False)
    is_rounded: bool = jax.tree.static(default=False)

    @property
    def is_packed(self) -> bool:
        """Whether the value is a `QArray`."""
        return isinstance(self.value, QArray)

    def replace(self, **changes: Any) -> "Tracked":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def unpacked(self) -> "Tracked":
        """The same, with floats for its value."""
        return self.replace(value=floats(self), is_rounded=True) if self.is_packed else self

    def viewed(
        self, view: View, indices: Sequence[Array], in_floats: Callable[[Any], Array]
    ) -> "Tracked":
        """A view of it, which stays packed if it leaves the rows whole.

        Args:
            view: The view.
            indices: The other operands of its equation.
            in_floats: The view, as a function of a float array.
        """
        packed = packed_view(self.value, view, indices) if isinstance(self.value, QArray) else None
        source = self.unpacked() if packed is None else self
        value = in_floats(source.value) if packed is None else packed
        if view.move is None:
            return source.computed(value, is_rounded=source.is_rounded)
        companions = {name: view.move(x, indices) for name, x in self.companions.items()}
        return source.replace(value=value, companions=companions)

    def computed(self, value: Any, is_rounded: bool = False) -> "Tracked":
        """A value that has been computed from this one, with the same stored scales."""
        slots = {name: x for name, x in self.companions.items() if name != MASK}
        if value.shape != self.value.shape:  # The plan has given such a kernel one scale a layer.
            ones = (1,) * (value.ndim + 1)
            slots = {name: x.ravel()[0].reshape(ones) for name, x in slots.items()}
        return self.replace(value=value, companions=slots, is_rounded=is_rounded)

    def members(self, axis: int) -> tuple[Any, Callable[[Any], "Tracked"]]:
        """What `scan` or `vmap` slices to go along `axis`, and how a slice becomes a `Tracked`."""
        shape = self.value.shape
        order = (axis, *(a for a in range(len(shape)) if a != axis))
        splits_rows = isinstance(self.value, QArray) and axis in self.value.row_axes
        front = self.unpacked() if splits_rows else self
        if axis:
            front = front.viewed(views.transposed(shape, order), (), lambda x: x.transpose(order))
        value = front.value
        if isinstance(value, QArray) and not value.stack_shape:
            value = value.stacked()
        shared = {name: x[0] for name, x in front.companions.items() if len(x) != shape[axis]}
        varying = {name: x for name, x in front.companions.items() if name not in shared}

        def member(parts: Any) -> Tracked:
            return front.replace(value=parts[0], companions=shared | parts[1])

        return (value, varying), member


def packed_view(packed: QArray, view: View, indices: Sequence[Array]) -> QArray | None:
    """A view of the codes and scales, if it leaves each row whole and in order."""
    rows = packed.row_axes
    axes = view.targets(rows)
    if view.move is None or not view.keeps_rows(rows, axes) or not view.keeps_order(rows):
        return None
    if view.changes_nothing:
        return packed
    one_for_each_row = [1 if axis in axes else size for axis, size in enumerate(view.after)]
    moved = {}
    for name, part in packed.rows().items():
        part = view.move(part, indices)
        is_shared = name != "codes" and packed.groups.granularity == "tensor" and part.size == 1
        shape = part.shape if is_shared else (*one_for_each_row, part.shape[-1])
        moved[name] = jnp.broadcast_to(part, shape)
    return packed.with_rows(moved, view.after, axes)


def track(x: Any) -> Tracked:
    """`x` as a `Tracked`, if it is none yet."""
    return x if isinstance(x, Tracked) else Tracked(x)


def tracked_if_packed(x: Any) -> Any:
    """A value from outside, as the rewritten program holds it."""
    return Tracked(x) if isinstance(x, QArray) else x


def bare(x: Any) -> Any:
    """The array or `QArray` of a value."""
    return x.value if isinstance(x, Tracked) else x


def floats(x: Any) -> Any:
    """The values of an array, packed or not."""
    value = bare(x)
    return value.dequantize() if isinstance(value, QArray) else value


def written_as(x: Array, like: QArray, axes: Axes) -> QArray:
    """New rows for `like`. Their gradient would be lost in silence, so taking it is an error."""
    refusal = (
        "No gradient passes through what a model writes into a QArray, such as a KV cache. Train "
        "with a float cache, and attention= to quantize its products."
    )
    return first_order_only(refusal, quantize_like(x, like, axes), x)


def stored_as(x: Any, like: Any) -> Any:
    """`x` in the form of `like`, which for a `QArray` may mean quantizing it."""
    value = bare(x)
    if not isinstance(like, QArray):
        return floats(value)
    if not isinstance(value, QArray) or not is_alike(value, like):
        value = written_as(floats(value), like, like.row_axes)
    return value.stacked(len(like.stack_shape)).astype(like.dtype)


def is_alike(a: QArray, b: QArray) -> bool:
    """Whether two arrays have the same format, rows, blocks and kinds of scale."""

    def kind(x: QArray) -> tuple[Any, ...]:
        dtypes = {name: part.dtype for name, part in x.unboxed().parts.items()}
        return x.format, x.row_axes, x.groups.block, x.groups.granularity == "tensor", dtypes

    return kind(a) == kind(b)
