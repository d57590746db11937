"""`save` and `load`."""

import json
import os
import pathlib
import shutil
import tempfile
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import safetensors
import safetensors.numpy

from qscale.model import layout
from qscale.model.program import from_nnx

VERSION = 1
_VERSION_KEY, _TREE_KEY = "qscale.version", "qscale.tree"


def _write_atomically(path: pathlib.Path, tensors: Any, metadata: dict[str, str]) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: there is no folder {path.parent}.")
    if path.exists() and not path.is_file():
        raise ValueError(f"Cannot save {path}: it exists, and is not a file.")
    with tempfile.TemporaryDirectory(prefix=".qscale-", dir=path.parent) as folder:
        new, ordinary = pathlib.Path(folder, "new"), pathlib.Path(folder, "ordinary")
        try:
            safetensors.numpy.save_file(tensors, new, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot save {path}: {error}") from error
        with new.open("r+b") as file:
            os.fsync(file.fileno())
        # safetensors makes its files private. Ours gets the mode that `open` would leave.
        ordinary.touch()
        shutil.copymode(path if path.exists() else ordinary, new)
        new.replace(path)


def save(path: str | os.PathLike[str], packed: Any) -> None:
    """Writes variables, packed or not, to a safetensors file.

    The file appears whole or not at all: after a failure, one that was there is unchanged.

    Args:
        path: The file.
        packed: Linen variables, or an NNX model or `nnx.State`.
    """
    target, variables = pathlib.Path(path).resolve(), packed
    if from_nnx(variables, "Module", "State"):
        from qscale.model.nnx import values

        variables = values(variables)
    if not isinstance(variables, Mapping):
        raise TypeError(
            f"save takes a dict of variables or an NNX model, got {type(variables).__name__}."
        )
    tensors: dict[str, Any] = {}
    tree = layout.describe(variables, (), tensors)
    text = json.dumps(tree, ensure_ascii=False, separators=(",", ":"))
    _write_atomically(target, tensors, {_VERSION_KEY: str(VERSION), _TREE_KEY: text})


def _check_version(path: Any, metadata: Mapping[str, str]) -> None:
    version = metadata.get(_VERSION_KEY)
    if version is None:
        raise ValueError(
            f"{path} is a safetensors file, but qscale.save did not write it: its metadata has no "
            f"{_VERSION_KEY!r}. Read it with the safetensors library."
        )
    if version != str(VERSION):
        newer = version.isdecimal() and float(version) > VERSION
        advice = "It is newer: upgrade qscale." if newer else "The file is damaged."
        raise ValueError(
            f"{path} has format version {version!r}, and this qscale reads {VERSION}. {advice}"
        )


def _checked_tree(file: Any) -> Any:
    """The description of the variables, once it agrees with the header. No tensor is read."""
    unclaimed = set(file.keys())

    def shape(name: str, dtype: Any) -> jax.ShapeDtypeStruct:
        if name not in unclaimed:
            raise ValueError(f"it lacks the tensor {name!r}")
        unclaimed.remove(name)
        header = file.get_slice(name)
        stored = header.get_dtype()
        if stored not in (layout.DTYPES if dtype is None else ("U8",)):
            raise ValueError(f"the tensor {name!r} has the unexpected dtype {stored}")
        return jax.ShapeDtypeStruct(header.get_shape(), dtype or jnp.dtype(layout.DTYPES[stored]))

    try:
        tree = json.loads(file.metadata().get(_TREE_KEY, ""))
    except json.JSONDecodeError as error:
        raise ValueError(f"its metadata has no JSON under {_TREE_KEY!r}") from error
    if not isinstance(layout.build(tree, (), shape), dict):
        raise ValueError(f"its {_TREE_KEY!r} describes no dict")
    if unclaimed:
        raise ValueError(f"nothing describes its tensor {min(unclaimed)!r}")
    return tree


def _read(path: Any, file: Any) -> Any:
    _check_version(path, file.metadata() or {})
    try:
        tree = _checked_tree(file)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is inconsistent: {error}.") from error

    def tensor(name: str, dtype: Any) -> Any:
        array = file.get_tensor(name)
        array = array if dtype is None else array.view(dtype)
        if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            return array  # JAX would narrow its 64 bits.
        # Waiting frees this tensor's buffer before the next is read.
        return jax.device_put(array).block_until_ready()

    return layout.build(tree, (), tensor)


def load(path: str | os.PathLike[str], model: Any = None) -> Any:
    """Reads what `save` wrote. Kernels stay packed, and nothing in the file is executed.

    Args:
        path: The file.
        model: An NNX model to fill in place. It may be abstract, from `nnx.eval_shape`.

    Returns:
        The variables as nested dicts, or else `model`.

    Raises:
        ValueError: If the file is truncated, foreign, inconsistent or newer, before any tensor is
            read; or if it does not fit `model`, which is then unchanged.
    """
    if model is not None and not from_nnx(model, "Module"):
        raise TypeError(
            f"load fills only NNX models, got {type(model).__name__}. For Linen, call "
            "model.apply(qscale.load(path), x)."
        )
    open(path, "rb").close()  # Python's errors name the file and the cause.
    try:
        # Mapping the file instead would hold its pages beside our copy.
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            variables = _read(path, file)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from error
    if model is None:
        return variables
    from qscale.model.nnx import restore

    return restore(model, variables)
