"""A mixture of experts in plain JAX, with its layers stacked under `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
from absl.testing import absltest
from jax import lax

from tests.foreign import checks
from tests.foreign.checks import VOCABULARY, WIDTH

LAYERS, EXPERTS, CHOSEN, HEADS, HIDDEN = 2, 4, 2, 4, 128


def parameters():
    seeds = iter(range(100))
    kernel = lambda *shape, fan_in=WIDTH: checks.normal(*shape, seed=next(seeds)) / fan_in**0.5
    layers = {
        "norms": jnp.ones((LAYERS, 2, WIDTH)),
        "qkv": kernel(LAYERS, WIDTH, 3, HEADS, WIDTH // HEADS),
        "out": kernel(LAYERS, HEADS, WIDTH // HEADS, WIDTH),
        "router": kernel(LAYERS, WIDTH, EXPERTS),
        "gate": kernel(LAYERS, EXPERTS, WIDTH, HIDDEN),
        "up": kernel(LAYERS, EXPERTS, WIDTH, HIDDEN),
        "down": kernel(LAYERS, EXPERTS, HIDDEN, WIDTH, fan_in=HIDDEN),
    }
    table = kernel(VOCABULARY, WIDTH, fan_in=1)
    return {"embedding": table, "layers": layers, "head": kernel(WIDTH, VOCABULARY)}


def rms_norm(x, gain=1):
    return x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * gain


def attend(layer, x):
    q, k, v = jnp.einsum("btd,dchk->cbthk", x, layer["qkv"])
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    return jnp.einsum("bthk,hkd->btd", mixed, layer["out"])


def ragged(layer, x, choices):
    """Sorts the tokens by expert. Each variant gives [token, choice, width]."""
    order = jnp.argsort(choices.ravel())
    sizes = jnp.bincount(choices.ravel(), length=EXPERTS)
    rows = x[order // CHOSEN]
    gate, up = (lax.ragged_dot(rows, layer[name], sizes) for name in ("gate", "up"))
    rows = lax.ragged_dot(jax.nn.silu(gate) * up, layer["down"], sizes)
    return rows[jnp.argsort(order)].reshape(*choices.shape, WIDTH)


def dense(layer, x, choices):
    """Runs every expert on every token."""
    gate, up = (jnp.einsum("td,edh->teh", x, layer[name]) for name in ("gate", "up"))
    outputs = jnp.einsum("teh,ehd->ted", jax.nn.silu(gate) * up, layer["down"])
    return jnp.einsum("tce,ted->tcd", jax.nn.one_hot(choices, EXPERTS), outputs)


def gathered(layer, x, choices):
    """Picks each token's own kernels, as decoders do."""
    gate, up = (jnp.einsum("td,tcdh->tch", x, layer[name][choices]) for name in ("gate", "up"))
    return jnp.einsum("tch,tchd->tcd", jax.nn.silu(gate) * up, layer["down"][choices])


def mixture(experts, layer, x):
    rows = x.reshape(-1, WIDTH)
    scores, choices = lax.top_k(jax.nn.softmax(rows @ layer["router"]), CHOSEN + 1)
    # A weight falls to zero where its expert is about to lose the token. So the output is
    # continuous, and stays close to float's when rounding changes a choice.
    weights = scores[:, :CHOSEN] - scores[:, CHOSEN:]
    outputs = experts(layer, rows, choices[:, :CHOSEN])
    return jnp.einsum("tc,tcd->td", weights, outputs).reshape(x.shape)


def model(experts, params, ids):
    @jax.checkpoint
    def block(x, layer):
        x = x + attend(layer, rms_norm(x, layer["norms"][0]))
        return x + mixture(experts, layer, rms_norm(x, layer["norms"][1])), None

    x, _ = lax.scan(block, params["embedding"][ids], params["layers"])
    return rms_norm(x) @ params["head"]


class ExpertChecks(checks.CausalChecks):
    gradient_error = 0.15  # The gradient does jump where a choice changes.

    @classmethod
    def make(cls):
        apply = functools.partial(model, cls.experts)
        tables = "embedding", "norms"
        return checks.Subject(apply, parameters(), (checks.tokens(),), tables=tables)


class RaggedTest(ExpertChecks, absltest.TestCase):
    experts = staticmethod(ragged)


class DenseTest(ExpertChecks, absltest.TestCase):
    experts = staticmethod(dense)


class GatheredTest(ExpertChecks, absltest.TestCase):
    experts = staticmethod(gathered)
