"""Peak memory, leaks, and very large tables and shapes."""

import os
import unittest

import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.parameters import ALL_CASES
from tests.testing.processes import run_measurement
from tests.testing.tensors import make_indexed_slices, to_float64

HUGE_TESTS = "HUGE_TESTS" in os.environ


@pytest.mark.slow
class MemoryTest(TestCase):
    def test_peak_memory_of_steps_and_unique_is_bounded(self):
        max_megabytes = {
            # A copy of the variable would take 256 MB.
            "graph steps": 32,
            "learned weights": 32,
            "traced lookup": 32,
            "lookup and tf.gather": 32,
            "Adafactor": 32,
            # The result takes 40 MB.
            "unique, 1000 distinct": 40 + 8,
            # The result takes 120 MB. Hashing takes 18 bytes per value, and sorting 32.
            "unique, sorted": 120 + 180 + 320,
        }
        megabytes = run_measurement("measure_peak_memory")
        for case, limit in max_megabytes.items():
            self.assertLess(megabytes[case], limit, case)

    def test_lookups_neither_reallocate_table_nor_copy_it_after_fork(self):
        result = run_measurement("measure_lookup_side_effects")
        self.assertFalse(result["is_reallocated"])
        self.assertLess(result["child_private_megabytes"], 64)

    def test_constant_weights_save_no_rows_for_backward_pass(self):
        self.assertLess(run_measurement("measure_constant_weights_memory"), 256)

    @parameterized.parameters("EmbeddingBag", "EmbeddingBagCollection")
    def test_build_train_save_and_load_do_not_copy_table(self, layer_name):
        growth = run_measurement("measure_table_lifecycle_memory", 2_000_000, layer_name)
        for stage, table_count in growth.items():
            self.assertLess(table_count, 0.25, stage)

    @unittest.skipUnless(HUGE_TESTS, "Needs 17 GB of memory and 16 GB of disk; set HUGE_TESTS=1.")
    def test_8_gb_table_and_slot_are_not_copied(self):
        growth = run_measurement("measure_table_lifecycle_memory", 31_250_000)
        for stage, table_count in growth.items():
            self.assertLess(table_count, 0.05, stage)

    def test_training_steps_do_not_leak_memory(self):
        bytes_per_step = run_measurement("measure_memory_leak", 20_000 if ALL_CASES else 6000)
        self.assertLess(bytes_per_step, 200)

    def test_huge_shapes_succeed_or_raise_resource_exhausted(self):
        expected = {
            "huge product": "ResourceExhausted",
            "4 GB product": "ResourceExhausted",
            "empty product": [2**50, 0],
            "huge inner dimension": [3, 0],
            "huge bag length": [2, 2],
            "many bags": "ResourceExhausted",
            "many empty bags": "ResourceExhausted",
            "many empty rows": "ResourceExhausted",
            "huge ids": [2],
        }
        self.assertEqual(run_measurement("run_huge_shapes"), expected)

    @parameterized.parameters(tf.int32, tf.int64)
    @unittest.skipUnless(HUGE_TESTS, "Needs 13 GB of memory; set HUGE_TESTS=1.")
    def test_element_offsets_above_int32_range_do_not_overflow(self, index_dtype):
        row_count = 2**25 + 3
        last_row = row_count - 1
        table = tf.Variable(tf.ones([row_count, 64], tf.bfloat16))
        accumulator = tf.Variable(tf.ones([row_count, 64], tf.bfloat16))
        ids = tf.constant([last_row, 5, last_row], index_dtype)
        with tf.GradientTape() as tape:
            pooled = tso.embedding_bag(table, ids[None])
        gradient = tape.gradient(pooled, table)
        self.assertAllEqual(gradient.indices, [5, last_row])

        tso.sparse_apply_proximal_adagrad(
            table, accumulator, 0, 0, 0, gradient.values, gradient.indices
        )
        tso.optimizers.SGD(1.0).apply([make_indexed_slices(tf.ones([3, 64]), ids)], [table])
        self.assertAllEqual(to_float64(tso.embedding_bag(accumulator, ids))[:, -1], [5, 2, 5])
        a = tf.SparseTensor([[0, last_row], [1, last_row - 1]], [1, 1], [2, row_count])
        self.assertAllEqual(to_float64(tso.binary_sparse_dense_matmul(a, table))[:, -1], [-1, 1])
