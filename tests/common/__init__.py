"""Tests of library loading, dispatch and `accelerate`."""
