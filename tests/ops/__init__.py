"""Tests of the matmul, unique, indexed-slices, update and Adafactor ops."""
