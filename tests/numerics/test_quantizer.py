"""Bad arguments are refused at once, by name."""

import dataclasses

import jax.numpy as jnp
from absl.testing import parameterized

import qscale
from qscale import QuantConfig, Quantizer


class RefusalTest(parameterized.TestCase):
    @parameterized.parameters(
        ("int1", {}, "binary"),
        ("int17", {}, "'int17'.*int2 to int16.*mxfp4"),
        (8, {}, "got 8"),
        ("int8", {"scale": "max"}, "'max'.*absmax"),
        ("int8", {"scale": 0}, "positive"),
        ("int8", {"scale": float("nan")}, "nan"),
        ("int8", {"scale": qscale.Lsq}, "Lsq"),
        ("int8", {"scale": "absmean"}, "ternary"),
        ("e4m3", {"scale": "minmax"}, "'e4m3'"),
        ("float32", {"scale": "absmax"}, "'float32'"),
        ("float32", {"rounding": "stochastic"}, "does not round"),
        ("mxfp4", {"scale": "absmax"}, "own scale"),
        ("nf4", {"granularity": "axis"}, "own block of 64"),
        ("int8", {"granularity": 0}, "granularity 0"),
        ("int8", {"granularity": "row"}, "'row'.*'axis'"),
        ("int8", {"granularity": 32, "scale": 1}, "measured"),
        ("int8", {"granularity": 32, "scale": qscale.Ema()}, "measured"),
        ("int8", {"rounding": "up"}, "'up'.*stochastic"),
        ("int8", {"estimator": "ste"}, "'ste'.*clipped"),
        ("int8", {"estimator": "approx_sign"}, "binary"),
        ("e4m3", {"estimator": qscale.Ewgs(0.1)}, "evenly"),
        ("int8", {"noise": -1}, "-1"),
        ("binary", {"scale": qscale.Lsq()}, "integer"),
        ("binary", {"scale": qscale.Ema()}, "measured default"),
        ("int4", {"scale": qscale.Pact()}, "uint"),
        ("int4", {"scale": qscale.StepAndRange(min_bits=5)}, "min_bits"),
    )
    def test_quantizer(self, name, options, message):
        with self.assertRaisesRegex((ValueError, TypeError), message):
            Quantizer(name, **options)

    @parameterized.parameters(
        (qscale.Percentile, 101), (qscale.Sigma, 0), (qscale.Ema, 2), (qscale.Ewgs, -1)
    )
    def test_rules_and_estimators(self, make, value):
        with self.assertRaisesRegex(ValueError, str(value)):
            make(value)

    @parameterized.parameters(
        ("w9", "'w9'.*w8a8"),
        ({"weights": "int8"}, "'weights'.*weight, act"),
        ({"act": 8}, "act must be"),
        ({"grad": Quantizer("int8", scale=qscale.Ema())}, "grad cannot have a stored"),
        ({"act": Quantizer("int8", scale=qscale.Ema(), granularity="axis")}, "tensor"),
        ({"pad_value": "1"}, "pad_value"),
        (Quantizer("int8"), "config must be"),
    )
    def test_config_when_the_layer_is_made(self, config, message):
        with self.assertRaisesRegex((ValueError, TypeError), message):
            qscale.QuantDense(3, config=config)

    @parameterized.parameters(
        ("int8", {"axis": 2}, "axis 2"),
        ("int8", {"implementation": "triton"}, "'triton'.*'pallas'"),
        (Quantizer("int8", rounding="stochastic"), {}, "key="),
        (Quantizer("int8", scale=qscale.Lsq()), {}, "calibrate"),
        (Quantizer("int8", scale=qscale.Lsq()), {"state": {"step": jnp.ones(5)}}, r"shape \(5,\)"),
    )
    def test_call(self, quantizer, options, message):
        with self.assertRaisesRegex(ValueError, message):
            qscale.quantize(jnp.ones((2, 3)), quantizer, **options)


class ValueTest(parameterized.TestCase):
    def test_equal_configs_hash_alike_and_are_frozen(self):
        spelled = QuantConfig(weight=Quantizer("int8", granularity="axis"), act="int8")
        layers = [qscale.QuantDense(3, config=c) for c in ("w8a8", spelled, spelled.chosen())]
        self.assertLen(set(layers), 1)
        with self.assertRaises(dataclasses.FrozenInstanceError):
            spelled.act = None

    def test_a_bias_and_a_stored_activation_scale_default_to_the_tensor(self):
        learned = Quantizer("int8", scale=qscale.Lsq())
        config = QuantConfig(weight=learned, act=learned, bias="int16")
        roles = config.weight, config.act, config.bias
        self.assertEqual([role.granularity for role in roles], ["axis", "tensor", "tensor"])
