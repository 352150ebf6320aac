// Validates one feature of a bag op, and converts it to a BagBatch.
#ifndef TSO_KERNELS_COMMON_BAG_READER_H_
#define TSO_KERNELS_COMMON_BAG_READER_H_

#include "cc/kernels/common/input_checks.h"
#include "cc/ops/bag_features.h"

namespace tso {

struct TableSpec {
  Index row_count, width;
  DType type;
};

// Every error message starts with the feature's name.
class BagReader {
 public:
  // `ids` is the feature's first input or, for a dynamic table, the row indices of its keys.
  BagReader(OpKernelContext* context, const BagFeature& feature, const Tensor& ids, TableSpec table)
      : context_(context), feature_(feature), id_tensor_(ids), table_(table) {}

  // Validates the shapes in constant time. Afterwards, bag_count() and cost() are valid.
  Status ReadShapes() { return AddFeatureName(CheckShapes()); }
  // Builds bags(). The ids are not range-checked until CheckIds.
  Status ReadBags(ParallelExecutor& executor) { return AddFeatureName(BuildBagBatch(executor)); }
  // Validates only the row splits or the sparse indices. ReadBags includes this check.
  Status CheckPartition(ParallelExecutor& executor) {
    return AddFeatureName(ReadPartition(executor));
  }
  Status CheckIds(ParallelExecutor& executor) {
    return bags_->CheckIds(executor) ? Status() : AddFeatureName(FindOutOfRangeId());
  }

  Index width() const { return table_.width; }
  Index bag_count() const { return input_.bag_count; }
  // All ids in input order. Valid after ReadBags.
  IndexColumn ids() const { return {input_.ids}; }
  Index id_count() const { return input_.id_count; }
  // The estimated work for RunJobs, in elements accessed.
  Index cost() const {
    constexpr double kMaxCost = 0x1p40;
    const double row_count = bag_count() + static_cast<double>(id_count());
    return std::min(row_count * (width() / 8 + 2), kMaxCost);
  }
  const BagBatch& bags() const { return *bags_; }

 private:
  // Returns the feature's tensor `i`, in the order of BagLayout.
  const Tensor& GetInput(int i) const {
    return i == 0 ? id_tensor_ : context_->input(feature_.ids_input + i);
  }
  Status AddFeatureName(const Status& status) const;
  Status CheckShapes();
  Status ReadRowSplits(ParallelExecutor& executor);
  Status ReadPartition(ParallelExecutor& executor);
  Status BuildBagBatch(ParallelExecutor& executor);
  Status FindOutOfRangeId() const;

  OpKernelContext* context_;
  const BagFeature& feature_;
  const Tensor& id_tensor_;
  TableSpec table_;
  BagInput input_;
  std::array<Index, 2> dense_shape_{};
  Int64Ids ids_;
  CheckedIds row_splits_;
  CheckedCoordinates indices_;
  std::optional<BagBatch> bags_;
};

}  // namespace tso

#endif  // TSO_KERNELS_COMMON_BAG_READER_H_
