"""Each recipe of the manual gives the parameter gradients of one device."""

import functools

import jax
import numpy as np
from absl.testing import parameterized
from jax import P, lax
from jax.sharding import AxisType

from tests.unit.helpers import Decoder, assert_close, random_variables

TOKENS = np.random.default_rng(0).integers(32, size=(8, 7))
MASK = np.arange(6) < np.array([6, 5, 0, 0, 1, 2, 6, 3])[:, None]
MODELS = {"float": Decoder(), "fp8_static": Decoder(config="fp8_static")}


def in_parts(x):
    return x.reshape(4, 2, -1)


@functools.cache
def on_one_device(name, masked=False):
    variables, grad = random_variables(MODELS[name], TOKENS), jax.grad(MODELS[name].loss)
    return grad, variables, jax.jit(grad)(variables, TOKENS, MASK if masked else None)


class ParallelTest(parameterized.TestCase):
    def test_pmap_takes_the_mean(self):
        grad, variables, want = on_one_device("float")
        step = jax.pmap(lambda *args: lax.pmean(grad(*args), "data"), "data", in_axes=(None, 0))
        assert_close(jax.tree.map(lambda x: x[0], step(variables, in_parts(TOKENS))), want)

    @parameterized.parameters(AxisType.Auto, AxisType.Explicit)
    def test_jit_over_sharded_arrays_needs_nothing(self, axis_type):
        grad, variables, want = on_one_device("float")
        with jax.set_mesh(jax.make_mesh((4,), ("data",), (axis_type,))):
            got = jax.jit(grad)(jax.device_put(variables, P()), jax.device_put(TOKENS, P("data")))
        assert_close(got, want)

    def test_jit_sees_the_whole_fan_in_of_a_sharded_kernel(self):
        grad, variables, want = on_one_device("float")
        with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)):
            sharded = jax.device_put(variables, P("model")), jax.device_put(TOKENS, P("data"))
            assert_close(jax.jit(grad)(*sharded), want)

    @parameterized.parameters(*MODELS)
    def test_shard_map_takes_the_mean_of_varying_parameters_gradients(self, name):
        grad, variables, want = on_one_device(name)

        @jax.shard_map(in_specs=(P(), P("data")), out_specs=P())
        def step(variables, tokens):
            return lax.pmean(grad(lax.pcast(variables, "data", to="varying"), tokens), "data")

        with jax.set_mesh(jax.make_mesh((4,), ("data",))):
            assert_close(jax.jit(step)(variables, jax.device_put(TOKENS, P("data"))), want)

    def test_shard_map_sums_the_gradients_of_replicated_parameters(self):
        grad, variables, want = on_one_device("float")
        step = jax.shard_map(grad, in_specs=(P(), P("data")), out_specs=P())
        with jax.set_mesh(jax.make_mesh((4,), ("data",))):
            got = jax.jit(step)(variables, jax.device_put(TOKENS, P("data")))
        assert_close(got, jax.tree.map(lambda x: 4 * np.asarray(x), want))

    def test_accumulation_takes_the_mean_weighted_by_the_counts(self):
        grad, variables, want = on_one_device("float")
        each = jax.jit(lambda *parts: lax.map(lambda part: grad(variables, *part), parts))
        for mask, expected in (MASK | True, want), (MASK, on_one_device("float", True)[2]):
            mean = functools.partial(np.average, axis=0, weights=in_parts(mask).sum((1, 2)))
            assert_close(jax.tree.map(mean, each(in_parts(TOKENS), in_parts(mask))), expected)
