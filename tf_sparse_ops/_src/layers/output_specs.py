"""The symbolic outputs that the layers declare while a functional model is built."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.common.framework_internals import keras_internals
from tf_sparse_ops._src.embedding.features import (
    INTEGER_INPUT_HINT,
    PoolingOptions,
    get_exact_id_limit,
)

Shape: TypeAlias = tuple[int | None, ...]


class OutputSpecs:
    """Declares the output of each feature, and converts actual outputs to match the declaration."""

    def __init__(self) -> None:
        # By feature name and rank of ragged ids: whether every declared output was dense.
        self._is_declared_dense: dict[tuple[str, int], bool] = {}

    def declare_output(
        self,
        feature_name: str,
        ids: keras.KerasTensor,
        pooling: PoolingOptions,
        table_shape: tuple[int | None, int],
        dtype: str,
    ) -> keras.KerasTensor:
        """Returns the symbolic output for `ids`. For a dynamic table, `table_shape[0]` is None."""
        row_count, width = table_shape
        # Keras also builds layers from shapes alone, with float32 placeholders that no op produced.
        if keras_internals.get_producing_operation(ids) is not None:
            _check_id_dtype(feature_name, tf.as_dtype(ids.dtype), row_count)
        leading_shape = get_leading_shape(ids.shape, pooling)
        is_ragged = ids.ragged and (pooling.combiner is None or None in leading_shape[1:])
        if ids.ragged:
            key = (feature_name, ids.ndim)
            self._is_declared_dense[key] = self._is_declared_dense.get(key, True) and not is_ragged
        return keras.KerasTensor((*leading_shape, width), dtype, ragged=is_ragged)

    def conform_output(self, feature_name: str, ids: TensorLike, output: TensorLike) -> TensorLike:
        """Converts a ragged `output` to a dense tensor if it was declared dense.

        An axis that has a static size in the `Input` may still be ragged in the actual ids.
        """
        if not isinstance(output, tf.RaggedTensor):
            return output
        is_declared_dense = self._is_declared_dense.get((feature_name, ids.shape.rank))
        return output.to_tensor() if is_declared_dense else output


def get_leading_shape(ids_shape: Sequence[int | None], pooling: PoolingOptions) -> Shape:
    """Returns the shape of the pooled output without its last axis."""
    if pooling.combiner is None or len(ids_shape) < 2:
        return tuple(ids_shape)
    return tuple(ids_shape[:-1])


def concatenate_specs(specs_by_feature: Mapping[str, keras.KerasTensor]) -> keras.KerasTensor:
    """Returns the symbolic concatenation of the features' outputs along the last axis."""
    specs = list(specs_by_feature.values())
    if len({spec.ndim for spec in specs}) > 1:
        shapes = {name: spec.shape for name, spec in specs_by_feature.items()}
        raise ValueError(
            f"With concatenate=True, all features must have the same output rank; got the output "
            f"shapes {shapes}."
        )
    shape = (*specs[0].shape[:-1], sum(spec.shape[-1] for spec in specs))
    return keras.KerasTensor(shape, specs[0].dtype, ragged=any(spec.ragged for spec in specs))


def _check_id_dtype(feature_name: str, dtype: tf.DType, row_count: int | None) -> None:
    """Raises a `TypeError` unless `dtype` represents each id exactly. None is a dynamic table."""
    if dtype.is_integer:
        return
    if row_count is None:
        if dtype != tf.string:
            raise TypeError(
                f"feature '{feature_name}': keys must be integers or strings; got {dtype.name}. "
                f"{INTEGER_INPUT_HINT}."
            )
    elif not dtype.is_floating:
        raise TypeError(f"feature '{feature_name}': ids must be integers; got {dtype.name}.")
    elif row_count > get_exact_id_limit(dtype):
        raise TypeError(
            f"feature '{feature_name}': {dtype.name} cannot represent all ids of a table with "
            f"input_dim={row_count}. {INTEGER_INPUT_HINT}."
        )
