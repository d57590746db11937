"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import contextlib
import importlib
import pathlib
import re
import tempfile

from absl.testing import parameterized

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


class DocsTest(parameterized.TestCase):
    @parameterized.named_parameters((name, page) for name, page in PAGES.items() if blocks(page))
    def test_code_runs(self, page):
        if page.stem == "nnx":
            try:
                importlib.import_module("flax.nnx")
            except ImportError as error:
                self.skipTest(f"flax.nnx does not import: {error}")
        namespace = {"__name__": "__main__"}
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            for number, block in enumerate(blocks(page), 1):
                exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)

    def test_links_lead_to_files(self):
        for page in PAGES.values():
            prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
            for target in re.findall(r"\]\((?!http|#)([^)#]+)", prose):
                self.assertTrue((page.parent / target).exists(), f"{page.name} links to {target}")

    @parameterized.parameters("", ".functions", ".optim", ".unit", ".benchmark")
    def test_the_reference_has_every_public_name(self, module):
        listed = re.findall(r"`(?:qscale\.)?(\w+)", PAGES["reference"].read_text())
        self.assertContainsSubset(importlib.import_module(f"qscale{module}").__all__, listed)
