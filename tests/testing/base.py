"""The base class of all tests."""

import os
import tempfile

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.tensors import get_accumulator_epsilon, get_epsilon, to_float64, to_numpy
from tf_sparse_ops import _bindings


class TestCase(tf.test.TestCase, parameterized.TestCase):
    """Seeds the random generators, restores global settings, and adds numerical assertions."""

    test_session = None  # A helper of tf.test.TestCase, which pytest would collect as a test.

    def setUp(self):
        super().setUp()
        self.rng = np.random.default_rng(0)
        keras.utils.set_random_seed(0)
        self.addCleanup(_bindings.force_target, None)
        self.addCleanup(keras.config.set_dtype_policy, "float32")

    def iterate_simd_targets(self):
        """Yields each SIMD target of this CPU, and forces the kernels to use it meanwhile."""
        for target in tso.build_info()["simd_targets"]:
            _bindings.force_target(target)
            yield target
        _bindings.force_target(None)

    def make_random_array(self, shape, dtype="float32"):
        """Returns normally distributed values. The standard deviation is 1, or 9 for integers."""
        dtype = tf.as_dtype(dtype)
        values = self.rng.normal(size=shape)
        if dtype.is_complex:
            values = values + 1j * self.rng.normal(size=shape)
        if dtype.is_integer:
            values = values * 9
        return np.asarray(values).astype(dtype.as_numpy_dtype)

    def make_temp_path(self, name):
        """Returns the path of `name` in a new directory, which is deleted after the test."""
        return os.path.join(self.enter_context(tempfile.TemporaryDirectory()), name)

    def assertWithinBound(self, actual, expected, bound):
        """Asserts equal shapes, and `abs(actual - expected) <= bound` for each element."""
        actual = to_float64(actual)
        expected = to_float64(expected)
        self.assertEqual(actual.shape, expected.shape)
        excess = np.abs(actual - expected) - bound
        self.assertTrue(
            np.all(excess <= 0),
            f"abs(actual - expected) exceeds bound by up to {np.max(excess, initial=0)}.",
        )

    def assertSumClose(self, actual, expected, magnitude, dtype):
        """Checks a sum that is rounded once to `dtype`. `magnitude` is the sum of abs(term)."""
        smallest_subnormal = 2.0**-24 if tf.as_dtype(dtype) == tf.float16 else 0.0
        rounding_error = get_epsilon(dtype) / 2 * np.abs(expected) + smallest_subnormal
        accumulation_error = 8 * get_accumulator_epsilon(dtype) * magnitude
        self.assertWithinBound(actual, expected, accumulation_error + rounding_error)

    def assertWithinRoundingError(self, actual, expected, dtype, operation_count=16):
        """Checks the result of `operation_count` operations on values near 1, stored as `dtype`."""
        expected = to_float64(expected)
        arithmetic_error = operation_count * get_accumulator_epsilon(dtype) * (1 + np.abs(expected))
        storage_error = get_epsilon(dtype) * np.abs(expected)
        self.assertWithinBound(actual, expected, arithmetic_error + storage_error)

    def assertBitwiseEqual(self, first, second):
        """Asserts that two nested structures of arrays have equal dtypes, shapes and bytes."""
        first_arrays = map(to_numpy, tf.nest.flatten(first))
        second_arrays = map(to_numpy, tf.nest.flatten(second))
        for left, right in zip(first_arrays, second_arrays, strict=True):
            self.assertEqual((left.dtype, left.shape), (right.dtype, right.shape))
            if left.tobytes() != right.tobytes():
                self.fail(f"first and second must be bitwise equal; got {left} and {right}.")

    def assertGradientsMatchNumeric(self, function, *arguments):
        """Compares the Jacobians of `function` with central differences, for float64 arguments."""
        tensors = [tf.constant(argument) for argument in arguments]
        analytic, numeric = tf.test.compute_gradient(function, tensors, delta=1e-5)
        for actual, expected in zip(analytic, numeric, strict=True):
            self.assertAllClose(actual, expected, rtol=1e-7, atol=1e-7)
