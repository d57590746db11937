import pathlib
import pickle
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized
from jax.sharding import PartitionSpec as P

import qscale
from qscale import QArray, Quantizer, quantize_model
from tests.models import assert_close, int8, normal
from tests.nnx.common import nnx

X = normal(4, 8)
STORED = {
    "weight": Quantizer("int4", scale=qscale.Lsq()),
    "act": Quantizer("int8", scale=qscale.Ema()),
    "grad": Quantizer("int8", rounding="stochastic"),
}


def call(model, x):
    return nnx.jit(lambda model, x: model(x))(model, x)


class Net(nnx.Module):
    def __init__(self, seed=0, width=8):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(8, width, rngs=rngs), nnx.Linear(width, 8, rngs=rngs)])
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(8, 3, rngs=rngs)

    def encode(self, x):
        return self.layers[1](self.layers[0](x))

    def __call__(self, x):
        return self.head(self.dropout(self.norm(self.encode(x))))


class Stack(nnx.Module):
    def __init__(self, seed=0):
        make = lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key))
        self.layers = nnx.vmap(make)(jax.random.split(jax.random.key(seed), 3))

    def __call__(self, x):
        step = nnx.remat(lambda x, layer: jnp.tanh(layer(x)))
        return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)


class Doubled(nnx.Linear):
    def __init__(self):
        super().__init__(8, 3, rngs=nnx.Rngs(0))
        self.config = 2

    def __call__(self, x):
        return self.config * super().__call__(x)


class Rewritten(nnx.Linear):
    def __call__(self, x):
        return x @ self.kernel[...]


class Tied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(5, 8, rngs=nnx.Rngs(0))
        self.head = nnx.Einsum("...d,vd->...v", (5, 8), rngs=nnx.Rngs(0))
        self.head.kernel = self.embed.embedding


class Raw(nnx.Module):
    def __init__(self):
        self.kernels = nnx.List([nnx.Param(jnp.asarray(normal(8, 8, seed=i))) for i in (1, 2)])
        self.calls = 0

    def __call__(self, x):
        return x @ self.kernels[0] @ self.kernels[1]

    def sowing(self, x):
        self.sow(nnx.Intermediate, "hidden", x := x @ self.kernels[0])
        self.calls += 1
        return x @ self.kernels[1]


class Sampler(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(8, 8, rngs=nnx.Rngs(0))

    def sample(self, x):
        return int(self.layer(x).argmax())


class QuantizeModelTest(parameterized.TestCase):
    def test_a_clone_follows_the_overrides_and_shares_no_trace(self):
        model, encode = Net(), nnx.jit(lambda model: model.encode(X))
        first, second = (np.asarray(layer.kernel[...]) for layer in model.layers)
        quantized = quantize_model(model, "w8", overrides={"layers/1": None})
        for _ in range(2):
            assert_close(encode(quantized), X @ int8(first) @ second)
            assert_close(encode(model), X @ first @ second)
        quantized.head.bias[...] += 1
        self.assertFalse(model.head.bias[...].any())

    def test_a_mistyped_override_is_an_error_at_once(self):
        with self.assertRaisesRegex(ValueError, "'layer/1' matches no module.*'layers/1'"):
            quantize_model(Net(), "w8", overrides={"layer/1": None})

    def test_subclasses(self):
        assert_close(quantize_model(Doubled(), "w8")(X), 2 * X @ int8(Doubled().kernel[...]))
        model = nnx.Sequential(Rewritten(8, 3, rngs=nnx.Rngs(0)))
        assert_close(quantize_model(model, "w8")(X), X @ int8(model.layers[0].kernel[...]))
        self.assertLen(qscale.summary(model, X).float_products, 1)

    def test_a_submodule_by_itself_and_any_name_of_a_shared_parameter(self):
        plain = Tied()
        table = np.asarray(plain.embed.embedding[...])
        assert_close(quantize_model(plain, "w8").head(X), X @ table.T)
        model = quantize_model(plain, None, overrides={"head": "w8"})
        assert_close(model.head(X), X @ int8(table, 1).T)
        assert_close(model.embed(np.arange(3)), int8(table, 1)[:3])

    def test_raw_parameters_train_with_stored_scales_and_keys(self):
        model = qscale.calibrate(quantize_model(Raw(), STORED), [X])
        self.assertEqual(model.kernels_0_act_range[...], np.abs(X).max())
        first, second = (nnx.grad(lambda m: jnp.sin(m(X)).sum())(model) for _ in range(2))
        self.assertFalse(np.array_equal(first["kernels"][0][...], second["kernels"][0][...]))
        labels = qscale.optim.labels(model, X)
        self.assertCountEqual(jax.tree.leaves(labels), ["quantized", "scale"] * 2)
        self.assertEqual(qscale.optim.model_size(model, X).weights, 2 * 64 / 2)

    def test_low_rank_adapters_stay_in_float(self):
        plain = nnx.LoRALinear(8, 4, lora_rank=2, rngs=nnx.Rngs(0))
        plain.lora.lora_b[...] = jnp.asarray(normal(2, 4))
        expected = X @ int8(plain.kernel[...]) + X @ plain.lora.lora_a[...] @ normal(2, 4)
        assert_close(quantize_model(plain, "w8")(X), expected)

    def test_methods_may_sow_set_attributes_and_look_at_values(self):
        model = quantize_model(Raw(), "w8")
        first, second = (int8(kernel[...]) for kernel in model.kernels)
        assert_close(model.sowing(X), X @ first @ second)
        assert_close(model.hidden[0], X @ first)
        self.assertEqual(model.calls, 1)
        self.assertEqual(
            quantize_model(Sampler(), "w8").sample(X),
            np.argmax(X @ int8(Sampler().layer.kernel[...])),
        )

    def test_an_rngs_among_the_inputs_moves_on(self):
        class Dropping(nnx.Linear):
            def __call__(self, x, rngs):
                return nnx.Dropout(0.5)(super().__call__(x), rngs=rngs)

        model, rngs = quantize_model(Dropping(8, 8, rngs=nnx.Rngs(0)), "w8"), nnx.Rngs(dropout=0)
        self.assertFalse(np.array_equal(model(X, rngs), model(X, rngs=rngs)))
        self.assertEqual(rngs.dropout.count[...], 2)

    def test_modules_that_are_put_in_later_keep_their_own_configs(self):
        plain, model = Net(), quantize_model(Net(), "binary")
        model.layers[0], model.layers[1] = quantize_model(plain.layers[0], "w8"), plain.layers[1]
        first, second = (np.asarray(layer.kernel[...]) for layer in plain.layers)
        assert_close(model.encode(X), X @ int8(first) @ second)

    def test_a_method_that_quantizes_nothing_runs_as_it_is(self):
        class Holder(Sampler):
            def __call__(self, x):
                return self.layer(x)

            def fetch(self):
                return self.layer

        packed = qscale.pack(quantize_model(Holder(), "w8"), X)
        self.assertIs(packed.fetch(), packed.layer)

    def test_capture_keeps_what_is_sown(self):
        model = quantize_model(Raw(), "w8")
        _, captured = nnx.capture(lambda model: model.sowing(X), nnx.Intermediate)(model)
        assert_close(captured["hidden"][0], X @ int8(model.kernels[0][...]))

    def test_it_pickles(self):
        model = quantize_model(Raw(), "w4")
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(X), model(X))

    def test_a_packed_cache_in_a_variable(self):
        plain = nnx.MultiHeadAttention(2, 64, decode=True, rngs=nnx.Rngs(0))
        model = quantize_model(plain, {"weight": "int16"})
        for each in (plain, model):
            each.init_cache((2, 4, 64))
        for cache in (model.cached_key, model.cached_value):
            cache.set_value(qscale.quantize(cache[...], "int8"))
        for step in range(4):
            token = normal(2, 1, 64, seed=step)
            assert_close(call(model, token), call(plain, token), 0.02)
            self.assertIsInstance(model.cached_key.get_value(), QArray)

    def test_training_lowers_the_loss(self):
        model = qscale.calibrate(quantize_model(Net(), STORED), [X])
        optimizer = nnx.Optimizer(model, optax.sgd(0.02), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            loss, gradients = nnx.value_and_grad(lambda m: jnp.square(m(X) - 1).mean())(model)
            optimizer.update(model, gradients)
            return loss

        losses = [step(model, optimizer) for _ in range(100)]
        self.assertLess(np.mean(losses[-10:]), np.mean(losses[:10]) / 4)

    def test_calibrate_changes_only_the_scales(self):
        model = quantize_model(Net(), STORED)
        qscale.calibrate(model, [X, 2 * X])
        self.assertEqual(model.layers[0].act_range[...], np.abs(2 * X).max())
        self.assertFalse(model.norm.mean[...].any() or model.dropout.rngs.count[...])
        self.assertEqual({"act_range", "weight_step"}, set(nnx.state(model.head)) - set(
            nnx.state(quantize_model(Net(), STORED).head)
        ))  # fmt: skip

    def test_calibrate_sees_every_step_of_a_recurrent_cell(self):
        model, x = quantize_model(nnx.RNN(nnx.SimpleCell(8, 4, rngs=nnx.Rngs(0))), STORED), X[None]
        for factor in (3, 1):  # The second run starts afresh.
            qscale.calibrate(model, [factor * x])
            self.assertEqual(model.cell.dense_i.act_range[...], np.abs(factor * x).max())


class PackTest(parameterized.TestCase):
    def setUp(self):
        self.path = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()), "model")

    @parameterized.parameters(Net, Stack)
    def test_a_file_fills_an_abstract_model(self, make):
        model = qscale.calibrate(quantize_model(make(), STORED), [X])
        model.eval()
        packed = qscale.pack(model, X)
        qscale.save(self.path, packed)
        loaded = qscale.load(self.path, nnx.eval_shape(lambda: quantize_model(make(1), STORED)))
        loaded.eval()
        for result, kind in ((packed, QArray), (loaded, QArray), (model, jax.Array)):
            layer = result.head if make is Net else result.layers
            self.assertIsInstance(layer.kernel.get_value(), kind)
            self.assertIsInstance(layer.weight_step, nnx.Param)
        for result in (packed, loaded):
            assert_close(call(result, X), call(model, X))

    @parameterized.named_parameters(
        ("attention", lambda r: nnx.MultiHeadAttention(2, 8, decode=False, rngs=r), (2, 3, 8), 4),
        ("recurrent", lambda r: nnx.RNN(nnx.GRUCell(8, 4, rngs=r)), (2, 3, 8), 2),
        ("lora", lambda r: nnx.LoRALinear(8, 4, lora_rank=2, rngs=r), (4, 8), 1),
        ("shared", lambda r: nnx.Sequential(*[nnx.Linear(8, 8, rngs=r)] * 2), (4, 8), 1),
        (
            "mask",
            lambda r: nnx.Conv(2, 2, 2, mask=np.tri(4, 2).reshape(2, 2, 2), rngs=r),
            (5, 2),
            1,
        ),
    )
    def test_structures(self, make, shape, count):
        model, x = quantize_model(make(nnx.Rngs(0)), "w8a8g8"), normal(*shape)
        packed = qscale.pack(model, x)
        values = (v.get_value() for _, v in nnx.to_flat_state(nnx.state(packed, nnx.Param)))
        self.assertEqual(sum(isinstance(value, QArray) for value in values), count)
        assert_close(call(packed, x), call(model, x))

    def test_a_float_checkpoint_loads_into_a_quantized_model(self):
        qscale.save(self.path, nnx.state(Net(1)))
        model = qscale.load(self.path, nnx.eval_shape(lambda: quantize_model(Net(), "w8a8g8")))
        assert_close(model.head(X), int8(X, 1) @ int8(Net(1).head.kernel[...]))

    def test_part_of_a_state_loads_by_nnx_update(self):
        packed = qscale.pack(quantize_model(Net(1), "w8"), X)
        qscale.save(self.path, nnx.state(packed, nnx.Param))
        nnx.update(model := quantize_model(Net(), "w8"), qscale.load(self.path))
        np.testing.assert_array_equal(model.encode(X), packed.encode(X))

    @parameterized.parameters(
        (lambda: Net(), "packed, but its layer is not quantized"),
        (lambda: quantize_model(Net(width=5), "w8"), r"bias is \(8,\) there and \(5,\) here"),
        (lambda: Stack(), "the file lacks /layers/bias"),
    )
    def test_a_file_that_does_not_fit_changes_nothing(self, make, message):
        qscale.save(self.path, qscale.pack(quantize_model(Net(1), "w8"), X))
        model = make()
        with self.assertRaisesRegex(ValueError, message):
            qscale.load(self.path, model)
        params = (nnx.state(m, nnx.Param) for m in (model, make()))
        jax.tree.map(np.testing.assert_array_equal, *params)

    @parameterized.parameters(
        ("binary", "int8", "binary .* there, and int8 .* here"),
        ("int4", "e2m1", "int4 .* there, and e2m1 .* here"),
        ("int4", Quantizer("int4", granularity=32), "by row there, .* blocks of 32 here"),
        ("int4", Quantizer("int4", granularity="tensor"), "by row there, .* by tensor here"),
        ("int4", Quantizer("int4", scale="minmax"), "there, .* with a zero point here"),
        ("nvfp4", Quantizer("e2m1", granularity=16), "with a tensor scale there"),
        ("int4", None, "int4 .* there, and not packed here"),
    )
    def test_a_file_of_another_format_is_refused(self, saved, own, message):
        layer, x = nnx.Linear(64, 8, rngs=nnx.Rngs(0)), normal(2, 64)
        make = lambda weight: quantize_model(layer, {"weight": weight, "act": "int8"})
        qscale.save(self.path, qscale.pack(make(saved), x))
        with self.assertRaisesRegex(ValueError, f"/kernel is .*{message}"):
            qscale.load(self.path, make(own))

    def test_a_file_with_other_axes_is_refused(self):
        model = quantize_model(nnx.Linear(8, 8, use_bias=False, rngs=nnx.Rngs(0)), "w8")
        qscale.save(self.path, {"kernel": qscale.quantize(normal(8, 8), "int8", axis=1)})
        with self.assertRaisesRegex(ValueError, r"axes \(1,\).* there, .*axes \(0,\)"):
            qscale.load(self.path, model)

    @parameterized.named_parameters(
        ("general", lambda r: nnx.LinearGeneral((3, 8), (2, 2), axis=(1, 2), rngs=r)),
        ("batched", lambda r: nnx.LinearGeneral(8, 2, batch_axis={0: 2}, rngs=r)),
        ("conv", lambda r: nnx.Conv(8, 2, 3, rngs=r)),
        ("transposed", lambda r: nnx.ConvTranspose(8, 2, 3, transpose_kernel=True, rngs=r)),
        ("einsum", lambda r: nnx.Einsum("abc,dc->abd", (4, 8), rngs=r)),
        ("table", lambda r: nnx.Embed(5, 8, rngs=r)),
    )
    def test_each_layer_takes_its_own_file(self, make):
        layer = make(nnx.Rngs(0))
        x = np.arange(5) if isinstance(layer, nnx.Embed) else normal(2, 3, 8)
        model = quantize_model(nnx.Sequential(layer), None, overrides={"layers/0": "w4"})
        qscale.save(self.path, qscale.pack(model, x))
        assert_close(qscale.load(self.path, nnx.clone(model))(x), model(x))

    def test_a_learned_width_and_a_tensors_scale_in_each_row_still_load(self):
        role = Quantizer("int8", scale=qscale.StepAndRange(), granularity="tensor")
        make = lambda: quantize_model(nnx.Linear(8, 4, rngs=nnx.Rngs(0)), {"weight": role})
        model = qscale.calibrate(make(), [X])
        model.weight_step[...] = model.weight_range[...] / 3
        qscale.save(self.path, qscale.pack(model, X))
        variables = qscale.load(self.path)
        self.assertEqual(variables["kernel"].format.name, "int3")
        assert_close(qscale.load(self.path, make())(X), model(X))
        state = {"step": model.weight_step[...], "range": model.weight_range[...]}
        by_row = qscale.quantize(model.kernel[...], role, axis=0, state=state)
        qscale.save(self.path, variables | {"kernel": by_row})
        assert_close(qscale.load(self.path, make())(X), model(X))

    @parameterized.parameters(*qscale.PRESETS)
    def test_eval_shape_has_the_packed_structure(self, config):
        make = lambda: qscale.pack(quantize_model(nnx.Linear(8, 4, rngs=nnx.Rngs(0)), config), X)
        types = lambda model: jax.tree.map(lambda x: (x.shape, x.dtype), nnx.state(model))
        abstract, concrete = (jax.tree.flatten(types(m)) for m in (nnx.eval_shape(make), make()))
        self.assertEqual(abstract, concrete)

    def test_words_that_do_not_divide_are_split_by_column(self):
        init = nnx.with_partitioning(nnx.initializers.normal(), ("a", None))
        make = lambda: quantize_model(nnx.Linear(8, 8, kernel_init=init, rngs=nnx.Rngs(0)), "w4")
        with jax.set_mesh(jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))):
            qscale.save(self.path, packed := qscale.pack(make(), X))
            targets = make(), nnx.eval_shape(make), qscale.pack(make(), X)
            for model in (packed, *(qscale.load(self.path, target) for target in targets)):
                self.assertEqual(model.kernel.get_value().codes.sharding.spec, P(None, "a"))
                assert_close(call(model, X), call(make(), X))

    def test_sharded_kernels_give_sharded_codes(self):
        init = nnx.with_partitioning(nnx.initializers.normal(), (None, "a"))
        make = lambda: quantize_model(nnx.Linear(8, 8, kernel_init=init, rngs=nnx.Rngs(0)), "w8")
        with jax.set_mesh(jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))):
            qscale.save(self.path, packed := qscale.pack(make(), X))
            for model in (packed, qscale.load(self.path, make())):
                self.assertEqual(model.kernel.get_value().codes.sharding.spec, P("a", None))
                assert_close(call(model, X), call(make(), X))


class InspectTest(parameterized.TestCase):
    def test_summary(self):
        model = quantize_model(Net(), "w8", overrides={"head": None})
        result = qscale.summary(model, X)
        found = [(layer.path, layer.nbytes, layer.macs) for layer in result.layers]
        self.assertEqual(found, [("layers/0", 96, 256), ("layers/1", 96, 256), ("head", 96, 96)])
        self.assertEqual([product.path for product in result.float_products], ["head"])
        self.assertLen(qscale.summary(model, X, method="encode").layers, 2)
        self.assertEqual(qscale.summary(Stack(), X).macs, 3 * 256)

    def test_report(self):
        model = quantize_model(Net(), "fp8", overrides={"head": None})
        rows = qscale.report(lambda model, x: 3 * model(x).sum(), model, X).rows
        found = {(row.path, row.tensor): row for row in rows}
        assert_close(found["layers/0", "act"].rms, np.sqrt(np.mean(X**2)))
        self.assertEqual(
            (found["head", "grad"].rms, found["layers/1", "grad_dx"].format), (3, "e5m2")
        )
        self.assertFalse(model.norm.mean[...].any())
