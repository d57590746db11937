"""Codes narrower than a dtype, packed along one axis into unsigned words, lowest bits first.

A width that is not a power of two is split into planes that are (6 = 4 + 2), low bits first. Each
plane is packed by itself, and the planes are concatenated.
"""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from qscale.numerics.groups import ceil_divide, is_known


def _planes(bits: int) -> Iterator[tuple[int, int]]:
    """(first bit, width) of each plane."""
    start = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            yield start, width
            start += width


def word_dtype(length: int, bits: int) -> DTypeLike:
    """uint32, which computes fastest, unless its padding would add over 1% to uint8's size."""
    if not is_known(length):
        return jnp.uint32
    in_bytes = packed_length(length, bits, jnp.uint8)
    in_words = 4 * packed_length(length, bits, jnp.uint32)
    return jnp.uint32 if in_words <= 1.01 * in_bytes else jnp.uint8


def packed_length(length: int, bits: int, word: DTypeLike) -> int:
    """How many words hold `length` codes."""
    word_bits = jnp.iinfo(word).bits
    return sum(ceil_divide(length, word_bits // width) for _, width in _planes(bits))


def pack(codes: Array, bits: int, axis: int, word: DTypeLike) -> Array:
    """Packs the low `bits` bits of integer or boolean `codes`. Padding bits are zero."""
    before, length, after = codes.shape[:axis], codes.shape[axis], codes.shape[axis + 1 :]
    planes, word = [], jnp.dtype(word).type
    for start, width in _planes(bits):
        count = jnp.iinfo(word).bits // width
        plane = (codes >> start if start else codes).astype(word) & word(2**width - 1)
        size = packed_length(length, width, word)
        if spare := size * count - length:
            plane = jnp.pad(plane, [(0, spare if i == axis else 0) for i in range(codes.ndim)])
        plane = plane.reshape(*before, size, count, *after)
        shifts = lax.broadcasted_iota(word, plane.shape, axis + 1) * word(width)
        planes.append((plane << shifts).sum(axis + 1, dtype=word))
    return jnp.concatenate(planes, axis)


def unpack(words: Array, bits: int, axis: int, length: int) -> Array:
    """The `length` codes that `pack` put along `axis`, as int32."""
    before, after, word = words.shape[:axis], words.shape[axis + 1 :], words.dtype.type
    planes, offset = [], 0
    for start, width in _planes(bits):
        count, size = jnp.iinfo(word).bits // width, packed_length(length, width, word)
        plane = jnp.expand_dims(lax.slice_in_dim(words, offset, offset + size, axis=axis), axis + 1)
        shifts = lax.broadcasted_iota(word, (*before, size, count, *after), axis + 1) * word(width)
        plane = ((plane >> shifts) & word(2**width - 1)).reshape(*before, size * count, *after)
        plane = lax.slice_in_dim(plane, 0, length, axis=axis).astype(jnp.int32)
        planes.append(plane << start if start else plane)
        offset += size
    return sum(planes[1:], planes[0])


def run_length(bits: int, word: DTypeLike) -> int:
    """The fewest codes that fill whole words in every plane."""
    return jnp.iinfo(word).bits // min(width for _, width in _planes(bits))


def unpack_strand(
    words: Array, bits: int, length: int, strand: Array | np.uint32, axis: int
) -> Array:
    """The uint32 code at position `strand` of each run along axis 1 of [outer, words, inner].

    The result has a new axis at `axis`, along which `strand` may vary.
    """
    run = run_length(bits, words.dtype)
    runs, planes, offset = ceil_divide(length, run), [], 0
    for start, width in _planes(bits):
        count, size = run_length(width, words.dtype), packed_length(length, width, words.dtype)
        plane, in_run = words[:, offset : offset + size].astype(jnp.uint32), run // count
        plane = jnp.pad(plane, ((0, 0), (0, runs * in_run - size), (0, 0)))
        plane = plane.reshape(len(plane), runs, in_run, -1)
        word = jnp.expand_dims(plane[:, :, 0], axis)
        for later in range(1, in_run):
            word = jnp.where(
                strand // count == later, jnp.expand_dims(plane[:, :, later], axis), word
            )
        codes = (word >> (strand % count * width)) & (2**width - 1)
        planes.append(codes << start if start else codes)
        offset += size
    return sum(planes[1:], planes[0])


def pack_mask(mask: Array) -> Array:
    """One bit for each boolean, in bytes along the last axis."""
    mask = jnp.atleast_1d(mask)
    return pack(mask, 1, mask.ndim - 1, jnp.uint8)


def unpack_mask(words: Array, shape: tuple[int, ...]) -> Array:
    """The booleans of `shape` that `pack_mask` packed."""
    bits = unpack(words, 1, words.ndim - 1, length=shape[-1] if shape else 1)
    return (bits != 0).reshape(shape)
