"""Parses the project's Python sources, for the tests of its structure."""

import ast
import functools

from tests.testing.paths import REPOSITORY_ROOT


@functools.cache
def parse_modules(package):
    """Returns the syntax tree of each module of `package`, by dotted name."""
    trees = {}
    for path in (REPOSITORY_ROOT / package).rglob("*.py"):
        name = ".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts)
        trees[name.removesuffix(".__init__")] = ast.parse(path.read_text())
    return trees


def list_imports(tree):
    """Returns the dotted names that `tree` imports. `from a import b` gives `a.b`."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def is_within(name, *packages):
    """Returns whether the dotted `name` is one of `packages`, or a member of one."""
    return any(name == package or name.startswith(f"{package}.") for package in packages)
