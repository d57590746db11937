"""Google's Gemma, whose layers multiply raw parameters with `jnp.einsum`."""

from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
from absl.testing import absltest

from tests.foreign import checks, packages
from tests.foreign.checks import BATCH, KEY, LENGTH, VOCABULARY, WIDTH

packages.require("gemma", "3.3.")

# Importing gemma replaces `nn.Module.param` with a version that other models cannot call. The
# replacement is kept for these tests alone.
with mock.patch.object(nn.Module, "param", nn.Module.param):
    from gemma.gm.nn import AttentionType, Transformer, config

    GEMMAS_PARAM = nn.Module.param


def subject(dtype=jnp.float32, **options):
    sizes = config.TransformerConfig(
        num_embed=VOCABULARY,
        embed_dim=WIDTH,
        hidden_dim=2 * WIDTH,
        num_heads=4,
        head_dim=32,
        attention_types=(AttentionType.LOCAL_SLIDING, AttentionType.GLOBAL),
        sliding_window_size=LENGTH // 2,
        use_post_attn_norm=True,
        use_post_ffw_norm=True,
        **options,
    )
    model, ids = Transformer(config=sizes, dtype=dtype), checks.tokens()
    variables = jax.jit(model.init)(KEY, ids)
    return checks.Subject(model, variables, (ids,), lambda output: output.logits, tied="embedder")


GEMMA_3 = dict(
    num_kv_heads=2, final_logit_softcap=None, use_qk_norm=True, transpose_gating_einsum=True
)


class GemmaChecks(checks.DecodingChecks):
    def setUp(self):
        self.enterContext(mock.patch.object(nn.Module, "param", GEMMAS_PARAM))

    def empty_cache(self):
        model = self.subject().model
        return model.config.init_cache(BATCH, model.dtype, cache_length=LENGTH)

    def decode(self, model, parameters, cache, ids, positions):
        mask = jnp.arange(LENGTH) <= positions[..., None]
        output = model.apply(parameters, ids, positions=positions, cache=cache, attention_mask=mask)
        return output.logits, output.cache


class Gemma2Test(GemmaChecks, absltest.TestCase):
    """One kernel makes the queries, keys and values, and attention's logits are capped."""

    @classmethod
    def make(cls):
        return subject(num_kv_heads=4, final_logit_softcap=30.0, attn_logits_soft_cap=50.0)


class Gemma3Test(GemmaChecks, absltest.TestCase):
    """Query heads share their keys and values."""

    @classmethod
    def make(cls):
        return subject(**GEMMA_3)


class Bfloat16Test(GemmaChecks, absltest.TestCase):
    """The package's default dtype."""

    output_error, gradient_error, rounding_error = 0.05, 0.15, 0.03

    @classmethod
    def make(cls):
        return subject(jnp.bfloat16, **GEMMA_3)
