"""Times several functions side by side."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

Contender = tuple[Callable[..., Any], Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Timing:
    """One contender's times, in seconds.

    Attributes:
        rounds: The time of one call, in each round.
        compile: How much longer the first call took, which traced and compiled.
        recompilations: Compilations after the first call. If any, the times include them.
    """

    rounds: tuple[float, ...]
    compile: float
    recompilations: int

    @property
    def median(self) -> float:
        """The median time of a call."""
        return float(np.median(self.rounds))

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        low, high = np.percentile(self.rounds, [25, 75])
        return float(high - low) / self.median

    def ratio(self, baseline: "Timing") -> float:
        """The median over rounds of this time divided by the baseline's, which cancels drift."""
        return float(np.median(np.divide(self.rounds, baseline.rounds)))

    def __str__(self) -> str:
        again = f", {self.recompilations} recompilations" if self.recompilations else ""
        return (
            f"{self.median * 1e3:.3g} ms ± {self.spread:.0%}, compile {self.compile:.2f} s{again}"
        )


@contextlib.contextmanager
def _compilations() -> Iterator[list[float]]:
    durations = []

    def listener(event: str, duration_secs: float, **kwargs: Any) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            durations.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield durations
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def _time(contender: Contender, calls: int) -> float:
    function, args = contender
    start = time.perf_counter()
    for _ in range(calls):
        result = function(*args)
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def compare(
    contenders: Mapping[str, Contender], *, rounds: int = 15, round_seconds: float = 0.01
) -> dict[str, Timing]:
    """Times each `function(*args)`, as it is given: jit it yourself, or time it eagerly.

    The contenders take turns, each round starting with another, so that all see the same machine.
    The clock waits for the device, and no result is copied to the host.

    Args:
        contenders: (function, args), by name.
        rounds: How many times each is measured.
        round_seconds: A short call is repeated, within a round, for about this long.
    """
    if rounds < 1:
        raise ValueError(f"rounds must be at least 1, got {rounds!r}.")
    names = list(contenders)
    jax.block_until_ready([args for _, args in contenders.values()])
    first, calls = {}, {}
    times: dict[str, list[float]] = {name: [] for name in names}
    recompiled = dict.fromkeys(names, 0)
    with _compilations() as compilations:

        def measure(name: str, count: int) -> float:
            compilations.clear()
            seconds = _time(contenders[name], count)
            recompiled[name] += len(compilations)
            return seconds

        for name in names:
            first[name] = _time(contenders[name], 1)
            calls[name] = max(math.ceil(round_seconds / measure(name, 1)), 1)
        for turn in range(rounds):
            for place in range(len(names)):
                name = names[(turn + place) % len(names)]
                times[name].append(measure(name, calls[name]))
    return {
        name: Timing(tuple(t), max(first[name] - float(np.median(t)), 0), recompiled[name])
        for name, t in times.items()
    }
