"""Outputs and gradients against those that two other libraries gave for small float32 inputs.

unit_demo.jsonl was made with Graphcore's unit-scaling-demo ops on TensorFlow 2.22.1, and
unit_torch.jsonl with unit-scaling 0.3.5 on PyTorch 2.13.0, stored in JAX's layouts. Where qscale
departs from a case on purpose, `departure` gives the exact relation that holds instead.
"""

import json
import math
import pathlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from qscale import unit


def load(name):
    lines = (pathlib.Path(__file__).parents[1] / "data" / name).read_text().splitlines()
    return [json.loads(line) for line in lines]


DEMO = {
    "scaling": lambda input, **factors: unit.scaling(**factors)(input),
    "pointwise": unit.pointwise,
    "conv1d": lambda input, **rest: unit.conv1d(input, **rest),
    "conv2d": lambda input, **rest: unit.conv2d(input, **rest),
    "add_bias": unit.add_bias,
    "multiply_scale": unit.multiply_scale,
    "batched_gather": unit.batched_gather,
    "softmax_cross_entropy": lambda **inputs: unit.softmax_cross_entropy(**inputs)[0],
}

SCALE_FOR = {
    None: "separate",
    "to_output_scale": "forward",
    "to_grad_input_scale": "backward",
    "gmean": "both",
}


def with_bias(y, bias):
    return y if bias is None else unit.add_bias(y, bias)


def linear(input, weight, bias=None, scale_for="forward"):
    return with_bias(unit.pointwise(input, weight, scale_for), bias)


def conv1d(input, weight, stride, padding, dilation, groups, bias=None, scale_for="forward"):
    y = unit.conv1d(input, weight, stride, [(padding, padding)], scale_for, dilation=dilation)
    return with_bias(y, bias)


def norm(function):
    def over_several_axes(input, normalized_shape, eps=1e-5, **vectors):
        rows = input.reshape(-1, math.prod(normalized_shape))
        vectors = [vectors[name].ravel() for name in ("weight", "bias") if name in vectors]
        return function(rows, *vectors, epsilon=eps).reshape(input.shape)

    return over_several_axes


def dropout(input, keep, p, training):
    with mock.patch.object(jax.random, "bernoulli", return_value=keep != 0), jax.disable_jit():
        return unit.dropout(input, p, jax.random.key(0), deterministic=not training)


def cross_entropy(input, target, mult=1.0, ignore_index=-100, reduction="mean"):
    return unit.softmax_cross_entropy(input, target, target != ignore_index, mult)[0]


TORCH = {
    "scale_fwd": lambda input, scale: unit.scaling(forward=scale)(input),
    "scale_bwd": lambda input, scale: unit.scaling(backward=scale)(input),
    "linear": linear,
    "linear_readout": lambda input, weight, bias=None, **mode: with_bias(
        unit.readout(input, weight, **mode), bias
    ),
    "matmul": unit.matmul,
    "conv1d": conv1d,
    "gelu": lambda input, approximate="none", **rest: unit.gelu(
        input, approximate=approximate == "tanh", **rest
    ),
    "silu": lambda input, **rest: unit.silu(input, **rest),
    "silu_glu": lambda input, **rest: unit.silu_glu(input, **rest),
    "softmax": lambda input, dim, **rest: unit.softmax(input, dim, **rest),
    "dropout": dropout,
    "layer_norm": norm(unit.layer_norm),
    "rms_norm": norm(unit.rms_norm),
    "add": lambda input, other, **mode: unit.add(input, other, **mode),
    "residual_apply": lambda input, tau: unit.residual(jnp.tanh, input, tau),
    "embedding": lambda input, weight: unit.embedding(input, weight),
    "scaled_dot_product_attention": lambda query, key, value, attn_mask=None, **rest: (
        unit.attention(query, key, value, attn_mask, **rest)
    ),
    "cross_entropy": cross_entropy,
    "mse_loss": lambda input, target, reduction: unit.mse_loss(input, target),
}


def has_counterpart(case):
    options = case["kwargs"]
    return (
        case["op"] not in ("residual_split", "residual_add")
        and options.get("constraint") in SCALE_FOR
        and options.get("reduction") != "sum"
        and not {"scale_power", "padding_idx"} & set(options)
    )


def run(op, case):
    options = dict(case["kwargs"])
    if "constraint" in options:
        options["scale_for"] = SCALE_FOR[options.pop("constraint")]
    inputs = {name: jnp.asarray(value) for name, value in case["inputs"].items()}
    varied = {name: inputs.pop(name).astype(jnp.float32) for name in case["grads"]}
    output, pull_back = jax.vjp(lambda varied: op(**varied, **inputs, **options), varied)
    return {"output": output, **pull_back(jnp.asarray(case["cotangent"], jnp.float32))[0]}


def departure(case, want):
    """What qscale gives, in terms of what the other library gave."""
    note, options = case.get("note", ""), case["kwargs"]
    inputs = {name: np.array(value) for name, value in case["inputs"].items()}
    if note.startswith("floor"):
        *window, group_in, out = inputs["filters"].shape
        stride = options.get("stride") or options["strides"] ** 2
        fan_out = math.prod(window) * out * group_in / (stride * inputs["input"].shape[-1])
        ratio = (math.floor(fan_out) / fan_out) ** 0.25
        return {"output": want["output"] * ratio, "input": want["input"] * ratio}
    if note.startswith("bias is added before"):
        *contracted, out = inputs["weight"].shape
        factor = math.prod(contracted) ** (-1 if case["op"] == "linear_readout" else -0.5)
        if options.get("constraint") == "gmean":
            factor = math.sqrt(factor / math.sqrt(out))
        return {"output": want["output"] + (1 - factor) * inputs["bias"]}
    if "eval mode" in note:
        return {name: value / math.sqrt(1 - options["p"]) for name, value in want.items()}
    if note == "out-of-range ids give 0":
        valid = (inputs["indices"] >= 0) & (inputs["indices"] < inputs["tables"].shape[-1])
        return {"output": np.where(valid, want["output"], np.nan)}
    if note.startswith("mean divides by all rows"):
        return {name: value / np.mean(inputs["target"] != -100) for name, value in want.items()}
    return {}


def expected(case):
    want = {"output": case["output"], **case["grads"]}
    want = {name: np.array(value, np.float32) for name, value in want.items()}
    return want | {name: np.float32(value) for name, value in departure(case, want).items()}


def with_mean_parameter_gradients(case):
    """The PyTorch library divides a parameter's gradient by sqrt(N), where qscale divides by N."""
    want = expected(case)
    features = math.prod(case["kwargs"].get("normalized_shape", want["output"].shape[-1:]))
    rows = want["output"].size / features
    if case["op"] == "embedding":
        rows /= len(want["weight"])
    return want | {name: want[name] / math.sqrt(rows) for name in {"weight", "bias"} & set(want)}


class VectorsTest(parameterized.TestCase):
    def check(self, op, cases, expect):
        self.assertNotEmpty(cases)
        results = jax.jit(lambda: [run(op, case) for case in cases])()
        for case, got in zip(cases, results):
            for name, want in expect(case).items():
                message = f"{name} with {case['kwargs']}"
                np.testing.assert_allclose(
                    got[name], want, 2e-5, 2e-6, err_msg=message, strict=True
                )

    @parameterized.parameters(*DEMO)
    def test_demo(self, name):
        cases = [case for case in load("unit_demo.jsonl") if case["op"] == name]
        self.check(DEMO[name], cases, expected)

    @parameterized.parameters(*TORCH)
    def test_torch(self, name):
        cases = [c for c in load("unit_torch.jsonl") if c["op"] == name and has_counterpart(c)]
        self.check(TORCH[name], cases, with_mean_parameter_gradients)

    def test_no_op_is_left_out(self):
        self.assertEqual({case["op"] for case in load("unit_demo.jsonl")}, set(DEMO))
        ops = {case["op"] for case in load("unit_torch.jsonl") if has_counterpart(case)}
        self.assertEqual(ops, set(TORCH))
