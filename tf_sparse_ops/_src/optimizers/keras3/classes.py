"""The public optimizers for Keras 3.

On a dense gradient, each equals the corresponding Keras optimizer. An element-wise one applies the
same rule to the rows in a sparse gradient's `indices`, after summing duplicates, and leaves all
other rows and their slots unchanged. `Adam` and `AdamW` instead update every row, as Keras's do.

A constructor only declares the signature: it passes its arguments to the base class by name.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from typing import Any, TypeVar

from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.common.variables import Variable
from tf_sparse_ops._src.layers.base import register_class
from tf_sparse_ops._src.optimizers import algorithms
from tf_sparse_ops._src.optimizers.keras3.optimizer import Keras3Optimizer, LearningRate
from tf_sparse_ops._src.optimizers.regularization import RegularizerConfig
from tf_sparse_ops._src.optimizers.validation import Scalar, validate_range

_OptimizerClass = TypeVar("_OptimizerClass", bound=type[Keras3Optimizer])

_COMMON_ARGUMENTS_DOC = """
    weight_decay: If set, each step multiplies the weights by `1 - learning_rate * weight_decay`.
    clipnorm: If set, the maximum norm of each variable's gradient.
    clipvalue: If set, the maximum absolute value of each element of a gradient.
    global_clipnorm: If set, the maximum norm of all gradients together.
    use_ema: Whether to keep an exponential moving average of each variable.
    ema_momentum: The decay rate of the moving averages.
    ema_overwrite_frequency: If set, the number of steps after which the averages replace the
        variables.
    loss_scale_factor: If set, the factor of the loss, by which the gradients are divided.
    gradient_accumulation_steps: If set, the number of gradients whose mean one update applies.
    name: The name of the optimizer, and the prefix of its variables' paths.
    lazy_weight_decay: Whether `weight_decay` affects only the rows in `indices`.
    regularizers: The lazy regularizers, as from `get_config`. Use `regularize` to add one.
    **kwargs: Other arguments of `keras.optimizers.Optimizer`.

Raises:
    ValueError: If a hyper-parameter is out of range.
"""


def _document_common_arguments(cls: _OptimizerClass) -> _OptimizerClass:
    """Continues the `Args` section with which the docstring of `cls` ends."""
    arguments_doc = _COMMON_ARGUMENTS_DOC
    if cls._algorithm_class.updates_all_rows:
        arguments_doc = re.sub(r" +lazy_weight_decay: .*\n", "", arguments_doc)
    cls.__doc__ = inspect.cleandoc(cls.__doc__ or "") + arguments_doc
    return cls


@register_class
@_document_common_arguments
class SGD(Keras3Optimizer):
    """`keras.optimizers.SGD`. Momentum moves a row only in steps that have it in `indices`.

    >>> table = tf.Variable([1.0, 1.0])
    >>> tso.optimizers.SGD(0.5).apply([tf.IndexedSlices(tf.ones(2), tf.constant([1, 1]))], [table])
    >>> table.numpy().tolist()
    [1.0, 0.0]

    Args:
        learning_rate: A number, a schedule or a callable.
        momentum: The decay rate of the velocity, in [0, 1]. With 0, the optimizer has no slots.
        nesterov: Whether to use Nesterov momentum.
    """

    _algorithm_class = algorithms.SGD

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        momentum: Scalar = 0.0,
        nesterov: bool = False,
        weight_decay: Scalar | None = None,
        clipnorm: Scalar | None = None,
        clipvalue: Scalar | None = None,
        global_clipnorm: Scalar | None = None,
        use_ema: bool = False,
        ema_momentum: Scalar = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: Scalar | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        lazy_weight_decay: bool = False,
        regularizers: Sequence[RegularizerConfig] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())


@register_class
@_document_common_arguments
class Adagrad(Keras3Optimizer):
    """`keras.optimizers.Adagrad`: `a += g * g; w -= lr * g / sqrt(a + epsilon)`.

    >>> table, optimizer = tf.Variable([1.0, 1.0]), tso.optimizers.Adagrad(0.5, 9.0)
    >>> optimizer.apply([tf.IndexedSlices(tf.constant([4.0]), tf.constant([1]))], [table])
    >>> table.numpy().astype(float).round(3).tolist()
    [1.0, 0.6]

    Args:
        learning_rate: A number, a schedule or a callable.
        initial_accumulator_value: The initial value of the sum of squared gradients.
        epsilon: A small constant that keeps the denominator positive.
    """

    _algorithm_class = algorithms.Adagrad

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: Scalar = 1e-7,
        weight_decay: Scalar | None = None,
        clipnorm: Scalar | None = None,
        clipvalue: Scalar | None = None,
        global_clipnorm: Scalar | None = None,
        use_ema: bool = False,
        ema_momentum: Scalar = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: Scalar | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        lazy_weight_decay: bool = False,
        regularizers: Sequence[RegularizerConfig] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())


@register_class
@_document_common_arguments
class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator per row: `a += mean(g * g); w -= lr * g / sqrt(a + epsilon)`.

    A row is a slice along the first axis. Vectors and scalars are updated as by `Adagrad`.

    >>> table, optimizer = tf.Variable(tf.zeros([2, 2])), tso.optimizers.RowwiseAdagrad(1, 0)
    >>> optimizer.apply([tf.IndexedSlices(tf.constant([[1.0, 7.0]]), tf.constant([1]))], [table])
    >>> table.numpy().astype(float).round(3).tolist()
    [[0.0, 0.0], [-0.2, -1.4]]

    Args:
        learning_rate: A number, a schedule or a callable.
        initial_accumulator_value: The initial value of the sum of squared gradients.
        epsilon: A small constant that keeps the denominator positive.
    """

    _algorithm_class = algorithms.RowwiseAdagrad


@register_class
@_document_common_arguments
class ProximalAdagrad(Keras3Optimizer):
    """Adagrad with proximal L1 and L2 steps. The L1 step sets small weights to exactly zero.

    See `tso.sparse_apply_proximal_adagrad` for the equations.

    >>> table, optimizer = tf.Variable([1.0, 1.0]), tso.optimizers.ProximalAdagrad(0.5, 9.0, 7.0)
    >>> optimizer.apply([tf.IndexedSlices(tf.constant([4.0]), tf.constant([1]))], [table])
    >>> table.numpy().astype(float).round(3).tolist()
    [1.0, 0.0]

    Args:
        learning_rate: A number, a schedule or a callable.
        initial_accumulator_value: The initial value of the sum of squared gradients.
        l1_regularization_strength: The coefficient of the L1 term.
        l2_regularization_strength: The coefficient of the L2 term.
    """

    _algorithm_class = algorithms.ProximalAdagrad

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: Scalar = 0.0,
        l2_regularization_strength: Scalar = 0.0,
        weight_decay: Scalar | None = None,
        clipnorm: Scalar | None = None,
        clipvalue: Scalar | None = None,
        global_clipnorm: Scalar | None = None,
        use_ema: bool = False,
        ema_momentum: Scalar = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: Scalar | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        lazy_weight_decay: bool = False,
        regularizers: Sequence[RegularizerConfig] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())


@register_class
@_document_common_arguments
class Ftrl(Keras3Optimizer):
    """`keras.optimizers.Ftrl`, but rows that never occur in `indices` keep their weights.

    A weight is also unchanged while the learning rate or its accumulator is 0. Keras gives NaN.

    >>> table, optimizer = tf.Variable([1.0, 1.0]), tso.optimizers.Ftrl(0.5, -0.5, 9.0)
    >>> optimizer.apply([tf.IndexedSlices(tf.constant([2.0]), tf.constant([1]))], [table])
    >>> table.numpy().astype(float).round(3).tolist()
    [1.0, -0.109]

    Args:
        learning_rate: A number, a schedule or a callable.
        learning_rate_power: The exponent of the accumulator in the step size; at most 0.
        initial_accumulator_value: The initial value of the sum of squared gradients.
        l1_regularization_strength: The coefficient of the L1 term.
        l2_regularization_strength: The coefficient of the L2 term.
        l2_shrinkage_regularization_strength: The coefficient of an L2 term in the gradient.
        beta: A constant that is added to the denominator.
    """

    _algorithm_class = algorithms.Ftrl

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        learning_rate_power: Scalar = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: Scalar = 0.0,
        l2_regularization_strength: Scalar = 0.0,
        l2_shrinkage_regularization_strength: Scalar = 0.0,
        beta: Scalar = 0.0,
        weight_decay: Scalar | None = None,
        clipnorm: Scalar | None = None,
        clipvalue: Scalar | None = None,
        global_clipnorm: Scalar | None = None,
        use_ema: bool = False,
        ema_momentum: Scalar = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: Scalar | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        lazy_weight_decay: bool = False,
        regularizers: Sequence[RegularizerConfig] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())


@register_class
@_document_common_arguments
class Adadelta(Keras3Optimizer):
    """`keras.optimizers.Adadelta`. A row's averages decay only in steps that have it in `indices`.

    >>> table, optimizer = tf.Variable([1.0, 1.0]), tso.optimizers.Adadelta(1.0, 0.5, 1.0)
    >>> optimizer.apply([tf.IndexedSlices(tf.constant([4.0]), tf.constant([1]))], [table])
    >>> table.numpy().astype(float).round(3).tolist()
    [1.0, -0.333]

    Args:
        learning_rate: A number, a schedule or a callable.
        rho: The decay rate of both averages, in [0, 1].
        epsilon: A small constant that keeps the denominator positive.
    """

    _algorithm_class = algorithms.Adadelta

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        rho: Scalar = 0.95,
        epsilon: Scalar = 1e-7,
        weight_decay: Scalar | None = None,
        clipnorm: Scalar | None = None,
        clipvalue: Scalar | None = None,
        global_clipnorm: Scalar | None = None,
        use_ema: bool = False,
        ema_momentum: Scalar = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: Scalar | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        lazy_weight_decay: bool = False,
        regularizers: Sequence[RegularizerConfig] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())


@register_class
@_document_common_arguments
class Adam(Keras3Optimizer):
    """`keras.optimizers.Adam` on the summed gradient, in one pass over each variable and its slots.

    It is not lazy: the moments of a row outside `indices` decay, and its momentum still moves it.
    A step therefore takes time in proportion to the table. That of `LazyAdam` does not.

    >>> table, optimizer = tf.Variable([1.0, 1.0]), tso.optimizers.Adam(0.25)
    >>> for row in (0, 1):
    ...     optimizer.apply([tf.IndexedSlices(tf.constant([4.0]), tf.constant([row]))], [table])
    >>> table.numpy().astype(float).round(3).tolist()
    [0.582, 0.814]

    Args:
        learning_rate: A number, a schedule or a callable.
        beta_1: The decay rate of the first moment, in [0, 1).
        beta_2: The decay rate of the second moment, in [0, 1).
        epsilon: A small constant that keeps the denominator positive.
        amsgrad: Whether to divide by the maximum of all second moments so far.
    """

    _algorithm_class = algorithms.Adam

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: Scalar = 0.9,
        beta_2: Scalar = 0.999,
        epsilon: Scalar = 1e-7,
        amsgrad: bool = False,
        weight_decay: Scalar | None = None,
        clipnorm: Scalar | None = None,
        clipvalue: Scalar | None = None,
        global_clipnorm: Scalar | None = None,
        use_ema: bool = False,
        ema_momentum: Scalar = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: Scalar | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        regularizers: Sequence[RegularizerConfig] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())


@register_class
@_document_common_arguments
class AdamW(Keras3Optimizer):
    """`keras.optimizers.AdamW`: `Adam` with a required `weight_decay`, applied in the same pass.

    >>> table, optimizer = tf.Variable([1.0, 1.0]), tso.optimizers.AdamW(0.25, weight_decay=0.5)
    >>> optimizer.apply([tf.IndexedSlices(tf.constant([4.0]), tf.constant([1]))], [table])
    >>> table.numpy().astype(float).round(3).tolist()
    [0.875, 0.625]

    Args:
        learning_rate: A number, a schedule or a callable.
        beta_1: The decay rate of the first moment, in [0, 1).
        beta_2: The decay rate of the second moment, in [0, 1).
        epsilon: A small constant that keeps the denominator positive.
        amsgrad: Whether to divide by the maximum of all second moments so far.
    """

    _algorithm_class = algorithms.Adam

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        weight_decay: Scalar = 0.004,
        beta_1: Scalar = 0.9,
        beta_2: Scalar = 0.999,
        epsilon: Scalar = 1e-7,
        amsgrad: bool = False,
        clipnorm: Scalar | None = None,
        clipvalue: Scalar | None = None,
        global_clipnorm: Scalar | None = None,
        use_ema: bool = False,
        ema_momentum: Scalar = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: Scalar | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        regularizers: Sequence[RegularizerConfig] = (),
        **kwargs: Any,
    ) -> None:
        validate_range("weight_decay", weight_decay)  # Unlike in Adam, None is invalid.
        super().__init__(locals())


@register_class
@_document_common_arguments
class LazyAdam(Keras3Optimizer):
    """`Adam`, but it updates only the rows in `indices`, and their moments.

    >>> table, optimizer = tf.Variable([1.0, 1.0]), tso.optimizers.LazyAdam(0.25)
    >>> optimizer.apply([tf.IndexedSlices(tf.constant([4.0]), tf.constant([1]))], [table])
    >>> table.numpy().astype(float).round(3).tolist()
    [1.0, 0.75]

    Args:
        learning_rate: A number, a schedule or a callable.
        beta_1: The decay rate of the first moment, in [0, 1).
        beta_2: The decay rate of the second moment, in [0, 1).
        epsilon: A small constant that keeps the denominator positive.
        amsgrad: Whether to divide by the maximum of all second moments so far.
        per_row_steps: Whether the step t in the bias correction is the row's update count instead
            of the global step, so that a row that first occurs late has a normal first step.
        beta_1_decay: The first moment decays at the rate `beta_1 * beta_1_decay ** (t - 1)`. The
            bias correction remains `1 - beta_1 ** t`.
    """

    _algorithm_class = algorithms.LazyAdam

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: Scalar = 0.9,
        beta_2: Scalar = 0.999,
        epsilon: Scalar = 1e-7,
        amsgrad: bool = False,
        weight_decay: Scalar | None = None,
        clipnorm: Scalar | None = None,
        clipvalue: Scalar | None = None,
        global_clipnorm: Scalar | None = None,
        use_ema: bool = False,
        ema_momentum: Scalar = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: Scalar | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        per_row_steps: bool = False,
        beta_1_decay: Scalar = 1.0,
        lazy_weight_decay: bool = False,
        regularizers: Sequence[RegularizerConfig] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())


@register_class
@_document_common_arguments
class Adafactor(Keras3Optimizer):
    """`keras.optimizers.Adafactor`, with n + m slot elements for an n x m matrix.

    Unlike in Keras, `relative_step=False` removes the limit of 1 / sqrt(t) on the learning rate,
    and a gradient with a zero row and a zero column gives no NaN. Each step reads every row.

    >>> matrix, optimizer = tf.Variable(tf.ones([300, 200])), tso.optimizers.Adafactor(0.25)
    >>> optimizer.apply([tf.ones([300, 200])], [matrix])
    >>> round(float(matrix[0, 0]), 3), [v.numpy().size for v in optimizer.variables[2:]]
    (0.75, [300, 200, 0])

    Args:
        learning_rate: A number, a schedule or a callable.
        beta_2_decay: At step t, the decay rate of the second moment is `1 - t ** beta_2_decay`.
        epsilon_1: A small constant that is added to each squared gradient.
        epsilon_2: The minimum of the root mean square in `scale_parameter`.
        clip_threshold: The maximum root mean square of an update, before the learning rate.
        relative_step: Whether to limit the learning rate to 1 / sqrt(t).
        beta_1: The decay rate of a first moment of the variable's size, or None for no such slot.
        scale_parameter: Whether to multiply the learning rate by the variable's root mean square.
        warmup_init: Whether to use min(1e-6 * t, 1 / sqrt(t)) instead of `learning_rate`. It
            requires `relative_step`.
    """

    _algorithm_class = algorithms.Adafactor

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_2_decay: Scalar = -0.8,
        epsilon_1: Scalar = 1e-30,
        epsilon_2: Scalar = 1e-3,
        clip_threshold: Scalar = 1.0,
        relative_step: bool = True,
        weight_decay: Scalar | None = None,
        clipnorm: Scalar | None = None,
        clipvalue: Scalar | None = None,
        global_clipnorm: Scalar | None = None,
        use_ema: bool = False,
        ema_momentum: Scalar = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: Scalar | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        beta_1: Scalar | None = None,
        scale_parameter: bool = True,
        warmup_init: bool = False,
        lazy_weight_decay: bool = False,
        regularizers: Sequence[RegularizerConfig] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())

    def _load_variable(self, variable: Variable, value: TensorLike) -> None:
        """Skips the unused slots, for which a file from Keras's Adafactor has values."""
        if tuple(variable.shape) != algorithms.UNUSED_SLOT_SHAPE:
            super()._load_variable(variable, value)
