"""Quantizes a pretrained GPT-2 with no edit to it, and measures each packed file.

python examples/quantize_gpt2.py
python examples/quantize_gpt2.py --model openai-community/gpt2 --configs w8,w4 --text book.txt
"""

import functools
import pathlib
import tempfile
from pydoc_data import topics
from typing import Any

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
import rich
import tqdm
from absl import app, flags, logging
from jax import Array
from rich.table import Column, Table

import qscale
from qscale.benchmark import compare

CONFIGS = {**qscale.PRESETS, "nf4": qscale.QuantConfig(weight="nf4")}

FLAGS = flags.FLAGS
flags.DEFINE_string("model", "distilbert/distilgpt2", "A name on Hugging Face, or a folder.")
flags.DEFINE_list("configs", "w8,w8a8,nf4,w4,w4a8", "Presets, or nf4, for the blocks' kernels.")
flags.DEFINE_enum("table", None, list(CONFIGS), "A config for the token table. By default, float.")
flags.DEFINE_string("text", None, "A UTF-8 file. By default, Python's language reference.")
flags.DEFINE_integer("tokens", 8192, "How many tokens of the text to score.", 2)
flags.DEFINE_integer("context", 256, "The length of each scored window.", 2)
flags.DEFINE_integer("generate", 32, "How many tokens to time. 0 times nothing.", 0)
flags.DEFINE_string("out", None, "A folder in which to keep the files.")
flags.register_validator(
    "configs", lambda names: set(names) <= set(CONFIGS), f"Choose from {', '.join(CONFIGS)}."
)


def read_text(path: str | None) -> str:
    """The file's text, or else prose that every Python has."""
    if path is None:
        return "\n".join(topics.topics[name] for name in sorted(topics.topics))
    try:
        return pathlib.Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error


def windows(ids: list[int], tokens: int, context: int) -> np.ndarray:
    """Windows of `context` tokens, at most `tokens` in all, spread evenly over the text."""
    context = min(context, tokens, len(ids))
    if context < 2:
        raise ValueError(f"Perplexity needs a text of two tokens or more, got {len(ids)}.")
    whole = np.reshape(ids[: len(ids) // context * context], (-1, context))
    return whole[np.linspace(0, len(whole) - 1, min(len(whole), tokens // context), dtype=int)]


def perplexity(model: gpt2.GPT2, variables: Any, data: np.ndarray, name: str) -> float:
    """exp of the mean loss of each token, given those before it in its window."""

    @jax.jit
    def loss(variables: Any, ids: Array) -> Array:
        logits = model.apply(variables, ids[None, :-1])[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[1:]).mean()

    progress = tqdm.tqdm(data, name, leave=False, disable=None)
    return float(np.exp(np.mean([float(loss(variables, ids)) for ids in progress])))


@functools.partial(jax.jit, static_argnums=(0, 1))
def next_token(
    model: gpt2.GPT2, length: int, variables: Any, cache: Any, ids: Array, at: int
) -> Any:
    logits, cache = model.apply(variables | cache, ids, at, length, mutable="cache")
    return logits.argmax(-1), cache


def generate(model: gpt2.GPT2, variables: Any, first: int, length: int) -> list[Array]:
    """The `length` likeliest tokens after `first`, one at a time."""
    ids, cache = [jnp.full((1, 1), first, jnp.int32)], {}
    for position in range(length):
        token, cache = next_token(model, length, variables, cache, ids[-1], position)
        ids.append(token)
    return ids[1:]


def measure(folder: pathlib.Path) -> Table:
    """A row for the float model, and for each config."""
    text = read_text(FLAGS.text)
    plain, variables, tokenizer = gpt2.load(FLAGS.model)
    context, length = (min(n, plain.config.n_positions) for n in (FLAGS.context, FLAGS.generate))
    data = windows(tokenizer.encode(text).ids, FLAGS.tokens, context)
    results, contenders = {}, {}
    for name in dict.fromkeys(["float", *FLAGS.configs]):
        model, packed, path = plain, variables, folder / f"{name}.safetensors"
        if name != "float":
            overrides = {"wte": CONFIGS.get(FLAGS.table)}
            model = qscale.quantize_model(plain, CONFIGS[name], overrides=overrides)
            packed = qscale.pack(model, variables, data[:1])
        qscale.save(path, packed)
        loaded = qscale.load(path)
        results[name] = perplexity(model, loaded, data, name), path.stat().st_size
        contenders[name] = generate, (model, loaded, data[0, 0], length)
    timings = compare(contenders, rounds=5) if length else {}
    numbers = "perplexity", "change", "file, MB", "tokens/s"
    table = Table("config", *(Column(name, justify="right") for name in numbers))
    table.caption = f"{len(data)} windows of {data.shape[1]} tokens"
    for name, (value, size) in results.items():
        speed = f"{length / timings[name].median:.1f}" if length else ""
        change = f"{value / results['float'][0] - 1:+.2%}"
        table.add_row(name, f"{value:.3f}", change, f"{size / 1e6:.4g}", speed)
    return table


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments {argv[1:]}. Name a model with --model.")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = pathlib.Path(FLAGS.out or scratch)
            folder.mkdir(parents=True, exist_ok=True)
            rich.print(measure(folder))
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # The Hub's client logs every request.
    app.run(main)
