// Interactions of an example's features. Each of `inputs` is [batch, width], for one feature, or
// [batch, n, width], for n features. A gradient op has the inputs and attrs of its forward op.
#include "cc/core/ranking/dot_interaction.h"
#include "cc/ops/shape_inference.h"

namespace tso {
namespace {

struct InteractionDimensions {
  DimensionHandle batch_size, feature_count, width;
};

Status InferInteractionDimensions(InferenceContext* c, InteractionDimensions* dimensions) {
  int input_count;
  ABSL_RETURN_IF_ERROR(c->GetAttr("N", &input_count));
  auto& [batch_size, feature_count, width] = *dimensions;
  batch_size = c->UnknownDim();
  feature_count = c->MakeDim(0);
  width = c->UnknownDim();
  for (int i = 0; i < input_count; ++i) {
    const ShapeHandle shape = c->input(i);
    if (!c->RankKnown(shape)) {
      feature_count = c->UnknownDim();
      continue;
    }
    const int rank = c->Rank(shape);
    const ShapeHandle expected = c->Matrix(batch_size, width);
    if ((rank != 2 && rank != 3) || !c->Merge(batch_size, c->Dim(shape, 0), &batch_size).ok() ||
        !c->Merge(width, c->Dim(shape, -1), &width).ok()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "inputs[", i, "] must have shape [batch, dim] or [batch, n, dim] with [batch, dim] = ",
          c->DebugString(expected), ", got ", c->DebugString(shape)));
    }
    const DimensionHandle count = rank == 2 ? c->MakeDim(1) : c->Dim(shape, 1);
    ABSL_RETURN_IF_ERROR(c->Add(feature_count, count, &feature_count));
    if (c->Value(feature_count) > kMaxFeatureCount) {
      return absl::InvalidArgumentError(absl::StrCat("inputs must have at most ", kMaxFeatureCount,
                                                     " features, got ", c->Value(feature_count)));
    }
  }
  return absl::OkStatus();
}

Status InferDotInteractionShape(InferenceContext* c) {
  InteractionDimensions dimensions;
  ABSL_RETURN_IF_ERROR(InferInteractionDimensions(c, &dimensions));
  PairLayout layout;
  ABSL_RETURN_IF_ERROR(c->GetAttr("self_interaction", &layout.self_interaction));
  ABSL_RETURN_IF_ERROR(c->GetAttr("skip_gather", &layout.skip_gather));
  const DimensionHandle output_width =
      c->ValueKnown(dimensions.feature_count)
          ? c->MakeDim(layout.GetOutputWidth(c->Value(dimensions.feature_count)))
          : c->UnknownDim();
  return SetMatrixOutput(c, 0, dimensions.batch_size, output_width);
}

Status InferFactorizationMachineShape(InferenceContext* c) {
  InteractionDimensions dimensions;
  ABSL_RETURN_IF_ERROR(InferInteractionDimensions(c, &dimensions));
  bool reduce_sum;
  ABSL_RETURN_IF_ERROR(c->GetAttr("reduce_sum", &reduce_sum));
  return SetMatrixOutput(c, 0, dimensions.batch_size,
                         reduce_sum ? c->MakeDim(1) : dimensions.width);
}

Status InferInteractionGradientShapes(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->input(i));
  return absl::OkStatus();
}

// The dot product of features i and j for each j < i or, with `self_interaction`, j <= i, ordered
// by i and then by j. With `skip_gather`, the output also has a zero for each other pair.
REGISTER_OP("SparseOps>DotInteraction")
    .Input("inputs: N * T")
    .Output("output: T")
    .Attr("N: int >= 1")
    .Attr("T: {" TSO_FLOAT_TYPES "}")
    .Attr("self_interaction: bool = false")
    .Attr("skip_gather: bool = false")
    .SetShapeFn(InferDotInteractionShape);

REGISTER_OP("SparseOps>DotInteractionGrad")
    .Input("inputs: N * T")
    .Input("output_gradient: T")
    .Output("input_gradients: N * T")
    .Attr("N: int >= 1")
    .Attr("T: {" TSO_FLOAT_TYPES "}")
    .Attr("self_interaction: bool = false")
    .Attr("skip_gather: bool = false")
    .SetShapeFn(InferInteractionGradientShapes);

// The sum over j < i of the element-wise product of features i and j: [batch, width] or, with
// `reduce_sum`, summed to [batch, 1].
REGISTER_OP("SparseOps>FactorizationMachine")
    .Input("inputs: N * T")
    .Output("output: T")
    .Attr("N: int >= 1")
    .Attr("T: {" TSO_FLOAT_TYPES "}")
    .Attr("reduce_sum: bool = true")
    .SetShapeFn(InferFactorizationMachineShape);

REGISTER_OP("SparseOps>FactorizationMachineGrad")
    .Input("inputs: N * T")
    .Input("output_gradient: T")
    .Output("input_gradients: N * T")
    .Attr("N: int >= 1")
    .Attr("T: {" TSO_FLOAT_TYPES "}")
    .Attr("reduce_sum: bool = true")
    .SetShapeFn(InferInteractionGradientShapes);

}  // namespace
}  // namespace tso
