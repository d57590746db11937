import math
import pathlib
import tempfile

import flax.linen as nn
import jax
import ml_dtypes
import numpy as np
from absl.testing import parameterized

import qscale
from qscale import Quantizer, quantize_model, report
from tests import models
from tests.models import KEY, init, int8

X = models.normal(16, 8)


def rms(x):
    return np.sqrt(np.mean(np.square(x, dtype=np.float64)))


def decibels(rounded, x):
    return 20 * np.log10(rms(rounded - x) / rms(x))


def rows(model, variables, x, cotangent=1.0):
    loss = lambda v, x, g: (model.apply(v, x, rngs={"quant": KEY}) * g).sum()
    return {(row.path, row.tensor): row for row in report(loss, variables, x, cotangent).rows}


class ReportTest(parameterized.TestCase):
    def test_int8_in_both_passes(self):
        model = quantize_model(nn.Dense(5), {"weight": "int8", "act": "int8", "grad": "int8"})
        variables, g = init(model, X), 1e-25 * models.normal(16, 5, seed=9)
        found, w = rows(model, variables, X, g), np.asarray(variables["params"]["kernel"])
        by_column, by_row = np.abs(w).max(0, keepdims=True), np.abs(X).max(1, keepdims=True)
        expected = {
            "act": (X, int8(X, 1)),
            "weight": (w, int8(w, 0)),
            # The other operand's scale goes into the cotangent before it is quantized.
            "grad_dx": (g, int8(g * by_column, 1) / by_column),
            "grad_dw": (g, int8(g * by_row, 0) / by_row),
        }
        self.assertEqual([tensor for _, tensor in found], list(expected))
        for tensor, (x, rounded) in expected.items():
            row = found["", tensor]
            np.testing.assert_allclose(row.rms, rms(x), rtol=1e-5)
            self.assertAlmostEqual(row.noise_db, decibels(rounded, x), delta=0.01)
            np.testing.assert_allclose((row.underflow, row.saturation), (np.mean(rounded == 0), 0))

    def test_underflow_saturation_and_range_under_a_fixed_scale(self):
        model = quantize_model(nn.Dense(2), "fp8_static")
        x = np.float32([[0, 1e-4, -1e-5, 1, 3.3, 450, 500, -1e4]])
        found = rows(model, init(model, x), x, np.float32([1e-9, 1]))
        act, grad = found["", "act"], found["", "grad_dw"]
        self.assertEqual((act.underflow, act.saturation), (2 / 8, 2 / 8))
        np.testing.assert_allclose([act.smallest, act.largest], [2.0**-9, 448], rtol=1e-5)
        cast = np.clip(x, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
        self.assertAlmostEqual(act.noise_db, decibels(cast, x), delta=0.01)
        self.assertEqual((grad.direction, grad.format, grad.underflow), ("backward", "e5m2", 0.5))

    @parameterized.named_parameters(
        ("conv", nn.Conv(2, (3, 3)), (2, 4, 4, 3), (1, 2, 3)),
        ("conv_valid", nn.Conv(2, (3, 3), padding="VALID"), (2, 4, 4, 3), 3),
        ("conv_1d", nn.Conv(2, (3,)), (2, 4, 3), 2),
        ("transposed", nn.ConvTranspose(2, (3, 3), (2, 2), transpose_kernel=True), (4, 4, 3), 2),
        ("general", nn.DenseGeneral(2, (0, 2)), (3, 4, 5), (0, 2)),
        ("einsum", nn.Einsum((4, 2), "abc,bd->acd"), (3, 4, 5), 1),
    )
    def test_activations_are_grouped_as_the_layer_groups_them(self, layer, shape, axes):
        model, x = quantize_model(layer, "w8a8g8"), models.normal(*shape)
        found = rows(model, init(model, x), x)
        self.assertAlmostEqual(found["", "act"].noise_db, decibels(int8(x, axes), x), delta=0.01)
        self.assertEqual(found["", "grad_dw"].rms, 1)

    def test_a_float_model_under_scan_remat_and_jit(self):
        lifted = nn.jit(models.Block)
        model = nn.Sequential([lifted(), lifted(), models.Scanned(nn.remat(models.Step))])
        params = init(model, X)["params"]
        found = rows(model, {"params": params}, X)
        for path in ("layers_0/Dense_0", "layers_1/Dense_0", "layers_2/layers/block/Dense_0"):
            kernel = params
            for key in (*path.split("/"), "kernel"):
                kernel = kernel[key]
            np.testing.assert_allclose(found[path, "weight"].rms, rms(kernel), rtol=1e-5)
            self.assertEqual(found[path, "grad"].noise_db, -math.inf)
        self.assertLen(found, 9)

    def test_every_role_of_a_packed_model_with_a_table(self):
        config = qscale.preset("mxfp4").replace(
            bias=qscale.functions.ste_tern, act=Quantizer("uint8", scale=qscale.Ema(), noise=0.1)
        )
        model, ids = quantize_model(models.Tied(), config, overrides={"embed": "w4"}), np.arange(5)
        packed = qscale.pack(model, qscale.calibrate(model, init(model, ids), [ids]), ids)
        found = rows(model, packed, ids)
        formats = {tensor: row.format for (path, tensor), row in found.items() if path != "embed"}
        backward = dict.fromkeys(("grad_dx", "grad_dw", "act_bwd"), "mxfp4")
        self.assertEqual(formats, dict(act="uint8", weight="mxfp4", bias="ste_tern", **backward))
        self.assertGreater(found["block/Dense_0", "act"].noise_db, -25)  # Rounding alone is -45.
        self.assertEqual(found["embed", "weight"].noise_db, -math.inf)

    def test_the_table_and_the_plot_keep_names_as_text(self):
        name = r"[red]$\nosuch$"

        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                return qscale.QuantDense(2, config="fp8_static", name=name)(x)

        loss = lambda params, x, scale: (scale * Model().apply({"params": params}, x).sum(), "aux")
        result = report(loss, init(Model(), X)["params"], 4 * np.sign(X), scale=0)
        self.assertIn(name, str(result))
        self.assertRegex(str(result), r"forward +act +e4m3 +4 +0.00% +0.00%")
        path = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()), "scales.png")
        forward = result.plot(path).axes[0]
        self.assertEqual(path.read_bytes()[1:4], b"PNG")
        bar, dot = forward.lines[:2]
        np.testing.assert_allclose(bar.get_xdata(), [-9, math.log2(448)], atol=0.06)
        self.assertEqual(dot.get_xdata(), 2)

    def test_bad_loss_functions(self):
        variables = init(models.Block(), X)
        with self.assertRaisesRegex(TypeError, r"float scalar.*float32\[16,8\]"):
            report(models.Block().apply, variables, X)
        with self.assertRaisesRegex(ValueError, "found no layer"):
            report(lambda variables: jax.tree.leaves(variables)[0].sum(), variables)
