"""A Haiku model, whose parameters' keys hold "/" and "~", and whose second argument is a key."""

import jax
import jax.numpy as jnp
from absl.testing import absltest

from tests.foreign import checks, packages
from tests.foreign.checks import KEY, LENGTH, VOCABULARY, WIDTH

packages.require("dm-haiku")

import haiku as hk  # noqa: E402


def block(x):
    norm = lambda x: hk.LayerNorm(-1, create_scale=True, create_offset=True)(x)
    y = hk.Conv1D(WIDTH, 3, padding=hk.pad.causal)(norm(x))
    attention = hk.MultiHeadAttention(4, 32, w_init=hk.initializers.VarianceScaling())
    x = x + attention(y, y, y, mask=jnp.tri(LENGTH, dtype=bool)[None, None])
    return x + hk.nets.MLP([2 * WIDTH, WIDTH], activation=jax.nn.gelu)(norm(x))


def unrolled(x):
    return block(block(x))


def stacked(x):
    return hk.layer_stack(2)(hk.remat(block))(x)


def subject(blocks):
    @hk.transform
    def model(ids):
        embed = hk.Embed(VOCABULARY, WIDTH, name="embed")
        return blocks(embed(ids)) @ embed.embeddings.T / WIDTH**0.5

    ids = checks.tokens()
    return checks.Subject(model.apply, jax.jit(model.init)(KEY, ids), (None, ids), tied="embed")


class UnrolledTest(checks.ModelChecks, absltest.TestCase):
    @classmethod
    def make(cls):
        return subject(unrolled)


class LayerStackTest(checks.ModelChecks, absltest.TestCase):
    @classmethod
    def make(cls):
        return subject(stacked)
