// Values come in order of first appearance or, if `sorted`, ascending with NaNs last. Each NaN is
// distinct, and -0 equals 0.
#include "cc/ops/shape_inference.h"

namespace tso {
namespace {

Status InferUniqueShape(InferenceContext* c) {
  int batch_dims = 0;
  if (c->num_outputs() == 4) {
    ABSL_RETURN_IF_ERROR(c->GetAttr("batch_dims", &batch_dims));
  }
  ShapeHandle x;
  ABSL_RETURN_IF_ERROR(c->WithRank(c->input(0), int64_t{batch_dims} + 1, &x));
  const ShapeHandle unique_shape = c->Vector(c->UnknownDim());
  c->set_output(0, unique_shape);
  c->set_output(1, x);
  if (c->num_outputs() > 2) c->set_output(2, unique_shape);
  if (c->num_outputs() > 3) {
    DimensionHandle row_splits_size;
    ABSL_RETURN_IF_ERROR(c->Subshape(x, 0, -1, &x));
    ABSL_RETURN_IF_ERROR(c->Add(c->NumElements(x), 1, &row_splits_size));
    c->set_output(3, c->Vector(row_splits_size));
  }
  return absl::OkStatus();
}

#define TSO_REGISTER_UNIQUE(name)                                                \
  REGISTER_OP(name)                                                              \
      .Input("x: T")                                                             \
      .Output("y: T")                                                            \
      .Output("idx: out_idx")                                                    \
      .Attr(                                                                     \
          "T: {int8, int16, int32, int64, uint8, uint16, uint32, uint64, bool, " \
          "string, " TSO_FLOAT_TYPES "}")                                        \
      .Attr("out_idx: {int32, int64} = DT_INT32")                                \
      .Attr("sorted: bool = false")                                              \
      .SetShapeFn(InferUniqueShape)

TSO_REGISTER_UNIQUE("SparseOps>Unique");

TSO_REGISTER_UNIQUE("SparseOps>UniqueWithCounts").Output("count: out_idx");

// Processes each innermost row of `x` independently. `row_splits` partitions `y` and `count`.
TSO_REGISTER_UNIQUE("SparseOps>UniqueByRow")
    .Output("count: out_idx")
    .Output("row_splits: int64")
    .Attr("batch_dims: int >= 1");

}  // namespace
}  // namespace tso
