"""`quantize_model`."""

from collections.abc import Mapping
from typing import Any, TypeVar

from qscale.model.linen import quantize_linen
from qscale.model.program import is_nnx
from qscale.model.rules import Rules
from qscale.ops.config import ConfigLike

M = TypeVar("M")


def quantize_model(
    model: M,
    config: ConfigLike,
    *,
    overrides: Mapping[str, ConfigLike] | None = None,
    axis_name: Any = None,
    implementation: str = "auto",
    rngs: Any = None,
) -> M:
    """A copy of a Linen or NNX model whose layers are quantized. Its variables are the original's.

    Args:
        model: The model. It stays as it is.
        config: For every layer that has a quantized twin, but for embedding tables. It replaces
            the config of layers that are qscale's already.
        overrides: Configs by glob pattern over "/"-joined module paths, such as `{"head": None}`.
            `*` crosses "/", a pattern covers the modules below it, and the first match counts.
            A pattern that matches nothing is an error: for Linen, in `init` and `apply`.
        axis_name: The devices' axis under `pmap` or `shard_map`.
        implementation: "auto", "xla", "pallas" or "interpret".
        rngs: For NNX, the `nnx.Rngs` that seeds stochastic rounding and noise. By default, seed 0.
    """
    rules = Rules.make(config, overrides, implementation, axis_name)
    if is_nnx(model):
        from qscale.model.nnx import quantize_nnx

        return quantize_nnx(model, rules, rngs)
    if rngs is not None:
        raise ValueError("rngs is for NNX. Give a Linen model apply(..., rngs={'quant': key}).")
    return quantize_linen(model, rules)  # type: ignore[arg-type, return-value]
