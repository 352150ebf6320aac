"""Checks that the private members of Keras and TensorFlow that the package uses still exist."""

import ast
import importlib
import inspect
import io

import keras
import pytest
import tensorflow as tf
import tf_keras
from keras.src.saving.saving_lib import H5IOStore
from tensorflow.python.distribute import ps_values

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.source_tree import parse_modules
from tests.testing.strategies import get_mirrored_strategy
from tf_sparse_ops import keras2
from tf_sparse_ops._src.common.framework_internals import call_stack

# Members of `NamedTuple`, checkpoint keys of this package, and suffixes of longer names.
OTHER_UNDERSCORE_NAMES = {
    "_replace",
    "_asdict",
    "_states_by_name",
    "_embeddings",
    "_embeddings_",
    "_dynamic_",
    "_dynamic_tables",
    "_indices",
    "_values",
    "_dense_shape",
    "_row_lengths",
    "_lengths",
    "_from_",
    "_row_steps",
    "_all_rows",
    "_regularizer",
}


def list_private_members():
    """Returns objects of Keras and TensorFlow, each with the private members that are used."""
    options = {"use_ema": True, "gradient_accumulation_steps": 2}
    optimizer, keras2_optimizer = (
        keras.optimizers.SGD(**options),
        tf_keras.optimizers.SGD(use_ema=True),
    )
    optimizer.build([keras.Variable(1.0)])
    keras2_optimizer.build([tf.Variable(1.0)])
    keras2_optimizer._trackable_children()
    mixed_precision_layer = tf_keras.layers.Dense(1, dtype="mixed_float16")
    mixed_precision_layer.build([1, 1])
    with get_mirrored_strategy().scope():
        replicated = tf.Variable(1.0)
    tracked = tf.Variable(1.0)
    tracked._maybe_initialize_trackable()
    shard = tf.Variable([1.0])
    table = tf.__internal__.distribute.ShardedVariable([shard])
    shared_members = [
        *("_iterations", "_learning_rate", "_variables", "_var_key", "_use_weight_decay"),
        *("_distribution_strategy", "_model_variables_moving_average"),
        *("_trackable_children", "_lookup_dependency"),
    ]
    return [
        (optimizer, [*shared_members, "_trainable_variables", "_accumulated_gradients"]),
        (optimizer, ["_check_variables_are_known", "_filter_empty_gradients"]),
        (optimizer, ["_overwrite_variables_directly_with_gradients", "_track_variable"]),
        (keras.Variable(1.0), ["_initialize", "_path"]),
        (tf.GradientTape(), ["_recording"]),
        (tracked, ["_self_update_uid", "_constraint", "_write_object_proto"]),
        (tracked, ["_serialize_to_tensors", "_restore_from_tensors"]),
        (keras.Layer(), ["_inbound_nodes"]),
        (
            keras2_optimizer,
            [*shared_members, "_built", "_build_learning_rate", "_serialize_hyperparameter"],
        ),
        (keras2_optimizer, ["_compute_current_learning_rate", "_coalesced_children"]),
        (
            keras.optimizers.LossScaleOptimizer,
            ["_unscale_grads", "_overwrite_variable_with_gradient"],
        ),
        (keras.Sequential(), ["_functional", "_flatten_layers"]),
        (H5IOStore(io.BytesIO(), mode="w"), ["_h5_entry_group"]),
        (keras.Input((1,)), ["_keras_history"]),
        (keras.Layer(), ["_tracker", "_is_quantized", "_check_lora_supported"]),
        (keras.Layer(), ["_quantization_geometry", "_quantized_weight"]),
        (tf.Graph(), ["_variable_creator_stack"]),
        (mixed_precision_layer, ["_flatten_layers", "_callable_losses"]),
        (mixed_precision_layer.kernel, ["_variable"]),
        (shard, ["_unique_id", "_handle"]),
        (ps_values.CachingVariable(shard), ["_v"]),
        (replicated, ["_get_on_device_or_primary"]),
        (table.variables[0], ["_sharded_container"]),
    ]


def is_private(name):
    return isinstance(name, str) and name[:1] == "_" and name[1:2].isalpha() and name.isidentifier()


def collect_listed_names():
    return {name for _, names in list_private_members() for name in names}


def collect_underscore_names():
    """Returns the private names that the package refers to and does not define itself."""
    used_names = set()
    defined_names = set()
    for tree in parse_modules("tf_sparse_ops").values():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                is_assignment = isinstance(node.ctx, ast.Store)
                (defined_names if is_assignment else used_names).add(node.attr)
            elif isinstance(node, ast.Constant):
                used_names.add(node.value)
            elif isinstance(node, ast.FunctionDef):
                defined_names.add(node.name)
            elif isinstance(node, ast.keyword):
                defined_names.add(node.arg)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined_names.add(node.id)
    return set(filter(is_private, used_names - defined_names))


def list_qualified_function_names(module_name):
    source = inspect.getsource(importlib.import_module(module_name))
    code_objects = [compile(source, module_name, "exec")]
    for code in code_objects:
        code_objects += filter(inspect.iscode, code.co_consts)
    return [code.co_qualname for code in code_objects]


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
class FrameworkInternalsTest(TestCase):
    def test_listed_private_members_exist(self):
        for instance, names in list_private_members():
            for name in names:
                self.assertTrue(hasattr(instance, name), f"{instance} has no member {name}.")

    def test_functions_searched_on_call_stack_exist(self):
        function_names = [value for name, value in vars(call_stack).items() if name.isupper()]
        self.assertGreater(len(function_names), 5)
        for module_name, qualified_name in function_names:
            self.assertIn(qualified_name, list_qualified_function_names(module_name))

    def test_used_private_members_are_listed(self):
        unlisted_names = collect_underscore_names() - collect_listed_names()
        self.assertEmpty(unlisted_names - OTHER_UNDERSCORE_NAMES)

    def test_overridden_private_members_are_listed(self):
        listed_names = collect_listed_names()
        for module in (tso.layers, tso.optimizers, keras2):
            for cls in (getattr(module, name) for name in module.__all__):
                package_names = set()
                framework_names = set()
                for base in cls.__mro__:
                    is_in_package = base.__module__.startswith("tf_sparse_ops")
                    names = package_names if is_in_package else framework_names
                    names.update(filter(is_private, vars(base)))
                self.assertEmpty((package_names & framework_names) - listed_names, cls)
