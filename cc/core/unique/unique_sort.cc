// Sorts only the unique values, then remaps the ids of the elements.
#include "cc/core/base/array_ops.h"
#include "cc/core/sparse/group_by_key.h"
#include "cc/core/unique/unique.h"

namespace tso {
namespace {

constexpr Index kMinRadixSortSize = 128;

// Sorts `first_positions` by value, and returns the new index (rank) of each entry.
using SortFunction =
    absl::FunctionRef<Buffer<Index>(ParallelExecutor&, Index* first_positions, Index count)>;

Buffer<Index> SortStrings(StringReader input, Index* first_positions, Index count) {
  struct Item {
    std::string_view value;
    Index first_position;
    Index original_index;
  };
  std::vector<Item> items(count);
  for (Index i = 0; i < count; ++i) items[i] = {input(first_positions[i]), first_positions[i], i};
  std::sort(items.begin(), items.end(), [](auto& a, auto& b) { return a.value < b.value; });
  Buffer<Index> ranks(count);
  for (Index i = 0; i < count; ++i) {
    first_positions[i] = items[i].first_position;
    ranks[items[i].original_index] = i;
  }
  return ranks;
}

Buffer<Index> SortNumbers(ParallelExecutor& executor, const NumericArray& input,
                          Index* first_positions, Index count) {
  Buffer<uint64_t> keys(count);
  std::vector<std::pair<uint64_t, uint64_t>> task_ranges(CeilDiv(count, kMinElementsPerTask));
  executor.ParallelFor(count, kMinElementsPerTask, [&](Index begin, Index end) {
    DispatchKeyReader(input, [&](auto read_key) {
      std::transform(first_positions + begin, first_positions + end, &keys[begin], read_key);
    });
    uint64_t min_key = UINT64_MAX, max_key = 0;
    for (Index i = begin; i < end; ++i) {
      min_key = std::min(min_key, keys[i]);
      max_key = std::max(max_key, keys[i]);
    }
    task_ranges[begin / kMinElementsPerTask] = {min_key, max_key};
  });
  // Subtracting the minimum reduces the number of bits to sort.
  uint64_t min_key = UINT64_MAX, max_key = 0;
  for (const auto& range : task_ranges) {
    min_key = std::min(min_key, range.first);
    max_key = std::max(max_key, range.second);
  }
  executor.ParallelFor(count, kMinElementsPerTask, [&, min_key](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) keys[i] -= min_key;
  });
  const IndexColumn column{reinterpret_cast<const Index*>(keys.data())};
  const Buffer<Index> order = ArgSort(executor, count, {column, BitWidth(max_key - min_key)});
  keys = {};
  const AlignedBuffer sorted_positions =
      GatherElements(executor, first_positions, sizeof(Index), order.data(), count);
  Buffer<Index> ranks(count);
  executor.ParallelFor(count, kMinElementsPerTask, [&](Index begin, Index end) {
    std::copy_n(static_cast<const Index*>(sorted_positions.raw_data()) + begin, end - begin,
                first_positions + begin);
    for (Index i = begin; i < end; ++i) ranks[order[i]] = i;
  });
  return ranks;
}

template <class Id>
void SortRows(ParallelExecutor& executor, UniqueResult<Id>& result, SortFunction sort) {
  const auto sort_rows = [&](ParallelExecutor& row_executor, Index begin_row, Index end_row) {
    for (Index row = begin_row; row < end_row; ++row) {
      const Index offset = result.row_splits[row];
      const Index count = result.row_splits[row + 1] - offset;
      const Buffer<Index> ranks = sort(row_executor, result.first_positions.data() + offset, count);
      Id* const ids = result.ids + row * result.row_length;
      row_executor.ParallelFor(result.row_length, kMinElementsPerTask, [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) ids[i] = ranks[ids[i]];
      });
    }
  };
  ParallelForRows(executor, result.row_count, result.row_length, sort_rows);
}

}  // namespace

template <class Id>
void SortUnique(ParallelExecutor& executor, const NumericArray& input, UniqueResult<Id>& result) {
  SortRows(executor, result,
           [&](ParallelExecutor& row_executor, Index* first_positions, Index count) {
             if (count >= kMinRadixSortSize) {
               return SortNumbers(row_executor, input, first_positions, count);
             }
             uint64_t keys[kMinRadixSortSize];
             DispatchKeyReader(input, [&](auto read_key) {
               std::transform(first_positions, first_positions + count, keys, read_key);
             });
             // For few values, compute each rank as the number of smaller keys, which needs no
             // branches.
             Buffer<Index> ranks(count);
             Index sorted_positions[kMinRadixSortSize];
             for (Index i = 0; i < count; ++i) {
               Index smaller_count = 0;
               for (Index j = 0; j < count; ++j) smaller_count += keys[j] < keys[i];
               ranks[i] = smaller_count;
               sorted_positions[smaller_count] = first_positions[i];
             }
             std::copy_n(sorted_positions, count, first_positions);
             return ranks;
           });
}

template <class Id>
void SortUnique(ParallelExecutor& executor, StringReader input, UniqueResult<Id>& result) {
  SortRows(executor, result, [&](ParallelExecutor&, Index* first_positions, Index count) {
    return SortStrings(input, first_positions, count);
  });
}

template void SortUnique(ParallelExecutor&, const NumericArray&, UniqueResult<int32_t>&);
template void SortUnique(ParallelExecutor&, const NumericArray&, UniqueResult<int64_t>&);
template void SortUnique(ParallelExecutor&, StringReader, UniqueResult<int32_t>&);
template void SortUnique(ParallelExecutor&, StringReader, UniqueResult<int64_t>&);

}  // namespace tso
