"""Quantizes a pretrained Llama with no edit to it, and measures each packed file.

python examples/quantize_llama.py
python examples/quantize_llama.py --model FOLDER --configs w8,w4 --text book.txt --out packed
"""

import dataclasses
import functools
import pathlib
import tempfile
from pydoc_data import topics

import jax
import jax.numpy as jnp
import llama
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
flags.DEFINE_string("model", llama.DEFAULT_MODEL, "A name on Hugging Face, or a folder.")
flags.DEFINE_list("configs", "w8,w8a8,nf4,w4", "Presets, or nf4, for the layers' kernels.")
flags.DEFINE_enum("table", "w8", ["float", *CONFIGS], "A config for the token table and the head.")
flags.DEFINE_bool("scan", False, "Scan the layers: it compiles sooner, but float is slower.")
flags.DEFINE_string("text", None, "A UTF-8 file. By default, Python's language reference.")
flags.DEFINE_integer("tokens", 4096, "How many tokens of the text to score.", 2)
flags.DEFINE_integer("context", 256, "The length of each scored window.", 2)
flags.DEFINE_string("prompt", "The three primary colors are", "The text to continue.")
flags.DEFINE_integer("generate", 32, "How many tokens to generate and time. 0 makes none.", 0)
flags.DEFINE_string("out", None, "A folder in which to keep the files.")
flags.register_validator(
    "configs", lambda names: set(names) <= set(CONFIGS), f"Choose from {', '.join(CONFIGS)}."
)


@dataclasses.dataclass(frozen=True)
class Result:
    """A model with the variables that were loaded from its file, and what they scored."""

    model: llama.Llama
    variables: llama.Variables
    file_bytes: int
    perplexity: float


def quantize(plain: llama.Llama, config: str, table: str) -> llama.Llama:
    """The model with its layers under `config`, and its token table and head under `table`."""
    tables = ["embed_tokens"] if plain.config.tie_word_embeddings else ["embed_tokens", "lm_head"]
    overrides = dict.fromkeys(tables, CONFIGS.get(table))
    return qscale.quantize_model(plain, CONFIGS[config], overrides=overrides)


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
    count = min(len(whole), tokens // context)
    return whole[np.linspace(0, len(whole) - 1, count, dtype=int)]


def perplexity(
    model: llama.Llama, variables: llama.Variables, data: np.ndarray, name: str
) -> float:
    """exp of the mean loss of each token, given those before it in its window."""

    @jax.jit
    def loss(variables: llama.Variables, ids: Array) -> Array:
        logits, _ = model.apply(variables, ids[None, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits[0], ids[1:]).mean()

    progress = tqdm.tqdm(data, name, leave=False, disable=None)
    return float(np.exp(np.mean([float(loss(variables, ids)) for ids in progress])))


@functools.partial(jax.jit, static_argnames="model", donate_argnames="cache")
def next_token(
    model: llama.Llama, variables: llama.Variables, ids: Array, cache: llama.Cache, position: int
) -> tuple[Array, llama.Cache]:
    logits, cache = model.apply(variables, ids, cache, position)
    return logits[:, -1:].argmax(-1), cache


def generate(
    model: llama.Llama, variables: llama.Variables, prompt: list[int], count: int
) -> list[int]:
    """The `count` likeliest tokens after the prompt, one at a time."""
    cache = model.empty_cache(batch=1, length=len(prompt) + count)
    ids, position, tokens = jnp.array([prompt]), 0, []
    for _ in range(count):
        token, cache = next_token(model, variables, ids, cache, position)
        position += ids.shape[1]
        ids = token
        tokens.append(token)
    return [token.item() for token in tokens]


def save_and_score(
    plain: llama.Llama, variables: llama.Variables, data: np.ndarray, folder: pathlib.Path
) -> dict[str, Result]:
    """Writes a file for the float model and for each config, and scores what it reads back."""
    results = {}
    for name in dict.fromkeys(["float", *FLAGS.configs]):
        model, packed = plain, variables
        if name != "float":
            model = quantize(plain, name, FLAGS.table)
            packed = qscale.pack(model, variables, data[:1])
        path = folder / f"{name}.safetensors"
        qscale.save(path, packed)
        loaded = qscale.load(path)
        score = perplexity(model, loaded, data, name)
        results[name] = Result(model, loaded, path.stat().st_size, score)
    return results


def tabulate(results: dict[str, Result], speeds: dict[str, float], caption: str) -> Table:
    numbers = "perplexity", "change", "file, MB", "tokens/s"
    table = Table("config", *(Column(name, justify="right") for name in numbers), caption=caption)
    for name, result in results.items():
        change = result.perplexity / results["float"].perplexity - 1
        size = f"{result.file_bytes / 1e6:.4g}"
        speed = f"{speeds[name]:.1f}" if speeds else ""
        table.add_row(name, f"{result.perplexity:.3f}", f"{change:+.2%}", size, speed)
    return table


def run(folder: pathlib.Path) -> None:
    text = read_text(FLAGS.text)
    plain, variables = llama.load(FLAGS.model, scan=FLAGS.scan)
    tokenizer = llama.load_tokenizer(FLAGS.model)
    longest = plain.config.max_position_embeddings
    data = windows(tokenizer.encode(text).ids, FLAGS.tokens, min(FLAGS.context, longest))
    prompt = tokenizer.encode(FLAGS.prompt).ids
    if FLAGS.generate and not 0 < len(prompt) < longest:
        raise ValueError(f"The prompt needs 1 to {longest - 1} tokens, got {len(prompt)}.")
    count = min(FLAGS.generate, longest - len(prompt))

    results = save_and_score(plain, variables, data, folder)
    speeds = {}
    if count > 0:
        contenders = {}
        for name, result in results.items():
            arguments = result.model, result.variables, prompt, count
            print(f"{name}: {tokenizer.decode(prompt + generate(*arguments))!r}")
            contenders[name] = generate, arguments
        timings = compare(contenders, rounds=3)
        speeds = {name: count / timing.median for name, timing in timings.items()}
    rich.print(tabulate(results, speeds, f"{len(data)} windows of {data.shape[1]} tokens"))


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments {argv[1:]}. Name a model with --model.")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = pathlib.Path(FLAGS.out or scratch)
            folder.mkdir(parents=True, exist_ok=True)
            run(folder)
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # The Hub's client logs every request.
    app.run(main)
