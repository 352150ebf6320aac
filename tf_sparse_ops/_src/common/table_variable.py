"""The Keras variable that holds a table's rows."""

from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.framework_internals.tf_internals import Trackable

_NAME_MARKER_PREFIX = "named "  # Stored in checkpoint keys.


class TableVariable(keras.Variable):
    """A Keras variable that can carry the name of its table in a collection.

    The optimizers of this package store slots under that name. Keras's optimizers list variables by
    position, and a checkpoint may follow that list into another table. A named variable therefore
    has an empty checkpoint child with its name, which lets a restore detect the mismatch.
    """

    name_in_collection: str | None = None

    def set_name_in_collection(self, name: str) -> None:
        """Sets the table name, and adds the checkpoint child that marks it."""
        self.name_in_collection = name
        # The marker holds no value, so a checkpoint without it is still complete.
        self._name_marker = {_NAME_MARKER_PREFIX + name: tf.Module()}

    def _trackable_children(
        self, save_type: str = "checkpoint", **kwargs: Any
    ) -> dict[str, Trackable]:
        if self.name_in_collection is None:
            return super()._trackable_children(save_type, **kwargs)
        return self._name_marker if save_type == "checkpoint" else {}

    def _lookup_dependency(
        self, name: str, cached_dependencies: dict[str, Trackable] | None = None
    ) -> Trackable | None:
        if self.name_in_collection is None:
            return super()._lookup_dependency(name, cached_dependencies)
        if name.startswith(_NAME_MARKER_PREFIX) and name not in self._name_marker:
            stored_name = name.removeprefix(_NAME_MARKER_PREFIX)
            raise ValueError(
                f"The checkpoint would restore table '{stored_name}' into table "
                f"'{self.name_in_collection}', because its Keras optimizer matches variables by "
                "position. Restore it into the model that wrote it, and move the tables with "
                "save_weights and load_weights."
            )
        return self._name_marker.get(name)


def get_name_in_collection(variable: object) -> str | None:
    """Returns the name of the collection's table that `variable` holds, or None."""
    return variable.name_in_collection if isinstance(variable, TableVariable) else None
