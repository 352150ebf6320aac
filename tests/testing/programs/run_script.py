"""Runs a script like `python SCRIPT`, so that `processes.run_module` can start it.

Usage: python -m tests.testing.programs.run_script SCRIPT [ARGUMENT ...]
"""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
