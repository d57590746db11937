"""`summary`: a model's bits, bytes and multiply-adds."""

import dataclasses
import math
import os
from collections.abc import Iterable
from typing import Any

import jax
from jax.extend import source_info_util

from qscale.analysis import tables
from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer
from qscale.ptq.kernels import Kernel, encoder, find_kernels
from qscale.transform.actions import Attend
from qscale.transform.models import open_model
from qscale.transform.programs import PARAMS
from qscale.transform.surveying import uses
from qscale.transform.surveying.origins import Product
from qscale.transform.surveying.survey import Survey
from qscale.transform.surveying.uses import Use


@dataclasses.dataclass(frozen=True)
class FloatProduct:
    """A product of floats.

    Attributes:
        path: The layer, or else the module that holds the layers which its operands come from.
        op: The layer's kind, or else JAX's primitive.
        shapes: The operands' shapes.
        macs: Its multiply-adds, over all the steps of any scan.
        source: The file and line that call it.
    """

    path: str
    op: str
    shapes: tuple[tuple[int, ...], ...]
    macs: int
    source: str


@dataclasses.dataclass(frozen=True)
class Layer:
    """One kernel, as `pack` would store it. Layers that a scan stacks are one, with their sums.

    Attributes:
        path: The parameter's path, less a last part "kernel" or "embedding".
        kind: "dense", "conv", "conv_transpose" or "ragged"; for a table "lookup" and "attend"; and
            "read" for any other use of a parameter that an override quantizes.
        shape: The kernel's shape, with stacked axes first.
        weight: The weight's format, a function's name, or the float dtype.
        act: The same for the input. Empty for a lookup.
        bits: The stored width of one weight.
        code_bytes: The bytes of the weights.
        nbytes: The same, with their scales and zero points.
        macs: Multiply-adds in the forward pass.
        note: Why the kernel is stored in float although it is quantized, if it is.
    """

    path: str
    kind: str
    shape: tuple[int, ...]
    weight: str
    act: str
    bits: int
    code_bytes: int
    nbytes: int
    macs: int
    note: str


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` gives. It prints as tables, and `dataclasses.asdict` makes it plain data.

    Attributes:
        layers: The layers, in the order of their first calls.
        float_products: Every product of which neither operand is quantized.
        other_bytes: The bytes of all variables but the layers' kernels.
        nbytes: The bytes of all variables once packed: a file's size, less its header.
        macs: The multiply-adds of all products.
        unreached: The overrides that cover nothing which these inputs multiply or look up.
    """

    layers: tuple[Layer, ...]
    float_products: tuple[FloatProduct, ...]
    other_bytes: int
    nbytes: int
    macs: int
    unreached: tuple[str, ...] = ()

    def __repr__(self) -> str:
        rows = [
            (
                *(x.path or "/", x.kind, tables.shape_text(x.shape), x.weight, x.act),
                *(f"{number:,}" for number in (x.bits, x.code_bytes, x.nbytes, x.macs)),
            )
            for x in self.layers
        ]
        rest = self.macs - sum(layer.macs for layer in self.layers)
        rows.append(("all else", *[""] * 6, f"{self.other_bytes:,}", f"{rest:,}"))
        rows.append(("total", *[""] * 6, f"{self.nbytes:,}", f"{self.macs:,}"))
        words = "layer", "kind", "kernel", "weight", "act"
        parts = [tables.render(words, ("bits", "code bytes", "bytes", "multiply-adds"), rows)]
        parts += [f"/{x.path} is stored in float: {x.note}." for x in self.layers if x.note]
        products = [
            (
                p.path or "/",
                p.op,
                " · ".join(map(tables.shape_text, p.shapes)),
                os.path.basename(p.source),
                f"{p.macs:,}",
            )
            for p in self.float_products
        ]
        table = tables.render(("module", "op", "operands", "source"), ("multiply-adds",), products)
        parts.append(f"Left in float:\n{table}" if products else "No product is left in float.")
        parts += [f"These inputs do not reach the override {x!r}." for x in self.unreached]
        return "\n\n".join(parts)


def _nbytes(tree: Any) -> int:
    arrays = (x for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _as_stored(kernel: Kernel) -> Any:
    if not kernel.to_pack:
        return kernel.value
    packed = jax.eval_shape(encoder(kernel), kernel.value, kernel.state, None)
    return dataclasses.replace(packed, scale=None) if kernel.has_unit_scale else packed


def _layer(kernel: Kernel) -> Layer:
    stored, first = _as_stored(kernel), kernel.uses[0]
    weight = _listed(tables.role_name(use.role, use.dtype) for use in kernel.uses)
    bits, codes = 8 * first.parameter.aval.dtype.itemsize, stored
    if isinstance(stored, QArray):
        bits, codes = stored.format.bits, stored.codes
        as_configured = isinstance(first.role, Quantizer) and first.role.element == stored.format
        weight = weight if as_configured else stored.format.name
    products = [use for use in kernel.uses if use.product]
    return Layer(
        path=kernel.name,
        kind=_listed(use.kind for use in kernel.uses),
        shape=first.parameter.aval.shape,
        weight=weight,
        act=_listed(tables.role_name(use.config.act, use.act.dtype) for use in products),
        bits=bits,
        code_bytes=_nbytes(codes),
        nbytes=_nbytes(stored),
        macs=sum(use.multiply_adds for use in products),
        note=kernel.obstacle,
    )


def _rounds(use: Use) -> bool:
    roles = (role for role in (use.config.weight, use.config.act) if role is not None)
    return any(not isinstance(role, Quantizer) or role.element.bits < 32 for role in roles)


def _float_products(survey: Survey, packed: set[Any]) -> Iterable[FloatProduct]:
    """Each product in which nothing is rounded. `packed` has the paths of packed kernels."""
    by_product = {use.product: use for use in survey.uses}
    modules: dict[Product | None, list[str]] = {}
    for product in survey.products:
        use, spot = by_product.get(product), product.spot
        op, shapes = spot.equation.primitive.name, (spot.at(0).aval.shape, spot.at(1).aval.shape)
        if use and use.path is not None:
            name, op = uses.layer_name(use.path), use.kind
            modules[product] = name.split("/")[:-1]
        else:
            earlier = [modules[x.latest] for x in product.operands if x.latest in modules]
            modules[product] = list(os.path.commonprefix(earlier))
            name = "/".join(modules[product])
        actions = spot.frame.actions.get(spot.equation_index, ())
        attends = any(isinstance(action, Attend) for action in actions)
        if not attends and not (use and (_rounds(use) or use.path in packed)):
            source = source_info_util.summarize(spot.equation.source_info)
            yield FloatProduct(name, op, shapes, uses.total_multiply_adds(product), source)


def summary(model: Any, /, *arguments: Any, **keywords: Any) -> Summary:
    """Bits, bytes and multiply-adds by layer, and the products left in float. It only traces.

    Args:
        model: A Linen or NNX model or a function, quantized or not.
        *arguments: The variables or parameters, unless the model is NNX's, and then its inputs.
            They may be float, packed, or only shapes: the sizes are always those after `pack`.
        **keywords: For `model.apply`, the function, or the NNX model's call.

    Returns:
        The summary, which prints as tables.
    """
    opened, inputs = open_model(model, arguments, keywords)
    survey = opened.trace(inputs)[0].survey
    kernels = find_kernels(opened, survey)
    layers = tuple(map(_layer, kernels))
    keys = {(PARAMS, *kernel.path) for kernel in kernels}
    other = _nbytes([value for key, value in opened.variables.items() if key not in keys])
    packed = {kernel.path for kernel in kernels if isinstance(kernel.value, QArray)}
    reached = {claim.pattern for use in survey.uses for claim in uses.claims(use.way)}
    unreached = (claim.pattern for claim in survey.claims if claim.pattern not in reached)
    return Summary(
        layers=layers,
        float_products=tuple(_float_products(survey, packed)),
        other_bytes=other,
        nbytes=other + sum(layer.nbytes for layer in layers),
        macs=sum(map(uses.total_multiply_adds, survey.products)),
        unreached=tuple(dict.fromkeys(filter(None, unreached))),
    )
