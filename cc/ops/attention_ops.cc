// The steps of TargetAttention between its matrix products.
//
// `row_splits` divides the rows of a matrix into segments, one for each example. Below, row i is in
// segment s. A `bias` or `vectors` input is a matrix with one row for each segment, or a vector
// that all segments share.
#include "cc/ops/shape_inference.h"

#define TSO_ACTIVATION_ATTR "activation: {'linear', 'relu', 'sigmoid', 'tanh'}"

namespace tso {
namespace {

// Gives output i the shape of input `kInputs[i]`.
template <int... kInputs>
Status CopyAttentionInputShapes(InferenceContext* c) {
  int output = 0;
  for (const int input : {kInputs...}) c->set_output(output++, c->input(input));
  return absl::OkStatus();
}

// Removes the rows of `values` at which `mask` is false. `mask` has the shape of `values` without
// the last axis, and `row_splits` refers to the flattened `mask`.
REGISTER_OP("SparseOps>CompactRows")
    .Input("values: T")
    .Input("mask: bool")
    .Input("row_splits: int64")
    .Output("compact_values: T")
    .Output("compact_row_splits: int64")
    .Attr("T: {" TSO_FLOAT_TYPES "}")
    .SetShapeFn([](InferenceContext* c) -> Status {
      ShapeHandle values, row_splits;
      ABSL_RETURN_IF_ERROR(c->WithRankAtLeast(c->input(0), 2, &values));
      ABSL_RETURN_IF_ERROR(c->WithRank(c->input(2), 1, &row_splits));
      c->set_output(1, row_splits);
      return SetMatrixOutput(c, 0, c->UnknownDim(), c->Dim(values, -1));
    });

// The adjoint of CompactRows: `values` at the positions where `mask` is true, and zeros elsewhere.
REGISTER_OP("SparseOps>ExpandRows")
    .Input("values: T")
    .Input("mask: bool")
    .Output("expanded_values: T")
    .Attr("T: {" TSO_FLOAT_TYPES "}")
    .SetShapeFn([](InferenceContext* c) -> Status {
      ShapeHandle values, output;
      ABSL_RETURN_IF_ERROR(c->WithRank(c->input(0), 2, &values));
      // Rejects an element count that overflows.
      ABSL_RETURN_IF_ERROR(SetMatrixOutput(c, 0, c->NumElements(c->input(1)), c->Dim(values, 1)));
      ABSL_RETURN_IF_ERROR(c->Concatenate(c->input(1), c->Vector(c->Dim(values, 1)), &output));
      c->set_output(0, output);
      return absl::OkStatus();
    });

// features[i] = concat(values[i], query[s] * values[i]).
REGISTER_OP("SparseOps>AttentionFeatures")
    .Input("query: T")
    .Input("values: T")
    .Input("row_splits: int64")
    .Output("features: T")
    .Attr("T: {float, double}")
    .SetShapeFn([](InferenceContext* c) -> Status {
      ShapeHandle query, values;
      DimensionHandle width;
      ABSL_RETURN_IF_ERROR(c->WithRank(c->input(0), 2, &query));
      ABSL_RETURN_IF_ERROR(c->WithRank(c->input(1), 2, &values));
      ABSL_RETURN_IF_ERROR(c->Merge(c->Dim(query, 1), c->Dim(values, 1), &width));
      ABSL_RETURN_IF_ERROR(c->Add(width, width, &width));
      return SetMatrixOutput(c, 0, c->Dim(values, 0), width);
    });

REGISTER_OP("SparseOps>AttentionFeaturesGrad")
    .Input("gradient: T")
    .Input("query: T")
    .Input("values: T")
    .Input("row_splits: int64")
    .Output("query_gradient: T")
    .Output("values_gradient: T")
    .Attr("T: {float, double}")
    .SetShapeFn(CopyAttentionInputShapes<1, 2>);

// outputs[i] = activation(inputs[i] + bias[s]).
REGISTER_OP("SparseOps>AttentionActivation")
    .Input("inputs: T")
    .Input("bias: T")
    .Input("row_splits: int64")
    .Output("outputs: T")
    .Attr(TSO_ACTIVATION_ATTR)
    .Attr("T: {float, double}")
    .SetShapeFn(CopyAttentionInputShapes<0>);

// Uses only the shape of `bias`.
REGISTER_OP("SparseOps>AttentionActivationGrad")
    .Input("gradient: T")
    .Input("outputs: T")
    .Input("bias: T")
    .Input("row_splits: int64")
    .Output("inputs_gradient: T")
    .Output("bias_gradient: T")
    .Attr(TSO_ACTIVATION_ATTR)
    .Attr("T: {float, double}")
    .SetShapeFn(CopyAttentionInputShapes<1, 2>);

// output[s] is the weighted sum of the segment's `values`. The weights are the scores
// dot(keys[i], vectors[s]) + bias[s] or, if `normalize` is set, their softmax over the segment.
REGISTER_OP("SparseOps>AttentionPool")
    .Input("keys: T")
    .Input("vectors: T")
    .Input("bias: T")
    .Input("values: T")
    .Input("row_splits: int64")
    .Output("output: T")
    .Attr("normalize: bool")
    .Attr("T: {float, double}")
    .SetShapeFn([](InferenceContext* c) -> Status {
      ShapeHandle values, row_splits;
      DimensionHandle segment_count;
      ABSL_RETURN_IF_ERROR(c->WithRank(c->input(3), 2, &values));
      ABSL_RETURN_IF_ERROR(c->WithRank(c->input(4), 1, &row_splits));
      ABSL_RETURN_IF_ERROR(c->Subtract(c->Dim(row_splits, 0), 1, &segment_count));
      return SetMatrixOutput(c, 0, segment_count, c->Dim(values, 1));
    });

REGISTER_OP("SparseOps>AttentionPoolGrad")
    .Input("gradient: T")
    .Input("keys: T")
    .Input("vectors: T")
    .Input("bias: T")
    .Input("values: T")
    .Input("row_splits: int64")
    .Output("keys_gradient: T")
    .Output("vectors_gradient: T")
    .Output("bias_gradient: T")
    .Output("values_gradient: T")
    .Attr("normalize: bool")
    .Attr("T: {float, double}")
    .SetShapeFn(CopyAttentionInputShapes<1, 2, 3, 4>);

}  // namespace
}  // namespace tso
