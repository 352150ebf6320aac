"""Determinism, work distribution and locking with several threads."""

import concurrent.futures

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.parameters import ALL_CASES
from tests.testing.processes import run_measurement
from tests.testing.tensors import make_indexed_slices
from tf_sparse_ops._src.ops.update import apply_update
from tf_sparse_ops._src.ops.update_options import UpdateOptions


class ThreadsTest(TestCase):
    @pytest.mark.slow
    def test_results_do_not_depend_on_thread_count(self):
        expected = run_measurement("compute_result_digests", TF_NUM_INTRAOP_THREADS="1")
        for thread_count in (2, 3, 8, 64) if ALL_CASES else (3, 64):
            actual = run_measurement(
                "compute_result_digests", TF_NUM_INTRAOP_THREADS=str(thread_count)
            )
            self.assertEqual(actual, expected, f"{thread_count=}")

    @parameterized.parameters([4, 7, 16] if ALL_CASES else [4])
    @pytest.mark.slow
    def test_kernels_run_on_several_intra_op_workers(self, thread_count):
        """Compares CPU times, which depend little on the number of cores and on their load.

        A worker that gets no task spins for about 0.1 ms, and each call takes tens of milliseconds.
        """
        min_share = 0.2 / thread_count  # A fifth of an even share.
        usage = run_measurement("measure_thread_usage", TF_NUM_INTRAOP_THREADS=str(thread_count))
        for workload, shares_by_stage in usage.items():
            for stage, shares in shares_by_stage.items():
                message = f"{workload=}, {stage=}, {shares=}"
                busy_worker_count = sum(share > min_share for share in shares)
                self.assertGreaterEqual(busy_worker_count, thread_count // 2, message)
                self.assertGreater(sum(shares), 0.25, message)

    def test_concurrent_updates_are_atomic_and_do_not_deadlock(self):
        thread_count = 6
        step_count = 50 if ALL_CASES else 20
        # Above 4 MiB, so that the variables are promoted to huge pages while they are in use.
        variables = [tf.Variable(tf.zeros([70_000, 16])) for _ in range(2)]
        ids = np.arange(0, 70_000, 14)
        unit_gradient = make_indexed_slices(tf.ones([len(ids), 16]), ids)
        zero_gradient = make_indexed_slices(tf.zeros([1, 16]), [1])

        def run_steps(thread_index):
            first, second = variables if thread_index % 2 else reversed(variables)
            for _ in range(step_count):
                apply_update("sgd", [first], unit_gradient, [], UpdateOptions(1.0))
                # Locks both variables, which half of the threads list in the opposite order.
                apply_update("adagrad", [first, second], zero_gradient, [1.0], UpdateOptions())
                for rows in (tso.embedding_bag(second, ids), tf.gather(second.read_value(), ids)):
                    self.assertEqual(np.ptp(rows), 0)  # A partial update would give unequal rows.

        with concurrent.futures.ThreadPoolExecutor(thread_count) as executor:
            list(executor.map(run_steps, range(thread_count), timeout=300))
        expected = np.full((len(ids), 16), -step_count * thread_count // 2)
        for variable in variables:
            self.assertAllEqual(tf.gather(variable, ids), expected)
