"""Importing this skips a test module where `flax.nnx` itself does not import."""

import unittest

try:
    from flax import nnx
except (ImportError, AttributeError) as error:
    raise unittest.SkipTest(f"import flax.nnx fails: {error}") from error

__all__ = ["nnx"]
