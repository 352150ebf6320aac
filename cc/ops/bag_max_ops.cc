// `rows` holds one row for each id of a feature. `mask` has the shape of the ids, and is false for
// those that take no part. `partition` holds the tensors of the feature's BagLayout (see
// cc/ops/bag_features.h), which their number identifies.
#include "cc/ops/bag_features.h"
#include "cc/ops/shape_inference.h"

namespace tso {
namespace {

// Infers the shape of the maxima. `trailing_input_count` inputs follow `partition`.
Status InferMaximaShape(InferenceContext* c, int trailing_input_count, DimensionHandle* bag_count,
                        DimensionHandle* width) {
  BagFeature feature;
  ABSL_RETURN_IF_ERROR(ReadBagMaxFeature(c, c->num_inputs() - trailing_input_count, &feature));
  ShapeHandle rows;
  ABSL_RETURN_IF_ERROR(c->WithRank(c->input(0), 2, &rows));
  *width = c->Dim(rows, 1);
  return InferBagCount(c, feature, bag_count);
}

#define TSO_REGISTER_BAG_MAX(name)                   \
  REGISTER_OP(name)                                  \
      .Input("rows: T")                              \
      .Input("mask: bool")                           \
      .Input("partition: Tpartition")                \
      .Attr("T: {float, double}")                    \
      .Attr("Tpartition: list({int32, int64}) >= 0") \
      .Attr("feature_name: string")

// Outputs the element-wise maximum of each bag, or zeros if the bag is empty. NaN propagates.
TSO_REGISTER_BAG_MAX("SparseOps>BagMax")
    .Output("maxima: T")
    .SetShapeFn([](InferenceContext* c) -> Status {
      DimensionHandle bag_count, width;
      ABSL_RETURN_IF_ERROR(InferMaximaShape(c, 0, &bag_count, &width));
      return SetMatrixOutput(c, 0, bag_count, width);
    });

// Divides each element of `grad` equally among the rows of its bag that are not less than `maxima`.
TSO_REGISTER_BAG_MAX("SparseOps>BagMaxGrad")
    .Input("maxima: T")
    .Input("grad: T")
    .Output("row_grads: T")
    .SetShapeFn([](InferenceContext* c) -> Status {
      DimensionHandle bag_count, width;
      ABSL_RETURN_IF_ERROR(InferMaximaShape(c, 2, &bag_count, &width));
      ShapeHandle shape = c->Matrix(bag_count, width);
      for (int i = c->num_inputs() - 2; i < c->num_inputs(); ++i) {
        ABSL_RETURN_IF_ERROR(c->Merge(shape, c->input(i), &shape));
      }
      c->set_output(0, c->input(0));
      return absl::OkStatus();
    });

}  // namespace
}  // namespace tso
