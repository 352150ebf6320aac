"""Checks the statements of docs/architecture.md about the source tree."""

import ast
import ctypes
import re

from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.paths import REPOSITORY_ROOT
from tests.testing.source_tree import is_within, list_imports, parse_modules

MODULES = parse_modules("tf_sparse_ops")
SOURCE_PACKAGE = "tf_sparse_ops._src"
SOURCE_DIRECTORY = REPOSITORY_ROOT / "tf_sparse_ops" / "_src"
ARCHITECTURE_PAGE = (REPOSITORY_ROOT / "docs" / "architecture.md").read_text()
# Each package imports only from itself and from those before it.
PACKAGE_LAYERS = ["common", "ops", "embedding", "dynamic", "layers", "optimizers", "serving"]
KERAS2_ADAPTER = f"{SOURCE_PACKAGE}.optimizers.keras2"
KERAS3_ADAPTER = f"{SOURCE_PACKAGE}.optimizers.keras3"
LAYERS_PACKAGE = f"{SOURCE_PACKAGE}.layers"


def list_modules(package):
    return [name for name in MODULES if is_within(name, package)]


def collect_transitive_imports(module_names):
    """Returns what the modules import, directly or through other modules of `_src`."""
    imported = set()
    pending = list(module_names)
    while pending:
        for name in list_imports(MODULES[pending.pop()]):
            module_name = name if name in MODULES else name.rpartition(".")[0]
            if module_name in MODULES and is_within(module_name, SOURCE_PACKAGE):
                if module_name not in imported:
                    pending.append(module_name)
                imported.add(module_name)
            else:
                imported.add(name)
    return imported


def list_subdirectories(directory):
    return [path for path in directory.iterdir() if path.is_dir() and path.name != "__pycache__"]


class PythonImportsTest(TestCase):
    def assertDoesNotImport(self, module_names, *packages):
        self.assertNotEmpty(module_names)
        imported = collect_transitive_imports(module_names)
        self.assertEmpty([name for name in imported if is_within(name, *packages)])

    def test_every_source_package_has_a_layer(self):
        names = [path.name for path in list_subdirectories(SOURCE_DIRECTORY)]
        self.assertCountEqual(names, PACKAGE_LAYERS)

    @parameterized.parameters(*PACKAGE_LAYERS)
    def test_package_does_not_import_higher_layers(self, package):
        higher_layers = PACKAGE_LAYERS[PACKAGE_LAYERS.index(package) + 1 :]
        public_modules = [
            name for name in MODULES if re.fullmatch(r"tf_sparse_ops\.[a-z]\w*", name)
        ]
        self.assertDoesNotImport(
            list_modules(f"{SOURCE_PACKAGE}.{package}"),
            *public_modules,
            *(f"{SOURCE_PACKAGE}.{name}" for name in higher_layers),
        )

    def test_shared_optimizer_modules_import_neither_adapter_nor_layers(self):
        shared_modules = [
            name
            for name in list_modules(f"{SOURCE_PACKAGE}.optimizers")
            if not is_within(name, KERAS2_ADAPTER, KERAS3_ADAPTER)
        ]
        self.assertDoesNotImport(shared_modules, KERAS2_ADAPTER, KERAS3_ADAPTER, LAYERS_PACKAGE)

    def test_keras2_adapter_imports_neither_keras3_adapter_nor_layers(self):
        self.assertDoesNotImport(list_modules(KERAS2_ADAPTER), KERAS3_ADAPTER, LAYERS_PACKAGE)

    def test_only_keras2_module_imports_tf_keras(self):
        names = ["", ".callbacks", ".layers", ".optimizers"]
        self.assertDoesNotImport([f"tf_sparse_ops{name}" for name in names], "tf_keras")
        self.assertIn("tf_keras", collect_transitive_imports(list_modules(KERAS2_ADAPTER)))

    def test_public_modules_define_no_functions_or_classes(self):
        for name, tree in MODULES.items():
            if not is_within(name, SOURCE_PACKAGE):
                kinds = ast.FunctionDef | ast.ClassDef
                self.assertEmpty([node for node in tree.body if isinstance(node, kinds)], name)

    def test_only_framework_internals_imports_private_modules(self):
        private_modules = ["keras.src", "tf_keras.src", "tensorflow.python", "tensorflow.compiler"]
        for name, tree in MODULES.items():
            if not is_within(name, f"{SOURCE_PACKAGE}.common.framework_internals"):
                for imported in list_imports(tree):
                    self.assertFalse(is_within(imported, *private_modules, "gc"), name)
                attributes = {n.attr for n in ast.walk(tree) if isinstance(n, ast.Attribute)}
                self.assertNoCommonElements(attributes, ["currentframe", "_getframe", "f_back"])


class TestTreeTest(TestCase):
    def test_each_source_package_has_a_test_directory(self):
        for package in PACKAGE_LAYERS:
            self.assertNotEmpty(list((REPOSITORY_ROOT / "tests" / package).glob("test_*.py")))

    def test_tests_share_code_only_through_the_testing_package(self):
        for name, tree in parse_modules("tests").items():
            for imported in list_imports(tree):
                if is_within(imported, "tests"):
                    self.assertTrue(is_within(imported, "tests.testing"), f"{name}: {imported}")


class NativeLibraryTest(TestCase):
    def test_core_includes_no_tensorflow_or_kernel_header(self):
        paths = [path for path in (REPOSITORY_ROOT / "cc" / "core").rglob("*") if path.is_file()]
        self.assertNotEmpty(paths)
        for path in paths:
            for header in re.findall(r'#include "(.+)"', path.read_text()):
                self.assertRegex(header, "^(cc/core|cc/schedule_model|hwy|absl)/", path)

    def test_library_has_no_schedule_simulator(self):
        library = ctypes.CDLL(tso.library_path())
        self.assertTrue(hasattr(library, "TsoAccelerate"))
        self.assertFalse(hasattr(library, "TsoSetSimulatedThreadCount"))


class ArchitecturePageTest(TestCase):
    def test_page_lists_every_source_directory(self):
        parents = [SOURCE_DIRECTORY, REPOSITORY_ROOT / "cc", REPOSITORY_ROOT / "cc" / "core"]
        for parent in parents:
            for path in list_subdirectories(parent):
                self.assertRegex(ARCHITECTURE_PAGE, rf"\b{path.name}/")

    def test_paths_in_page_and_comments_exist(self):
        """A path is relative to the repository or, for a Python module, to `_src`."""
        directories = [REPOSITORY_ROOT / name for name in ("cc", "tf_sparse_ops")]
        patterns = ["*.py", "*.cc", "*.h"]
        files = [path for d in directories for pattern in patterns for path in d.rglob(pattern)]
        roots = "|".join(["cc", "tests", "docs", "benchmarks", *PACKAGE_LAYERS])
        path_pattern = rf"(?<![\w/])(?:{roots})/[\w/-]+\.(?:py|cc|h|md|txt)\b"
        text = "\n".join([ARCHITECTURE_PAGE, *(path.read_text() for path in files)])
        missing = {
            path
            for path in re.findall(path_pattern, text)
            if not (REPOSITORY_ROOT / path).exists() and not (SOURCE_DIRECTORY / path).exists()
        }
        self.assertEmpty(missing)
