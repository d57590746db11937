"""What the whole-model tools cost: step, trace, their growth with depth, and loading.

python benchmarks/whole_model.py
"""

import concurrent.futures
import functools
import multiprocessing
import pathlib
import re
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
PARTS = ["step", "trace", "tools", "load"]
flags.DEFINE_multi_enum("parts", PARTS, PARTS, "To run.")
flags.DEFINE_enum("config", "w8a8", list(qscale.PRESETS), "For the step and the trace.")
flags.DEFINE_integer("width", 512, "Features of each layer.", 1)
flags.DEFINE_integer("batch", 2048, "Rows of the input.", 1)
flags.DEFINE_integer("depth", 100, "Layers of the traced model. The step has 8.", 1)
flags.DEFINE_integer("blocks", 24, "Blocks of the traced transformer.", 1)
flags.DEFINE_list("tool_depths", "40,400", "Layers of the models that the tools are given.")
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


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        x = x + nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
        return x + nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x)))), None


class Transformer(nn.Module):
    depth: int
    scanned: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if self.scanned:
            axes = dict(variable_axes={"params": 0}, split_rngs={"params": True})
            return nn.scan(nn.remat(Block), **axes, length=self.depth)()(x, None)[0]
        for _ in range(self.depth):
            x = Block()(x)[0]
        return x


def transformers(depth: int, x: jax.Array) -> dict[str, Model]:
    models, rngs = {}, {"quant": jax.random.key(1)}
    for name in ("unrolled", "scanned"):
        plain = Transformer(depth, name == "scanned")
        variables = jax.eval_shape(plain.init, jax.random.key(0), x)
        quantized = qscale.quantize_model(plain, FLAGS.config)
        models[f"{name} transformer float"] = plain.apply, variables
        models[f"{name} transformer quantized"] = (
            functools.partial(quantized.apply, rngs=rngs),
            variables,
        )
    return models


def functions(depth: int, x: jax.Array) -> dict[str, Model]:
    def mlp(params: Any, x: jax.Array) -> jax.Array:
        for w, b in params:
            x = jax.nn.relu(x @ w + b)
        return x

    width, key = x.shape[-1], jax.random.key(1)
    params = [(jax.random.normal(key, (width, width)) / width**0.5, jnp.zeros(width))] * depth
    quantized = functools.partial(qscale.quantize_fn(mlp, FLAGS.config), quant_key=key)
    return {"function float": (mlp, params), "function quantized": (quantized, params)}


def linen_models(depth: int, x: jax.Array) -> dict[str, Model]:
    plain, rngs = MLP(depth), {"quant": jax.random.key(1)}
    variables = plain.init(jax.random.key(0), x[:1])
    models = {
        "Linen float": plain,
        "Linen QuantDense": MLP(depth, functools.partial(qscale.QuantDense, config=FLAGS.config)),
        "Linen quantized": qscale.quantize_model(plain, FLAGS.config),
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
    return {"NNX float": pure(plain), "NNX quantized": pure(quantized)}


def gradient(apply: Callable[..., jax.Array]) -> Callable[..., Any]:
    return jax.grad(lambda params, x: jnp.square(apply(params, x)).mean())


def show(title: str, contenders: dict[str, Any], rounds: int) -> None:
    timings = compare(contenders, rounds=rounds)
    table = Table("model", "ms", "of float", "spread", title=title)
    for name, timing in timings.items():
        ratio = timing.ratio(timings[f"{name.rsplit(maxsplit=1)[0]} float"])
        table.add_row(name, f"{timing.median * 1e3:.1f}", f"{ratio:.2f}", f"{timing.spread:.0%}")
    rich.print(table)


def step() -> None:
    x = jax.random.normal(jax.random.key(2), (FLAGS.batch, FLAGS.width))
    models = linen_models(8, x) | nnx_models(8, x) | functions(8, x)
    contenders = {name: (jax.jit(gradient(f)), (params, x)) for name, (f, params) in models.items()}
    show(f"{FLAGS.config} gradient step, 8 × {FLAGS.width}", contenders, FLAGS.rounds)


def trace() -> None:
    x = jnp.ones((2, 16, 64))
    models = linen_models(FLAGS.depth, x) | nnx_models(FLAGS.depth, x) | functions(FLAGS.depth, x)
    models |= transformers(FLAGS.blocks, x)

    def cold(function: Callable[..., Any], params: Any) -> None:
        jax.clear_caches()
        jax.jit(function).trace(params, x)

    for name, transform in (("forward", lambda f: f), ("gradient", gradient)):
        contenders = {n: (cold, (transform(f), params)) for n, (f, params) in models.items()}
        title = f"{FLAGS.config} {name} trace from empty caches"
        show(title, contenders, min(FLAGS.rounds, 5))


def peak_bytes() -> int:
    """The most memory that this process has held. It needs Linux."""
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def run_tool(tool: str, depth: int) -> tuple[float, int]:
    """The seconds that a tool takes for the first time, and the memory that it adds."""
    x = jax.random.normal(jax.random.key(0), (32, 64))
    variables = MLP(depth).init(jax.random.key(1), x)
    act = qscale.Quantizer("int8", scale=qscale.Ema()) if tool == "calibrate" else "int8"
    model = qscale.quantize_model(MLP(depth), {"weight": "int8", "act": act, "grad": "int8"})
    calls = {
        "calibrate": lambda: qscale.calibrate(model, variables, [x, x]),
        "pack": lambda: qscale.pack(model, variables, x),
        "summary": lambda: qscale.summary(model, variables, x),
        "report": lambda: qscale.report(lambda v, x: model.apply(v, x).sum(), variables, x),
    }
    before, start = peak_bytes(), time.perf_counter()
    jax.block_until_ready(calls[tool]())
    return time.perf_counter() - start, peak_bytes() - before


def in_new_processes(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """`map`, with a new process for each call."""
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        return list(pool.map(function, *arguments))


def tools() -> None:
    depths = list(map(int, FLAGS.tool_depths))
    table = Table("tool", *(f"{depth} layers" for depth in depths), title="first call")
    for tool in ("calibrate", "pack", "summary", "report"):
        costs = in_new_processes(run_tool, [tool] * len(depths), depths)
        table.add_row(
            tool, *(f"{seconds:.1f} s, {peak / 2**20:.0f} MiB" for seconds, peak in costs)
        )
    rich.print(table)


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
    for megabytes in map(float, FLAGS.megabytes):
        with tempfile.TemporaryDirectory() as folder:
            path, count = pathlib.Path(folder, "model"), round(megabytes * 1e6 / kernel.nbytes)
            qscale.save(path, {f"layer_{i}": {"kernel": kernel} for i in range(max(count, 1))})
            seconds, peak = np.median(in_new_processes(load_once, [path] * 3), 0)
            size = path.stat().st_size
        cells = size / 1e6, seconds, seconds / size * 1e9, peak / 1e6, peak / size
        table.add_row(*(f"{cell:.4g}" for cell in cells))
    rich.print(table)


def main(argv: list[str]) -> None:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    for part in FLAGS.parts:
        {"step": step, "trace": trace, "tools": tools, "load": load}[part]()


if __name__ == "__main__":
    app.run(main)
