"""The raw ops for embedding bags and quantized tables."""

from typing import NamedTuple

import numpy as np

from tests.testing.raw_calls.values import (
    DeferredGradient,
    OpSpec,
    RawVariable,
    assert_in_range,
    draw_bool,
    draw_float_dtype,
    draw_floats,
    draw_ids,
    draw_table,
    get_accumulator_dtype,
    get_array,
    get_float64_value,
)
from tests.testing.tensors import to_float64

TABLE_COUNT = 2
ROW_COUNT = 3
WIDTH = 5
BAG_COUNT = 2
PADDING_ID = 1
# The number of tensors that describe the bags of a feature, apart from its ids and weights.
PARTITION_TENSOR_COUNTS = {"dense": 0, "ragged": 1, "sparse": 2}


class FeatureEntries(NamedTuple):
    """The entries of one feature. `weights` has the shape of the input; other arrays are flat."""

    segment_ids: np.ndarray
    ids: np.ndarray
    weights: np.ndarray
    is_included: np.ndarray
    bag_count: int


class TableShape:
    """A table of which a gradient op receives only the shape, so that any row count is valid."""

    def __init__(self, shape):
        self.shape = tuple(shape.tolist())
        assert len(self.shape) == 2 and min(self.shape) >= 0


def omit_keys(arguments, *names):
    return {name: value for name, value in arguments.items() if name not in names}


def draw_feature_tensors(rng, layout):
    """Returns the ids of a feature, followed by the tensors that partition them into bags."""
    segment_ids = draw_ids(rng, BAG_COUNT, rng.integers(5))
    if layout == "dense":
        return [draw_ids(rng, ROW_COUNT, (BAG_COUNT, rng.integers(3)))]
    ids = draw_ids(rng, ROW_COUNT, len(segment_ids))
    if layout == "ragged":
        return [ids, np.searchsorted(np.sort(segment_ids), range(BAG_COUNT + 1))]
    return [ids, np.stack([segment_ids, segment_ids], 1), np.array([BAG_COUNT, BAG_COUNT])]


def draw_common_arguments(rng):
    """Draws the arguments that the forward op and its gradient ops share."""
    dtype = draw_float_dtype(rng)
    feature_count = int(rng.integers(1, 3))
    concatenate = draw_bool(rng)
    layouts = list(rng.choice(["dense", "ragged", "sparse"], feature_count))
    features = []
    weighted = []
    for layout in layouts:
        ids, *partition = draw_feature_tensors(rng, layout)
        weighted.append(draw_bool(rng))
        weights = draw_floats(rng, ids.shape, get_accumulator_dtype(dtype))
        features += [ids, *partition, weights] if weighted[-1] else [ids, *partition]
    return {
        "tables": [draw_table(rng, (ROW_COUNT, WIDTH), dtype) for _ in range(TABLE_COUNT)],
        "features": features,
        "T": dtype,
        "concatenate": concatenate,
        "layouts": layouts,
        "weighted": weighted,
        "feature_names": ["f"] * feature_count,
        "feature_tables": draw_ids(rng, TABLE_COUNT, feature_count).tolist(),
        "combiners": list(rng.choice(["sum", "mean", "sqrtn"], feature_count)),
        "padding_ids": [PADDING_ID] * feature_count,
        "padded": [draw_bool(rng) for _ in layouts],
        "skip_out_of_range": [draw_bool(rng) for _ in layouts],
    }


def draw_bags_arguments(rng):
    arguments = draw_common_arguments(rng)
    feature_count = len(arguments["layouts"])
    row_features = np.flatnonzero(rng.integers(2, size=feature_count)).tolist()
    return arguments | {
        "num_shapes": TABLE_COUNT if draw_bool(rng) else 0,
        "row_features": row_features,
        "num_rows": len(row_features),
        "Tout": arguments["T"],
        "num_outputs": 1 if arguments["concatenate"] else feature_count,
    }


def draw_gradient_arguments(rng, shapes_only=False):
    """With `shapes_only`, shapes replace the tables, and no weight gradient is requested."""
    arguments = draw_common_arguments(rng)
    dtype = arguments["T"]
    feature_count = len(arguments["layouts"])
    if shapes_only:
        arguments["tables"] = [np.array([ROW_COUNT, WIDTH]) for _ in range(TABLE_COUNT)]
    output_widths = [WIDTH * feature_count] if arguments["concatenate"] else [WIDTH] * feature_count
    requested_weights = [] if shapes_only else np.flatnonzero(arguments["weighted"]).tolist()
    return arguments | {
        "grads": [draw_floats(rng, (BAG_COUNT, width), dtype) for width in output_widths],
        "wanted_tables": list(range(TABLE_COUNT)),
        "num_tables": TABLE_COUNT,
        "wanted_weights": requested_weights,
        "num_weights": len(requested_weights),
        "Tweight": get_accumulator_dtype(dtype),
    }


def draw_stateless_gradient_arguments(rng):
    return draw_gradient_arguments(rng, shapes_only=draw_bool(rng))


def draw_deferred_gradient_arguments(rng):
    arguments = draw_stateless_gradient_arguments(rng)
    return omit_keys(arguments, "wanted_weights", "num_weights", "Tweight")


def draw_weight_gradient_arguments(rng):
    arguments = draw_gradient_arguments(rng, shapes_only=True)
    while not any(arguments["weighted"]):
        arguments = draw_gradient_arguments(rng, shapes_only=True)
    entry_counts = [tensor.size for tensor in arguments["features"] if tensor.dtype.kind == "f"]
    arguments["rows"] = [draw_floats(rng, (count, WIDTH), arguments["T"]) for count in entry_counts]
    arguments["wanted_weights"] = np.flatnonzero(arguments["weighted"]).tolist()
    return omit_keys(arguments, "wanted_tables", "num_tables", "num_weights", "T")


def parse_table(table):
    """Returns a float64 array, or a `TableShape` for an int64 argument."""
    array = get_array(table)
    return TableShape(array) if array.dtype == np.int64 else to_float64(array)


def parse_feature(arguments, feature_index, row_count):
    """Validates a feature whose table has `row_count` rows, and returns its `FeatureEntries`."""
    layouts = arguments["layouts"]
    weighted = arguments["weighted"]
    offset = sum(
        1 + PARTITION_TENSOR_COUNTS[layouts[i]] + weighted[i] for i in range(feature_index)
    )
    tensors = iter(arguments["features"][offset:])
    ids = next(tensors)
    if layouts[feature_index] == "dense":
        bag_count = len(ids)
        segment_ids = np.arange(ids.size) // max(1, ids[:1].size)
    elif layouts[feature_index] == "ragged":
        row_splits = next(tensors)
        assert row_splits[0] == 0
        bag_count = len(row_splits) - 1
        segment_ids = np.repeat(np.arange(bag_count), np.diff(row_splits))
    else:
        indices = next(tensors)
        dense_shape = next(tensors)
        assert_in_range(indices, dense_shape)
        bag_count = int(dense_shape[0])
        segment_ids = indices[:, 0]
    weights = to_float64(next(tensors)) if weighted[feature_index] else np.ones(ids.shape)
    assert weights.shape == ids.shape and len(segment_ids) == ids.size

    ids = ids.ravel()
    is_included = np.ones(ids.shape, bool)
    if arguments["padded"][feature_index]:
        is_included &= ids != PADDING_ID
    if arguments["skip_out_of_range"][feature_index]:
        is_included &= (ids >= 0) & (ids < row_count)
    assert_in_range(ids[is_included], row_count)
    return FeatureEntries(segment_ids, ids, weights, is_included, bag_count)


def gather_rows(table, ids):
    """Returns the row of each id; zeros if the id is out of range or `table` is a `TableShape`."""
    row_count, width = table.shape
    rows = np.zeros((len(ids), width))
    if not isinstance(table, TableShape):
        is_in_range = (ids >= 0) & (ids < row_count)
        rows[is_in_range] = table[ids[is_in_range]]
    return rows


def iterate_bags(entries, combiner):
    """Yields each non-empty bag's index, entry positions, weights and normalization factor."""
    for bag in np.unique(entries.segment_ids[entries.is_included]):
        positions = np.flatnonzero(entries.is_included & (entries.segment_ids == bag))
        weights = entries.weights.ravel()[positions]
        divisor = {"sum": 1, "mean": weights.sum(), "sqrtn": np.linalg.norm(weights)}[combiner]
        yield bag, positions, weights, 1 / divisor if divisor else 0


def pool_rows(entries, rows, combiner):
    pooled = np.zeros((entries.bag_count, rows.shape[1]))
    for bag, positions, weights, scale in iterate_bags(entries, combiner):
        pooled[bag] = scale * weights @ rows[positions]
    return pooled


def compute_weight_gradient(entries, rows, combiner, output_gradient):
    pooled = pool_rows(entries, rows, combiner)
    gradient = np.zeros(entries.weights.shape)
    for bag, positions, weights, scale in iterate_bags(entries, combiner):
        bag_gradient = to_float64(output_gradient[bag])
        for position, weight in zip(positions, weights, strict=True):
            divisor_derivative = {"sum": 0, "mean": 1, "sqrtn": weight * scale}[combiner]
            direction = rows[position] - divisor_derivative * pooled[bag]
            gradient.flat[position] = scale * bag_gradient @ direction
    return gradient


def split_output_gradients(arguments, tables):
    """Returns the gradient of each feature's pooled output."""
    if not arguments["concatenate"]:
        return arguments["grads"]
    widths = [tables[table_index].shape[1] for table_index in arguments["feature_tables"]]
    return np.split(arguments["grads"][0], np.cumsum(widths)[:-1], 1)


def compute_bags(tables, **arguments):
    """Returns the pooled outputs, the tables' shapes, and the rows of `row_features`."""
    tables = [parse_table(table) for table in tables]
    pooled = []
    feature_rows = []
    for feature_index, table_index in enumerate(arguments["feature_tables"]):
        entries = parse_feature(arguments, feature_index, tables[table_index].shape[0])
        rows = gather_rows(tables[table_index], entries.ids)
        pooled.append(pool_rows(entries, rows, arguments["combiners"][feature_index]))
        feature_rows.append(rows)
    if arguments["concatenate"]:
        pooled = [np.concatenate(pooled, 1)]
    shapes = [np.array(table.shape) for table in tables[: arguments["num_shapes"]]]
    return [*pooled, *shapes, *(feature_rows[index] for index in arguments["row_features"])]


def compute_gradients(tables, **arguments):
    """Returns each table's row indices, each table's slices, and the weights' gradients."""
    tables = [parse_table(table) for table in tables]
    output_gradients = split_output_gradients(arguments, tables)
    slices_by_table = [{} for _ in tables]
    weight_gradients = []
    for feature_index, table_index in enumerate(arguments["feature_tables"]):
        entries = parse_feature(arguments, feature_index, tables[table_index].shape[0])
        combiner = arguments["combiners"][feature_index]
        output_gradient = output_gradients[feature_index]
        slices = slices_by_table[table_index]
        for bag, positions, weights, scale in iterate_bags(entries, combiner):
            bag_gradient = to_float64(output_gradient[bag])
            for row_index, weight in zip(entries.ids[positions], weights, strict=True):
                slices[row_index] = slices.get(row_index, 0) + scale * weight * bag_gradient
        if feature_index in arguments.get("wanted_weights", ()):
            rows = gather_rows(tables[table_index], entries.ids)
            gradient = compute_weight_gradient(entries, rows, combiner, output_gradient)
            weight_gradients.append(gradient)
    indices = [np.array(sorted(slices)) for slices in slices_by_table]
    values = [
        np.reshape([slices[index] for index in sorted(slices)], (len(slices), table.shape[1]))
        for slices, table in zip(slices_by_table, tables, strict=True)
    ]
    return [*indices, *values, *weight_gradients]


def compute_deferred_gradients(**arguments):
    outputs = compute_gradients(**arguments)
    return [DeferredGradient(outputs[i], outputs[TABLE_COUNT + i]) for i in range(TABLE_COUNT)]


def compute_weight_gradients(tables, rows, wanted_weights, **arguments):
    """Uses the rows that the forward op saved. The op does not validate the other features."""
    tables = [parse_table(table) for table in tables]
    output_gradients = split_output_gradients(arguments, tables)
    gradients = []
    for feature_index, saved_rows in zip(wanted_weights, rows, strict=True):
        row_count, width = tables[arguments["feature_tables"][feature_index]].shape
        entries = parse_feature(arguments, feature_index, row_count)
        assert saved_rows.shape == (len(entries.ids), width)
        combiner = arguments["combiners"][feature_index]
        output_gradient = output_gradients[feature_index]
        gradients.append(
            compute_weight_gradient(entries, to_float64(saved_rows), combiner, output_gradient)
        )
    return gradients


def get_bytes_per_row(bits, width):
    """A quantized row holds its codes, then a scale and an offset of `bits / 2` bytes each."""
    return width + 8 if bits == 8 else (width + 1) // 2 + 4


def dequantize_rows(rows, bits, width):
    """Returns the values of quantized `rows` as float64."""
    rows = np.asarray(rows)
    assert rows.dtype == np.uint8 and rows.shape[1:] == (get_bytes_per_row(bits, width),)
    codes, trailer = np.split(rows, [-bits], 1)
    scale, offset = to_float64(trailer.copy().view(f"<f{bits // 2}")).T[..., None]
    if bits == 4:
        codes = np.concatenate([codes[:, : width // 2] % 16, codes // 16], 1)
    return codes * scale + offset


def draw_quantized_table(rng, bits):
    is_variable = draw_bool(rng)
    code_byte_count = get_bytes_per_row(bits, WIDTH) - bits
    codes = np.uint8([[0x31, 0x42, 0x53, 9, 200]] * ROW_COUNT)[:, :code_byte_count]
    scales_and_offsets = draw_floats(rng, (ROW_COUNT, 2), f"float{4 * bits}")
    rows = np.concatenate([codes, scales_and_offsets.view(np.uint8)], 1)
    return RawVariable(rows) if is_variable else rows


def draw_quantized_bags_arguments(rng):
    arguments = draw_bags_arguments(rng)
    while arguments["T"] == "float64":
        arguments = draw_bags_arguments(rng)
    bit_widths = rng.choice([4, 8], TABLE_COUNT).tolist()
    return arguments | {
        "tables": [draw_quantized_table(rng, bits) for bits in bit_widths],
        "T": "float32",
        "bits": bit_widths,
        "widths": [WIDTH] * TABLE_COUNT,
    }


def compute_quantized_bags(tables, bits, widths, **arguments):
    float_tables = list(map(dequantize_rows, map(get_array, tables), bits, widths))
    return compute_bags(float_tables, **arguments)


def draw_quantize_arguments(rng):
    table = draw_table(rng, rng.integers(1, 9, 2), draw_float_dtype(rng))
    return {"table": table, "bits": int(rng.choice([4, 8]))}


def make_quantization_checks(table, bits):
    """The kernel searches for each row's range, so the check is an error bound and not a value."""
    values = get_float64_value(table)
    row_count, width = values.shape

    def check_quantized_rows(rows):
        assert rows.shape == (row_count, get_bytes_per_row(bits, width))
        if row_count:
            rms_errors = np.sqrt(np.mean((dequantize_rows(rows, bits, width) - values) ** 2, 1))
            step_sizes = np.ptp(values, 1) / (2**bits - 1)
            assert np.all(rms_errors <= step_sizes / 2 + 1e-6)

    return [check_quantized_rows]


def draw_bag_max_arguments(rng):
    ids, *partition = draw_feature_tensors(rng, rng.choice(list(PARTITION_TENSOR_COUNTS)))
    rows = draw_floats(rng, (ids.size, WIDTH), get_accumulator_dtype(draw_float_dtype(rng)))
    return {"rows": rows, "mask": ids != PADDING_ID, "partition": partition, "feature_name": "x"}


def parse_bag_max_entries(rows, mask, partition):
    """Validates the inputs that `BagMax` and its gradient op share. Returns `FeatureEntries`."""
    assert mask.dtype == bool and rows.ndim == 2 and len(rows) == mask.size
    arguments = {
        "features": [np.where(mask, 0, PADDING_ID), *partition],
        "layouts": [list(PARTITION_TENSOR_COUNTS)[len(partition)]],
        "weighted": [False],
        "padded": [True],
        "skip_out_of_range": [False],
    }
    return parse_feature(arguments, 0, row_count=1)


def compute_bag_max(rows, mask, partition, feature_name):
    entries = parse_bag_max_entries(rows, mask, partition)
    maxima = np.zeros((entries.bag_count, rows.shape[1]))
    for bag in np.unique(entries.segment_ids[entries.is_included]):
        maxima[bag] = rows[entries.is_included & (entries.segment_ids == bag)].max(0)
    return [maxima]


def draw_bag_max_gradient_arguments(rng):
    arguments = draw_bag_max_arguments(rng)
    (maxima,) = compute_bag_max(**arguments)
    dtype = arguments["rows"].dtype
    return arguments | {
        "maxima": maxima.astype(dtype),
        "grad": draw_floats(rng, maxima.shape, dtype),
    }


def compute_bag_max_gradient(rows, mask, partition, maxima, grad, feature_name):
    entries = parse_bag_max_entries(rows, mask, partition)
    assert maxima.shape == grad.shape == (entries.bag_count, rows.shape[1])
    row_gradients = np.zeros(rows.shape)
    for bag in np.unique(entries.segment_ids[entries.is_included]):
        is_in_bag = entries.is_included & (entries.segment_ids == bag)
        is_tied = ~(rows[is_in_bag] < maxima[bag])
        row_gradients[is_in_bag] = np.where(is_tied, grad[bag] / is_tied.sum(0), 0)
    return [row_gradients]


OP_SPECS = {
    "SparseOps_BagMax": OpSpec(draw_bag_max_arguments, compute_bag_max),
    "SparseOps_BagMaxGrad": OpSpec(draw_bag_max_gradient_arguments, compute_bag_max_gradient),
    "SparseOps_EmbeddingBags": OpSpec(draw_bags_arguments, compute_bags),
    "SparseOps_EmbeddingBagsGrad": OpSpec(draw_gradient_arguments, compute_gradients),
    "SparseOps_StatelessBagsGrad": OpSpec(draw_stateless_gradient_arguments, compute_gradients),
    "SparseOps_BagWeightsGrad": OpSpec(draw_weight_gradient_arguments, compute_weight_gradients),
    "SparseOps_QuantizedBags": OpSpec(draw_quantized_bags_arguments, compute_quantized_bags),
    "SparseOps_QuantizeRows": OpSpec(draw_quantize_arguments, make_quantization_checks),
    "SparseOps_DeferredBagsGrad": OpSpec(
        draw_deferred_gradient_arguments, compute_deferred_gradients
    ),
}
