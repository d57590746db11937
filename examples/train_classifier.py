"""Trains a quantized conv net under pmap, and compares it with the same net in float.

python examples/train_classifier.py --config w4a4
python examples/train_classifier.py --config binary --optimizer bop --data FOLDER
python examples/train_classifier.py --size_budget 30000
"""

import functools
import pathlib
from collections.abc import Callable
from typing import Any

import distributed
import flax.linen as nn
import image_data
import jax
import jax.numpy as jnp
import numpy as np
import optax
import rich
import tqdm
from absl import app, flags
from distributed import AXIS
from image_data import Split
from rich.table import Table

import qscale
from qscale import QuantConfig, Quantizer
from qscale.benchmark import compare


def _learned(bits: int) -> QuantConfig:
    roles = {"weight": f"int{bits}", "act": f"uint{bits}"}
    return QuantConfig(**{r: Quantizer(f, scale=qscale.Lsq()) for r, f in roles.items()})


CONFIGS = {
    "float": QuantConfig(),
    **qscale.PRESETS,
    "lsq4": _learned(4),
    "lsq2": _learned(2),
    "ema8": QuantConfig(weight="int8", act=Quantizer("uint8", scale=qscale.Ema())),
}

FLAGS = flags.FLAGS
flags.DEFINE_enum("config", "w8a8", list(CONFIGS), "A preset, or learned or running scales.")
flags.DEFINE_string("data", None, "A folder of MNIST-format files. By default, 8×8 digits.")
flags.DEFINE_enum("optimizer", "adam", ["adam", "bop"], "bop is for --config binary.")
flags.DEFINE_integer(
    "size_budget", None, "Learn bit widths that fit the kernels in these bytes.", 1
)
flags.DEFINE_integer("epochs", None, "By default 20 for the digits, and 6 for --data.", 1)
flags.DEFINE_integer("batch", 128, "Examples in a step, over all devices.", 1)
flags.DEFINE_integer("width", 32, "Features of the first layers.", 1)
flags.DEFINE_float("learning_rate", 5e-3, "Adam's peak rate.", 0)
flags.DEFINE_integer("seed", 0, "For the initial weights, the order of examples and rounding.")
flags.DEFINE_bool("baseline", True, "Train the float model too.")


def _is_binary(config: QuantConfig) -> bool:
    return isinstance(config.act, Quantizer) and config.act.format == "binary"


class ConvNet(nn.Module):
    """Four convolutions and two dense layers, all quantized, with a batch norm after each."""

    config: QuantConfig
    width: int
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        config, width = self.config, self.width
        options = dict(use_bias=False, axis_name=AXIS)
        norm, activate = nn.BatchNorm, nn.relu
        if not config.empty:  # Keep a byte an element for the norm's backward pass, and a bit here.
            norm, activate = qscale.checkpoint(nn.BatchNorm), qscale.relu
        if _is_binary(config):  # The next layer takes the sign, which is nonlinearity enough.
            activate = lambda x: x
        norm = functools.partial(norm, not train, momentum=0.9, axis_name=AXIS)
        # One or two bits a pixel would throw the picture away.
        few_bits = isinstance(config.act, Quantizer) and config.act.element.bits <= 2
        strides = 2 if x.shape[1] >= 16 else 1, 1, 2, 1
        for i, (features, stride) in enumerate(zip((width, width, 2 * width, 2 * width), strides)):
            chosen = config.replace(act=None) if few_bits and i == 0 else config
            conv = qscale.QuantConv(features, (stride + 2,) * 2, stride, config=chosen, **options)
            x = activate(norm()(conv(x)))
        x = x.reshape(len(x), -1)
        x = activate(norm()(qscale.QuantDense(4 * width, config=config, **options)(x)))
        return norm()(qscale.QuantDense(self.classes, config=config, **options)(x))


def make_optimizer(labels: Any, steps: int) -> optax.GradientTransformation:
    def schedule(peak: float) -> optax.Schedule:
        return optax.warmup_cosine_decay_schedule(0, peak, steps // 20, steps + 1)

    adam = optax.adam(schedule(FLAGS.learning_rate))
    binary = optax.chain(adam, qscale.optim.clip_weights(1.0))
    if FLAGS.optimizer == "bop":
        binary = qscale.optim.bop(1e-6, optax.cosine_decay_schedule(3e-3, steps))
    # Steps differ a hundredfold between layers, so each moves by a share of its own size.
    relative = optax.stateless_with_tree_map(lambda update, scale: update * jnp.abs(scale))
    # To meet a budget a step may have to grow a hundredfold, however short the run.
    rate = float(np.clip(30 / steps, 0.03, 0.3)) if FLAGS.size_budget else 0.01
    # A short memory, since the size penalty's gradient fades and turns as the budget nears.
    scale = optax.chain(optax.adam(schedule(rate), b1=0, b2=0.9), relative)
    transforms = {"float": adam, "quantized": adam, "binary": binary, "scale": scale}
    return optax.partition(transforms, labels)


def make_step(model: ConvNet, optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    def step(state: Any, images: jax.Array, labels: jax.Array, number: jax.Array) -> Any:
        variables, optimizer_state = state
        rngs = {"quant": jax.random.fold_in(jax.random.key(FLAGS.seed), number)}

        def loss_fn(params: Any) -> tuple[jax.Array, Any]:
            current = variables | {"params": params}
            logits, changed = model.apply(
                current, images, train=True, rngs=rngs, mutable=["batch_stats", "quant"]
            )
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
            if FLAGS.size_budget and not model.config.empty:
                budget = dict(weights=FLAGS.size_budget, strength=30.0, fill=True)
                loss += qscale.optim.size_penalty(model, current, images, **budget)
            return loss, changed

        params = variables["params"]
        (loss, changed), grads = jax.value_and_grad(loss_fn, has_aux=True)(params)
        loss, grads = jax.lax.pmean((loss, grads), AXIS)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        changed["params"] = optax.apply_updates(params, updates)
        return (variables | changed, optimizer_state), loss

    return jax.pmap(step, AXIS, in_axes=(0, 0, 0, None))


def accuracy(model: ConvNet, variables: Any, test: Split) -> float:
    predict = jax.jit(lambda variables, images: model.apply(variables, images).argmax(-1))
    parts = np.array_split(test.images, -(-len(test.images) // 500))
    return float(np.mean(np.concatenate([predict(variables, p) for p in parts]) == test.labels))


def train(name: str, config: QuantConfig, data: Split, test: Split) -> tuple[list[str], Any]:
    """Returns the cells of the model's row in the table, and its step with arguments to time."""
    model = ConvNet(config, FLAGS.width, int(max(data.labels.max(), test.labels.max())) + 1)
    epochs, per_epoch = FLAGS.epochs or (6 if FLAGS.data else 20), len(data.labels) // FLAGS.batch
    if not per_epoch:
        raise app.UsageError(f"--batch {FLAGS.batch} is more than the {len(data.labels)} examples.")
    steps, sample = epochs * per_epoch, data.images[:256]
    variables = jax.jit(model.init)(jax.random.key(FLAGS.seed), sample)
    roles = (role for role in (config.weight, config.act) if isinstance(role, Quantizer))
    if any(role.rule.collection for role in roles):
        # With the batch's own statistics, as in training. The model's axis must exist for that.
        calibrate = lambda x: qscale.calibrate(model, variables, [x], train=True)
        variables = jax.tree.map(lambda x: x[0], jax.vmap(calibrate, axis_name=AXIS)(sample[None]))
    optimizer = make_optimizer(qscale.optim.labels(model, variables, sample), steps)

    names = "optimizer", "size_budget", "batch", "width", "learning_rate", "seed"
    settings = {"steps": steps, "examples": len(data.labels)} | {n: FLAGS[n].value for n in names}
    checkpoints = distributed.Checkpoints(settings, name)
    done, state = checkpoints.restore((variables, optimizer.init(variables["params"])))
    state, step = distributed.replicate(state), make_step(model, optimizer)

    @functools.lru_cache(maxsize=1)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([FLAGS.seed, epoch]).permutation(len(data.labels))

    def batch(number: int) -> tuple[np.ndarray, ...]:
        epoch, place = divmod(number, per_epoch)
        chosen = order(epoch)[place * FLAGS.batch :][: FLAGS.batch]
        return *(distributed.split(array[chosen]) for array in data), np.int32(number)

    quiet = not distributed.is_first()
    for number in (bar := tqdm.trange(done, steps, desc=name, disable=quiet, mininterval=1)):
        state, loss = step(state, *batch(number))
        bar.set_postfix(loss=f"{distributed.unreplicate(loss):.3f}", refresh=False)
        checkpoints.save(number + 1, state, last=number + 1 == steps)

    variables, arguments = distributed.unreplicate(state[0]), (state, *batch(0))
    memory = step.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    kernels = qscale.optim.model_size(model, variables, sample).weights
    cells = [f"{accuracy(model, variables, test):.2%}", f"{memory / 2**20:.2f} MiB"]
    return [*cells, f"{kernels:,.0f} bytes"], (step, arguments)


def chosen_configs() -> dict[str, QuantConfig]:
    name, config = FLAGS.config, CONFIGS[FLAGS.config]
    if FLAGS.size_budget:
        if FLAGS["config"].present:
            raise app.UsageError("--size_budget learns the weights' formats: leave out --config.")
        weight = Quantizer("int8", scale=qscale.StepAndRange())
        name, config = "mixed", config.replace(weight=weight)
    if FLAGS.optimizer == "bop" and not _is_binary(config):
        raise app.UsageError(f"--optimizer bop needs --config binary, got {name}.")
    return {name: config} | ({"float": CONFIGS["float"]} if FLAGS.baseline else {})


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    configs = chosen_configs()
    distributed.start()
    try:
        folder = FLAGS.data and pathlib.Path(FLAGS.data).expanduser()
        data = image_data.mnist_format(folder) if folder else image_data.digits()
    except ValueError as error:
        raise app.UsageError(str(error)) from error
    results = {name: train(name, config, *data) for name, config in configs.items()}
    # One call a round, since all processes must make the same calls.
    timings = compare({name: step for name, (_, step) in results.items()}, round_seconds=0)
    title = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    table = Table("model", "test accuracy", "step time", "training memory", "kernels", title=title)
    for name, ((score, *sizes), _) in results.items():
        table.add_row(name, score, f"{timings[name].median * 1e3:.1f} ms", *sizes)
    if distributed.is_first():
        rich.print(table)


if __name__ == "__main__":
    app.run(main)
