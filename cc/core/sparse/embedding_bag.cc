#include "cc/core/sparse/embedding_bag.h"

#include <cmath>
#include <numeric>

#include "cc/core/base/array_ops.h"
#include "cc/core/base/id_summary.h"

namespace tso {

BagBatch::BagBatch(ParallelExecutor& executor, const BagInput& input, const BagOptions& options,
                   Index row_count, DType table_type)
    : input_id_count_(input.id_count),
      combiner_(options.combiner),
      accumulator_type_(GetAccumulatorType(table_type)) {
  BuildSegments(executor, input);
  segments_.source_limit = row_count;
  if (options.padding_id || (options.skip_out_of_range && !CheckIds(executor))) {
    const Index padding_id = options.padding_id.value_or(-1);
    const uint64_t id_limit = options.skip_out_of_range ? row_count : 0;
    const bool keeps_out_of_range = !options.skip_out_of_range;
    FilterIds(executor, /*track_positions=*/input.weights != nullptr, [=](Index id) {
      return (id != padding_id) & (keeps_out_of_range | (static_cast<uint64_t>(id) < id_limit));
    });
  }
  if (input.weights != nullptr) {
    segments_.weights = {Weights::kReal, input.weights, GetElementSize(accumulator_type_)};
    if (positions_.data() != nullptr) {
      weights_ = GatherElements(executor, input.weights, GetElementSize(accumulator_type_),
                                positions_.data(), size());
      segments_.weights.data = weights_.raw_data();
    }
  }
  if (combiner_ != Combiner::kSum) ComputeScales(executor);
}

bool BagBatch::CheckIds(ParallelExecutor& executor) {
  if (ids_in_range_) return true;
  const IdSummary summary =
      SummarizeIds(executor, segments_.sources.data, size(), segments_.source_limit);
  id_bits_ = summary.bits;
  ids_in_range_ = summary.in_range;
  return ids_in_range_;
}

void BagBatch::BuildSegments(ParallelExecutor& executor, const BagInput& input) {
  segments_ = {input.bag_count, input.splits, {input.ids}, {}};
  if (input.splits != nullptr) return;
  if (input.segment_ids.column.data == nullptr) {
    splits_ = Buffer<Index>(input.bag_count + 1);
    const Index bag_length = input.id_count / std::max<Index>(input.bag_count, 1);
    executor.ParallelFor(input.bag_count + 1, 2 * kMinElementsPerTask, [&](Index begin, Index end) {
      for (Index bag = begin; bag < end; ++bag) splits_[bag] = bag * bag_length;
    });
  } else if (input.segment_ids_sorted) {
    splits_ = ComputeRowSplits(executor, input.segment_ids.column, input.id_count, input.bag_count);
  } else {
    Groups groups = GroupByKey(executor, input.id_count, input.segment_ids);
    splits_ = ComputeRowSplits(executor, {groups.keys.data()}, groups.count, input.bag_count);
    for (Index bag = 0; bag <= input.bag_count; ++bag) splits_[bag] = groups.splits[splits_[bag]];
    positions_ = std::move(groups.members);
    ids_ = GatherElements(executor, input.ids, sizeof(Index), positions_.data(), input.id_count);
    segments_.sources = {static_cast<const Index*>(ids_.raw_data())};
  }
  segments_.splits = splits_.data();
}

template <class Predicate>
void BagBatch::FilterIds(ParallelExecutor& executor, bool track_positions, Predicate should_keep) {
  const Index* const ids = segments_.sources.data;
  const Index* const old_splits = segments_.splits;
  Buffer<Index> splits(segments_.count + 1);
  splits[0] = 0;
  ParallelForSegments(executor, segments_, [&](Index begin_bag, Index end_bag) {
    for (Index bag = begin_bag; bag < end_bag; ++bag) {
      Index kept_count = 0;
      const Index end = old_splits[bag + 1];
      for (Index entry = old_splits[bag]; entry < end; ++entry) {
        kept_count += should_keep(ids[entry]);
      }
      splits[bag + 1] = kept_count;
    }
  });
  std::partial_sum(splits.data(), splits.data() + segments_.count + 1, splits.data());
  const Index kept_count = splits[segments_.count];
  if (kept_count == size()) return;

  Buffer<Index> kept_ids(kept_count);
  Buffer<Index> positions = track_positions ? Buffer<Index>(kept_count) : Buffer<Index>();
  ParallelForSegments(executor, segments_, [&](Index begin_bag, Index end_bag) {
    // Branch-free compaction: every id is written, and a dropped id is overwritten by the next.
    Index next = splits[begin_bag];
    const Index end = splits[end_bag];
    for (Index entry = old_splits[begin_bag]; next < end; ++entry) {
      const Index id = ids[entry];
      kept_ids[next] = id;
      if (track_positions) positions[next] = positions_.data() ? positions_[entry] : entry;
      next += should_keep(id);
    }
  });
  segments_.splits = splits.data();
  segments_.sources = {kept_ids.data()};
  splits_ = std::move(splits);
  ids_ = std::move(kept_ids);
  positions_ = std::move(positions);
}

void BagBatch::ComputeScales(ParallelExecutor& executor) {
  scales_ = AlignedBuffer(segments_.count, GetElementSize(accumulator_type_));
  segments_.scales = scales_.raw_data();
  DispatchAccumulatorType(accumulator_type_, [&](auto zero) {
    using T = decltype(zero);
    const auto* weights = static_cast<const T*>(segments_.weights.data);
    const bool is_mean = combiner_ == Combiner::kMean;
    ParallelForSegments(executor, segments_, [&](Index begin_bag, Index end_bag) {
      for (Index bag = begin_bag; bag < end_bag; ++bag) {
        const Index begin = segments_.splits[bag];
        const Index end = segments_.splits[bag + 1];
        double total = weights ? 0 : end - begin;
        for (Index entry = begin; weights && entry < end; ++entry) {
          total += is_mean ? weights[entry] : double{weights[entry]} * weights[entry];
        }
        static_cast<T*>(scales_.raw_data())[bag] =
            total == 0 ? 0 : 1 / (is_mean ? total : std::sqrt(total));
      }
    });
  });
}

// With d = dot(gradient, row) and the bag's scale s, the gradient of a weight w is
//   s * (d - coefficient * sum(w * d)),
// where the coefficient is 0 for sum, s for mean, and s * s * w for sqrtn.
AlignedBuffer BagBatch::ComputeWeightGradient(ParallelExecutor& executor, MatrixView rows,
                                              Source source, Index width,
                                              MatrixView gradient) const {
  const Buffer<Index> segment_ids(size());
  FillSegmentIds(executor, segments_, 0, segment_ids.data());
  IndexColumn sources =
      source == Source::kTable ? segments_.sources : IndexColumn{positions_.data()};
  const Buffer<Index> identity_positions(sources.data == nullptr ? size() : 0);
  if (sources.data == nullptr) {
    std::iota(identity_positions.data(), identity_positions.data() + size(), 0);
    sources = {identity_positions.data()};
  }
  const AlignedBuffer products = ComputeSampledDots(executor, gradient, {segment_ids.data()}, rows,
                                                    sources, size(), width, accumulator_type_);
  AlignedBuffer result(input_id_count_, GetElementSize(accumulator_type_));
  if (size() < input_id_count_) {
    FillZero(executor, result.raw_data(), input_id_count_ * GetElementSize(accumulator_type_));
  }
  DispatchAccumulatorType(accumulator_type_, [&](auto zero) {
    using T = decltype(zero);
    const auto* dots = static_cast<const T*>(products.raw_data());
    const auto* weights = static_cast<const T*>(segments_.weights.data);
    const auto* scales = static_cast<const T*>(segments_.scales);
    ParallelForSegments(executor, segments_, [&](Index begin_bag, Index end_bag) {
      for (Index bag = begin_bag; bag < end_bag; ++bag) {
        const Index begin = segments_.splits[bag];
        const Index end = segments_.splits[bag + 1];
        const double scale = scales ? scales[bag] : 1;
        double total = 0;
        for (Index entry = begin; scales && entry < end; ++entry) {
          total += double{weights[entry]} * dots[entry];
        }
        for (Index entry = begin; entry < end; ++entry) {
          const double coefficient =
              combiner_ == Combiner::kSqrtN ? scale * scale * weights[entry] : scale;
          const Index position = positions_.data() ? positions_[entry] : entry;
          static_cast<T*>(result.raw_data())[position] =
              scale * (dots[entry] - coefficient * total);
        }
      }
    });
  });
  return result;
}

PendingSums ComputeTableGradient(ParallelExecutor& executor,
                                 const std::vector<FeatureGradient>& features, Index width,
                                 DType table_type) {
  const DType accumulator_type = GetAccumulatorType(table_type);
  Index bag_count = 0;
  Index size = 0;
  int id_bits = 0;
  bool is_weighted = false;
  for (const FeatureGradient& feature : features) {
    bag_count += feature.bags->segments().count;
    size += feature.bags->size();
    id_bits = std::max(id_bits, feature.bags->id_bits());
    is_weighted |= feature.bags->segments().weights.kind != Weights::kNone;
  }

  // Concatenate the features into one list of entries over one matrix of scaled gradients. A single
  // feature needs only the scaling.
  const bool is_single_feature = features.size() == 1;
  const bool reuses_gradient = is_single_feature && features[0].bags->segments().scales == nullptr;
  const Buffer<Index> segment_ids(size);
  const Buffer<Index> ids(is_single_feature ? 0 : size);
  const AlignedBuffer weights(is_weighted && !is_single_feature ? size : 0,
                              GetElementSize(accumulator_type));
  AlignedBuffer scaled_buffer(reuses_gradient ? 0 : bag_count,
                              width * GetElementSize(accumulator_type));
  const MutableMatrixView scaled_rows{accumulator_type, scaled_buffer.raw_data(), width};
  Index first_bag = 0;
  Index first_entry = 0;
  for (const FeatureGradient& feature : features) {
    const Segments& segments = feature.bags->segments();
    const Index entry_count = feature.bags->size();
    FillSegmentIds(executor, segments, first_bag, segment_ids.data() + first_entry);
    executor.ParallelFor(
        reuses_gradient ? 0 : segments.count, 2 * GetRowsPerTask(width),
        [&](Index begin_bag, Index end_bag) {
          const void* scales =
              segments.scales
                  ? MatrixView{accumulator_type, segments.scales}.GetElementAddress(begin_bag)
                  : nullptr;
          ConvertRows(feature.gradient.Slice(begin_bag), scaled_rows.Slice(first_bag + begin_bag),
                      end_bag - begin_bag, width, scales);
        });
    if (!is_single_feature) {
      std::copy_n(segments.sources.data, entry_count, ids.data() + first_entry);
    }
    DispatchAccumulatorType(accumulator_type, [&](auto zero) {
      using T = decltype(zero);
      if (is_single_feature || !is_weighted) return;
      T* const output_weights = static_cast<T*>(weights.raw_data()) + first_entry;
      const auto* feature_weights = static_cast<const T*>(segments.weights.data);
      if (feature_weights != nullptr) {
        std::copy_n(feature_weights, entry_count, output_weights);
      } else {
        std::fill_n(output_weights, entry_count, 1);
      }
    });
    first_bag += segments.count;
    first_entry += entry_count;
  }

  Segments combined =
      is_single_feature ? features[0].bags->segments() : Segments{0, nullptr, {ids.data()}, {}};
  if (is_weighted && !is_single_feature) {
    combined.weights = {Weights::kReal, weights.raw_data(), GetElementSize(accumulator_type)};
  }
  const BoundedColumn sources{{segment_ids.data()}, BitWidth(std::max<Index>(bag_count - 1, 0))};
  KeyedSegments keyed =
      SegmentByKey(executor, size, {combined.sources, id_bits}, sources, combined.weights);
  const MatrixView source_rows = reuses_gradient ? features[0].gradient : MatrixView(scaled_rows);
  return {source_rows, width, std::move(keyed), std::move(scaled_buffer)};
}

}  // namespace tso
