"""The public optimizers for Keras 2.

A constructor only declares the signature: it passes its arguments to the base class by name.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tf_keras

from tf_sparse_ops._src.optimizers import algorithms
from tf_sparse_ops._src.optimizers.keras2 import legacy_formats
from tf_sparse_ops._src.optimizers.keras2.optimizer import Keras2Optimizer, LearningRate
from tf_sparse_ops._src.optimizers.regularization import RegularizerConfig
from tf_sparse_ops._src.optimizers.validation import Scalar, is_enabled, validate_range

_register_class = tf_keras.saving.register_keras_serializable("tf_sparse_ops")


@_register_class
class SGD(Keras2Optimizer):
    """`tso.optimizers.SGD` for Keras 2. That class documents the arguments."""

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
        jit_compile: bool = True,
        name: str | None = None,
        *,
        lazy_weight_decay: bool = False,
        regularizers: Sequence[RegularizerConfig] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())

    def load_own_variables(self, store: legacy_formats.Store) -> None:
        if not is_enabled(self.momentum):
            variable_count = len(self._variable_slots)
            store = legacy_formats.drop_unused_momentums(store, variable_count, self.use_ema)
        super().load_own_variables(store)


@_register_class
class Adagrad(Keras2Optimizer):
    """`tso.optimizers.Adagrad` for Keras 2. That class documents the arguments."""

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
        jit_compile: bool = True,
        name: str | None = None,
        *,
        lazy_weight_decay: bool = False,
        regularizers: Sequence[RegularizerConfig] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())


@_register_class
class RowwiseAdagrad(Adagrad):
    """`tso.optimizers.RowwiseAdagrad` for Keras 2. That class documents the arguments."""

    _algorithm_class = algorithms.RowwiseAdagrad


@_register_class
class ProximalAdagrad(Keras2Optimizer):
    """`tso.optimizers.ProximalAdagrad` for Keras 2. That class documents the arguments."""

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
        jit_compile: bool = True,
        name: str | None = None,
        *,
        lazy_weight_decay: bool = False,
        regularizers: Sequence[RegularizerConfig] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())


@_register_class
class Ftrl(Keras2Optimizer):
    """`tso.optimizers.Ftrl` for Keras 2. That class documents the arguments."""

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
        jit_compile: bool = True,
        name: str | None = None,
        *,
        lazy_weight_decay: bool = False,
        regularizers: Sequence[RegularizerConfig] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())


@_register_class
class Adadelta(Keras2Optimizer):
    """`tso.optimizers.Adadelta` for Keras 2. That class documents the arguments."""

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
        jit_compile: bool = True,
        name: str | None = None,
        *,
        lazy_weight_decay: bool = False,
        regularizers: Sequence[RegularizerConfig] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())


@_register_class
class Adam(Keras2Optimizer):
    """`tso.optimizers.Adam` for Keras 2. That class documents the arguments.

    `adaptive_epsilon` is as in `tf_keras.optimizers.Adam`.
    """

    _algorithm_class = algorithms.Keras2Adam

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: Scalar = 0.9,
        beta_2: Scalar = 0.999,
        epsilon: Scalar = 1e-7,
        adaptive_epsilon: bool = False,
        amsgrad: bool = False,
        weight_decay: Scalar | None = None,
        clipnorm: Scalar | None = None,
        clipvalue: Scalar | None = None,
        global_clipnorm: Scalar | None = None,
        use_ema: bool = False,
        ema_momentum: Scalar = 0.99,
        ema_overwrite_frequency: int | None = None,
        jit_compile: bool = True,
        name: str | None = None,
        *,
        regularizers: Sequence[RegularizerConfig] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())


@_register_class
class AdamW(Keras2Optimizer):
    """`tso.optimizers.AdamW` for Keras 2. That class documents the arguments."""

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
        jit_compile: bool = True,
        name: str | None = None,
        *,
        regularizers: Sequence[RegularizerConfig] = (),
        **kwargs: Any,
    ) -> None:
        validate_range("weight_decay", weight_decay)  # Unlike in Adam, None is invalid.
        super().__init__(locals())


@_register_class
class LazyAdam(Keras2Optimizer):
    """`tso.optimizers.LazyAdam` for Keras 2. That class documents the arguments.

    `adaptive_epsilon` is as in `tf_keras.optimizers.Adam`, and cannot be used with `per_row_steps`.
    """

    _algorithm_class = algorithms.Keras2LazyAdam

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: Scalar = 0.9,
        beta_2: Scalar = 0.999,
        epsilon: Scalar = 1e-7,
        adaptive_epsilon: bool = False,
        amsgrad: bool = False,
        weight_decay: Scalar | None = None,
        clipnorm: Scalar | None = None,
        clipvalue: Scalar | None = None,
        global_clipnorm: Scalar | None = None,
        use_ema: bool = False,
        ema_momentum: Scalar = 0.99,
        ema_overwrite_frequency: int | None = None,
        jit_compile: bool = True,
        name: str | None = None,
        *,
        per_row_steps: bool = False,
        beta_1_decay: Scalar = 1.0,
        lazy_weight_decay: bool = False,
        regularizers: Sequence[RegularizerConfig] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())


@_register_class
class Adafactor(Keras2Optimizer):
    """`tso.optimizers.Adafactor` for Keras 2. That class documents the arguments."""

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
        jit_compile: bool = True,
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

    def load_own_variables(self, store: legacy_formats.Store) -> None:
        if self.beta_1 is None:
            ranks = [len(state.variable.shape) for state in self._variable_slots.values()]
            store = legacy_formats.convert_adafactor_slots(store, ranks)
        super().load_own_variables(store)
