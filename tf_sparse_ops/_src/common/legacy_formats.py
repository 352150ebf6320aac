"""Lets `pickle` find the classes that releases up to 0.3.0 stored under other module paths."""

import sys


def alias_pickled_modules(public_module_name: str, *submodule_names: str) -> None:
    """Makes each former submodule resolve to the public module, which exports its classes."""
    for name in submodule_names:
        sys.modules[f"{public_module_name}.{name}"] = sys.modules[public_module_name]
