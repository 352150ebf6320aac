// Each op updates `param` and its states in place; docs/adafactor.md has the equations. `epsilon`
// has shape [2]. A state that is unused for the rank of `param` and the `enable_*` attrs is not
// accessed, and may be any variable.
#include "cc/ops/adafactor_inputs.h"
#include "cc/ops/shape_inference.h"

namespace tso {
namespace {

Status InferAdafactorShape(InferenceContext* c) {
  ShapeHandle unused, parameter = GetOperandShape(c, kParam);
  ABSL_RETURN_IF_ERROR(c->Merge(c->input(kEpsilon), c->Vector(2), &unused));
  ABSL_RETURN_IF_ERROR(
      RequireScalars(c, {kClipThreshold, kBeta1, kBeta2, kWeightDecay, kLearningRate}));
  if (c->num_inputs() > kGlobalNorm) {
    ABSL_RETURN_IF_ERROR(RequireScalars(c, {kGlobalNorm}));
  }
  if (c->num_inputs() > kIndices) {
    ABSL_RETURN_IF_ERROR(RequireSlices(c, c->input(kGradient), c->input(kIndices), parameter));
  } else {
    ABSL_RETURN_IF_ERROR(c->Merge(c->input(kGradient), parameter, &parameter));
  }
  bool enable_first_moment;
  ABSL_RETURN_IF_ERROR(c->GetAttr("enable_first_moment", &enable_first_moment));
  if (enable_first_moment) {
    ABSL_RETURN_IF_ERROR(c->Merge(GetOperandShape(c, kExpAvg), parameter, &parameter));
  }
  if (!c->RankKnown(parameter)) return absl::OkStatus();
  if (c->Rank(parameter) < 2) return c->Merge(GetOperandShape(c, kExpAvgSq), parameter, &unused);
  ShapeHandle row_shape, column_shape;
  ABSL_RETURN_IF_ERROR(c->Subshape(parameter, 0, -1, &row_shape));
  ABSL_RETURN_IF_ERROR(c->ReplaceDim(row_shape, -1, c->Dim(parameter, -1), &column_shape));
  ABSL_RETURN_IF_ERROR(c->Merge(GetOperandShape(c, kExpAvgSqRow), row_shape, &unused));
  return c->Merge(GetOperandShape(c, kExpAvgSqCol), column_shape, &unused);
}

#define TSO_REGISTER_ADAFACTOR(name)                \
  REGISTER_OP(name)                                 \
      .Input("epsilon: Tscalar")                    \
      .Input("clip_threshold: Tscalar")             \
      .Input("beta1: Tscalar")                      \
      .Input("beta2t: Tscalar")                     \
      .Input("weight_decay: Tscalar")               \
      .Input("learning_rate: Tscalar")              \
      .Input("gradient: T")                         \
      .Input("param: resource")                     \
      .Input("exp_avg: resource")                   \
      .Input("exp_avg_sq_row: resource")            \
      .Input("exp_avg_sq_col: resource")            \
      .Input("exp_avg_sq: resource")                \
      .Attr("T: {" TSO_FLOAT_TYPES "}")             \
      .Attr("Tscalar: {float, double}")             \
      .Attr("enable_scale_parameter: bool = false") \
      .Attr("enable_first_moment: bool = false")    \
      .Attr("enable_weight_decay: bool = false")    \
      .SetShapeFn(InferAdafactorShape)

TSO_REGISTER_ADAFACTOR("FusedAdaFactor");

TSO_REGISTER_ADAFACTOR("FusedAdaFactorWithGlobalNorm").Input("global_norm: Tscalar");

// `gradient` holds one slice of `param` for each index; those of a repeated index are summed.
TSO_REGISTER_ADAFACTOR("SparseOps>SparseFusedAdaFactor")
    .Input("global_norm: Tscalar")
    .Input("indices: Tindices")
    .Attr("Tindices: {int32, int64}");

}  // namespace
}  // namespace tso
