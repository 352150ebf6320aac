#include "cc/ops/shape_inference.h"
#include "tensorflow/core/framework/common_shape_fns.h"

namespace tso {
namespace {

// Sums the slices of each unique index, and outputs them by ascending index. `indices` must be in
// [0, `height`). Tsum is T or, for half precision, float.
REGISTER_OP("SparseOps>SumDuplicates")
    .Input("indices: Tindices")
    .Input("values: T")
    .Input("height: int64")
    .Output("rows: Tindices")
    .Output("sums: Tsum")
    .Attr("T: {" TSO_NUMERIC_TYPES "}")
    .Attr("Tsum: {" TSO_NUMERIC_TYPES "}")
    .Attr("Tindices: {int32, int64}")
    .SetShapeFn([](InferenceContext* c) -> Status {
      ABSL_RETURN_IF_ERROR(RequireSlices(c, c->input(1), c->input(0), c->input(1)));
      ABSL_RETURN_IF_ERROR(RequireScalars(c, {2}));
      const DimensionHandle count = c->UnknownDim();
      ShapeHandle sums;
      ABSL_RETURN_IF_ERROR(c->ReplaceDim(c->input(1), 0, count, &sums));
      c->set_output(0, c->Vector(count));
      c->set_output(1, sums);
      return absl::OkStatus();
    });

// Accumulates in double and in a fixed order, so that a gradient's norm does not depend on the
// thread count.
REGISTER_OP("SparseOps>SumOfSquares")
    .Input("values: T")
    .Output("sum: double")
    .Attr("T: {" TSO_FLOAT_TYPES "}")
    .SetShapeFn(tensorflow::shape_inference::ScalarShape);

}  // namespace
}  // namespace tso
