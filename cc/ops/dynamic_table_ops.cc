// Dynamic tables. `tables` holds four variables for each:
//
//   rows        [n, width]
//   keys        int64 [n, 2]: each row's key, and the step that last updated or assigned it
//   candidates  int64 [m, 2]: keys that have no row yet, and their counts
//   counters    int64 [5]: TableCounters
//
// cc/core/dynamic/table_shard.{h,cc} define the candidates and counters. Steps count from 1. A
// string key is replaced by its Fingerprint64. The lookup op, DynamicBags, is in
// cc/ops/embedding_bag_ops.cc.
#include "cc/ops/shape_inference.h"
#include "tensorflow/core/framework/common_shape_fns.h"

namespace tso {
namespace {

using tensorflow::shape_inference::NoOutputs;

#define TSO_REGISTER_DYNAMIC(name)       \
  REGISTER_OP(name)                      \
      .Input("tables: N * resource")     \
      .Attr("N: int >= 4")               \
      .Attr("table_names: list(string)") \
      .SetIsStateful()

#define TSO_KEY_TYPES "int32, int64, string"

// Admits keys to the tables whose entry in `min_counts` is positive, and outputs each key's row
// index, or -1. `initializers` has an offset and a scale for each table.
//
// Only graphs stored by release 0.3.0 use the remaining attrs and outputs. With `marks_rows` it
// marks the rows as updated. With `when_differentiated` it admits keys only if `rows_for_gradient`,
// an alias of `rows`, is used. `marks` is the input of ConfirmRows.
TSO_REGISTER_DYNAMIC("SparseOps>FindRows")
    .Input("keys: Tkeys")
    .Input("initializers: double")
    .Output("rows: num_features * int64")
    .Output("rows_for_gradient: num_features * int64")
    .Output("marks: int64")
    .Attr("Tkeys: list({" TSO_KEY_TYPES "}) >= 1")
    .Attr("num_features: int >= 1")
    .Attr("feature_tables: list(int)")
    .Attr("padded: list(bool)")
    .Attr("padding_keys: list(int)")
    .Attr("min_counts: list(int)")
    .Attr("distributions: list({'uniform', 'normal', 'truncated_normal'})")
    .Attr("when_differentiated: bool")
    .Attr("marks_rows: bool = true")
    .SetShapeFn([](InferenceContext* c) -> Status {
      std::vector<ShapeHandle> keys;
      ABSL_RETURN_IF_ERROR(c->input("keys", &keys));
      ABSL_RETURN_IF_ERROR(c->set_output("rows", keys));
      ABSL_RETURN_IF_ERROR(c->set_output("rows_for_gradient", keys));
      return c->set_output("marks", {c->Matrix(c->UnknownDim(), 2)});
    });

// Remaps a sparse gradient from the version of `version_token` to the table's current one, and
// drops the slices of removed keys. `dense_shape` is the version token of the result. The op is not
// stateful, so that a graph drops it with an unused gradient.
REGISTER_OP("SparseOps>RemapGradient")
    .Input("indices: int64")
    .Input("values: T")
    .Input("version_token: int32")
    .Output("remapped_indices: int64")
    .Output("remapped_values: T")
    .Output("dense_shape: int32")
    .Attr("T: {" TSO_FLOAT_TYPES "}")
    .SetShapeFn([](InferenceContext* c) -> Status {
      ShapeHandle values;
      ABSL_RETURN_IF_ERROR(c->WithRank(c->input(1), 2, &values));
      const DimensionHandle count = c->UnknownDim();
      c->set_output(0, c->Vector(count));
      c->set_output(1, c->Matrix(count, c->Dim(values, 1)));
      c->set_output(2, c->Vector(2));
      return absl::OkStatus();
    });

// Starts an optimizer step. No table is renumbered until `lease` reaches EndUpdate or is destroyed.
//
// For each table, `slots` has the variables slot_keys [n] and slot_digest [], which identify the
// rows of the slots, and then `slot_counts` slots. They are aligned with the table. A new slot row
// is its entry of `initial_values` or, where `copies_row`, the table's row.
//
// For each table, `gradients` has the tensors of its `gradient_kinds`:
//
//   none      nothing
//   dense     values
//   sparse    values, int64 indices, and a dense shape, which may be a version token
//   reduced   the same, summed over replicas, and so all of the token's version
//   deferred  the variant of DeferredBagsGrad, and the version token of DynamicBags
//
// They are remapped to the current version, and their rows are marked. `changes_all` says for each
// table whether the step also changes other rows.
TSO_REGISTER_DYNAMIC("SparseOps>BeginUpdate")
    .Input("slots: num_slots * resource")
    .Input("initial_values: double")
    .Input("changes_all: bool")
    .Input("gradients: Tgradients")
    .Output("lease: variant")
    .Output("remapped_gradients: Tgradients")
    .Attr("num_slots: int >= 2")
    .Attr("slot_counts: list(int)")
    .Attr("copies_row: list(bool)")
    .Attr("gradient_kinds: list({'none', 'dense', 'sparse', 'reduced', 'deferred'})")
    .Attr("Tgradients: list({" TSO_FLOAT_TYPES ", int32, int64, variant}) >= 0")
    .SetShapeFn([](InferenceContext* c) -> Status {
      for (int i = 1; i < c->num_outputs(); ++i) c->set_output(i, c->UnknownShape());
      c->set_output(0, c->Scalar());
      return absl::OkStatus();
    });

// Increments the step of each table whose `ends_step` is true, and releases `lease`. `slots` only
// orders this op after the updates of the slots.
TSO_REGISTER_DYNAMIC("SparseOps>EndUpdate")
    .Input("slots: num_slots * resource")
    .Input("lease: variant")
    .Input("ends_step: bool")
    .Attr("num_slots: int >= 0")
    .SetShapeFn(NoOutputs);

// Reads `variables` atomically. `values` share their buffers, which a later write copies first.
REGISTER_OP("SparseOps>SnapshotVariables")
    .Input("variables: N * resource")
    .Output("values: dtypes")
    .Attr("N: int >= 1")
    .Attr("dtypes: list({" TSO_FLOAT_TYPES ", uint8, int64}) >= 1")
    .SetIsStateful()
    .SetShapeFn([](InferenceContext* c) -> Status {
      for (int i = 0; i < c->num_outputs(); ++i) {
        c->set_output(i, i < c->num_inputs() ? GetOperandShape(c, i) : c->UnknownShape());
      }
      return absl::OkStatus();
    });

// Validates `values`, and assigns them to all variables atomically, as a new version. Unless
// `verifies_digest` is set, it computes the digest in the counters.
//
// To quantize the tables to `bits`, `tables` has their new rows variables and `float_rows` the old
// ones. Those are emptied, and DynamicBags then reads the new ones instead.
TSO_REGISTER_DYNAMIC("SparseOps>ReplaceTables")
    .Input("float_rows: num_float_rows * resource")
    .Input("values: Tvalues")
    .Attr("num_float_rows: int >= 0")
    .Attr("Tvalues: list({" TSO_FLOAT_TYPES ", uint8, int64}) >= 4")
    .Attr("verifies_digest: bool")
    .Attr("bits: int")
    .SetShapeFn(NoOutputs);

// Assigns `values` to `slots` atomically, between updates of the table that has `table_keys`.
REGISTER_OP("SparseOps>ReplaceSlots")
    .Input("table_keys: resource")
    .Input("slots: N * resource")
    .Input("values: Tvalues")
    .Attr("N: int >= 1")
    .Attr("Tvalues: list({float, double, int64}) >= 1")
    .SetIsStateful()
    .SetShapeFn(NoOutputs);

// The remaining ops take one table.

// The keys and rows that changed after step `since`.
TSO_REGISTER_DYNAMIC("SparseOps>ReadItems")
    .Input("since: int64")
    .Output("keys: int64")
    .Output("rows: T")
    .Attr("T: {" TSO_FLOAT_TYPES ", uint8}")
    .SetShapeFn([](InferenceContext* c) -> Status {
      const DimensionHandle count = c->UnknownDim();
      c->set_output(0, c->Vector(count));
      c->set_output(1, c->Matrix(count, c->UnknownDim()));
      return absl::OkStatus();
    });

TSO_REGISTER_DYNAMIC("SparseOps>AssignItems")
    .Input("keys: Tkeys")
    .Input("rows: T")
    .Attr("Tkeys: {" TSO_KEY_TYPES "}")
    .Attr("T: {" TSO_FLOAT_TYPES ", uint8}")
    .SetShapeFn(NoOutputs);

// Removes `keys` and their rows. The remaining rows keep their order.
TSO_REGISTER_DYNAMIC("SparseOps>RemoveKeys")
    .Input("keys: Tkeys")
    .Attr("Tkeys: {" TSO_KEY_TYPES "}")
    .Attr("forget_counts: bool")
    .SetShapeFn(NoOutputs);

// Drops the candidates that were last counted in `last_stale_step` or earlier, and then all but the
// `max_count` most recent.
TSO_REGISTER_DYNAMIC("SparseOps>PruneCandidates")
    .Input("last_stale_step: int64")
    .Input("max_count: int64")
    .SetShapeFn(NoOutputs);

// The last two ops occur only in graphs stored by release 0.3.0.

// Fails with Aborted if a row index has changed since FindRows output `marks`.
TSO_REGISTER_DYNAMIC("SparseOps>ConfirmRows").Input("marks: int64").SetShapeFn(NoOutputs);

// Aligns `states` as BeginUpdate does. If `gradient_height` is not negative, a gradient of a table
// with that many rows is about to be applied, which `ends_step` counts.
TSO_REGISTER_DYNAMIC("SparseOps>FollowKeys")
    .Input("own_keys: resource")
    .Input("own_digest: resource")
    .Input("states: num_states * resource")
    .Input("initial_values: double")
    .Input("gradient_height: int64")
    .Input("ends_step: bool")
    .Input("changes_all: bool")
    .Attr("num_states: int >= 0")
    .Attr("copies_row: list(bool)")
    .SetShapeFn(NoOutputs);

}  // namespace
}  // namespace tso
