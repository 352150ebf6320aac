"""The update rules that the op tests and the fuzz tests cover."""

from typing import NamedTuple


class UpdateRuleCase(NamedTuple):
    rule: str
    slot_count: int  # The number of slots that have the shape of the variable.
    row_slot_kind: str | None  # "float" or "int" if a final slot has one element for each row.
    hyperparameters: list[float]


ADAM_HYPERPARAMETERS = [0.9, 0.99, 1e-3, 0.95]
UPDATE_RULE_CASES = [
    UpdateRuleCase("decay", 0, None, []),
    UpdateRuleCase("accumulate", 0, None, []),
    UpdateRuleCase("clear", 0, None, []),
    UpdateRuleCase("sgd", 0, None, []),
    UpdateRuleCase("momentum", 1, None, [0.9, 0]),
    UpdateRuleCase("momentum", 1, None, [0.9, 1]),
    UpdateRuleCase("adagrad", 1, None, [1e-3]),
    UpdateRuleCase("rowwise_adagrad", 0, "float", [1e-3]),
    UpdateRuleCase("proximal_adagrad", 1, None, [0.5, 0.2]),
    UpdateRuleCase("adadelta", 2, None, [0.9, 1e-3]),
    UpdateRuleCase("adam", 2, None, ADAM_HYPERPARAMETERS),
    UpdateRuleCase("amsgrad", 3, None, ADAM_HYPERPARAMETERS),
    UpdateRuleCase("adam_row_steps", 2, "int", ADAM_HYPERPARAMETERS),
    UpdateRuleCase("amsgrad_row_steps", 3, "int", ADAM_HYPERPARAMETERS),
    UpdateRuleCase("adam_all_rows", 2, None, ADAM_HYPERPARAMETERS),
    UpdateRuleCase("amsgrad_all_rows", 3, None, ADAM_HYPERPARAMETERS),
    UpdateRuleCase("ftrl", 2, None, [0.5, 0.3, 0.1, 0.05, 0.2]),
    UpdateRuleCase("ftrl", 2, None, [0.3, 0.0, 0.0, 0.0, 0.0]),
]
