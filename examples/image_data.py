"""Small image data sets: scikit-learn's digits, and files in MNIST's format."""

import gzip
import math
import pathlib
import zlib
from typing import NamedTuple

import numpy as np
from sklearn import datasets, model_selection


class Split(NamedTuple):
    """Images as float32 [count, height, width, 1] in [0, 1], and their int32 classes."""

    images: np.ndarray
    labels: np.ndarray


def _split(images: np.ndarray, labels: np.ndarray, white: float) -> Split:
    return Split(images[..., None].astype(np.float32) / white, labels.astype(np.int32))


def digits() -> tuple[Split, Split]:
    """The UCI repository's 8×8 digits (Alpaydin and Kaynak). The test set is a shuffled fifth."""
    data = datasets.load_digits()
    parts = model_selection.train_test_split(
        data.images, data.target, test_size=0.2, random_state=0
    )
    return _split(*parts[0::2], white=16), _split(*parts[1::2], white=16)


def _read_idx(folder: pathlib.Path, stem: str, ndim: int) -> np.ndarray:
    # The name has a dot before "idx" in some copies of the data.
    paths = sorted(p for p in folder.glob(f"{stem}[-.]idx{ndim}-ubyte*") if p.is_file())
    if not paths:
        raise ValueError(f"{folder} has no file {stem}-idx{ndim}-ubyte, gzipped or not.")
    path, start = paths[0], 4 + 4 * ndim
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error
    if len(data) < start or data[:4] != bytes([0, 0, 8, ndim]):
        raise ValueError(f"{path} is not an IDX file of bytes with {ndim} axes.")
    shape = np.frombuffer(data, ">u4", ndim, offset=4).tolist()
    if len(data) - start != math.prod(shape):
        raise ValueError(f"{path} has {len(data) - start} bytes of data for the shape {shape}.")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def mnist_format(folder: pathlib.Path) -> tuple[Split, Split]:
    """The training and test sets in a folder of files named as MNIST's are."""

    def read(prefix: str) -> Split:
        images = _read_idx(folder, f"{prefix}-images", 3)
        labels = _read_idx(folder, f"{prefix}-labels", 1)
        if len(images) != len(labels) or not len(images):
            raise ValueError(
                f"{folder} has {len(images)} {prefix} images for {len(labels)} labels."
            )
        return _split(images, labels, white=255)

    train, test = read("train"), read("t10k")
    sizes = [split.images.shape[1:3] for split in (train, test)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"{folder} has training images of {sizes[0]} and test images of {sizes[1]}."
        )
    return train, test
