// A table is a matrix of T or the handle of such a variable, which is read in place. `features`
// holds the tensors of each feature in order (see cc/ops/bag_features.h). Weights have type
// Tweight, the accumulator type of both T and Tout.
//
// A backward op takes, instead of each table, the int64 shape that the forward op saved. Graphs
// stored by releases up to 0.2.0 pass the table.
#include "absl/algorithm/container.h"
#include "cc/ops/bag_features.h"
#include "cc/ops/shape_inference.h"

namespace tso {
namespace {

Status InferTableWidth(InferenceContext* c, const BagFeatures& spec, int table,
                       DimensionHandle* width) {
  ShapeHandle shape;
  if (spec.table_types[table] == tensorflow::DT_INT64) {
    *width = c->UnknownDim();
    return absl::OkStatus();
  }
  ABSL_RETURN_IF_ERROR(c->WithRank(GetOperandShape(c, table, spec.table_types[table]), 2, &shape));
  *width = spec.widths.empty() ? c->Dim(shape, 1) : c->MakeDim(spec.widths[table]);
  return absl::OkStatus();
}

Status InferBagsShape(InferenceContext* c) {
  BagFeatures spec;
  ABSL_RETURN_IF_ERROR(spec.Read(c));
  DimensionHandle merged_bag_count = c->UnknownDim(), total_width = c->MakeDim(0), bag_count, width;
  for (size_t i = 0; i < spec.features.size(); ++i) {
    ABSL_RETURN_IF_ERROR(InferTableWidth(c, spec, spec.features[i].table, &width));
    ABSL_RETURN_IF_ERROR(InferBagCount(c, spec.features[i], &bag_count));
    if (spec.concatenate) {
      ABSL_RETURN_IF_ERROR(c->Merge(merged_bag_count, bag_count, &merged_bag_count));
      ABSL_RETURN_IF_ERROR(c->Add(total_width, width, &total_width));
      ABSL_RETURN_IF_ERROR(SetMatrixOutput(c, 0, merged_bag_count, total_width));
    } else {
      ABSL_RETURN_IF_ERROR(SetMatrixOutput(c, i, bag_count, width));
    }
  }

  BagSavedOutputs saved_outputs;
  ABSL_RETURN_IF_ERROR(saved_outputs.Read(c, spec));
  int output = spec.concatenate ? 1 : spec.features.size();
  for (int t = 0; t < saved_outputs.shape_count; ++t) c->set_output(output++, c->Vector(2));
  for (const int f : saved_outputs.row_features) {
    ABSL_RETURN_IF_ERROR(InferTableWidth(c, spec, spec.features[f].table, &width));
    c->set_output(output++, c->Matrix(c->UnknownDim(), width));
  }
  return absl::OkStatus();
}

Status InferDynamicBagsShape(InferenceContext* c) {
  ABSL_RETURN_IF_ERROR(InferBagsShape(c));
  BagFeatures spec;
  ABSL_RETURN_IF_ERROR(spec.Read(c));
  std::vector<ShapeHandle> key_shapes;
  for (const BagFeature& feature : spec.features) {
    if (absl::c_linear_search(spec.dynamic_tables, feature.table)) {
      key_shapes.push_back(c->input(feature.ids_input));
    }
  }
  ABSL_RETURN_IF_ERROR(c->set_output("row_indices", key_shapes));
  return c->set_output("version_tokens", std::vector(spec.dynamic_tables.size(), c->Vector(2)));
}

Status InferBagsGradientShape(InferenceContext* c) {
  BagFeatures spec;
  ABSL_RETURN_IF_ERROR(spec.Read(c));
  std::vector<int> tables, features;
  c->GetAttr("wanted_tables", &tables).IgnoreError();  // BagWeightsGrad has none.
  ABSL_RETURN_IF_ERROR(c->GetAttr("wanted_weights", &features));
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->UnknownShape());
  // The kernel reports inconsistent attrs.
  if (size_t(c->num_outputs()) != 2 * tables.size() + features.size()) return absl::OkStatus();
  for (size_t i = 0; i < tables.size(); ++i) {
    if (size_t(tables[i]) >= spec.table_types.size()) continue;
    DimensionHandle row_count = c->UnknownDim(), width;
    ABSL_RETURN_IF_ERROR(InferTableWidth(c, spec, tables[i], &width));
    c->set_output(i, c->Vector(row_count));
    c->set_output(tables.size() + i, c->Matrix(row_count, width));
  }
  for (size_t i = 0; i < features.size(); ++i) {
    if (size_t(features[i]) >= spec.features.size()) continue;
    c->set_output(2 * tables.size() + i, c->input(spec.features[features[i]].ids_input));
  }
  return absl::OkStatus();
}

#define TSO_REGISTER_BAGS_WITH_TYPES(name, table_types, feature_types) \
  REGISTER_OP(name)                                                    \
      .Input("tables: Ttables")                                        \
      .Input("features: Tfeatures")                                    \
      .Attr("Ttables: list({" table_types "}) >= 1")                   \
      .Attr("Tfeatures: list({" feature_types "})")                    \
      .Attr("T: {" TSO_FLOAT_TYPES "}")                                \
      .Attr("Tout: {" TSO_FLOAT_TYPES "}")                             \
      .Attr("num_outputs: int >= 1")                                   \
      .Attr("concatenate: bool")                                       \
      .Attr("feature_names: list(string) >= 1")                        \
      .Attr("feature_tables: list(int)")                               \
      .Attr("layouts: list({'dense', 'ragged', 'sparse'})")            \
      .Attr("weighted: list(bool)")                                    \
      .Attr("combiners: list({'sum', 'mean', 'sqrtn'})")               \
      .Attr("padded: list(bool)")                                      \
      .Attr("padding_ids: list(int)")                                  \
      .Attr("skip_out_of_range: list(bool)")

#define TSO_FEATURE_TYPES "int32, int64, float, double"
#define TSO_REGISTER_BAGS(name, table_types) \
  TSO_REGISTER_BAGS_WITH_TYPES(name, table_types, TSO_FEATURE_TYPES)
#define TSO_TABLE_TYPES TSO_FLOAT_TYPES ", resource"

#define TSO_REGISTER_BAGS_FORWARD(name, table_types, feature_types) \
  TSO_REGISTER_BAGS_WITH_TYPES(name, table_types, feature_types)    \
      .Output("pooled: num_outputs * Tout")                         \
      .Output("shapes: num_shapes * int64")                         \
      .Output("rows: num_rows * T")                                 \
      .Attr("num_shapes: int >= 0 = 0")                             \
      .Attr("row_features: list(int) = []")                         \
      .Attr("num_rows: int >= 0 = 0")                               \
      .SetIsStateful()

// Outputs a [bag count, width] matrix for each feature or, with `concatenate`, their concatenation
// along axis 1. It can also save what the backward ops need from the tables: their `shapes`, and
// for each of `row_features` the row of each id. These are not computed in a graph that does not
// use them.
TSO_REGISTER_BAGS_FORWARD("SparseOps>EmbeddingBags", TSO_TABLE_TYPES, TSO_FEATURE_TYPES)
    .SetShapeFn(InferBagsShape);

// EmbeddingBags for tables in the format of cc/core/sparse/quantized_rows.h, which represent
// matrices of T = float with these `widths`. `shapes` and `row_count` refer to those matrices.
TSO_REGISTER_BAGS_FORWARD("SparseOps>QuantizedBags", "uint8, resource", TSO_FEATURE_TYPES)
    .Attr("bits: list(int)")
    .Attr("widths: list(int)")
    .SetShapeFn(InferBagsShape);

// EmbeddingBags where the tables at the indices `dynamic_tables` take keys (see
// cc/ops/dynamic_table_ops.cc). It finds and pools their rows under one lock. `bits` is 0 for a
// floating-point table.
//
// Each dynamic table has an entry in the attrs below, and its variables `keys` and `counters` in
// `key_variables`. If its entry in `min_counts` is positive, it admits keys, has a variable in
// `candidates`, and has its offset and scale in `initializers`. `row_indices` has a tensor for each
// feature of those tables, with -1 for a key without a row. A version token is the table's shape;
// see cc/kernels/dynamic/version_token.h.
TSO_REGISTER_BAGS_FORWARD("SparseOps>DynamicBags", TSO_TABLE_TYPES ", uint8",
                          TSO_FEATURE_TYPES ", string")
    .Input("key_variables: num_key_variables * resource")
    .Input("candidates: num_candidates * resource")
    .Input("initializers: double")
    .Output("row_indices: num_keyed_features * int64")
    .Output("version_tokens: num_dynamic_tables * int32")
    .Attr("bits: list(int)")
    .Attr("widths: list(int)")
    .Attr("dynamic_tables: list(int)")
    .Attr("table_names: list(string)")
    .Attr("min_counts: list(int)")
    .Attr("distributions: list({'uniform', 'normal', 'truncated_normal'})")
    .Attr("lookup_modes: list({'training', 'inference', 'no_tape'})")
    .Attr("num_key_variables: int >= 2")
    .Attr("num_candidates: int >= 0")
    .Attr("num_keyed_features: int >= 1")
    .Attr("num_dynamic_tables: int >= 1")
    .SetShapeFn(InferDynamicBagsShape);

// Outputs the gradient of the weights of each feature in `wanted_weights`, from its saved
// `row_count`.
TSO_REGISTER_BAGS("SparseOps>BagWeightsGrad", "int64")
    .Input("grads: num_outputs * Tout")
    .Input("rows: num_weights * T")
    .Output("weight_grads: num_weights * Tweight")
    .Attr("Tweight: {float, double}")
    .Attr("wanted_weights: list(int)")
    .Attr("num_weights: int >= 1")
    .SetShapeFn(InferBagsGradientShape);

#define TSO_REGISTER_BAGS_GRADIENT(name, table_types) \
  TSO_REGISTER_BAGS(name, table_types)                \
      .Input("grads: num_outputs * Tout")             \
      .Output("rows: num_tables * int64")             \
      .Output("slices: num_tables * T")               \
      .Output("weight_grads: num_weights * Tweight")  \
      .Attr("Tweight: {float, double}")               \
      .Attr("wanted_tables: list(int)")               \
      .Attr("num_tables: int >= 0")                   \
      .Attr("wanted_weights: list(int)")              \
      .Attr("num_weights: int >= 0")                  \
      .SetShapeFn(InferBagsGradientShape)

// Outputs the gradient slices of each table in `wanted_tables`, by ascending row. It is not
// stateful, so that a graph prunes it when DeferredBagsGrad replaces it.
TSO_REGISTER_BAGS_GRADIENT("SparseOps>StatelessBagsGrad", TSO_TABLE_TYPES ", int64");

// Used only by stored graphs. It also computes the gradients of `wanted_weights`, from the tables.
TSO_REGISTER_BAGS_GRADIENT("SparseOps>EmbeddingBagsGrad", TSO_TABLE_TYPES).SetIsStateful();

// Outputs a deferred gradient for each of `wanted_tables`, whose sums ApplyUpdates computes without
// storing them.
TSO_REGISTER_BAGS("SparseOps>DeferredBagsGrad", TSO_TABLE_TYPES ", int64")
    .Input("grads: num_outputs * Tout")
    .Output("gradients: num_tables * variant")
    .Attr("wanted_tables: list(int)")
    .Attr("num_tables: int >= 1")
    .SetIsStateful()
    .SetShapeFn(SetScalarOutputs);

}  // namespace
}  // namespace tso
