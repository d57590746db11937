"""Runs the kernel tests on this machine's GPU, then times kernels, steps and 4-bit layers.

    python benchmarks/gpu.py --out results

It prints a table for each section, and writes every figure to gpu.json in the given folder.
"""

# ruff: noqa: E402
import argparse
import concurrent.futures
import functools
import json
import math
import os
import pathlib
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

ROOT = pathlib.Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The tests share the GPU.

import flax.linen as nn
import jax
import jax.numpy as jnp

import qscale
from benchmarks import peers
from qscale import Quantizer
from qscale.benchmark import compare
from qscale.numerics.encoding import Request
from qscale.numerics.random import make_seed
from qscale.ops import backend

Row = dict[str, Any]
Call = tuple[Callable[..., Any], tuple[Any, ...]]
BF16, F32 = jnp.bfloat16, jnp.float32
STOCHASTIC = Quantizer("int8", rounding="stochastic")
IMPLEMENTATIONS = ("xla", "pallas", "auto")


def codes(quantizer: Quantizer | str, axis: int, x: jax.Array, implementation: str) -> Any:
    key = jax.random.key(0)
    return qscale.quantize(x, quantizer, axis=axis, key=key, implementation=implementation)


def values(quantizer: Quantizer | str, x: jax.Array, implementation: str) -> Any:
    return qscale.fake_quantize(x, quantizer, implementation=implementation)


def operand(quantizer: Quantizer | str, axis: int, x: jax.Array, implementation: str) -> Any:
    """What a layer makes of an operand: levels, scales and the mask."""
    request = Request(Quantizer(quantizer) if isinstance(quantizer, str) else quantizer, (axis,))
    coded, mask = backend.encode(x, {}, None, request, implementation)
    return coded.levels, coded.scale, mask


def both_ways(x: jax.Array, implementation: str) -> Any:
    """What the backward pass of `w8a8g8` makes of its cotangent."""
    uses = []
    for axis, fold in ((1, x[:1]), (0, x[:, :1])):
        seed = make_seed(jax.random.key(axis), "grad")
        uses.append((jnp.abs(fold.astype(F32)), seed, Request(STOCHASTIC, (axis,), cotangent=True)))
    return [(c.levels, c.scale) for c, _ in backend.encode_cotangent(x, uses, implementation)]


def sign(x: jax.Array, implementation: str) -> Any:
    return qscale.sign(x, implementation=implementation)


partial = functools.partial
ABSMAX = partial(codes, "int8", 1)
# name: (function, dtype, how many times it reads its input)
KERNELS: dict[str, tuple[Callable[..., Any], Any, int]] = {
    "sign, float32": (sign, F32, 1),
    "sign": (sign, BF16, 1),
    "sign, int8": (sign, jnp.int8, 1),
    "sign, packed": (partial(codes, "binary", 1), BF16, 1),
    "sign, packed, float32": (partial(codes, "binary", 1), F32, 1),
    "fake-quantize int8": (partial(values, "int8"), BF16, 1),
    "fake-quantize int8, float32": (partial(values, "int8"), F32, 1),
    "fake-quantize mxfp4": (partial(values, "mxfp4"), BF16, 1),
    "absmax int8 by row": (ABSMAX, BF16, 1),
    "absmax int8 by row, float32": (ABSMAX, F32, 1),
    "absmax e4m3 by row": (partial(codes, "e4m3", 1), BF16, 1),
    "absmax int8 by block of 128": (partial(codes, Quantizer("int8", granularity=128), 1), BF16, 1),
    "mxfp8 along rows": (partial(codes, "mxfp8", 1), BF16, 1),
    "mxfp8 down columns": (partial(operand, "mxfp8", 0), BF16, 1),
    "minmax uint4, packed": (partial(codes, "uint4", 1), BF16, 1),
    "absmax int8, stochastic": (partial(codes, STOCHASTIC, 1), BF16, 1),
    "e4m3 with mask": (partial(operand, Quantizer("e4m3", scale=1.0), 1), BF16, 1),
    "binary with mask": (partial(operand, "binary", 1), BF16, 1),
    "absmax int8 by column": (partial(operand, "int8", 0), BF16, 2),
    "cotangent both ways": (both_ways, BF16, 3),
}
ROW_SHAPES = [
    (256, 1024),
    (1024, 1024),
    (2048, 2048),
    (4096, 4096),
    (100003, 72),
    (50257, 768),
    (9001, 5000),
    (4099, 14336),
    (8191, 4097),
]
# For each (rows, inputs, outputs), the speed to reach, in times bfloat16's.
STEP_TARGETS = {
    (8192,) * 3: 1.7,
    (4096,) * 3: 1.3,
    (2048,) * 3: 0.95,
    (1024,) * 3: 0.95,
    (16384, 1024, 4096): 0.95,
    (6000, 5120, 3072): 0.95,
}
STEP_CONFIGS = "w8a8g8", "fp8", "fp8_static"
# The same for each number of rows.
PACKED_TARGETS = {1: 3.0, 16: 3.0, 64: math.nan}
PACKED_LAYERS = 16
FOUR_BITS = {
    "int4": Quantizer("int4", granularity=128),
    "uint4": Quantizer("uint4", granularity=64),
    "nf4": Quantizer("nf4"),
    "mxfp4": Quantizer("mxfp4"),
}


def normal(shape: tuple[int, ...], dtype: Any, seed: int = 0) -> jax.Array:
    x = jax.random.normal(jax.random.key(seed), shape, BF16 if dtype == BF16 else F32)
    return (x * 30).astype(dtype) if dtype == jnp.int8 else x


def nbytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def time_calls(calls: Mapping[str, Call], seconds: float) -> Row:
    """Each call's median time, and the widest spread among them."""
    lowered = [jax.jit(function).lower(*args) for function, args in calls.values()]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiled = pool.map(lambda program: program.compile(), lowered)
    contenders = {name: (program, calls[name][1]) for name, program in zip(calls, compiled)}
    timings = compare(contenders, rounds=7, round_seconds=seconds)
    times = {f"{name} ms": timing.median * 1e3 for name, timing in timings.items()}
    return {**times, "spread": max(timing.spread for timing in timings.values())}


def milliseconds(functions: Mapping[str, Callable[..., Any]], *args: Any, seconds: float) -> Row:
    return time_calls({name: (function, args) for name, function in functions.items()}, seconds)


def each_way(function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {name: partial(function, implementation=name) for name in IMPLEMENTATIONS}


def kernels(flags: argparse.Namespace) -> Iterator[Row]:
    """Each kernel on 256 MiB, in rows of 8192. Negating as much float32 stands for a copy."""
    x = normal((8192 // flags.shrink,) * 2, F32)
    copy_rate = 2 * x.nbytes / milliseconds({"copy": jnp.negative}, x, seconds=0.02)["copy ms"]
    for name, (function, dtype, reads) in KERNELS.items():
        x = normal(
            (2**15 // jnp.dtype(dtype).itemsize // flags.shrink, 8192 // flags.shrink), dtype
        )
        row = milliseconds(each_way(function), x, seconds=0.02)
        moved = reads * x.nbytes + nbytes(
            jax.eval_shape(partial(function, implementation="xla"), x)
        )
        share, gain = moved / row["pallas ms"] / copy_rate, row["xla ms"] / row["pallas ms"]
        yield {"kernel": name, **row, "copy TB/s": copy_rate / 1e9, "of copy": share, "gain": gain}


def shapes(flags: argparse.Namespace) -> Iterator[Row]:
    """Absmax with a cast to int8, by row, on small and odd bfloat16 matrices."""
    for rows, columns in ROW_SHAPES:
        x = normal((rows // flags.shrink, columns), BF16)
        row = milliseconds(each_way(ABSMAX), x, seconds=0.01)
        yield {"shape": f"{len(x)} x {columns}", **row, "gain": row["xla ms"] / row["pallas ms"]}


def step(layer: nn.Module, x: jax.Array, kernel: jax.Array, cotangent: jax.Array) -> Any:
    """A layer's output and both gradients."""
    rngs = {"quant": jax.random.key(0)}
    apply = lambda x, kernel: layer.apply({"params": {"kernel": kernel}}, x, rngs=rngs)
    y, backward = jax.vjp(apply, x, kernel)
    return y, backward(cotangent)


def in_floats(preset: str) -> qscale.QuantConfig:
    """The preset's rounding, with every product in bfloat16."""
    config = qscale.preset(preset)

    def rounding(quantizer: Any, axis: int) -> Callable[[jax.Array], jax.Array]:
        return lambda x: qscale.fake_quantize(x, quantizer, axis=axis, key=jax.random.key(0))

    return qscale.QuantConfig(
        weight=rounding(config.weight, 0),
        act=rounding(config.act, 1),
        grad_dx=rounding(config.grad, 1),
        grad_dw=rounding(config.grad, 0),
    )


def gains(times: Row, config: str, names: Sequence[str]) -> Row:
    """How many times as fast as bfloat16 each contender is. It is NaN for one that is missing."""
    return {n: times["bfloat16 ms"] / times.get(f"{config} {n} ms", math.nan) for n in names}


def steps(flags: argparse.Namespace) -> Iterator[Row]:
    """A bfloat16 `QuantDense` step, in times `nn.Dense`'s speed. "floats" only rounds."""
    for shape, target in STEP_TARGETS.items():
        rows, inputs, outputs = (n // flags.shrink for n in shape)
        sizes = (rows, inputs), (inputs, outputs), (rows, outputs)
        arrays = [normal(size, BF16, seed) for seed, size in enumerate(sizes)]
        options: dict[str, Any] = dict(features=outputs, use_bias=False, dtype=BF16)
        layers: dict[str, nn.Module] = {"bfloat16": nn.Dense(**options)}
        for config in STEP_CONFIGS:
            for way in flags.implementations:
                layer = qscale.QuantDense(**options, config=config, implementation=way)
                layers[f"{config} {way}"] = layer
            layers[f"{config} floats"] = qscale.QuantDense(**options, config=in_floats(config))
            if config != "fp8_static" and peers.has_qwix():
                layers[f"{config} Qwix"] = peers.qwix_trainable(layers["bfloat16"], config)
        functions = {name: partial(step, layer) for name, layer in layers.items()}
        times = milliseconds(functions, *arrays, seconds=0.05)
        for config in STEP_CONFIGS:
            yield {
                "step": f"{config}, {rows} x {inputs} x {outputs}",
                "bfloat16 ms": times["bfloat16 ms"],
                **gains(times, config, [*flags.implementations, "floats", "Qwix"]),
                "target": target,
                "spread": times["spread"],
            }


class SideBySide(nn.Module):
    """A dense layer for each input. One alone would fit in the cache, and wait for the host."""

    features: int

    @nn.compact
    def __call__(self, inputs: jax.Array) -> list[jax.Array]:
        options: dict[str, Any] = dict(use_bias=False, dtype=BF16, param_dtype=BF16)
        return [nn.Dense(self.features, **options)(x) for x in inputs]


def packed(flags: argparse.Namespace) -> Iterator[Row]:
    """Rows times a packed 4096 x 14336 kernel, in times bfloat16's speed."""
    plain = SideBySide(14336 // flags.shrink)
    inputs = normal((PACKED_LAYERS, max(PACKED_TARGETS), 4096 // flags.shrink), BF16)
    variables = plain.init(jax.random.key(0), inputs)
    models = {"bfloat16": (plain, variables)}
    for name, weight in FOUR_BITS.items():
        for way in flags.implementations:
            model = qscale.quantize_model(plain, {"weight": weight}, implementation=way)
            models[f"{name} {way}"] = model, qscale.pack(model, variables, inputs)
    if peers.has_qwix():
        rules = {".*": peers.QWIX_INFERENCE["w4"]}
        models["int4 Qwix"] = peers.qwix_packed(plain, variables, inputs, rules)
    for rows, target in PACKED_TARGETS.items():
        x = inputs[:, :rows]
        calls = {name: (model.apply, (held, x)) for name, (model, held) in models.items()}
        times = time_calls(calls, seconds=0.05)
        for name in FOUR_BITS:
            yield {
                "product": f"{name}, {rows} rows",
                "bfloat16 ms": times["bfloat16 ms"] / PACKED_LAYERS,
                **gains(times, name, [*flags.implementations, "Qwix"]),
                "target": target,
                "spread": times["spread"],
            }


def accuracy(flags: argparse.Namespace) -> Iterator[Row]:
    """The relative error of an e4m3 product's sums, against float32 sums of the same codes."""
    cast = Quantizer("e4m3", scale=1.0)
    for length in (1024, 8192, 65536):
        for signs, shift in (("mixed", lambda x: x), ("positive", jnp.abs)):
            a, b = (shift(normal((512, length // flags.shrink), F32, seed)) for seed in range(2))
            rounded = (qscale.fake_quantize(x, cast) for x in (a, b))
            exact = jnp.einsum("ik,jk", *rounded, precision="highest")
            row: Row = {"sum": f"{a.shape[1]} terms, {signs}"}
            for way, precision in (("xla", None), ("pallas", None), ("auto", "highest")):
                options: dict[str, Any] = dict(implementation=way, precision=precision)
                y = qscale.einsum("ik,jk", a, b, config="fp8_static", **options)
                row[precision or way] = float(jnp.linalg.norm(y - exact) / jnp.linalg.norm(exact))
            yield row


SECTIONS = {
    "kernels": kernels,
    "shapes": shapes,
    "steps": steps,
    "packed": packed,
    "accuracy": accuracy,
}


def print_row(cells: Any) -> None:
    first, *rest = (f"{cell:.3g}" if isinstance(cell, float) else cell for cell in cells)
    print(f"{first:34}", *(f"{cell:>11}" for cell in rest), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=pathlib.Path, default="results", help="folder for gpu.json")
    names = ["tests", *SECTIONS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="sections to run")
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes, for a trial run")
    parser.add_argument(
        "--implementations",
        nargs="+",
        choices=IMPLEMENTATIONS,
        default=IMPLEMENTATIONS,
        help="for the steps, where 'xla' is slow to compile, and the packed layers",
    )
    flags = parser.parse_args()
    device = jax.devices()[0]
    if device.platform != "gpu":
        parser.error(f"JAX found no GPU, only {device.platform}. Install jax[cuda13].")
    flags.out.mkdir(parents=True, exist_ok=True)
    report: dict[str, Any] = {"device": device.device_kind, "jax": jax.__version__}
    print(report)
    if "tests" in flags.only:
        command = "-m pytest tests/kernels --ignore-glob *test_compile* -q --tb=short"
        workers = ["-n", str(min(os.cpu_count() or 1, 12))]
        tests = subprocess.run([sys.executable, *command.split(), *workers], cwd=ROOT)
        report["tests passed"] = tests.returncode == 0
    for name, section in SECTIONS.items():
        for row in section(flags) if name in flags.only else ():
            if name not in report:
                print(f"\n{section.__doc__}")
                print_row(row)
            print_row(row.values())
            report.setdefault(name, []).append(row)
            (flags.out / "gpu.json").write_text(json.dumps(report, indent=1))
    return int(not report.get("tests passed", True))


if __name__ == "__main__":
    sys.exit(main())
