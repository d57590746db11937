"""Every option of every layer: exactly Flax's in float, and a plain reference's when quantized."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import qscale
from tests import reference
from tests.layers.test_parity import ROLES
from tests.reference import assert_close, assert_equal, normal, value_and_grads


@dataclasses.dataclass
class Case:
    """A layer, with the axes that its scales should span, worked out by hand.

    Attributes:
        act: The input's axes that one scale spans.
        weight: The kernel's.
        channels: The output's axes along which the kernel's scale varies.
        rows: The output's axes along which the input's scale varies. None if it cannot move there.
        places: Those axes, where they are not also what a scale of the cotangent leaves out.
    """

    layer: str
    shape: tuple
    options: dict
    act: Any
    weight: Any
    channels: Any = (-1,)
    rows: Any = (0,)
    places: Any = None

    def make(self, **options):
        owner, prefix = (qscale, "Quant") if options else (nn, "")
        bias = {"bias_init": nn.initializers.normal(1)}
        return getattr(owner, prefix + self.layer)(**bias, **self.options, **options)


def dense(shape, **options):
    return Case("Dense", shape, {"features": 15, **options}, -1, 0, rows=range(len(shape) - 1))


def conv(shape=(3, 7, 6, 4), kernel=(3, 2), layer="Conv", by_position=False, **options):
    """By default, "SAME" pads each axis of this window on the right, so all of them look ahead."""
    rank = len(kernel)
    weight = (*range(rank), rank + options.get("transpose_kernel", 0))
    options = {"features": 6, "kernel_size": kernel, **options}
    if by_position:
        return Case(layer, shape, options, -1, weight, rows=None)
    rows = range(len(shape) - rank - 1)
    return Case(layer, shape, options, tuple(range(-rank - 1, 0)), weight, rows=rows)


def transposed(*args, **options):
    return conv(*args, layer="ConvTranspose", by_position=True, **options)


MASK = (normal(3, 2, 4, 6) > 0).astype("f")
BOXED = nn.with_partitioning(nn.initializers.normal(0.3), (None, "model"))
CASES = {
    "dense": dense((5, 32)),
    "dense_no_batch": dense((32,)),
    "dense_batch_axes": dense((2, 3, 32), use_bias=False),
    "dense_bfloat16": dense((5, 32), dtype=jnp.bfloat16),
    "dense_float16": dense((5, 32), dtype=jnp.float16, param_dtype=jnp.float16),
    "dense_precision": dense((5, 32), precision="highest"),
    "dense_partitioned": dense((5, 32), kernel_init=BOXED),
    "conv": conv(),
    "conv_no_bias": conv(use_bias=False, precision="highest"),
    "conv_1d": conv((3, 9, 4), (3,), strides=2, by_position=True),
    "conv_3d": conv((2, 4, 5, 3, 2), (2, 3, 2)),
    "conv_no_batch": conv((7, 6, 4)),
    "conv_batch_axes": conv((2, 3, 7, 6, 4)),
    "conv_valid": conv(padding="VALID", strides=(2, 1), by_position=True),
    # The window of 2 is padded by (1, 0), and by (0, 1) under "SAME".
    "conv_same_lower": conv(padding="SAME_LOWER", by_position=True),
    "conv_same_lower_odd": conv(kernel=(3, 3), padding="SAME_LOWER"),
    "conv_pointwise": dataclasses.replace(conv(kernel=(1, 1), by_position=True), places=(0, 1, 2)),
    "conv_explicit": conv(padding=[(2, 0), 1], by_position=True),
    "conv_explicit_ahead": conv(padding=[1, (0, 1)]),
    "conv_cropped": conv(padding=[(-1, 2), (0, -1)], by_position=True),
    # Flax pads these two beforehand, and leaves the convolution itself no padding.
    "conv_circular": conv(padding="CIRCULAR", by_position=True),
    "conv_reflect": conv(padding="REFLECT", kernel_dilation=2, by_position=True),
    "conv_causal": conv((3, 9, 4), (3,), padding="CAUSAL", kernel_dilation=2, by_position=True),
    "conv_input_dilation": conv(input_dilation=(2, 3), padding=1, by_position=True),
    "conv_kernel_dilation": conv(kernel_dilation=(2, 3)),
    "conv_groups": conv(feature_group_count=2),
    "conv_depthwise": conv(features=8, feature_group_count=4),
    "conv_mask": conv(mask=MASK, by_position=True),
    "conv_weighted_mask": conv(mask=MASK * normal(3, 2, 4, 6, seed=1), by_position=True),
    "conv_bfloat16": conv(dtype=jnp.bfloat16),
    "conv_float16": conv(dtype=jnp.float16, param_dtype=jnp.float16),
    "conv_partitioned": conv(kernel_init=BOXED),
    "transposed": transposed((2, 5, 4, 3), features=5, strides=(2, 3)),
    "transposed_kernel": transposed(transpose_kernel=True, padding="VALID", strides=(2, 2)),
    "transposed_circular": transposed((2, 2, 5, 4, 3), padding="CIRCULAR", strides=(2, 1)),
    "transposed_1d": transposed((9, 4), (3,), strides=(2,), kernel_dilation=(2,)),
    "transposed_mask": transposed(mask=MASK, strides=(1, 2)),
    "general": Case(
        "DenseGeneral",
        (4, 3, 5, 6),
        {"features": (2, 7), "axis": (1, -1)},
        (1, 3),
        (0, 1),
        (2, 3),
        (0, 1),
    ),
    "general_batch": Case(
        "DenseGeneral", (4, 3, 6), {"features": 5, "batch_dims": (0,)}, -1, 1, (0, 2), (0, 1)
    ),
    "einsum": Case(
        "Einsum",
        (2, 5, 8),
        {"shape": (3, 8, 4), "einsum_str": "...td,hdk->...htk"},
        -1,
        1,
        (1, 3),
        (0, 2),
    ),
}


def set_up(case):
    x = normal(*case.shape)
    return jax.jit(case.make().init)(jax.random.key(0), x), x


def expected_when_quantized(case, variables, x, weight, act, grad):
    """Folds the scales, fake-quantizes in NumPy, and lets the float layer multiply."""
    params, dtype = nn.meta.unbox(variables)["params"], case.options.get("dtype", "f")
    x, kernel = (np.asarray(a.astype(dtype), "f") for a in (x, params["kernel"]))
    mask = case.options.get("mask", np.float32(1))
    w_levels, w_scale = reference.split(kernel * mask, weight, case.weight)
    w_levels = w_levels * (mask != 0)
    x_levels, x_scale = reference.split(x, act, case.act)
    layer = case.make().clone(mask=None) if "mask" in case.options else case.make()
    layer = layer.clone(dtype=jnp.float32)
    apply = lambda x, w: layer.apply({"params": params | {"kernel": w}}, x)
    x_values, w_values = x_levels * x_scale, w_levels * w_scale
    y = jax.jit(apply)(x_values, w_values)
    g = normal(*y.shape, seed=9, dtype=dtype).astype("f")
    for_dx, for_dw = (g, w_values), (g, x_values)
    if grad:
        axes = set(range(g.ndim))
        channels = {a % g.ndim for a in case.channels}
        rows = set(range(g.ndim - kernel.ndim + 1) if case.rows is None else case.rows)
        along = lambda scale, kept: scale.reshape([g.shape[a] if a in kept else 1 for a in axes])
        quantized = lambda g, kept: reference.fake_quantize(g, grad, tuple(axes - kept))
        for_dx = quantized(g * along(w_scale, channels), rows), w_levels
        for_dw = quantized(g, channels), x_values
        if case.rows is not None or case.places:
            for_dw = quantized(g * along(x_scale, case.places or rows), channels), x_levels
    dx = jax.jit(lambda g, w: jax.vjp(apply, x, w)[1](g)[0])(*for_dx)
    dw = jax.jit(lambda g, x: jax.vjp(apply, x, kernel)[1](g)[1])(*for_dw) * mask
    if weight == "binary":
        dx, dw = dx * (np.abs(x) <= 1), dw * (np.abs(kernel * mask) <= 1)
    return y, dx, dw


@parameterized.named_parameters(CASES.items())
class OptionTest(parameterized.TestCase):
    def test_float_is_exactly_flaxs(self, case):
        variables, x = set_up(case)
        assert_equal(jax.jit(case.make(config="w8a8g8").init)(jax.random.key(0), x), variables)
        expected = value_and_grads(case.make().apply, variables, x)
        assert_equal(value_and_grads(case.make(config={}).apply, variables, x), expected)
        actual = value_and_grads(
            case.make(config=dict.fromkeys(ROLES, "float32")).apply, variables, x
        )
        if "dtype" in case.options:
            assert_close(actual, expected, 1e-2)
        else:
            assert_equal(actual, expected)

    def test_quantized_matches_the_plain_reference(self, case):
        variables, x = set_up(case)
        for roles in ("int8", "int8", "int8"), ("binary", "binary", None):
            with self.subTest(roles[0]):
                layer = case.make(config=dict(zip(("weight", "act", "grad"), roles)))
                y, (grads, dx) = value_and_grads(layer.apply, variables, x)
                self.assertEqual(y.dtype, case.options.get("dtype", "f"))
                actual = y, dx, nn.meta.unbox(grads)["params"]["kernel"]
                tolerance = 3 * max(jnp.finfo(y.dtype).eps, 1e-5)
                assert_close(actual, expected_when_quantized(case, variables, x, *roles), tolerance)

    def test_a_packed_kernel_is_used_as_it_is(self, case):
        variables, x = set_up(case)
        params = nn.meta.unbox(variables)["params"]
        packed = qscale.quantize(params["kernel"], "int4", axis=case.weight)
        layer, flax = case.make(config={"weight": "binary"}), case.make()
        if "mask" in case.options:
            flax = flax.clone(mask=case.options["mask"] != 0)
        apply = lambda layer, w: lambda x: layer.apply({"params": params | {"kernel": w}}, x)
        actual = value_and_grads(apply(layer, packed), x)
        expected = value_and_grads(apply(flax, packed.dequantize()), x)
        assert_close(actual, expected, 3 * max(jnp.finfo(actual[0].dtype).eps, 1e-5))


class EmbedTest(parameterized.TestCase):
    ids = np.array([[0, 6, -1], [2, 2, 3]])
    variables = {"params": {"embedding": normal(7, 40)}}

    def both(self, layer, variables):
        return layer.apply(variables, self.ids), layer.apply(
            variables, normal(5, 40), method="attend"
        )

    def test_an_empty_config_is_flaxs(self):
        ours, flax, key = qscale.QuantEmbed(7, 40), nn.Embed(7, 40), jax.random.key(0)
        assert_equal(ours.clone(config="w8").init(key, self.ids), flax.init(key, self.ids))
        for part in 0, 1:
            run = lambda layer, part=part: value_and_grads(
                lambda v: self.both(layer, v)[part], self.variables
            )
            assert_equal(run(ours), run(flax))

    @parameterized.parameters("int8", "int4", "uint4", "binary")
    def test_each_row_has_its_scale_packed_or_not(self, name):
        table, layer = (
            self.variables["params"]["embedding"],
            qscale.QuantEmbed(7, 40, config={"weight": name}),
        )
        rounded = {"params": {"embedding": reference.fake_quantize(table, name)}}
        packed = {"params": {"embedding": qscale.quantize(table, name)}}
        for variables in self.variables, packed:
            assert_close(self.both(layer, variables), self.both(nn.Embed(7, 40), rounded))
            self.assertTrue(np.isnan(layer.apply(variables, jnp.array([7]))).all())

    def test_the_gradient_of_a_lookup_reaches_its_rows(self):
        grads = lambda layer: value_and_grads(lambda v: layer.apply(v, self.ids), self.variables)[1]
        assert_close(grads(qscale.QuantEmbed(7, 40, config="w8a8")), grads(nn.Embed(7, 40)))
