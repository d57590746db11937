"""Ops that read by index. An index out of range gives NaN."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from qscale.numerics.qarray import QArray
from qscale.ops.config import ConfigLike, QuantConfig, as_config
from qscale.ops.product import Scales
from qscale.ops.quantize import as_float
from qscale.ops.sharding import on_auto_axes
from qscale.transform.adapters.functions import QuantizedFunction
from qscale.transform.rules import Rules
from qscale.transform.trees import Calibrated
from qscale.unit.factors import mean_over, scaling


def as_ids(name: str, ids: ArrayLike) -> Array:
    """Integers as int32 or wider, so that a narrow dtype can be compared with any table's size."""
    ids = jnp.asarray(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got {ids.dtype} of shape {ids.shape}.")
    return ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids


def check_one_per_row(name: str, x: Array, tables: Array) -> None:
    """Raises unless `x` has one entry for each row of `tables`."""
    if not tables.ndim or x.shape != tables.shape[:-1]:
        raise ValueError(
            f"{name} must have shape {tables.shape[:-1]}, with one entry for each row of an array "
            f"of shape {tables.shape}, got shape {x.shape}."
        )


def at_index(row: Array, index: Array) -> Any:
    """`row.at[index]`, with a negative index out of range: -100 and -1 are common pad labels."""
    return row.at[jnp.where(index < 0, row.size, index)]


@jax.jit
def batched_gather(tables: ArrayLike, indices: ArrayLike) -> Array:
    """One entry of the last axis for each row: `[..., V]` and `[...]` give `[...]`."""
    tables, indices = as_float(tables), as_ids("indices", indices)
    check_one_per_row("indices", indices, tables)
    gather = jnp.vectorize(
        lambda row, index: at_index(row, index).get(mode="fill"), signature="(v),()->()"
    )
    return on_auto_axes(gather, lambda: indices, tables, indices)


@functools.partial(jax.jit, static_argnums=2)
def _look_up(table: Array, ids: Array, dtype: Any) -> Array:
    # Rows come out in float32, so that a frequent id's gradients are summed in float32.
    wide = table.dtype if table.dtype.itemsize > 4 else jnp.float32
    take = lambda table, ids: jnp.take(table.astype(wide), ids, axis=0)
    rows = on_auto_axes(take, lambda: ids[..., None], table, ids)
    return scaling(backward=len(table) * mean_over(ids.size))(rows).astype(dtype)


@functools.lru_cache(maxsize=64)
def _quantized(config: QuantConfig, implementation: str) -> QuantizedFunction:
    look_up = lambda params, ids, dtype: _look_up(params["embedding"], ids, dtype)
    return QuantizedFunction(look_up, Rules.make(config, None, implementation, is_layer=True))


def embedding(
    ids: ArrayLike,
    table: ArrayLike | QArray,
    *,
    dtype: Any = None,
    config: ConfigLike = None,
    key: Array | None = None,
    implementation: str = "auto",
    scales: Scales | None = None,
) -> Array:
    """The rows `table[ids]` of a `[V, features]` table, whose gradient is scaled by V / ids.size.

    The result has `dtype`, by default the table's. Of `config`, only `weight` applies. As in
    `nn.Embed`, a negative id counts from the end.
    """
    ids = as_ids("ids", ids)
    table = table.astype(table.lookup_dtype) if isinstance(table, QArray) else as_float(table)
    if table.ndim != 2:
        raise ValueError(f"table must have rank 2, [ids, features], got shape {table.shape}.")
    dtype, config = jnp.dtype(dtype or table.dtype), as_config(config)
    if config.empty and not isinstance(table, QArray):
        return _look_up(table, ids, dtype)
    state = (scales or {}).get("weight", {})
    stored = Calibrated(table, {f"weight_{entry}": x for entry, x in state.items()})
    return _quantized(config, implementation)({"embedding": stored}, ids, dtype, quant_key=key)
