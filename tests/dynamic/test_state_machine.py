"""Checks sequences of operations on a dynamic table against a reference model of dicts."""

import collections
import copy
import dataclasses
import os
import tempfile

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import stateful, strategies

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.dynamic_tables import (
    EDGE_CASE_KEYS,
    DynamicEmbeddingBag,
    get_rows_by_key,
    make_sequential_model,
)
from tests.testing.execution_modes import wrap_for_mode
from tests.testing.parameters import ALL_CASES, FUZZ_CALL_COUNT

# Enough keys to fill the smallest hash index, so that it has collisions and is rebuilt.
KEYS = np.array([*EDGE_CASE_KEYS, *range(100, 700), *(i << 32 for i in range(3, 600))])
ROW_WIDTH = 4  # All elements of a row are equal, so int8 quantization is exact.


def sample_keys(seed, count, distinct_count):
    return np.random.default_rng(seed).choice(KEYS[:distinct_count], count)


KEY_BATCHES = strategies.builds(
    sample_keys,
    strategies.integers(0, 2**32),
    strategies.sampled_from([0, 1, 5, 40, 900]),
    strategies.sampled_from([12, 100, len(KEYS)]),
)
SHARD_COUNTS = strategies.integers(1, 3)


@dataclasses.dataclass
class ReferenceTable:
    """The state that `get_weights` returns. Each dict is indexed by key."""

    step: int = 0
    rows: dict = dataclasses.field(default_factory=dict)  # One element represents each row.
    update_steps: dict = dataclasses.field(default_factory=dict)
    candidates: dict = dataclasses.field(default_factory=dict)  # Pairs of a count and a step.


def assert_dicts_close(actual, expected):
    assert actual.keys() == expected.keys()
    actual_values = [actual[key] for key in expected]
    np.testing.assert_allclose(actual_values, list(expected.values()), rtol=1e-5, atol=1e-3)


class DynamicTableStateMachine(stateful.RuleBasedStateMachine):
    """Trains with momentum and moving averages, so that a misaligned slot changes a row."""

    def build_model(self, shards):
        self.layer = DynamicEmbeddingBag(
            ROW_WIDTH,
            None,
            min_count=self.min_count,
            embeddings_initializer="ones",
            seed=0,
            shards=shards,
        )
        self.model = make_sequential_model(self.layer)
        self.model.compile(tso.optimizers.SGD(1.0, momentum=0.5, use_ema=True, ema_momentum=0.5))
        self.model.optimizer.build(self.model.trainable_weights)
        self.shards = shards
        self.pending_gradients = []
        self.backup = None
        self.last_rolled_back_step = 0
        look_up_keys = wrap_for_mode("function", self.layer.__call__)
        self.initial_trace = look_up_keys.get_concrete_function(tf.constant(KEYS))

    @stateful.initialize(min_count=strategies.integers(1, 3), shards=SHARD_COUNTS)
    def initialize_table(self, min_count, shards):
        self.min_count = min_count
        self.is_quantized = False
        self.iterations = 0
        self.reference = ReferenceTable()
        self.momenta = {}
        self.averages = {}
        self.build_model(shards)

    def is_trainable(self):
        return not self.is_quantized

    @stateful.precondition(is_trainable)
    @stateful.rule(
        keys=KEY_BATCHES, is_applied=strategies.booleans(), defers_backward=strategies.booleans()
    )
    def look_up_for_training(self, keys, is_applied, defers_backward):
        with tf.GradientTape() as tape:
            pooled = self.layer(keys)
        variables = self.model.trainable_weights
        gradients = None if defers_backward else tape.gradient(pooled, variables)

        def get_gradients():
            return tape.gradient(pooled, variables) if defers_backward else gradients

        reference = self.reference
        counts = collections.Counter(keys.tolist())
        for key in counts.keys() - reference.rows.keys():
            previous_count, _ = reference.candidates.pop(key, (0, None))
            total_count = previous_count + counts[key]
            if total_count >= self.min_count:
                reference.rows[key] = 1
                reference.update_steps[key] = reference.step + 1
            else:
                reference.candidates[key] = total_count, reference.step + 1
        admitted_counts = {key: count for key, count in counts.items() if key in reference.rows}
        self.pending_gradients.append((get_gradients, admitted_counts))
        if is_applied:
            self.apply_pending_gradient(-1)

    @stateful.precondition(lambda self: self.pending_gradients and self.is_trainable())
    @stateful.rule(index=strategies.sampled_from([0, -1]))
    def apply_pending_gradient(self, index):
        get_gradients, counts = self.pending_gradients.pop(index)
        self.model.optimizer.apply(get_gradients())
        reference = self.reference
        self.averages = reference.rows | self.averages
        reference.step += 1
        for key in counts.keys() & reference.rows.keys():
            self.momenta[key] = self.momenta.get(key, 0) / 2 - counts[key]
            reference.rows[key] += self.momenta[key]
            reference.update_steps[key] = reference.step
        averaging_rate = 0.5 if self.iterations > 0 else 1
        self.iterations += 1
        for key, average in self.averages.items():
            self.averages[key] = average + averaging_rate * (reference.rows[key] - average)

    @stateful.rule(keys=KEY_BATCHES)
    def assign_rows(self, keys):
        self.initialize_averages(keys.tolist())
        self.layer.table.assign(keys, np.repeat(np.arange(len(keys))[:, None], ROW_WIDTH, 1))
        for value, key in enumerate(keys.tolist()):
            self.reference.rows[key] = value
            self.reference.update_steps[key] = self.reference.step + 1
            self.reference.candidates.pop(key, None)

    @stateful.rule(keys=KEY_BATCHES)
    def remove_keys(self, keys):
        self.layer.table.remove(keys)
        self.remove_reference_keys(keys.tolist())

    @stateful.rule(unused_for=strategies.integers(1, 4), keep=strategies.integers(0, 600))
    def evict_keys(self, unused_for, keep):
        reference = self.reference
        update_steps = reference.update_steps
        newest_first = sorted(update_steps, key=lambda key: (update_steps[key], key), reverse=True)
        last_stale_step = reference.step - unused_for
        stale_keys = {key for key, step in update_steps.items() if step <= last_stale_step}
        excess_keys = newest_first[keep:]
        evicted_keys = stale_keys.union(excess_keys)
        assert sorted(self.layer.table.evict(unused_for, keep).numpy()) == sorted(evicted_keys)
        if excess_keys:
            last_stale_step = max(last_stale_step, update_steps[excess_keys[0]] - 1)
        reference.candidates = {
            key: (count, step)
            for key, (count, step) in reference.candidates.items()
            if step > last_stale_step
        }
        # The reference does not model the limit on the number of candidates.
        hypothesis.assume(len(reference.candidates) < 900)
        self.remove_reference_keys(evicted_keys)

    @stateful.precondition(is_trainable)
    @stateful.rule()
    def back_up_weights(self):
        self.backup = self.model.get_weights(), copy.deepcopy(self.reference)

    @stateful.precondition(lambda self: self.backup and self.is_trainable())
    @stateful.rule()
    def roll_back_weights(self):
        weights, reference = self.backup
        self.initialize_averages(reference.rows)
        self.model.set_weights(weights)
        self.last_rolled_back_step = max(self.last_rolled_back_step, self.reference.step)
        self.reference = copy.deepcopy(reference)
        self.drop_unused_reference_slots()

    @stateful.precondition(is_trainable)
    @stateful.rule()
    def swap_averages(self):
        callback = keras.callbacks.SwapEMAWeights()
        callback.set_model(self.model)
        callback.on_test_begin()
        self.averages = self.reference.rows | self.averages
        actual = {key: row[0] for key, row in get_rows_by_key(self.layer.table).items()}
        assert_dicts_close(actual, self.averages)
        callback.on_test_end()

    @stateful.precondition(is_trainable)
    @stateful.rule(
        file_name=strategies.sampled_from(["m.weights.h5", "m.keras", "checkpoint"]),
        shards=SHARD_COUNTS,
    )
    def save_and_load_model(self, file_name, shards):
        with tempfile.TemporaryDirectory() as directory:
            path = os.path.join(directory, file_name)
            if file_name == "checkpoint":
                tf.train.Checkpoint(self.model).write(path)
                self.build_model(self.shards)
                tf.train.Checkpoint(self.model).read(path)
            else:
                save_model = self.model.save if file_name == "m.keras" else self.model.save_weights
                save_model(path)
                self.build_model(shards)
                self.model.load_weights(path)

    @stateful.precondition(lambda self: self.reference.step > 1 and self.is_trainable())
    @stateful.rule()
    def quantize_table(self):
        self.layer.quantize("int8")
        self.is_quantized = True

    def initialize_averages(self, overwritten_keys):
        """Aligns the slots before a row that has no moving average yet is overwritten.

        An average starts as a copy of its row at the first alignment. Removals and Keras files
        can also trigger one, which the reference does not model.
        """
        keys_without_average = self.reference.rows.keys() - self.averages.keys()
        if self.is_trainable() and not keys_without_average.isdisjoint(overwritten_keys):
            self.swap_averages()

    def remove_reference_keys(self, keys):
        for key in keys:
            self.reference.rows.pop(key, None)
            self.reference.update_steps.pop(key, None)
        self.drop_unused_reference_slots()

    def drop_unused_reference_slots(self):
        rows = self.reference.rows
        self.momenta = {key: value for key, value in self.momenta.items() if key in rows}
        self.averages = {key: value for key, value in self.averages.items() if key in rows}

    @stateful.invariant()
    def check_table(self):
        table, reference = self.layer.table, self.reference
        assert (len(table), table.step) == (len(reference.rows), reference.step)

        expected_rows = [reference.rows.get(key, 0) for key in KEYS.tolist()]
        for look_up_keys in (self.layer, self.initial_trace):
            rows = look_up_keys(tf.constant(KEYS)).numpy()[:, 0]
            np.testing.assert_allclose(rows, expected_rows, rtol=1e-5, atol=1e-3)

        since = max(reference.step - 1, 0)
        actual_keys = get_rows_by_key(table, since).keys()
        changed_keys = {key for key, step in reference.update_steps.items() if step > since}
        if actual_keys != changed_keys:
            assert since <= self.last_rolled_back_step
            assert actual_keys == reference.rows.keys()

        # The second column holds a count in its low 31 bits, and a step in the other bits.
        entries = np.concatenate([shard.candidates.numpy() for shard in table.shards]).tolist()
        candidates = {key: (packed % 2**31, packed >> 31) for key, packed in entries}
        assert candidates == reference.candidates


@pytest.mark.slow
class StateMachineTest(TestCase):
    def test_random_operation_sequences_match_reference(self):
        settings = hypothesis.settings(
            max_examples=FUZZ_CALL_COUNT // (15 if ALL_CASES else 40),
            stateful_step_count=30,
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        stateful.run_state_machine_as_test(DynamicTableStateMachine, settings=settings)

    @pytest.mark.filterwarnings("ignore:Using `assume` outside a property-based test")
    def test_sequence_of_all_operations_matches_reference(self):
        """A few random sequences need not contain each rule, but this sequence does."""
        machine = DynamicTableStateMachine()
        batches = [sample_keys(seed, 900, len(KEYS)) for seed in range(6)]
        operations = [
            (machine.initialize_table, 2, 2),
            (machine.look_up_for_training, batches[0], True, False),
            (machine.back_up_weights,),
            (machine.look_up_for_training, batches[1], False, True),
            (machine.look_up_for_training, batches[2], False, False),
            (machine.remove_keys, batches[3][:200]),
            (machine.apply_pending_gradient, 0),
            (machine.assign_rows, batches[4][:40]),
            (machine.evict_keys, 2, 300),
            (machine.apply_pending_gradient, -1),
            (machine.swap_averages,),
            (machine.roll_back_weights,),
            (machine.save_and_load_model, "m.keras", 3),
            (machine.look_up_for_training, batches[5], True, True),
            (machine.save_and_load_model, "checkpoint", 3),
            (machine.save_and_load_model, "m.weights.h5", 1),
            (machine.look_up_for_training, batches[0], True, False),
            (machine.quantize_table,),
            (machine.assign_rows, batches[1][:40]),
            (machine.evict_keys, 1, 100),
        ]
        for run_operation, *arguments in operations:
            run_operation(*arguments)
            machine.check_table()
