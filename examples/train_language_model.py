"""Trains byte-level transformers under pmap, unit-scaled and standard, with no loss scale.

python examples/train_language_model.py --precision float32,float16,fp8_static
python examples/train_language_model.py --model unit --precision bfloat16 --text FILE
python examples/train_language_model.py --sweep
"""

import functools
import itertools
import math
import pathlib
import zlib
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import distributed
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import rich
import tqdm
from absl import app, flags
from distributed import AXIS
from matplotlib.figure import Figure
from rich.table import Table

import qscale
from qscale import unit

BYTES, HEAD_WIDTH = 256, 16
PRECISIONS = {
    "float32": dict(dtype=jnp.float32),
    "float16": dict(dtype=jnp.float16),
    "bfloat16": dict(dtype=jnp.bfloat16),
    "fp8_static": dict(dtype=jnp.float32, config="fp8_static"),
}
RATES = {"unit": 2.0**-1, "standard": 2.0**-7}

FLAGS = flags.FLAGS
flags.DEFINE_list("model", list(RATES), f"Any of {', '.join(RATES)}.")
flags.DEFINE_list(
    "precision",
    None,
    f"Any of {', '.join(PRECISIONS)}. By default float32 and fp8_static; in a sweep, float32.",
)
flags.DEFINE_string("text", None, "A file, read as bytes. By default, Python's help topics.")
flags.DEFINE_list(
    "width", None, f"Multiples of {HEAD_WIDTH}. By default 64; in a sweep, 32,96,256."
)
flags.DEFINE_integer("depth", 2, "Layers.", 1)
flags.DEFINE_integer("length", 64, "Bytes in a sequence.", 1)
flags.DEFINE_integer("batch", 16, "Sequences in a step, over all devices.", 1)
flags.DEFINE_integer("steps", 400, "Steps in a run.", 1)
flags.DEFINE_float(
    "learning_rate", None, f"The peak rate, or a sweep's centre. By default {RATES}."
)
flags.DEFINE_integer("seeds", 1, "Repeat each run with this many random keys.", 1)
flags.DEFINE_bool("sweep", False, "Plot the loss against the learning rate, for each width.")
flags.DEFINE_integer("octaves", 2, "A sweep doubles and halves the rate this many times.", 1)
flags.DEFINE_string("plot", "language_model.png", "Where to draw.")


class Transformer(nn.Module):
    """What both models are made from. Parameters are float32, whatever `dtype` they compute in."""

    width: int
    depth: int
    dtype: Any = jnp.float32
    config: Any = None


class UnitScaled(Transformer):
    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        options = dict(dtype=self.dtype, config=self.config)
        x = unit.Embed(BYTES, self.width, dtype=self.dtype)(ids)
        for i in range(self.depth):
            place = self.width // HEAD_WIDTH, i, self.depth
            x = unit.TransformerLayer(*place, is_causal=True, name=f"layer_{i}", **options)(x)
        return unit.Readout(BYTES, **options)(unit.RMSNorm()(x))

    def loss(self, params: Any, tokens: jax.Array) -> jax.Array:
        return unit.softmax_cross_entropy(self.apply(params, tokens[:, :-1]), tokens[:, 1:])[0]

    def optimizer(self, rate: Any, schedule: optax.Schedule) -> optax.GradientTransformation:
        return unit.adamw(rate, schedule=schedule, depth=self.depth, blocks="layer_*")


class Standard(Transformer):
    """The same architecture, with Flax's initial values and no factors."""

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        options = dict(use_bias=False, dtype=self.dtype, config=self.config)
        dense = lambda features, x: qscale.QuantDense(features, **options)(x)
        norm = lambda x: nn.RMSNorm(use_scale=False, dtype=self.dtype)(x)
        causal = jnp.tri(ids.shape[-1], dtype=bool)[None, None]
        x = nn.Embed(BYTES, self.width, dtype=self.dtype)(ids)
        for _ in range(self.depth):
            parts = jnp.split(dense(3 * self.width, norm(x)), 3, -1)
            q, k, v = (part.reshape(*ids.shape, -1, HEAD_WIDTH) for part in parts)
            y = nn.dot_product_attention(unit.rotary(q), unit.rotary(k), v, mask=causal)
            x += dense(self.width, y.reshape(x.shape))
            y = norm(x)
            x += dense(self.width, dense(4 * self.width, y) * nn.silu(dense(4 * self.width, y)))
        return dense(BYTES, norm(x))

    def loss(self, params: Any, tokens: jax.Array) -> jax.Array:
        logits = self.apply(params, tokens[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def optimizer(self, rate: Any, schedule: optax.Schedule) -> optax.GradientTransformation:
        return optax.adam(lambda step: rate * schedule(step))


MODELS = {"unit": UnitScaled, "standard": Standard}


def update(model: Any, optimizer: Any, state: Any, tokens: jax.Array, axis: Any = None) -> Any:
    """One step: the new parameters and optimizer state, and the loss."""
    params, optimizer_state = state
    loss, grads = jax.value_and_grad(model.loss)(params, tokens)
    if axis:
        loss, grads = jax.lax.pmean((loss, grads), axis)
    updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
    return (optax.apply_updates(params, updates), optimizer_state), loss


def read_text() -> tuple[np.ndarray, np.ndarray]:
    """The first nine tenths of the text, and the rest as sequences to validate on."""
    if FLAGS.text:
        try:
            text = pathlib.Path(FLAGS.text).expanduser().read_bytes()
        except OSError as error:
            raise app.UsageError(f"Cannot read --text: {error}") from error
    else:  # Topics quote each other, which would put training text into the validation.
        text = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))).encode()
    size = FLAGS.length + 1
    if len(text) < 10 * size:
        raise app.UsageError(f"The text has {len(text)} bytes, but --length needs {10 * size}.")
    training, held_out = np.split(np.frombuffer(text, np.uint8), [len(text) - len(text) // 10])
    return training, held_out[: len(held_out) // size * size].reshape(-1, size)


class Run(NamedTuple):
    model: str
    precision: str
    width: int
    rate: float


class Result(NamedTuple):
    curve: np.ndarray
    validation: float


@functools.lru_cache(maxsize=1)
def programs(name: str, precision: str, width: int) -> tuple[Callable[..., Any], ...]:
    """A model's `init`, `step` and `evaluate`. Runs that differ in rate or seed share them."""
    model = MODELS[name](width, FLAGS.depth, **PRECISIONS[precision])
    schedule = optax.warmup_cosine_decay_schedule(0, 1, FLAGS.steps // 10, FLAGS.steps)

    def init(seed: int) -> Any:
        params = model.init(jax.random.key(seed), jnp.zeros((1, FLAGS.length), int))
        return (params, model.optimizer(1.0, schedule).init(params)), jnp.zeros(FLAGS.steps)

    def step(state: Any, tokens: jax.Array, rate: jax.Array, number: jax.Array) -> Any:
        learned, loss = update(model, model.optimizer(rate, schedule), state[0], tokens, AXIS)
        return (learned, state[1].at[number].set(loss)), loss

    def evaluate(params: Any, sequences: jax.Array) -> jax.Array:
        loss = lambda tokens: model.loss(params, tokens[None].astype(int))
        return jax.lax.map(loss, sequences, batch_size=FLAGS.batch).mean()

    return jax.jit(init), jax.pmap(step, AXIS, in_axes=(0, 0, None, None)), jax.jit(evaluate)


def train(run: Run, seed: int, text: np.ndarray, held_out: np.ndarray) -> Result:
    init, step, evaluate = programs(run.model, run.precision, run.width)
    name = f"{run.model}-{run.precision}-width{run.width}-rate{run.rate}-seed{seed}"
    settings = {flag: FLAGS[flag].value for flag in ("depth", "length", "batch", "steps")}
    checkpoints = distributed.Checkpoints(settings | {"text": zlib.crc32(text)}, name)
    done, state = checkpoints.restore(init(seed))
    state, quiet = distributed.replicate(state), not distributed.is_first()
    for number in (bar := tqdm.trange(done, FLAGS.steps, desc=name, disable=quiet, mininterval=1)):
        # A batch depends on the step's number alone, so a resumed run sees the same ones.
        generator = np.random.default_rng([seed, number])
        starts = generator.integers(len(text) - FLAGS.length, size=(FLAGS.batch, 1))
        tokens = distributed.split(text[starts + np.arange(FLAGS.length + 1)].astype(np.int32))
        state, loss = step(state, tokens, np.float32(run.rate), np.int32(number))
        bar.set_postfix(loss=f"{distributed.unreplicate(loss):.3f}", refresh=False)
        checkpoints.save(number + 1, state, last=number + 1 == FLAGS.steps)
    (params, _), curve = distributed.unreplicate(state)
    return Result(curve, float(evaluate(params, held_out)))


def chosen_runs() -> list[Run]:
    precisions = FLAGS.precision or (["float32"] if FLAGS.sweep else ["float32", "fp8_static"])
    widths = FLAGS.width or (["32", "96", "256"] if FLAGS.sweep else ["64"])
    for flag, values, known in (
        ("model", FLAGS.model, MODELS),
        ("precision", precisions, PRECISIONS),
    ):
        if not values or not set(values) <= set(known):
            raise app.UsageError(f"--{flag} takes any of {', '.join(known)}, got {values}.")
    if not all(
        width.isdecimal() and int(width) and int(width) % HEAD_WIDTH == 0 for width in widths
    ):
        raise app.UsageError(f"--width takes multiples of {HEAD_WIDTH}, got {widths}.")
    if FLAGS.learning_rate is not None and not (FLAGS.learning_rate > 0 and len(FLAGS.model) == 1):
        raise app.UsageError(
            f"--learning_rate must be positive, and for one --model: good rates are {RATES}."
        )
    octaves = range(-FLAGS.octaves, FLAGS.octaves + 1) if FLAGS.sweep else [0]
    choices = itertools.product(FLAGS.model, precisions, widths, octaves)
    return [Run(m, p, int(w), (FLAGS.learning_rate or RATES[m]) * 2.0**o) for m, p, w, o in choices]


def print_table(results: dict[Run, list[Result]]) -> None:
    losses = {run: [result.validation for result in seeds] for run, seeds in results.items()}
    title = f"Nats per byte, mean of {FLAGS.seeds}"
    table = Table(*Run._fields, "validation", "range", "to float32", title=title)
    for run, values in losses.items():
        baseline = losses.get(run._replace(precision="float32"), values)
        change = "" if baseline is values else f"{np.mean(values) / np.mean(baseline) - 1:+.2%}"
        numbers = f"{run.rate:.3g}", f"{np.mean(values):.4f}", f"{np.ptp(values):.4f}", change
        table.add_row(run.model, run.precision, str(run.width), *numbers)
    rich.print(table)


def draw_curve(axes: Any, runs: dict[Run, list[Result]], label: str) -> None:
    """The training loss, as a mean over seeds and over a window of steps."""
    (seeds,) = runs.values()
    window = math.ceil(FLAGS.steps / 25)
    curve = np.convolve(np.mean([r.curve for r in seeds], 0), np.ones(window) / window, "valid")
    thickness = max(6 * 0.58 ** len(axes.lines), 1)  # Curves that coincide all stay visible.
    axes.plot(np.arange(len(curve)) + window, curve, label=label, linewidth=thickness)
    axes.set(xlabel="step", ylabel="training loss (nats per byte)")


def draw_sweep(axes: Any, runs: dict[Run, list[Result]], label: str) -> None:
    """The validation loss against the rate, with a ring around the best."""
    rates = [run.rate for run in runs]
    losses = [np.mean([result.validation for result in seeds]) for seeds in runs.values()]
    (line,) = axes.plot(rates, losses, ".-", label=label)
    best = np.argsort(losses)[0]  # NaN sorts last.
    axes.plot(rates[best], losses[best], "o", color=line.get_color(), fillstyle="none", ms=11)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="peak learning rate", ylabel="validation loss (nats per byte)")


def plot(results: dict[Run, list[Result]], path: pathlib.Path) -> None:
    models = list(dict.fromkeys(run.model for run in results))
    figure = Figure((4.5 * len(models), 3.6), layout="constrained")
    panels = dict(zip(models, figure.subplots(1, len(models), sharey=True, squeeze=False)[0]))
    for (model, precision, width), runs in itertools.groupby(results, lambda run: run[:3]):
        draw = draw_sweep if FLAGS.sweep else draw_curve
        draw(panels[model], {run: results[run] for run in runs}, f"{precision}, width {width}")
    for model, axes in panels.items():
        axes.set_title(model)
        axes.grid(alpha=0.3)
        axes.legend()
        axes.label_outer()
    figure.savefig(path, dpi=110)


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    runs, data, path = chosen_runs(), read_text(), pathlib.Path(FLAGS.plot).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    distributed.start()
    results = {run: [train(run, seed, *data) for seed in range(FLAGS.seeds)] for run in runs}
    if distributed.is_first():
        print_table(results)
        plot(results, path)
        print(f"Drew {path}")


if __name__ == "__main__":
    app.run(main)
