"""What the kernel tests share. On a GPU they run the kernels, and elsewhere the interpreter."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

import qscale
from qscale import Quantizer
from qscale.kernels.dispatch import HOPPER, gpu_generation
from qscale.ops.backend import kernels_available

ON_GPU = kernels_available()
ON_HOPPER = gpu_generation() == HOPPER
CAN_RUN_HOPPER_KERNELS = ON_HOPPER or hasattr(plgpu, "force_gpu_interpret_mode")
KERNEL = "pallas" if ON_GPU else "interpret"

F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16
STOCHASTIC = Quantizer("int8", rounding="stochastic")
FOUR_BITS = {
    "int4": Quantizer("int4", granularity=128),
    "int4_by_channel": Quantizer("int4"),
    "uint4": Quantizer("uint4", granularity=32),
    "nf4": Quantizer("nf4"),
    "mxfp4": Quantizer("mxfp4"),
}

# name: (quantizer, shape, axis, dtype). Between them they reach every tiling and kind of output.
ARRAYS = {
    "rows": ("int8", (37, 1000), -1, BF16),
    "rows_not_whole_vectors": ("int8", (3, 5, 37), -1, F32),
    "rows_over_two_warps": ("e4m3", (5, 2000), -1, F16),
    "longest_rows": (Quantizer("uint4", rounding="stochastic"), (3, 8192), -1, F32),
    "longest_plain_rows": ("e4m3", (3, 16376), -1, BF16),
    "whole_examples": ("int8", (2, 40, 40, 24), (1, 2, 3), BF16),
    "columns": (STOCHASTIC, (200, 520), 0, BF16),
    "transposed_columns": (STOCHASTIC, (264, 3, 104), 0, BF16),
    "transposed_cast": (Quantizer("e4m3", scale=2.0**-7), (2, 132, 264), (0, 1), F32),
    "short_columns": ("uint8", (64, 100), 0, F32),
    "axes_apart": ("e5m2", (6, 10, 16), (0, 2), F32),
    "scalar": ("int8", (), (), F32),
    "one_element": ("binary", (1, 1), -1, F32),
    "empty": ("int8", (0, 8), -1, F32),
    "zero_points_packed": ("uint4", (37, 776), -1, BF16),
    "signs_packed": ("binary", (70, 1024), -1, BF16),
    "signs_in_padded_words": ("binary", (5, 4104), -1, F32),
    "signs_ragged": ("binary", (9, 13), -1, F16),
    "cast_with_mask": (Quantizer("e4m3", scale=2.0**-7), (33, 264), -1, BF16),
    "fixed_step_with_mask": (Quantizer("int2", scale=0.5, estimator="clipped"), (9, 64), -1, F32),
    "row_blocks": (Quantizer("mxfp4", rounding="stochastic"), (9, 224), -1, BF16),
    "column_blocks": ("mxfp8", (96, 300), 0, F32),
    "long_column_blocks": (Quantizer("int4", granularity=128), (2, 128, 72), (0, 1), BF16),
    "ragged_blocks": ("mxint8", (5, 71), -1, F32),
    "two_level_blocks": ("nvfp4", (8, 48), -1, F32),
    "table": ("nf4", (8, 128), -1, F32),
    "tensor": (Quantizer("int8", granularity="tensor"), (30, 50), -1, F32),
    "mean": ("ternary", (12, 40), -1, F32),
    "percentile": (Quantizer("int6", scale=qscale.Percentile(90)), (8, 40), -1, F32),
    "half": (Quantizer("float16", rounding="stochastic"), (4099,), -1, F32),
    "bfloat16": ("bfloat16", (5, 64), -1, F32),
    "running": (Quantizer("uint8", scale=qscale.Ema(), granularity="tensor"), (8, 40), -1, F32),
    "learned_rows": (Quantizer("int4", scale=qscale.Lsq()), (40, 48), 0, F32),
    "learned_clip": (
        Quantizer("uint4", scale=qscale.Pact(), granularity="tensor"),
        (8, 40),
        1,
        F32,
    ),
    "learned_width": (Quantizer("int8", scale=qscale.StepAndRange()), (8, 40), -1, F32),
}


def on_gpu_or_simulated():
    """A context in which GPU kernels run: if need be in a simulator, which checks bounds."""
    if ON_HOPPER:
        return contextlib.nullcontext()
    return plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams())


def normal(shape, dtype=F32, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(dtype))


def every_form(quantizer, axis, implementation):
    """From an array and a sample to calibrate on: codes and scales, values, and the gradient."""
    stored = getattr(quantizer, "rule", None) and quantizer.rule.collection

    def run(x, sample):
        state = qscale.initial_state(sample, quantizer, axis=axis) if stored else None
        options = dict(axis=axis, key=jax.random.key(1), implementation=implementation, state=state)
        values, backward = jax.vjp(lambda x: qscale.fake_quantize(x, quantizer, **options), x)
        return qscale.quantize(x, quantizer, **options), values, backward(jnp.ones_like(x))

    return run


def layer(kind, config, implementation):
    """A "dense" or "conv" layer, as a function of its input and kernel."""

    def apply(x, kernel):
        options = dict(use_bias=False, config=config, implementation=implementation, dtype=x.dtype)
        if kind == "dense":
            module = qscale.QuantDense(kernel.shape[-1], **options)
        else:
            module = qscale.QuantConv(kernel.shape[-1], kernel.shape[:-2], **options)
        return module.apply({"params": {"kernel": kernel}}, x, jax.random.key(2))

    return apply


def with_gradients(apply):
    """The output, and both gradients. The cotangent does not depend on how the output rounds."""

    def step(x, kernel):
        y, backward = jax.vjp(apply, x, kernel)
        return y, *backward(
            jnp.zeros_like(y)
            + jnp.cos(jnp.arange(y.size, dtype=F32)).reshape(y.shape).astype(y.dtype)
        )

    return step


def layer_step(kind, config, implementation):
    return with_gradients(layer(kind, config, implementation))


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected)):
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(
            np.asarray(a, np.float64), np.asarray(b, np.float64), strict=True
        )


def assert_close(got, expected, tolerance):
    """Each array's error, relative to its norm."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b), np.linalg.norm(
            a - b
        ) / np.linalg.norm(b)
