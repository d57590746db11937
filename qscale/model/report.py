"""`report`: the scale of each layer's tensors, and what quantizing does to them."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qscale.layers.call import Site
from qscale.model import statistics, tables
from qscale.model.program import from_nnx, split_arrays
from qscale.model.rules import joined
from qscale.model.sites import observing, send_out
from qscale.model.statistics import Measured, Use
from qscale.model.summary import role_name
from qscale.model.tags import tagged
from qscale.numerics.qarray import QArray

_TENSORS = ("act", "weight", "bias", "grad", "grad_dx", "grad_dw", "act_bwd", "weight_bwd")


@dataclasses.dataclass(frozen=True)
class Row:
    """One tensor of one layer, over all the layer's calls and the steps of any scan.

    Attributes:
        path: The module's path.
        tensor: The role: "act", "weight", "bias", "act_bwd", "weight_bwd", and for the output's
            cotangent "grad_dx" and "grad_dw", or "grad" if it stays in float.
        direction: "forward" or "backward".
        format: The role's format, a function's name, or the float dtype.
        rms: The root mean square, before quantizing.
        noise_db: The power of the error over the tensor's, in dB. -inf if there is no error.
        underflow: The share of values that become zero and were not.
        saturation: The share of values beyond the range.
        smallest: The smallest magnitude above zero, under the geometric mean of the scales.
        largest: The largest, likewise.
    """

    path: str
    tensor: str
    direction: str
    format: str
    rms: float
    noise_db: float
    underflow: float
    saturation: float
    smallest: float
    largest: float


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `report` gives. It prints as a table, and `dataclasses.asdict` makes it plain data."""

    loss: float
    rows: tuple[Row, ...]

    def __repr__(self) -> str:
        cells = (
            (
                *(row.path or "/", row.direction, row.tensor, row.format, f"{row.rms:.3g}"),
                "" if row.noise_db == -math.inf else f"{row.noise_db:.1f}",
                *(f"{row.underflow:.2%}", f"{row.saturation:.2%}"),
            )
            for row in self.rows
        )
        numbers = "RMS", "noise dB", "underflow", "saturation"
        return tables.render(("layer", "pass", "tensor", "format"), numbers, cells)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws each tensor's RMS against its format's range. It needs Matplotlib.

        Returns:
            The figure, which is also saved if there is a `path`.
        """
        from qscale.model.plot import draw

        figure = draw(self.rows)
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure


def _row(path: str, tensor: str, format: str, calls: list[Measured]) -> Row:
    counts, rms, error, *rest = np.array(calls, np.float64).T
    mean = lambda values: float(np.average(values, weights=counts))
    with np.errstate(all="ignore"):
        power, noise = mean(rms**2), mean(error**2)
        noise_db = -math.inf if noise == 0 else float(10 * np.log10(np.divide(noise, power)))
    # A call on nothing but zeros has no scale.
    known = np.isfinite(rest[2])
    limits = (float(2 ** log[known].mean()) if known.any() else math.nan for log in rest[2:])
    direction = "forward" if tensor in _TENSORS[:3] else "backward"
    return Row(path, tensor, direction, format, power**0.5, noise_db, *map(mean, rest[:2]), *limits)


class _Recorder:
    """A listener whose measurements leave by callbacks, which pass any scan, remat or jit."""

    def __init__(self) -> None:
        self.layers: dict[str, dict[tuple[str, str], list[Measured]]] = {}

    def record(self, site: Site, uses: Iterable[Use], carrier: Array) -> Array:
        tensors = self.layers.setdefault(joined(site.path), {})
        for use in uses:
            if use.x.size:
                packed = isinstance(use.x, QArray) and use.role is None
                format = use.x.format.name if packed else role_name(use.role, use.x.dtype)  # type: ignore[union-attr]
                calls = tensors.setdefault((use.name, format), [])
                carrier = send_out(calls.append, statistics.measure(site, use), carrier)
        return carrier

    def __call__(self, site: Site, run: Any) -> Array:
        output = run(site.operands)
        arrays = lax.stop_gradient((site.operands, site.scales)), site.key

        def with_arrays(arrays: Any) -> Site:
            (operands, scales), key = arrays
            return dataclasses.replace(site, operands=operands, scales=scales, key=key)

        def backward(arrays: Any, cotangent: Array) -> tuple[Array, None]:
            saved = with_arrays(arrays)
            return self.record(saved, statistics.backward_uses(saved, cotangent), cotangent), None

        fixed = with_arrays(arrays)
        output = self.record(fixed, statistics.forward_uses(fixed, output.shape), output)
        tap = jax.custom_vjp(lambda output, arrays: output)
        tap.defvjp(lambda output, arrays: (output, arrays), backward)
        return tap(output, arrays)

    def rows(self) -> tuple[Row, ...]:
        return tuple(
            _row(path, *key, tensors[key])
            for path, tensors in self.layers.items()
            for key in sorted(tensors, key=lambda key: _TENSORS.index(key[0]))
            if tensors[key]
        )


def _loss(result: Any) -> Array:
    loss = result[0] if isinstance(result, tuple) and result else result
    if not isinstance(loss, Array) or loss.shape or not jnp.issubdtype(loss.dtype, jnp.floating):
        got = jax.typeof(loss) if isinstance(loss, Array) else type(loss).__name__
        raise TypeError(
            f"loss_fn must return a float scalar, or a tuple that starts with one, got {got}."
        )
    return loss


def report(loss_fn: Callable[..., Any], variables: Any, /, *inputs: Any, **keywords: Any) -> Report:
    """Runs one forward and backward pass, and measures the tensors of every layer, float ones too.

    Args:
        loss_fn: `loss_fn(variables, *inputs, **keywords)` is a scalar, or a tuple that starts
            with one.
        variables: Linen variables, or any part of them, or an NNX model. They stay as they are.
        *inputs: For `loss_fn`.
        **keywords: For `loss_fn`.
    """
    rebuild: Callable[[Any], Any] = tagged
    if from_nnx(variables, "Module"):
        from qscale.model import nnx

        model = nnx.instrumented(variables)
        variables, rebuild = nnx.values(model), functools.partial(nnx.with_values, model)
    arrays, restore = split_arrays((variables, inputs, keywords))
    count, recorder = len(split_arrays(variables)[0]), _Recorder()
    floats = [i for i in range(count) if jnp.issubdtype(arrays[i].dtype, jnp.floating)]
    floats = [i for i in floats if arrays[i].dtype.itemsize > 1]  # A QArray's fp8 is refused.

    def loss(differentiated: dict[int, Array], arrays: list[Array]) -> Array:
        variables, inputs, keywords = restore([differentiated.get(*x) for x in enumerate(arrays)])
        with observing(recorder):
            return _loss(loss_fn(rebuild(variables), *inputs, **keywords))

    step = jax.jit(jax.value_and_grad(loss))
    value, _ = jax.block_until_ready(step({i: arrays[i] for i in floats}, arrays))
    if not recorder.layers:
        raise ValueError("report found no layer: loss_fn must call a Linen or NNX model.")
    return Report(float(value), recorder.rows())
