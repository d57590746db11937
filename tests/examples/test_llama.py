"""The Llama against `transformers`, and the program that quantizes it."""

import json
import pathlib
import re
import tempfile

import jax
import numpy as np
import safetensors
import safetensors.numpy
import tokenizers
from absl.testing import parameterized

import qscale
from examples import llama
from tests.examples import helpers

TINY = pathlib.Path(__file__).parents[1] / "data" / "tiny_llama.safetensors"


class LlamaTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def write_model(self, kind):
        """Writes the folder of the "tied" or "untied" model, and notes what it should compute."""
        with safetensors.safe_open(TINY, "numpy") as file:
            self.config = json.loads(file.metadata()[kind])
        self.tensors = {
            key.removeprefix(f"{kind}/"): tensor
            for key, tensor in safetensors.numpy.load_file(TINY).items()
            if key.startswith(f"{kind}/")
        }
        self.ids, self.logits, self.loss = (
            self.tensors.pop(f"check.{name}") for name in ("ids", "logits", "loss")
        )
        safetensors.numpy.save_file(self.tensors, self.folder / "model.safetensors")
        self.write_config(self.config)
        words = tokenizers.models.WordLevel({f"w{i}": i for i in range(32)}, "w2")
        tokenizer = tokenizers.Tokenizer(words)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer.truncation = tokenizers.Truncation(4)
        tokenizer.save(str(self.folder / "tokenizer.json"))

    def write_config(self, config):
        (self.folder / "config.json").write_text(json.dumps(config))

    def assert_matches_transformers(self, scan=False):
        model, variables = llama.load(str(self.folder), scan=scan)
        logits, _ = jax.jit(model.apply)(variables, self.ids)
        np.testing.assert_allclose(logits, self.logits, atol=2e-5)

    @parameterized.product(kind=["tied", "untied"], scan=[False, True])
    def test_the_logits_are_those_of_transformers(self, kind, scan):
        self.write_model(kind)
        self.assert_matches_transformers(scan)

    @parameterized.parameters(False, True)
    def test_a_prompt_and_then_single_tokens_give_the_full_pass(self, scan):
        self.write_model("untied")
        model, variables = llama.load(str(self.folder), scan=scan)
        step, cache = jax.jit(model.apply), model.empty_cache(batch=2, length=16)
        for start, end in (0, 5), (5, 10), (10, 11), (11, 12):
            logits, cache = step(variables, self.ids[:, start:end], cache, start)
            np.testing.assert_allclose(logits, self.logits[:, start:end], atol=2e-5)

    @parameterized.parameters(False, True)
    def test_a_token_does_not_copy_the_cache(self, scan):
        self.write_model("tied")
        self.write_config(self.config | {"num_hidden_layers": 8})
        model = llama.Llama(llama.read_config(self.folder / "config.json"), scan)
        ids, cache = self.ids[:, :1], model.empty_cache(batch=2, length=4096)
        variables = jax.eval_shape(model.init, jax.random.key(0), ids)
        step = jax.jit(model.apply, donate_argnums=2).lower(variables, ids, cache, 3).compile()
        cache_bytes = sum(array.nbytes for array in jax.tree.leaves(cache))
        self.assertLess(step.memory_analysis().temp_size_in_bytes, cache_bytes / 2)

    def test_shards_load_with_a_config_from_transformers_4(self):
        self.write_model("untied")
        (self.folder / "model.safetensors").unlink()
        for i in range(2):
            shard = dict(list(self.tensors.items())[i::2])
            safetensors.numpy.save_file(shard, self.folder / f"model-{i + 1}-of-2.safetensors")
        rope = self.config.pop("rope_parameters")
        theta = rope.pop("rope_theta")
        self.write_config(self.config | {"rope_theta": theta, "rope_scaling": rope})
        self.assert_matches_transformers()

    @parameterized.parameters(
        ({"model_type": "qwen2"}, "model_type='qwen2'"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "has no factor"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"num_hidden_layers": 3}, r"no tensor model\.layers\.2\."),
        ({"tie_word_embeddings": False}, r"no tensor lm_head\.weight of shape \(32, 24\)"),
        ({"intermediate_size": 8}, r"mlp\.down_proj\.weight of shape \(24, 8\)"),
    )
    def test_another_model_is_refused_by_cause(self, change, message):
        self.write_model("tied")
        self.write_config(self.config | change)
        with self.assertRaisesRegex(ValueError, message):
            llama.load(str(self.folder))

    def test_a_damaged_or_missing_file_is_named(self):
        self.write_model("tied")
        weights = self.folder / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-5])
        with self.assertRaisesRegex(ValueError, "Cannot read .*model.safetensors"):
            llama.load(str(self.folder))
        (self.folder / "config.json").unlink()
        with self.assertRaisesRegex(ValueError, "has no config.json"):
            llama.load(str(self.folder))

    def test_the_program_scores_generates_and_keeps_each_file(self):
        self.write_model("untied")
        words = [f"w{i}" for i in self.ids[0]]
        text, out = self.folder / "text.txt", self.folder / "out"
        text.write_text("\r\n".join(words), encoding="utf-8-sig")
        prompt = " ".join(words[:6])
        files = f"--model={self.folder}", f"--text={text}", f"--out={out}"
        options = f"--prompt={prompt}", "--generate=3", "--configs=w8a8,nf4", "--scan"
        output = helpers.run("quantize_llama.py", *files, *options)

        rows = re.findall(r"(\w+) +\S +([\d.]+) \S +[+-][\d.]+% \S +([\d.]+) \S +[\d.]+", output)
        found = {name: (float(value), float(size)) for name, value, size in rows}
        self.assertEqual(list(found), ["float", "w8a8", "nf4"])
        self.assertAlmostEqual(found["float"][0], np.exp(self.loss), delta=1e-3)
        self.assertBetween(abs(found["w8a8"][0] / found["float"][0] - 1), 1e-5, 0.02)
        file = out / "nf4.safetensors"
        self.assertAlmostEqual(found["nf4"][1] * 1e6, file.stat().st_size, delta=5)
        params = qscale.load(file)["params"]
        self.assertEqual(params["layers"]["mlp"]["up_proj"]["kernel"].format.name, "nf4")
        self.assertEqual(params["embed_tokens"]["embedding"].format.name, "int8")
        self.assertEqual(params["lm_head"]["kernel"].format.name, "int8")

        # Each generated token is the likeliest in a pass with no cache.
        (generated,) = re.findall(f"float: '({prompt} .*)'", output)
        ids = np.array([[int(word[1:]) for word in generated.split()]])
        model, variables = llama.load(str(self.folder))
        logits, _ = jax.jit(model.apply)(variables, ids[:, :-1])
        np.testing.assert_array_equal(ids[0, 6:], logits[0, -3:].argmax(-1))
