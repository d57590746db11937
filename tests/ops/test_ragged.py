"""The ragged product, against a loop over its experts."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

from qscale import compat
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.stored_scales import Lsq
from qscale.ops.dot import dot_general
from qscale.ops.quantize import initial_state, quantize
from qscale.ops.ragged import ragged_dot, ragged_dot_general
from tests import reference
from tests.reference import assert_close, assert_equal, normal, value_and_grads

SIZES = np.array([5, 0, 8, 3])  # Two of the 18 rows are spare.
X = normal(18, 64)
W = normal(4, 64, 32) * np.float32([1, 2, 10, 0.1])[:, None, None]
INT8 = {"weight": "int8", "act": "int8", "grad": "int8"}


def by_expert(multiply, x, w, sizes=SIZES):
    edges = [0, *np.cumsum(sizes)]
    parts = [multiply(x[a:b], w[e]) for e, (a, b) in enumerate(itertools.pairwise(edges))]
    return jnp.concatenate([*parts, jnp.zeros((len(x) - edges[-1], parts[0].shape[1]), x.dtype)])


def matmul(config):
    return functools.partial(dot_general, dimension_numbers=(((1,), (0,)), ((), ())), config=config)


class RaggedTest(parameterized.TestCase):
    def test_no_config_is_jaxs_product(self):
        assert_equal(ragged_dot(X, W, SIZES), lax.ragged_dot(X, W, SIZES))

    @parameterized.parameters(
        "w8a8",
        "w4a4",
        ({"weight": "e4m3", "act": "e4m3", "grad_dx": "e5m2"},),
        ({"weight": "mxfp4", "act": "mxfp8", "grad_dx": "mxfp8", "weight_bwd": "mxfp4"},),
        ({"weight": "int4", "act": "int8", "grad_dx": "int8", "weight_bwd": "int8"},),
        ({"weight": jnp.tanh},),
    )
    def test_it_equals_a_loop_over_experts(self, config):
        actual = value_and_grads(lambda x, w: ragged_dot(x, w, SIZES, config=config), X, W)
        assert_close(actual, value_and_grads(functools.partial(by_expert, matmul(config)), X, W))

    def test_the_backward_products_fold_the_saved_scales(self):
        y, (dx, dw) = value_and_grads(lambda x, w: ragged_dot(x, w, SIZES, config=INT8), X, W)
        experts = np.repeat(np.arange(4), SIZES)
        g = normal(*y.shape, seed=9)[:16]
        (x, x_scale), (w, w_scale) = (
            reference.split(X[:16], "int8", 1),
            reference.split(W, "int8", 1),
        )
        for_dx = reference.fake_quantize(g * w_scale[experts, 0], "int8", 1)
        for_dw = reference.fake_quantize(g * x_scale, "int8", 0)
        assert_close(dx, np.pad(np.einsum("mn,mkn->mk", for_dx, w[experts]), ((0, 2), (0, 0))))
        assert_close(dw, np.einsum("me,mk,mn->ekn", np.eye(4)[experts], x, for_dw))

    def test_spare_rows_change_nothing(self):
        config = {**INT8, "act": Quantizer("int8", granularity="tensor")}

        @jax.jit
        def run(x, cotangent):
            y, pullback = jax.vjp(lambda x, w: ragged_dot(x, w, SIZES, config=config), x, W)
            return y, pullback(cotangent)

        spoil = lambda x: jnp.asarray(x).at[16:].set(jnp.nan)
        assert_equal(run(spoil(X), spoil(normal(18, 32))), run(X, normal(18, 32)))

    def test_the_backward_pass_keeps_no_float_operand(self):
        _, pullback = jax.vjp(lambda x, w: ragged_dot(x, w, SIZES, config=INT8), X, W)
        large = [leaf for leaf in jax.tree.leaves(pullback) if leaf.size >= X.size]
        self.assertEqual({leaf.dtype.name for leaf in large}, {"int8"})

    @parameterized.parameters("tpu", "cuda")
    def test_products_are_8_bit_where_that_is_safe(self, platform):
        step = jax.value_and_grad(lambda *xw: ragged_dot(*xw, SIZES, config=INT8).sum(), (0, 1))
        text = jax.jit(step).trace(X, W).lower(lowering_platforms=(platform,)).as_text()
        products = re.findall(r"(?:ragged_dot|dot_general)\W.* : \(tensor<[\dx]+x(\w+)>", text)
        unsafe = platform == "cuda" and compat.CUDA_DOUBLES_8_BIT_SUMS
        self.assertEqual(products, ["f32" if unsafe else "i8"] * 3)

    @parameterized.parameters("int8", Quantizer("uint4", granularity=16), "nvfp4")
    def test_packed_kernels_are_used_as_they_are(self, quantizer):
        stack = jax.vmap(lambda w: quantize(w, quantizer, axis=0))(W)
        actual = value_and_grads(lambda x: ragged_dot(x, stack, SIZES), X)
        expected = value_and_grads(lambda x: by_expert(jnp.matmul, x, stack.dequantize()), X)
        assert_close(actual, expected)

    def test_a_stored_scale_belongs_to_an_expert_and_a_channel(self):
        role = Quantizer("int4", scale=Lsq())
        state = initial_state(W, role, axis=1)
        y = ragged_dot(X, W, SIZES, config={"weight": role}, scales={"weight": state})
        step = np.asarray(state["step"])[:, None]
        assert_close(y, by_expert(jnp.matmul, X, np.rint(W / step).clip(-8, 7) * step))

    def test_any_layout_with_batch_axes_gives_the_same(self):
        xs, ws, sizes = (
            np.stack([X, -X[::-1]]),
            np.stack([W, W[::-1]]),
            np.stack([SIZES, SIZES[::-1]]),
        )
        plain = lambda x, w, sizes: ragged_dot(x, w, sizes, config=INT8)
        numbers = lax.RaggedDotDimensionNumbers((([0], [3]), ([2], [2])), [1], [1])

        def general(xs, ws):
            operands = xs.transpose(2, 1, 0), ws.transpose(3, 1, 0, 2)
            return ragged_dot_general(*operands, sizes, numbers, config=INT8)

        looped = lambda xs, ws: lax.map(lambda each: plain(*each), (xs, ws, sizes))
        expected = value_and_grads(looped, xs, ws)
        assert_close(value_and_grads(general, xs, ws), expected)
        assert_close(value_and_grads(lambda *xw: jax.vmap(plain)(*xw, sizes), xs, ws), expected)

    def test_the_quantizing_kernel_takes_the_folded_scales(self):
        def run(implementation):
            options = {"config": INT8, "implementation": implementation}
            return value_and_grads(lambda x, w: ragged_dot(x, w, SIZES, **options), X, W)

        assert_close(run("interpret"), run("xla"))

    def test_a_mesh_changes_nothing(self):
        def loss(x, w, **options):
            return (ragged_dot(x, w, SIZES, config=INT8, **options) * normal(18, 32)).sum()

        expected = jax.jit(jax.grad(loss, (0, 1)))(X, W)
        with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))):
            sharded = jax.device_put((X, W), (jax.P("d"), jax.P(None, None, "d")))
            gradient = jax.grad(functools.partial(loss, out_sharding=jax.P("d")), (0, 1))
            assert_close(jax.jit(gradient)(*sharded), expected)

    def test_no_rows_give_no_rows(self):
        y, (_, dw) = value_and_grads(lambda *xw: ragged_dot(*xw, 0 * SIZES, config=INT8), X[:0], W)
        self.assertEqual(y.shape, (0, 32))
        assert_equal(dw, np.zeros_like(W))

    def test_other_modes_and_shapes_are_refused(self):
        numbers = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
        with self.assertRaisesRegex(ValueError, "one group axis"):
            ragged_dot_general(X, X, SIZES, numbers, config="w8")
        with self.assertRaisesRegex(TypeError, "group dimension size to be 3"):
            ragged_dot(X, W, SIZES[:3], config="w8")


if __name__ == "__main__":
    absltest.main()
