"""`report`: the scale of each layer's tensors, and what quantizing does to them."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qscale.analysis import statistics, tables
from qscale.analysis.statistics import Measured
from qscale.ops.sharding import vary_like
from qscale.transform import equations, models, tallies
from qscale.transform.programs import PARAMS
from qscale.transform.running.sites import PROBE, Observer, Site
from qscale.transform.surveying import uses
from qscale.transform.surveying.uses import Use
from qscale.transform.tallies import Tallies, Tally
from qscale.transform.trees import from_nnx

_TENSORS = ("act", "weight", "bias", "grad", "grad_dx", "grad_dw", "act_bwd", "weight_bwd")


@dataclasses.dataclass(frozen=True)
class Row:
    """One tensor of one layer, over all the layer's calls and the steps of any scan.

    Attributes:
        path: The parameter's path, less a last part "kernel" or "embedding".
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
        from qscale.analysis.plot import draw

        figure = draw(self.rows)
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure


def _row(path: str, tensor: str, format: str, calls: list[Measured]) -> Row:
    sums = Measured(*(np.sum(np.array(parts, np.float64), 0) for parts in zip(*calls)))
    with np.errstate(all="ignore"):
        power, noise = map(statistics.total_power, (sums.power, sums.error_power))
        return Row(
            path=path,
            tensor=tensor,
            direction="forward" if tensor in _TENSORS[:3] else "backward",
            format=format,
            rms=math.sqrt(power / sums.count),
            noise_db=-math.inf if noise == 0 else float(10 * np.log10(np.divide(noise, power))),
            underflow=float(sums.underflows / sums.count),
            saturation=float(sums.saturations / sums.count),
            smallest=float(2 ** (sums.log_smallest / sums.ranges)),
            largest=float(2 ** (sums.log_largest / sums.ranges)),
        )


# These are jitted one by one, and the model is not, so equal layers are compiled once.
@jax.jit(static_argnums=1)
def _measure_forward(site: Site, output: tuple[int, ...] | None) -> dict[Any, Measured]:
    tensors = statistics.forward_tensors(site, output)
    return {(x.name, x.format): statistics.measure(site, x) for x in tensors}


@jax.jit
def _measure_backward(site: Site, cotangent: Array) -> dict[str, Measured]:
    return {
        x.name: statistics.measure(site, x) for x in statistics.backward_tensors(site, cotangent)
    }


@jax.custom_vjp
def _tapped(output: Array, site: Site, probe: dict[str, Measured]) -> Array:
    """`output`, such that the gradient of `probe` is the statistics of its cotangent."""
    return output


_tapped.defvjp(
    lambda output, site, probe: (output, site),
    lambda site, cotangent: (cotangent, None, _measure_backward(site, cotangent)),
)


@dataclasses.dataclass(frozen=True)
class _Recorder(Observer):
    opens_jits: bool = True

    def watch(self, site: Site, output: Array | None, probe: Any) -> tuple[Any, Tallies]:
        site = lax.stop_gradient(site)
        measured = _measure_forward(site, None if output is None else output.shape)
        found = {"tensors": Tally({}, measured)}  # type: ignore[arg-type]
        return output if probe is None else _tapped(output, site, vary_like(probe, output)), found


def _cotangent_roles(use: Use) -> dict[str, Any]:
    has_output = use.product or use.kind == "lookup"
    return statistics.cotangent_roles(use.config, use.product is not None) if has_output else {}


def _probes(found: list[Use]) -> dict[Any, Any]:
    probes: dict[Any, Any] = {}
    for use in filter(_cotangent_roles, found):
        branch = probes
        for part in use.spot.place:
            branch = branch.setdefault(part, {})
        branch[PROBE] = dict.fromkeys(_cotangent_roles(use), Measured.nothing())
    return probes


def _layer_name(use: Use, has_collections: bool) -> str:
    path = use.path or ()
    path = path[1:] if has_collections and path[:1] == (PARAMS,) else path
    return uses.layer_name((*path[:-1], "kernel") if path[-1:] == ("bias",) else path)


def _rows(
    found: list[Use], forward: Tallies, backward: Any, has_collections: bool
) -> tuple[Row, ...]:
    layers: dict[str, dict[tuple[str, str], dict[Any, Measured]]] = {}
    for use in found:
        tensors = layers.setdefault(_layer_name(use, has_collections), {})
        for place in use.places_of(use.role_name):
            tally = tallies.at(forward, (*place, "tensors"))
            for key, measured in tally.total.items() if tally else ():
                tensors.setdefault(key, {})[place] = measured
        for name, role in _cotangent_roles(use).items():
            format = tables.role_name(role, equations.result_type(use.spot.equation).dtype)
            measured = tallies.at(backward, (*use.spot.place, PROBE, name))
            tensors.setdefault((name, format), {})[use.spot.place] = measured
    return tuple(
        _row(path, *key, list(tensors[key].values()))
        for path, tensors in layers.items()
        for key in sorted(tensors, key=lambda key: _TENSORS.index(key[0]))
        if any(measured.count for measured in tensors[key].values())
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
        variables: Linen variables or any part of them, a function's parameters, or an NNX model.
            They stay as they are.
        *inputs: For `loss_fn`.
        **keywords: For `loss_fn`.

    Returns:
        The report, which prints as a table and can be plotted.
    """
    scalar = lambda *args, **keywords: _loss(loss_fn(*args, **keywords))
    is_nnx = from_nnx(variables, "Module")
    has_collections = isinstance(variables, Mapping) and PARAMS in variables
    if is_nnx:
        opened, arguments = models.open_nnx(variables, scalar), (inputs, keywords)
    elif has_collections:  # Batch statistics and caches are no parameters.
        rest = {name: x for name, x in variables.items() if name != PARAMS}

        def with_rest(params: Any, rest: Any, /, *args: Any, **keywords: Any) -> Array:
            return scalar(type(variables)(params | rest), *args, **keywords)

        opened, arguments = (
            models.open_function(with_rest, {PARAMS: variables[PARAMS]}),
            ((rest, *inputs), keywords),
        )
    else:
        opened, arguments = models.open_function(scalar, variables), (inputs, keywords)
    traced = opened.trace(arguments)[0]
    found = [use for use in traced.survey.uses if use.path is not None]
    if not found:
        raise ValueError("report found no layer: loss_fn multiplies by none of these parameters.")

    def run(probes: dict[Any, Any]) -> tuple[Array, Tallies]:
        output, _, measured = traced.run(opened.variables, arguments, None, _Recorder(), probes)
        return output[0] if is_nnx else output, measured

    (loss, forward), backward = jax.device_get(
        jax.value_and_grad(run, has_aux=True)(_probes(found))
    )
    return Report(float(loss), _rows(found, forward, backward, has_collections))
