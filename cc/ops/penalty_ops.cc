#include "cc/ops/shape_inference.h"
#include "tensorflow/core/framework/common_shape_fns.h"

namespace tso {
namespace {

// The sum of l1 * |w| + l2 * w * w over `values`.
REGISTER_OP("SparseOps>Penalty")
    .Input("values: T")
    .Input("l1: double")
    .Input("l2: double")
    .Output("penalty: double")
    .Attr("T: {" TSO_FLOAT_TYPES "}")
    .SetShapeFn(tensorflow::shape_inference::ScalarShape);

// l1 * sign(w) + 2 * l2 * w for each of `values`.
REGISTER_OP("SparseOps>PenaltyGrad")
    .Input("values: T")
    .Input("l1: double")
    .Input("l2: double")
    .Output("gradient: T")
    .Attr("T: {" TSO_FLOAT_TYPES "}")
    .SetShapeFn(tensorflow::shape_inference::UnchangedShape);

// PenaltyGrad plus a sparse gradient, which TensorFlow would first convert to a dense tensor.
REGISTER_OP("SparseOps>PenaltyGradWithSlices")
    .Input("values: T")
    .Input("l1: double")
    .Input("l2: double")
    .Input("slices: T")
    .Input("indices: int64")
    .Output("gradient: T")
    .Attr("T: {" TSO_FLOAT_TYPES "}")
    .SetShapeFn(tensorflow::shape_inference::UnchangedShape);

}  // namespace
}  // namespace tso
