"""The benchmarks' models under Qwix and AQT. A peer that does not import is left out."""

import functools
import importlib
from typing import Any

import flax.linen as nn
import jax

from benchmarks.models import RNGS, Stack


@functools.cache
def _load(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        print(f"Leaving out {name}: {error}")
        return None


def for_training(flax: Stack, conv: bool) -> dict[str, nn.Module]:
    """Each peer's int8 training of a float model, without and with int8 gradients."""
    models = {}
    if qwix := _load("qwix"):
        for name, gradients in ("w8a8", None), ("w8a8g8", "int8"):
            rule = qwix.QtRule(weight_qtype="int8", act_qtype="int8", bwd_qtype=gradients)
            models[f"Qwix {name}"] = qwix.quantize_model(flax, qwix.QtProvider([rule]))
    # AQT's convolution has no backward pass.
    if not conv and (aqt := _load("aqt.jax.v2.flax.aqt_flax")):
        for name, bits in ("w8a8", None), ("w8a8g8", 8):
            config = _load("aqt.jax.v2.config").config_v4(
                fwd_bits=8, dlhs_bits=bits, drhs_bits=bits
            )
            hook = functools.partial(aqt.AqtDotGeneral, config)
            layer = functools.partial(flax.layer, dot_general_cls=hook)
            models[f"AQT {name}"] = flax.clone(layer=layer)
    return models


def for_inference(flax: nn.Module, variables: Any, x: jax.Array) -> dict[str, Any]:
    """Qwix's calls on its own quantized parameters, for `qscale.benchmark.compare`."""
    calls = {}
    if qwix := _load("qwix"):
        for name, options in {
            "w8a8": dict(weight_qtype="int8", act_qtype="int8"),
            "w4": dict(weight_qtype="int4", tile_size=128),
        }.items():
            provider = qwix.PtqProvider([qwix.QuantizationRule(**options)])
            model = qwix.quantize_model(flax, provider)
            abstract = jax.eval_shape(model.init, RNGS, x)["params"]
            params = qwix.quantize_params(variables["params"], abstract)
            calls[f"Qwix {name}"] = jax.jit(model.apply), ({"params": params}, x)
    return calls
