"""Tests that span several features, and tests of the docs and examples."""
