"""The benchmarks' models under Qwix and AQT. A peer that does not import is left out."""

import functools
import importlib
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.models import RNGS, Stack


@functools.cache
def _load(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        print(f"Leaving out {name}: {error}")
        return None


QWIX_TRAINING = {
    "w8a8": dict(weight_qtype="int8", act_qtype="int8"),
    "w8a8g8": dict(weight_qtype="int8", act_qtype="int8", bwd_qtype="int8"),
}
QWIX_FP8 = dict(
    weight_qtype=jnp.float8_e4m3fn, act_qtype=jnp.float8_e4m3fn, bwd_qtype=jnp.float8_e5m2
)
QWIX_INFERENCE = {
    "w8": dict(weight_qtype="int8"),
    "w8a8": dict(weight_qtype="int8", act_qtype="int8"),
    "w4": dict(weight_qtype="int4", tile_size=128),
}


def has_qwix() -> bool:
    return _load("qwix") is not None


def qwix_trainable(flax: nn.Module, config: str, path: str = ".*") -> nn.Module:
    """The model with Qwix's counterpart of a preset in the modules that match the regex `path`."""
    qwix = _load("qwix")
    options = QWIX_FP8 if config == "fp8" else QWIX_TRAINING[config]
    rule = qwix.QtRule(module_path=path, **options)
    return qwix.quantize_model(flax, qwix.QtProvider([rule]))


def qwix_packed(
    flax: nn.Module,
    variables: Any,
    x: jax.Array,
    rules: dict[str, dict[str, Any]],
    scanned: str | None = None,
) -> tuple[nn.Module, Any]:
    """Qwix's post-training model and variables.

    Args:
        flax: The float model.
        variables: Its variables.
        x: An input.
        rules: The options for each regex of module paths. The first that matches applies.
        scanned: The top-level module that `nn.scan` stacks, if there is one.
    """
    qwix = _load("qwix")
    provider = qwix.PtqProvider(
        [qwix.QuantizationRule(module_path=path, **options) for path, options in rules.items()]
    )
    model = qwix.quantize_model(flax, provider)
    abstract = jax.eval_shape(model.init, RNGS, x)["params"]
    params = {name: tree for name, tree in variables["params"].items() if name != scanned}
    packed = qwix.quantize_params(params, abstract)
    if scanned:
        # Qwix numbers the axes of one layer, so it must see the layers one at a time.
        unstack = lambda stack: jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype)
        one_layer = jax.tree.map(unstack, abstract[scanned])
        pack_layers = jax.vmap(lambda layer: qwix.quantize_params(layer, one_layer))
        packed[scanned] = pack_layers(variables["params"][scanned])
    return model, {"params": packed}


def for_training(flax: Stack, conv: bool) -> dict[str, nn.Module]:
    """Each peer's int8 training of a float model, without and with int8 gradients."""
    models = {}
    if has_qwix():
        models |= {f"Qwix {config}": qwix_trainable(flax, config) for config in QWIX_TRAINING}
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
    if has_qwix():
        for config in "w8a8", "w4":
            model, packed = qwix_packed(flax, variables, x, {".*": QWIX_INFERENCE[config]})
            calls[f"Qwix {config}"] = jax.jit(model.apply), (packed, x)
    return calls
