"""Skips the tests of a package that is not installed."""

import importlib.metadata
import os
import unittest


def require(package, version=""):
    """Skips the calling module unless `package` has a version that starts with `version`.

    With QSCALE_REQUIRE_FOREIGN set, as in CI, it fails instead.
    """
    try:
        if importlib.metadata.version(package).startswith(version):
            return
    except importlib.metadata.PackageNotFoundError:
        pass
    message = f"{package} {version}* is not installed. See tests/foreign/README.md."
    if os.environ.get("QSCALE_REQUIRE_FOREIGN"):
        raise ImportError(message)
    raise unittest.SkipTest(message)
