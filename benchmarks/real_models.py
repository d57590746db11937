"""Times whole models beside float32 and, where it imports, Qwix: a Llama and a ResNet-18.

    python -m benchmarks.real_models --sections token --forms scanned --configs w8,w4
    python -m benchmarks.real_models --models odd --layers 4 --vocabulary 8192 --out odd.json
    python -m benchmarks.real_models --sections token --rounds 0   # only compiles

    token         the next token of one sequence, with a KV cache
    rows          the same for 16 sequences
    prompt        the logits of 256 tokens, which are written to the cache
    train_llama   the gradient of the loss, with the token table in float
    train_resnet  the same, with batch statistics

The first three run packed models with the token table in 8 bits. The weights are random, so
nothing is downloaded. Each ratio is to the float model of the same form, and a scanned float model
is the slower one on a CPU, where XLA copies each layer's kernels out of their stack.
"""

import dataclasses
import functools
import json
import pathlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import rich
from absl import app, flags
from flax import traverse_util
from jax import Array
from rich.table import Column, Table

import qscale
from benchmarks import peers
from benchmarks.models import MIB, RNGS
from examples import llama, resnet
from qscale.benchmark import compare


def tied_llama(
    *, width: int, hidden: int, heads: int, shared: int, layers: int, vocabulary: int
) -> llama.Config:
    return llama.Config(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=shared,
        head_dim=width // heads,
        tie_word_embeddings=True,
    )


MODELS = {
    "smol135": tied_llama(width=576, hidden=1536, heads=9, shared=3, layers=30, vocabulary=49152),
    "smol360": tied_llama(width=960, hidden=2560, heads=15, shared=5, layers=32, vocabulary=49152),
    "qwen500": tied_llama(width=896, hidden=4864, heads=14, shared=2, layers=24, vocabulary=151936),
    "odd": tied_llama(width=1000, hidden=2744, heads=10, shared=2, layers=24, vocabulary=32003),
}
CONFIGS = {
    **{name: qscale.preset(name) for name in ("w8", "w8a8", "w4", "w4a8")},
    **{name: qscale.QuantConfig(weight=name) for name in ("nf4", "mxfp4")},
}
INFERENCE = {"token": (1, 1), "rows": (16, 1), "prompt": (1, 256)}
"""The shape of each section's token ids."""
SECTIONS = [*INFERENCE, "train_llama", "train_resnet"]
FORMS = ["scanned", "unrolled"]
PROJECTIONS = ".*_proj"  # Qwix would otherwise quantize attention's two products as well.


def list_flag(name: str, default: list[str], choices: list[str], about: str) -> flags.FlagHolder:
    listed = ", ".join(choices)
    flag = flags.DEFINE_list(name, default, f"{about}, from {listed}.")
    flags.register_validator(name, set(choices).issuperset, f"Choose from {listed}.")
    return flag


_SECTIONS = list_flag("sections", SECTIONS, SECTIONS, "What to measure")
_MODELS = list_flag("models", ["smol135"], list(MODELS), "The Llama's shapes")
_FORMS = list_flag("forms", FORMS, FORMS, "How the Llama's layers run")
_CONFIGS = list_flag("configs", ["w8", "w8a8", "w4", "nf4", "mxfp4"], list(CONFIGS), "To pack")
_TRAINING = list_flag("training_configs", ["w8a8", "w8a8g8"], list(qscale.PRESETS), "To train")
_QWIX = flags.DEFINE_bool("qwix", True, "Measure Qwix too, if it imports.")
_LAYERS = flags.DEFINE_integer("layers", None, "The Llama's depth. By default, the real one.", 1)
_VOCABULARY = flags.DEFINE_integer("vocabulary", None, "By default, the real one.", 1)
_CONTEXT = flags.DEFINE_integer("context", 256, "The cache's length, if the ids fit in it.", 1)
_SEQUENCES = flags.DEFINE_integer("sequences", 2, "Sequences of 256 tokens in a training step.", 1)
_IMAGES = flags.DEFINE_integer("images", 8, "Images of 224 × 224 in a training step.", 1)
_ROUNDS = flags.DEFINE_integer("rounds", 7, "Timings of each contender. 0 only compiles.", 0)
_OUT = flags.DEFINE_string("out", None, "A JSON file for the results.")

Variant = tuple[nn.Module, Any]
"""A model and its variables."""


@dataclasses.dataclass(frozen=True)
class Program:
    """A compiled step.

    Attributes:
        run: Takes the step once.
        compile_seconds: To trace and compile it, from empty caches.
        temporary_bytes: What XLA assigns besides the arguments and the results.
        variable_bytes: The size of the model's variables.
    """

    run: Callable[[], Any]
    compile_seconds: float
    temporary_bytes: int
    variable_bytes: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """One contender's results. The times are None if it was only compiled."""

    contender: str
    milliseconds: float | None = None
    time_over_float: float | None = None
    spread: float | None = None
    temporary_mib: float
    temporaries_over_model: float | None
    compile_seconds: float
    compile_over_float: float


def random_variables(model: nn.Module, x: Array) -> Any:
    """Normal kernels and tables, and ones for all else. It is much quicker than `init`."""
    generator = np.random.default_rng(0)

    def draw(path: tuple[str, ...], like: jax.ShapeDtypeStruct) -> Array:
        if path[-1] in ("kernel", "embedding"):
            return jnp.asarray(0.02 * generator.standard_normal(like.shape, np.float32))
        return jnp.ones(like.shape)

    return traverse_util.path_aware_map(draw, jax.eval_shape(model.init, RNGS, x))


def random_integers(shape: tuple[int, ...], limit: int) -> Array:
    return jax.random.randint(jax.random.key(1), shape, 0, limit)


def build(step: Callable[..., Any], variables: Any, *inputs: Any, donate: bool = False) -> Program:
    """Compiles `step(variables, *inputs)`. With `donate`, it returns a new last input last."""
    jax.clear_caches()
    start = time.perf_counter()
    jitted = jax.jit(step, donate_argnums=len(inputs) if donate else ())
    compiled = jitted.lower(variables, *inputs).compile()
    seconds = time.perf_counter() - start
    arguments = [variables, *inputs]

    def run() -> Any:
        result = compiled(*arguments)
        if donate:
            arguments[-1] = result[-1]
        return result

    return Program(
        run=run,
        compile_seconds=seconds,
        temporary_bytes=compiled.memory_analysis().temp_size_in_bytes,
        variable_bytes=sum(leaf.nbytes for leaf in jax.tree.leaves(variables)),
    )


def wants_qwix(config: str, counterparts: dict[str, Any]) -> bool:
    return _QWIX.value and config in counterparts and peers.has_qwix()


def qwix_llama(plain: llama.Llama, variables: Any, ids: Array, config: str) -> Variant:
    """Qwix's packed Llama, with the nearest settings that it takes."""
    # It packs a parameter only for the module that multiplies it, so the head gets its own copy.
    untied = plain.clone(config=dataclasses.replace(plain.config, tie_word_embeddings=False))
    params = variables["params"]
    params = params | {"lm_head": {"kernel": params["embed_tokens"]["embedding"].T}}

    # Its blocks must divide the last contracted axis.
    sizes = plain.config
    axes = {
        ".*o_proj": sizes.head_dim,
        ".*down_proj": sizes.intermediate_size,
        PROJECTIONS: sizes.hidden_size,
    }
    rules = {"lm_head": peers.QWIX_INFERENCE["w8"]}
    for path, length in axes.items():
        rules[path] = dict(peers.QWIX_INFERENCE[config])
        if longest := rules[path].get("tile_size"):
            rules[path]["tile_size"] = max(n for n in range(1, longest + 1) if length % n == 0)
    scanned = "layers" if plain.scan else None
    return peers.qwix_packed(untied, {"params": params}, ids, rules, scanned)


def packed_llamas(plain: llama.Llama, variables: Any) -> dict[str, Variant]:
    ids = jnp.zeros((1, 1), jnp.int32)
    variants = {"float": (plain, variables)}
    for config in _CONFIGS.value:
        model = qscale.quantize_model(plain, CONFIGS[config], overrides={"embed_tokens": "w8"})
        variants[config] = model, qscale.pack(model, variables, ids)
        if wants_qwix(config, peers.QWIX_INFERENCE):
            variants[f"Qwix {config}"] = qwix_llama(plain, variables, ids, config)
    return variants


def decoding_program(model: llama.Llama, variables: Any, shape: tuple[int, int]) -> Program:
    """The step that puts ids of this shape at the end of a cache."""

    def step(variables: Any, ids: Array, position: Array, cache: llama.Cache) -> Any:
        return model.apply(variables, ids, cache, position)

    rows, tokens = shape
    length = max(_CONTEXT.value, tokens)
    ids = random_integers(shape, model.config.vocab_size)
    position = jnp.int32(length - tokens)
    return build(step, variables, ids, position, model.empty_cache(rows, length), donate=True)


def llama_loss(model: nn.Module, params: Any, ids: Array, rngs: Any) -> Array:
    logits, _ = model.apply({"params": params}, ids[:, :-1], rngs=rngs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


def resnet_loss(model: nn.Module, params: Any, batch: tuple[Any, Array, Array], rngs: Any) -> Array:
    statistics, images, labels = batch
    variables = {"params": params, "batch_stats": statistics}
    logits, _ = model.apply(variables, images, train=True, mutable="batch_stats", rngs=rngs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def training_programs(
    plain: nn.Module, loss: Callable[..., Array], params: Any, batch: Any, qwix_path: str
) -> dict[str, Program]:
    models = {"float": plain}
    for config in _TRAINING.value:
        models[config] = qscale.quantize_model(plain, config)
        if wants_qwix(config, peers.QWIX_TRAINING):
            models[f"Qwix {config}"] = peers.qwix_trainable(plain, config, qwix_path)
    return {
        name: build(jax.grad(functools.partial(loss, model)), params, batch, RNGS)
        for name, model in models.items()
    }


def measure(programs: dict[str, Program]) -> list[Row]:
    contenders = {name: (program.run, ()) for name, program in programs.items()}
    timings = compare(contenders, rounds=_ROUNDS.value, round_seconds=0.1) if _ROUNDS.value else {}
    rows = []
    for name, program in programs.items():
        # Qwix's variables hold a float table and a byte for each int4, so a share would flatter it.
        share = program.temporary_bytes / program.variable_bytes
        row = Row(
            contender=name,
            temporary_mib=program.temporary_bytes / MIB,
            temporaries_over_model=None if name.startswith("Qwix") else share,
            compile_seconds=program.compile_seconds,
            compile_over_float=program.compile_seconds / programs["float"].compile_seconds,
        )
        if timing := timings.get(name):
            row = dataclasses.replace(
                row,
                milliseconds=timing.median * 1e3,
                time_over_float=timing.ratio(timings["float"]),
                spread=timing.spread,
            )
        rows.append(row)
    return rows


def llama_sections(config: llama.Config, scan: bool) -> Iterator[tuple[str, list[Row]]]:
    plain = llama.Llama(config, scan)
    ids = random_integers((_SEQUENCES.value, 256 + 1), config.vocab_size)
    variables = random_variables(plain, ids)
    if sections := [section for section in INFERENCE if section in _SECTIONS.value]:
        variants = packed_llamas(plain, variables)
        for section in sections:
            shape = INFERENCE[section]
            programs = {name: decoding_program(*pair, shape) for name, pair in variants.items()}
            yield section, measure(programs)
    if "train_llama" in _SECTIONS.value:
        programs = training_programs(plain, llama_loss, variables["params"], ids, PROJECTIONS)
        yield "train_llama", measure(programs)


def train_resnet() -> list[Row]:
    plain = resnet.ResNet18()
    images = jax.random.normal(jax.random.key(0), (_IMAGES.value, 224, 224, 3))
    variables = random_variables(plain, images)
    batch = variables["batch_stats"], images, random_integers((len(images),), plain.classes)
    return measure(training_programs(plain, resnet_loss, variables["params"], batch, ".*"))


def tables() -> Iterator[tuple[str, list[Row]]]:
    """Each table's title and rows, as soon as it is measured."""
    has_llama = any(section != "train_resnet" for section in _SECTIONS.value)
    for name in _MODELS.value if has_llama else []:
        layers = _LAYERS.value or MODELS[name].num_hidden_layers
        vocabulary = _VOCABULARY.value or MODELS[name].vocab_size
        config = dataclasses.replace(MODELS[name], num_hidden_layers=layers, vocab_size=vocabulary)
        for form in _FORMS.value:
            for section, rows in llama_sections(config, scan=form == "scanned"):
                yield f"{section}: {name}, {form}, {layers} layers, vocabulary {vocabulary}", rows
    if "train_resnet" in _SECTIONS.value:
        yield f"train_resnet: {_IMAGES.value} images", train_resnet()


COLUMNS = {
    "milliseconds": ("ms", ".1f"),
    "time_over_float": ("of float", ".2f"),
    "spread": ("spread", ".0%"),
    "temporary_mib": ("temp MiB", ".1f"),
    "temporaries_over_model": ("of model", ".2f"),
    "compile_seconds": ("compile s", ".1f"),
    "compile_over_float": ("of float", ".1f"),
}


def show(title: str, rows: list[Row]) -> None:
    columns = [Column(heading, justify="right") for heading, _ in COLUMNS.values()]
    table = Table("", *columns, title=title, box=None)
    for row in rows:
        cells = [(getattr(row, field), spec) for field, (_, spec) in COLUMNS.items()]
        texts = ["" if value is None else format(value, spec) for value, spec in cells]
        table.add_row(row.contender, *texts)
    rich.print(table)


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments {argv[1:]}.")
    device = jax.devices()[0].device_kind
    print(f"jax {jax.__version__} on {device}")
    results: dict[str, Any] = {"jax": jax.__version__, "device": device, "tables": {}}
    for title, rows in tables():
        show(title, rows)
        results["tables"][title] = [dataclasses.asdict(row) for row in rows]
        if _OUT.value:  # After each table, so that a run which is cut short keeps what it has.
            pathlib.Path(_OUT.value).write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    app.run(main)
