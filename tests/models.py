"""Small float models that know nothing of qscale, and plain references to check against."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def init(model, *inputs, **keywords):
    """Random variables, biases too, without compiling the model."""
    shapes = jax.eval_shape(lambda: model.init(KEY, *inputs, **keywords))
    leaves, structure = jax.tree.flatten(shapes)
    made = (normal(*x.shape, seed=i + 1).astype(x.dtype) for i, x in enumerate(leaves))
    return structure.unflatten(jnp.asarray(x / x.dtype.type(2)) for x in made)


def run(model, variables, *inputs, **keywords):
    return jax.jit(lambda v, *x: model.apply(v, *x, **keywords))(variables, *inputs)


def int8(x, axis=0):
    """Symmetric int8 with a scale for each slice along `axis`, in NumPy."""
    x = np.asarray(x, np.float32)
    step = np.abs(x).max(axis, keepdims=True) / np.float32(127)
    return np.round(x / step) * step


def dense(params, x, quantize=int8):
    return x @ quantize(params["kernel"]) + np.asarray(params["bias"])


def exact(kernel):
    return np.asarray(kernel)


def assert_close(actual, expected, tolerance=2e-5):
    actual, expected = (np.asarray(x, np.float32) for x in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.tanh(nn.Dense(x.shape[-1])(x))


def block(params, x, quantize=int8):
    return np.tanh(dense(params["Dense_0"], x, quantize))


class Net(nn.Module):
    def setup(self):
        self.blocks = [Block(), Block()]
        self.head = nn.Dense(3)

    def encode(self, x):
        return self.blocks[1](self.blocks[0](x))

    def __call__(self, x):
        return self.head(self.encode(x))


class Step(nn.Module):
    inner: Any = Block

    @nn.compact
    def __call__(self, x, _):
        return self.inner(name="block")(x), None


class Scanned(nn.Module):
    step: Any = Step
    axis: int = 0

    @nn.compact
    def __call__(self, x):
        scan = nn.scan(
            self.step,
            variable_axes={"params": self.axis, "quant": 0},
            split_rngs={"params": True, "quant": True},
            length=3,
            metadata_params={nn.PARTITION_NAME: None},
        )
        return scan(name="layers")(x, None)[0]


class Tied(nn.Module):
    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(11, 8, name="embed")
        return embed.attend(Block(name="block")(embed(ids)))


class ConvNet(nn.Module):
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(6, (3, 3), dtype=self.dtype)(x)
        return nn.Dense(5, dtype=self.dtype)(x.reshape(len(x), -1))
