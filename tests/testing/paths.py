"""Directories of the repository."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
STORED_FILES_DIRECTORY = REPOSITORY_ROOT / "tests/stored"
