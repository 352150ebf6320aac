#include "cc/kernels/common/bag_reader.h"

namespace tso {
namespace {

constexpr Index kMaxBagCount = Index{1} << 56;

Status CheckIntegerTensor(const Tensor& tensor, std::string_view name, int min_rank, int max_rank) {
  TSO_REQUIRE(tensorflow::DataTypeIsInteger(tensor.dtype()) && min_rank <= tensor.dims() &&
                  tensor.dims() <= max_rank,
              name, " must be int32 or int64 of rank ", min_rank,
              min_rank < max_rank ? absl::StrCat(" or ", max_rank) : "", ", got ",
              DescribeTensor(tensor));
  return absl::OkStatus();
}

}  // namespace

Status BagReader::AddFeatureName(const Status& status) const {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat("feature '", feature_.name, "': ", status.message())};
}

Status BagReader::CheckShapes() {
  const Tensor& ids = GetInput(0);
  const int max_rank = feature_.layout == BagLayout::kDense ? 2 : 1;
  ABSL_RETURN_IF_ERROR(CheckIntegerTensor(ids, "ids", 1, max_rank));
  input_.id_count = ids.NumElements();
  input_.bag_count = ids.dim_size(0);
  if (feature_.layout == BagLayout::kRagged) {
    ABSL_RETURN_IF_ERROR(CheckIntegerTensor(GetInput(1), "row_splits", 1, 1));
    input_.bag_count = GetInput(1).NumElements() - 1;
    TSO_REQUIRE(input_.bag_count >= 0, "row_splits must not be empty, got ",
                DescribeTensor(GetInput(1)));
  } else if (feature_.layout == BagLayout::kSparse) {
    ABSL_RETURN_IF_ERROR(CheckIntegerTensor(GetInput(1), "indices", 2, 2));
    TSO_REQUIRE(GetInput(1).dim_size(0) == input_.id_count,
                "indices must have one row for each of the ", input_.id_count, " ids, got ",
                DescribeTensor(GetInput(1)));
    ABSL_RETURN_IF_ERROR(ReadMatrixShape(GetInput(2), "dense_shape", &dense_shape_));
    input_.bag_count = dense_shape_[0];
  }
  if (input_.bag_count > kMaxBagCount) throw std::bad_alloc();
  if (feature_.weights_input >= 0) {
    const Tensor& weights = context_->input(feature_.weights_input);
    TSO_REQUIRE(weights.shape() == ids.shape() &&
                    ToCoreType(weights.dtype()) == GetAccumulatorType(table_.type),
                "weights must have the shape of ids, ", ids.shape().DebugString(),
                ", and the accumulator type of the table, ",
                table_.type == DType::kF64 ? "float64" : "float32", ", got ",
                DescribeTensor(weights));
    // A null pointer means unweighted, and an empty tensor may have no buffer.
    input_.weights = input_.id_count > 0 ? weights.data() : &input_;
  }
  return absl::OkStatus();
}

Status BagReader::ReadRowSplits(ParallelExecutor& executor) {
  ABSL_RETURN_IF_ERROR(row_splits_.Read(executor, GetInput(1), "row_splits", input_.id_count + 1));
  const Index* splits = input_.splits = row_splits_.ids.data();
  TSO_REQUIRE(splits[0] == 0 && splits[input_.bag_count] == input_.id_count,
              "row_splits must start at 0 and end at the number of ids, ", input_.id_count,
              ", got ", splits[0], " to ", splits[input_.bag_count]);
  if (row_splits_.summary.sorted) return absl::OkStatus();
  for (Index i = 1; i <= input_.bag_count; ++i) {
    TSO_REQUIRE(splits[i - 1] <= splits[i], "row_splits[", i, "] = ", splits[i],
                " must not be less than row_splits[", i - 1, "] = ", splits[i - 1]);
  }
  return absl::OkStatus();
}

Status BagReader::ReadPartition(ParallelExecutor& executor) {
  if (feature_.layout == BagLayout::kRagged) {
    ABSL_RETURN_IF_ERROR(ReadRowSplits(executor));
  } else if (feature_.layout == BagLayout::kSparse) {
    ABSL_RETURN_IF_ERROR(indices_.Read(executor, GetInput(1), "indices", dense_shape_));
    input_.segment_ids = indices_.as_column(0);
    input_.segment_ids_sorted = indices_.summaries[0].sorted;
  }
  return absl::OkStatus();
}

Status BagReader::BuildBagBatch(ParallelExecutor& executor) {
  ABSL_RETURN_IF_ERROR(ReadPartition(executor));
  ids_ = Int64Ids(executor, AsMatrixView(GetInput(0)), input_.id_count);
  input_.ids = ids_.data();
  bags_.emplace(executor, input_, feature_.options, table_.row_count, table_.type);
  return absl::OkStatus();
}

Status BagReader::FindOutOfRangeId() const {
  const Index row_count = table_.row_count;
  for (Index i = 0; i < input_.id_count; ++i) {
    const Index id = input_.ids[i], ids_per_bag = GetRowWidth(GetInput(0));
    TSO_REQUIRE((0 <= id && id < row_count) || id == feature_.options.padding_id, "ids[",
                i / ids_per_bag, GetInput(0).dims() == 2 ? absl::StrCat(",", i % ids_per_bag) : "",
                "] = ", id, " is not in [0, ", row_count, "); to skip such ids, set padding_id or ",
                "out_of_range='skip'");
  }
  return absl::OkStatus();
}

}  // namespace tso
