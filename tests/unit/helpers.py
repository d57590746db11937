"""Inputs, derivatives and a small model for the tests of `qscale.unit`."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np

from qscale import unit


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def rms(x):
    return np.sqrt(np.mean(np.square(np.asarray(x, np.float64))))


def both_passes(function, inputs, cotangent):
    """The output, then each input's gradient."""

    def run(inputs, cotangent):
        y, pull_back = jax.vjp(function, *inputs)
        return y, *pull_back(jax.numpy.broadcast_to(cotangent, y.shape).astype(y.dtype))

    return jax.jit(run)(inputs, cotangent)


def assert_close(got, want, tolerance=1e-5):
    """Each leaf agrees to `tolerance` of its own largest value, and has no NaN."""

    def check(path, got, want):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        atol, name = tolerance * np.abs(want).max(initial=0), jax.tree_util.keystr(path)
        np.testing.assert_allclose(got, want, 0, atol, equal_nan=False, err_msg=name)

    jax.tree.map_with_path(check, got, want)


def random_variables(model, *inputs):
    """Unit-normal parameters, without the cost of compiling `init`."""
    shapes, rng = jax.eval_shape(model.init, jax.random.key(0), *inputs), np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), shapes)


class Decoder(nn.Module):
    width: int = 16
    depth: int = 1
    heads: int = 2
    classes: int = 32
    config: Any = None
    dtype: Any = None
    layer: Any = unit.TransformerLayer

    @nn.compact
    def __call__(self, ids):
        options = dict(config=self.config, dtype=self.dtype)
        x = unit.Embed(self.classes, self.width, **options)(ids)
        for i in range(self.depth):
            x = self.layer(self.heads, i, self.depth, is_causal=True, name=f"l{i}", **options)(x)
        x = unit.LayerNorm(use_scale=True, use_bias=True)(x)
        return unit.Readout(self.classes, use_bias=True, **options)(x)

    def loss(self, variables, tokens, mask=None):
        scores = self.apply(variables, tokens[:, :-1])
        return unit.softmax_cross_entropy(scores, tokens[:, 1:], mask)[0]
