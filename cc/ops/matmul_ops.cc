#include "cc/ops/shape_inference.h"

namespace tso {
namespace {

// Returns attr `name`, or `default_value` if the op has no such attr.
template <class T>
T GetAttrOrDefault(InferenceContext* c, const char* name, T default_value) {
  T value;
  return c->GetAttr(name, &value).ok() ? value : default_value;
}

Status RequireCoordinates(InferenceContext* c, int input, DimensionHandle* entry_count) {
  ShapeHandle coordinates;
  ABSL_RETURN_IF_ERROR(c->Merge(c->input(input), c->Matrix(c->UnknownDim(), 2), &coordinates));
  *entry_count = c->Dim(coordinates, 0);
  return absl::OkStatus();
}

Status InferProductDimensions(InferenceContext* c, DimensionHandle* row_count,
                              DimensionHandle* width) {
  DimensionHandle entry_count, inner_dimension;
  ShapeHandle a, b, unused;
  ABSL_RETURN_IF_ERROR(RequireCoordinates(c, 0, &entry_count));
  ABSL_RETURN_IF_ERROR(c->Merge(c->input(1), c->Vector(entry_count), &unused));
  ABSL_RETURN_IF_ERROR(c->Merge(c->input(2), c->Vector(2), &unused));
  ABSL_RETURN_IF_ERROR(c->MakeShapeFromShapeTensor(2, &a));
  ABSL_RETURN_IF_ERROR(c->WithRank(a, 2, &a));
  ABSL_RETURN_IF_ERROR(
      c->WithRank(GetOperandShape(c, 3, GetAttrOrDefault(c, "Tb", tensorflow::DT_FLOAT)), 2, &b));
  const bool adjoint_a = GetAttrOrDefault(c, "adjoint_a", false),
             adjoint_b = GetAttrOrDefault(c, "adjoint_b", false);
  ABSL_RETURN_IF_ERROR(c->Merge(c->Dim(a, !adjoint_a), c->Dim(b, adjoint_b), &inner_dimension));
  *row_count = c->Dim(a, adjoint_a);
  *width = c->Dim(b, !adjoint_b);
  return absl::OkStatus();
}

Status InferMatMulShape(InferenceContext* c) {
  DimensionHandle row_count, width;
  ABSL_RETURN_IF_ERROR(InferProductDimensions(c, &row_count, &width));
  for (int i = 1; i < c->num_outputs(); ++i) c->set_output(i, c->Matrix(c->UnknownDim(), width));
  return SetMatrixOutput(c, 0, row_count, width);
}

Status InferMatMulRowsShape(InferenceContext* c) {
  DimensionHandle unused, width;
  ABSL_RETURN_IF_ERROR(InferProductDimensions(c, &unused, &width));
  const DimensionHandle row_count = c->UnknownDim();
  c->set_output(0, c->Vector(row_count));
  return SetMatrixOutput(c, 1, row_count, width);
}

// Each entry (m, k) of A adds row k of b to row m of the product. a_values is never read.
REGISTER_OP("BinarySparseTensorDenseMatMul")
    .Input("a_indices: Tindices")
    .Input("a_values: T")
    .Input("a_shape: int64")
    .Input("b: T")
    .Output("product: T")
    .Attr("T: {" TSO_NUMERIC_TYPES "}")
    .Attr("Tindices: {int32, int64} = DT_INT64")
    .Attr("adjoint_a: bool = false")
    .Attr("adjoint_b: bool = false")
    .SetShapeFn(InferMatMulShape);

// The general product. `b` is a tensor of T or the handle of such a variable, which is read in
// place. `a_values` are weights of type T or, with `binary`, ignored. With num_rows = 1,
// `row_count` saves the row (with `adjoint_b`, the column) of `b` that each entry reads, for the
// gradient of `a_values`. It is not computed in a graph that does not use it.
REGISTER_OP("SparseOps>SparseDenseMatMul")
    .Input("a_indices: Tindices")
    .Input("a_values: Tvalues")
    .Input("a_shape: int64")
    .Input("b: Tb")
    .Output("product: T")
    .Output("rows: num_rows * T")
    .Attr("T: {" TSO_NUMERIC_TYPES "}")
    .Attr("Tindices: {int32, int64} = DT_INT64")
    .Attr("Tvalues: type")
    .Attr("Tb: {" TSO_NUMERIC_TYPES ", resource}")
    .Attr("binary: bool = false")
    .Attr("adjoint_a: bool = false")
    .Attr("adjoint_b: bool = false")
    .Attr("num_rows: int >= 0 = 0")
    .SetIsStateful()
    .SetShapeFn(InferMatMulShape);

// The rows of the product for which A has entries, ascending: the gradient of a table.
REGISTER_OP("SparseOps>SparseDenseMatMulRows")
    .Input("a_indices: Tindices")
    .Input("a_values: Tvalues")
    .Input("a_shape: int64")
    .Input("b: T")
    .Output("rows: int64")
    .Output("values: T")
    .Attr("T: {" TSO_NUMERIC_TYPES "}")
    .Attr("Tindices: {int32, int64} = DT_INT64")
    .Attr("Tvalues: type")
    .Attr("binary: bool = false")
    .Attr("adjoint_a: bool = false")
    .SetShapeFn(InferMatMulRowsShape);

// SparseDenseMatMulRows as a deferred gradient, whose sums ApplyUpdates computes without storing
// them. It is stateful to prevent constant folding, because a graph cannot serialize the variant.
REGISTER_OP("SparseOps>DeferredMatMulRows")
    .Input("a_indices: Tindices")
    .Input("a_values: Tvalues")
    .Input("a_shape: int64")
    .Input("b: T")
    .Output("gradient: variant")
    .Attr("T: {float, double}")
    .Attr("Tindices: {int32, int64} = DT_INT64")
    .Attr("Tvalues: type")
    .Attr("binary: bool = false")
    .Attr("adjoint_a: bool = false")
    .SetIsStateful()
    .SetShapeFn(SetScalarOutputs);

// dots[e] = left[i] . right[j], where indices[e] is (i, j) or, if `swap_indices`, (j, i): the
// gradient of a_values. `right` is a tensor of T or the handle of such a variable.
REGISTER_OP("SparseOps>SampledDots")
    .Input("indices: Tindices")
    .Input("left: T")
    .Input("right: Tright")
    .Output("dots: T")
    .Attr("T: {" TSO_FLOAT_TYPES "}")
    .Attr("Tindices: {int32, int64} = DT_INT64")
    .Attr("Tright: {" TSO_FLOAT_TYPES ", resource}")
    .Attr("swap_indices: bool = false")
    .SetIsStateful()
    .SetShapeFn([](InferenceContext* c) -> Status {
      DimensionHandle entry_count;
      ABSL_RETURN_IF_ERROR(RequireCoordinates(c, 0, &entry_count));
      c->set_output(0, c->Vector(entry_count));
      return absl::OkStatus();
    });

}  // namespace
}  // namespace tso
