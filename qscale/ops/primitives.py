"""JAX's bilinear functions, described for the quantized product."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics.groups import Axes, Shape, is_known
from qscale.ops.bilinear import EXPERT, Bilinear, Labels, Tensor
from qscale.ops.sharding import explicit_mesh, vary_like

DotNumbers = tuple[tuple[Axes, Axes], tuple[Axes, Axes]]
"""The contracted axes of both operands, then their batch axes."""


def dot_numbers(numbers: lax.DotDimensionNumbers) -> DotNumbers:
    """`lax.dot_general`'s dimension numbers, in a form that can be hashed."""

    def as_axes(pair: Any) -> tuple[Axes, Axes]:
        lhs, rhs = pair
        return tuple(map(int, lhs)), tuple(map(int, rhs))

    summed, batch = numbers
    return as_axes(summed), as_axes(batch)


def resolve_precision(precision: Any) -> Any:
    """`precision` in a form that can be hashed, or else `jax.default_matmul_precision`'s.

    That is read now, as JAX does: the backward pass may be traced outside its context.
    """
    if precision is None:
        return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return tuple(precision) if isinstance(precision, list) else precision


def is_default_precision(precision: Any) -> bool:
    """Whether a resolved precision is one of JAX's ways to ask for the fastest arithmetic."""
    if isinstance(precision, tuple):
        return all(map(is_default_precision, precision))
    names = None, "default", "fastest", "bfloat16"
    return precision in (*names, lax.Precision.DEFAULT, lax.DotAlgorithmPreset.DEFAULT)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _JaxOp(Bilinear):
    precision: Any = None
    preferred_element_type: Any = None
    out_sharding: Any = None

    def options(self, out_dtype: Any) -> dict[str, Any]:
        return {
            "precision": self.precision,
            "preferred_element_type": out_dtype or self.preferred_element_type,
            "out_sharding": self.out_sharding,
        }

    def abstractly(self) -> Bilinear:
        return dataclasses.replace(self, out_sharding=None)


@dataclasses.dataclass(frozen=True)
class Dot(_JaxOp):
    """`lax.dot_general`."""

    dimension_numbers: DotNumbers

    def __call__(self, lhs: Array, rhs: Array, out_dtype: Any = None) -> Array:
        return lax.dot_general(lhs, rhs, self.dimension_numbers, **self.options(out_dtype))

    def labels(self, lhs: Shape, rhs: Shape) -> tuple[Labels, Labels, Labels]:
        (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = self.dimension_numbers
        shared = dict(zip(rhs_summed + rhs_batch, lhs_summed + lhs_batch))
        left = tuple(range(len(lhs)))
        right = tuple(shared.get(a, len(lhs) + a) for a in range(len(rhs)))
        free = (label for label in left + right if label not in shared.values())
        return left, right, (*lhs_batch, *free)


@dataclasses.dataclass(frozen=True)
class RaggedDot(_JaxOp):
    """`lax.ragged_dot_general`, where each run of the activation's rows has its own kernel.

    Attributes:
        dimension_numbers: The contracted and batch axes.
        ragged_axis: The activation's axis of rows.
        expert_axis: The kernel's axis of experts.
        group_sizes: [outer axes..., experts] or [experts]. Only `given` sets them.
    """

    dimension_numbers: DotNumbers
    ragged_axis: int
    expert_axis: int
    group_sizes: Any = dataclasses.field(default=None, repr=False)

    def given(self, group_sizes: Array | None) -> "RaggedDot":
        return dataclasses.replace(self, group_sizes=group_sizes)

    def __call__(self, lhs: Array, rhs: Array, out_dtype: Any = None) -> Array:
        numbers = lax.RaggedDotDimensionNumbers(
            self.dimension_numbers, [self.ragged_axis], [self.expert_axis]
        )
        operands = vary_like((lhs, rhs, self.group_sizes))
        options = self.options(out_dtype)
        if self.out_sharding is None and (mesh := explicit_mesh(operands)):
            options["out_sharding"] = jax.NamedSharding(mesh, jax.P())  # JAX infers none.
        return lax.ragged_dot_general(*operands, numbers, **options)

    def labels(self, lhs: Shape, rhs: Shape) -> tuple[Labels, Labels, Labels]:
        left, right, out = Dot(self.dimension_numbers).labels(lhs, rhs)
        expert = right[self.expert_axis]
        right = tuple(EXPERT if label == expert else label for label in right)
        return left, right, tuple(label for label in out if label != expert)

    def expert_of_rows(self, tensor: Tensor) -> Array:
        """Each row's expert, laid along the activation or the result.

        A row past the last group has the number of experts.
        """
        (summed, _), (batch, _) = self.dimension_numbers
        # The activation's axes are their own labels.
        outer = [*batch, *(a for a in range(self.ragged_axis) if a not in summed + batch)]
        labels = (*(outer if self.group_sizes.ndim > 1 else ()), self.ragged_axis)
        ends = jnp.cumsum(self.group_sizes, -1, jnp.int32)[..., None]
        count = tensor.shape[tensor.labels.index(self.ragged_axis)]
        rows = lax.broadcasted_iota(jnp.int32, (*ends.shape[:-1], count), ends.ndim - 1)
        experts = (rows >= ends).sum(-2, jnp.int32)
        laid = Tensor(experts.shape, labels).carry(experts, tensor)
        assert laid is not None
        return laid

    def carry(self, factor: Array, tensor: Tensor, to: Tensor) -> Array | None:
        if EXPERT not in tensor.labels or EXPERT in to.labels:
            return tensor.carry(factor, to)
        count = tensor.shape[self.expert_axis]
        by_expert = tensor.carry(factor, Tensor((count, *to.shape), (EXPERT, *to.labels)))
        if by_expert is None or count == 0:
            return None
        if len(by_expert) == 1:
            return by_expert[0]
        return jnp.take_along_axis(by_expert, self.expert_of_rows(to)[None], 0, mode="clip")[0]


@dataclasses.dataclass(frozen=True)
class Swapped(Bilinear):
    """`op` with its operands exchanged, for a kernel that is its left one. The result is `op`'s."""

    op: Bilinear

    def __post_init__(self) -> None:
        precision = self.op.precision
        is_pair = type(precision) is tuple  # A `lax.DotAlgorithm` is a named tuple.
        object.__setattr__(self, "precision", precision[::-1] if is_pair else precision)

    def __call__(self, lhs: Array, rhs: Array, out_dtype: Any = None) -> Array:
        return self.op(rhs, lhs, out_dtype)

    def labels(self, lhs: Shape, rhs: Shape) -> tuple[Labels, Labels, Labels]:
        right, left, out = self.op.labels(rhs, lhs)
        return left, right, out

    def feature_axes(self, tensor: Tensor, contracted: Axes) -> Axes:
        return self.op.feature_axes(tensor, contracted)

    def abstractly(self) -> Bilinear:
        return Swapped(self.op.abstractly())


@dataclasses.dataclass(frozen=True)
class Einsum(_JaxOp):
    """`jnp.einsum` of two operands, with one letter for each axis and no ellipsis."""

    lhs: str
    rhs: str
    out: str

    def __call__(self, lhs: Array, rhs: Array, out_dtype: Any = None) -> Array:
        return jnp.einsum(f"{self.lhs},{self.rhs}->{self.out}", lhs, rhs, **self.options(out_dtype))

    def labels(self, lhs: Shape, rhs: Shape) -> tuple[Labels, Labels, Labels]:
        return tuple(self.lhs), tuple(self.rhs), tuple(self.out)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convolution(Bilinear):
    """Any kind of convolution.

    Attributes:
        numbers: Where the batch, feature and spatial axes are.
        by_position: Whether each position of the input has its own scale, as causality needs.
    """

    numbers: lax.ConvDimensionNumbers
    by_position: bool

    def labels(self, lhs: Shape, rhs: Shape) -> tuple[Labels, Labels, Labels]:
        def label(spec: Any, first: str, second: str, name: str) -> Labels:
            names = [first, second, *(f"{name} {i}" for i in range(len(spec) - 2))]
            return tuple(names[spec.index(a)] for a in range(len(spec)))

        return (
            label(self.numbers.lhs_spec, "batch", "in", "position"),
            label(self.numbers.rhs_spec, "out", "in", "tap"),
            label(self.numbers.out_spec, "batch", "out", "place"),
        )

    def row_axes(self, lhs: Tensor, out: Tensor) -> Axes:
        return (self.numbers.lhs_spec[1],) if self.by_position else super().row_axes(lhs, out)

    def feature_axes(self, tensor: Tensor, contracted: Axes) -> Axes:
        features = tuple(a for a in contracted if tensor.labels[a] in ("in", "out"))
        return features if features and "batch" in tensor.labels else contracted


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conv(Convolution, _JaxOp):
    """`lax.conv_general_dilated`, with its padding as numbers.

    If it `is_pointwise`, its window is one position, whose scale can be applied to the result.
    """

    strides: Shape
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: Shape
    rhs_dilation: Shape
    feature_groups: int
    batch_groups: int
    is_pointwise: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether it has Flax's layout, and neither groups nor a dilated input."""
        ones = {self.feature_groups, self.batch_groups, *self.lhs_dilation} == {1}
        return ones and self.numbers == channels_last(len(self.strides))

    @property
    def has_known_padding(self) -> bool:
        """Whether no padding depends on a symbolic size."""
        return all(is_known(*pair) for pair in self.padding)

    def __call__(self, lhs: Array, rhs: Array, out_dtype: Any = None) -> Array:
        padding, dilation = self.padding, self.lhs_dilation
        if not self.has_known_padding:  # JAX takes symbolic padding only by a name, as "SAME".
            lhs = self._padded(lhs, self.numbers.lhs_spec[2:])
            padding, dilation = ((0, 0),) * len(padding), (1,) * len(dilation)
        windows = self.strides, padding, dilation, self.rhs_dilation, self.numbers
        groups = self.feature_groups, self.batch_groups
        return lax.conv_general_dilated(lhs, rhs, *windows, *groups, **self.options(out_dtype))

    def carry(self, factor: Array, tensor: Tensor, to: Tensor) -> Array | None:
        left, _, out = self.labels(tensor.shape, to.shape)
        if not self.is_pointwise or (tensor.labels, to.labels) != (left, out):
            return tensor.carry(factor, to)
        positions, places = self.numbers.lhs_spec[2:], self.numbers.out_spec[2:]
        varying = [axis for axis in positions if factor.shape[axis] != 1]
        labels, strides = list(left), [1] * factor.ndim
        for axis, place, stride in zip(positions, places, self.strides):
            labels[axis], strides[axis] = out[place], stride
        # A place that sees only padding has scale 0, as any group of zeros does.
        padded = self._padded(factor, varying)
        by_place = lax.slice(padded, (0,) * factor.ndim, padded.shape, strides)
        return Tensor(by_place.shape, tuple(labels)).carry(by_place, to)

    def _padded(self, x: Array, axes: Sequence[int]) -> Array:
        """`x`, laid out as the input is, with the zeros of padding and dilation along `axes`."""
        edges = [(0, 0, 0)] * x.ndim
        for axis, pair, dilation in zip(self.numbers.lhs_spec[2:], self.padding, self.lhs_dilation):
            if axis in axes:
                edges[axis] = (*pair, dilation - 1)
        return lax.pad(x, vary_like(jnp.zeros((), x.dtype), x), edges)


def channels_last(rank: int) -> lax.ConvDimensionNumbers:
    """Flax's layout for `rank` spatial axes: inputs [batch, ..., in], kernels [..., in, out]."""
    image = (0, rank + 1, *range(1, rank + 1))
    return lax.ConvDimensionNumbers(image, (rank + 1, rank, *range(rank)), image)
