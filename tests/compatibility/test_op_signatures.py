"""Op signatures are stored in SavedModels, so they must match op_signatures.txt."""

from pathlib import Path

import tensorflow as tf
from google.protobuf import text_format
from tensorflow.python.framework import op_def_registry

from tests.testing.base import TestCase
from tests.testing.raw_calls import OP_SPECS


def format_attr_value(value):
    return text_format.MessageToString(value, as_one_line=True).replace("type: DT_", "")


def format_attr(attr):
    text = f"{attr.name}: {attr.type}"
    if attr.has_minimum:
        text += f" >= {attr.minimum}"
    if attr.HasField("allowed_values"):
        text += f" in {format_attr_value(attr.allowed_values)}"
    if attr.HasField("default_value"):
        text += f" = {format_attr_value(attr.default_value)}"
    return text


def format_argument(argument):
    type_name = argument.type_attr or argument.type_list_attr or tf.as_dtype(argument.type).name
    if argument.number_attr:
        return f"{argument.name}: {argument.number_attr} * {type_name}"
    return f"{argument.name}: {type_name}"


def format_signature(op_name):
    op_def = op_def_registry.get(op_name)
    inputs = ", ".join(map(format_argument, op_def.input_arg))
    outputs = ", ".join(map(format_argument, op_def.output_arg))
    attrs = "; ".join(map(format_attr, sorted(op_def.attr, key=lambda attr: attr.name)))
    stateful = " stateful" if op_def.is_stateful else ""
    return f"{op_name}({inputs}) -> ({outputs}){stateful} with {attrs}"


class OpSignaturesTest(TestCase):
    def test_op_signatures_match_released_signatures(self):
        actual = [format_signature(name.replace("SparseOps_", "SparseOps>")) for name in OP_SPECS]
        expected = Path(__file__).with_name("op_signatures.txt").read_text().splitlines()
        self.assertCountEqual(actual, expected)
