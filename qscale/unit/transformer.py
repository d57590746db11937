"""The blocks of u-µP's transformer."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from qscale.layers.linen import QuantModule
from qscale.unit.activations import dropout, silu_glu
from qscale.unit.attending import attention, rotary
from qscale.unit.layers import Dense, RMSNorm
from qscale.unit.sums import residual, transformer_tau


class _Block(QuantModule):
    """The fields that a block hands down to its layers."""

    dtype: Any = None
    param_dtype: Any = jnp.float32

    @nn.nowrap
    def _shared(self) -> dict[str, Any]:
        names = "config", "implementation", "axis_name", "dtype", "param_dtype"
        return {name: getattr(self, name) for name in names}

    @nn.nowrap
    def _dropout(self, rate: float, deterministic: bool) -> tuple[float, Array | None]:
        """The rate that applies to this call, and its key."""
        return (0.0, None) if deterministic or not rate else (rate, self.make_rng("dropout"))


class _MLPShape(nn.Module):
    expansion: float = 4


class MLP(_Block, _MLPShape):
    """Three `Dense` layers around `silu_glu`. The output has the input's shape.

    Attributes:
        expansion: The hidden width over the input's.
        mult: As in `silu_glu`.
        config: For every `Dense`, as are `implementation`, `axis_name`, `dtype` and `param_dtype`.
    """

    mult: float = 1.0

    @nn.compact
    def __call__(self, x: Array, rng: Array | None = None) -> Array:
        # "separate" is safe: what the way up does to the gradient's scale, the way down undoes.
        def dense(name: str, features: int, x: Array) -> Array:
            return Dense(features, scale_for="separate", name=name, **self._shared())(x, rng)

        hidden = round(self.expansion * x.shape[-1])
        if hidden < 1:
            raise ValueError(f"expansion {self.expansion!r} leaves no hidden features.")
        gated = silu_glu(dense("dense_up", hidden, x), dense("dense_gate", hidden, x), self.mult)
        return dense("dense_down", x.shape[-1], gated)


class _Heads(nn.Module):
    num_heads: int


class _Attending(_Block):
    is_causal: bool = False
    rotary_base: float | None = 10_000.0
    length: int | None = None
    dropout_rate: float = 0.0


class SelfAttention(_Attending, _Heads):
    """`attention` over `[..., time, width]`, with one `Dense` for q, k and v, and one after it.

    The call takes `attention`'s `mask` and `rotary`'s `positions`. Unless it is `deterministic`,
    dropout draws on the "dropout" stream.

    Attributes:
        num_heads: It must divide the width.
        is_causal: As in `attention`, as are `mult`, `length` and `dropout_rate`.
        rotary_base: `rotary`'s base, or None for no positions.
        config: For every `Dense`, as are `implementation`, `axis_name`, `dtype` and `param_dtype`.
    """

    mult: float = 1.0

    @nn.compact
    def __call__(
        self,
        x: Array,
        mask: Array | None = None,
        positions: Array | None = None,
        deterministic: bool = False,
        rng: Array | None = None,
    ) -> Array:
        if x.ndim < 2 or self.num_heads < 1 or x.shape[-1] % self.num_heads:
            raise ValueError(
                f"x must have rank 2 or more, [..., time, width], and num_heads={self.num_heads} "
                f"must divide the width, got shape {x.shape}."
            )
        width = x.shape[-1]
        heads = *x.shape[:-1], self.num_heads, width // self.num_heads
        fused = Dense(3 * width, name="dense_qkv", **self._shared())(x, rng)
        q, k, v = (part.reshape(heads) for part in jnp.split(fused, 3, -1))
        if self.rotary_base is not None:
            q, k = rotary(q, positions, self.rotary_base), rotary(k, positions, self.rotary_base)
        rate, key = self._dropout(self.dropout_rate, deterministic)
        y = attention(
            q, k, v, mask, self.is_causal, self.mult, dropout_rate=rate, key=key, length=self.length
        )
        return Dense(width, name="dense_out", **self._shared())(y.reshape(x.shape), rng)


class _Place(_Heads):
    index: int | Array
    depth: int


class TransformerLayer(_Attending, _Place):
    """`SelfAttention`, then an `MLP`, each a `residual` branch between an `RMSNorm` and dropout.

    It has `SelfAttention`'s call and fields, with `attention_mult` for `mult`.

    Attributes:
        index: The layer's place in the stack, from 0. Under `nn.scan` it may be traced.
        depth: The number of layers in the stack.
        expansion: As in `MLP`, whose `mult` is `mlp_mult` here.
        residual_mult: As in `transformer_tau`, as is `residual_attn_ratio`.
    """

    expansion: float = 4
    attention_mult: float = 1.0
    mlp_mult: float = 1.0
    residual_mult: float = 1.0
    residual_attn_ratio: float = 1.0

    @nn.compact
    def __call__(
        self,
        x: Array,
        mask: Array | None = None,
        positions: Array | None = None,
        deterministic: bool = False,
        rng: Array | None = None,
    ) -> Array:
        if isinstance(self.index, int) and not 0 <= self.index < self.depth:
            raise ValueError(
                f"index must be from 0 to depth - 1, got {self.index} of {self.depth}."
            )
        attend = SelfAttention(
            self.num_heads,
            is_causal=self.is_causal,
            rotary_base=self.rotary_base,
            length=self.length,
            dropout_rate=self.dropout_rate,
            mult=self.attention_mult,
            name="attention",
            **self._shared(),
        )
        mlp = MLP(self.expansion, mult=self.mlp_mult, name="mlp", **self._shared())

        def add_branch(x: Array, branch: int, block: nn.Module, *arguments: Any) -> Array:
            def function(x: Array) -> Array:
                y = block(RMSNorm()(x), *arguments, rng)
                return dropout(y, *self._dropout(self.dropout_rate, deterministic))

            weights = self.residual_mult, self.residual_attn_ratio
            tau = transformer_tau(2 * self.index + branch, self.depth, *weights)
            return residual(function, x, tau)

        return add_branch(add_branch(x, 0, attend, mask, positions, deterministic), 1, mlp)
