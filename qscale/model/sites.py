"""Finds the quantized layers of a model by tracing it, without computing anything."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from jax import Array

from qscale.layers.call import Site, listening
from qscale.layers.state import COLLECTION


def apply_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`apply`'s keywords, with a fixed key for stochastic rounding unless the user gave one."""
    rngs = keywords.get("rngs")
    streams = dict(rngs) if isinstance(rngs, Mapping) else {} if rngs is None else {"params": rngs}
    return {**keywords, "rngs": {COLLECTION: jax.random.key(0), **streams}}


def find_sites(model: nn.Module, variables: Any, *inputs: Any, **keywords: Any) -> list[Site]:
    """Every call of a quantized layer, in order, with shapes in place of its arrays.

    The body of an `nn.scan` or `nn.vmap` shows one layer's shapes.
    """
    sites = []

    def listener(site: Site, run: Any) -> Array:
        arrays = site.operands, site.scales, site.key
        operands, scales, key = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(jax.numpy.shape(x), jax.typeof(x).dtype), arrays
        )
        sites.append(dataclasses.replace(site, operands=operands, scales=scales, key=key))
        return run(site.operands)

    keywords = {"mutable": nn.DenyList("params"), **apply_keywords(keywords)}
    with listening(listener):
        jax.eval_shape(lambda variables: model.apply(variables, *inputs, **keywords), variables)
    return sites
