"""What the quantizing kernel takes and gives, and the same by XLA."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
from jax import Array

from qscale.numerics import encoding
from qscale.numerics.encoding import Encoded, Request
from qscale.numerics.qarray import Coded
from qscale.numerics.random import Seed
from qscale.numerics.scales import Scale, State

_SHORTEST_TRANSPOSED_SIDE = 256  # The product kernel takes no less.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Variant:
    """One way to quantize an array: `encoding.encode`'s arguments, after multiplying by `fold`.

    With `may_transpose`, the kernel offers the codes of 8-bit columns, which are transposed levels.
    """

    fold: Array | None
    state: State
    seed: Seed | None
    request: Request = dataclasses.field(metadata={"static": True})
    may_transpose: bool = dataclasses.field(metadata={"static": True})

    def folded(self, x: Array) -> Array:
        """What is quantized."""
        return x if self.fold is None else x.astype(self.fold.dtype) * self.fold


class Forms(NamedTuple):
    """Every form of a quantized array that a kernel can write. Callers read a few.

    The same record also holds each form's type, or whether it is wanted.
    """

    levels: Any
    scale: Scale
    codes: Any
    mask: Any
    values: Any

    def encoded(self, variant: Variant) -> Encoded:
        """The result in the form that `encoding.encode` gives."""
        groups = variant.request.groups(self.levels.shape)
        format = variant.request.quantizer.element
        coded = Coded(self.levels, self.scale, self.codes, format, groups, self.values.dtype)
        return Encoded(coded, self.mask)


def packs_codes(request: Request, shape: tuple[int, ...]) -> bool:
    """Whether each eight neighbours in memory have codes that make up one word."""
    groups = request.groups(shape)
    last = groups.axes == tuple(range(groups.position, len(shape)))
    return last and groups.length % 8 == 0 and request.quantizer.element.bits in (1, 2, 4)


def transposes_codes(variant: Variant, levels: Array) -> bool:
    """Whether the codes are the transpose of the levels, as a large matrix of whole squares."""
    format, groups = variant.request.quantizer.element, variant.request.groups(levels.shape)
    are_codes = format.bits == 8 and levels.dtype == format.native
    split = len(groups.axes)
    if not (variant.may_transpose and are_codes and groups.axes == tuple(range(split))):
        return False
    sides = math.prod(levels.shape[:split]), math.prod(levels.shape[split:])
    return not groups.block and all(n >= _SHORTEST_TRANSPOSED_SIDE and n % 8 == 0 for n in sides)


def reference(x: Array, variants: list[Variant]) -> list[Forms]:
    """The results by XLA."""

    def result(variant: Variant) -> Forms:
        coded, mask = encoding.encode(
            variant.folded(x), variant.state, variant.seed, variant.request
        )
        has_codes = packs_codes(variant.request, x.shape) or transposes_codes(variant, coded.levels)
        codes = coded.pack().codes if has_codes else None
        return Forms(coded.levels, coded.scale, codes, mask, coded.values())

    return [result(variant) for variant in variants]
