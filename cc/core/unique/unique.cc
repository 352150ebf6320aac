// There are three strategies. Keys in a small range index a DirectAddressTable. Other keys are
// hashed: while the unique keys fit in cache, a single IdHashTable assigns the ids, and chunks that
// consist mostly of known keys are looked up in parallel. Otherwise, the input is partitioned by
// hash into buckets that each fit in cache, and their ids are merged in order of first occurrence.
#include "cc/core/unique/unique.h"

#include <atomic>
#include <numeric>
#include <optional>

#include "cc/core/unique/direct_address_table.h"
#include "cc/core/unique/id_hash_table.h"

namespace tso {
namespace {

constexpr Index kBlockSize = IdHashTable<Index>::kBlockSize;
constexpr Index kMaxCachedKeys = Index{1} << 17;
constexpr Index kInitialCapacity = Index{1} << 13;
constexpr Index kMaxChunkSize = 128 * kBlockSize;
constexpr Index kBucketSize = Index{1} << 13;
constexpr int kMaxBucketBits = 10;
constexpr Index kMaxRangeSize = Index{1} << 22;
constexpr Index kMaxSlotsPerElement = 16;

// Reads one row of the input as keys.
struct RowReader {
  NumericArray input;
  Index start;
  Index size;
  // If set, keys are offsets from this value instead of hashes.
  std::optional<uint64_t> min_key = {};

  // Calls `visitor(keys, count, block_begin)` for blocks of keys that cover [begin, end).
  template <class Visitor>
  void ForEachBlock(Index begin, Index end, const Visitor& visitor) const {
    uint64_t keys[kBlockSize];
    for (; begin < end; begin += kBlockSize) {
      const Index count = std::min(kBlockSize, end - begin);
      ReadKeys(start + begin, count, keys);
      PrefetchBlock(begin + count);
      visitor(keys, count, begin);
    }
  }

  // Prefetches the block that starts at `begin`.
  void PrefetchBlock(Index begin) const {
    const char* block = static_cast<const char*>(input.data) + (start + begin) * input.element_size;
    const Index bytes = std::min(kBlockSize, size - begin) * input.element_size;
    for (Index i = 0; i < bytes; i += 64) __builtin_prefetch(block + i, 0, 2);
  }

  void ReadKeys(Index begin, Index count, uint64_t* __restrict keys) const {
    DispatchKeyReader(input, [&](auto read_key) {
      const uint64_t offset = min_key.value_or(0);
      for (Index i = 0; i < count; ++i) keys[i] = read_key(begin + i) - offset;
    });
    if (!min_key) MixHashInPlace(keys, count);
  }
};

struct KeyRange {
  uint64_t min_key;
  Index size;
};

// Returns a range that contains all keys of `row`, if a direct-address table of that size is
// cheaper than hashing.
std::optional<KeyRange> FindSmallKeyRange(ParallelExecutor& executor, const RowReader& row) {
  if (row.size < 4 * kBlockSize) return {};
  const uint64_t max_range_size = std::min(kMaxRangeSize, kMaxSlotsPerElement * row.size);
  // All keys equal `first_key` in the bits above the highest set bit of `differing_bits`.
  uint64_t first_key = 0;
  std::atomic<uint64_t> differing_bits = 0;
  const auto accumulate_differing_bits = [&](Index begin, Index end) {
    if (differing_bits >= max_range_size) return;
    DispatchKeyReader(row.input, [&](auto read_key) {
      uint64_t bits = 0;
      const Index flat_end = row.start + end;
      for (Index i = row.start + begin; i < flat_end; ++i) bits |= read_key(i) ^ first_key;
      differing_bits |= bits;
    });
  };
  DispatchKeyReader(row.input, [&](auto read_key) { first_key = read_key(row.start); });
  accumulate_differing_bits(0, kBlockSize);
  if (differing_bits < max_range_size) {
    executor.ParallelFor(row.size, 2 * kMinElementsPerTask, accumulate_differing_bits);
  }
  if (differing_bits >= max_range_size) return {};
  const Index size = Index{1} << BitWidth(differing_bits);
  return KeyRange{first_key & -size, size};
}

// Assigns ids to [begin, end), optimized for keys that are mostly in `table` already. All threads
// look up the keys and collect the missing ones, which one thread then inserts.
template <class Table, class Id>
void AssignIdsToMostlySeenKeys(ParallelExecutor& executor, const RowReader& row, Index begin,
                               Index end, Table& table, Id* ids) {
  struct MissingKeys {
    Index count;
    uint16_t indices[kBlockSize];
    uint64_t keys[kBlockSize];
  };
  const Buffer<MissingKeys> blocks(CeilDiv(end - begin, kBlockSize));
  const auto look_up_block = [&](const uint64_t* keys, Index count, Index block_begin) {
    Id* const block_ids = ids + block_begin;
    table.Lookup(keys, count, block_ids);
    MissingKeys& missing = blocks[(block_begin - begin) / kBlockSize];
    Id combined_bits = 0;
    for (Index i = 0; i < count; ++i) combined_bits |= block_ids[i];
    Index missing_count = 0;
    for (Index i = 0; combined_bits < 0 && i < count; ++i) {
      missing.indices[missing_count] = i;
      missing_count += block_ids[i] == table.kNotFound;
    }
    for (Index i = 0; i < missing_count; ++i) {
      missing.keys[i] = keys[missing.indices[i]];
    }
    missing.count = missing_count;
  };
  executor.ParallelFor(end - begin, 4 * kBlockSize, [&](Index task_begin, Index task_end) {
    row.ForEachBlock(begin + task_begin, begin + task_end, look_up_block);
  });
  for (Index block_begin = begin; block_begin < end; block_begin += kBlockSize) {
    const MissingKeys& missing = blocks[(block_begin - begin) / kBlockSize];
    Id inserted_ids[kBlockSize];
    table.Insert(
        missing.keys, missing.count,
        [&, offset = row.start + block_begin](Index i) { return offset + missing.indices[i]; },
        inserted_ids);
    for (Index i = 0; i < missing.count; ++i) {
      ids[block_begin + missing.indices[i]] = inserted_ids[i];
    }
  }
}

// Assigns ids to the whole row. Returns false if the table exceeds `capacity` in the first half of
// the row. The limit is doubled while most keys are already in the table.
template <class Table, class Id>
bool AssignIdsWithSingleTable(ParallelExecutor& executor, const RowReader& row, Table& table,
                              Index capacity, Id* ids) {
  // The size of the previous chunk if most of its keys were in the table, and 0 otherwise.
  Index seen_chunk_size = 0;
  for (Index begin = 0; begin < row.size;) {
    const Index max_size = seen_chunk_size ? 2 * capacity : capacity;
    if (table.size() > max_size && begin < row.size / 2) return false;
    const Index previous_size = table.size();
    const Index chunk_size =
        seen_chunk_size ? std::min(2 * seen_chunk_size, kMaxChunkSize) : 4 * kBlockSize;
    const Index end = std::min(begin + chunk_size, row.size);
    if (seen_chunk_size) {
      AssignIdsToMostlySeenKeys(executor, row, begin, end, table, ids);
    } else {
      row.ForEachBlock(begin, end, [&](const uint64_t* keys, Index count, Index block_begin) {
        table.Insert(
            keys, count, [offset = row.start + block_begin](Index i) { return offset + i; },
            ids + block_begin);
      });
    }
    seen_chunk_size = 2 * (table.size() - previous_size) < chunk_size ? chunk_size : 0;
    begin = end;
  }
  return true;
}

// Assigns ids by partitioning the row into hash buckets. A cell holds the elements of one chunk of
// the row that belong to one bucket.
template <class Id>
class PartitionedIdAssigner {
 public:
  PartitionedIdAssigner(ParallelExecutor& executor, const RowReader& row)
      : executor_(executor),
        row_(row),
        bucket_bits_(std::clamp(BitWidth(row.size / kBucketSize), 1, kMaxBucketBits)),
        bucket_count_(Index{1} << bucket_bits_),
        chunk_size_(std::max(kMinElementsPerTask, CeilDiv(row.size, 4 * executor.thread_count()))),
        chunk_count_(CeilDiv(row.size, chunk_size_)),
        cells_((chunk_count_ + 1) * bucket_count_),
        bucket_indices_(row.size),
        local_ids_(row.size) {}

  // Writes `ids` and `first_positions`, and returns the number of unique values.
  Index AssignIds(Id* ids, Buffer<Index>& first_positions) {
    AssignLocalIds(PartitionKeys());
    return MergeLocalIds(ids, first_positions);
  }

 private:
  struct Cell {
    Index offset = 0;  // The offset of the cell's first element in the partitioned keys.
    Index prior_unique_count = 0;  // The number of unique keys of this bucket in earlier chunks.
  };

  // The cells of the sentinel chunk `chunk_count_` mark the ends of the buckets.
  Cell* GetChunkCells(Index chunk) { return &cells_[chunk * bucket_count_]; }

  Buffer<uint64_t> PartitionKeys() {
    const int shift = 64 - bucket_bits_;
    executor_.ParallelFor(row_.size, chunk_size_, [&](Index begin, Index end) {
      Cell* const cells = GetChunkCells(begin / chunk_size_);
      row_.ForEachBlock(begin, end, [cells, shift](const uint64_t* keys, Index count, Index) {
        for (Index i = 0; i < count; ++i) ++cells[keys[i] >> shift].offset;
      });
    });
    // Convert the cell sizes to offsets with an exclusive prefix sum.
    Index next_offset = 0;
    for (Index bucket = 0; bucket < bucket_count_; ++bucket) {
      for (Index chunk = 0; chunk <= chunk_count_; ++chunk) {
        Cell& cell = GetChunkCells(chunk)[bucket];
        const Index cell_size = cell.offset;
        cell.offset = next_offset;
        next_offset += cell_size;
      }
    }
    Buffer<uint64_t> partitioned_keys(row_.size);
    executor_.ParallelFor(row_.size, chunk_size_, [&](Index begin, Index end) {
      uint64_t* cursors[1 << kMaxBucketBits];
      for (Index bucket = 0; bucket < bucket_count_; ++bucket) {
        cursors[bucket] =
            partitioned_keys.data() + GetChunkCells(begin / chunk_size_)[bucket].offset;
      }
      const auto scatter_block = [&, shift](const uint64_t* keys, Index count, Index block_begin) {
        uint16_t* const bucket_indices = &bucket_indices_[block_begin];
        for (Index i = 0; i < count; ++i) {
          const uint16_t bucket = keys[i] >> shift;
          bucket_indices[i] = bucket;
          uint64_t*& cursor = cursors[bucket];
          __builtin_prefetch(cursor + 8, 1);
          *cursor++ = keys[i];
        }
      };
      row_.ForEachBlock(begin, end, scatter_block);
    });
    return partitioned_keys;
  }

  void AssignLocalIds(const Buffer<uint64_t> keys) {
    executor_.ParallelFor(
        bucket_count_, CeilDiv(bucket_count_, 8 * executor_.thread_count()),
        [&](Index begin_bucket, Index end_bucket) {
          IdHashTable<Id> table;
          for (Index bucket = begin_bucket; bucket < end_bucket; ++bucket) {
            table.Reset(std::min(row_.size / bucket_count_ * 9 / 8, 2 * kBucketSize), bucket_bits_);
            for (Index chunk = 0; chunk < chunk_count_; ++chunk) {
              Cell& next_cell = GetChunkCells(chunk + 1)[bucket];
              for (Index block_begin = GetChunkCells(chunk)[bucket].offset;
                   block_begin < next_cell.offset; block_begin += kBlockSize) {
                table.Insert(
                    &keys[block_begin], std::min(kBlockSize, next_cell.offset - block_begin),
                    [](Index) { return 0; }, &local_ids_[block_begin]);
              }
              next_cell.prior_unique_count = table.size();
            }
          }
        });
  }

  Index MergeLocalIds(Id* ids, Buffer<Index>& first_positions) {
    // For each bucket, the number of unique keys in earlier buckets.
    std::vector<Index> base_ids(bucket_count_ + 1);
    for (Index bucket = 0; bucket < bucket_count_; ++bucket) {
      base_ids[bucket + 1] =
          base_ids[bucket] + GetChunkCells(chunk_count_)[bucket].prior_unique_count;
    }
    const Buffer<Id> ranks(base_ids.back());
    first_positions = Buffer<Index>(base_ids.back());

    executor_.ParallelFor(row_.size, chunk_size_, [&](Index begin, Index end) {
      struct Cursor {
        const Id* local_id;
        Id base_id;
        Id next_new_id;  // The local id of the bucket's next new key.
      };
      Cursor cursors[1 << kMaxBucketBits];
      Index rank = 0;
      for (Index bucket = 0; bucket < bucket_count_; ++bucket) {
        const Cell cell = GetChunkCells(begin / chunk_size_)[bucket];
        cursors[bucket] = {local_ids_.data() + cell.offset, Id(base_ids[bucket]),
                           Id(cell.prior_unique_count)};
        rank += cell.prior_unique_count;
      }
      // Collect the first occurrences without branching, then assign their ranks.
      for (Index block_begin = begin; block_begin < end; block_begin += kBlockSize) {
        Index new_positions[kBlockSize];
        Index new_count = 0;
        const Index block_end = std::min(block_begin + kBlockSize, end);
        for (Index i = block_begin; i < block_end; ++i) {
          Cursor& cursor = cursors[bucket_indices_[i]];
          __builtin_prefetch(cursor.local_id + 16);
          const Id local_id = *cursor.local_id++;
          const bool is_new = local_id == cursor.next_new_id;
          ids[i] = cursor.base_id + local_id;
          cursor.next_new_id += is_new;
          new_positions[new_count] = i;
          new_count += is_new;
        }
        for (Index i = 0; i < new_count; ++i, ++rank) {
          __builtin_prefetch(ranks.data() + ids[new_positions[i]] + 16, 1);
          ranks[ids[new_positions[i]]] = rank;
          first_positions[rank] = row_.start + new_positions[i];
        }
      }
    });
    executor_.ParallelFor(row_.size, chunk_size_, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) ids[i] = ranks[ids[i]];
    });
    return base_ids.back();
  }

  ParallelExecutor& executor_;
  const RowReader row_;
  const int bucket_bits_;
  const Index bucket_count_;
  const Index chunk_size_;
  const Index chunk_count_;
  std::vector<Cell> cells_;
  const Buffer<uint16_t> bucket_indices_;
  const Buffer<Id> local_ids_;
};

// Computes the histogram of `ids`. Each thread counts one chunk into a separate histogram; the
// number of chunks is limited so that merging the histograms does not dominate.
template <class Id>
void CountIds(ParallelExecutor& executor, const Id* ids, Index size, Index unique_count,
              Id* counts) {
  const Index chunk_count =
      std::min<Index>(executor.thread_count(), size / std::max(unique_count, kMinElementsPerTask));
  const auto compute_histogram = [=](Index begin, Index end, Id* __restrict histogram) {
    std::fill_n(histogram, unique_count, 0);
    for (Index i = begin; i < end; ++i) ++histogram[ids[i]];
  };
  if (chunk_count <= 1) return compute_histogram(0, size, counts);
  const Index chunk_size = CeilDiv(size, chunk_count);
  const Buffer<Id> partial_histograms((chunk_count - 1) * unique_count);
  executor.RunTasks(chunk_count, [&](Index chunk) {
    compute_histogram(chunk * chunk_size, std::min((chunk + 1) * chunk_size, size),
                      chunk == 0 ? counts : &partial_histograms[(chunk - 1) * unique_count]);
  });
  executor.ParallelFor(unique_count, GetRowsPerTask(chunk_count), [&](Index begin, Index end) {
    for (const Id* histogram = partial_histograms.data();
         histogram < &partial_histograms[(chunk_count - 1) * unique_count];
         histogram += unique_count) {
      std::transform(histogram + begin, histogram + end, counts + begin, counts + begin,
                     std::plus());
    }
  });
}

// A growable list of positions. The first buffer that is appended is moved instead of copied.
struct PositionList {
  Buffer<Index> data;
  Index size = 0;
  Index capacity = 0;

  void Append(const Index* positions, Index count) {
    if (size + count > capacity) {
      capacity = 2 * size + count;
      Buffer<Index> new_data(capacity);
      std::copy_n(data.data(), size, new_data.data());
      data = std::move(new_data);
    }
    std::copy_n(positions, count, data.data() + size);
    size += count;
  }
  void Append(Buffer<Index> positions, Index count) {
    if (size > 0) return Append(positions.data(), count);
    data = std::move(positions);
    size = capacity = count;
  }
};

}  // namespace

template <class Id>
void FindUnique(ParallelExecutor& executor, const NumericArray& input, UniqueResult<Id>& result) {
  const Index row_count = result.row_count;
  const Index row_length = result.row_length;
  result.row_splits = Buffer<Index>(row_count + 1);
  const Buffer<Index>& splits = result.row_splits;
  const Index rows_per_task = GetUniqueRowsPerTask(executor, row_count, row_length);
  std::vector<PositionList> task_positions(CeilDiv(row_count, rows_per_task));
  const auto process_rows = [&](ParallelExecutor& row_executor, Index begin_row, Index end_row) {
    PositionList& positions = task_positions[begin_row / rows_per_task];
    IdHashTable<Id> table;
    for (Index row_index = begin_row; row_index < end_row; ++row_index) {
      RowReader row{input, row_index * row_length, row_length};
      Id* const ids = result.ids + row.start;
      if (const std::optional<KeyRange> range = FindSmallKeyRange(row_executor, row)) {
        row.min_key = range->min_key;
        DirectAddressTable<Id> direct_table(row_executor, range->size, row_length);
        AssignIdsWithSingleTable(row_executor, row, direct_table, row_length, ids);
        splits[row_index + 1] = direct_table.size();
        positions.Append(direct_table.ReleaseFirstPositions(), splits[row_index + 1]);
        continue;
      }
      table.Reset(std::min(row_length, kInitialCapacity));
      if (AssignIdsWithSingleTable(row_executor, row, table, kMaxCachedKeys, ids)) {
        splits[row_index + 1] = table.size();
        positions.Append(table.first_positions(), splits[row_index + 1]);
      } else {
        table = {};
        Buffer<Index> first_positions;
        splits[row_index + 1] =
            PartitionedIdAssigner<Id>(row_executor, row).AssignIds(ids, first_positions);
        positions.Append(std::move(first_positions), splits[row_index + 1]);
      }
    }
  };
  ParallelForRows(executor, row_count, row_length, process_rows);
  splits[0] = 0;
  std::partial_sum(splits.data(), splits.data() + row_count + 1, splits.data());
  if (task_positions.size() == 1) {
    result.first_positions = std::move(task_positions[0].data);
    return;
  }
  result.first_positions = Buffer<Index>(result.unique_count());
  executor.RunTasks(task_positions.size(), [&](Index i) {
    std::copy_n(task_positions[i].data.data(), task_positions[i].size,
                result.first_positions.data() + splits[i * rows_per_task]);
  });
}

template <class Id>
Buffer<Id> CountOccurrences(ParallelExecutor& executor, const UniqueResult<Id>& result) {
  Buffer<Id> counts(result.unique_count());
  const auto count_rows = [&](ParallelExecutor& row_executor, Index begin_row, Index end_row) {
    const Index* splits = result.row_splits.data();
    for (Index row_index = begin_row; row_index < end_row; ++row_index) {
      CountIds(row_executor, result.ids + row_index * result.row_length, result.row_length,
               splits[row_index + 1] - splits[row_index], counts.data() + splits[row_index]);
    }
  };
  ParallelForRows(executor, result.row_count, result.row_length, count_rows);
  return counts;
}

template void FindUnique(ParallelExecutor&, const NumericArray&, UniqueResult<int32_t>&);
template void FindUnique(ParallelExecutor&, const NumericArray&, UniqueResult<int64_t>&);
template Buffer<int32_t> CountOccurrences(ParallelExecutor&, const UniqueResult<int32_t>&);
template Buffer<int64_t> CountOccurrences(ParallelExecutor&, const UniqueResult<int64_t>&);

}  // namespace tso
