"""Facts that TensorFlow and Keras expose only through the Python call stack.

Each use prevents a wrong result or a failure in an ordinary program.
"""

import inspect
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, TypeAlias

import tensorflow as tf

FunctionName: TypeAlias = tuple[str, str]  # A module name and a qualified name.

GET_WEIGHTS = "keras.src.layers.layer", "Layer.get_weights"
SET_WEIGHTS = "keras.src.layers.layer", "Layer.set_weights"
GET_STATE_TREE = "keras.src.models.model", "Model.get_state_tree"
SET_STATE_TREE = "keras.src.models.model", "Model.set_state_tree"
WRITE_EXPORT = (
    "keras.src.export.saved_model_export_archive",
    "BaseSavedModelExportArchive.write_out",
)
LOG_IMAGE = "keras.src.callbacks.tensorboard", "TensorBoard._log_weight_as_image"
WRITE_CHECKPOINT = "tensorflow.python.checkpoint.checkpoint", "TrackableSaver.save"
APPLY_V1_GRADIENTS = "tensorflow.python.training.optimizer", "Optimizer.apply_gradients"
_TRACE_GRAPH = "tensorflow.python.framework.func_graph", "func_graph_from_py_func"
_FIRST_PASS = "tensorflow.python.ops.custom_gradient", "recompute_grad.<locals>.inner"
_SECOND_PASS = _FIRST_PASS[0], f"{_FIRST_PASS[1]}.<locals>.grad_wrapper"


def find_call(*functions: FunctionName) -> FrameType | None:
    """Returns the outermost running call of any of `functions`, or None."""
    calls = [frame for frame in _iterate_frames() if _get_function_name(frame) in functions]
    return calls[-1] if calls else None


def get_call_state(call: FrameType) -> dict[Any, Any]:
    """Returns a dict that is freed when `call` returns.

    Both frameworks read and write the variables of a model one by one. This dict lets the variables
    of a dynamic table share one snapshot, or one replacement, for the duration of such a call.
    """
    return call.f_locals.setdefault("tf_sparse_ops call state", {})


def find_recomputed_call() -> tuple[int, bool] | None:
    """Returns `(call_id, is_second_pass)` inside `tf.recompute_grad`, and otherwise None.

    Both passes of one call have the same `call_id`.
    """
    call = find_call(_FIRST_PASS, _SECOND_PASS)
    if call is None:
        return None
    return id(call.f_locals["kwargs"]), _get_function_name(call) == _SECOND_PASS


def has_tape_in_function() -> bool:
    """Returns whether a gradient tape was opened inside the `tf.function` that is being traced.

    A tape outside is visible while tracing, but the trace also serves later calls without one.
    """
    for frame in _iterate_frames():
        if _get_function_name(frame) == _TRACE_GRAPH:
            if not frame.f_locals["func_graph"].is_control_flow_graph:
                return False
        elif any(map(_is_recording_tape, list(frame.f_locals.values()))):
            return True
    return False


def iterate_layer_call_locals() -> Iterator[Mapping[str, Any]]:
    """Yields the local variables of each running `__call__` and `train_step`, innermost first."""
    for frame in _iterate_frames():
        if frame.f_code.co_name.endswith(("__call__", "train_step")):
            yield frame.f_locals


def _iterate_frames() -> Iterator[FrameType]:
    """Yields the frames of this thread, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _get_function_name(frame: FrameType) -> FunctionName:
    return frame.f_globals.get("__name__", ""), frame.f_code.co_qualname


def _is_recording_tape(value: object) -> bool:
    # `isinstance` would read `__class__`, which makes a lazy proxy load its target.
    return issubclass(type(value), tf.GradientTape) and value._recording  # type: ignore[attr-defined]
