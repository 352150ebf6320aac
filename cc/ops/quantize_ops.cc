#include "cc/core/sparse/quantized_rows.h"

#include "cc/ops/shape_inference.h"

namespace tso {
namespace {

// Quantizes a floating-point matrix, or a variable that holds one, to the row format of
// cc/core/sparse/quantized_rows.h.
REGISTER_OP("SparseOps>QuantizeRows")
    .Input("table: Ttable")
    .Output("rows: uint8")
    .Attr("Ttable: {" TSO_FLOAT_TYPES ", resource}")
    .Attr("bits: int")
    .SetIsStateful()
    .SetShapeFn([](InferenceContext* c) -> Status {
      tensorflow::DataType type;
      int bits;
      ABSL_RETURN_IF_ERROR(c->GetAttr("Ttable", &type));
      ABSL_RETURN_IF_ERROR(c->GetAttr("bits", &bits));
      ShapeHandle table;
      ABSL_RETURN_IF_ERROR(c->WithRank(GetOperandShape(c, 0, type), 2, &table));
      const Index width = c->Value(c->Dim(table, 1));
      const bool is_width_known = 0 < width && width <= Index{1} << 40;
      return SetMatrixOutput(
          c, 0, c->Dim(table, 0),
          c->MakeDim(is_width_known ? GetQuantizedRowBytes(GetQuantizedType(bits), width) : -1));
    });

}  // namespace
}  // namespace tso
