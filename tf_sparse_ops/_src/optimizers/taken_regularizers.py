"""Records the penalties that `take_regularizers` has removed, so that no later optimizer drops one.

There are two records. An optimizer sees only variables, so a table's variable carries its penalty
in its constraint. An unbuilt layer has no variable, and a user may replace a constraint, so a later
`take_regularizers` also finds the penalty by layer.
"""

import weakref
from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from tf_sparse_ops._src.common.framework_internals import keras_internals, tf_internals
from tf_sparse_ops._src.common.variables import Variable, get_variable_path
from tf_sparse_ops._src.dynamic.resizable_variable import reject_unsupported_optimizer
from tf_sparse_ops._src.ops.update_options import Penalty

Constraint: TypeAlias = Callable[[Variable], tf.Tensor]

# For each layer, by table name.
_penalties_by_layer = weakref.WeakKeyDictionary[object, dict[str, Penalty]]()


class TakenRegularizer:
    """The constraint of a variable whose regularizer was moved into an optimizer.

    The optimizers of this package read `penalty`. Any other calls the constraint, which raises.
    """

    def __init__(self, penalty: Penalty, user_constraint: Constraint | None) -> None:
        self.penalty = penalty
        self.user_constraint = user_constraint

    def __call__(self, variable: Variable) -> tf.Tensor:
        if get_taken_penalty(variable) is not None:
            raise make_dropped_penalty_error(variable)
        # The variable has a regularizer again.
        keras_internals.set_constraint(variable, self.user_constraint)
        return variable if self.user_constraint is None else self.user_constraint(variable)


def record_variable_penalty(variable: Variable, penalty: Penalty) -> None:
    if any(penalty):
        constraint = TakenRegularizer(penalty, get_user_constraint(variable))
        keras_internals.set_constraint(variable, constraint)


def record_layer_penalty(layer: object, table_name: str, penalty: Penalty) -> None:
    _penalties_by_layer.setdefault(layer, {})[table_name] = penalty


def get_user_constraint(variable: Variable) -> Constraint | None:
    constraint = variable.constraint
    if constraint is reject_unsupported_optimizer:
        return None
    return constraint.user_constraint if isinstance(constraint, TakenRegularizer) else constraint


def get_taken_penalty(variable: Variable) -> Penalty | None:
    """Returns the penalty that was taken from `variable`, unless it has a regularizer again."""
    if not isinstance(variable.constraint, TakenRegularizer):
        return None
    # Keras 2 uses `tf.Variable`, and ignores an attribute `regularizer`.
    has_regularizer = not isinstance(variable, tf.Variable) and variable.regularizer is not None
    return None if has_regularizer else variable.constraint.penalty


def find_taken_penalty(layer: object, table_name: str, table: Variable | None) -> Penalty | None:
    """Returns the penalty that an earlier or a reloaded optimizer took from a table of `layer`."""
    penalty = None if table is None else get_taken_penalty(list_partitions(table)[0])
    return penalty or _penalties_by_layer.get(layer, {}).get(table_name)


def make_dropped_penalty_error(variable: Variable) -> TypeError:
    return TypeError(
        f"take_regularizers has removed the regularizer of '{get_variable_path(variable)}' from "
        "its model, and this optimizer would train without it. Use an element-wise optimizer of "
        "tf_sparse_ops, which applies it. Otherwise set the variable's `regularizer` again or, in "
        "Keras 2, train a copy from clone_model and set_weights."
    )


def list_partitions(table: Variable) -> list[Variable]:
    """Returns the variables of a `ShardedVariable`, or else `[table]`."""
    return list(table.variables) if isinstance(table, tf_internals.ShardedVariable) else [table]
