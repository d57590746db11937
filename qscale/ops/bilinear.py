"""What the quantized product needs to know of a bilinear function."""

import abc
import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics.groups import Axes, Shape
from qscale.ops.sharding import vary_like

Labels = tuple[Hashable, ...]
Target = Literal["out", "lhs", "rhs"]

EXPERT = "expert"
"""The label of a kernel's axis of experts. Each row picks one, so no product sums over it."""


class Tensor(NamedTuple):
    """An operand or the result. As in an einsum, axes that share an index share a label."""

    shape: Shape
    labels: Labels

    def axes_missing_from(self, other: "Tensor") -> Axes:
        """The axes that a product contracts on its way to `other`."""
        kept = (*other.labels, EXPERT)
        return tuple(a for a, label in enumerate(self.labels) if label not in kept)

    def carry(self, factor: Array, to: "Tensor") -> Array | None:
        """`factor`, which broadcasts against this tensor, laid along the axes of `to`.

        None if it varies along an axis that `to` lacks.
        """
        varying = [(label, n) for label, n in zip(self.labels, factor.shape) if n != 1]
        axes = list(zip(to.labels, to.shape))
        if len(set(varying)) < len(varying) or not set(varying) <= set(axes):
            return None
        places = [axes.index(axis) for axis in varying]
        factor = factor.reshape([n for _, n in varying])
        factor = lax.transpose(factor, sorted(range(len(places)), key=places.__getitem__))
        return factor.reshape([n if a in places else 1 for a, n in enumerate(to.shape)])


class Bilinear(abc.ABC):
    """A function that is linear in each of two operands. Subclasses are frozen dataclasses."""

    precision: Any = None

    @abc.abstractmethod
    def __call__(self, lhs: Array, rhs: Array, out_dtype: Any = None) -> Array:
        """The float product. `out_dtype` replaces the function's `preferred_element_type`."""

    @abc.abstractmethod
    def labels(self, lhs: Shape, rhs: Shape) -> tuple[Labels, Labels, Labels]:
        """The labels of both operands and of the result, given the operands' shapes."""

    def row_axes(self, lhs: Tensor, out: Tensor) -> Axes:
        """The axes that one scale of the activation spans."""
        return lhs.axes_missing_from(out)

    def feature_axes(self, tensor: Tensor, contracted: Axes) -> Axes:
        """Those of an activation's or cotangent's `contracted` axes that its blocks run along."""
        return contracted

    def abstractly(self) -> "Bilinear":
        """The same function, free of anything that ties it to a mesh."""
        return self

    def given(self, group_sizes: Array | None) -> "Bilinear":
        """The function for these numbers of rows for each expert, if it has experts.

        They are traced, so they travel beside the function and join it only to multiply.
        """
        return self

    def carry(self, factor: Array, tensor: Tensor, to: Tensor) -> Array | None:
        """`factor`, which broadcasts against `tensor`, laid along `to`, or None if it cannot be."""
        return tensor.carry(factor, to)


@dataclasses.dataclass(frozen=True)
class Pass:
    """One of the three products of a bilinear function, named for what it gives.

    Its operands `a` and `b` are (lhs, rhs) for "out", and (cotangent, the other operand) else.
    """

    op: Bilinear
    lhs: Tensor
    rhs: Tensor
    out: Tensor
    target: Target = "out"

    @classmethod
    def forward(cls, op: Bilinear, lhs: Shape, rhs: Shape, out: Shape) -> "Pass":
        """The forward product, given the three shapes."""
        left, right, result = map(Tensor, (lhs, rhs, out), op.labels(lhs, rhs))
        return cls(op, left, right, result)

    def to(self, target: Target) -> "Pass":
        """Another product of the same function."""
        return dataclasses.replace(self, target=target)

    @property
    def a(self) -> Tensor:
        """The first operand."""
        return self.lhs if self.target == "out" else self.out

    @property
    def b(self) -> Tensor:
        """The second operand."""
        return self.lhs if self.target == "rhs" else self.rhs

    @property
    def result(self) -> Tensor:
        """What the product gives."""
        return getattr(self, self.target)

    @functools.cached_property
    def is_dot(self) -> bool:
        """Whether a single `dot_general` computes it: each label is in two or three tensors."""
        tensors = [list(zip(t.labels, t.shape)) for t in (self.lhs, self.rhs, self.out)]
        axes = [axis for tensor in tensors for axis in tensor]
        return all(len(set(t)) == len(t) for t in tensors) and all(axes.count(a) > 1 for a in axes)

    @property
    def is_matmul(self) -> bool:
        """Whether the function is [rows..., summed...] times [summed..., columns...]."""
        rows = len(self.lhs.labels) - len(self.lhs.axes_missing_from(self.out))
        summed = self.lhs.labels[rows:]
        columns = self.rhs.labels[len(summed) :]
        in_order = self.rhs.labels[: len(summed)] == summed
        return self.is_dot and in_order and self.out.labels == self.lhs.labels[:rows] + columns

    def __call__(self, a: Array, b: Array, out_dtype: Any = None) -> Array:
        """The float product, by the function itself or by JAX's transposition of it."""
        if self.target == "out":
            return self.op(a, b, out_dtype)
        zeros = vary_like(jnp.zeros(self.result.shape, b.dtype), a, b)
        if self.target == "lhs":
            return jax.linear_transpose(lambda x: self.op(x, b, a.dtype), zeros)(a)[0]
        return jax.linear_transpose(lambda w: self.op(b, w, a.dtype), zeros)(a)[0]

    def dot(self, a: Array, b: Array, out_dtype: Any, precision: Any = None) -> Array:
        """The product where `is_dot`, accumulated in `out_dtype`, of operands of any dtypes."""
        left, right, result = self.a.labels, self.b.labels, self.result.labels
        batch = [label for label in left if label in right and label in result]
        summed = [label for label in left if label not in result]
        numbers = tuple(
            (tuple(map(left.index, labels)), tuple(map(right.index, labels)))
            for labels in (summed, batch)
        )
        product = lax.dot_general(a, b, numbers, precision, out_dtype)  # type: ignore[arg-type]
        order = batch + [label for label in left + right if label not in batch + summed]
        return lax.transpose(product, [order.index(label) for label in result])
