"""The checksums of a file: a CRC-32 for its description, and one for each tensor."""

import json
import zlib
from collections.abc import Mapping

import numpy as np

from qscale.io.layout import quoted

_TREE_KEY, _TENSORS_KEY = "qscale.tree_crc32", "qscale.tensor_crc32"
KEYS = _TREE_KEY, _TENSORS_KEY


def _of_text(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def _of_tensor(tensor: np.ndarray) -> str:
    # With the dtype and shape, which one changed byte in the header can turn into others that fit.
    start = zlib.crc32(f"{tensor.dtype.name}{list(tensor.shape)}".encode())
    return f"{zlib.crc32(tensor.reshape(-1).view(np.uint8).data, start):08x}"


def as_metadata(description: str, tensors: Mapping[str, np.ndarray]) -> dict[str, str]:
    """The entries for the file's metadata."""
    sums = (_of_tensor(tensors[name]) for name in sorted(tensors))
    table = json.dumps(list(sums), separators=(",", ":"))
    return {_TREE_KEY: _of_text(description), _TENSORS_KEY: table}


def from_metadata(
    metadata: Mapping[str, str], description: str, names: list[str]
) -> dict[str, str]:
    """The checksum of each tensor, once the description has matched its own."""
    if metadata.get(_TREE_KEY) != _of_text(description):
        raise ValueError("its description does not match its checksum")
    try:
        sums = json.loads(metadata.get(_TENSORS_KEY, ""))
    except (ValueError, RecursionError):
        sums = None
    if not isinstance(sums, list) or len(sums) != len(names):
        raise ValueError(f"its {_TENSORS_KEY!r} lacks one checksum for each tensor")
    return dict(zip(sorted(names), sums))


def verify(name: str, tensor: np.ndarray, checksum: str) -> None:
    """Raises a ValueError unless the tensor is as it was written."""
    if _of_tensor(tensor) != checksum:
        raise ValueError(f"the tensor {quoted(name)} does not match its checksum")
