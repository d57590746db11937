import dataclasses
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import qscale
from qscale import quantize_model, summary
from tests import models
from tests.models import init

X = models.normal(4, 8)


class Bare(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x @ self.param("w", nn.initializers.ones, (8, 8))


class SummaryTest(parameterized.TestCase):
    def test_bits_bytes_and_multiply_adds(self):
        model = quantize_model(models.ConvNet(), "w4a8", overrides={"Conv_0": "w8"})
        x = np.ones((2, 5, 5, 3), np.float32)
        result = summary(model, init(model, x), x)
        conv = "Conv_0", "conv", (3, 3, 3, 6), "int8", "float32", 8, 162, 162 + 6 * 4, 50 * 162, ""
        # 150 inputs take 75 bytes and two blocks.
        dense = "Dense_0", "dense", (150, 5), "int4", "int8", 4, 375, 375 + 10 * 4, 2 * 750, ""
        self.assertEqual(list(map(dataclasses.astuple, result.layers)), [conv, dense])
        self.assertEqual((result.other_bytes, result.nbytes, result.macs), (44, 645, 9600))
        self.assertEmpty(result.float_products)
        self.assertRegex(str(result), r"Dense_0 +dense +150×5 +int4 +int8 +4 +375 +415 +1,500")
        json.dumps(dataclasses.asdict(result))

    def test_float_packed_and_abstract_variables_give_the_same(self):
        model = quantize_model(models.Net(), "nvfp4", overrides={"head": "binary"})
        variables = init(model, X)
        expected = summary(model, variables, X)
        self.assertEqual(summary(model, qscale.pack(model, variables, X), X), expected)
        self.assertEqual(summary(model, *jax.eval_shape(lambda: (variables, X))), expected)

    @parameterized.named_parameters(
        ("scan", models.Scanned(), (4, 8), 3 * 4 * 64),
        ("shared", nn.Sequential([shared := nn.Dense(8), shared]), (4, 8), 2 * 4 * 64),
        ("recurrent", nn.RNN(nn.SimpleCell(4)), (2, 5, 8), 2 * 5 * (32 + 16)),
        ("grouped", nn.Conv(6, (3,), 2, feature_group_count=2), (1, 8, 4), 4 * 6 * 3 * 2),
        ("transposed", nn.ConvTranspose(5, (3,), (2,)), (1, 4, 2), 4 * 3 * 2 * 5),
        (
            "vmap",
            nn.vmap(nn.Dense, variable_axes={"params": 0}, split_rngs={"params": True})(3),
            (2, 4, 8),
            2 * 4 * 24,
        ),
    )
    def test_multiply_adds_count_every_use(self, model, shape, macs):
        x = np.ones(shape, np.float32)
        self.assertEqual(summary(quantize_model(model, "w8"), init(model, x), x).macs, macs)

    def test_a_raw_parameter_is_a_layer_or_is_listed_with_its_place(self):
        plain = nn.Sequential([nn.Dense(8), nn.remat(Bare)()])
        result = summary(quantize_model(plain, "w8"), init(plain, X), X)
        self.assertEqual([layer.path for layer in result.layers], ["layers_0", "layers_1/w"])
        self.assertEmpty(result.float_products)
        model = quantize_model(plain, "w8", overrides={"*/w": None})
        (product,) = summary(model, init(model, X), X).float_products
        self.assertEqual((product.path, product.op), ("layers_1/w", "dense"))
        self.assertEqual((product.shapes, product.macs), (((4, 8), (8, 8)), 256))
        self.assertIn("test_summary.py", product.source)

    def test_overrides_that_the_inputs_do_not_reach(self):
        model = quantize_model(models.Net(), "w8", overrides={"head": "w4", "blocks_0": None})
        result = summary(model, init(model, X), X, method="encode")
        self.assertEqual(result.unreached, ("head",))
        self.assertIn("do not reach the override 'head'", str(result))
        self.assertEmpty(summary(model, init(model, X), X).unreached)

    def test_attend_and_layers_kept_in_float_are_listed(self):
        model, ids = quantize_model(models.Tied(), "w8", overrides={"block": None}), np.arange(5)
        result = summary(model, init(model, ids), ids)
        found = [(p.path, p.op, p.macs) for p in result.float_products]
        self.assertEqual(found, [("block/Dense_0", "dense", 5 * 64), ("embed", "attend", 5 * 88)])
        self.assertRegex(str(result), r"(?s)Left in float:.*embed +attend +5×8 · 8×11")

    def test_attention_keeps_two_products_in_float(self):
        x = np.ones((2, 3, 8), np.float32)
        for layer in (nn.MultiHeadDotProductAttention(2), qscale.unit.SelfAttention(2)):
            model = quantize_model(nn.Sequential([layer]), "w8a8")
            products = summary(model, init(model, x), x).float_products
            self.assertEqual([(p.path, p.macs) for p in products], [("layers_0", 2 * 9 * 8)] * 2)

    def test_a_quantized_function_is_not_listed(self):
        class Model(nn.Module):
            def __call__(self, x, config):
                return qscale.einsum("ab,cb->ac", x, jnp.tanh(x), config=config)

        self.assertEmpty(summary(Model(), {}, X, "w8a8").float_products)
        self.assertLen(summary(Model(), {}, X, None).float_products, 1)

    def test_names_stay_text(self):
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x, train):
                x = nn.BatchNorm(use_running_average=not train)(x)
                return nn.Dense(2, name="[bold]:smile:" + "x" * 200)(x)

        result = summary(Model(), init(Model(), X, True), X, train=True)
        self.assertIn("[bold]:smile:" + "x" * 200, str(result))
