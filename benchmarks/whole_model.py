"""What the whole-model tools cost: step time, trace time, and loading. Also Qwix's perplexity.

python benchmarks/whole_model.py
python benchmarks/whole_model.py --parts qwix
"""

import concurrent.futures
import functools
import multiprocessing
import pathlib
import re
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import rich
from absl import app, flags
from rich.table import Table

import qscale
from qscale.benchmark import compare

FLAGS = flags.FLAGS
flags.DEFINE_multi_enum(
    "parts", ["step", "trace", "load"], ["step", "trace", "load", "qwix"], "To run."
)
flags.DEFINE_enum("config", "w8a8", list(qscale.PRESETS), "For the step and the trace.")
flags.DEFINE_integer("width", 512, "Features of each layer.", 1)
flags.DEFINE_integer("batch", 2048, "Rows of the input.", 1)
flags.DEFINE_integer("depth", 100, "Layers of the traced model. The step has 8.", 1)
flags.DEFINE_integer("rounds", 15, "Timings of each contender.", 1)
flags.DEFINE_list("megabytes", "100,300,1000", "The sizes of the loaded files.")

Model = tuple[Callable[[Any, jax.Array], jax.Array], Any]
"""A pure function of (parameters, input), and its parameters."""


class MLP(nn.Module):
    depth: int
    layer: Any = nn.Dense

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for i in range(self.depth):
            x = nn.relu(self.layer(x.shape[-1], name=f"layer_{i}")(x))
        return x


def linen_models(depth: int, x: jax.Array) -> dict[str, Model]:
    plain, rngs = MLP(depth), {"quant": jax.random.key(1)}
    variables = plain.init(jax.random.key(0), x[:1])
    models = {
        "float": plain,
        "QuantDense": MLP(depth, functools.partial(qscale.QuantDense, config=FLAGS.config)),
        "quantize_model": qscale.quantize_model(plain, FLAGS.config),
        "with an override": qscale.quantize_model(plain, None, overrides={"*": FLAGS.config}),
    }
    return {n: (functools.partial(m.apply, rngs=rngs), variables) for n, m in models.items()}


def nnx_models(depth: int, x: jax.Array) -> dict[str, Model]:
    try:
        qscale.nnx  # noqa: B018
    except ImportError as error:
        print(f"NNX is left out. {error}")
        return {}
    from flax import nnx

    def pure(model: Any) -> Model:
        graph, params, rest = nnx.split(model, nnx.Param, ...)
        return lambda params, x: nnx.merge(graph, params, rest, copy=True)(x), params

    rngs, width = nnx.Rngs(0), x.shape[-1]
    pairs = ((nnx.Linear(width, width, rngs=rngs), nnx.relu) for _ in range(depth))
    plain = nnx.Sequential(*(part for pair in pairs for part in pair))
    quantized = qscale.quantize_model(plain, FLAGS.config)
    return {"NNX float": pure(plain), "NNX quantize_model": pure(quantized)}


def gradient(apply: Callable[..., jax.Array]) -> Callable[..., Any]:
    return jax.grad(lambda params, x: jnp.square(apply(params, x)).mean())


def show(title: str, contenders: dict[str, Any], rounds: int) -> None:
    timings = compare(contenders, rounds=rounds)
    table = Table("model", "ms", "of float", "of QuantDense", "spread", title=title)
    for name, timing in timings.items():
        own_float = timings["NNX float" if name.startswith("NNX") else "float"]
        ratios = (f"{timing.ratio(other):.2f}" for other in (own_float, timings["QuantDense"]))
        table.add_row(name, f"{timing.median * 1e3:.1f}", *ratios, f"{timing.spread:.0%}")
    rich.print(table)


def step() -> None:
    x = jax.random.normal(jax.random.key(2), (FLAGS.batch, FLAGS.width))
    models = linen_models(8, x) | nnx_models(8, x)
    contenders = {name: (jax.jit(gradient(f)), (params, x)) for name, (f, params) in models.items()}
    show(f"{FLAGS.config} gradient step, 8 × {FLAGS.width}", contenders, FLAGS.rounds)


def trace() -> None:
    x = jnp.ones((FLAGS.batch, FLAGS.width))
    models = linen_models(FLAGS.depth, x) | nnx_models(FLAGS.depth, x)

    def cold(function: Callable[..., Any], params: Any) -> None:
        jax.clear_caches()
        jax.jit(function).trace(params, x)

    for name, transform in (("forward", lambda f: f), ("gradient", gradient)):
        contenders = {n: (cold, (transform(f), params)) for n, (f, params) in models.items()}
        title = f"{FLAGS.config} {name} trace from empty caches, {FLAGS.depth} layers"
        show(title, contenders, min(FLAGS.rounds, 5))


def peak_bytes() -> int:
    """The most memory that this process has held. It needs Linux."""
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def load_once(path: pathlib.Path) -> tuple[float, int]:
    jnp.zeros(1).block_until_ready()
    before, start = peak_bytes(), time.perf_counter()
    jax.block_until_ready(qscale.load(path))
    return time.perf_counter() - start, peak_bytes() - before


def load() -> None:
    weights = jax.random.normal(jax.random.key(0), (4096, 4096))
    kernel = qscale.quantize(weights, qscale.preset("w4").weight, axis=0)  # type: ignore[arg-type]
    table = Table("file, MB", "seconds", "s/GB", "peak growth, MB", "of the file")
    table.title = "load of w4 kernels, from the page cache, in a new process"
    spawn = multiprocessing.get_context("spawn")
    for megabytes in map(float, FLAGS.megabytes):
        with tempfile.TemporaryDirectory() as folder:
            path, count = pathlib.Path(folder, "model"), round(megabytes * 1e6 / kernel.nbytes)
            qscale.save(path, {f"layer_{i}": {"kernel": kernel} for i in range(max(count, 1))})
            with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
                seconds, peak = np.median(list(pool.map(load_once, [path] * 3)), 0)
            size = path.stat().st_size
        cells = size / 1e6, seconds, seconds / size * 1e9, peak / 1e6, peak / size
        table.add_row(*(f"{cell:.4g}" for cell in cells))
    rich.print(table)


def qwix() -> None:
    """Qwix's counterparts of the GPT-2 example's configs, on that example's model and text."""
    import qwix

    sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "examples"))
    import gpt2
    import quantize_gpt2 as example

    model, variables, tokenizer = gpt2.load(FLAGS.model)
    data = example.windows(
        tokenizer.encode(example.read_text(None)).ids, FLAGS.tokens, FLAGS.context
    )
    rules = {
        "w8": dict(weight_qtype="int8"),
        "w8a8": dict(weight_qtype="int8", act_qtype="int8"),
        "nf4": dict(weight_qtype="nf4", tile_size=64),
        "w4": dict(weight_qtype="int4", tile_size=128),
        "w4a8": dict(weight_qtype="int4", act_qtype="int8", tile_size=128),
    }
    table = Table("config", "perplexity", "change", title="Qwix")
    base = example.perplexity(model, variables, data, "float")
    table.add_row("float", f"{base:.3f}")
    for name, options in rules.items():
        rule = qwix.QuantizationRule(module_path=r"h_\d+/.*/c_\w+", **options)
        quantized = qwix.quantize_model(model, qwix.PtqProvider([rule]))
        shapes = jax.eval_shape(quantized.init, jax.random.key(0), data[:1])["params"]
        params = qwix.quantize_params(variables["params"], shapes)
        value = example.perplexity(quantized, {"params": params}, data, name)
        table.add_row(name, f"{value:.3f}", f"{value / base - 1:+.2%}")
    rich.print(table)


def main(argv: list[str]) -> None:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    for part in FLAGS.parts:
        {"step": step, "trace": trace, "load": load, "qwix": qwix}[part]()


if __name__ == "__main__":
    app.run(main)
