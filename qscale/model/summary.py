"""`summary`: a model's bits, bytes and multiply-adds."""

import dataclasses
import math
import os
from typing import Any

import jax
import jax.numpy as jnp

from qscale.model import tables
from qscale.model.dataflow import Product
from qscale.model.kernels import Kernel, encoder, find_kernels
from qscale.model.program import make_program
from qscale.model.rules import joined
from qscale.model.sites import Call, by_path, trace
from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer
from qscale.ops.config import Role


@dataclasses.dataclass(frozen=True)
class Layer:
    """One kernel, as `pack` would store it. Layers that a scan stacks are one, with their sums.

    Attributes:
        path: The module's path.
        kind: "dense", "conv", "conv_transpose", "einsum", or for a table "lookup" and "attend".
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
        macs: The multiply-adds of the layers and of the other float products.
    """

    layers: tuple[Layer, ...]
    float_products: tuple[Product, ...]
    other_bytes: int
    nbytes: int
    macs: int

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
        return "\n\n".join(parts)


def role_name(role: Role, dtype: Any) -> str:
    """What tables call a role, which an array of `dtype` has."""
    if isinstance(role, Quantizer):
        return role.format
    if role is None:
        return jnp.dtype(dtype).name
    return getattr(getattr(role, "func", role), "__name__", "function")


def _nbytes(tree: Any) -> int:
    arrays = (x for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)


def _macs(call: Call) -> int:
    site = call.site
    x, kernel = site.operands.x, site.operands.kernel
    if site.kind == "lookup":
        return 0
    if site.kind == "conv_transpose":  # Every input meets every tap, and inserted zeros are free.
        return call.repeats * math.prod(x.shape[:-1]) * kernel.size
    return call.repeats * call.outputs * math.prod(kernel.shape[axis] for axis in site.axes)


def _as_stored(kernel: Kernel) -> Any:
    if not kernel.to_pack:
        return kernel.value
    packed = jax.eval_shape(encoder(kernel), kernel.value, kernel.state, None)
    return dataclasses.replace(packed, scale=None) if kernel.has_unit_scale else packed


def _layer(kernel: Kernel) -> Layer:
    site, stored = kernel.site, _as_stored(kernel)
    dtype = site.rounded_to or stored.dtype
    names = (role_name(call.site.config.weight, dtype) for call in kernel.calls)
    weight = ", ".join(dict.fromkeys(names))
    if isinstance(stored, QArray):
        shape, bits, codes = stored.stack_shape + stored.shape, stored.format.bits, stored.codes
        role = site.config.weight
        as_configured = isinstance(role, Quantizer) and role.element == stored.format
        weight = weight if as_configured else stored.format.name
    else:
        shape, bits, codes = stored.shape, 8 * stored.dtype.itemsize, stored
    acts = (
        role_name(s.config.act, s.rounded_to or s.operands.x.dtype)
        for s in (call.site for call in kernel.calls)
        if s.kind != "lookup"
    )
    # A kernel that the model computes takes no space of its own.
    sizes = (0, 0) if kernel.path is None else (_nbytes(codes), _nbytes(stored))
    return Layer(
        joined(site.path),
        ", ".join(dict.fromkeys(call.site.kind for call in kernel.calls)),
        tuple(shape),
        weight,
        ", ".join(dict.fromkeys(acts)),
        bits,
        *sizes,
        macs=sum(map(_macs, kernel.calls)),
        note=kernel.obstacle,
    )


def _is_float(call: Call) -> bool:
    site = call.site
    roles = site.config.weight, site.config.act
    plain = all(r is None or (isinstance(r, Quantizer) and r.element.bits == 32) for r in roles)
    return plain and site.kind != "lookup" and not isinstance(site.stored, QArray)


def _float_product(call: Call) -> Product:
    site = call.site
    shapes = site.operands.x.shape, site.operands.kernel.shape
    return Product(joined(site.path), site.kind, shapes, _macs(call))


def summary(model: Any, /, *arguments: Any, **keywords: Any) -> Summary:
    """Bits, bytes and multiply-adds by layer, and the products left in float. It only traces.

    Call `summary(model, variables, *inputs)` for Linen, and `summary(model, *inputs)` for NNX.
    Further keywords go to `model.apply`, or to the NNX model's call. The variables may be float,
    packed, or only shapes: the sizes are always those after `pack`.
    """
    program = make_program(model, arguments, keywords)
    traced = trace(program)
    kernels = find_kernels(program, traced)
    layers = tuple(map(_layer, kernels))
    paths = {kernel.path for kernel in kernels}
    other = _nbytes([v for path, v in by_path(program.variables).items() if path not in paths])
    return Summary(
        layers,
        (*map(_float_product, filter(_is_float, traced.calls)), *traced.products),
        other,
        other + sum(layer.nbytes for layer in layers),
        sum(item.macs for item in (*layers, *traced.products)),  # type: ignore[attr-defined]
    )
