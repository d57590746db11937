"""Imports point one way, and reach only public names."""

import ast
import graphlib
import pathlib
import subprocess
import sys

from absl.testing import absltest

import qscale

ROOT = pathlib.Path(qscale.__file__).parent
# A subpackage imports only from earlier levels, and from itself.
LEVELS = [
    "compat",
    "numerics",
    "kernels",
    "ops",
    "functions transform",
    "layers ptq",
    "unit nnx analysis io",
    "optim benchmark",
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names.split()}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


class StructureTest(absltest.TestCase):
    def test_imports_point_one_way(self):
        for path in ROOT.glob("*/**/*.py"):
            own = path.relative_to(ROOT).parts[0]
            for name in imports(path):
                if name[0] == "qscale" and name[1] != own:
                    self.assertLess(LEVEL[name[1]], LEVEL[own], f"{path} imports {'.'.join(name)}")

    def test_no_folder_has_a_cycle(self):
        name_of = lambda path: ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
        paths = {name_of(path): path for path in ROOT.rglob("*.py")}
        modules = lambda name: {".".join(name), ".".join(name[:-1])} & paths.keys()
        graph = {n: set().union(*map(modules, imports(path))) for n, path in paths.items()}
        self.assertIn("qscale.ops.product", graph["qscale.ops.dot"])
        graphlib.TopologicalSorter(graph).prepare()

    def test_no_private_name_is_imported(self):
        for path in ROOT.rglob("*.py"):
            for name in imports(path):
                private = [part for part in name if part[0] == "_" and part != "__future__"]
                self.assertEmpty(private, f"{path} imports {'.'.join(name)}")

    def test_importing_loads_no_optional_library(self):
        optional = {"flax.nnx", "matplotlib", "jax.experimental.pallas"}
        program = f"import sys, qscale; assert not (found := {optional} & set(sys.modules)), found"
        subprocess.run([sys.executable, "-c", program], check=True)
