"""transformers' Flax models, as Linen modules and as functions of their parameters."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import absltest

from tests.foreign import checks, packages
from tests.foreign.checks import BATCH, KEY, LENGTH, VOCABULARY, WIDTH

packages.require("transformers", "4.57.")

import transformers  # noqa: E402

IDS = checks.tokens()
MASK = jnp.ones_like(IDS)
POSITIONS = jnp.broadcast_to(jnp.arange(LENGTH), IDS.shape)
SIZES = dict(
    hidden_size=WIDTH, intermediate_size=2 * WIDTH, num_hidden_layers=2, num_attention_heads=4
)


def clip(x, min=None, max=None, *, a_min=None, a_max=None, stock=jnp.clip):
    """`jnp.clip`, with the keywords that JAX has removed and that T5 still passes."""
    return stock(x, min if a_min is None else a_min, max if a_max is None else a_max)


def build(model_class, config):
    """The model and its parameters. Its own initialization is not jitted, and takes far longer."""
    model = model_class(config, _do_init=False)
    return model, jax.jit(lambda key: model.init_weights(key, model.input_shape))(KEY)


def as_module(model, parameters, *inputs, **options):
    variables = parameters if "params" in parameters else {"params": parameters}
    return checks.Subject(model.module, variables, inputs, lambda output: output.logits, **options)


@functools.cache
def gpt2():
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_positions=LENGTH, n_embd=WIDTH, n_layer=2, n_head=4
    )
    return build(transformers.FlaxGPT2LMHeadModel, config)


@functools.cache
def llama():
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, max_position_embeddings=64, num_key_value_heads=2, **SIZES
    )
    return build(transformers.FlaxLlamaForCausalLM, config)


@functools.cache
def t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=WIDTH, d_kv=32, d_ff=2 * WIDTH, num_layers=2, num_heads=4
    )
    return build(transformers.FlaxT5ForConditionalGeneration, config)


GPT2_TABLES = dict(tables=("wpe",), tied="transformer/wte")
LLAMA_TABLES = dict(tables=("embed_tokens",))
T5_TABLES = dict(tables=("relative_attention_bias",), tied="shared")


class DecoderChecks(checks.DecodingChecks):
    """Define `built` and `tables`."""

    def empty_cache(self):
        model, _ = self.built()
        return jax.jit(lambda: model.init_cache(BATCH, LENGTH))()


class ModuleChecks(DecoderChecks):
    @classmethod
    def make(cls):
        return as_module(*cls.built(), IDS, MASK, POSITIONS, **cls.tables)

    def decode(self, model, parameters, cache, ids, positions):
        variables = parameters | {"cache": cache}
        output, changed = model.apply(variables, ids, MASK, positions, mutable=["cache"])
        return output.logits, changed["cache"]


class FunctionChecks(DecoderChecks):
    @classmethod
    def make(cls):
        model, parameters = cls.built()

        def apply(params, ids, **options):
            # Llama's output class is a pytree that leaves its cache out, under `jax.jit` too.
            return dict(model(ids, params=params, **options))

        return checks.Subject(
            apply, parameters, (IDS,), lambda output: output["logits"], **cls.tables
        )

    def decode(self, model, parameters, cache, ids, positions):
        output = model(
            parameters, ids, attention_mask=MASK, position_ids=positions, past_key_values=cache
        )
        return output["logits"], output["past_key_values"]


class Gpt2ModuleTest(ModuleChecks, absltest.TestCase):
    built, tables = staticmethod(gpt2), GPT2_TABLES


class Gpt2FunctionTest(FunctionChecks, absltest.TestCase):
    built, tables = staticmethod(gpt2), GPT2_TABLES


class LlamaModuleTest(ModuleChecks, absltest.TestCase):
    built, tables = staticmethod(llama), LLAMA_TABLES


class LlamaFunctionTest(FunctionChecks, absltest.TestCase):
    built, tables = staticmethod(llama), LLAMA_TABLES


class T5Checks(checks.ModelChecks):
    gradient_error = 0.2  # Rounding moves inputs across the kink of ReLU.

    def setUp(self):
        self.enterContext(mock.patch.object(jnp, "clip", clip))


class T5ModuleTest(T5Checks, absltest.TestCase):
    @classmethod
    def make(cls):
        return as_module(*t5(), IDS, MASK, checks.tokens(seed=2), MASK, **T5_TABLES)


class T5FunctionTest(T5Checks, absltest.TestCase):
    @classmethod
    def make(cls):
        model, parameters = t5()

        def apply(params, ids, targets):
            return model(ids, decoder_input_ids=targets, params=params).logits

        return checks.Subject(apply, parameters, (IDS, checks.tokens(seed=2)), **T5_TABLES)


class BertTest(checks.ModelChecks, absltest.TestCase):
    @classmethod
    def make(cls):
        config = transformers.BertConfig(VOCABULARY, max_position_embeddings=LENGTH, **SIZES)
        inputs = IDS, MASK, jnp.zeros_like(IDS), POSITIONS, None
        subject = as_module(*build(transformers.FlaxBertForMaskedLM, config), *inputs)
        tied = "bert/embeddings/word_embeddings"
        return dataclasses.replace(subject, tables=("embeddings",), tied=tied)


class VitTest(checks.ModelChecks, absltest.TestCase):
    @classmethod
    def make(cls):
        config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=16, **SIZES)
        built = build(transformers.FlaxViTForImageClassification, config)
        tables = "cls_token", "position_embeddings"
        return as_module(*built, checks.normal(8, 16, 16, 3), tables=tables)


class ResNetTest(checks.ModelChecks, absltest.TestCase):
    # Rounding moves inputs across the kinks of ReLU and of max pooling.
    gradient_error = 0.25

    @classmethod
    def make(cls):
        config = transformers.ResNetConfig(
            embedding_size=32,
            hidden_sizes=[32, WIDTH],
            depths=[1, 1],
            layer_type="basic",
            num_labels=16,
        )
        built = build(transformers.FlaxResNetForImageClassification, config)
        return as_module(*built, checks.normal(8, 16, 16, 3))


class WhisperTest(checks.ModelChecks, absltest.TestCase):
    @classmethod
    def make(cls):
        sizes = dict(layers=2, attention_heads=4, ffn_dim=2 * WIDTH)
        halves = "encoder", "decoder"
        config = transformers.WhisperConfig(
            vocab_size=VOCABULARY,
            d_model=WIDTH,
            max_source_positions=LENGTH,
            max_target_positions=LENGTH,
            **{f"{half}_{name}": size for half in halves for name, size in sizes.items()},
        )
        built = build(transformers.FlaxWhisperForConditionalGeneration, config)
        sound = checks.normal(BATCH, config.num_mel_bins, 2 * LENGTH)
        tables = dict(tables=("embed_positions",), tied="model/decoder/embed_tokens")
        return as_module(*built, sound, IDS, MASK, POSITIONS, **tables)
