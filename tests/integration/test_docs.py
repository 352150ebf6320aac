"""Runs the code in the docs and docstrings."""

import contextlib
import doctest
import importlib
import inspect
import re
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing import processes
from tests.testing.base import TestCase
from tests.testing.paths import REPOSITORY_ROOT

PAGES = sorted(
    str(path.relative_to(REPOSITORY_ROOT))
    for pattern in ("*.md", "docs/*.md")
    for path in REPOSITORY_ROOT.glob(pattern)
)


def read_code_blocks(page):
    return re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / page).read_text(), re.DOTALL)


def find_modules_with_examples():
    """Returns the name of each module of the package, `_src` included, that has a doctest."""
    package_directory = Path(tso.__file__).parent
    module_names = []
    for path in sorted(package_directory.rglob("*.py")):
        if re.search(r">>> (?!.*doctest: \+SKIP)", path.read_text()):
            parts = path.relative_to(package_directory.parent).with_suffix("").parts
            module_names.append(".".join(parts).removesuffix(".__init__"))
    return module_names


class DocstringTest(TestCase):
    @pytest.mark.slow
    def test_docstring_examples_pass(self):
        global_names = {"keras": keras, "tf": tf, "tso": tso}
        example_count = 0
        for module_name in find_modules_with_examples():
            result = doctest.testmod(importlib.import_module(module_name), extraglobs=global_names)
            self.assertGreater(result.attempted, 0, module_name)
            self.assertEqual(result.failed, 0, module_name)
            example_count += result.attempted
        self.assertGreater(example_count, 20)

    def test_public_docstrings_have_example_and_all_parameters(self):
        for module in (tso, tso.layers, tso.optimizers, tso.callbacks):
            for symbol in filter(callable, (getattr(module, name) for name in module.__all__)):
                self.assertIn(">>>", symbol.__doc__, symbol)
                parameters = set(inspect.signature(symbol).parameters) - {"args", "kwargs", "name"}
                for parameter in parameters:
                    self.assertIn(f"{parameter}:", symbol.__doc__, symbol)


class PageTest(TestCase):
    def run_code_blocks(self, page):
        code_blocks = read_code_blocks(page)
        with contextlib.chdir(self.make_temp_path("")):
            if any("accelerate()" in code for code in code_blocks):
                # `accelerate()` cannot be undone, so the page needs a separate process.
                script_path = Path("page.py").resolve()
                script_path.write_text("\n".join(code_blocks))
                processes.run_module("tests.testing.programs.run_script", script_path)
                return
            global_names = {}
            for code in code_blocks:
                exec(compile(code, page, "exec"), global_names)

    def test_relative_links_exist(self):
        for page in PAGES:
            path = REPOSITORY_ROOT / page
            for target in re.findall(r"\]\((?!http)([^)#\s]+)", path.read_text()):
                self.assertTrue((path.parent / target).exists(), f"{page} links to {target}.")

    def test_readme_code_runs(self):
        self.run_code_blocks("README.md")

    @parameterized.named_parameters(
        (f"_{Path(page).stem}", page)
        for page in PAGES
        if page != "README.md" and read_code_blocks(page)
    )
    @pytest.mark.slow
    def test_page_code_runs(self, page):
        self.run_code_blocks(page)
