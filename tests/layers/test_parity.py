"""QuantConv trains exactly as nn.Conv does under pmap. This file also runs by itself."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from flax import jax_utils

from qscale import QuantConv

CASES = {
    "base": {},
    "input_1x1": {"size": (1, 1)},
    "input_13x17": {"size": (13, 17)},
    "kernel_1x1": {"kernel_size": (1, 1)},
    "kernel_3x7": {"kernel_size": (3, 7)},
    "valid": {"padding": "VALID"},
    "explicit_padding": {"padding": ((3, 7), (1, 5))},
    "strides_2x2": {"strides": (2, 2)},
    "strides_3x7": {"strides": (3, 7)},
}
ROLES = "weight", "act", "bias", "grad", "grad_dx", "grad_dw", "weight_bwd", "act_bwd"


class TwoConvs(nn.Module):
    options: dict
    config: dict | None = None

    @nn.compact
    def __call__(self, x, rng):
        for name, features in ("first", 10), ("second", 20):
            options = dict(self.options, use_bias=False, name=name)
            if self.config is None:
                x = nn.Conv(features, **options)(x)
            else:
                x = QuantConv(features, config=self.config, **options)(x, rng)
        return x


def train_one_step(model, variables, inputs, labels):
    optimizer = optax.sgd(1.0)

    def step(variables, inputs, labels):
        def loss(variables):
            outputs = model.apply(variables, inputs, jax.random.key(0))
            return -jnp.mean(jnp.sum(labels * outputs, axis=-1))

        grads = jax.lax.pmean(jax.grad(loss)(variables), "batch")
        return optax.apply_updates(variables, optimizer.update(grads, optimizer.init(variables))[0])

    devices = jax.local_devices()[:2]
    replicated = jax_utils.replicate(variables, devices)
    return jax.device_get(jax.pmap(step, "batch", devices=devices)(replicated, inputs, labels))


class ParityTest(parameterized.TestCase):
    @parameterized.named_parameters({"testcase_name": name, **case} for name, case in CASES.items())
    def test_one_sgd_step_gives_exactly_flaxs_kernels(self, **changes):
        if jax.local_device_count() < 2:
            self.skipTest("Needs two devices. With JAX_PLATFORMS=cpu there are.")
        options = {"kernel_size": (2, 2), "strides": (1, 1), "padding": "SAME", **changes}
        random, key = np.random.default_rng(0), jax.random.key(0)
        inputs = random.uniform(-100, 100, (2, 128, *options.pop("size", (28, 28)), 1)).astype("f")
        flax = TwoConvs(options)
        outputs, variables = jax.jit(flax.init_with_output)(key, inputs[0], key)
        labels = random.uniform(-100, 100, (2, *outputs.shape)).astype("f")
        expected = train_one_step(flax, variables, inputs, labels)
        for before, after in zip(jax.tree.leaves(variables), jax.tree.leaves(expected)):
            self.assertFalse(np.array_equal(before, after[0]))
        for config in {}, dict.fromkeys(ROLES, "float32"):
            with self.subTest(roles=len(config)):
                actual = train_one_step(TwoConvs(options, config), variables, inputs, labels)
                jax.tree.map(np.testing.assert_array_equal, actual, expected)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    absltest.main()
