"""What users do to a whole tree of packed variables: cast it, and give it to an optimizer."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized

import qscale
from qscale import QArray, Quantizer
from tests import models
from tests.io.test_files import FileCase, assert_same
from tests.models import assert_close, init, run

X = models.normal(4, 64)
BF16 = jnp.bfloat16


def is_packed(x):
    return isinstance(x, QArray)


def cast_leaves(condition, tree, is_leaf=None):
    return jax.tree.map(lambda x: x.astype(BF16) if condition(x) else x, tree, is_leaf=is_leaf)


CASTS = {
    "astype": functools.partial(cast_leaves, lambda x: True, is_leaf=is_packed),
    "skip": functools.partial(cast_leaves, lambda x: not is_packed(x), is_leaf=is_packed),
    "float32": functools.partial(cast_leaves, lambda x: x.dtype == jnp.float32),
    "floating": functools.partial(cast_leaves, lambda x: jnp.issubdtype(x.dtype, jnp.floating)),
}


def packed_layer(format, layer=None, x=X):
    layer = nn.Dense(8) if layer is None else layer
    model = qscale.quantize_model(layer, {"weight": format})
    return model, qscale.pack(model, init(model, x), x)


class CastTest(FileCase):
    @parameterized.parameters("int8", "uint3", "binary", "e4m3", "mxfp8", "nvfp4", "nf4", "float16")
    def test_every_cast_is_saved_and_runs_in_bfloat16(self, format):
        model, packed = packed_layer(format)
        expected = X @ packed["params"]["kernel"].dequantize() + packed["params"]["bias"]
        for name, cast in CASTS.items():
            with self.subTest(name):
                assert_same(loaded := self.round_trip(cast(packed)), cast(packed))
                y = run(model, loaded, BF16(X))
                self.assertEqual(y.dtype, BF16)
                assert_close(y, expected, 2**-6)

    @parameterized.parameters("mxfp8", "mxfp8_e5m2", "mxfp4")
    def test_8_bit_floats_lose_nothing(self, format):
        kernel = qscale.quantize(X * np.logspace(-30, 30, 4, dtype="f")[:, None], format)
        np.testing.assert_array_equal(CASTS["floating"](kernel).dequantize(), kernel.dequantize())

    @parameterized.named_parameters(
        ("dense", nn.Dense(3, use_bias=False)),
        ("general", nn.DenseGeneral((2, 3))),
        ("conv", nn.Conv(3, (3,))),
        ("transposed", nn.ConvTranspose(3, (3,), use_bias=False)),
        ("einsum", nn.Einsum((64, 3), "ab,bc->ac")),
        ("unit", qscale.unit.Dense(3, use_bias=True)),
        ("unit_without_bias", qscale.unit.Dense(3, use_bias=False)),
    )
    def test_each_layer_follows_the_cast(self, layer):
        model, packed = packed_layer("int8", layer)
        self.assertEqual(run(model, CASTS["skip"](packed), BF16(X)).dtype, BF16)
        self.assertEqual(run(model, CASTS["skip"](packed), X).dtype, jnp.float32)

    @parameterized.parameters(
        nn.Dense(3),
        nn.Dense(3, use_bias=False, dtype=jnp.float32),
        qscale.unit.Dense(3, use_bias=True),
    )
    def test_a_float32_bias_or_dtype_keeps_the_layer_in_float32(self, layer):
        model, packed = packed_layer("int8", layer)
        y = run(model, packed, BF16(X))
        self.assertEqual(y.dtype, jnp.float32)
        assert_close(y, run(model, init(model, X), BF16(X)))

    def test_a_pad_value_does_not_promote(self):
        x, kernel = BF16(X.reshape(4, 8, 8)), qscale.quantize(X[:, :24].reshape(4, 8, 3), "int8")
        y = qscale.conv_general_dilated(x, kernel, (1,), "SAME", config={"pad_value": 1.0})
        self.assertEqual(y.dtype, BF16)

    def test_a_product_has_its_activations_dtype(self):
        y = qscale.einsum("ab,cb->ac", BF16(X), qscale.quantize(X, "int8"))
        self.assertEqual(y.dtype, BF16)

    @parameterized.product(
        layer=[nn.Embed, qscale.unit.Embed], cast=["astype", "float32", "floating"]
    )
    def test_a_tables_rows_follow_the_cast(self, layer, cast):
        ids, table = np.arange(4), {"params": {"embedding": qscale.quantize(X, "int8")}}
        model = qscale.quantize_model(layer(4, 64), None, overrides={"*": "w8"})
        rows = run(model, CASTS[cast](table), ids)
        self.assertEqual(rows.dtype, BF16)
        assert_close(rows, models.int8(X, 1), 2**-7)

    @parameterized.parameters("int8", "int4", "uint8")
    def test_integer_codes_cast_to_floats_are_refused(self, format):
        model, packed = packed_layer(format)
        with self.assertRaisesRegex(TypeError, "have been cast .* QArray's own astype"):
            run(model, jax.tree.map(BF16, packed), X)

    def test_a_statistic_of_the_codes_is_kept(self):
        kernel = qscale.quantize(np.float32([[127, 1]]), "int8")
        self.assertEqual(jax.tree.map(jnp.mean, kernel).codes, 64)


class SignedScalesTest(parameterized.TestCase):
    @parameterized.product(
        (
            dict(role="int8", dtype="float16"),
            dict(role="uint4", dtype="bfloat16"),
            dict(role="e4m3", dtype="float32"),
            dict(role="binary", dtype="float16"),
            dict(role=Quantizer("int4", granularity=32), dtype="float16"),
        ),
        shape=[(3, 64, 8), (1, 1024, 512)],
    )
    def test_both_passes_are_those_of_the_values(self, role, dtype, shape):
        rows, inputs, outputs = shape
        kernel = qscale.quantize(models.normal(inputs, outputs), role, axis=0)
        scale = models.normal(*kernel.scale.shape, seed=1).astype(dtype)
        levels = np.asarray(dataclasses.replace(kernel, scale=None).dequantize())
        values = levels * np.repeat(scale.astype("f"), inputs // len(scale), 0)
        kernel = dataclasses.replace(kernel, scale=jnp.asarray(scale))
        np.testing.assert_array_equal(kernel.dequantize(), values)
        x, cotangent = models.normal(rows, inputs, seed=2), models.normal(rows, outputs, seed=3)
        for config, error in ((None, 2e-5), ({"act": "int8", "grad": "int8"}, 0.04)):
            multiply = lambda x, config=config: qscale.einsum("ab,bc->ac", x, kernel, config=config)
            y, backward = jax.vjp(multiply, x)
            assert_close(y, x @ values, error)
            assert_close(backward(cotangent)[0], cotangent @ values.T, error)


def step(model, optimizer, packed, state):
    gradients = jax.grad(lambda p: model.apply(p, X).sum(), allow_int=True)(packed)
    real = lambda g, p: jnp.zeros_like(p) if g.dtype == jax.dtypes.float0 else g
    updates, state = optimizer.update(jax.tree.map(real, gradients, packed), state, packed)
    return optax.apply_updates(packed, updates), state


OPTIMIZERS = {"sgd": optax.sgd(0.1, 0.9), "adam": optax.adam(0.1), "adamw": optax.adamw(0.1)}


class OptimizerTest(parameterized.TestCase):
    @parameterized.product(format=["int8", "int4", "uint4", "int16", "binary"], name=[*OPTIMIZERS])
    def test_steps_move_the_bias_and_leave_the_codes(self, format, name):
        boxed = nn.with_partitioning(nn.initializers.normal(), ("rows", None))
        layer = nn.Dense(8, kernel_init=boxed) if format == "uint4" else None
        (model, start), optimizer = packed_layer(format, layer), OPTIMIZERS[name]
        eager = functools.partial(step, model, optimizer)
        packed, state = start, optimizer.init(start)
        for function in (eager, jax.jit(eager), eager):
            packed, state = function(packed, state)
        before, after = start["params"]["kernel"], packed["params"]["kernel"]
        assert_same((after.codes, after.zero_point), (before.codes, before.zero_point))
        assert_close(nn.unbox(after).dequantize(), nn.unbox(before).dequantize(), 1e-4)
        self.assertTrue((packed["params"]["bias"] < start["params"]["bias"] - 0.25).all())

    @parameterized.parameters("mxfp4", "mxfp8")
    def test_mx_scales_in_float32_take_a_zero_update(self, format):
        model, start = packed_layer(format)
        widen = lambda x: x.astype(jnp.float32) if x.dtype == jnp.float8_e8m0fnu else x
        packed, optimizer = jax.tree.map(widen, start), optax.set_to_zero()
        updates, _ = optimizer.update(packed, optimizer.init(packed))
        after = optax.apply_updates(packed, updates)
        np.testing.assert_array_equal(model.apply(after, X), model.apply(start, X))

    @parameterized.parameters("e4m3", "e5m2", "mxfp4", "nvfp4")
    def test_floats_too_narrow_for_an_optimizer_are_refused(self, format):
        model, packed = packed_layer(format)
        with self.assertRaisesRegex(TypeError, "QArray cannot be differentiated.*other variables"):
            step(model, OPTIMIZERS["adam"], packed, OPTIMIZERS["adam"].init(packed))

    @parameterized.product(
        format=["e4m3", "mxfp4"], transform=[jax.jit, jax.checkpoint, qscale.checkpoint]
    )
    def test_their_other_gradients_are_taken(self, format, transform):
        model, packed = packed_layer(format)
        kernel, bias = packed["params"]["kernel"], packed["params"]["bias"]

        def loss(x, bias, kernel):
            return model.apply({"params": {"kernel": kernel, "bias": bias}}, x).sum()

        of_x, of_bias = jax.grad(transform(loss), (0, 1))(X, bias, kernel)
        assert_close(of_x, np.ones((4, 8)) @ kernel.dequantize().T)
        np.testing.assert_array_equal(of_bias, [4] * 8)

    @parameterized.parameters("e4m3", "mxfp4")
    def test_report_takes_them(self, format):
        model, packed = packed_layer(format)
        rows = qscale.report(lambda v, x: model.apply(v, x).sum(), packed, X).rows
        self.assertIn("grad", [row.tensor for row in rows])
