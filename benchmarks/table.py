"""Measures the manual's table of speed and memory, with the peers in the same run.

    python -m benchmarks.table [--only memory,training] [--out results.json]

Qwix and AQT take part where they import. It runs on whatever device JAX picks.
"""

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
import rich
from absl import app, flags
from rich.table import Table

import qscale
from benchmarks import peers
from benchmarks.models import RNGS, backward_reads, blocks, stack, step, temporaries
from qscale.benchmark import compare

Row = tuple[str, dict[str, float]]
MLP, IMAGES = (2048, 512), (64, 32, 32, 64)
_ROUNDS = flags.DEFINE_integer("rounds", 11, "Measurements of each time.", 1)
_OUT = flags.DEFINE_string("out", None, "A JSON file for the figures.")


def normal(shape: tuple[int, ...], dtype: Any = jnp.float32) -> jax.Array:
    return jax.random.normal(jax.random.key(len(shape)), shape, dtype)


def contenders(shape: tuple[int, ...], depth: int, *presets: str, **options: Any) -> dict[str, Any]:
    """The float model, it under remat, ours and the peers'. All take the same variables."""
    make = functools.partial(stack, width=shape[-1], depth=depth, conv=len(shape) > 2, **options)
    flax = make(None)
    ours = {name: make(name) for name in presets}
    theirs = peers.for_training(flax, conv=len(shape) > 2)
    return {"float": flax, "float, remat": flax.clone(remat=True)} | ours | theirs


def ratios(calls: dict[str, Any]) -> dict[str, float]:
    """Each call's time over the first one's, and that one's in milliseconds."""
    timings = compare(calls, rounds=_ROUNDS.value)
    first, *others = timings
    shares = {name: timings[name].ratio(timings[first]) for name in others}
    return {f"{first}, ms": timings[first].median * 1e3} | shares


def step_ratios(models: dict[str, Any], x: jax.Array, wrap: Any = step) -> dict[str, float]:
    init = lambda model: jax.jit(model.init)(RNGS, x)
    return ratios({name: (wrap(m), (init(m), x, RNGS)) for name, m in models.items()})


def memory() -> Iterator[Row]:
    """MiB."""
    for label, measure, shape, depth, presets in (
        ("backward reads, MLP", backward_reads, (4096, 1024), 8, ("w8a8", "w4a4", "binary")),
        ("backward reads, conv", backward_reads, IMAGES, 6, ("w8a8",)),
        ("temporaries, MLP", temporaries, MLP, 8, ("w8a8", "w8a8g8")),
        ("temporaries, conv", temporaries, IMAGES, 6, ("w8a8", "w8a8g8")),
        ("temporaries, MLP 12 × 777", temporaries, (3001, 777), 12, ("w8a8", "w8a8g8")),
    ):
        yield label, {n: measure(m, shape) for n, m in contenders(shape, depth, *presets).items()}


def checkpoint() -> Iterator[Row]:
    """32 transformer blocks."""
    models = {"nn.remat": blocks(nn.remat), "qscale.checkpoint": blocks(qscale.checkpoint)}
    everything = models | {"none": blocks(lambda block: block)}
    quantized = qscale.quantize_model(everything["none"], "w8a8")
    sizes = {n: temporaries(m, (2048, 256)) for n, m in (everything | {"w8a8": quantized}).items()}
    yield "temporaries, MiB", sizes
    yield "step time", step_ratios(models, normal((2048, 256)))


def training() -> Iterator[Row]:
    """Step time over float's."""
    for shape, depth, dtype, more in (
        (MLP, 8, jnp.float32, ("w4a4", "binary", "fp8")),
        (IMAGES, 6, jnp.float32, ()),
        ((1501, 777), 5, jnp.float32, ()),
        ((4096, 384), 6, jnp.bfloat16, ()),
        ((19, 27, 27, 45), 4, jnp.float32, ()),
    ):
        models = contenders(shape, depth, "w8a8", "w8a8g8", *more, dtype=dtype)
        yield f"{depth} layers, {shape}, {dtype.dtype}", step_ratios(models, normal(shape, dtype))


def crossover() -> Iterator[Row]:
    """Step time over float's, for 4 square layers on as many rows; and without jit."""
    configs = None, "w8a8", "w8a8g8"
    for size in 32, 64, 128, 256, 512, 1024:
        models = {name or "float": stack(name, size, 4) for name in configs}
        yield f"{size}", step_ratios(models, normal((size, size)))
        if size in (32, 1024):
            eager = lambda model: step(model).__wrapped__
            yield f"{size}, eager", step_ratios(models, normal((size, size)), eager)


def _packed(layer: Callable[..., nn.Module], x: jax.Array, *presets: str) -> dict[str, Any]:
    flax = layer(config=None)
    variables = flax.init(RNGS, x)
    calls = {"float": (jax.jit(flax.apply), (variables, x))}
    for name in presets:
        model = layer(config=name)
        calls[name] = jax.jit(model.apply), (qscale.pack(model, variables, x), x)
    return calls


def inference() -> Iterator[Row]:
    """Time from packed kernels over float's. Quantizing the input is included."""
    for rows, length, columns, dtype in (
        *((rows, 4096, 4096, jnp.float32) for rows in (1, 16, 256)),
        (3, 2816, 7001, jnp.float32),
        (8, 3072, 3072, jnp.bfloat16),
        (1, 768, 768, jnp.float32),
        (1, 256, 256, jnp.float32),
    ):
        x, types = normal((rows, length), dtype), dict(dtype=dtype, param_dtype=dtype)
        layer = functools.partial(qscale.QuantDense, columns, **types)
        calls = _packed(layer, x, "w8a8", "w8", "w4", "w4a8", "binary")
        calls |= peers.for_inference(nn.Dense(columns, **types), *calls["float"][1])
        yield f"dense {rows} × {length} × {columns}, {dtype.dtype}", ratios(calls)
    for shape in IMAGES, (5, 19, 19, 256):
        layer = functools.partial(qscale.QuantConv, shape[-1], (3, 3))
        yield f"conv {shape}", ratios(_packed(layer, normal(shape), "w8a8", "binary"))


def compilation() -> Iterator[Row]:
    """Time to trace and compile a step, from empty caches, over float's."""
    for shape, depth in (MLP, 8), (IMAGES, 6):
        models, x = contenders(shape, depth, "w8a8", "w8a8g8"), normal(shape)
        seconds: dict[str, list[float]] = {name: [] for name in models}
        for _ in range(5):
            for name, model in models.items():
                variables = jax.eval_shape(model.init, RNGS, x)
                jax.clear_caches()
                start = time.perf_counter()
                step(model).lower(variables, x, RNGS).compile()
                seconds[name].append(time.perf_counter() - start)
        flax = seconds.pop("float")
        shares = {name: float(np.median(np.divide(s, flax))) for name, s in seconds.items()}
        yield f"{depth} layers, {shape}", {"float, ms": float(np.median(flax)) * 1e3} | shares


PARTS = {f.__name__: f for f in (memory, checkpoint, training, crossover, inference, compilation)}
_ONLY = flags.DEFINE_list("only", list(PARTS), "The parts to measure.")
flags.register_validator("only", lambda names: set(names) <= set(PARTS), f"Choose {list(PARTS)}.")


def main(argv: list[str]) -> None:
    results: dict[str, Any] = {"machine": f"{jax.devices()[0].device_kind}, jax {jax.__version__}"}
    print(results["machine"])
    for name in _ONLY.value:
        results[name] = dict(PARTS[name]())
        columns = list(dict.fromkeys(column for row in results[name].values() for column in row))
        table = Table("", *columns, title=f"{name}: {PARTS[name].__doc__}")
        for label, row in results[name].items():
            table.add_row(label, *(f"{row[c]:.4g}" if c in row else "" for c in columns))
        rich.print(table)
        if _OUT.value:
            pathlib.Path(_OUT.value).write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    app.run(main)
