"""Fuzz tests of the raw ops."""
