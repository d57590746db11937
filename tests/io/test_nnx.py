"""Which packed parameters fit an NNX model: raw ones, and stacks in each of their forms."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import qscale
from qscale import Quantizer
from tests.io.test_files import FileCase, assert_same
from tests.nnx.common import nnx

BY_TENSOR = Quantizer("int8", granularity="tensor")
KERNELS = np.float32(np.random.default_rng(0).standard_normal((3, 32, 8)))


class Raw(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.zeros((32, 8)))
        self.cache = nnx.Cache(jnp.zeros((32, 8)))

    def __call__(self, x):
        return x @ self.w[...].T


def stack(weight, axis=0):
    linear = lambda key: nnx.Linear(32, 8, use_bias=False, rngs=nnx.Rngs(key))
    layers = nnx.vmap(linear, out_axes=axis)(jax.random.split(jax.random.key(0), 3))
    return qscale.quantize_model(layers, {"weight": weight})


def stacked(weight):
    return jax.vmap(lambda kernel: qscale.quantize(kernel, weight, axis=0))(KERNELS)


class FitTest(FileCase):
    def assert_fits(self, variables, model):
        qscale.save(self.path, variables)
        qscale.load(self.path, model)
        assert_same({name: getattr(model, name).get_value() for name in variables}, variables)

    def test_a_raw_parameter_may_contract_any_axes_and_a_cache_have_any_format(self):
        w, cache = (qscale.quantize(KERNELS[0], name, axis=1) for name in ("int8", "int4"))
        self.assert_fits({"w": w, "cache": cache}, qscale.quantize_model(Raw(), "w8"))
        with self.assertRaisesRegex(ValueError, "/w is int4 .* there, and int8 .* here"):
            self.assert_fits({"w": cache, "cache": cache}, qscale.quantize_model(Raw(), "w8"))

    @parameterized.parameters("int8", "mxfp4", "nvfp4", (BY_TENSOR,))
    def test_a_stack_fits_with_stacked_or_ordinary_axes(self, weight):
        for kernel in (stacked(weight), stacked(weight).unstacked()):
            self.assert_fits({"kernel": kernel}, stack(weight))

    def test_a_stack_on_a_later_axis_repeats_each_tensors_scale(self):
        by_row = qscale.quantize(KERNELS.swapaxes(0, 1), "int8", axis=0)
        self.assert_fits({"kernel": by_row}, stack("int8", axis=1))
        with self.assertRaisesRegex(ValueError, "by row there, .* by tensor here"):
            self.assert_fits({"kernel": by_row}, stack(BY_TENSOR, axis=1))
        clipped = np.clip(KERNELS, -0.5, 0.5) * np.float32([1, 2, 4])[:, None, None]
        repeated = qscale.quantize(clipped.swapaxes(0, 1), "int8", axis=0)
        self.assert_fits({"kernel": repeated}, stack(BY_TENSOR, axis=1))

    def test_a_stack_that_contracts_its_outputs_is_refused(self):
        with self.assertRaisesRegex(ValueError, r"axes \(2,\).* there, .*axes \(1,\)"):
            self.assert_fits({"kernel": qscale.quantize(KERNELS, "int8", axis=2)}, stack("int8"))

    def test_a_file_of_a_list_is_refused(self):
        with self.assertRaisesRegex(ValueError, "does not fit this Raw: it holds no dict"):
            self.assert_fits([KERNELS], Raw())
