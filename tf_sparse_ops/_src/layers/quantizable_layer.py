"""The base class of layers whose tables can be quantized to int8 or int4."""

import contextlib
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.framework_internals import keras_internals
from tf_sparse_ops._src.common.quantized_tables import QUANTIZATION_BITS, RowFormat
from tf_sparse_ops._src.common.table_variable import TableVariable
from tf_sparse_ops._src.common.variables import unwrap_variable
from tf_sparse_ops._src.dynamic.quantized_variables import QuantizedVariable
from tf_sparse_ops._src.embedding.quantization import quantize_rows
from tf_sparse_ops._src.layers import large_variables
from tf_sparse_ops._src.layers.base import (
    ConstraintLike,
    LookupLayer,
    RegularizerLike,
    is_builtin_class,
    wrap_regularizer,
)
from tf_sparse_ops._src.layers.large_variables import InitializerLike


class QuantizableLayer(LookupLayer):
    """A subclass creates its tables with `add_fixed_table`, and reads them with `unwrap_table`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Forwards all arguments to `LookupLayer`."""
        super().__init__(*args, **kwargs)
        self._check_quantization_mode(self.quantization_mode)

    def get_fixed_table_attributes(self) -> Sequence[str]:
        """Returns the names of the attributes that hold the fixed tables."""
        return []

    def add_fixed_table(
        self,
        name: str,
        shape: tuple[int, int],
        initializer: InitializerLike | None,
        regularizer: RegularizerLike = None,
        constraint: ConstraintLike = None,
        autocast: bool = True,
    ) -> TableVariable:
        """Like `add_weight`. Under a quantized policy the table is zero until a file is loaded."""
        row_count, width = shape
        row_format = self._prepare_row_format(width)
        if row_format is not None:
            quantized_table = QuantizedVariable("zeros", row_count, row_format, name)
            self._track_table(quantized_table)
            return quantized_table
        # `add_weight` cannot create a subclass of `keras.Variable`.
        initializer = large_variables.wrap_initializer(initializer or "glorot_uniform", shape)
        with keras.name_scope(self.name, caller=self):
            table = TableVariable(
                initializer, shape, self.variable_dtype, autocast=autocast, name=name
            )
        table.regularizer = wrap_regularizer(regularizer)
        table.constraint = keras.constraints.get(constraint)
        self._track_variable(table)
        return table

    def quantize(
        self,
        mode: str | None = None,
        type_check: bool = True,
        config: keras.quantizers.QuantizationConfig | None = None,
    ) -> None:
        """Replaces the tables with frozen int8 or int4 tables. On an error, no table is replaced.

        >>> layer = tso.layers.EmbeddingBag(1000, 64)
        >>> layer.build()
        >>> layer.quantize("int4")
        >>> layer.embeddings.dtype, tuple(layer.embeddings.shape)
        ('uint8', (1000, 36))

        Args:
            mode: "int8" or "int4".
            type_check: If true, reject a subclass, whose code may read the floating-point table.
            config: An alternative to `mode`. Its block size is ignored: each row has one scale.

        Raises:
            ValueError: If the mode is missing or conflicts with `config`, the layer is not built
                or is already quantized, or a row has values that the format cannot represent.
            NotImplementedError: For another mode, a `weight_quantizer`, a layer with LoRA, or a
                subclass with `type_check=True`. `model.quantize` then skips the layer and warns.
        """
        mode = _resolve_mode(mode, config)
        self._check_quantization_mode(mode)
        if (weight_quantizer := getattr(config, "weight_quantizer", None)) is not None:
            raise NotImplementedError(
                f"Layer '{self.name}' cannot be quantized with a custom quantizer: "
                f"config.weight_quantizer must be None; got {weight_quantizer!r}."
            )
        if type_check and not is_builtin_class(type(self)):
            raise NotImplementedError(
                f"Layer '{self.name}' is an instance of the subclass {type(self).__name__}, which "
                "can only be quantized with type_check=False."
            )
        if not self.built:
            raise ValueError(f"Layer '{self.name}' must be built before quantize() is called.")
        if self.quantization_mode:
            raise ValueError(
                f"Layer '{self.name}' is already quantized to '{self.quantization_mode}'; "
                f"got mode='{mode}'."
            )
        self.dtype_policy = f"{mode}_from_{self._resolve_policy(self.dtype_policy).name}"

    @keras.layers.Layer.dtype_policy.setter
    def dtype_policy(self, value: str | keras.DTypePolicy) -> None:
        mode = self._resolve_policy(keras.dtype_policies.get(value)).quantization_mode
        self._check_quantization_mode(mode)
        if self.built and mode != self.quantization_mode:
            self._change_quantization_mode(mode)
        keras.layers.Layer.dtype_policy.fset(self, value)

    def quantized_call(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def _resolve_policy(self, policy: keras.DTypePolicy) -> keras.DTypePolicy:
        """Returns this layer's entry if `policy` is a `DTypePolicyMap`, and otherwise `policy`."""
        is_map = isinstance(policy, keras.dtype_policies.DTypePolicyMap)
        return policy[self.path] if is_map and self.path else policy

    def _check_quantization_mode(self, mode: str | None) -> None:
        """Raises `NotImplementedError`, on which `model.quantize` skips a layer with a warning."""
        if mode not in (None, *QUANTIZATION_BITS):
            raise NotImplementedError(
                f"Layer '{self.name}' cannot be quantized with mode='{mode}'; the supported modes "
                f"are {list(QUANTIZATION_BITS)}."
            )

    def _change_quantization_mode(self, mode: str | None) -> None:
        """Converts the built tables before the policy changes. On an error, they are unchanged."""
        if self.quantization_mode:
            raise ValueError(
                f"Layer '{self.name}' is quantized to '{self.quantization_mode}', which is "
                f"irreversible; got a dtype_policy with quantization_mode={mode!r}."
            )
        if self.lora_enabled:
            raise NotImplementedError(f"Layer '{self.name}' has LoRA, so it cannot be quantized.")
        self._replace_tables(self._quantize_tables(mode))
        self._is_quantized = True

    def _quantize_tables(self, mode: str | None) -> dict[str, keras.Variable]:
        """Returns the new variable for each attribute whose table is quantized in `mode`."""
        replacements = {}
        for attribute in self.get_fixed_table_attributes():
            table = getattr(self, attribute)
            row_count, width = table.shape
            row_format = self._select_row_format(mode, width)
            if row_format is None:
                continue
            rows = quantize_table_rows(unwrap_variable(table), row_format, table.path)
            with get_strategy_scope(table):
                replacements[attribute] = QuantizedVariable(rows, row_count, row_format, table.name)
        return replacements

    def _replace_tables(self, replacements: dict[str, keras.Variable]) -> None:
        """Sets each attribute to its new variable, which inherits the path and weight position."""
        replacements_by_id = {
            id(getattr(self, attribute)): table for attribute, table in replacements.items()
        }
        self._tracker.unlock()
        for variable in list(self._trainable_variables):
            self._tracker.untrack(variable)
            self._track_table(replacements_by_id.get(id(variable), variable))
        self._tracker.lock()
        for attribute, table in replacements.items():
            keras_internals.set_variable_path(table, getattr(self, attribute).path)
            setattr(self, attribute, table)

    def _track_table(self, table: keras.Variable) -> None:
        """Lists even a quantized table as trainable, so that `weights` has one order for both."""
        self._tracker.add_to_store("trainable_variables", table)

    def _prepare_row_format(self, width: int) -> RowFormat | None:
        """Returns the format of a new table, and tells Keras whether the layer is quantized."""
        self._is_quantized = self.quantization_mode is not None
        return self._select_row_format(self.quantization_mode, width)

    def _select_row_format(self, mode: str | None, width: int) -> RowFormat | None:
        """Returns None if `mode` is None, or if quantization would not make a row smaller."""
        if mode is None:
            return None
        self._check_quantization_mode(mode)
        row_format = RowFormat(QUANTIZATION_BITS[mode], width)
        float_row_bytes = width * tf.as_dtype(self.dtype).size
        return row_format if row_format.row_bytes < float_row_bytes else None

    # The next three overrides disable Keras's own quantized formats, and LoRA on top of them.
    def _quantization_geometry(self) -> None:
        return None

    def _quantized_weight(self) -> None:
        return None

    def _check_lora_supported(self, mode: str | None) -> None:
        if mode is not None:
            raise NotImplementedError(
                f"Layer '{self.name}' is quantized to '{mode}', so it does not support LoRA."
            )


def quantize_table_rows(
    rows: tf.Variable | tf.Tensor, row_format: RowFormat, variable_path: str
) -> tf.Tensor:
    """Like `quantize_rows`, but raises a `ValueError` that includes `variable_path`."""
    try:
        return quantize_rows(rows, row_format.bits)
    except tf.errors.InvalidArgumentError as error:
        raise ValueError(
            f"Variable '{variable_path}' cannot be quantized: {error.message}"
        ) from None


def get_strategy_scope(variable: keras.Variable) -> contextlib.AbstractContextManager:
    """Returns a scope in which new variables have the distribution strategy of `variable`."""
    strategy = getattr(unwrap_variable(variable), "distribute_strategy", None)
    if strategy is None or tf.distribute.has_strategy():
        return contextlib.nullcontext()
    return strategy.scope()


def _resolve_mode(mode: str | None, config: keras.quantizers.QuantizationConfig | None) -> str:
    if config is not None:
        if mode not in (None, config.mode):
            raise ValueError(f"mode='{mode}' must equal config.mode='{config.mode}'.")
        mode = config.mode
    if mode is None:
        raise ValueError(f"mode or config.mode must be set; got mode=None, config={config!r}.")
    return mode
