"""Plain NumPy quantizers to test against. They use none of the package's arithmetic."""

import itertools

import jax
import ml_dtypes
import numpy as np

FLOATS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float32": np.float32,
}
INTEGERS = [*(f"int{b}" for b in range(2, 17)), *(f"uint{b}" for b in range(1, 17))]
MX = {
    "mxfp8": "e4m3",
    "mxfp8_e5m2": "e5m2",
    "mxfp6_e3m2": "e3m2",
    "mxfp6_e2m3": "e2m3",
    "mxfp4": "e2m1",
    "mxint8": "int8",
}
BLOCKS = [*MX, "nvfp4", "nf4"]
FORMATS = [*INTEGERS, *FLOATS, "binary", "ternary", *BLOCKS]


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def largest(name):
    if name in FLOATS:
        return float(ml_dtypes.finfo(FLOATS[name]).max)
    if name in ("binary", "ternary"):
        return 1
    return 2 ** int(name[4:]) - 1 if name[0] == "u" else 2 ** (int(name[3:]) - 1) - 1


def round_to(name, v):
    """Saturating, with the narrow range for signed integers."""
    if name == "binary":
        return np.where(v < 0, -1, 1).astype(np.float32)
    v = np.clip(v, 0 if name[0] == "u" else -largest(name), largest(name))
    return v.astype(FLOATS[name]).astype(np.float32) if name in FLOATS else np.rint(v)


def split(x, name, axis):
    """The levels and scales of `x` under the format's default rule."""
    x, top = np.asarray(x, np.float32), np.float32(largest(name))
    if name in ("binary", "float16", "bfloat16", "float32"):
        return round_to(name, x), np.float32(1)
    if name[0] == "u":
        low = np.minimum(x.min(axis, keepdims=True), 0)
        scale = (np.maximum(x.max(axis, keepdims=True), 0) - low) / top
        safe = np.where(scale > 0, scale, 1)
        zero = np.rint(-low / safe)
        return np.clip(np.rint(x / safe) + zero, 0, top) - zero, scale
    statistic = np.mean if name in ("ternary", "int2") else np.max
    scale = statistic(np.abs(x), axis, keepdims=True) / top
    return round_to(name, x / np.where(scale > 0, scale, 1)), scale


def fake_quantize(x, name, axis=-1):
    levels, scale = split(x, name, axis)
    return levels * scale


def fake_quantize_unclipped(x, name, axis):
    """An MX format or nvfp4, under the least scales that clip nothing."""
    element, block = ("e2m1", 16) if name == "nvfp4" else (MX[name], 32)
    top = np.float32(largest(element))
    if name == "nvfp4":
        codes = np.arange(8, 127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
        scales = codes.astype(np.float32) * (np.abs(x).max() / (448 * top))
    else:
        scales = np.float32(2) ** np.arange(-126, 120, dtype=np.float32)

    def one(part):
        needed = np.abs(part).max(axis, keepdims=True) / top
        scale = scales[np.searchsorted(scales, needed * (1 - 1e-6))]
        return round_to(element, part / scale) * scale

    return in_blocks(one, x, block, axis)


def in_blocks(function, x, block, axis):
    """Applies `function` to each block along one axis."""
    edges = [*range(0, x.shape[axis], block), x.shape[axis]]
    parts = (np.take(x, range(a, b), axis) for a, b in itertools.pairwise(edges))
    return np.concatenate([function(part) for part in parts], axis)


def assert_close(actual, expected, tolerance=2e-5):
    """Compares two pytrees leaf by leaf, relative to each leaf's largest value."""

    def check(a, e):
        assert np.shape(a) == np.shape(e)
        a, e = np.asarray(a, np.float32), np.asarray(e, np.float32)
        atol = tolerance * np.abs(e).max(initial=0)
        np.testing.assert_allclose(a, e, rtol=0, atol=atol, equal_nan=False)

    jax.tree.map(check, actual, expected)


def assert_equal(actual, expected):
    """Compares two pytrees exactly, in shape and dtype too."""

    def check(a, e):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        np.testing.assert_array_equal(np.asarray(a, np.float64), np.asarray(e, np.float64))

    jax.tree.map(check, actual, expected)


def value_and_grads(function, *args):
    """The output, and the gradient of each argument for a fixed random cotangent."""

    @jax.jit
    def run(*args):
        y, pullback = jax.vjp(function, *args)
        return y, pullback(normal(*y.shape, seed=9, dtype=y.dtype))

    return run(*args)
