"""Tests of dynamic tables."""
