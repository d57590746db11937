"""The pointwise functions against Larq, TensorFlow Addons and PyTorch, and under transforms."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import qscale
from qscale import functions
from tests import vectors
from tests.reference import assert_equal, normal, value_and_grads

SIGNS = "ste_sign", "ste_heaviside", "magnitude_aware_sign", "approx_sign", "swish_sign"
SHRINKS = "hardshrink", "softshrink", "tanhshrink"
LARQ = "sign", "heaviside", *SIGNS, "ste_tern", "dorefa", *(f"tfa_{name}" for name in SHRINKS)
AFFINE = [
    f"fake_quantize_{kind}per_{unit}_affine"
    for kind in ("", "learnable_")
    for unit in ("tensor", "channel")
]
RENAMED = {
    "clip_value": "clip",
    "threshold_value": "threshold",
    "ternary_weight_networks": "twn",
    "k_bit": "bits",
}
EVERY = {name: getattr(functions, name) for name in functions.__all__} | {
    "fake_quantize_affine": lambda x: functions.fake_quantize_affine(x, 0.1, 3, 0, 15),
    "dorefa_weights": functools.partial(functions.dorefa, mode="weights"),
    "fake_quantize": lambda x: qscale.fake_quantize(x, qscale.Quantizer("int4", scale=0.1)),
}


class VectorTest(parameterized.TestCase):
    def check(self, function, case):
        x = case.inputs["x"]
        y, pullback = jax.vjp(function, x)
        np.testing.assert_allclose(y, case.output, rtol=2e-6, atol=2e-7)
        if case.grads:
            actual, expected = (
                pullback(case.cotangent)[0][~np.isnan(x)],
                case.grads["x"][~np.isnan(x)],
            )
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-6)

    @parameterized.named_parameters(vectors.cases("larq", *LARQ))
    def test_larq(self, case):
        options = {RENAMED.get(name, name): value for name, value in case.kwargs.items()}
        function = getattr(functions, case.op.removeprefix("tfa_"))
        self.check(functools.partial(function, **options), case)

    @parameterized.named_parameters(vectors.cases("torch_quant", *SHRINKS))
    def test_torch_shrinkage(self, case):
        bounds = (-case.kwargs["lambd"], case.kwargs["lambd"]) if case.kwargs else ()
        self.check(lambda x: getattr(functions, case.op)(x, *bounds), case)

    @parameterized.named_parameters(vectors.cases("torch_quant", *AFFINE))
    def test_torch_affine(self, case):
        given = case.kwargs | case.inputs
        shape = (-1, 1) if given.get("axis") == 0 else (-1,)
        x, scale, zero = given["x"], *(np.reshape(given[n], shape) for n in ("scale", "zero_point"))
        bounds = {"qmin": given["quant_min"], "qmax": given["quant_max"]}
        function = functools.partial(functions.fake_quantize_affine, **bounds)
        y, pullback = jax.vjp(function, x, scale.astype("f"), zero.astype("f"))
        np.testing.assert_array_equal(y, case.output)
        grads = dict(zip(("x", "scale", "zero_point"), pullback(case.cotangent)))
        np.testing.assert_array_equal(grads["x"], case.grads["x"])
        for name in case.grads.keys() - {"x"}:
            actual = grads[name].ravel() * given["grad_factor"]
            np.testing.assert_allclose(actual, case.grads[name], rtol=1e-4, atol=1e-5)


class TransformTest(parameterized.TestCase):
    @parameterized.parameters(*EVERY)
    def test_keeps_dtypes_and_differentiates_in_every_mode(self, name):
        function, x = EVERY[name], normal(6)
        for dtype in (jnp.float16, jnp.bfloat16, jnp.float32):
            y, (dx,) = jax.eval_shape(lambda x: value_and_grads(function, x), x.astype(dtype))
            self.assertEqual((y.dtype, dx.dtype), (dtype, dtype))

        @jax.jit
        def derivatives(x):
            slope = jax.grad(lambda x: function(x).sum())
            square = lambda x: (function(x) ** 2).sum() / 2
            curvature = jax.grad(lambda x: slope(x).sum())(x)
            return (
                (jax.jvp(function, (x,), (jnp.ones(6),))[1], slope(x)),
                (jax.hessian(square)(x), jnp.diag(slope(x) ** 2 + function(x) * curvature)),
                (jax.jacrev(jax.grad(square))(x), jax.hessian(square)(x)),
            )

        for actual, expected in derivatives(x):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, equal_nan=False)

    def test_a_smooth_estimator_has_its_own_second_derivative(self):
        self.assertEqual(jax.grad(jax.grad(functions.approx_sign))(0.25), -2)

    def test_relu_is_flaxs_and_keeps_a_bit_an_element(self):
        x = normal(16, 64)
        x[0, :4] = 0, np.nan, np.inf, -np.inf
        assert_equal(value_and_grads(qscale.relu, x), value_and_grads(nn.relu, x))
        assert_equal(jax.vmap(jax.grad(qscale.relu))(x[1]), jax.vmap(jax.grad(nn.relu))(x[1]))
        saved = jax.tree.leaves(jax.vjp(qscale.relu, x)[1])
        self.assertEqual(sum(leaf.nbytes for leaf in saved), x.size // 8)

    def test_sign_takes_int8_and_no_unsigned_type(self):
        assert_equal(qscale.sign(jnp.int8([-128, 0, 5])), jnp.int8([-1, 1, 1]))
        with self.assertRaisesRegex(TypeError, "uint8"):
            qscale.sign(jnp.uint8([1]))

    @parameterized.parameters(
        ("hardshrink", {"lower": 1, "upper": 0}, "lower"),
        ("softshrink", {"lower": 1, "upper": 0}, "lower"),
        ("dorefa", {"mode": "weight"}, "'weight'.*'weights'"),
        ("dorefa", {"bits": 0}, "bits"),
        ("ste_sign", {"clip": -1}, "clip"),
        ("ste_tern", {"threshold": -1}, "threshold"),
    )
    def test_bad_arguments_are_named(self, name, options, message):
        with self.assertRaisesRegex(ValueError, message):
            getattr(functions, name)(jnp.ones(2), **options)
