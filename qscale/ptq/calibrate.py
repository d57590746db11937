"""`calibrate`: makes stored scales from data."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from qscale.numerics.quantizer import Quantizer
from qscale.numerics.scales import State
from qscale.numerics.stored_scales import LearnedRule, Pact
from qscale.ops.quantize import initial_state
from qscale.transform import stored, tallies
from qscale.transform.models import OpenModel, open_model
from qscale.transform.programs import PARAMS, Variables, unboxed
from qscale.transform.running.sites import Observer, Site
from qscale.transform.stored import Layout
from qscale.transform.surveying import holding, uses
from qscale.transform.tallies import Tallies, Tally
from qscale.transform.tracing import scale_tallies
from qscale.transform.trees import Path, Skeleton, can_cache, from_nnx, is_array, is_concrete

# GELU's and SiLU's outputs have about 2% of their power below zero, and signed data has half.
_MOST_NEGATIVE_POWER = 0.1


class _Needed(NamedTuple):
    """A stored scale that the model needs: one role's, at one parameter."""

    path: Path
    name: str
    role: Quantizer
    layout: Layout
    is_of_parameter: bool  # Whether the tensor that it scales is the parameter itself.

    def __str__(self) -> str:
        return f"{self.name}={self.role} at /{uses.layer_name(self.path)}"


def _drops_negatives(role: Quantizer) -> bool:
    """Whether it has no code below zero. For `Pact`, which stands for a ReLU, that is the point."""
    rule = role.rule
    return role.grid.low == 0 and isinstance(rule, LearnedRule) and not isinstance(rule, Pact)


@dataclasses.dataclass(frozen=True)
class _SignObserver(Observer):
    """Finds the share of a tensor's power that an unsigned format would lose."""

    def watch(self, site: Site, output: Array | None, probe: Any) -> tuple[Any, Tallies]:
        tensors: dict[Any, Any] = {"act": site.x, site.role: site.kernel}
        found = {}
        for name, role in stored.stored_roles(site.settings.config).items():
            if _drops_negatives(role) and name in site.scales:
                x = lax.stop_gradient(tensors[name]).astype(jnp.float32)
                powers = {"below": jnp.square(jnp.minimum(x, 0)).sum(), "all": jnp.square(x).sum()}
                found[name] = Tally({}, powers)
        return output, {"signs": found} if found else {}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _AllNeeded:
    """The scales that a batch has tallies for, in their order."""

    scales: tuple[_Needed, ...]


def _observe(
    opened: OpenModel, skeleton: Skeleton, arrays: list[Any]
) -> tuple[_AllNeeded, list[Any]]:
    """Runs one batch, and gives its tallies for each scale."""
    values, inputs = skeleton.fill(arrays)
    opened = dataclasses.replace(opened, variables=dict(zip(opened.variables, values)))
    traced, inputs = opened.trace(inputs, measures_scales=True)
    found = traced.run(opened.variables, inputs, jax.random.key(0), _SignObserver())[2]
    scales, measured = [], []
    for (path, name), (own, tally) in scale_tallies(traced.survey.uses, found).items():
        role = holding.needed_roles(own[0])[name]
        is_view = all(use.way[-1].is_view for use in own)
        scales.append(_Needed(path, name, role, own[0].layouts[name], is_view and name != "act"))
        places = {place for use in own for place in use.places_of(name)}
        signs = [x for place in places if (x := tallies.at(found, (*place, "signs", name)))]
        measured.append({"scale": tally} | ({"signs": tallies.pool(signs)} if signs else {}))
    return _AllNeeded(tuple(scales)), measured


def _as_inputs(batches: Any) -> Iterator[tuple[Any, ...]]:
    if is_array(batches):
        raise TypeError(f"batches is one array of shape {batches.shape}. Pass a list: [x].")
    if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be an iterable of batches, got {type(batches).__name__}. Call "
            "calibrate(model, variables, batches), or for NNX calibrate(model, batches)."
        )
    return (batch if isinstance(batch, tuple) else (batch,) for batch in batches)


@jax.jit
def _add(pooled: Any, new: Any, skip: Array) -> Any:
    """One scale's tallies so far, with one more batch's unless that is to be skipped."""
    new = jax.tree.map(functools.partial(jnp.where, skip), tallies.blank(new), new)
    return new if pooled is None else tallies.pool([pooled, new])


def _pool_batches(
    opened: OpenModel, batches: Any, keywords: Mapping[str, Any]
) -> dict[_Needed, Any]:
    observe = jax.jit(functools.partial(_observe, opened), static_argnums=0)
    pooled: dict[_Needed, Any] = {}
    values, is_empty = list(opened.variables.values()), True
    for args in _as_inputs(batches):
        skeleton, arrays = Skeleton.split((values, (args, dict(keywords))))
        is_empty = False
        run = observe if can_cache(skeleton) else functools.partial(_observe, opened)
        found, measured = run(skeleton, arrays)
        diverged = stored.has_diverged([own["scale"] for own in measured])
        for scale, own in zip(found.scales, measured):
            pooled[scale] = _add(pooled.get(scale), own, diverged)
    if is_empty:
        raise ValueError("calibrate got no batches.")
    return pooled


def _check(pooled: dict[_Needed, Any]) -> None:
    if not pooled:
        raise ValueError(
            "calibrate found no stored scale to make: the model measures its scales at each call, "
            "or has none. Give a role a rule that stores one, as in Quantizer('int8', "
            "scale=qscale.Ema()), or use the variables as they are."
        )
    if not is_concrete(list(pooled.values())):
        return
    # A weight's scale needs no data, so the inputs' decide, if there are any.
    deciding = [scale for scale in pooled if scale.name == "act"] or list(pooled)
    if not any(pooled[scale]["scale"].total["count"].any() for scale in deciding):
        raise ValueError(
            "calibrate got no usable data: every batch was empty, was all zeros, or led to NaN or "
            "infinity."
        )
    for scale, own in pooled.items():
        power = own["signs"].total if "signs" in own else {"below": 0, "all": 0}
        if power["below"] > _MOST_NEGATIVE_POWER * power["all"]:
            raise ValueError(
                f"{scale} has no code below zero, where {power['below'] / power['all']:.0%} of "
                "that tensor's power is. Give that layer a signed format, or the rule Ema(), which "
                "has a zero point."
            )


def _from_parameter(opened: OpenModel, scale: _Needed) -> State:
    """A weight's or a bias's flat state, measured in the parameter itself."""
    layout = scale.layout
    value = jnp.asarray(unboxed(opened.variables[PARAMS, *scale.path]))
    rows = jnp.moveaxis(value, layout.axes, range(len(layout.axes))).reshape(layout.size, -1)
    return initial_state(rows, scale.role.replace(granularity="axis"))


def _filled(opened: OpenModel, pooled: dict[_Needed, Any]) -> Iterator[tuple[_Needed, State]]:
    """Each flat state. What the data never reached takes the widest scale of the rest."""
    states = {s: stored.measured_scale(s.role, own["scale"]) for s, own in pooled.items()}
    reached = {scale: own["scale"].total["count"] > 0 for scale, own in pooled.items()}
    widest = lambda scale, entry: jnp.max(states[scale][entry], where=reached[scale], initial=0)

    @functools.cache
    def widest_anywhere(name: str, role: Quantizer, entry: str) -> Array:
        alike = [widest(s, entry) for s in pooled if (s.name, s.role) == (name, role)]
        unit = initial_state(jnp.array([-1.0, 1.0]), role.replace(granularity="tensor"))[entry]
        return jnp.where(jnp.stack(alike).max() > 0, jnp.stack(alike).max(), unit)

    def widest_of_the_rest(scale: _Needed, entry: str) -> Array:
        anywhere = widest_anywhere(scale.name, scale.role, entry)
        return jnp.where(reached[scale].any(), widest(scale, entry), anywhere)

    for scale, state in states.items():
        if is_concrete(reached[scale]) and reached[scale].all():
            yield scale, state
            continue
        if scale.is_of_parameter:
            spare = _from_parameter(opened, scale)
        else:
            spare = {entry: widest_of_the_rest(scale, entry) for entry in state}
        yield scale, {e: jnp.where(reached[scale], state[e], spare[e]) for e in state}


def calibrate(
    model: Any, variables: Any = None, batches: Iterable[Any] | None = None, **keywords: Any
) -> Any:
    """Makes the stored scales of a model, learned ones too, and sets them from the data.

    A range starts out covering all the batches. One that leads to NaN or infinity is skipped whole.
    Scales that exist already are replaced, and all other variables stay as they are.

    Args:
        model: A quantized Linen or NNX model, or a function from `quantize_fn`.
        variables: Its variables or parameters. For NNX, call `calibrate(model, batches)`.
        batches: Each is the model's one input, or a tuple of its inputs.
        **keywords: For `model.apply`, the function, or the NNX model's call.

    Returns:
        Linen variables, with the scales in "quant" and "params"; or a function's parameters, with
        a `Calibrated` around each that has scales. An NNX model gets them in place.

    Raises:
        ValueError: If the model stores no scale, no batch is usable, or an unsigned format with no
            zero point meets signed data.
    """
    is_nnx = from_nnx(model, "Module")
    if is_nnx and variables is not None and batches is not None:
        raise TypeError("An NNX model holds its variables: call calibrate(model, batches).")
    opened, (_, keywords) = open_model(model, () if is_nnx else (variables,), keywords)
    pooled = _pool_batches(opened, variables if is_nnx and batches is None else batches, keywords)
    _check(pooled)
    scales: Variables = {}
    for scale, state in _filled(opened, pooled):
        keys = opened.program.scale_keys(scale.path, scale.name, scale.role)
        scales |= {key: state[entry].reshape(scale.layout.shape) for entry, key in keys.items()}
    if is_nnx:
        return opened.rebuild(scales, model)
    calibrated = opened.rebuild(scales)
    return flax.core.unfreeze(calibrated) if isinstance(model, nn.Module) else calibrated
