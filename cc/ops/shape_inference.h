// Helpers shared by the shape functions.
#ifndef TSO_OPS_SHAPE_INFERENCE_H_
#define TSO_OPS_SHAPE_INFERENCE_H_

#include "absl/status/status_macros.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

#define TSO_FLOAT_TYPES "half, bfloat16, float, double"
#define TSO_NUMERIC_TYPES TSO_FLOAT_TYPES ", int32, complex64, complex128"

namespace tso {

using absl::Status;
using tensorflow::shape_inference::DimensionHandle;
using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::ShapeHandle;

// Returns the shape of the variable if `type` is DT_RESOURCE, and otherwise that of the input.
inline ShapeHandle GetOperandShape(InferenceContext* c, int input,
                                   tensorflow::DataType type = tensorflow::DT_RESOURCE) {
  if (type != tensorflow::DT_RESOURCE) return c->input(input);
  const auto* variable = c->input_handle_shapes_and_types(input);
  return variable == nullptr || variable->empty() ? c->UnknownShape() : variable->front().shape;
}

// Rejects a static shape whose element count overflows, on which TensorFlow's graph optimizer
// aborts.
inline Status SetMatrixOutput(InferenceContext* c, int output, DimensionHandle row_count,
                              DimensionHandle width) {
  if (int64_t size; __builtin_mul_overflow(c->Value(row_count), c->Value(width), &size)) {
    return absl::InvalidArgumentError(
        absl::StrCat("output shape [", c->Value(row_count), ",", c->Value(width),
                     "] has too many elements: the count overflows int64"));
  }
  c->set_output(output, c->Matrix(row_count, width));
  return absl::OkStatus();
}

inline Status SetScalarOutputs(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Scalar());
  return absl::OkStatus();
}

inline Status RequireScalars(InferenceContext* c, std::initializer_list<int> inputs) {
  ShapeHandle unused;
  for (const int input : inputs) ABSL_RETURN_IF_ERROR(c->WithRank(c->input(input), 0, &unused));
  return absl::OkStatus();
}

// `slices` must hold one slice of `variable` for each of `indices`.
inline Status RequireSlices(InferenceContext* c, ShapeHandle slices, ShapeHandle indices,
                            ShapeHandle variable) {
  ABSL_RETURN_IF_ERROR(c->WithRank(indices, 1, &indices));
  ABSL_RETURN_IF_ERROR(c->WithRankAtLeast(variable, 1, &variable));
  ABSL_RETURN_IF_ERROR(c->ReplaceDim(variable, 0, c->Dim(indices, 0), &variable));
  return c->Merge(slices, variable, &slices);
}

}  // namespace tso

#endif  // TSO_OPS_SHAPE_INFERENCE_H_
