"""The `EmbeddingBagCollection` layer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike, get_accumulation_dtype
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.quantized_tables import unwrap_table
from tf_sparse_ops._src.dynamic.lookup import pool_dynamic_features
from tf_sparse_ops._src.dynamic.shard import check_padding_type, get_padding_key, get_shard_name
from tf_sparse_ops._src.dynamic.table import GrowingTable
from tf_sparse_ops._src.dynamic.table_spec import DynamicTable
from tf_sparse_ops._src.embedding.features import PooledTensor, PoolingOptions, flatten_feature
from tf_sparse_ops._src.layers import call_checks, legacy_formats, masks, serialization
from tf_sparse_ops._src.layers.base import check_floating_dtype, register_class
from tf_sparse_ops._src.layers.collection_specs import (
    Feature,
    Table,
    convert_table_spec,
    deserialize_specs,
    serialize_specs,
)
from tf_sparse_ops._src.layers.dynamic_table_layer import DynamicTableLayer
from tf_sparse_ops._src.layers.large_variables import WeightStore
from tf_sparse_ops._src.layers.output_specs import OutputSpecs, concatenate_specs
from tf_sparse_ops._src.layers.serialization import StoredTable

# Prefixes of keys in a weights file. Without one, a numeric name would be read as a position.
_FIXED_TABLE_KEY_PREFIX = "table:"
_DYNAMIC_TABLE_KEY_PREFIX = "dynamic:"
# Makes a variable's name end like that of an `Embedding`, so that the same patterns match it.
_VARIABLE_SUFFIX = "_embeddings"


class _Lookup(NamedTuple):
    """A `Feature` that is resolved against the tables of its collection."""

    feature_name: str
    table_name: str
    pooling: PoolingOptions


@register_class
class EmbeddingBagCollection(DynamicTableLayer):
    """Pools a dict of features from their tables, with one forward op and one backward op.

    Call it on a dict of ids and, optionally, a dict of weights for some of the features. Keys of
    the ids that are not feature names are ignored. Each feature is pooled as by
    `tso.embedding_bag`. With `feature_names`, a call pools only those features, so that several
    towers of a model can share the tables.

    >>> layer = tso.layers.EmbeddingBagCollection(
    ...     tables={"items": tso.layers.Table(1000, 8), "cities": tso.layers.Table(50, 4)},
    ...     features={
    ...         "candidate": tso.layers.Feature("items"),
    ...         "history": tso.layers.Feature("items", combiner="mean", padding_id=-1),
    ...         "city": tso.layers.Feature("cities"),
    ...     },
    ...     concatenate=True,
    ... )
    >>> ids = {"candidate": [7], "history": [[3, 9, -1]], "city": [2]}
    >>> layer({name: tf.constant(x) for name, x in ids.items()}).shape, layer.tables["items"].shape
    (TensorShape([1, 20]), TensorShape([1000, 8]))
    >>> layer({"candidate": tf.constant([7, 8])}, feature_names=["candidate"]).shape
    TensorShape([2, 8])

    Args:
        tables: A `Table` or a `DynamicTable` for each table name. A dict holds the arguments of a
            `Table` or, if it has `min_count`, `seed` or `shards`, of a `DynamicTable`.
        features: A `Feature`, or a dict of its arguments, for each feature name. Features may
            share a table.
        concatenate: If true, return one tensor, in the order of `features`, instead of a dict.
        **kwargs: The arguments of `keras.layers.Layer`. `dtype` applies to all tables.

    Raises:
        ValueError: If `features` is empty, a feature refers to an unknown table, or `dtype` is
            not a floating-point type.
    """

    def __init__(
        self,
        tables: Mapping[str, Table | DynamicTable | Mapping[str, Any]],
        features: Mapping[str, Feature | Mapping[str, Any]],
        concatenate: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_floating_dtype(self)
        table_specs = {name: convert_table_spec(name, table) for name, table in tables.items()}
        feature_specs = {
            name: feature if isinstance(feature, Feature) else Feature(**feature)
            for name, feature in features.items()
        }
        if not feature_specs:
            raise ValueError(f"features must not be empty; got features={features!r}.")
        # Bypasses Keras's attribute tracking, whose wrappers do not preserve the order of a dict.
        self.__dict__.update(
            _table_specs=table_specs,
            _initially_trainable={name: spec.trainable for name, spec in table_specs.items()},
            _feature_specs=feature_specs,
            _lookups={
                name: _resolve_feature(name, feature, table_specs)
                for name, feature in feature_specs.items()
            },
        )
        self.supports_jit &= not self.get_dynamic_specs()
        self.concatenate = concatenate
        self._variable_suffix = _VARIABLE_SUFFIX
        self._output_specs = OutputSpecs()

    def build(self, input_shape: object = None) -> None:
        if self.built:
            return
        table_names = list(self._table_specs)
        if legacy_formats.is_legacy_suffix(self._variable_suffix):
            table_names = legacy_formats.sort_table_names(self._initially_trainable)
        for name in table_names:
            spec = self._table_specs[name]
            if isinstance(spec, DynamicTable):
                self._build_dynamic_table(name, spec)
            else:
                self._build_fixed_table(name, spec)

    def _build_dynamic_table(self, name: str, spec: DynamicTable) -> None:
        table = self.add_dynamic_table(spec, name)
        for shard_index, shard in enumerate(table.shards):
            shard.rows.set_name_in_collection(get_shard_name(name, shard_index, spec.shards))

    def _build_fixed_table(self, name: str, spec: Table) -> None:
        table = self.add_fixed_table(
            name=f"{name}{self._variable_suffix}",
            shape=(spec.input_dim, spec.output_dim),
            initializer=spec.embeddings_initializer,
            regularizer=spec.embeddings_regularizer,
            constraint=spec.embeddings_constraint,
            autocast=False,
        )
        # A table that is frozen after creation keeps its position in `weights` and can be unfrozen.
        table.trainable = self.trainable and spec.trainable
        table.set_name_in_collection(str(name))  # An integer is also accepted as a name.
        # `tf.train.Checkpoint` follows a layer's attributes, but not its lists of variables.
        setattr(self, _get_attribute_name(name), table)

    @property
    def tables(self) -> dict[str, keras.Variable | GrowingTable]:
        """The variable of each `Table` and the `GrowingTable` of each `DynamicTable`, by name.

        Raises:
            AttributeError: If the layer is not built.
        """
        if not self.built:
            raise AttributeError(
                f"Layer '{self.name}' must be built before `tables` is read. Call the layer or "
                "its build() method."
            )
        dynamic_tables = self.get_dynamic_tables()
        return {
            name: dynamic_tables[name]
            if name in dynamic_tables
            else getattr(self, _get_attribute_name(name))
            for name in self._table_specs
        }

    @property
    def table_specs(self) -> dict[str, Table | DynamicTable]:
        """The specs for the config, with `trainable` updated from the tables' current state."""
        if not (self.built and self.trainable):
            return dict(self._table_specs)
        return {
            name: dataclasses.replace(self._table_specs[name], trainable=table.trainable)
            for name, table in self.tables.items()
        }

    def replace_table_spec(self, name: str, **changes: Any) -> None:
        """Replaces fields of the spec of table `name`. A table that is built does not change."""
        self._table_specs[name] = dataclasses.replace(self._table_specs[name], **changes)

    def get_fixed_table_attributes(self) -> list[str]:
        return [
            _get_attribute_name(name)
            for name, spec in self._table_specs.items()
            if isinstance(spec, Table)
        ]

    def get_dynamic_specs(self) -> dict[str | None, DynamicTable]:
        return {
            name: spec for name, spec in self._table_specs.items() if isinstance(spec, DynamicTable)
        }

    @keras.layers.Layer.trainable.setter
    def trainable(self, value: bool) -> None:
        """A table that was frozen individually stays frozen when the layer is unfrozen."""
        self._table_specs.update(self.table_specs)
        keras.layers.Layer.trainable.fset(self, value)
        if self.built:
            for name, table in self.tables.items():
                table.trainable = self.trainable and self._table_specs[name].trainable

    @tf_internals.disable_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("feature_names") is not None:
            args, kwargs = self._drop_unselected_features(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def _drop_unselected_features(
        self,
        inputs: Mapping[str, TensorLike],
        weights: Mapping[str, TensorLike] | None = None,
        *,
        feature_names: Sequence[str],
        **kwargs: Any,
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the arguments of a call, without the ids and weights of the other features.

        A tower of a functional model then depends on its own inputs only, and `compute_mask`, to
        which Keras does not pass `feature_names`, finds the selection in the keys of `inputs`.
        """
        names = [name for name, _, _ in self._select_lookups(inputs, weights, feature_names)]
        if weights:
            kwargs["weights"] = {name: weights[name] for name in names if name in weights}
        return ({name: inputs[name] for name in names},), {**kwargs, "feature_names": names}

    def call(
        self,
        inputs: Mapping[str, TensorLike],
        weights: Mapping[str, TensorLike] | None = None,
        training: bool | None = None,
        feature_names: Sequence[str] | None = None,
    ) -> PooledTensor | dict[str, PooledTensor]:
        """Looks up and pools the features.

        Args:
            inputs: The dense, ragged or sparse ids of each feature, by name.
            weights: For any subset of the features, one weight for each id.
            training: If true, trainable dynamic tables admit new keys.
            feature_names: The features to pool, in the order of concatenation. The ids and weights
                of other features are ignored. The default is all features.

        Returns:
            The pooled rows of each feature by name or, with `concatenate=True`, one tensor.

        Raises:
            TypeError: If `inputs` is not a dict, or `feature_names` is not a list or a tuple.
            ValueError: If `inputs` lacks a feature to pool, `weights` has a key that is not a
                feature, or `feature_names` is empty or has an unknown or repeated name.
        """
        lookups = self._select_lookups(inputs, weights, feature_names)
        weights = weights or {}
        call_checks.check_ids_not_densified(
            {name: (inputs[name], pooling) for name, _, pooling in lookups}
        )
        for name, _, _ in lookups:
            check_padding_type(name, inputs[name], self._feature_specs[name].padding_id)

        # The op takes only the tables that it reads, so that the others get no gradient.
        used_names = {lookup.table_name for lookup in lookups}
        used_tables = {name: table for name, table in self.tables.items() if name in used_names}
        table_indices = {name: index for index, name in enumerate(used_tables)}
        tables = []
        shards_by_table = {}
        for table_index, table in enumerate(used_tables.values()):
            if isinstance(table, GrowingTable):
                shards_by_table[table_index] = table.shards
                tables.append(unwrap_table(table.shards[0].rows))
            else:
                tables.append(unwrap_table(table))
        weight_dtypes = [get_accumulation_dtype(table.dtype) for table in tables]

        features = []
        for name, table_name, pooling in lookups:
            table_index = table_indices[table_name]
            is_dynamic = table_index in shards_by_table
            weight_dtype = weight_dtypes[table_index]
            bags = flatten_feature(
                name, inputs[name], weights.get(name), pooling, weight_dtype, is_dynamic
            )
            features.append(bags._replace(table_index=table_index))
        output_dtype = tf.as_dtype(self.compute_dtype)
        pooled = pool_dynamic_features(
            tables, shards_by_table, features, output_dtype, self.concatenate, training
        )
        return self._pack_outputs(lookups, inputs, pooled)

    def rematerialized_call(
        self, layer_call: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Callable[..., Any]:
        """Ignores a `RematScope` for a subset, since it would drop `feature_names` in a graph."""
        if kwargs.get("feature_names") is not None:
            return layer_call
        return super().rematerialized_call(layer_call, *args, **kwargs)

    def compute_mask(
        self, inputs: Mapping[str, TensorLike], mask: object = None
    ) -> masks.Mask | dict[str, masks.Mask]:
        """Returns the masks of the features in `inputs` or, if concatenated, their union.

        Each is the mask that `EmbeddingBag` computes.
        """
        lookups = [lookup for name, lookup in self._lookups.items() if name in inputs]
        feature_masks = [masks.compute_mask(inputs[name], pooling) for name, _, pooling in lookups]
        if self.concatenate:
            feature_masks = [masks.merge_masks(feature_masks)]
        return self._pack_outputs(lookups, inputs, feature_masks)

    def compute_output_spec(
        self,
        inputs: Mapping[str, keras.KerasTensor],
        weights: Mapping[str, keras.KerasTensor] | None = None,
        training: bool | None = None,
        feature_names: Sequence[str] | None = None,
    ) -> keras.KerasTensor | dict[str, keras.KerasTensor]:
        output_specs = {}
        for name, table_name, pooling in self._select_lookups(inputs, weights, feature_names):
            spec = self._table_specs[table_name]
            table_shape = (spec.input_dim if isinstance(spec, Table) else None, spec.output_dim)
            output_specs[name] = self._output_specs.declare_output(
                name, inputs[name], pooling, table_shape, self.compute_dtype
            )
        return concatenate_specs(output_specs) if self.concatenate else output_specs

    def _pack_outputs(
        self, lookups: list[_Lookup], inputs: Mapping[str, TensorLike], results: list[TensorLike]
    ) -> Any:
        """Takes one result for each lookup or, with `concatenate`, a single result for all."""
        outputs = {
            name: self._output_specs.conform_output(name, inputs[name], result)
            for (name, _, _), result in zip(lookups, results, strict=not self.concatenate)
        }
        return next(iter(outputs.values())) if self.concatenate else outputs

    def _select_lookups(
        self,
        inputs: Mapping[str, TensorLike],
        weights: Mapping[str, TensorLike] | None,
        feature_names: Sequence[str] | None,
    ) -> list[_Lookup]:
        """Validates the names in the arguments of `call`, and returns the features to pool."""
        all_names = list(self._lookups)
        if feature_names is None:
            feature_names = all_names
        else:
            call_checks.check_feature_names(self.name, feature_names, all_names)
        if not isinstance(inputs, Mapping):
            raise TypeError(
                f"Layer '{self.name}': inputs must be a dict of features; "
                f"got {type(inputs).__name__}."
            )
        if missing_names := [name for name in feature_names if name not in inputs]:
            raise ValueError(
                f"Layer '{self.name}': inputs is missing the features {missing_names}; "
                f"got the keys {list(inputs)}. A call needs all of its feature_names, which "
                "default to all features."
            )
        if unknown_names := [name for name in weights or () if name not in self._lookups]:
            raise ValueError(
                f"Layer '{self.name}': weights has the unknown keys {unknown_names}; "
                f"the features are {all_names}."
            )
        return [self._lookups[name] for name in feature_names]

    def save_own_variables(self, store: WeightStore) -> None:
        serialization.save_layer_weights(self, store, self._list_stored_tables())

    def load_own_variables(self, store: WeightStore) -> None:
        stored_keys = set(store.keys())
        if stored_keys:
            self.build()
        tables = self._list_stored_tables()
        if legacy_formats.has_positional_keys(stored_keys):
            keys = legacy_formats.get_positional_keys(
                self.name, self._initially_trainable, stored_keys
            )
            tables = [StoredTable(name, key, self.tables[name]) for name, key in keys.items()]
        serialization.load_layer_weights(self, store, tables)

    def _list_stored_tables(self) -> list[StoredTable]:
        if not self.built:
            return []
        return [
            StoredTable(name, _get_store_key(name, table), table)
            for name, table in self.tables.items()
        ]

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "tables": serialize_specs(self.table_specs),
            "features": serialize_specs(self._feature_specs),
            "concatenate": self.concatenate,
            "variable_suffix": self._variable_suffix,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> EmbeddingBagCollection:
        config = legacy_formats.upgrade_config(config)
        variable_suffix = config.pop("variable_suffix")
        config["tables"] = deserialize_specs(config["tables"])
        config["features"] = deserialize_specs(config["features"])
        layer = cls(**config)
        layer._variable_suffix = variable_suffix
        return layer


def _resolve_feature(
    name: str, feature: Feature, table_specs: Mapping[str, Table | DynamicTable]
) -> _Lookup:
    if feature.table not in table_specs:
        raise ValueError(
            f"Feature '{name}': table must be one of {list(table_specs)}; "
            f"got table='{feature.table}'."
        )
    if isinstance(table_specs[feature.table], DynamicTable):
        pooling = PoolingOptions(feature.combiner, get_padding_key(feature.padding_id), "skip")
    else:
        # `PoolingOptions` rejects a string as `padding_id`.
        pooling = PoolingOptions(feature.combiner, feature.padding_id, feature.out_of_range)  # type: ignore[arg-type]
    return _Lookup(name, feature.table, pooling)


def _get_attribute_name(table_name: str) -> str:
    """Returns the attribute that holds a fixed table, which is also its checkpoint key."""
    return f"_embeddings_{table_name}"


def _get_store_key(name: str, table: keras.Variable | GrowingTable) -> str:
    if isinstance(table, GrowingTable):
        return _DYNAMIC_TABLE_KEY_PREFIX  # The names of its variables include `name`.
    return f"{_FIXED_TABLE_KEY_PREFIX}{name}"
