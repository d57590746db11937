"""JAX's bilinear functions, described for the quantized product."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics.groups import Axes
from qscale.ops.bilinear import Bilinear, Labels, Shape, Tensor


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

    dimension_numbers: tuple[tuple[Axes, Axes], tuple[Axes, Axes]]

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
    """`lax.conv_general_dilated`, with its padding as numbers."""

    strides: Shape
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: Shape
    rhs_dilation: Shape
    feature_groups: int
    batch_groups: int

    @property
    def is_plain(self) -> bool:
        """Whether it has Flax's layout, and neither groups nor a dilated input."""
        ones = {self.feature_groups, self.batch_groups, *self.lhs_dilation} == {1}
        return ones and self.numbers == channels_last(len(self.strides))

    def __call__(self, lhs: Array, rhs: Array, out_dtype: Any = None) -> Array:
        windows = self.strides, self.padding, self.lhs_dilation, self.rhs_dilation, self.numbers
        groups = self.feature_groups, self.batch_groups
        return lax.conv_general_dilated(lhs, rhs, *windows, *groups, **self.options(out_dtype))


def channels_last(rank: int) -> lax.ConvDimensionNumbers:
    """Flax's layout for `rank` spatial axes: inputs [batch, ..., in], kernels [..., in, out]."""
    image = (0, rank + 1, *range(1, rank + 1))
    return lax.ConvDimensionNumbers(image, (rank + 1, rank, *range(rank)), image)
