"""`calibrate`: makes stored scales from data."""

from collections.abc import Iterable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import core, traverse_util

from qscale.layers.state import COLLECTION, TALLY, calibrating
from qscale.model.sites import apply_keywords


def calibrate(model: nn.Module, variables: Any, batches: Iterable[Any], **keywords: Any) -> Any:
    """Makes the stored scales of a model, learned ones too, and sets them from the data.

    An `Ema` range covers all the batches, and a learned scale starts at its mean over them. Scales
    that exist already are replaced, and all other variables stay as they are.

    Args:
        model: A Linen module.
        variables: Its variables.
        batches: Each is an array, or a tuple of the model's inputs.
        **keywords: Passed on to `model.apply`.

    Returns:
        The variables, with the scales in "quant" and "params".
    """
    if isinstance(batches, jax.Array | np.ndarray):
        raise TypeError(f"batches is one array of shape {batches.shape}. Pass a list: [x].")
    keywords = apply_keywords(keywords) | {"mutable": True}

    @jax.jit
    def observe(variables: Any, inputs: tuple[Any, ...]) -> Any:
        changed = model.apply(variables, *inputs, **keywords)[1]
        return {name: changed[name] for name in ("params", COLLECTION) if name in changed}

    variables, count = core.unfreeze(variables), 0
    with calibrating():
        for batch in batches:
            variables |= observe(variables, batch if isinstance(batch, tuple) else (batch,))
            count += 1
    if not count:
        raise ValueError("calibrate got no batches.")
    state = traverse_util.flatten_dict(variables.pop(COLLECTION, {}))
    state = {path: value for path, value in state.items() if not path[-1].endswith(TALLY)}
    return variables | ({COLLECTION: traverse_util.unflatten_dict(state)} if state else {})
