"""The models that the benchmarks and the memory tests measure, and the two measures of memory."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import qscale

MIB = 2**20
RNGS = {name: jax.random.key(0) for name in ("params", "quant", "stochastic_rounding")}


class Stack(nn.Module):
    """`depth` layers that each make `width` features, with an activation after each."""

    layer: Callable[[int], nn.Module]
    width: int
    depth: int
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    remat: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def block(stack: "Stack", x: jax.Array) -> jax.Array:
            return stack.activation(stack.layer(stack.width)(x))

        for _ in range(self.depth):
            x = (nn.remat(block) if self.remat else block)(self, x)
        return x


def stack(config: str | None, width: int, depth: int, conv: bool = False, **options: Any) -> Stack:
    """An MLP or a net of 3×3 convolutions. Without a config, it is made of Flax's own layers."""
    if config is None:
        layer, activation = nn.Conv if conv else nn.Dense, nn.relu
    else:
        layer = functools.partial(qscale.QuantConv if conv else qscale.QuantDense, config=config)
        activation = (lambda x: x) if config == "binary" else qscale.relu
    options |= {"kernel_size": (3, 3)} if conv else {}
    return Stack(functools.partial(layer, **options), width, depth, activation)


class Block(nn.Module):
    """A transformer's feed-forward block."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        return x + nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x))))


def blocks(wrap: Callable[[Any], Any], depth: int = 32) -> nn.Module:
    """Blocks whose class has been through `wrap`, such as `nn.remat`."""
    block = wrap(Block)
    return nn.Sequential([block() for _ in range(depth)])


def step(model: nn.Module) -> Any:
    """The jitted gradient of the mean squared output: `step(variables, x, rngs)`."""

    def loss(variables: Any, x: jax.Array, rngs: Any) -> jax.Array:
        return jnp.mean(model.apply(variables, x, rngs=rngs).astype(jnp.float32) ** 2)

    return jax.jit(jax.grad(loss))


def temporaries(model: nn.Module, shape: tuple[int, ...]) -> float:
    """The MiB of temporaries that XLA assigns to the compiled step."""
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    compiled = step(model).lower(jax.eval_shape(model.init, RNGS, x), x, RNGS).compile()
    return compiled.memory_analysis().temp_size_in_bytes / MIB


def backward_reads(model: nn.Module, shape: tuple[int, ...]) -> float:
    """The MiB that the backward pass reads of what the forward pass saved."""
    x = jax.ShapeDtypeStruct(shape, jnp.float32)

    def forward(variables: Any, x: jax.Array) -> Any:
        return jax.vjp(lambda variables: model.apply(variables, x, rngs=RNGS), variables)

    y, pullback = jax.eval_shape(forward, jax.eval_shape(model.init, RNGS, x), x)
    compiled = jax.jit(lambda pullback, g: pullback(g)).lower(pullback, y).compile()
    return (compiled.memory_analysis().argument_size_in_bytes - y.size * y.dtype.itemsize) / MIB
