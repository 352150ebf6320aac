"""Inspection of the ops in graphs and SavedModels."""

from pathlib import Path

from tensorflow.python.eager import context

FUSED_GRADIENT_OPS = {"SparseOps>DeferredBagsGrad", "SparseOps>DeferredMatMulRows"}


def run_and_get_op_types(function, *arguments):
    """Returns the set of op types that remain after pruning. Must be `function`'s first call."""
    with context.collect_graphs() as graphs:
        function(*arguments)
    return {node.op for graph in graphs for node in graph.node}


def has_custom_ops(path):
    """Returns whether the SavedModel in the directory `path` uses an op of tf_sparse_ops."""
    serialized_model = Path(path, "saved_model.pb").read_bytes()
    return b"SparseOps>" in serialized_model or b"BinarySparse" in serialized_model


def get_op_types(function):
    """Returns the op type of each node of a concrete function and of the functions it calls."""
    graph_def = function.graph.as_graph_def()
    nodes = list(graph_def.node)
    for function_def in graph_def.library.function:
        nodes.extend(function_def.node_def)
    return [node.op for node in nodes]
