import importlib.util
import json
import pathlib
import re
import tempfile

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from absl.testing import absltest

import qscale
from tests.examples import helpers

# A random GPT2LMHeadModel of the sizes below, with its logits and loss from `transformers`.
TINY = pathlib.Path(__file__).parents[1] / "data" / "tiny_gpt2.safetensors"
SIZES = dict(model_type="gpt2", vocab_size=32, n_positions=16, n_embd=16, n_layer=1, n_head=2)

spec = importlib.util.spec_from_file_location("gpt2", helpers.EXAMPLES / "gpt2.py")
gpt2 = importlib.util.module_from_spec(spec)
spec.loader.exec_module(gpt2)


class Gpt2Test(absltest.TestCase):
    def setUp(self):
        self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.tensors = safetensors.numpy.load_file(TINY)
        self.ids, self.logits, self.loss = (
            self.tensors.pop(f"check.{name}") for name in ("ids", "logits", "loss")
        )
        safetensors.numpy.save_file(self.tensors, self.folder / "model.safetensors")
        (self.folder / "config.json").write_text(json.dumps(SIZES))
        words = tokenizers.models.WordLevel({f"w{i}": i for i in range(32)}, "w2")
        tokenizer = tokenizers.Tokenizer(words)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer.truncation = tokenizers.Truncation(4)
        tokenizer.save(str(self.folder / "tokenizer.json"))

    def test_the_logits_are_those_of_transformers_with_or_without_a_cache(self):
        model, variables, _ = gpt2.load(str(self.folder))
        np.testing.assert_allclose(model.apply(variables, self.ids), self.logits, atol=1e-5)
        cache = {}
        for i in range(3):
            ids, position = self.ids[:, i : i + 1], jnp.int32(i)
            logits, cache = model.apply(variables | cache, ids, position, 4, mutable="cache")
            np.testing.assert_allclose(logits[:, 0], self.logits[:, i], atol=1e-5)

    def test_the_program_scores_and_keeps_each_file(self):
        text, out = self.folder / "text.txt", self.folder / "out"
        text.write_text("\r\n".join(f"w{i}" for i in self.ids[0]), encoding="utf-8-sig")
        flags = f"--model={self.folder}", f"--text={text}", f"--out={out}", "--generate=2"
        output = helpers.run("quantize_gpt2.py", *flags, "--configs=w8a8,nf4", "--table=w8")
        rows = re.findall(r"(\w+) +\S +([\d.]+) \S +[+-][\d.]+% \S +([\d.]+) \S +[\d.]+", output)
        found = {name: (float(value), float(size)) for name, value, size in rows}
        self.assertEqual(list(found), ["float", "w8a8", "nf4"])
        self.assertAlmostEqual(found["float"][0], np.exp(self.loss), delta=1e-3)
        self.assertBetween(abs(found["w8a8"][0] / found["float"][0] - 1), 1e-5, 0.02)
        self.assertAlmostEqual(
            found["nf4"][1] * 1e6, (out / "nf4.safetensors").stat().st_size, delta=5
        )
        params = qscale.load(out / "nf4.safetensors")["params"]
        self.assertEqual(params["h_0"]["mlp"]["c_fc"]["kernel"].format.name, "nf4")
        self.assertEqual(params["wte"]["embedding"].format.name, "int8")

    def test_other_models_are_refused_by_cause(self):
        config = self.folder / "config.json"
        for change, message in (
            ({"model_type": "bert"}, "model_type='bert'"),
            ({"n_layer": 2}, "no tensor h.1."),
        ):
            config.write_text(json.dumps(SIZES | change))
            with self.assertRaisesRegex(ValueError, message):
                gpt2.load(str(self.folder))
        config.unlink()
        with self.assertRaisesRegex(ValueError, "has no config.json"):
            gpt2.load(str(self.folder))
