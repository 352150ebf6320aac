// Embedding bags and their gradients, implemented with pooling and grouping.
#ifndef TSO_CORE_SPARSE_EMBEDDING_BAG_H_
#define TSO_CORE_SPARSE_EMBEDDING_BAG_H_

#include <optional>

#include "cc/core/sparse/pool.h"

namespace tso {

enum class Combiner { kSum, kMean, kSqrtN };

struct BagOptions {
  Combiner combiner = Combiner::kSum;
  std::optional<Index> padding_id;
  bool skip_out_of_range = false;
};

// The ids of one feature, in input order.
struct BagInput {
  Index bag_count = 0;
  Index id_count = 0;
  const Index* ids = nullptr;
  const void* weights = nullptr;  // In the table's accumulator type.
  // The bags are defined by `splits`, which must be valid, or else by `segment_ids`, which must be
  // in range. If neither is set, all bags have the same length.
  const Index* splits = nullptr;
  BoundedColumn segment_ids = {};
  bool segment_ids_sorted = false;
};

// A BagInput ordered by bag, without padding and skipped ids, ready for pooling from one table.
class BagBatch {
 public:
  BagBatch(ParallelExecutor& executor, const BagInput& input, const BagOptions& options,
           Index row_count, DType table_type);

  // Returns whether all ids are in [0, row_count). Must be called before computing gradients;
  // PoolSegments validates the ids itself.
  bool CheckIds(ParallelExecutor& executor);

  const Segments& segments() const { return segments_; }
  Index size() const { return segments_.splits[segments_.count]; }
  int id_bits() const { return id_bits_; }

  // Whether `rows` is the table, or holds one gathered row per input id.
  enum class Source { kTable, kGatheredRows };

  // Returns the gradient of the weights, in input order, given the `gradient` of the pooled rows.
  AlignedBuffer ComputeWeightGradient(ParallelExecutor& executor, MatrixView rows, Source source,
                                      Index width, MatrixView gradient) const;

 private:
  void BuildSegments(ParallelExecutor& executor, const BagInput& input);
  template <class Predicate>
  void FilterIds(ParallelExecutor& executor, bool track_positions, Predicate should_keep);
  void ComputeScales(ParallelExecutor& executor);

  Index input_id_count_;
  Combiner combiner_;
  DType accumulator_type_;
  bool ids_in_range_ = false;
  int id_bits_ = 0;
  Segments segments_;
  Buffer<Index> splits_;
  // The input position of each entry. Null if it is not tracked or unchanged.
  Buffer<Index> positions_;
  AlignedBuffer ids_;
  AlignedBuffer weights_;
  AlignedBuffer scales_;
};

// The bags of one feature, and the gradient of their pooled rows.
struct FeatureGradient {
  const BagBatch* bags;
  MatrixView gradient;
};

// Returns the table's gradient, with one slice per unique id in `features`.
PendingSums ComputeTableGradient(ParallelExecutor& executor,
                                 const std::vector<FeatureGradient>& features, Index width,
                                 DType table_type);

}  // namespace tso

#endif  // TSO_CORE_SPARSE_EMBEDDING_BAG_H_
