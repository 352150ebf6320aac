"""The base class of the layers, class registration, and the regularizer of a table."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.dispatch import has_accelerator, require_tensorflow_backend
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.variables import Variable, unwrap_variable
from tf_sparse_ops._src.layers import call_checks, large_variables
from tf_sparse_ops._src.layers.large_variables import WeightStore
from tf_sparse_ops._src.ops.penalty import compute_penalty
from tf_sparse_ops._src.ops.update_options import Penalty

ClassT = TypeVar("ClassT", bound=type)
RegularizerLike: TypeAlias = str | dict[str, Any] | Callable[..., tf.Tensor] | None
ConstraintLike: TypeAlias = str | dict[str, Any] | Callable[[tf.Tensor], tf.Tensor] | None

_builtin_classes: set[type] = set()
# The weight names of an `Embedding` or a `Dense` that has no LoRA and no weights of a subclass.
_STANDARD_WEIGHT_NAMES = (["embeddings"], ["kernel"], ["kernel", "bias"])


def register_class(cls: ClassT) -> ClassT:
    """Registers a public class of this package for Keras's serialization."""
    _builtin_classes.add(cls)
    return keras.saving.register_keras_serializable("tf_sparse_ops")(cls)


def is_builtin_class(cls: type) -> bool:
    """Returns False for a user's subclass of a class of this package."""
    return cls in _builtin_classes


class LookupLayer(keras.layers.Layer):
    """A layer that reads a few rows of a large table, and never casts or copies the whole table."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Forwards all arguments to the next base class: `Layer`, `Embedding` or `Dense`."""
        require_tensorflow_backend(type(self).__name__)
        super().__init__(*args, **kwargs)
        self.autocast = False
        self.supports_masking = True
        # With an accelerator, `compile` enables XLA unless a layer opts out. XLA cannot access a
        # table that is pinned to the CPU, and would recompile for each number of ids.
        self.supports_jit = not has_accelerator()

    @tf_internals.disable_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call_checks.check_not_in_keras2_model(self, [args, kwargs])
        return super().__call__(*args, **kwargs)

    def add_weight(
        self, *args: Any, regularizer: RegularizerLike = None, **kwargs: Any
    ) -> keras.Variable:
        if kwargs.get("initializer") and kwargs.get("shape"):
            kwargs["initializer"] = large_variables.wrap_initializer(
                kwargs["initializer"], kwargs["shape"]
            )
        return super().add_weight(*args, regularizer=wrap_regularizer(regularizer), **kwargs)

    def save_own_variables(self, store: WeightStore) -> None:
        if self._has_standard_weights():
            large_variables.save_variables(store, self.weights)
        elif self.quantization_mode:
            # `Embedding` and `Dense` would expect the variables of Keras's quantized formats.
            keras.layers.Layer.save_own_variables(self, store)
        else:
            super().save_own_variables(store)

    def load_own_variables(self, store: WeightStore) -> None:
        if self._has_standard_weights() and len(store.keys()) == len(self.weights):
            large_variables.load_variables(store, self.weights)
        elif self.quantization_mode:
            keras.layers.Layer.load_own_variables(self, store)
        else:
            super().load_own_variables(store)

    def _has_standard_weights(self) -> bool:
        """Returns False with LoRA, which Keras merges on saving, or with weights of a subclass."""
        return [variable.name for variable in self.weights] in _STANDARD_WEIGHT_NAMES


def check_floating_dtype(layer: keras.Layer) -> None:
    """Raises a `ValueError` unless the variable dtype of `layer` is a floating-point type."""
    if not tf.as_dtype(layer.variable_dtype).is_floating:
        raise ValueError(
            f"Layer '{layer.name}': dtype is the type of the table's rows and must be floating; "
            f"got dtype='{layer.variable_dtype}'. Pass the dtype of the ids to keras.Input."
        )


class FusedRegularizer(keras.regularizers.Regularizer):
    """Computes an L1, L2 or L1L2 penalty with one op. The layer's config keeps `original`."""

    def __init__(self, original: keras.regularizers.Regularizer) -> None:
        self.original = original

    @property
    def penalty(self) -> Penalty | None:
        return Penalty.from_regularizer(self.original)

    def __call__(self, x: Variable | tf.Tensor) -> tf.Tensor:
        return compute_penalty(unwrap_variable(x), Penalty(**self.get_config()))

    def get_config(self) -> dict[str, float]:
        return self.original.get_config()

    def __getattr__(self, name: str) -> Any:
        # `self.original` would recurse in an instance that `copy` has not initialized yet.
        return getattr(object.__getattribute__(self, "original"), name)


def wrap_regularizer(identifier: RegularizerLike) -> keras.regularizers.Regularizer | None:
    """Resolves `identifier`, and wraps an L1, L2 or L1L2 in a `FusedRegularizer`."""
    regularizer = keras.regularizers.get(identifier)
    if Penalty.from_regularizer(regularizer) is None:
        return regularizer
    return FusedRegularizer(regularizer)
