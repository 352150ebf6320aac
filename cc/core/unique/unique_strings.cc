// Deduplicates strings by their hashes, then verifies the result against the strings.
#include <atomic>
#include <map>

#include "absl/hash/hash.h"
#include "cc/core/unique/unique.h"

namespace tso {
namespace {

constexpr Index kStringsPerTask = 4096;

template <class Id>
bool IsCollisionFree(ParallelExecutor& executor, StringReader input,
                     const UniqueResult<Id>& result) {
  std::atomic<bool> all_equal{true};
  executor.ParallelFor(
      result.row_count * result.row_length, kStringsPerTask, [&](Index begin, Index end) {
        for (Index i = begin; i < end;) {
          const Index row = i / result.row_length;
          const Index* first_positions = &result.first_positions[result.row_splits[row]];
          const Index row_end = std::min(end, (row + 1) * result.row_length);
          for (; i < row_end; ++i) {
            if (input(i) != input(first_positions[result.ids[i]])) all_equal = false;
          }
        }
      });
  return all_equal;
}

}  // namespace

template <class Id>
void FindUnique(ParallelExecutor& executor, StringReader input, UniqueResult<Id>& result) {
  const Index size = result.row_count * result.row_length;
  const Buffer<uint64_t> hashes(size);
  const NumericArray keys{hashes.data(), 8, NumericArray::kUnsigned};
  executor.ParallelFor(size, kStringsPerTask, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) hashes[i] = absl::HashOf(input(i));
  });
  FindUnique(executor, keys, result);
  if (IsCollisionFree(executor, input, result)) return;
  // Hash collision: use the position of each string's first occurrence as a collision-free key.
  std::map<std::string_view, Index> first_positions;
  for (Index i = 0; i < size; ++i) {
    const auto entry = first_positions.emplace(input(i), i).first;
    hashes[i] = entry->second;
  }
  FindUnique(executor, keys, result);
}

template void FindUnique(ParallelExecutor&, StringReader, UniqueResult<int32_t>&);
template void FindUnique(ParallelExecutor&, StringReader, UniqueResult<int64_t>&);

}  // namespace tso
