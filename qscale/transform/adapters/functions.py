"""`quantize_fn`, for plain JAX, Equinox and Haiku."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import Array

from qscale.numerics.quantizer import Quantizer
from qscale.ops.config import ConfigLike
from qscale.transform.programs import PARAMS, Key, Program, Variables, is_box
from qscale.transform.rewriting import Invocation, call_quantized, new_cache
from qscale.transform.rules import Rules
from qscale.transform.trees import Calibrated, Path, is_array, is_packed, plain_path

_SCALES = "scales"


def _is_parameter(node: Any) -> bool:
    return is_array(node) or is_packed(node) or is_box(node) or isinstance(node, Calibrated)


@dataclasses.dataclass(frozen=True)
class Function(Program):
    """A function whose first argument holds its parameters.

    Attributes:
        function: The function.
        structure: The first argument's, down to its parameters.
        leaves: For each of its leaves, a parameter's path, or None and the leaf with its type.
    """

    function: Callable[..., Any] = dataclasses.field(compare=False)
    structure: Any
    leaves: tuple[tuple[Any, ...], ...]

    @classmethod
    def split(cls, function: Callable[..., Any], tree: Any) -> tuple["Function", Variables]:
        """The program of a function, and the variables in its first argument."""
        found, structure = jax.tree.flatten_with_path(tree, is_leaf=_is_parameter)
        leaves: list[tuple[Any, ...]] = []
        variables: Variables = {}
        for keys, leaf in found:
            path = plain_path(keys)
            leaves.append((path,) if _is_parameter(leaf) else (None, leaf, type(leaf)))
            if isinstance(leaf, Calibrated):
                variables |= {(_SCALES, *path, _SCALES, n): x for n, x in leaf.scales.items()}
                variables[PARAMS, *path] = leaf.value
            elif _is_parameter(leaf):
                variables[PARAMS, *path] = leaf
        return cls(function, structure, tuple(leaves)), variables

    def merge(self, variables: Variables) -> Any:
        """The first argument with these variables."""
        scales: dict[Path, dict[Any, Array]] = {}
        for key, value in variables.items():
            if key[0] == _SCALES:
                scales.setdefault(key[1:-2], {})[key[-1]] = value

        def parameter(path: Path) -> Any:
            value = variables[PARAMS, *path]
            return Calibrated(value, scales[path]) if path in scales else value

        leaves = (rest[0] if path is None else parameter(path) for path, *rest in self.leaves)
        return self.structure.unflatten(leaves)

    def run(self, variables: Variables, inputs: Any) -> tuple[Any, Variables]:
        args, keywords = inputs
        return self.function(self.merge(variables), *args, **keywords), {}

    def scale_key(self, path: Path, collection: str, role: str, entry: str) -> Key:
        return (_SCALES, *path, _SCALES, f"{role}_{entry}")


class _Plain(Function):
    """One that knows nothing of qscale, and so gets no stored scale, even an unused one."""

    def run(self, variables: Variables, inputs: Any) -> tuple[Any, Variables]:
        return super().run({k: x for k, x in variables.items() if k[0] == PARAMS}, inputs)


class QuantizedFunction:
    """What `quantize_fn` gives."""

    def __init__(self, function: Callable[..., Any], rules: Rules) -> None:
        functools.update_wrapper(self, function, updated=())
        del self.__wrapped__  # type: ignore[attr-defined]  # Its signature lacks `quant_key`.
        self.function, self.rules, self._cache = function, rules, new_cache()

    def __call__(
        self, params: Any, /, *args: Any, quant_key: Array | None = None, **keywords: Any
    ) -> Any:
        program, variables = _Plain.split(self.function, params)
        call = Invocation(program, self.rules, is_main=True)
        return call_quantized(call, variables, (args, keywords), quant_key, self._cache)[0]

    def __reduce__(self) -> Any:
        return QuantizedFunction, (self.function, self.rules)


def quantize_fn(
    fn: Callable[..., Any],
    config: ConfigLike,
    *,
    overrides: Mapping[str, ConfigLike] | None = None,
    attention: Quantizer | str | None = None,
    axis_name: Any = None,
    implementation: str = "auto",
) -> Callable[..., Any]:
    """Quantizes each product in a function that reads one of its parameters.

    >>> import jax.numpy as jnp, qscale
    >>> apply = qscale.quantize_fn(lambda params, x: x @ params["w"], "w8a8")
    >>> apply({"w": jnp.eye(2)}, jnp.ones((3, 2))).shape
    (3, 2)

    Args:
        fn: `fn(params, ...)`, whose parameters are the arrays in its first argument: any pytree,
            such as an Equinox model. It is traced as by `jax.jit`, but leaves that are not arrays
            are static in every argument. A `QArray` may stand for any array.
        config: For every kernel that no override covers, but for tables.
        overrides: Configs by glob pattern over the "/"-joined paths of parameters, such as
            `{"head": None}`. A pattern covers all that is below it, and the first match counts.
        attention: A quantizer or a format's name for attention's two products.
        axis_name: The devices' axis under `pmap` or `shard_map`.
        implementation: "auto", "xla", "pallas" or "interpret".

    Returns:
        `fn`, with one more keyword, `quant_key`: the key for stochastic rounding and noise.
    """
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"quantize_fn takes a function of parameters and inputs, got {fn!r}.")
    rules = Rules.make(config, overrides, implementation, axis_name, attention)
    return QuantizedFunction(fn.function if isinstance(fn, QuantizedFunction) else fn, rules)
