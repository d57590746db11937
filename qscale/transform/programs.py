"""`Program`: a Linen model, an NNX model or a function, as the rewrite and the tools see it."""

import abc
import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from qscale.numerics.qarray import QArray
from qscale.numerics.quantizer import Quantizer
from qscale.numerics.scales import State
from qscale.ops.notes import Claim, claimed, stand_in
from qscale.transform import stored
from qscale.transform.rules import Rules
from qscale.transform.trees import Path, is_array, is_packed

PARAMS = "params"

Key = tuple[Hashable, ...]
"""A variable's collection, then its path."""

Variables = dict[Key, Any]
"""Arrays and `QArray`s by key, which Linen may have boxed."""


class Program(abc.ABC):
    """A float model's call. Subclasses are frozen dataclasses, and equal ones share a trace."""

    @abc.abstractmethod
    def run(self, variables: Variables, inputs: Any) -> tuple[Any, Variables]:
        """The model's output, and the variables that it may have changed."""

    def scale_key(self, path: Path, collection: str, role: str, entry: str) -> Key:
        """The key of one of a parameter's stored scales."""
        return (collection, *path[:-1], stored.scale_name(path[-1], role, entry))

    def claim(self, rules: Rules, path: Path) -> Claim:
        """The claim on a parameter, where the model has `rules`."""
        return rules.claim(path)

    def scale_keys(self, path: Path, name: str, role: Quantizer) -> dict[str, Key]:
        """The key of each entry of the stored scale that a parameter has for a role."""
        collection: Any = role.rule.collection
        return {e: self.scale_key(path, collection, name, e) for e in stored.entries(role)}

    def read_scale(
        self, variables: Variables, path: Path, name: str, role: Quantizer
    ) -> State | None:
        """That stored scale, if it exists."""
        keys = self.scale_keys(path, name, role)
        if not all(key in variables for key in keys.values()):
            return None
        return {entry: unboxed(variables[key]) for entry, key in keys.items()}


def is_box(node: Any) -> bool:
    """Whether a node is one of Linen's boxes of metadata."""
    return isinstance(node, nn.meta.AxisMetadata)


def unboxed(variable: Any) -> Any:
    """A variable's value. Unlike `nn.meta.unbox`, this leaves its sharding alone."""

    def value(node: Any) -> Any:
        if not is_box(node):
            return node
        return unboxed(node.value if isinstance(node, nn.Partitioned) else node.unbox())

    return jax.tree.map(value, variable, is_leaf=is_box)


def parameter_paths(variables: Mapping[Key, Any]) -> Iterator[Path]:
    """The paths of the parameters."""
    return (key[1:] for key in variables if key[0] == PARAMS)


def with_stand_ins(tree: Any, weak: bool = False) -> Any:
    """`tree` with floats for each `QArray`."""
    replace = lambda x: stand_in(nn.meta.unbox(x), weak) if isinstance(x, QArray) else x
    return jax.tree.map(replace, tree, is_leaf=is_packed)


@dataclasses.dataclass
class Claims:
    """The claims that some rules make on a model's parameters.

    Attributes:
        by_path: Each parameter's claim, and the stored scales that go with it.
        scale_keys: The keys of those scales, which the float model does not get to see.
    """

    by_path: dict[Path, tuple[Claim, dict[str, State]]]
    scale_keys: set[Key]

    @classmethod
    def make(cls, program: Program, rules: Rules, variables: Variables) -> "Claims":
        """Looks up each parameter's config and stored scales."""
        by_path: dict[Path, tuple[Claim, dict[str, State]]] = {}
        scale_keys: set[Key] = set()
        for path in parameter_paths(variables):
            claim, scales = program.claim(rules, path), {}
            for name, role in stored.stored_roles(claim.config).items():
                if state := program.read_scale(variables, path, name, role):
                    scales[name] = state
                    scale_keys.update(program.scale_keys(path, name, role).values())
            by_path[path] = claim, scales
        by_path = {p: found for p, found in by_path.items() if (PARAMS, *p) not in scale_keys}
        return cls(by_path, scale_keys)

    def noted(self, variables: Variables, key: Array | None) -> Variables:
        """The variables as the float model gets them: floats, with a note on each parameter."""
        result = {}
        for name, value in variables.items():
            if name in self.scale_keys:
                continue
            # Codes have no float precision to keep, so a stock layer's kernel takes its input's.
            value = with_stand_ins(
                value, weak=name[0] == PARAMS and name[-1] in ("kernel", "readout")
            )
            if name[0] == PARAMS:
                value = jax.tree.map(lambda x, path=name[1:]: self._claimed(x, path, key), value)
            result[name] = value
        return result

    def _claimed(self, x: Any, path: Path, key: Array | None) -> Any:
        if not is_array(x) or not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        claim, scales = self.by_path[path]
        if x.ndim < 2 and not _reaches_vectors(claim):
            return x
        return claimed(x, claim, key, scales)


def _reaches_vectors(claim: Claim) -> bool:
    config = claim.config
    return config is None or config.bias is not None or claim.pattern is not None
