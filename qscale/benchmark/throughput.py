"""Elements a second against size, for qscale's pointwise and quantizing functions."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qscale import functions
from qscale.benchmark.timing import Contender, Timing, compare
from qscale.numerics.block_formats import BLOCK_FORMATS
from qscale.numerics.formats import FORMATS
from qscale.numerics.quantizer import Quantizer
from qscale.ops.quantize import fake_quantize, quantize

_ROW = 1000


class Subject(NamedTuple):
    """A function to time: `call(x, implementation=...)`."""

    call: Callable[..., Any]
    has_kernel: bool = True
    has_gradient: bool = True


SUBJECTS = {
    "sign": Subject(functions.ste_sign),
    "fake-quantize": Subject(
        functools.partial(fake_quantize, quantizer=Quantizer("int8", scale=1 / 32))
    ),
    "absmax-quantize": Subject(functools.partial(quantize, quantizer="int8"), has_gradient=False),
    "hardshrink": Subject(lambda x, implementation: functions.hardshrink(x), has_kernel=False),
}


def _normal(*shape: int) -> Array:
    return jax.random.normal(jax.random.key(0), shape)


def _copy(x: Array) -> Contender:
    return jax.jit(jnp.negative), (x,)  # A true identity would be skipped.


def _contenders(subject: Subject, x: Array, backward: bool, kernels: bool) -> dict[str, Contender]:
    def contender(implementation: str, wrap: Callable[..., Any]) -> Contender:
        call = functools.partial(subject.call, implementation=implementation)
        if not backward:
            return wrap(call), (x,)
        return wrap(lambda pullback, cotangent: pullback(cotangent)), (jax.vjp(call, x)[1], x)

    curves = {"eager": contender("auto", lambda f: f), "XLA": contender("xla", jax.jit)}
    if kernels and subject.has_kernel:
        curves["Pallas"] = contender("pallas", jax.jit)
    return curves | {"copy": _copy(x)}


def _record(timing: Timing, size: int, **labels: Any) -> dict[str, Any]:
    return labels | {
        "size": size,
        "elements_per_second": size / timing.median,
        "seconds": timing.median,
        "spread": timing.spread,
        "compile_seconds": timing.compile,
        "recompilations": timing.recompilations,
    }


def against_size(sizes: Sequence[int], rounds: int, kernels: bool) -> Iterator[dict[str, Any]]:
    """A record for each function, direction, curve and size, on float32 rows of up to 1000."""
    for size in sizes:
        x = _normal(max(size // _ROW, 1), min(size, _ROW))
        for name, subject in SUBJECTS.items():
            for direction in ("forward", "backward")[: 1 + subject.has_gradient]:
                curves = _contenders(subject, x, direction == "backward", kernels)
                for curve, timing in compare(curves, rounds=rounds).items():
                    yield _record(timing, x.size, function=name, direction=direction, curve=curve)


def by_format(side: int, rounds: int) -> Iterator[dict[str, Any]]:
    """A record for each format's `fake_quantize` of a square, with its time over a copy's."""
    x = _normal(side, side)
    for name in FORMATS | BLOCK_FORMATS:
        call = jax.jit(functools.partial(fake_quantize, quantizer=name))
        timings = compare({"copy": _copy(x), name: (call, (x,))}, rounds=rounds)
        yield _record(
            timings[name], x.size, format=name, copies=timings[name].ratio(timings["copy"])
        )
