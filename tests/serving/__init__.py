"""Tests of `export` and SavedModels."""
