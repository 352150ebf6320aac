"""Converts the ids and weights of a feature, dense, ragged or sparse, to a flat list of bags."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import ml_dtypes
import tensorflow as tf

from tf_sparse_ops._src.common.assertions import assert_all
from tf_sparse_ops._src.common.dtypes import TensorLike, cast
from tf_sparse_ops._src.common.sparse_tensors import flatten_leading_axes, restore_leading_axes

FeatureTensor: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor
PooledTensor: TypeAlias = tf.Tensor | tf.RaggedTensor
ShapeRestorer: TypeAlias = Callable[[PooledTensor], PooledTensor]

INTEGER_INPUT_HINT = (
    "Keras casts ids to float32 unless the model starts with Input(..., dtype='int64')"
)
# The values of `Bags.layout`. The index of each is the length of its `Bags.partition`.
LAYOUTS = ("dense", "ragged", "sparse")
_RESHAPING_OPS = ("Identity", "Reshape", "Squeeze", "ExpandDims")


@dataclasses.dataclass(frozen=True)
class PoolingOptions:
    """The validated arguments of `tso.embedding_bag` that control how bags are pooled."""

    combiner: str | None = "sum"
    padding_id: int | None = None
    out_of_range: str = "error"

    def __post_init__(self) -> None:
        if self.combiner not in ("sum", "mean", "sqrtn", "max", None):
            raise ValueError(
                f"combiner must be 'sum', 'mean', 'sqrtn', 'max' or None; got {self.combiner!r}."
            )
        if not isinstance(self.padding_id, numbers.Integral | None):
            raise ValueError(f"padding_id must be an integer or None; got {self.padding_id!r}.")
        if self.out_of_range not in ("error", "skip"):
            raise ValueError(f"out_of_range must be 'error' or 'skip'; got {self.out_of_range!r}.")


class Bags(NamedTuple):
    """One feature, in the representation that cc/ops/bag_features.h describes.

    Attributes:
        name: The name of the feature in error messages.
        pooling: The pooling options.
        layout: "dense", "ragged" or "sparse".
        ids: A vector or, for the dense layout, also a matrix `[bag_count, bag_length]`.
        partition: The tensors that assign ids to bags: none for the dense layout, `(row_splits,)`
            for the ragged layout, and `(indices, dense_shape)` for the sparse layout.
        weights: A tensor with the shape of `ids`, or None.
        table_index: The index of the feature's table among the tables of a call.
        shape_restorers: The functions that convert the pooled matrix `[bag_count, width]` to the
            output shape, innermost axis first.
    """

    name: str
    pooling: PoolingOptions
    layout: str
    ids: tf.Tensor
    partition: tuple[tf.Tensor, ...]
    weights: tf.Tensor | None
    table_index: int = 0
    shape_restorers: tuple[ShapeRestorer, ...] = ()

    def restore_shape(self, pooled: tf.Tensor) -> PooledTensor:
        """Converts the matrix `[bag_count, width]` to the output shape."""
        for restorer in self.shape_restorers:
            pooled = restorer(pooled)
        return pooled

    def add_shape_restorer(self, restorer: ShapeRestorer) -> "Bags":
        """Returns a copy whose `restore_shape` applies `restorer` last."""
        return self._replace(shape_restorers=(*self.shape_restorers, restorer))


def make_single_id_bags(bags: Bags) -> Bags:
    """Returns the unweighted feature whose result has the row of each id of `bags`, or zeros."""
    pooling = dataclasses.replace(bags.pooling, combiner="sum")
    ids = bags.ids if bags.ids.shape.rank == 1 else tf.reshape(bags.ids, [-1])
    return Bags(bags.name, pooling, "dense", ids, (), None, bags.table_index)


def get_exact_id_limit(dtype: tf.DType) -> int:
    """Returns the bound below which a floating-point id cannot be the rounding of another id."""
    return 2 ** (ml_dtypes.finfo(dtype.as_numpy_dtype).nmant + 1)


def flatten_feature(
    name: str,
    ids: TensorLike,
    weights: TensorLike | None,
    pooling: PoolingOptions,
    dtype: tf.DType,
    is_keyed: bool = False,
) -> Bags:
    """Validates the inputs of a feature and flattens them.

    Args:
        name: The name of the feature in error messages.
        ids: As in `tso.embedding_bag`.
        weights: As in `tso.embedding_bag`.
        pooling: The pooling options.
        dtype: The accumulation dtype of the table, to which `weights` is cast.
        is_keyed: Whether `ids` holds the keys of a dynamic table.

    Returns:
        The bags, with a `table` index of 0.

    Raises:
        TypeError: If `ids` has an unsupported dtype.
        ValueError: If the rank of `ids` is unknown, or `weights` does not match `ids` or is given
            with the combiner "max".
    """
    ids = convert_ids(name, ids, is_keyed)
    if is_keyed or pooling.out_of_range == "error":
        ids = _assert_cast_is_exact(name, ids)
    if weights is not None:
        if pooling.combiner == "max":
            raise ValueError(
                f"feature '{name}': weights must be None with combiner='max'. To exclude ids from "
                "the maximum, set padding_id."
            )
        if not isinstance(weights, tf.RaggedTensor | tf.SparseTensor):
            weights = tf.convert_to_tensor(weights, dtype_hint=dtype)
        _check_weights_match_ids(name, ids, weights)
        weights = cast(weights, dtype)
    return _FeatureFlattener(name, pooling).flatten_tensor(ids, weights)


def convert_ids(name: str, ids: TensorLike, is_keyed: bool) -> FeatureTensor:
    """Returns `ids` as a tensor of int32 or int64. If `is_keyed`, strings are also accepted."""
    if not isinstance(ids, tf.RaggedTensor | tf.SparseTensor):
        ids = tf.convert_to_tensor(ids, dtype_hint=tf.int64)
    if ids.shape.rank is None:
        raise ValueError(f"feature '{name}': the rank of ids must be known; got shape {ids.shape}.")
    if ids.dtype in (tf.int32, tf.int64) or (is_keyed and ids.dtype == tf.string):
        return ids
    return _cast_ids_to_int64(name, ids, is_keyed)


def restore_row_partition(ids: tf.RaggedTensor, pooled: PooledTensor) -> PooledTensor:
    """Applies the outer row partition of `ids`. Returns a dense tensor if no axis is ragged."""
    if ids.uniform_row_length is None or isinstance(pooled, tf.RaggedTensor):
        return ids.with_values(pooled)
    leading_shape = tf.cast(tf.stack([ids.nrows(), ids.uniform_row_length]), tf.int64)
    result = tf.reshape(pooled, tf.concat([leading_shape, tf.shape(pooled, tf.int64)[1:]], 0))
    result.set_shape(ids.shape[:2] + pooled.shape[1:])
    return result


def _cast_ids_to_int64(name: str, ids: FeatureTensor, is_keyed: bool) -> FeatureTensor:
    """Maps an id that int64 cannot represent to `int64.max`, so it cannot wrap to `padding_id`."""
    if isinstance(ids, tf.RaggedTensor | tf.SparseTensor):
        return ids.with_values(_cast_ids_to_int64(name, ids.values, is_keyed))
    if not (ids.dtype.is_integer or ids.dtype.is_floating):
        raise TypeError(f"feature '{name}': ids must be integers; got dtype {ids.dtype.name}.")
    int64_ids = tf.cast(ids, tf.int64)
    if ids.dtype.is_floating:  # Keras rebuilds and exports a subclassed model with such ids.
        limit = get_exact_id_limit(ids.dtype)
        is_exact = tf.equal(ids, tf.floor(ids)) & (tf.abs(ids) < float(limit))
        expectation = (
            f"of dtype {ids.dtype.name} must be whole numbers below {limit:,} "
            f"({INTEGER_INPUT_HINT})"
        )
        is_exact = assert_all(is_exact, f"feature '{name}': ids", ids, expectation)
    elif ids.dtype == tf.uint64 and not is_keyed:  # A uint64 key keeps its bit pattern.
        is_exact = int64_ids >= 0
    else:
        return int64_ids
    return tf.where(is_exact, int64_ids, tf.constant(tf.int64.max))


def _assert_cast_is_exact(name: str, ids: FeatureTensor) -> FeatureTensor:
    """Returns `ids`. If the graph casts them from float32, asserts that none can have been rounded.

    `fit` casts float64 arrays to float32, and an integer `Input` then casts them to integers.
    """
    source = ids
    while tf.is_symbolic_tensor(source) and source.op.type in _RESHAPING_OPS:
        source = source.op.inputs[0]
    if not (tf.is_symbolic_tensor(source) and source.op.type == "Cast"):
        return ids
    (float_ids,) = source.op.inputs
    if float_ids.dtype != tf.float32:
        return ids
    limit = get_exact_id_limit(float_ids.dtype)
    is_exact = assert_all(
        tf.abs(float_ids) < float(limit),
        f"feature '{name}': ids",
        float_ids,
        f"that were cast from float32 must be below {limit:,} (pass an integer array)",
    )
    with tf.control_dependencies([is_exact]):
        return tf.identity(ids)


def _check_weights_match_ids(name: str, ids: FeatureTensor, weights: FeatureTensor) -> None:
    ids_type = _describe_tensor_type(ids)
    weights_type = _describe_tensor_type(weights)
    if ids_type != weights_type or not ids.shape.is_compatible_with(weights.shape):
        raise ValueError(
            f"feature '{name}': weights must match ids, a {ids_type} of shape {ids.shape}; got a "
            f"{weights_type} of shape {weights.shape}."
        )


def _describe_tensor_type(tensor: FeatureTensor) -> str:
    if isinstance(tensor, tf.RaggedTensor):
        return f"RaggedTensor (ragged_rank={tensor.ragged_rank})"
    return "SparseTensor" if isinstance(tensor, tf.SparseTensor) else "dense tensor"


class _FeatureFlattener(NamedTuple):
    """Merges the leading axes of one feature's ids and weights, and records how to restore them."""

    name: str
    pooling: PoolingOptions

    def flatten_tensor(self, ids: FeatureTensor, weights: FeatureTensor | None) -> Bags:
        if isinstance(ids, tf.SparseTensor):
            return self._flatten_sparse(ids, weights)
        if isinstance(ids, tf.RaggedTensor):
            return self._flatten_ragged(ids, weights)
        return self._flatten_dense(ids, weights)

    def _flatten_dense(self, ids: tf.Tensor, weights: tf.Tensor | None) -> Bags:
        has_combiner = self.pooling.combiner is not None
        if ids.shape.rank == 1 or (ids.shape.rank == 2 and has_combiner):
            return Bags(self.name, self.pooling, "dense", ids, (), weights)
        if weights is not None:
            weights = self._assert_same_structure(
                weights, tf.shape(weights), tf.shape(ids), "shape"
            )
        if not has_combiner and ids.shape.rank > 1 and all(ids.shape.as_list()[1:]):
            return self._flatten_static_inner_axes(ids, weights)
        if not has_combiner or ids.shape.rank == 0:
            ids = ids[..., None]  # Each id is a separate bag.
        shape = tf.shape(ids, tf.int64)
        matrix_shape = [tf.reduce_prod(shape[:-1]), shape[-1]]
        if weights is not None:
            weights = tf.reshape(weights, matrix_shape)
        bags = Bags(self.name, self.pooling, "dense", tf.reshape(ids, matrix_shape), (), weights)
        return bags.add_shape_restorer(lambda pooled: restore_leading_axes(pooled, ids))

    def _flatten_static_inner_axes(self, ids: tf.Tensor, weights: tf.Tensor | None) -> Bags:
        """Handles `combiner=None` with two reshapes, so that an export computes no shapes."""

        def restore_axes(rows: tf.Tensor) -> tf.Tensor:
            width = rows.shape.as_list()[1]
            if not width:
                return restore_leading_axes(rows, ids[..., None])
            return tf.reshape(rows, [-1, *ids.shape.as_list()[1:], width])

        if weights is not None:
            weights = tf.reshape(weights, [-1])
        bags = Bags(self.name, self.pooling, "dense", tf.reshape(ids, [-1]), (), weights)
        return bags.add_shape_restorer(restore_axes)

    def _flatten_ragged(self, ids: tf.RaggedTensor, weights: tf.RaggedTensor | None) -> Bags:
        has_combiner = self.pooling.combiner is not None
        rows_are_bags = ids.shape.rank == 2 and has_combiner
        weight_values = None if weights is None else weights.values
        if rows_are_bags:
            partition = (ids.row_splits,)
            bags = Bags(self.name, self.pooling, "ragged", ids.values, partition, weight_values)
        else:
            bags = self.flatten_tensor(ids.values, weight_values)
        if weights is not None:
            checked_weights = self._assert_same_structure(
                bags.weights, weights.row_splits, ids.row_splits, "row_splits"
            )
            bags = bags._replace(weights=checked_weights)
        if rows_are_bags:
            return bags
        if has_combiner:
            return bags.add_shape_restorer(lambda pooled: restore_row_partition(ids, pooled))
        return bags.add_shape_restorer(ids.with_values)

    def _flatten_sparse(self, ids: tf.SparseTensor, weights: tf.SparseTensor | None) -> Bags:
        weight_values = None
        if weights is not None:
            weight_values = self._assert_same_structure(
                weights.values, weights.indices, ids.indices, "indices"
            )
        if self.pooling.combiner is None or ids.shape.rank == 1:
            ids = tf.sparse.expand_dims(ids, -1)  # Each element is a separate bag.
        matrix = flatten_leading_axes(ids, f"feature '{self.name}'")
        partition = (matrix.indices, matrix.dense_shape)
        bags = Bags(self.name, self.pooling, "sparse", ids.values, partition, weight_values)
        if matrix is ids:
            return bags
        return bags.add_shape_restorer(lambda pooled: restore_leading_axes(pooled, ids))

    def _assert_same_structure(
        self, weights: tf.Tensor, actual: tf.Tensor, expected: tf.Tensor, component_name: str
    ) -> tf.Tensor:
        """Returns `weights` after asserting that a component of theirs equals that of the ids.

        Args:
            weights: The tensor that is to depend on the assertion.
            actual: The shape, row splits or indices of the weights.
            expected: The same component of the ids.
            component_name: The name of that component in the error message.
        """
        if actual is expected:
            return weights
        actual = tf.reshape(cast(actual, tf.int64), [-1])
        expected = tf.reshape(cast(expected, tf.int64), [-1])
        actual_size, expected_size = tf.size(actual), tf.size(expected)
        common_size = tf.minimum(actual_size, expected_size)
        elements_match = tf.equal(actual[:common_size], expected[:common_size])
        sizes_match = tf.equal(actual_size, expected_size)
        is_equal = assert_all(
            tf.concat([elements_match, [sizes_match]], 0),
            f"feature '{self.name}': weights",
            actual,
            f"must have the {component_name} of ids",
        )
        with tf.control_dependencies([is_equal]):
            return tf.identity(weights)
