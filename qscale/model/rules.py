"""Which config each module of a model gets."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any

from qscale.layers.call import Options
from qscale.ops.config import ConfigLike, QuantConfig, as_config

Path = tuple[Any, ...]


def joined(path: Path) -> str:
    """A path as users write it."""
    return "/".join(map(str, path))


def _with_ancestors(path: Path) -> list[str]:
    return [joined(path[:length]) for length in range(min(len(path), 1), len(path) + 1)]


@dataclasses.dataclass(frozen=True)
class Rules:
    """`quantize_model`'s arguments, checked and hashable."""

    default: Options
    overrides: tuple[tuple[str, QuantConfig], ...] = ()

    @classmethod
    def make(
        cls,
        config: ConfigLike,
        overrides: Mapping[str, ConfigLike] | None,
        implementation: str,
        axis_name: Any,
    ) -> "Rules":
        """Checks users' values."""
        overrides = {} if overrides is None else overrides
        if not isinstance(overrides, Mapping) or not all(isinstance(p, str) for p in overrides):
            raise TypeError(
                f"overrides must map patterns to configs, like {{'head': None}}, got {overrides!r}."
            )
        configs = tuple((pattern, as_config(value)) for pattern, value in overrides.items())
        return cls(Options.make(config, implementation, axis_name), configs)

    def override(self, path: Path) -> QuantConfig | None:
        """The config of the first pattern that covers the module at `path`, if any does."""
        names = _with_ancestors(path) if self.overrides else []
        for pattern, config in self.overrides:
            if any(fnmatch.fnmatchcase(name, pattern) for name in names):
                return config
        return None

    def options(self, path: Path, own: Options, table: bool = False) -> Options:
        """The options of the layer at `path`, which had `own`. Only an override reaches a table."""
        default = self.default
        return Options(
            self.override(path) or (own if table else default).config,
            own.implementation if default.implementation == "auto" else default.implementation,
            own.axis_name if default.axis_name is None else default.axis_name,
        )

    def check(self, paths: Iterable[Path]) -> None:
        """Raises unless each pattern covers one of the modules at `paths`."""
        names = sorted({name for path in set(paths) for name in _with_ancestors(path)})
        for pattern, _ in self.overrides:
            if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
                nearest = difflib.get_close_matches(pattern, names, n=8, cutoff=0)
                raise ValueError(
                    f"The override {pattern!r} matches no module that has parameters. A pattern "
                    "starts at the model, so write '*/name' for any depth. The nearest paths are "
                    f"{', '.join(map(repr, nearest))}."
                )
