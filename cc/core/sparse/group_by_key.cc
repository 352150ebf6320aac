// A radix sort of words that pack the key above the payload. A large input is first partitioned by
// its high bits, in parallel; one thread then sorts each bucket in cache. A word omits the key bits
// that its bucket implies, so it usually fits in 32 bits. Keys that are concentrated near 0, such
// as ids assigned by frequency, are partitioned by magnitude instead. A bucket that exceeds one
// thread's share of the entries is partitioned again.
#include "cc/core/sparse/group_by_key.h"

#include <numeric>

#include "cc/core/base/batched_loop.h"

namespace tso {
namespace {

// More write streams than 2^kMaxPartitionBits thrash the L1 cache.
constexpr int kMaxPartitionBits = 8;
// Partitioning by magnitude divides each octave [2^n, 2^(n + 1)) by the leading bits of the keys.
constexpr int kLeadingBits = 4;
constexpr int kBucketsPerOctave = 1 << (kLeadingBits - 1);
// The maximum key width for partitioning by magnitude.
constexpr int kMaxMagnitudeKeyBits = (1 << kMaxPartitionBits) / kBucketsPerOctave;
constexpr int kMaxDigitBits = 11;
constexpr int kMaxLsdPassCount = 3;
constexpr Index kMaxInsertionSortSize = 24;
constexpr Index kMinPartitionSize = Index{1} << 14;
constexpr Index kTaskSize = Index{1} << 12;

// Extracts the bits [shift, shift + bits) of a word.
struct Digit {
  int shift;
  int bits;

  Index radix() const { return Index{1} << bits; }
  template <class Word>
  size_t operator()(Word word) const {
    return static_cast<size_t>(word >> shift) & (radix() - 1);
  }
};

// How the first pass partitions keys: by their highest `bits` bits or, if `by_magnitude`, by their
// bit width and their `bits` leading bits, like the exponent and mantissa of a float.
struct Partitioning {
  int bits = 0;
  bool by_magnitude = false;
};

Partitioning ChoosePartitioning(const ParallelExecutor& executor, Index size, BoundedColumn keys) {
  // Partitioning both parallelizes the sort and keeps it in cache. A single thread benefits only
  // from the latter, so its threshold is higher.
  if (size < (executor.thread_count() > 1 ? kMinPartitionSize : 4 * kMinPartitionSize)) return {};
  const int bits = std::min({kMaxPartitionBits, keys.bits, BitWidth(size) - 9});
  if (keys.bits <= kMaxPartitionBits || keys.bits > kMaxMagnitudeKeyBits) return {bits};
  constexpr Index kSampleCount = 64;
  Index first_bucket_sample_count = 0;
  for (Index i = 0; i < kSampleCount; ++i) {
    const Index key = keys.column[i * (size / kSampleCount) + i];
    first_bucket_sample_count += (key >> (keys.bits - bits)) == 0;
  }
  if (first_bucket_sample_count > kSampleCount / 4) return {kLeadingBits, /*by_magnitude=*/true};
  return {bits};
}

// Returns the number of passes that sort `bits` bits, with digits narrow enough that the counters
// do not dominate the cost for `size` words.
int GetPassCount(Index size, int bits) {
  return CeilDiv(bits, std::min(kMaxDigitBits, BitWidth(size)));
}

// One pass of counting sort. Sets ends[v] to the end offset of the words with digit value v.
template <class Word, class Count>
void SortByDigit(const Word* input, Word* output, Index size, Digit digit, Count* ends) {
  std::fill_n(ends, digit.radix(), 0);
  RunBatchedLoop(
      0, size, [=](Index i) { return digit(input[i]); }, [=](size_t value) { ++ends[value]; });
  std::exclusive_scan(ends, ends + digit.radix(), ends, Count{0});
  RunBatchedLoop(
      0, size, [=](Index i) { return input[i]; },
      [=](Word word) { return std::pair(word, ends[digit(word)]++); },
      [=](std::pair<Word, Count> entry) {
        const auto [word, offset] = entry;
        output[offset] = word;
      });
}

// Sorts by the bits [low_bit, low_bit + bits). All higher bits must be equal. Returns the buffer
// that holds the result: `words` or `scratch`.
template <class Word, class Count>
Word* SortWords(Word* words, Word* scratch, Index size, int low_bit, int bits) {
  if (bits == 0) return words;
  if (size <= kMaxInsertionSortSize) {
    for (Index i = 1; i < size; ++i) {
      const Word word = words[i];
      Index j = i;
      for (; j > 0 && (words[j - 1] >> low_bit) > (word >> low_bit); --j) words[j] = words[j - 1];
      words[j] = word;
    }
    return words;
  }
  Count ends[1 << kMaxDigitBits];
  if (int pass_count = GetPassCount(size, bits); pass_count <= kMaxLsdPassCount) {
    for (; pass_count > 0; --pass_count) {
      const Digit digit{low_bit, static_cast<int>(CeilDiv(bits, pass_count))};
      SortByDigit(words, scratch, size, digit, ends);
      std::swap(words, scratch);
      low_bit += digit.bits;
      bits -= digit.bits;
    }
    return words;
  }
  // The keys are wide relative to `size`, so one pass on the most significant digit leaves only
  // short runs to sort.
  const int digit_bits = std::min(kMaxDigitBits, BitWidth(size));
  const Digit digit{low_bit + bits - digit_bits, digit_bits};
  SortByDigit(words, scratch, size, digit, ends);
  for (Index value = 0, begin = 0; value < digit.radix(); begin = ends[value++]) {
    const Index run_size = ends[value] - begin;
    if (run_size < 2) continue;
    const Word* sorted = SortWords<Word, Count>(scratch + begin, words + begin, run_size, low_bit,
                                                bits - digit_bits);
    if (sorted != scratch + begin) std::copy_n(sorted, run_size, scratch + begin);
  }
  return scratch;
}

// Word is an unsigned type that holds a packed key and payload. Count must be able to hold `size`.
template <class Word, class Count>
class Grouper {
 public:
  Grouper(ParallelExecutor& executor, Index size, BoundedColumn keys, BoundedColumn payload,
          Partitioning partitioning)
      : executor_(executor),
        size_(size),
        keys_(keys.column),
        payload_(payload),
        partition_digit_{keys.bits - partitioning.bits, partitioning.bits},
        by_magnitude_(partitioning.by_magnitude),
        words_(size) {}

  // If `with_keys` is false, sets only `members` in the result.
  Groups ComputeGroups(bool with_keys) {
    PartitionEntries();
    PartitionLargeBuckets();
    CreateTasks();
    ParallelForBuckets([&](Bucket& bucket) { SortBucket(bucket); });
    Groups groups;
    groups.members = Buffer<Index>(size_);
    if (!with_keys) {
      ParallelForBuckets([&](Bucket& bucket) { UnpackMembers(bucket, groups); });
      return groups;
    }
    for (Bucket& bucket : buckets_) {
      bucket.first_group = groups.count;
      groups.count += bucket.group_count;
    }
    groups.keys = Buffer<Index>(groups.count);
    groups.splits = Buffer<Index>(groups.count + 1);
    groups.splits[0] = 0;
    ParallelForBuckets([&](Bucket& bucket) { UnpackGroups(bucket, groups); });
    return groups;
  }

 private:
  struct Bucket {
    uint64_t prefix;  // The high key bits that the words omit.
    Index begin;
    Index size;
    int bits;  // The number of low key bits in which the words may differ.
    Index group_count = 0;
    Index first_group = 0;
  };

  struct Task {
    size_t begin_bucket;
    size_t end_bucket;
    Index size;
  };

  // Packs the entries into `words_`, ordered by bucket, and fills `buckets_`.
  void PartitionEntries() {
    const IndexColumn keys = keys_;
    const IndexColumn payload = payload_.column;
    const Digit digit = partition_digit_;
    const uint64_t key_mask = digit.bits == 0 ? UINT64_MAX : (uint64_t{1} << digit.shift) - 1;
    const auto pack_word = [=, shift = payload_.bits](Index i) {
      return (Word(keys[i] & key_mask) << shift) | Word(payload.data ? payload[i] : i);
    };
    Word* const words = words_.data();
    if (digit.bits == 0) {
      for (Index i = 0, size = size_; i < size; ++i) words[i] = pack_word(i);
      if (size_ > 0) buckets_.push_back({0, 0, size_, digit.shift});
      return;
    }
    if (by_magnitude_) {
      const auto get_magnitude_bucket = [=](Index i) -> uint64_t {
        const int low_bits = BitWidth(keys[i] | kBucketsPerOctave) - kLeadingBits;
        return low_bits * kBucketsPerOctave + (keys[i] >> low_bits);
      };
      const auto add_bucket = [&](uint64_t bucket_index, Index begin, Index size) {
        const int low_bits = std::max<int>(bucket_index / kBucketsPerOctave - 1, 0);
        const uint64_t leading_bits = bucket_index - low_bits * kBucketsPerOctave;
        buckets_.push_back({leading_bits << low_bits, begin, size, low_bits});
      };
      return ScatterToBuckets(size_, 1 << kMaxPartitionBits, get_magnitude_bucket, pack_word, words,
                              add_bucket);
    }
    const auto get_bucket = [=](Index i) { return static_cast<uint64_t>(keys[i]) >> digit.shift; };
    ScatterToBuckets(size_, digit.radix(), get_bucket, pack_word, words,
                     [&](uint64_t bucket_index, Index begin, Index size) {
                       buckets_.push_back({bucket_index << digit.shift, begin, size, digit.shift});
                     });
  }

  void PartitionLargeBuckets() {
    // With two threads, the load imbalance costs less than another partitioning pass.
    if (executor_.thread_count() <= 2) return;
    const Index max_bucket_size = std::max(2 * kTaskSize, size_ / executor_.thread_count());
    for (size_t b = 0; b < buckets_.size();) {
      const Bucket bucket = buckets_[b];
      if (bucket.size <= max_bucket_size || bucket.bits == 0) {
        ++b;
        continue;
      }
      const int bits = std::min(bucket.bits, kMaxPartitionBits);
      const Digit digit{payload_.bits + bucket.bits - bits, bits};
      Word* const words = &words_[bucket.begin];
      const Buffer<Word> scratch(bucket.size);
      std::vector<Bucket> sub_buckets;
      ScatterToBuckets(
          bucket.size, digit.radix(), [=](Index i) { return digit(words[i]); },
          [=](Index i) { return words[i]; }, scratch.data(),
          [&](uint64_t, Index begin, Index size) {
            sub_buckets.push_back({bucket.prefix, bucket.begin + begin, size, bucket.bits - bits});
          });
      executor_.ParallelFor(bucket.size, kMinElementsPerTask, [&](Index begin, Index end) {
        std::copy(scratch.data() + begin, scratch.data() + end, words + begin);
      });
      const auto position = buckets_.erase(buckets_.begin() + b);
      buckets_.insert(position, sub_buckets.begin(), sub_buckets.end());
    }
  }

  // Writes `size` words to `output`, ordered by bucket. For each non-empty bucket, it also calls
  // `add_bucket(bucket_index, begin, size)`.
  template <class GetBucket, class GetWord, class AddBucket>
  void ScatterToBuckets(Index size, Index bucket_count, GetBucket get_bucket, GetWord get_word,
                        Word* output, AddBucket add_bucket) {
    // The result of a stable sort is unique, so the task size may depend on the thread count. Each
    // thread gets the same number of tasks.
    const Index tasks_per_thread =
        std::clamp<Index>(size / (executor_.thread_count() * kTaskSize), 1, 4);
    const Index grain_size =
        std::max(kTaskSize, CeilDiv(size, tasks_per_thread * executor_.thread_count()));
    using Counts = std::array<Count, 1 << kMaxPartitionBits>;
    const Index task_count = CeilDiv(size, grain_size);
    const Buffer<Counts> task_offsets(task_count);
    executor_.ParallelFor(size, grain_size, [&](Index begin, Index end) {
      Counts counts{};
      RunBatchedLoop(begin, end, get_bucket, [&](size_t b) { ++counts[b]; });
      task_offsets[begin / grain_size] = counts;
    });
    // Convert the counts to offsets: of each task within a bucket, then of each bucket.
    Counts bucket_offsets{};
    for (Index task = 0; task < task_count; ++task) {
      for (size_t b = 0; b < bucket_offsets.size(); ++b) {
        const Count task_size = task_offsets[task][b];
        task_offsets[task][b] = bucket_offsets[b];
        bucket_offsets[b] += task_size;
      }
    }
    for (Index bucket_index = 0, next_offset = 0; bucket_index < bucket_count; ++bucket_index) {
      const Index count = std::exchange(bucket_offsets[bucket_index], next_offset);
      if (count > 0) add_bucket(bucket_index, next_offset, count);
      next_offset += count;
    }
    executor_.ParallelFor(size, grain_size, [&](Index begin, Index end) {
      Counts cursors = task_offsets[begin / grain_size];
      std::transform(cursors.begin(), cursors.end(), bucket_offsets.begin(), cursors.begin(),
                     std::plus());
      using Item = std::pair<Word, size_t>;
      RunBatchedLoop(
          begin, end, [=](Index i) { return Item(get_word(i), get_bucket(i)); },
          [&](Item item) { return Item(item.first, cursors[item.second]++); },
          [=](Item item) {
            __builtin_prefetch(output + item.second + 64 / sizeof(Word), 1);
            output[item.second] = item.first;
          });
    });
  }

  // Combines consecutive buckets into tasks. Tasks stay in memory order, except that large ones,
  // such as the bucket of a frequent id, start first to balance the load.
  void CreateTasks() {
    for (size_t b = 0; b < buckets_.size(); ++b) {
      if (b == 0 || tasks_.back().size + buckets_[b].size > kTaskSize) tasks_.push_back({b, b, 0});
      ++tasks_.back().end_bucket;
      tasks_.back().size += buckets_[b].size;
    }
    const Index mean_task_size = size_ / std::max<Index>(tasks_.size(), 1);
    std::stable_partition(tasks_.begin(), tasks_.end(),
                          [=](Task task) { return task.size > 2 * mean_task_size; });
  }

  template <class Visitor>
  void ParallelForBuckets(const Visitor& visitor) {
    executor_.RunTasks(tasks_.size(), [&](Index i) {
      for (size_t b = tasks_[i].begin_bucket; b < tasks_[i].end_bucket; ++b) visitor(buckets_[b]);
    });
  }

  void SortBucket(Bucket& bucket) {
    const int shift = payload_.bits;
    const Index size = bucket.size;
    Word* const words = &words_[bucket.begin];
    const Buffer<Word> scratch(size);
    if (SortWords<Word, Count>(words, scratch.data(), size, shift, bucket.bits) != words) {
      std::copy_n(scratch.data(), size, words);
    }
    const Word lowest_key_bit = Word{1} << shift;
    Count group_count = 1;
    for (Index i = 1; i < size; ++i) group_count += (words[i] ^ words[i - 1]) >= lowest_key_bit;
    bucket.group_count = group_count;
  }

  void UnpackMembers(const Bucket& bucket, const Groups& groups) const {
    const Word* const words = &words_[bucket.begin];
    std::transform(words, words + bucket.size, &groups.members[bucket.begin],
                   [mask = (Word{1} << payload_.bits) - 1](Word word) { return word & mask; });
  }

  // Every entry writes its group's end offset, because a branch on a new key would be
  // unpredictable.
  void UnpackGroups(const Bucket bucket, const Groups& groups) const {
    const int shift = payload_.bits;
    const Word lowest_key_bit = Word{1} << shift;
    const Word* const words = &words_[bucket.begin];
    Index* const ends = &groups.splits[bucket.first_group + 1];
    UnpackMembers(bucket, groups);
    Index group = 0;
    RunBatchedLoop(
        1, bucket.size,
        [=](Index i) { return std::pair(i, (words[i] ^ words[i - 1]) >= lowest_key_bit); },
        [&](std::pair<Index, bool> entry) {
          ends[group] = bucket.begin + entry.first;
          group += entry.second;
        });
    ends[group] = bucket.begin + bucket.size;
    std::transform(ends, ends + bucket.group_count, &groups.keys[bucket.first_group],
                   [=, all_words = words_.data()](Index end) {
                     return bucket.prefix | (all_words[end - 1] >> shift);
                   });
  }

  ParallelExecutor& executor_;
  const Index size_;
  const IndexColumn keys_;
  const BoundedColumn payload_;
  const Digit partition_digit_;
  const bool by_magnitude_;
  const Buffer<Word> words_;
  std::vector<Bucket> buckets_;
  std::vector<Task> tasks_;
};

Groups SortAndGroup(ParallelExecutor& executor, Index size, BoundedColumn keys,
                    BoundedColumn payload, bool with_keys) {
  TSO_ASSERT(keys.bits == 64 || AreAllAtMost(keys.column, size, (uint64_t{1} << keys.bits) - 1));
  if (payload.column.data == nullptr) payload.bits = BitWidth(size);
  const Partitioning partitioning = ChoosePartitioning(executor, size, keys);
  const int bits = std::max(keys.bits - partitioning.bits, 1) + payload.bits;
  if (size > UINT32_MAX || bits > 64) {
    return Grouper<__uint128_t, Index>(executor, size, keys, payload, partitioning)
        .ComputeGroups(with_keys);
  }
  if (bits > 32) {
    return Grouper<uint64_t, uint32_t>(executor, size, keys, payload, partitioning)
        .ComputeGroups(with_keys);
  }
  return Grouper<uint32_t, uint32_t>(executor, size, keys, payload, partitioning)
      .ComputeGroups(with_keys);
}

}  // namespace

Groups GroupByKey(ParallelExecutor& executor, Index size, BoundedColumn keys,
                  BoundedColumn payload) {
  return SortAndGroup(executor, size, keys, payload, /*with_keys=*/true);
}

Buffer<Index> ArgSort(ParallelExecutor& executor, Index size, BoundedColumn keys) {
  return SortAndGroup(executor, size, keys, {}, /*with_keys=*/false).members;
}

Buffer<Index> ComputeGroupIndices(ParallelExecutor& executor, const Groups& groups) {
  Buffer<Index> result(groups.splits[groups.count]);
  executor.ParallelFor(groups.count, kTaskSize, [&](Index begin, Index end) {
    for (Index group = begin; group < end; ++group) {
      for (Index i = groups.splits[group]; i < groups.splits[group + 1]; ++i) {
        result[groups.members[i]] = group;
      }
    }
  });
  return result;
}

}  // namespace tso
