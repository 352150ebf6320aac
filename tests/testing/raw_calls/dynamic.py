"""The raw ops for dynamic tables. `cc/ops/dynamic_table_ops.cc` describes their variables."""

import collections

import numpy as np

from tests.testing.raw_calls.bags import PADDING_ID, compute_bags
from tests.testing.raw_calls.values import (
    OpSpec,
    RawVariable,
    assert_distinct,
    assert_in_range,
    draw_bool,
    draw_float_dtype,
    draw_floats,
    draw_ids,
    get_accumulator_dtype,
)
from tests.testing.tensors import to_float64
from tf_sparse_ops._src.common.library import kernels

# Indices into the variables of a table.
ROWS, KEYS, CANDIDATES, COUNTERS = range(4)
# Indices into its counters.
STEP, LAST_FULL_UPDATE_STEP, CHECKSUM = 0, 1, 3
# A candidate's value holds its count in this many low bits, and its last step above them.
COUNT_BITS = 31


def compute_hash(value):
    for factor in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        value = (value ^ (value >> 32)) * factor % 2**64
    return value


def compute_checksum(keys):
    """Returns the order-dependent int64 checksum. Saved files hold it, so it must never change."""
    total = sum(
        compute_hash((int(key) % 2**64) ^ compute_hash(index + 1)) for index, key in enumerate(keys)
    )
    return (total + 2**63) % 2**64 - 2**63


class ReferenceTable:
    """The validated initial state of a dynamic table.

    Attributes:
        rows: The embedding rows.
        last_steps: Maps each key, in row order, to the step of its last update.
        candidates: Maps each key that is not yet admitted to its packed count and step.
        counters: The five counters.
    """

    def __init__(self, variables, written_variables=()):
        assert_distinct(written_variables)
        self.variables = variables
        self.rows, keys, candidates, self.counters = (variable.value for variable in variables)
        for pairs in (keys, candidates):
            assert pairs.dtype == np.int64 and pairs.shape[1:] == (2,)
        self.last_steps = dict(keys.tolist())
        self.candidates = dict(candidates.tolist())
        assert len(self.last_steps) == len(keys) and len(self.candidates) == len(candidates)
        assert self.rows.ndim == 2 and len(self.rows) == len(keys) and self.rows.shape[1] > 0
        assert self.counters.dtype == np.int64 and self.counters.shape == (5,)
        assert self.counters[CHECKSUM] == compute_checksum(self.keys)

    @property
    def keys(self):
        return list(self.last_steps)

    def get_rows_by_key(self):
        return dict(zip(self.keys, to_float64(self.rows), strict=True))

    def mark_updated(self, keys):
        self.last_steps |= dict.fromkeys(keys, self.counters[STEP] + 1)

    def make_variable_values(self, rows_by_key):
        """Returns the values of the rows and keys variables for a table with `rows_by_key`."""
        rows = np.reshape(list(rows_by_key.values()), (-1, self.rows.shape[1]))
        keys = np.reshape([(key, self.last_steps[key]) for key in rows_by_key], (-1, 2))
        return {self.variables[ROWS]: rows, self.variables[KEYS]: keys}


def draw_table_variables(rng):
    row_count = rng.integers(5)
    keys = rng.permutation(7)
    pairs = np.stack([keys, rng.integers(1, 3, 7)], 1)
    counters = np.array([2, rng.integers(3), 1, compute_checksum(keys[:row_count]), 0])
    rows = draw_floats(rng, (row_count, rng.integers(1, 4)), draw_float_dtype(rng))
    candidates = pairs[row_count : row_count + rng.integers(3)]
    return [RawVariable(value) for value in (rows, pairs[:row_count], candidates, counters)]


def draw_table_arguments(rng):
    return {"tables": draw_table_variables(rng), "table_names": ["t"]}


def draw_find_rows_arguments(rng):
    feature_count = int(rng.integers(1, 3))
    return draw_table_arguments(rng) | {
        "keys": [
            draw_ids(rng, 9, rng.integers(4, size=rng.integers(3))) for _ in range(feature_count)
        ],
        "initializers": np.array([[1.0, 2.0]]),
        "num_features": feature_count,
        "feature_tables": [0] * feature_count,
        "padded": [draw_bool(rng) for _ in range(feature_count)],
        "padding_keys": [3] * feature_count,
        "min_counts": [int(rng.integers(4))],
        "distributions": [str(rng.choice(["uniform", "normal", "truncated_normal"]))],
        "when_differentiated": False,
    }


def compute_find_rows(tables, keys, initializers, padded, min_counts, padding_keys, **_):
    """Returns each feature's row indices twice, then the new row count and checksum."""
    min_count = min_counts[0]
    table = ReferenceTable(tables, written_variables=tables if min_count else ())
    assert initializers.shape == (1, 2)
    # None represents padding.
    features = [
        [None if is_padded and key == padding_keys[0] else key for key in np.ravel(array).tolist()]
        for array, is_padded in zip(keys, padded, strict=True)
    ]
    table_keys = table.keys
    batch_counts = collections.Counter(key for feature in features for key in feature)
    for key, batch_count in batch_counts.items():
        previous_count = max(table.candidates.get(key, 0), 0) % 2**COUNT_BITS
        is_new = key is not None and key not in table_keys
        if is_new and 0 < min_count <= batch_count + previous_count:
            table_keys.append(key)
    index_by_key = {key: index for index, key in enumerate(table_keys)}
    row_indices = [
        np.reshape([index_by_key.get(key, -1) for key in feature], array.shape)
        for feature, array in zip(features, keys, strict=True)
    ]
    version = np.array([[len(table_keys), compute_checksum(table_keys)]])
    return [*row_indices, *row_indices, version]


def draw_confirm_rows_arguments(rng):
    arguments = draw_table_arguments(rng)
    key_prefix = arguments["tables"][KEYS].value[: rng.integers(5), 0]
    return arguments | {"marks": np.array([[len(key_prefix), compute_checksum(key_prefix)]])}


def compute_confirm_rows(tables, marks, **_):
    keys = ReferenceTable(tables).keys
    ((row_count, checksum),) = marks
    assert 0 <= row_count <= len(keys) and checksum == compute_checksum(keys[:row_count])
    return {}


def draw_read_items_arguments(rng):
    arguments = draw_table_arguments(rng)
    dtype = arguments["tables"][ROWS].value.dtype
    return arguments | {"since": np.array(rng.integers(3)), "T": dtype}


def compute_read_items(tables, since, T, **_):
    table = ReferenceTable(tables)
    assert since.ndim == 0 and table.rows.dtype == T
    last_steps = np.int64(list(table.last_steps.values()))
    is_changed = np.maximum(last_steps, table.counters[LAST_FULL_UPDATE_STEP]) > since
    return [np.int64(table.keys)[is_changed], table.rows[is_changed]]


def draw_assign_items_arguments(rng):
    arguments = draw_table_arguments(rng)
    key_count = rng.integers(5)
    rows = arguments["tables"][ROWS].value
    return arguments | {
        "keys": draw_ids(rng, 9, key_count),
        "rows": draw_floats(rng, (key_count, rows.shape[1]), rows.dtype),
    }


def compute_assign_items(tables, keys, rows, **_):
    table = ReferenceTable(tables, written_variables=tables)
    assert rows.dtype == table.rows.dtype and rows.shape == (*keys.shape, table.rows.shape[1])
    rows_by_key = table.get_rows_by_key() | dict(zip(keys.tolist(), to_float64(rows), strict=True))
    table.mark_updated(keys.tolist())
    return table.make_variable_values(rows_by_key)


def draw_remove_keys_arguments(rng):
    return draw_table_arguments(rng) | {
        "keys": draw_ids(rng, 9, rng.integers(5)),
        "forget_counts": draw_bool(rng),
    }


def compute_remove_keys(tables, keys, forget_counts, **_):
    table = ReferenceTable(tables, written_variables=tables)
    remaining_rows = {key: row for key, row in table.get_rows_by_key().items() if key not in keys}
    candidates = tables[CANDIDATES].value
    if forget_counts:
        candidates = candidates[:0]
    return table.make_variable_values(remaining_rows) | {tables[CANDIDATES]: candidates}


def draw_follow_keys_arguments(rng):
    arguments = draw_table_arguments(rng)
    rows = arguments["tables"][ROWS].value
    table_keys = arguments["tables"][KEYS].value[:, 0]
    slot_keys = table_keys if draw_bool(rng) else rng.permutation(7)
    slot_keys = slot_keys[: rng.integers(6)]
    slots = [
        draw_floats(rng, (len(slot_keys), rows.shape[1]), get_accumulator_dtype(rows.dtype)),
        rng.integers(9, size=len(slot_keys) if draw_bool(rng) else 0),
    ]
    return arguments | {
        "own_keys": RawVariable(slot_keys),
        "own_digest": RawVariable(np.array(compute_checksum(slot_keys))),
        "states": [RawVariable(slot) for slot in slots],
        "initial_values": np.array([0.5, 3.0]),
        "gradient_height": np.array(rng.integers(-1, len(rows) + 1)),
        "ends_step": draw_bool(rng),
        "changes_all": draw_bool(rng),
        "copies_row": [draw_bool(rng), False],
    }


def compute_synchronized_slots(table, slot_variables, initial_values, copies_row):
    """Returns the slots' values after their rows are aligned with the keys of `table`.

    `slot_variables` holds the keys of the slots' rows, their checksum, and then the slots.
    """
    keys_variable, checksum_variable, *slots = slot_variables
    assert keys_variable.value.ndim == 1
    slot_keys = keys_variable.value.tolist()
    key_prefix = table.keys[: len(slot_keys)]
    checksum_matches = checksum_variable.value == compute_checksum(key_prefix)
    if len(slot_keys) <= len(table.rows) and checksum_matches:
        # The kernel trusts the checksum, and only appends the keys of the new rows.
        previous_keys = key_prefix
        new_keys = slot_keys + table.keys[len(slot_keys) :]
    else:
        previous_keys = slot_keys
        new_keys = table.keys
    previous_index_by_key = {key: index for index, key in enumerate(previous_keys)}

    expected = {keys_variable: np.int64(new_keys)}
    for slot, initial_value, is_copy in zip(slots, initial_values, copies_row, strict=True):
        old_rows = to_float64(slot.value)
        assert len(old_rows) in (0, len(slot_keys))
        shape = (len(table.rows), *old_rows.shape[1:])
        if is_copy:
            new_rows = to_float64(table.rows).reshape(shape)
        else:
            new_rows = np.full(shape, initial_value)
        for index, key in enumerate(table.keys):
            if len(old_rows) and key in previous_index_by_key:
                new_rows[index] = old_rows[previous_index_by_key[key]]
        expected[slot] = np.trunc(new_rows) if slot.value.dtype == np.int64 else new_rows
    return expected


def compute_follow_keys(
    tables, own_keys, own_digest, states, initial_values, copies_row, gradient_height, **_
):
    slot_variables = [own_keys, own_digest, *states]
    table = ReferenceTable(tables, written_variables=[*tables, *slot_variables])
    assert gradient_height <= len(table.rows)
    return compute_synchronized_slots(table, slot_variables, initial_values, copies_row)


def draw_dynamic_bags_arguments(rng):
    """Table 0 is dynamic, and table 1 has a fixed size."""
    rows, keys, candidates, counters = draw_table_variables(rng)
    feature_tables = [0, int(rng.integers(2))]
    min_count = int(rng.integers(3))
    return {
        "tables": [rows, draw_floats(rng, (9, 2), rows.value.dtype)],
        "features": [draw_ids(rng, 9, (2, rng.integers(3))) for _ in feature_tables],
        "key_variables": [keys, counters],
        "candidates": [candidates] if min_count else [],
        "initializers": np.array([[1.0, 0.0]]),
        "T": rows.value.dtype,
        "Tout": rows.value.dtype,
        "num_outputs": 2,
        "concatenate": False,
        "feature_names": ["a", "b"],
        "feature_tables": feature_tables,
        "layouts": ["dense"] * 2,
        "weighted": [False] * 2,
        "combiners": ["sum", "mean"],
        "padded": [draw_bool(rng), draw_bool(rng)],
        "padding_ids": [PADDING_ID] * 2,
        "skip_out_of_range": [True] * 2,
        "bits": [0, 0],
        "widths": [rows.value.shape[1], 2],
        "dynamic_tables": [0],
        "table_names": ["t"],
        "min_counts": [min_count],
        "distributions": ["uniform"],
        "lookup_modes": ["training"],
        "num_keyed_features": feature_tables.count(0),
        "num_dynamic_tables": 1,
    }


def compute_dynamic_bags(tables, key_variables, candidates, initializers, min_counts, **arguments):
    """Returns the pooled outputs, the row indices of the dynamic features, and a version token."""
    rows_variable, fixed_table = tables
    keys_variable, counters_variable = key_variables
    (candidates_variable,) = candidates or [RawVariable(np.zeros((0, 2), np.int64))]
    features = list(arguments["features"])
    padded = list(arguments["padded"])
    dynamic_features = np.flatnonzero(np.equal(arguments["feature_tables"], 0))
    *row_indices, version = compute_find_rows(
        tables=[rows_variable, keys_variable, candidates_variable, counters_variable],
        keys=[features[index] for index in dynamic_features],
        initializers=initializers,
        padded=[padded[index] for index in dynamic_features],
        min_counts=min_counts,
        padding_keys=[PADDING_ID],
    )
    row_indices = row_indices[: len(dynamic_features)]
    for feature_index, indices in zip(dynamic_features, row_indices, strict=True):
        features[feature_index] = indices.astype(np.int64)
        padded[feature_index] = False

    rows = to_float64(rows_variable.value)
    row_count = version[0, 0]
    offset, scale = initializers[0]
    # NaN excludes randomly initialized rows from the comparison.
    new_rows = np.full((row_count - len(rows), rows.shape[1]), np.nan if scale else offset)
    arguments |= {"features": features, "padded": padded, "num_shapes": 0, "row_features": []}
    pooled = compute_bags([np.concatenate([rows, new_rows]), fixed_table], **arguments)
    return [*pooled, *row_indices, np.array([row_count, arguments["widths"][0]])]


def draw_remap_gradient_arguments(rng):
    index_count = rng.integers(4)
    return {
        "values": draw_floats(rng, (index_count, 2), draw_float_dtype(rng)),
        "indices": rng.integers(5, size=index_count),
        "version_token": np.int32([5, 2]),
    }


def compute_remap_gradient(indices, values, version_token):
    """A plain shape refers to no table version, so the op returns its inputs."""
    assert indices.ndim == 1 and values.shape[:-1] == indices.shape
    return [indices, values, version_token]


def draw_begin_update_arguments(rng):
    arguments = draw_follow_keys_arguments(rng)
    gradient_kind = str(rng.choice(["none", "dense", "sparse", "reduced"]))
    rows = arguments["tables"][ROWS].value
    index_count = rng.integers(4) if len(rows) else 0
    indices = rng.integers(max(len(rows), 1), size=index_count)
    slices = [rows[indices], indices, np.int32(rows.shape)]
    gradients = {"none": [], "dense": [rows], "sparse": slices, "reduced": slices}[gradient_kind]
    return {
        "tables": arguments["tables"],
        "slots": [arguments["own_keys"], arguments["own_digest"], *arguments["states"]],
        "initial_values": arguments["initial_values"],
        "changes_all": np.array([draw_bool(rng)]),
        "gradients": gradients,
        "table_names": arguments["table_names"],
        "copies_row": arguments["copies_row"],
        "slot_counts": [2],
        "gradient_kinds": [gradient_kind],
    }


def compute_begin_update(tables, slots, initial_values, copies_row, gradients, changes_all, **_):
    table = ReferenceTable(tables, written_variables=[*tables, *slots])
    assert changes_all.shape == (1,)
    if gradients:
        is_sparse = len(gradients) > 1
        indices = gradients[1] if is_sparse else np.arange(len(table.rows))
        assert_in_range(indices, len(table.rows))
        assert gradients[0].shape == (len(indices), table.rows.shape[1])
        table.mark_updated([table.keys[index] for index in indices])
    slot_values = compute_synchronized_slots(table, slots, initial_values, copies_row)
    return slot_values | table.make_variable_values(table.get_rows_by_key())


def draw_end_update_arguments(rng):
    """The lease is on a separate table, so that the arguments' variables remain unmodified."""
    leased_variables = draw_table_variables(rng)
    slot_variables = [RawVariable(np.int64([])), RawVariable(np.int64(0))]
    lease, _ = kernels.sparse_ops_begin_update(
        tables=[variable.handle for variable in leased_variables],
        slots=[variable.handle for variable in slot_variables],
        initial_values=np.float64([]),
        changes_all=[False],
        gradients=[],
        table_names=["t"],
        slot_counts=[0],
        copies_row=[],
        gradient_kinds=["none"],
    )
    arguments = draw_table_arguments(rng)
    return arguments | {"slots": [], "lease": lease, "ends_step": np.array([draw_bool(rng)])}


def compute_end_update(tables, ends_step, **_):
    counters = ReferenceTable(tables, written_variables=tables).counters.copy()
    (increment,) = ends_step
    counters[STEP] += increment
    return {tables[COUNTERS]: counters}


def draw_snapshot_arguments(rng):
    variables = draw_table_variables(rng)
    return {"variables": variables, "dtypes": [variable.value.dtype for variable in variables]}


def compute_snapshot(variables, dtypes):
    assert [variable.value.dtype for variable in variables] == dtypes
    return [variable.value for variable in variables]


def compute_replacements(variables, values):
    """Only the row count of a variable may change."""
    assert_distinct(variables)
    for variable, new_value in zip(variables, values, strict=True):
        old_value = variable.value
        assert old_value.dtype == new_value.dtype
        assert old_value.ndim == new_value.ndim and old_value.shape[1:] == new_value.shape[1:]
    return dict(zip(variables, values, strict=True))


def draw_replace_tables_arguments(rng):
    arguments = draw_table_arguments(rng)
    values = [variable.value for variable in draw_table_variables(rng)]
    old_rows = arguments["tables"][ROWS].value
    values[ROWS] = draw_floats(rng, (len(values[ROWS]), old_rows.shape[1]), old_rows.dtype)
    return arguments | {
        "float_rows": [],
        "values": values,
        "verifies_digest": draw_bool(rng),
        "bits": 0,
    }


def compute_replace_tables(tables, values, verifies_digest, **_):
    values = [value.copy() for value in values]
    if not verifies_digest:
        values[COUNTERS][CHECKSUM] = compute_checksum(values[KEYS][:, 0])
    ReferenceTable([RawVariable(value) for value in values])  # Validates the new values.
    return compute_replacements(tables, values)


def draw_slot_values(rng):
    keys = rng.integers(9, size=rng.integers(4))
    return [keys, draw_floats(rng, (rng.integers(4), 2), "float32")]


def draw_replace_slots_arguments(rng):
    return {
        "slots": [RawVariable(value) for value in draw_slot_values(rng)],
        "table_keys": draw_table_variables(rng)[KEYS],
        "values": draw_slot_values(rng),
    }


def compute_replace_slots(slots, values, **_):
    return compute_replacements(slots, values)


def draw_prune_candidates_arguments(rng):
    arguments = draw_table_arguments(rng)
    candidates = arguments["tables"][CANDIDATES].value
    candidates[:, 1] += rng.integers(3, size=len(candidates)) << COUNT_BITS
    return arguments | {
        "last_stale_step": np.array(rng.integers(3)),
        "max_count": np.array(rng.integers(3)),
    }


def compute_prune_candidates(tables, last_stale_step, max_count, **_):
    candidates = ReferenceTable(tables, written_variables=tables).candidates
    assert last_stale_step.ndim == max_count.ndim == 0 and max_count >= 0
    recent_keys = [
        key for key, value in candidates.items() if max(value, 0) >> COUNT_BITS > last_stale_step
    ]
    recent_keys.sort(key=lambda key: (candidates[key], key), reverse=True)
    retained_keys = recent_keys[: int(max_count)]
    retained = [(key, value) for key, value in candidates.items() if key in retained_keys]
    return {tables[CANDIDATES]: np.reshape(retained, (-1, 2))}


OP_SPECS = {
    "SparseOps_DynamicBags": OpSpec(draw_dynamic_bags_arguments, compute_dynamic_bags),
    "SparseOps_RemapGradient": OpSpec(draw_remap_gradient_arguments, compute_remap_gradient),
    "SparseOps_BeginUpdate": OpSpec(draw_begin_update_arguments, compute_begin_update),
    "SparseOps_EndUpdate": OpSpec(draw_end_update_arguments, compute_end_update),
    "SparseOps_SnapshotVariables": OpSpec(draw_snapshot_arguments, compute_snapshot),
    "SparseOps_ReplaceTables": OpSpec(draw_replace_tables_arguments, compute_replace_tables),
    "SparseOps_ReplaceSlots": OpSpec(draw_replace_slots_arguments, compute_replace_slots),
    "SparseOps_PruneCandidates": OpSpec(draw_prune_candidates_arguments, compute_prune_candidates),
    "SparseOps_FindRows": OpSpec(draw_find_rows_arguments, compute_find_rows),
    "SparseOps_ConfirmRows": OpSpec(draw_confirm_rows_arguments, compute_confirm_rows),
    "SparseOps_ReadItems": OpSpec(draw_read_items_arguments, compute_read_items),
    "SparseOps_AssignItems": OpSpec(draw_assign_items_arguments, compute_assign_items),
    "SparseOps_RemoveKeys": OpSpec(draw_remove_keys_arguments, compute_remove_keys),
    "SparseOps_FollowKeys": OpSpec(draw_follow_keys_arguments, compute_follow_keys),
}
