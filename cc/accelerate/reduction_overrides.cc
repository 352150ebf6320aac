// Overrides of the segment reductions and their gradients, the sparse matmul, and unique.
#include <cmath>

#include "absl/strings/match.h"
#include "cc/accelerate/kernel_override.h"
#include "cc/core/base/array_ops.h"
#include "cc/core/optimizers/update.h"
#include "cc/core/sparse/sparse_matmul.h"
#include "cc/kernels/unique_kernels.h"

namespace tso {
namespace {

// Reads a positive row count that fits in int32, to which TensorFlow's kernels narrow it.
Status ReadRowCount(const Tensor& tensor, Index* row_count) {
  ABSL_RETURN_IF_ERROR(ReadInteger(tensor, row_count));
  TSO_FALL_BACK_UNLESS(0 < *row_count && *row_count <= INT32_MAX);
  return absl::OkStatus();
}

// Returns the row splits that `count` segments would have if `segment_ids` were sorted.
Buffer<Index> ComputeSortedRowSplits(ParallelExecutor& executor, const CheckedIds& segment_ids,
                                     Index count) {
  if (segment_ids.summary.sorted) {
    return ComputeRowSplits(executor, {segment_ids.ids.data()}, segment_ids.count, count);
  }
  const Groups groups =
      GroupByKey(executor, segment_ids.count, segment_ids.as_column(), segment_ids.as_column());
  return ComputeRowSplits(executor, {groups.members.data()}, segment_ids.count, count);
}

// The base class of ops that take rows, indices, segment_ids and an optional row count.
class SparseSegmentBase : public KernelOverride {
 public:
  explicit SparseSegmentBase(OpKernelConstruction* context)
      : KernelOverride(context),
        is_sum_(absl::StrContains(type_string(), "Sum")),
        is_mean_(absl::StrContains(type_string(), "Mean")) {}

 protected:
  static Status CheckShapes(OpKernelContext* context) {
    const Tensor &rows = context->input(0), &indices = context->input(1);
    TSO_FALL_BACK_UNLESS(!IsBelowMinWork(indices.NumElements(), GetRowWidth(rows)));
    TSO_FALL_BACK_UNLESS(rows.dims() >= 1 && rows.NumElements() > 0 &&
                         rows.dim_size(0) <= INT32_MAX);
    TSO_FALL_BACK_UNLESS(indices.dims() == 1 && indices.IsSameSize(context->input(2)));
    return absl::OkStatus();
  }

  // Returns the scale factor of each of `count` segments, in the accumulator type of `type`.
  AlignedBuffer ComputeSegmentScales(ParallelExecutor& executor, DType type,
                                     const Index* row_splits, Index count) const {
    return DispatchAccumulatorType(type, [&](auto zero) {
      using T = decltype(zero);
      Buffer<T> scales(count);
      executor.ParallelFor(count, kMinElementsPerTask, [&](Index begin, Index end) {
        for (Index s = begin; s < end; ++s) {
          const T size = std::max<Index>(row_splits[s + 1] - row_splits[s], 1);
          scales[s] = 1 / (is_mean_ ? size : std::sqrt(size));
        }
      });
      return AlignedBuffer(std::move(scales));
    });
  }

  const bool is_sum_, is_mean_;
};

class SparseSegmentKernel : public SparseSegmentBase {
 public:
  using SparseSegmentBase::SparseSegmentBase;

 private:
  Status TryRun(OpKernelContext* context, ParallelExecutor& executor) const override {
    ABSL_RETURN_IF_ERROR(CheckShapes(context));
    const Tensor& data = context->input(0);
    const bool has_num_segments = num_inputs() == 4;
    Index count = INT32_MAX;
    if (has_num_segments) {
      ABSL_RETURN_IF_ERROR(ReadRowCount(context->input(3), &count));
    }
    CheckedIds segment_ids;
    ABSL_RETURN_IF_ERROR(segment_ids.Read(executor, context->input(2), "segment_ids", count));
    TSO_FALL_BACK_UNLESS(segment_ids.summary.sorted);
    if (!has_num_segments) count = segment_ids.ids.data()[segment_ids.count - 1] + 1;
    tensorflow::TensorShape shape;
    ABSL_RETURN_IF_ERROR(ConcatenateShapes({count}, data, 1, &shape));

    RecordTensorAccess(data);
    const MatrixView table = AsMatrixView(data);
    AlignedBuffer sums(shape.num_elements(), GetElementSize(table.type));
    const Int64Ids ids(executor, AsMatrixView(context->input(1)), segment_ids.count);
    const Buffer<Index> row_splits =
        ComputeRowSplits(executor, {segment_ids.ids.data()}, segment_ids.count, count);
    const AlignedBuffer scales =
        is_sum_ ? AlignedBuffer()
                : ComputeSegmentScales(executor, table.type, row_splits.data(), count);
    Segments segments{count, row_splits.data(), {ids.data()}, {}, scales.raw_data()};
    segments.source_limit = data.dim_size(0);
    TSO_FALL_BACK_UNLESS(PoolSegments(executor, table, table.stride, segments,
                                      {table.type, sums.raw_data(), table.stride}));
    return SetOutput(context, 0, std::move(sums), shape.dim_sizes());
  }
};

// Multiplies the transposed segment matrix by the upstream gradient. With a second output (GradV2),
// it outputs only the rows in `indices`, and their ids.
class SparseSegmentGradKernel : public SparseSegmentBase {
 public:
  using SparseSegmentBase::SparseSegmentBase;

 private:
  Status TryRun(OpKernelContext* context, ParallelExecutor& executor) const override {
    ABSL_RETURN_IF_ERROR(CheckShapes(context));
    const Tensor& gradient = context->input(0);
    Index row_count;
    ABSL_RETURN_IF_ERROR(ReadRowCount(context->input(3), &row_count));
    tensorflow::TensorShape shape;
    ABSL_RETURN_IF_ERROR(ConcatenateShapes({row_count}, gradient, 1, &shape));
    CheckedIds ids, segment_ids;
    ABSL_RETURN_IF_ERROR(ids.Read(executor, context->input(1), "indices", row_count));
    ABSL_RETURN_IF_ERROR(
        segment_ids.Read(executor, context->input(2), "segment_ids", gradient.dim_size(0)));

    const MatrixView upstream = AsMatrixView(gradient);
    const Index count = gradient.dim_size(0), width = upstream.stride;
    const AlignedBuffer scaled(is_sum_ ? 0 : count,
                               width * GetElementSize(GetAccumulatorType(upstream.type)));
    const MutableMatrixView scaled_rows{GetAccumulatorType(upstream.type), scaled.raw_data(),
                                        width};
    if (!is_sum_) {
      const Buffer<Index> row_splits = ComputeSortedRowSplits(executor, segment_ids, count);
      const AlignedBuffer scales =
          ComputeSegmentScales(executor, upstream.type, row_splits.data(), count);
      ConvertRows(upstream, scaled_rows, count, width, scales.raw_data());
    }
    const MatrixView rows = is_sum_ ? upstream : scaled_rows;
    KeyedSegments keyed_segments =
        SegmentByKey(executor, ids.count, ids.as_column(), segment_ids.as_column());
    if (num_outputs() == 1) {
      AlignedBuffer sums(row_count, width * GetElementSize(upstream.type));
      if (keyed_segments.groups.count < row_count) {
        FillZero(executor, sums.raw_data(), row_count * width * GetElementSize(upstream.type));
      }
      PoolSegments(executor, rows, width, keyed_segments.segments,
                   {upstream.type, sums.raw_data(), width}, keyed_segments.groups.keys.data());
      return SetOutput(context, 0, std::move(sums), shape.dim_sizes());
    }
    KeyedSums sparse_gradient =
        ComputeSums(executor, {rows, width, std::move(keyed_segments)}, upstream.type);
    ABSL_RETURN_IF_ERROR(
        SetIdsOutput(context, 1, std::move(sparse_gradient.keys), sparse_gradient.count));
    return SetOutput(context, 0, std::move(sparse_gradient.sums),
                     GetShapeWithRowCount(gradient, sparse_gradient.count));
  }
};

// Adds the rows in input order, and therefore rounds exactly as TensorFlow does.
class UnsortedSegmentSumKernel : public KernelOverride {
 public:
  using KernelOverride::KernelOverride;

 private:
  Status TryRun(OpKernelContext* context, ParallelExecutor& executor) const override {
    const Tensor &data = context->input(0), &segment_ids = context->input(1);
    TSO_FALL_BACK_UNLESS(
        segment_ids.dims() >= 1 && data.NumElements() > 0 &&
        tensorflow::TensorShapeUtils::StartsWith(data.shape(), segment_ids.shape()));
    const Index count = segment_ids.NumElements(), width = data.NumElements() / count;
    TSO_FALL_BACK_UNLESS(!IsBelowMinWork(count, width));
    Index row_count;
    ABSL_RETURN_IF_ERROR(ReadRowCount(context->input(2), &row_count));
    tensorflow::TensorShape shape;
    ABSL_RETURN_IF_ERROR(ConcatenateShapes({row_count}, data, segment_ids.dims(), &shape));
    const Int64Ids ids(executor, AsMatrixView(segment_ids), count);
    TSO_FALL_BACK_UNLESS(
        SummarizeIds(executor, ids.data(), count, row_count).in_range ||
        std::all_of(ids.data(), ids.data() + count, [=](Index id) { return id < row_count; }));

    const DType type = ToCoreType(data.dtype());
    AlignedBuffer sums(shape.num_elements(), GetElementSize(type));
    FillZero(executor, sums.raw_data(), shape.num_elements() * GetElementSize(type));
    ScatterAddRows(executor, 1, {type, data.data(), width}, ids.data(), count,
                   {type, sums.raw_data(), width});
    return SetOutput(context, 0, std::move(sums), shape.dim_sizes());
  }
};

class MatMulKernel : public KernelOverride {
 public:
  explicit MatMulKernel(OpKernelConstruction* context)
      : KernelOverride(context),
        adjoint_a_(GetAttr<bool>(context, "adjoint_a")),
        adjoint_b_(GetAttr<bool>(context, "adjoint_b")) {}

 private:
  Status TryRun(OpKernelContext* context, ParallelExecutor& executor) const override {
    const Tensor &values = context->input(1), &b = context->input(3);
    TSO_FALL_BACK_UNLESS(values.dims() == 1 && b.dims() == 2);
    std::array<Index, 2> a_shape{};
    Status shape_status = ReadMatrixShape(context->input(2), "a_shape", &a_shape);
    const Index row_count = a_shape[adjoint_a_], width = b.dim_size(!adjoint_b_);
    tensorflow::TensorShape shape;
    shape_status.Update(tensorflow::TensorShape::BuildTensorShape({row_count, width}, &shape));
    if (!shape_status.ok()) return FailWithInvalidArgument(context, shape_status.message());
    TSO_FALL_BACK_UNLESS(b.NumElements() > 0 && !IsBelowMinWork(values.NumElements(), width));
    TSO_FALL_BACK_UNLESS(a_shape[!adjoint_a_] == b.dim_size(adjoint_b_));
    CheckedCoordinates entries;
    ABSL_RETURN_IF_ERROR(entries.Read(executor, context->input(0), "a_indices", a_shape));
    TSO_FALL_BACK_UNLESS(entries.count == values.NumElements());

    RecordTensorAccess(b);
    const MatrixView rows = AsMatrixView(b);
    const AlignedBuffer float_values =
        IsHalfPrecision(rows.type) ? ConvertToFloat(executor, AsMatrixView(values), entries.count)
                                   : AlignedBuffer();
    const Weights weights{Weights::kReal,
                          IsHalfPrecision(rows.type) ? float_values.raw_data() : values.data(),
                          GetElementSize(GetAccumulatorType(rows.type))};
    const SparseMatrix a{row_count,
                         entries.count,
                         entries.as_column(adjoint_a_),
                         entries.as_column(!adjoint_a_),
                         entries.summaries[adjoint_a_].sorted,
                         weights};
    return SetOutput(context, 0, MatMul(executor, a, {rows, width, false, adjoint_b_}),
                     shape.dim_sizes());
  }

  const bool adjoint_a_, adjoint_b_;
};

// Returns whether any element of `x` is subnormal. Bits is the unsigned integer of the same size.
template <class Bits, int kMantissaBits>
bool HasSubnormal(const Tensor& x) {
  const auto* bits = static_cast<const Bits*>(x.data());
  Bits subnormal_bits = 0;
  for (Index i = 0, size = x.NumElements(); i < size; ++i) {
    const Bits magnitude = bits[i] << 1;  // Drops the sign bit.
    const Bits exponent = magnitude >> (kMantissaBits + 1);
    subnormal_bits |= exponent == 0 ? magnitude : 0;
  }
  return subnormal_bits != 0;
}

class UniqueKernel : public KernelOverride {
 public:
  using KernelOverride::KernelOverride;

 private:
  Status TryRun(OpKernelContext* context, ParallelExecutor& executor) const override {
    const Tensor& x = context->input(0);
    TSO_FALL_BACK_UNLESS(!IsBelowMinWork(x.NumElements(), 1) && x.NumElements() <= INT32_MAX);
    // TensorFlow's kernel treats subnormal values as zero.
    TSO_FALL_BACK_UNLESS(x.dtype() != tensorflow::DT_FLOAT || !(HasSubnormal<uint32_t, 23>(x)));
    TSO_FALL_BACK_UNLESS(x.dtype() != tensorflow::DT_DOUBLE || !(HasSubnormal<uint64_t, 52>(x)));
    return RunUnique(context, executor, false, 0);
  }
};

}  // namespace

std::vector<OverriddenOp> GetReductionOverrides() {
  std::vector<OverriddenOp> ops = {{"SparseTensorDenseMatMul", CreateKernel<MatMulKernel>},
                                   {"UnsortedSegmentSum", CreateKernel<UnsortedSegmentSumKernel>}};
  for (const std::string name : {"SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN"}) {
    ops.push_back({name, CreateKernel<SparseSegmentKernel>});
    ops.push_back({name + "WithNumSegments", CreateKernel<SparseSegmentKernel>});
    ops.push_back({name + "Grad", CreateKernel<SparseSegmentGradKernel>});
    ops.push_back({name + "GradV2", CreateKernel<SparseSegmentGradKernel>});
  }
  // Half precision is excluded: TensorFlow distinguishes its 0 from -0 unless their hashes collide.
  for (const char* name : {"Unique", "UniqueWithCounts"}) {
    ops.push_back({name,
                   CreateKernel<UniqueKernel>,
                   {tensorflow::DT_INT32, tensorflow::DT_INT64, tensorflow::DT_STRING,
                    tensorflow::DT_FLOAT, tensorflow::DT_DOUBLE}});
  }
  return ops;
}

}  // namespace tso
