"""Fair timings of JAX functions. `python -m qscale.benchmark` times qscale's own against size."""

from qscale.benchmark.timing import Timing, compare

__all__ = ["Timing", "compare"]
