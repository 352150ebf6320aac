"""Dynamic tables: thread counts, memory use, and memory and file size limits."""

import json
import os
import unittest

import pytest

from tests.testing.base import TestCase
from tests.testing.processes import run_dynamic_scenario, run_python


@pytest.mark.slow
class ResourceLimitTest(TestCase):
    def assertMemoryPerKeyIsBounded(self, key_count):
        bytes_per_key = run_dynamic_scenario("measure_bytes_per_key", key_count)
        row_and_slot_bytes, max_overhead_bytes = 64, 48
        self.assertLess(bytes_per_key["after_growth"], row_and_slot_bytes + max_overhead_bytes)
        self.assertLess(bytes_per_key["peak"], 1.25 * bytes_per_key["after_growth"])
        self.assertLess(bytes_per_key["after_eviction"], 0.3 * bytes_per_key["after_growth"])

    def test_rows_are_independent_of_thread_count(self):
        single_threaded, multi_threaded = (
            run_dynamic_scenario("compute_weights_digest", TF_NUM_INTRAOP_THREADS=thread_count)
            for thread_count in ("1", "7")
        )
        self.assertEqual(single_threaded, multi_threaded)

    def test_memory_per_key_is_bounded_after_index_doubles(self):
        self.assertMemoryPerKeyIsBounded(4_300_000)

    @unittest.skipUnless("HUGE_TESTS" in os.environ, "Needs 3 GB of memory; set HUGE_TESTS=1.")
    def test_memory_per_key_is_bounded_with_twenty_million_keys(self):
        self.assertMemoryPerKeyIsBounded(20_000_000)

    def test_huge_pages_of_fixed_tables_do_not_block_growth(self):
        self.assertEqual(run_dynamic_scenario("grow_between_fixed_tables"), [2 * 3900] * 200)

    def test_failed_save_raises_os_error_without_crash_at_exit(self):
        # A forked process skips the exit handlers, so this test needs a new interpreter.
        module_name = "tests.testing.programs.dynamic_scenarios"
        output = run_python("-m", module_name, "save_over_size_limit", self.make_temp_path(""))
        self.assertEqual(json.loads(output), ["fixed", "dynamic"])

    def test_failed_allocation_leaves_table_unchanged(self):
        result = run_dynamic_scenario("grow_until_out_of_memory")
        self.assertEqual(result, {"is_unchanged": True, "keys": [0, 1, 2, 3]})
