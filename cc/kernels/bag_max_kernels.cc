#include <cstring>

#include "cc/core/sparse/segment_max.h"
#include "cc/kernels/common/bag_reader.h"

namespace tso {
namespace {

// Reads the bags as a lookup in the table `rows`, in which each id is its own position.
class BagMaxBaseKernel : public Kernel {
 public:
  // `trailing_input_count` inputs follow `partition`.
  BagMaxBaseKernel(OpKernelConstruction* context, int trailing_input_count) : Kernel(context) {
    OP_REQUIRES_OK(context,
                   ReadBagMaxFeature(context, num_inputs() - trailing_input_count, &feature_));
  }

 private:
  // `reader` has validated the shapes, and has not read the bags yet.
  virtual Status RunOnBags(OpKernelContext* context, ParallelExecutor& executor,
                           BagReader& reader) const = 0;

  Status Run(OpKernelContext* context, ParallelExecutor& executor) const final {
    const Tensor &rows = context->input(0), &mask = context->input(1);
    const Index id_count = mask.NumElements();
    TSO_REQUIRE(rows.dims() == 2 && rows.dim_size(0) == id_count,
                "rows must be a matrix with one row for each of the ", id_count,
                " elements of mask, got ", DescribeTensor(rows));
    if (rows.dim_size(1) > kMaxTableWidth) throw std::bad_alloc();

    Buffer<Index> positions(id_count);
    const bool* const is_included = mask.flat<bool>().data();
    const Index padding_id = *feature_.options.padding_id;
    executor.ParallelFor(id_count, kMinElementsPerTask, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) positions[i] = is_included[i] ? i : padding_id;
    });
    const Tensor ids = MakeTensor(tensorflow::DT_INT64, mask.shape(), std::move(positions));
    BagReader reader(context, feature_, ids,
                     {id_count, rows.dim_size(1), ToCoreType(rows.dtype())});
    ABSL_RETURN_IF_ERROR(reader.ReadShapes());
    return RunOnBags(context, executor, reader);
  }

  BagFeature feature_;
};

class BagMaxKernel : public BagMaxBaseKernel {
 public:
  explicit BagMaxKernel(OpKernelConstruction* context) : BagMaxBaseKernel(context, 0) {}

 private:
  Status RunOnBags(OpKernelContext* context, ParallelExecutor& executor,
                   BagReader& reader) const override {
    const MatrixView rows = AsMatrixView(context->input(0));
    AlignedBuffer maxima(reader.bag_count(), reader.width() * GetElementSize(rows.type));
    ABSL_RETURN_IF_ERROR(reader.ReadBags(executor));
    ComputeSegmentMax(executor, rows, reader.bags().segments(),
                      {rows.type, maxima.raw_data(), reader.width()});
    return SetOutput(context, 0, std::move(maxima), {reader.bag_count(), reader.width()});
  }
};

class BagMaxGradientKernel : public BagMaxBaseKernel {
 public:
  explicit BagMaxGradientKernel(OpKernelConstruction* context) : BagMaxBaseKernel(context, 2) {}

 private:
  Status RunOnBags(OpKernelContext* context, ParallelExecutor& executor,
                   BagReader& reader) const override {
    const Tensor &maxima = context->input(num_inputs() - 2),
                 &grad = context->input(num_inputs() - 1);
    const Index id_count = reader.id_count(), width = reader.width();
    TSO_REQUIRE(grad.dims() == 2 && grad.dim_size(0) == reader.bag_count() &&
                    grad.dim_size(1) == width && maxima.shape() == grad.shape(),
                "maxima and grad must have shape [", reader.bag_count(), ",", width, "], got ",
                DescribeTensor(maxima), " and ", DescribeTensor(grad));
    ABSL_RETURN_IF_ERROR(reader.ReadBags(executor));

    const MatrixView rows = AsMatrixView(context->input(0));
    const Index bytes_per_row = width * GetElementSize(rows.type);
    AlignedBuffer row_gradients(id_count, bytes_per_row);
    const MutableMatrixView output{rows.type, row_gradients.raw_data(), width};
    if (reader.bags().size() < id_count && width > 0) {
      const bool* const is_included = context->input(1).flat<bool>().data();
      executor.ParallelFor(id_count, GetRowsPerTask(width), [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) {
          if (!is_included[i]) std::memset(output.Slice(i).data, 0, bytes_per_row);
        }
      });
    }
    ComputeSegmentMaxGradient(executor, rows, reader.bags().segments(), AsMatrixView(maxima),
                              AsMatrixView(grad), output);
    return SetOutput(context, 0, std::move(row_gradients), {id_count, width});
  }
};

TSO_REGISTER_KERNEL("SparseOps>BagMax", BagMaxKernel);
TSO_REGISTER_KERNEL("SparseOps>BagMaxGrad", BagMaxGradientKernel);

}  // namespace
}  // namespace tso
