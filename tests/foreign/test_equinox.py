"""Equinox modules, which take one example, put the weight on the left, and hold functions."""

import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

import qscale
from tests.foreign import checks, packages
from tests.foreign.checks import KEY, VOCABULARY, WIDTH

packages.require("equinox")

import equinox as eqx  # noqa: E402


class Block(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    norms: tuple[eqx.nn.LayerNorm, eqx.nn.LayerNorm]

    def __init__(self, key):
        attention_key, mlp_key = jax.random.split(key)
        self.attention = eqx.nn.MultiheadAttention(4, WIDTH, key=attention_key)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 2 * WIDTH, 1, jax.nn.gelu, key=mlp_key)
        self.norms = eqx.nn.LayerNorm(WIDTH), eqx.nn.LayerNorm(WIDTH)

    def __call__(self, x):
        y = jax.vmap(self.norms[0])(x)
        x = x + self.attention(y, y, y, mask=jnp.tri(len(x), dtype=bool))
        return x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))


class Transformer(eqx.Module):
    embedding: eqx.nn.Embedding
    blocks: list[Block]
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 4)
        self.embedding = eqx.nn.Embedding(VOCABULARY, WIDTH, key=keys[0])
        self.blocks = [Block(keys[1]), Block(keys[2])]
        self.head = eqx.nn.Linear(WIDTH, VOCABULARY, key=keys[3])

    def __call__(self, ids):
        x = jax.vmap(self.embedding)(ids)
        for block in self.blocks:
            x = block(x)
        return jax.vmap(self.head)(x)


def conv_net(key):
    keys = jax.random.split(key, 4)
    return eqx.nn.Sequential(
        [
            eqx.nn.Conv2d(3, 32, 3, stride=2, padding=1, key=keys[0]),
            eqx.nn.Lambda(jax.nn.gelu),
            eqx.nn.ConvTranspose2d(32, 32, 3, key=keys[1]),
            eqx.nn.Lambda(jax.nn.gelu),
            eqx.nn.Conv2d(32, 32, 3, groups=2, key=keys[2]),
            eqx.nn.Lambda(jnp.ravel),
            eqx.nn.MLP(32 * 4 * 4, 16, WIDTH, 1, jax.nn.gelu, key=keys[3]),
        ]
    )


def apply(model, batch):
    return jax.vmap(model)(batch)


class TransformerTest(checks.CausalChecks, absltest.TestCase):
    @classmethod
    def make(cls):
        model = eqx.filter_jit(Transformer)(KEY)
        return checks.Subject(apply, model, (checks.tokens(),), tables=("embedding",))


class ConvNetTest(checks.ModelChecks, absltest.TestCase):
    @classmethod
    def make(cls):
        return checks.Subject(apply, eqx.filter_jit(conv_net)(KEY), (checks.normal(4, 3, 8, 8),))


class FileTest(absltest.TestCase):
    def test_a_file_fills_an_abstract_module(self):
        make = lambda key: eqx.nn.MLP(8, 4, 16, 1, jax.nn.gelu, key=key)
        mlp, x = make(KEY), checks.normal(8)
        with tempfile.TemporaryDirectory() as folder:
            qscale.save(path := pathlib.Path(folder, "mlp.safetensors"), mlp)
            plain, loaded = qscale.load(path), qscale.load(path, eqx.filter_eval_shape(make, KEY))
        np.testing.assert_array_equal(plain["layers"][1]["weight"], mlp.layers[1].weight)
        self.assertIsNone(plain["activation"])
        self.assertTrue(eqx.tree_equal(loaded, mlp))
        np.testing.assert_array_equal(loaded(x), mlp(x))
