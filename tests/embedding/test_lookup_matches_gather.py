"""Compares each lookup with `tf.gather`: values, sparseness of gradients, and table copies."""

import pytest
from absl.testing import parameterized

from tests.testing import processes
from tests.testing.base import TestCase
from tests.testing.parameters import ALL_CASES, select_pairwise_cases
from tests.testing.programs import lookup_gradients

CASES = select_pairwise_cases(
    [
        lookup_gradients.LOOKUP_KINDS,
        lookup_gradients.EXECUTION_CONTEXTS,
        lookup_gradients.DIFFERENTIATION_METHODS,
        lookup_gradients.TABLE_ACCESSES,
    ],
    lookup_gradients.is_supported_case,
)


@pytest.mark.slow
class LookupMatchesGatherTest(TestCase):
    @pytest.mark.timeout(60)
    @parameterized.named_parameters((str(case), *case) for case in CASES)
    def test_lookup_matches_gather(self, lookup_kind, context_name, method_name, table_access):
        context = lookup_gradients.EXECUTION_CONTEXTS[context_name]
        program = lookup_gradients.Program(lookup_kind, context, method_name, table_access)
        lookup_gradients.assert_matches_gather(program)

    @parameterized.parameters("ParameterServerStrategy", "MultiWorkerMirroredStrategy")
    def test_lookup_matches_gather_under_cluster_strategy(self, strategy_name):
        output = processes.run_module(lookup_gradients.__name__, strategy_name, timeout=240)
        self.assertGreaterEqual(int(output), 25 if ALL_CASES else 5)  # The number of programs.
