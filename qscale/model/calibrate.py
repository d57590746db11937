"""`calibrate`: makes stored scales from data."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import core, traverse_util

from qscale.layers.state import COLLECTION, TALLY, calibrating
from qscale.model.program import apply_keywords, check_variables, is_nnx


def _over_batches(step: Callable[[Any, tuple[Any, ...]], Any], state: Any, batches: Any) -> Any:
    if isinstance(batches, jax.Array | np.ndarray):
        raise TypeError(f"batches is one array of shape {batches.shape}. Pass a list: [x].")
    if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be an iterable of batches, got {type(batches).__name__}. Call "
            "calibrate(model, variables, batches) for Linen, calibrate(model, batches) for NNX."
        )
    count = 0
    with calibrating():
        for batch in batches:
            state = step(state, batch if isinstance(batch, tuple) else (batch,))
            count += 1
    if not count:
        raise ValueError("calibrate got no batches.")
    return state


def _calibrate_linen(model: nn.Module, variables: Any, batches: Any, keywords: Any) -> Any:
    check_variables(variables)
    keywords = apply_keywords(keywords) | {"mutable": True}

    @jax.jit
    def observe(variables: Any, inputs: tuple[Any, ...]) -> Any:
        changed = model.apply(variables, *inputs, **keywords)[1]
        return {name: changed[name] for name in ("params", COLLECTION) if name in changed}

    step = lambda variables, inputs: variables | observe(variables, inputs)
    variables = _over_batches(step, core.unfreeze(variables), batches)
    state = traverse_util.flatten_dict(variables.pop(COLLECTION, {}))
    state = {path: value for path, value in state.items() if not path[-1].endswith(TALLY)}
    return variables | ({COLLECTION: traverse_util.unflatten_dict(state)} if state else {})


def calibrate(
    model: Any, variables: Any = None, batches: Iterable[Any] | None = None, **keywords: Any
) -> Any:
    """Makes the stored scales of a model, learned ones too, and sets them from the data.

    A range starts out covering all the batches, and an `Lsq` step at its mean over them. Scales
    that exist already are replaced, and all other variables stay as they are.

    Args:
        model: A Linen or NNX module.
        variables: A Linen model's variables. For NNX, call `calibrate(model, batches)`.
        batches: Each is an array, or a tuple of the model's inputs.
        **keywords: Passed on to `model.apply`, or to the NNX model's call.

    Returns:
        The variables, with the scales in "quant" and "params". An NNX model gets them in place,
        and is returned.
    """
    if not is_nnx(model):
        return _calibrate_linen(model, variables, batches, keywords)
    if variables is not None and batches is not None:
        raise TypeError("An NNX model holds its variables: call calibrate(model, batches).")
    from qscale.model.nnx import calibrate_nnx

    batches = variables if batches is None else batches
    return calibrate_nnx(model, functools.partial(_over_batches, batches=batches), keywords)
