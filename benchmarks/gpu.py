"""Runs the kernel tests on this machine's GPU, then times the kernels and a dense layer's step.

    python benchmarks/gpu.py --out results

It prints a table for each section, and writes every figure to gpu.json in the given folder.
"""

# ruff: noqa: E402
import argparse
import concurrent.futures
import functools
import json
import os
import pathlib
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

ROOT = pathlib.Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The tests share the GPU.

import flax.linen as nn
import jax
import jax.numpy as jnp

import qscale
from qscale import Quantizer
from qscale.benchmark import compare
from qscale.numerics.encoding import Request
from qscale.numerics.random import make_seed
from qscale.ops import backend

Row = dict[str, Any]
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
# (rows, inputs, outputs)
STEP_SHAPES = [
    (8192,) * 3,
    (4096,) * 3,
    (2048,) * 3,
    (16384, 1024, 4096),
    (6000, 5120, 3072),
]


def normal(shape: tuple[int, ...], dtype: Any, seed: int = 0) -> jax.Array:
    x = jax.random.normal(jax.random.key(seed), shape, BF16 if dtype == BF16 else F32)
    return (x * 30).astype(dtype) if dtype == jnp.int8 else x


def nbytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def milliseconds(functions: Mapping[str, Callable[..., Any]], *args: Any, seconds: float) -> Row:
    """Each function's median time, and the widest spread among them."""
    lowered = [jax.jit(function).lower(*args) for function in functions.values()]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiled = pool.map(lambda program: program.compile(), lowered)
    contenders = {name: (program, args) for name, program in zip(functions, compiled)}
    timings = compare(contenders, rounds=7, round_seconds=seconds)
    times = {f"{name} ms": timing.median * 1e3 for name, timing in timings.items()}
    return {**times, "spread": max(timing.spread for timing in timings.values())}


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


def steps(flags: argparse.Namespace) -> Iterator[Row]:
    """A `QuantDense` step against `nn.Dense`'s, all in bfloat16."""
    for place, shape in enumerate(STEP_SHAPES):
        rows, inputs, outputs = (n // flags.shrink for n in shape)
        sizes = (rows, inputs), (inputs, outputs), (rows, outputs)
        arrays = [normal(size, BF16, seed) for seed, size in enumerate(sizes)]
        options: dict[str, Any] = dict(features=outputs, use_bias=False, dtype=BF16)
        layers = {"bfloat16": nn.Dense(**options)}
        configs = ("fp8_static", "w8a8g8") + (() if place else ("fp8",))
        for config in configs:
            for way in flags.implementations:
                layer = qscale.QuantDense(**options, config=config, implementation=way)
                layers[f"{config} {way}"] = layer
        functions = {name: partial(step, layer) for name, layer in layers.items()}
        row = milliseconds(functions, *arrays, seconds=0.05)
        for config in configs:
            base = row["bfloat16 ms"]
            times = {f"{way} ms": row[f"{config} {way} ms"] for way in flags.implementations}
            gains = {f"{way} gain": base / times[f"{way} ms"] for way in flags.implementations}
            name = f"{config}, {rows} x {inputs} x {outputs}"
            yield {"step": name, "bfloat16 ms": base, **times, "spread": row["spread"], **gains}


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


SECTIONS = {"kernels": kernels, "shapes": shapes, "steps": steps, "accuracy": accuracy}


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
        help="for the steps, where 'xla' is slow to compile",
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
