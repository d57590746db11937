"""Notes: how qscale's layers and functions show in a jaxpr that is about to be rewritten.

While a model is traced for rewriting, nothing in it quantizes. It computes in floats, and passes
each array that it would have quantized through an identity whose parameter says how.
"""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer
from qscale.ops.config import QuantConfig

# A user context is part of every jit cache's key, so the two kinds of trace are never mixed up.
deferring = jax.make_user_context(False)
"""Whether the code that is being traced will be rewritten."""


class Reach(enum.IntEnum):
    """Which uses of a parameter a config applies to."""

    KERNELS = enum.auto()
    TABLES = enum.auto()
    ALL = enum.auto()


@dataclasses.dataclass(frozen=True)
class Claim:
    """A note on a parameter. Its arrays are a dict that may hold a "key", and "scales" by role.

    Attributes:
        config: How to quantize its products. None leaves that to other claims.
        reach: KERNELS for a model's config, TABLES for an override, and ALL for one that names
            the parameter, or for a layer's own kernel.
        implementation: "auto", "xla", "pallas" or "interpret".
        axis_name: The devices' axis.
        attention: The model's quantizer for attention.
        path: The parameter's path, if the claim comes from a model that knows it.
        pattern: The override that the config comes from, if any.
        table: Whether its name says that it is a table.
        adapter: Whether it is a LoRA parameter.
        direct: Whether it comes from a call of a function such as `qscale.dot_general`.
        factors: That call's constants of unit scaling, if it has any.
        mapped: How many leading axes `vmap` has added since the claim was made.
    """

    config: QuantConfig | None = None
    reach: Reach = Reach.KERNELS
    implementation: str = "auto"
    axis_name: Any = None
    attention: Quantizer | None = None
    path: tuple[Any, ...] | None = None
    pattern: str | None = None
    table: bool = False
    adapter: bool = False
    direct: bool = False
    factors: Any = None
    mapped: int = 0


@dataclasses.dataclass(frozen=True)
class Packed:
    """A note on the values of a `QArray`, which is the note's arrays."""


@dataclasses.dataclass(frozen=True)
class Kept:
    """A note on an input of a `jax.checkpoint` that stands for `qscale.checkpoint`."""

    quantizer: Quantizer


Note = Claim | Packed | Kept

note_p = Primitive("qscale_note")


def noted(x: Any, note: Note, arrays: Any = None) -> Array:
    """`x`, with a note and the pytree of arrays that goes with it."""
    leaves, tree = jax.tree.flatten(arrays)
    return note_p.bind(x, *leaves, note=note, tree=tree)


def claimed(x: Any, claim: Claim, key: Array | None, scales: Mapping[str, Any] | None) -> Array:
    """`x` with a claim, and with the random key and the stored scales by role that it may have."""
    arrays = {"key": key, "scales": jax.tree.map(jnp.asarray, dict(scales or {}))}
    return noted(x, claim, {name: part for name, part in arrays.items() if jax.tree.leaves(part)})


def stand_in(packed: QArray, weak: bool = False) -> Array:
    """The floats that a model sees in place of `packed`. The rewrite never computes them.

    Args:
        packed: The array.
        weak: Whether float32 gives way to the dtype of whatever it meets.
    """
    dtype = jnp.dtype(packed.lookup_dtype)
    return noted(_values(packed, dtype, weak and dtype == jnp.float32), Packed(), packed)


@jax.jit(static_argnums=(1, 2))
def _values(packed: QArray, dtype: Any, weak: bool) -> Array:
    values = jax.lax.stop_gradient(packed.astype(dtype).dequantize())
    convert = jax.lax.convert_element_type_p
    return convert.bind(values, new_dtype=dtype, weak_type=weak, sharding=None)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, note: Note, tree: Any) -> Any:
    if isinstance(note, Claim) and note.factors is not None:
        raise TypeError(
            "A quantized model cannot take the gradient of its own unit-scaled products. Quantize "
            "the model first, and differentiate the result."
        )
    return note_p.bind(*primals, note=note, tree=tree), tangents[0]


def _batched(axis: Any, args: Sequence[Any], dims: Sequence[Any], *, note: Note, tree: Any) -> Any:
    """Batched arrays get their axis in front, where stacked scales and `QArray`s have it."""
    if all(dim is None for dim in dims):
        return note_p.bind(*args, note=note, tree=tree), None
    if isinstance(note, Kept):
        return note_p.bind(*args, note=note, tree=tree), dims[0]
    args = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims)]
    mapped = [dim is not None for dim in dims]
    if isinstance(note, Claim) and "key" in jax.tree.unflatten(tree, args[1:]):
        # One product will do all the members, and its one key gives each element its own number.
        args[1], mapped[1] = args[1][0] if mapped[1] else args[1], False
        first = 2
    else:
        first = 1
    if not any(mapped):
        return note_p.bind(*args, note=note, tree=tree), None
    for index in (0, *range(first, len(args))) if any(mapped[first:]) else ():
        if not mapped[index]:
            args[index] = jnp.broadcast_to(args[index], (axis.size, *jnp.shape(args[index])))
    if isinstance(note, Claim):
        note = dataclasses.replace(note, mapped=note.mapped + 1)
    return note_p.bind(*args, note=note, tree=tree), 0


note_p.def_impl(lambda x, *arrays, **params: x)
note_p.def_abstract_eval(lambda x, *arrays, **params: x)
mlir.register_lowering(note_p, lambda context, x, *arrays, **params: [x])
ad.primitive_jvps[note_p] = _jvp
batching.fancy_primitive_batchers[note_p] = _batched
