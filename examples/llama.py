"""Llama in plain Flax, and its weights from Hugging Face. Nothing here knows of quantization."""

import dataclasses
import json
import pathlib
from typing import Any, NamedTuple

import flax.linen as nn
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import tokenizers
from flax import traverse_util
from jax import Array
from jax.typing import ArrayLike

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Variables = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """How Llama 3 slows its rotary frequencies for a longer context."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A model's sizes, under the names and defaults of config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    tie_word_embeddings: bool = False


class KeysAndValues(NamedTuple):
    """One layer's cache, or with a leading axis all the layers'.

    Each has the layout that its product reads, so that no token pays for a transpose.
    """

    keys: Array  # [batch, heads, depth, length]
    values: Array  # [batch, heads, length, depth]


Cache = KeysAndValues | list[KeysAndValues]
"""Stacked if the layers are scanned, or else one for each layer."""


def remember(
    cache: Array, new: Array, start: tuple[ArrayLike, ...], layer: Array | None
) -> tuple[Array, Array]:
    """The cache with `new` at `start`, and this layer's part of it: all, if it is not stacked."""
    if layer is None:
        cache = jax.lax.dynamic_update_slice(cache, new, start)
        return cache, cache
    cache = jax.lax.dynamic_update_slice(cache, new[None], (layer, *start))
    return cache, cache[layer]


def frequencies(config: Config) -> np.ndarray:
    """The angle by which each pair of a head's features turns from one token to the next."""
    angles = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if scaling := config.rope_scaling:
        turns = scaling.original_max_position_embeddings * angles / (2 * np.pi)
        kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
        angles *= kept + (1 - kept) / scaling.factor
    return angles.astype(np.float32)


def rotate(x: Array, angles: Array) -> Array:
    """The rotary embedding of `[batch, time, heads, depth]`, by `[time, depth / 2]` angles."""
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    first, second = jnp.split(x, 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(x.dtype)


def linear(name: str, equation: str, *shape: int) -> nn.Einsum:
    init = nn.initializers.normal(0.02)
    return nn.Einsum(shape, equation, use_bias=False, kernel_init=init, name=name)


class Attention(nn.Module):
    """Causal self-attention, in which a group of query heads shares each key and value head."""

    config: Config

    @nn.compact
    def __call__(
        self, x: Array, positions: Array, cache: KeysAndValues | None, layer: Array | None
    ) -> tuple[Array, KeysAndValues | None]:
        batch, time, width = x.shape
        heads, shared = self.config.num_attention_heads, self.config.num_key_value_heads
        depth = self.config.head_dim
        queries = linear("q_proj", "btd,dhk->bthk", width, heads, depth)(x)
        keys = linear("k_proj", "btd,dhk->bthk", width, shared, depth)(x)
        values = linear("v_proj", "btd,dhk->bthk", width, shared, depth)(x)

        angles = positions[:, None] * frequencies(self.config)
        queries = rotate(queries, angles).reshape(batch, time, shared, heads // shared, depth)
        keys, values = rotate(keys, angles).transpose(0, 2, 3, 1), values.transpose(0, 2, 1, 3)
        key_positions = positions
        if cache is not None:
            all_keys, keys = remember(cache.keys, keys, (0, 0, 0, positions[0]), layer)
            all_values, values = remember(cache.values, values, (0, 0, positions[0], 0), layer)
            cache = KeysAndValues(all_keys, all_values)
            key_positions = jnp.arange(keys.shape[-1])

        scores = jnp.einsum("bthgk,bhks->bhgts", queries, keys) / depth**0.5
        is_visible = key_positions <= positions[:, None]
        weights = nn.softmax(jnp.where(is_visible, scores.astype(jnp.float32), -jnp.inf))
        mixed = jnp.einsum("bhgts,bhsk->bthgk", weights.astype(x.dtype), values)
        mixed = mixed.reshape(batch, time, heads, depth)
        return linear("o_proj", "bthk,hkd->btd", heads, depth, width)(mixed), cache


class MLP(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width, hidden = self.config.hidden_size, self.config.intermediate_size
        gate = linear("gate_proj", "btd,df->btf", width, hidden)(x)
        up = linear("up_proj", "btd,df->btf", width, hidden)(x)
        return linear("down_proj", "btf,fd->btd", hidden, width)(nn.silu(gate) * up)


class Block(nn.Module):
    """One layer, with the signature of a scan's body. `layer` is its place in a stacked cache."""

    config: Config

    @nn.compact
    def __call__(
        self, carry: tuple[Array, KeysAndValues | None], layer: Array | None, positions: Array
    ) -> tuple[tuple[Array, KeysAndValues | None], None]:
        x, cache = carry
        normed = nn.RMSNorm(self.config.rms_norm_eps, name="input_layernorm")(x)
        attended, cache = Attention(self.config, name="self_attn")(normed, positions, cache, layer)
        x += attended
        normed = nn.RMSNorm(self.config.rms_norm_eps, name="post_attention_layernorm")(x)
        x += MLP(self.config, name="mlp")(normed)
        return (x, cache), None


class Llama(nn.Module):
    """A Llama whose layers are stacked under a scan as `layers`, or unrolled as `layers_0`, …."""

    config: Config
    scan: bool = False

    @nn.compact
    def __call__(
        self, ids: Array, cache: Cache | None = None, position: ArrayLike = 0
    ) -> tuple[Array, Cache | None]:
        """Predicts the token after each of `ids`.

        Args:
            ids: Tokens, `[batch, time]`.
            cache: What `empty_cache` or the last call returned. It needs room for `position + time`
                tokens. Donate it to `jax.jit`, or else each call copies it.
            position: How many tokens came before `ids`.

        Returns:
            The logits, `[batch, time, vocabulary]`, and the cache with `ids` in it.
        """
        config, layers = self.config, self.config.num_hidden_layers
        table = nn.Embed(config.vocab_size, config.hidden_size, name="embed_tokens")
        x = table(ids)
        positions = position + jnp.arange(ids.shape[1])
        if self.scan:
            # The cache is carried, and so updated in place. Scanning over it would copy all of it.
            blocks = nn.scan(
                Block,
                variable_axes={"params": 0},
                split_rngs={"params": True},
                in_axes=(0, nn.broadcast),
            )(config, name="layers")
            (x, updated), _ = blocks((x, cache), jnp.arange(layers), positions)
        else:
            updated = list(cache or [None] * layers)
            for i in range(layers):
                block = Block(config, name=f"layers_{i}")
                (x, updated[i]), _ = block((x, updated[i]), None, positions)

        x = nn.RMSNorm(config.rms_norm_eps, name="norm")(x)
        if config.tie_word_embeddings:
            # Not `table.attend`, whose transpose is slow for one token on a CPU with jax 0.12.
            logits = jnp.einsum("btd,vd->btv", x, table.embedding)
        else:
            logits = linear("lm_head", "btd,dv->btv", config.hidden_size, config.vocab_size)(x)
        return logits, None if cache is None else updated

    @nn.nowrap
    def empty_cache(self, batch: int, length: int, dtype: Any = jnp.float32) -> Cache:
        """A cache with room for `length` tokens in each of `batch` sequences."""
        heads, depth = self.config.num_key_value_heads, self.config.head_dim
        layers = self.config.num_hidden_layers

        def zeros(*stack: int) -> KeysAndValues:
            return KeysAndValues(
                keys=jnp.zeros((*stack, batch, heads, depth, length), dtype),
                values=jnp.zeros((*stack, batch, heads, length, depth), dtype),
            )

        return zeros(layers) if self.scan else [zeros() for _ in range(layers)]


_SUPPORTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "quantization_config": None,
}


def _fill(cls: type, stated: dict[str, Any], file: pathlib.Path) -> Any:
    """A dataclass with the values that `stated` has for its fields."""
    for field in dataclasses.fields(cls):
        if field.name not in stated and field.default is dataclasses.MISSING:
            raise ValueError(f"{file} has no {field.name}.")
    names = {field.name for field in dataclasses.fields(cls)}
    return cls(**{name: value for name, value in stated.items() if name in names})


def read_config(file: pathlib.Path) -> Config:
    """The sizes in a config.json. One for a model that this code does not compute is refused."""
    stated = {
        key: value for key, value in json.loads(file.read_bytes()).items() if value is not None
    }
    for key, supported in _SUPPORTED.items():
        if stated.get(key, supported) != supported:
            raise ValueError(f"{file} has {key}={stated[key]!r}; this Llama needs {supported!r}.")

    # transformers 5 moved both rope_theta and rope_scaling into rope_parameters.
    rope = stated.pop("rope_scaling", {}) | stated.get("rope_parameters", {})
    if "rope_theta" in rope:
        stated["rope_theta"] = rope["rope_theta"]
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type == "llama3":
        stated["rope_scaling"] = _fill(RopeScaling, rope, file)
    elif rope_type != "default":
        raise ValueError(f"{file} has rope_type={rope_type!r}; this Llama has default and llama3.")

    if "hidden_size" in stated and "num_attention_heads" in stated:
        stated.setdefault("num_key_value_heads", stated["num_attention_heads"])
        stated.setdefault("head_dim", stated["hidden_size"] // stated["num_attention_heads"])
    return _fill(Config, stated, file)


def find_folder(name: str) -> pathlib.Path:
    """The folder `name`, or else a download of the model with that name on Hugging Face."""
    patterns = ["config.json", "tokenizer.json", "model*.safetensors"]
    folder = pathlib.Path(name)
    if not folder.is_dir():
        folder = pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    if missing := [pattern for pattern in patterns if not any(folder.glob(pattern))]:
        raise ValueError(f"{name} has no {' and no '.join(missing)}.")
    return folder


def read_tensors(folder: pathlib.Path) -> dict[str, np.ndarray]:
    """The tensors of a folder's one safetensors file, or else of its shards."""
    files = list(folder.glob("model.safetensors")) or folder.glob("model-*.safetensors")
    tensors = {}
    for file in files:
        try:
            with safetensors.safe_open(file, "numpy") as opened:
                tensors |= {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise ValueError(f"Cannot read {file}: {error}") from error
    return tensors


def to_variables(model: Llama, tensors: dict[str, np.ndarray], dtype: Any) -> Variables:
    """The model's variables, from tensors with the names and layouts of `transformers`."""

    def convert(modules: list[str], shape: tuple[int, ...]) -> np.ndarray:
        prefix = [] if modules == ["lm_head"] else ["model"]
        key = ".".join([*prefix, *modules, "weight"]).replace("layers_", "layers.")
        # PyTorch's kernels are [outputs, inputs], with the heads flattened into one of the two.
        is_kernel = len(shape) > 1 and modules != ["embed_tokens"]
        inputs = int(np.prod(shape[: 2 if modules[-1] == "o_proj" else 1]))
        expected = (int(np.prod(shape)) // inputs, inputs) if is_kernel else shape
        if key not in tensors or tensors[key].shape != expected:
            raise ValueError(f"The checkpoint has no tensor {key} of shape {expected}.")
        return tensors[key].T.reshape(shape) if is_kernel else tensors[key]

    def find(path: tuple[str, ...], like: jax.ShapeDtypeStruct) -> Array:
        _, top, *below, _ = path
        if top != "layers":
            return jnp.asarray(convert([top, *below], like.shape), dtype)
        layers = [convert([f"layers_{i}", *below], like.shape[1:]) for i in range(like.shape[0])]
        return jnp.asarray(np.stack(layers), dtype)

    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 1), jnp.int32))
    return traverse_util.path_aware_map(find, shapes)


def load(
    name: str = DEFAULT_MODEL, *, scan: bool = False, dtype: Any = jnp.float32
) -> tuple[Llama, Variables]:
    """The model and its variables, from a folder or by a name on Hugging Face."""
    folder = find_folder(name)
    model = Llama(read_config(folder / "config.json"), scan)
    return model, to_variables(model, read_tensors(folder), dtype)


def load_tokenizer(name: str = DEFAULT_MODEL) -> tokenizers.CompiledTokenizer:
    """The tokenizer of the model that `load` gives for `name`."""
    tokenizer = tokenizers.Tokenizer.from_file(str(find_folder(name) / "tokenizer.json"))
    tokenizer.truncation = tokenizer.padding = None  # A saved one remembers how it was last called.
    return tokenizer.compile()
