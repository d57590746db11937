"""Which config each parameter of a model gets."""

import dataclasses
import difflib
import fnmatch
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from qscale.numerics.quantizer import Quantizer
from qscale.ops.attention import attention_quantizer
from qscale.ops.backend import check_implementation
from qscale.ops.config import ConfigLike, QuantConfig, as_config
from qscale.ops.notes import Claim, Reach
from qscale.transform.stored import KERNEL_NAMES
from qscale.transform.trees import Path, joined


def _ancestors(name: str) -> list[str]:
    """The paths of the modules above a parameter. Haiku's keys hold "/" themselves."""
    parts = name.split("/")
    return ["/".join(parts[:length]) for length in range(1, len(parts))] or [""]


@dataclasses.dataclass(frozen=True)
class Rules:
    """The arguments of `quantize_model`, `quantize_fn` or a layer, checked and hashable.

    Attributes:
        config: The config of every kernel that no override covers. None claims nothing, as the
            tools do.
        overrides: Pairs of a pattern and a config.
        implementation: "auto", "xla", "pallas" or "interpret".
        axis_name: The devices' axis.
        attention: The quantizer of attention's two products.
        is_layer: Whether they are a layer's, which quantizes its kernel whatever it meets.
        prefix: The path of the module that has these rules, in the model that they were made for.
        aliases: The sets of paths that are names of one shared parameter.
    """

    config: QuantConfig | None
    overrides: tuple[tuple[str, QuantConfig], ...] = ()
    implementation: str = "auto"
    axis_name: Any = None
    attention: Quantizer | None = None
    is_layer: bool = False
    prefix: Path = ()
    aliases: tuple[tuple[Path, ...], ...] = ()

    @classmethod
    def make(
        cls,
        config: ConfigLike,
        overrides: Mapping[str, ConfigLike] | None = None,
        implementation: str = "auto",
        axis_name: Any = None,
        attention: Quantizer | str | None = None,
        is_layer: bool = False,
    ) -> "Rules":
        """Checks users' values."""
        check_implementation(implementation)
        overrides = {} if overrides is None else overrides
        if not isinstance(overrides, Mapping) or not all(isinstance(p, str) for p in overrides):
            raise TypeError(
                f"overrides must map patterns to configs, like {{'head': None}}, got {overrides!r}."
            )
        return cls(
            as_config(config),
            tuple((pattern, as_config(value)) for pattern, value in overrides.items()),
            implementation,
            tuple(axis_name) if isinstance(axis_name, list) else axis_name,
            attention_quantizer(attention),
            is_layer,
        )

    @property
    def configs(self) -> list[QuantConfig]:
        """Every config that they may give."""
        own = [] if self.config is None else [self.config]
        return own + [config for _, config in self.overrides]

    @property
    def is_random(self) -> bool:
        """Whether anything that they ask for needs a key."""
        attends = self.attention is not None and self.attention.random
        return attends or any(config.random for config in self.configs)

    @functools.cached_property
    def outer(self) -> Claim:
        """What they say of the model as a whole."""
        return Claim(None, Reach.KERNELS, self.implementation, self.axis_name, self.attention)

    def below(self, path: Path) -> "Rules":
        """The rules of the submodule at `path`."""
        return dataclasses.replace(self, prefix=self.prefix + path)

    def _names(self, path: Path) -> Sequence[Path]:
        whole = self.prefix + path
        return next((paths for paths in self.aliases if whole in paths), [whole])

    def _override(self, paths: Sequence[Path]) -> tuple[str | None, QuantConfig | None, Reach]:
        """The first pattern that covers a parameter, its config, and what that reaches."""
        names = [joined(path) for path in paths] if self.overrides else []
        modules = [module for name in names for module in _ancestors(name)]
        for pattern, config in self.overrides:
            if any(fnmatch.fnmatchcase(module, pattern) for module in modules):
                return pattern, config, Reach.TABLES
            if any(fnmatch.fnmatchcase(name, pattern) for name in names):
                return pattern, config, Reach.TABLES if pattern.endswith("*") else Reach.ALL
        return None, self.config, Reach.KERNELS

    def claim(self, path: Path) -> Claim:
        """The claim on the parameter at `path`."""
        paths = self._names(path)
        pattern, config, reach = self._override(paths)
        if self.is_layer and path[-1] in KERNEL_NAMES:
            reach = Reach.ALL
        return dataclasses.replace(
            self.outer,
            config=config,
            reach=reach,
            path=path,
            pattern=pattern,
            table=any(name[-1:] == ("embedding",) for name in paths),
        )

    def check(self, paths: Iterable[Path]) -> None:
        """Raises unless each pattern covers one of the whole model's parameters, at `paths`."""
        if self.prefix or not self.overrides:
            return
        parameters = {joined(name) for path in paths for name in self._names(path)}
        names = sorted(parameters.union(*map(_ancestors, parameters)))
        for pattern, _ in self.overrides:
            if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
                raw = [
                    name for name in names if name.split("/")[-1] not in ("", "bias", *KERNEL_NAMES)
                ]
                nearest = difflib.get_close_matches(pattern, raw or names, n=8, cutoff=0)
                raise ValueError(
                    f"The override {pattern!r} matches no module or parameter. A pattern starts "
                    "at the model, so write '*/name' for any depth. The nearest paths are "
                    f"{', '.join(map(repr, nearest))}."
                )
