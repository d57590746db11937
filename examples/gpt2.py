"""GPT-2 in plain Flax, and its weights from Hugging Face. Nothing here knows of quantization."""

import dataclasses
import json
import pathlib
from typing import Any

import flax.linen as nn
import huggingface_hub
import jax
import jax.numpy as jnp
import safetensors.flax
import tokenizers
from flax import traverse_util
from jax import Array

FILES = ("config.json", "model.safetensors", "tokenizer.json")
_ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """A model's sizes, under the names that config.json gives them."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    layer_norm_epsilon: float = 1e-5


class Attention(nn.Module):
    """Causal self-attention. Given a `position`, x is that one token, and a cache has the rest."""

    config: Config

    @nn.compact
    def __call__(self, x: Array, position: Array | None, cache_length: int) -> Array:
        parts = jnp.split(nn.Dense(3 * x.shape[-1], name="c_attn")(x), 3, -1)
        q, k, v = (part.reshape(*x.shape[:2], self.config.n_head, -1) for part in parts)
        if position is None:
            mask = jnp.tri(x.shape[1], dtype=bool)
        else:
            k, v = (self.cached(*kv, position, cache_length) for kv in (("k", k), ("v", v)))
            mask = jnp.arange(cache_length) <= position
        y = nn.dot_product_attention(q, k, v, mask=mask)
        return nn.Dense(x.shape[-1], name="c_proj")(y.reshape(x.shape))

    def cached(self, name: str, new: Array, position: Array, length: int) -> Array:
        cache = self.variable("cache", name, jnp.zeros, (len(new), length, *new.shape[2:]))
        cache.value = jax.lax.dynamic_update_slice_in_dim(cache.value, new, position, 1)
        return cache.value


class MLP(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: Array) -> Array:
        hidden = nn.Dense(self.config.n_inner or 4 * x.shape[-1], name="c_fc")(x)
        return nn.Dense(x.shape[-1], name="c_proj")(nn.gelu(hidden))


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: Array, position: Array | None, cache_length: int) -> Array:
        norm = lambda name: nn.LayerNorm(self.config.layer_norm_epsilon, name=name)
        x += Attention(self.config, name="attn")(norm("ln_1")(x), position, cache_length)
        return x + MLP(self.config, name="mlp")(norm("ln_2")(x))


class GPT2(nn.Module):
    """Logits `[batch, time, vocabulary]` for token ids `[batch, time]`."""

    config: Config

    @nn.compact
    def __call__(self, ids: Array, position: Array | None = None, cache_length: int = 0) -> Array:
        c = self.config
        tokens = nn.Embed(c.vocab_size, c.n_embd, name="wte")
        positions = jnp.arange(ids.shape[1]) + (0 if position is None else position)
        x = tokens(ids) + nn.Embed(c.n_positions, c.n_embd, name="wpe")(positions)
        for i in range(c.n_layer):
            x = Block(c, name=f"h_{i}")(x, position, cache_length)
        return tokens.attend(nn.LayerNorm(c.layer_norm_epsilon, name="ln_f")(x))


def _folder(name: str) -> pathlib.Path:
    folder = pathlib.Path(name)
    if not folder.is_dir():
        folder = pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=list(FILES)))
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        raise ValueError(f"{name} has no {' and no '.join(missing)}.")
    return folder


def _config(file: pathlib.Path) -> Config:
    stated = json.loads(file.read_bytes())
    for key, assumed in _ASSUMED.items():
        if stated.get(key, assumed) != assumed:
            raise ValueError(f"{file} has {key}={stated[key]!r}, and this GPT-2 needs {assumed!r}.")
    return Config(
        **{f.name: stated[f.name] for f in dataclasses.fields(Config) if f.name in stated}
    )


def load(name: str) -> tuple[GPT2, Any, tokenizers.CompiledTokenizer]:
    """The model, its float32 variables and its tokenizer, from a folder or by a name on the Hub."""
    folder = _folder(name)
    model = GPT2(_config(folder / "config.json"))
    tensors = safetensors.flax.load_file(folder / "model.safetensors")
    tensors = {key.removeprefix("transformer."): value for key, value in tensors.items()}

    def find(path: tuple[str, ...], like: jax.ShapeDtypeStruct) -> Array:
        key = ".".join([*path[1:-1], "bias" if path[-1] == "bias" else "weight"]).replace(
            "h_", "h."
        )
        if key not in tensors or tensors[key].shape != like.shape:
            raise ValueError(f"{name} has no tensor {key} of shape {like.shape}.")
        return tensors[key].astype(jnp.float32)

    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 1), jnp.int32))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.truncation = tokenizer.padding = None  # A saved one remembers how it was last called.
    return model, traverse_util.path_aware_map(find, shapes), tokenizer.compile()
