"""What this machine's CPU does fast."""

import functools
import pathlib


@functools.cache
def lacks_int8_sums() -> bool:
    """Whether it is known to be an x86 without VNNI, where int8 products are slower than floats."""
    description = pathlib.Path("/proc/cpuinfo")  # Linux's. Any other system gets int8.
    flags = description.read_text() if description.exists() else ""
    return "sse2" in flags and "vnni" not in flags
