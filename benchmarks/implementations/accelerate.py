"""Programs that use only TensorFlow's ops, to run with and without `tso.accelerate()`."""

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks.implementations import fit
from benchmarks.implementations.common import make_tf_case
from benchmarks.runner.harness import BenchmarkCase, CaseFactory
from benchmarks.workloads import MLP_UNITS, Bags, LookupWorkload, generate_noise

SCALAR_ARGUMENTS = {
    "lr": 0.1,
    "l1": 0.01,
    "l2": 0.01,
    "l2_shrinkage": 0.01,
    "lr_power": -0.5,
    "epsilon": 1e-7,
    "axis": 0,
}


def make_program_case(make_case: CaseFactory, use_tso: bool) -> BenchmarkCase:
    """Builds a case with a fixed seed, after calling `tso.accelerate()` if `use_tso` is true."""
    if use_tso:
        tso.accelerate()
    keras.utils.set_random_seed(0)
    return make_case()


def make_raw_op_case(op_name: str, workload: LookupWorkload) -> BenchmarkCase:
    raw_op = getattr(tf.raw_ops, op_name)
    batches = [
        tf.nest.map_structure(tf.convert_to_tensor, _make_batch_arguments(op_name, workload, bags))
        for bags in workload.make_batches()
    ]
    captured_arguments = {"dtype": tf.float32} if op_name == "ResourceGather" else {}
    variables, tables = [], {}
    for argument in tf.compat.v1.get_default_graph().op_def_for_type(op_name).input_arg:
        name = argument.name
        if name in batches[0]:
            continue
        if name in SCALAR_ARGUMENTS:
            captured_arguments[name] = SCALAR_ARGUMENTS[name]
        elif op_name.startswith("Resource"):
            offset = 1 if name == "accum" else 0  # An accumulator must be positive.
            variables.append(tf.Variable(workload.make_table() + offset))
            captured_arguments[name] = variables[-1].handle
        else:
            tables[name] = tf.constant(workload.make_table())

    def run_op(arguments: dict[str, tf.Tensor]) -> tf.Tensor | None:
        result = raw_op(**arguments, **captured_arguments)
        return None if isinstance(result, tf.Operation) else tf.nest.flatten(result)[0]

    case = make_tf_case(run_op, [(batch | tables,) for batch in batches])
    if op_name.startswith(("ResourceScatter", "ResourceSparseApply")):
        return case._replace(get_output=lambda: variables[0])
    return case


def make_keras_fit_case(workload: LookupWorkload, module: fit.OptimizerModule) -> BenchmarkCase:
    """Times `model.fit` with the Adagrad of `module`. The checked output is the loss."""
    case = fit.make_fit_case(workload, "Embedding", module, step_count=24)
    return BenchmarkCase(
        lambda index: case.run(index).history["loss"], steps_per_run=case.steps_per_run
    )


def make_feature_column_case(workload: LookupWorkload) -> BenchmarkCase:
    """Times a TensorFlow 1 training step in a Session."""
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        tf.random.set_seed(0)
        shape = [workload.batch_size, workload.bag_size]
        placeholders = {name: v1.placeholder(tf.int64, shape) for name in workload.table_names}
        columns = [
            tf.feature_column.embedding_column(
                tf.feature_column.categorical_column_with_identity(name, workload.row_count),
                workload.width,
            )
            for name in placeholders
        ]
        hidden = v1.feature_column.input_layer(placeholders, columns)
        for layer_index, units in enumerate((*MLP_UNITS, 1)):
            if layer_index > 0:
                hidden = tf.nn.relu(hidden)
            hidden = hidden @ v1.get_variable(f"w{layer_index}", [hidden.shape[1], units])
        labels = generate_noise(workload.batch_size, 1) > 0
        loss = v1.losses.sigmoid_cross_entropy(labels, hidden)
        train_op = v1.train.AdagradOptimizer(0.01).minimize(loss)
        session = v1.Session()
        session.run(v1.global_variables_initializer())
    feeds = [
        {placeholders[name]: bags.dense_ids for name, bags in batch.items()}
        for batch in workload.make_multi_table_batches()
    ]
    return BenchmarkCase(lambda index: session.run([loss, train_op], feeds[index])[0])


def _make_batch_arguments(op_name: str, workload: LookupWorkload, bags: Bags) -> dict[str, object]:
    """Returns the arguments of the op that depend on the batch."""
    unique_ids, inverse_index = tf.unique(bags.ids)
    if op_name.startswith("Unique"):
        return {"x": bags.ids}
    if op_name.endswith("MatMul"):
        return {
            "a_indices": np.stack([bags.segment_ids, bags.ids], 1),
            "a_values": generate_noise(len(bags.ids)),
            "a_shape": np.int64([workload.batch_size, workload.row_count]),
        }
    if op_name == "UnsortedSegmentSum":
        data = generate_noise(len(bags.ids), workload.width)
        return {"data": data, "segment_ids": inverse_index, "num_segments": len(unique_ids)}
    if "Grad" in op_name:
        arguments = {"grad": workload.make_output_gradient(), "segment_ids": bags.segment_ids}
        if op_name.endswith("V2"):
            return arguments | {"indices": bags.ids, "dense_output_dim0": workload.row_count}
        # The dense gradient op runs after `unique`, as in `embedding_lookup_sparse`.
        return arguments | {"indices": inverse_index, "output_dim0": len(unique_ids)}
    if "Segment" in op_name:
        arguments = {"indices": bags.ids, "segment_ids": bags.segment_ids}
        if "NumSegments" in op_name:
            arguments["num_segments"] = workload.batch_size
        return arguments
    if "Gather" in op_name:
        return {"indices": bags.ids}
    # Except for Add and Sub, TensorFlow's sparse writes have a data race on repeated ids.
    ids = bags.ids if op_name.endswith(("Add", "Sub")) else unique_ids
    values_name = "updates" if "Scatter" in op_name else "grad"
    return {"indices": ids, values_name: generate_noise(len(ids), workload.width)}
