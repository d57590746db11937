"""What must hold for any model that was written with no thought of qscale."""

import dataclasses
import functools
import math
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import qscale

VOCABULARY, WIDTH, BATCH, LENGTH = 256, 128, 2, 16
KEY = jax.random.key(0)


def tokens(seed=0):
    """Token ids, without the first few, which models keep for padding and the like."""
    return jnp.int32(np.random.default_rng(seed).integers(4, VOCABULARY, (BATCH, LENGTH)))


def normal(*shape, seed=0):
    return jnp.float32(np.random.default_rng(seed).standard_normal(shape))


def is_packed(x):
    return isinstance(x, qscale.QArray)


def by_name(tree):
    """Each array and `QArray` by its path."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_packed)
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in leaves
        if is_packed(leaf) or isinstance(leaf, jax.Array)
    }


def nbytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def error(actual, expected):
    """The norm of the difference, relative to that of `expected`."""
    flat = lambda tree: np.concatenate([np.float64(x).ravel() for x in jax.tree.leaves(tree)])
    return np.linalg.norm(flat(actual) - flat(expected)) / np.linalg.norm(flat(expected))


def split(tree, is_chosen):
    """The leaves for which `is_chosen(name, leaf)`, and a function that puts others there."""
    entries, structure = jax.tree.flatten_with_path(tree)
    names = [jax.tree_util.keystr(path) for path, _ in entries]
    chosen = {name: leaf for name, (_, leaf) in zip(names, entries) if is_chosen(name, leaf)}

    def merge(new):
        return structure.unflatten(new.get(name, leaf) for name, (_, leaf) in zip(names, entries))

    return chosen, merge


def is_array(name, leaf):
    return isinstance(leaf, jax.Array)


def is_trained(name, leaf):
    return is_array(name, leaf) and "batch_stats" not in name


@dataclasses.dataclass(frozen=True)
class Subject:
    """A model with its parameters and one batch.

    Attributes:
        model: A Linen module, or a function of the parameters and the inputs.
        parameters: The module's variables, or the function's first argument.
        inputs: The other arguments.
        logits: Picks the logits from what the model returns.
        tables: Parts of the paths of the parameters that have several axes and are no kernels.
        tied: The path of the table that is also the output's kernel, if there is one.
    """

    model: Any
    parameters: Any
    inputs: tuple
    logits: Callable = lambda output: output
    tables: tuple[str, ...] = ()
    tied: str | None = None

    def quantized(self, config, **options):
        """The same subject, with its model and any tied table under `config`."""
        quantize = qscale.quantize_model if self.is_linen else qscale.quantize_fn
        overrides = {self.tied: config} if self.tied else None
        model = quantize(self.model, config, overrides=overrides, **options)
        return dataclasses.replace(self, model=model)

    @property
    def is_linen(self):
        return isinstance(self.model, nn.Module)

    def packed(self):
        return qscale.pack(self.model, self.parameters, *self.inputs)

    def kernels(self):
        """The float kernels by their paths. A tied table is one."""
        is_tied = lambda name: self.tied is not None and self.tied in name
        is_table = lambda name: any(table in name for table in self.tables)
        return {
            name: leaf
            for name, leaf in by_name(self.parameters).items()
            if leaf.ndim >= 2 and (is_tied(name) or not is_table(name))
        }

    def call(self, parameters, inputs, key=None):
        if self.is_linen:
            rngs = {} if key is None else {"quant": key}
            return self.logits(self.model.apply(parameters, *inputs, rngs=rngs))
        keywords = {} if key is None else {"quant_key": key}
        return self.logits(self.model(parameters, *inputs, **keywords))

    def run(self, parameters):
        """The logits, under `jit`."""
        arrays, merge = split(parameters, is_array)
        return jax.jit(lambda arrays, inputs: self.call(merge(arrays), inputs))(arrays, self.inputs)

    def loss_and_gradient(self):
        """The trained leaves, and a function of them and a key, for fixed random labels."""
        trained, merge = split(self.parameters, is_trained)

        def loss(trained, key):
            logits = jnp.float32(self.call(merge(trained), self.inputs, key))
            labels = np.random.default_rng(1).integers(logits.shape[-1], size=logits.shape[:-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        return trained, jax.jit(jax.value_and_grad(loss))


class ModelChecks:
    """Mix it into a test case, and define `make`."""

    # Relative errors: of int8 weights' logits, of w8a8g8's gradients, and of the float arithmetic.
    output_error, gradient_error, rounding_error = 0.03, 0.1, 1e-4

    @classmethod
    def make(cls) -> Subject:
        raise NotImplementedError

    @classmethod
    @functools.cache
    def subject(cls):
        return cls.make()

    @classmethod
    @functools.cache
    def packed(cls, config):
        return cls.subject().quantized(config).packed()

    def assert_training_lowers_the_loss(self, trained, loss_and_gradient, keys):
        optimizer = optax.adam(1e-3)

        @jax.jit
        def update(trained, state, gradient):
            updates, state = optimizer.update(gradient, state)
            return optax.apply_updates(trained, updates), state

        state, losses = optimizer.init(trained), []
        for key in keys:
            loss, gradient = loss_and_gradient(trained, key)
            trained, state = update(trained, state, gradient)
            losses.append(float(loss))
        self.assertLess(losses[-1], 0.9 * losses[0], losses)

    def test_the_float_model_trains(self):
        self.assert_training_lowers_the_loss(*self.subject().loss_and_gradient(), [None] * 6)

    def test_it_trains_in_8_bits_with_gradients_close_to_floats(self):
        trained, in_float = self.subject().loss_and_gradient()
        _, in_8_bits = self.subject().quantized("w8a8g8").loss_and_gradient()
        gradient = in_8_bits(trained, KEY)[1]
        self.assertBetween(error(gradient, in_float(trained, None)[1]), 1e-3, self.gradient_error)
        with_other_key = in_8_bits(trained, jax.random.key(1))[1]
        self.assertGreater(error(with_other_key, gradient), 1e-4)
        self.assert_training_lowers_the_loss(trained, in_8_bits, jax.random.split(KEY, 6))

    def test_97_percent_of_the_kernels_weights_are_packed(self):
        kernels, packed = self.subject().kernels(), by_name(self.packed("w8"))
        in_float = {name: x.shape for name, x in kernels.items() if not is_packed(packed[name])}
        weights = sum(kernel.size for kernel in kernels.values())
        self.assertLessEqual(sum(map(math.prod, in_float.values())), 0.03 * weights, in_float)
        self.assertContainsSubset([name for name, x in packed.items() if is_packed(x)], kernels)

    def test_int8_weights_give_the_float_model_of_their_values(self):
        subject, packed = self.subject(), self.packed("w8")
        quantized = subject.quantized("w8")
        logits = quantized.run(subject.parameters)
        self.assertBetween(error(logits, subject.run(subject.parameters)), 1e-4, self.output_error)
        expected = subject.run(qscale.dequantize(packed))
        self.assertLess(error(logits, expected), self.rounding_error)
        self.assertLess(error(quantized.run(packed), expected), self.rounding_error)

    def test_4_bit_kernels_take_under_a_fifth_of_float32(self):
        kernels, packed = self.subject().kernels(), by_name(self.packed("w4"))
        in_float32 = 4 * sum(kernel.size for kernel in kernels.values())
        self.assertLess(nbytes([packed[name] for name in kernels]), in_float32 / 5)

    def test_a_file_gives_the_same_outputs(self):
        subject, packed = self.subject().quantized("w4"), self.packed("w4")
        arrays, merge = split(subject.parameters, is_array)
        abstract = merge(jax.eval_shape(lambda: arrays))
        with tempfile.TemporaryDirectory() as folder:
            qscale.save(path := pathlib.Path(folder, "model.safetensors"), packed)
            loaded = qscale.load(path, None if isinstance(packed, dict) else abstract)
        np.testing.assert_array_equal(subject.run(loaded), subject.run(packed))


class CausalChecks(ModelChecks):
    """For a language model whose first input is its tokens."""

    def test_no_logit_depends_on_a_later_token_under_int8_attention(self):
        subject, seen = self.subject(), LENGTH // 2
        ids, *others = subject.inputs
        changed = ids.at[:, seen:].set(tokens(seed=1)[:, seen:])
        quantized = subject.quantized("w8", attention="int8")
        logits = quantized.run(subject.parameters)
        other = dataclasses.replace(quantized, inputs=(changed, *others)).run(subject.parameters)
        np.testing.assert_array_equal(logits[:, :seen], other[:, :seen])
        self.assertGreater(error(logits[:, seen:], other[:, seen:]), 0.1)
        with_float_attention = subject.quantized("w8").run(subject.parameters)
        self.assertBetween(error(logits, with_float_attention), 1e-5, self.output_error)


class DecodingChecks(CausalChecks):
    """For a language model with a KV cache. Define `empty_cache` and `decode` too."""

    prompt = 4

    def empty_cache(self):
        """The model's own cache, for `BATCH` rows of `LENGTH` tokens."""
        raise NotImplementedError

    def decode(self, model, parameters, cache, ids, positions):
        """The logits for `ids`, and the new cache."""
        raise NotImplementedError

    def decoded(self, subject, cache, check=lambda cache: None, scan=False):
        """The logits of a prompt, and then of one token at a time. `check` sees each cache."""

        @jax.jit
        def step(parameters, cache, ids, start):
            positions = jnp.broadcast_to(start + jnp.arange(ids.shape[1]), ids.shape)
            logits, cache = self.decode(subject.model, parameters, cache, ids, positions)
            return cache, logits

        ids = subject.inputs[0]
        cache, first = step(subject.parameters, cache, ids[:, : self.prompt], 0)
        check(cache)

        def one_token(cache, position):
            cache, logits = step(subject.parameters, cache, ids[:, position, None], position)
            check(cache)
            return cache, logits[:, 0]

        if scan:
            cache, later = jax.lax.scan(one_token, cache, jnp.arange(self.prompt, LENGTH))
            check(cache)
        else:
            later = []
            for position in range(self.prompt, LENGTH):
                cache, logits = one_token(cache, position)
                later.append(logits)
        return jnp.concatenate([first, jnp.stack(later, axis=1)], axis=1)

    def test_the_float_cache_gives_the_logits_of_the_whole_text(self):
        subject = self.subject()
        expected = subject.run(subject.parameters)
        for scan in (False, True):
            logits = self.decoded(subject, self.empty_cache(), scan=scan)
            self.assertLess(error(logits, expected), self.rounding_error)

    def test_an_int8_cache_stays_packed_and_close(self):
        subject, floats = self.subject().quantized("w8"), self.empty_cache()
        is_float = lambda x: jnp.issubdtype(x.dtype, jnp.floating)
        shapes = {name: x.shape for name, x in by_name(floats).items() if is_float(x)}
        self.assertLen(shapes, 4)  # Keys and values, of two layers.
        cache = jax.tree.map(lambda x: qscale.quantize(x, "int8") if is_float(x) else x, floats)

        def check(cache):
            packed = {name: x for name, x in by_name(cache).items() if is_packed(x)}
            self.assertEqual({name: x.shape for name, x in packed.items()}, shapes)
            size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(packed))
            self.assertLess(size, 0.3 * 4 * sum(map(math.prod, shapes.values())))

        expected = self.decoded(subject, floats)
        for scan in (False, True):
            logits = self.decoded(subject, cache, check, scan)
            self.assertBetween(error(logits, expected), 1e-5, 0.02)
