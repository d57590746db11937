"""`save` and `load`."""

import contextlib
import json
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import safetensors
import safetensors.numpy

from qscale.io import checksums, layout, nodes
from qscale.io.layout import quoted, shortened
from qscale.io.like import filled
from qscale.transform.trees import from_nnx, is_array

VERSION = 2
MOST_HEADER_BYTES = 32 * 2**20
_VERSION_KEY, _TREE_KEY = "qscale.version", "qscale.tree"


@contextlib.contextmanager
def _prefixed(prefix: str) -> Iterator[None]:
    """Completes the sentence of a ValueError, which names only the problem."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{prefix}: {error}.") from error


def _check_header_size(size: int) -> None:
    if size > MOST_HEADER_BYTES:
        raise ValueError(
            f"its header takes {size:,} bytes or more, and the limit is {MOST_HEADER_BYTES:,}"
        )


def _check_header_of(path: Any) -> None:
    with open(path, "rb") as file:  # Python's errors name the file and the cause.
        size = int.from_bytes(file.read(8), "little")
    if size < os.path.getsize(path):  # Otherwise it is no header's size, as safetensors will say.
        _check_header_size(size)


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
        # The loader's own checks, so that no file which it would refuse replaces a good one.
        with _prefixed(f"Cannot save {path}"):
            _check_header_of(new)
            with safetensors.safe_open(new, "numpy", backend="pread") as written:
                _checked_tree(written)
        with new.open("r+b") as file:
            os.fsync(file.fileno())
        # safetensors makes its files private. Ours gets the mode that `open` would leave.
        ordinary.touch()
        shutil.copymode(path if path.exists() else ordinary, new)
        new.replace(path)


def _is_tree(x: Any) -> bool:
    """Whether `x` is an array or a container, and not a lone static leaf like a Linen module."""
    return is_array(x) or nodes.branch(x) is not None


def save(path: str | os.PathLike[str], packed: Any) -> None:
    """Writes parameters, packed or not, to a safetensors file.

    The file appears whole or not at all: after a failure, one that was there is unchanged.

    Args:
        path: The file.
        packed: Linen variables, an NNX model or `nnx.State`, or any other pytree, such as an
            Equinox module. Its arrays and numbers are stored. Its classes and its other leaves,
            such as functions, are not: `load` takes them from `like`.

    Raises:
        TypeError: If an array has a dtype that a file cannot hold, or a dict of variables has a
            leaf that is no array or number.
        ValueError: If `load` would refuse the file.
    """
    target, variables = pathlib.Path(path).resolve(), packed
    if from_nnx(variables, "Module", "State"):
        from qscale.io.nnx import values

        variables = values(variables)
    if not _is_tree(variables):
        raise TypeError(
            "save takes a dict of variables, an NNX model or another pytree of arrays, got "
            f"{type(variables).__name__}."
        )
    tensors: dict[str, Any] = {}
    with _prefixed(f"Cannot save {target}"):
        # A dict of variables is loaded with no `like`, which could supply what is left out.
        tree = layout.describe(
            variables, (), tensors, omit_static=not isinstance(variables, Mapping)
        )
        text = json.dumps(tree, ensure_ascii=False, separators=(",", ":"))
        _check_header_size(len(text.encode()) + sum(map(len, tensors)))
    metadata = {_VERSION_KEY: str(VERSION), _TREE_KEY: text} | checksums.as_metadata(text, tensors)
    _write_atomically(target, tensors, metadata)


def _check_version(path: Any, metadata: Mapping[str, str]) -> None:
    version = metadata.get(_VERSION_KEY)
    if version is None:
        raise ValueError(
            f"{path} is a safetensors file, but qscale.save did not write it: its metadata has no "
            f"{_VERSION_KEY!r}. Read it with the safetensors library."
        )
    if version not in ("1", str(VERSION)):
        newer = version.isdecimal() and float(version) > VERSION
        advice = "It is newer: upgrade qscale." if newer else "The file is damaged."
        raise ValueError(
            f"{path} has format version {quoted(version)}, and this qscale reads 1 to {VERSION}. "
            f"{advice}"
        )


def _checksums(file: Any) -> dict[str, str]:
    """The checksum of each tensor. Version 1 has none."""
    metadata = file.metadata()
    if metadata[_VERSION_KEY] != "1":
        return checksums.from_metadata(metadata, metadata.get(_TREE_KEY, ""), file.keys())
    if any(key in metadata for key in checksums.KEYS):
        raise ValueError("it has checksums, but says that it is of version 1")
    return {}


def _checked_tree(file: Any) -> Any:
    """The description of the variables, once it agrees with the header. No tensor is read."""
    unclaimed = set(file.keys())

    def shape(name: str, dtype: Any) -> jax.ShapeDtypeStruct:
        if name not in unclaimed:
            raise ValueError(f"it lacks the tensor {quoted(name)}")
        unclaimed.remove(name)
        header = file.get_slice(name)
        stored, sizes = header.get_dtype(), header.get_shape()
        if stored not in (layout.DTYPES if dtype is None else ("U8",)):
            raise ValueError(f"the tensor {quoted(name)} has the unexpected dtype {stored}")
        if len(sizes) > layout.MOST_AXES:
            raise ValueError(
                f"the tensor {quoted(name)} has {len(sizes)} axes, and the limit is "
                f"{layout.MOST_AXES}"
            )
        return jax.ShapeDtypeStruct(sizes, dtype or jnp.dtype(layout.DTYPES[stored]))

    try:
        tree = json.loads(file.metadata().get(_TREE_KEY, ""))
    except json.JSONDecodeError as error:
        raise ValueError(f"its metadata has no JSON under {_TREE_KEY!r}") from error
    except RecursionError as error:
        raise ValueError(f"it is nested over {layout.MOST_LEVELS} levels deep") from error
    if not _is_tree(layout.build(tree, (), shape)):
        raise ValueError(f"its {_TREE_KEY!r} describes no array or container")
    if unclaimed:
        raise ValueError(f"nothing describes its tensor {quoted(min(unclaimed))}")
    return tree


def _read(path: Any, file: Any) -> Any:
    _check_version(path, file.metadata() or {})
    with _prefixed(f"{path} is damaged"):
        sums = _checksums(file)
    with _prefixed(f"{path} is inconsistent"):
        tree = _checked_tree(file)

    def tensor(name: str, dtype: Any) -> Any:
        array = file.get_tensor(name)
        if name in sums:
            checksums.verify(name, array, sums[name])
        array = array if dtype is None else array.view(dtype)
        if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            return array  # JAX would narrow its 64 bits.
        # Waiting frees this tensor's buffer before the next is read.
        return jax.device_put(array).block_until_ready()

    with _prefixed(f"{path} is damaged"):
        return layout.build(tree, (), tensor)


def load(path: str | os.PathLike[str], like: Any = None, *, model: Any = None) -> Any:
    """Reads what `save` wrote. Kernels stay packed, and nothing in the file is executed.

    Args:
        path: The file.
        like: An NNX model to fill in place, or another pytree whose classes and static leaves the
            result is to have. It may be float, packed or abstract, as from `nnx.eval_shape` or
            `eqx.filter_eval_shape`. The result is sharded as its arrays are.
        model: Another name for `like`.

    Returns:
        Dicts, lists and tuples if there is no `like`. Otherwise the NNX model itself, or a new
        tree with the file's arrays and numbers in place of `like`'s.

    Raises:
        ValueError: If the file is truncated, foreign, inconsistent, over a limit or newer, before
            any tensor is read; if a tensor does not match its checksum; or if the file does not
            fit `like`, which is then unchanged.
        TypeError: If `like` is no pytree of arrays, as a Linen module is not.

    Example:
        >>> qscale.save(path, qscale.pack(apply, mlp, x))
        >>> packed = qscale.load(path, eqx.filter_eval_shape(make_mlp, key))
    """
    if like is not None and model is not None:
        raise TypeError("load takes `like` or `model`, which mean the same, and got both.")
    like = model if like is None else like
    is_nnx_model = from_nnx(like, "Module")
    if from_nnx(like, "State"):
        raise TypeError("load fills an NNX model, not its State. Pass the model itself.")
    if not (like is None or is_nnx_model or _is_tree(like)):
        raise TypeError(
            f"load fills only NNX models and pytrees of arrays, got {type(like).__name__}. For "
            "Linen, call model.apply(qscale.load(path), x)."
        )
    with _prefixed(f"Cannot load {path}"):
        _check_header_of(path)
    try:
        # Mapping the file instead would hold its pages beside our copy.
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            variables = _read(path, file)
    except safetensors.SafetensorError as error:
        cause = shortened(str(error))
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {cause}") from None
    if like is None:
        return variables
    if not is_nnx_model:
        return filled(like, variables)
    from qscale.io.nnx import restore

    return restore(like, variables)
