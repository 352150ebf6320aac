// Runs lookups, updates and removals on one dynamic table from several threads, with the locks and
// leases that the kernels acquire. Each table row and slot row stores its key as its value.
#include <random>
#include <shared_mutex>
#include <thread>

#include "cc/core/dynamic/slot_sync.h"
#include "cc/core/dynamic/table_lease.h"

namespace tso {
namespace {

constexpr Index kKeyCount = 30000;
constexpr Index kBatchSize = 9000;
constexpr Index kIterationCount = 30;

class MappedArray : public ResizableArray {
 public:
  MappedArray(Index bytes_per_row, Index row_count)
      : bytes_per_row_(bytes_per_row), row_count_(row_count) {
    buffer_.Reserve(bytes_per_row * row_count);
  }

  void* data() const override { return buffer_.raw_data(); }
  Index row_count() const override { return row_count_; }
  Index bytes_per_row() const override { return bytes_per_row_; }
  void Reserve(Index row_count) override {
    if (size_t(row_count * bytes_per_row_) <= buffer_.capacity()) return;
    // ThreadSanitizer does not follow mremap.
    MappedBuffer new_buffer;
    new_buffer.Reserve(2 * row_count * bytes_per_row_);
    std::copy_n(GetRowAddress(0), row_count_ * bytes_per_row_,
                static_cast<char*>(new_buffer.raw_data()));
    buffer_ = std::move(new_buffer);
  }
  void Resize(Index row_count) override { row_count_ = row_count; }

  double& operator[](Index row) const { return static_cast<double*>(data())[row]; }

 private:
  MappedBuffer buffer_;
  const Index bytes_per_row_;
  Index row_count_;
};

struct Batch {
  explicit Batch(std::mt19937_64& rng, Index size) : keys(size), rows(size) {
    for (int64_t& key : keys) key = rng() % kKeyCount;
  }

  KeyLookup MakeLookup() {
    const auto read_keys = [this](Index begin, Index count, int64_t* result) {
      std::copy_n(keys.data() + begin, count, result);
    };
    return {Index(keys.size()), read_keys, std::nullopt, rows.data()};
  }

  std::vector<int64_t> keys;
  std::vector<Index> rows;
};

class ConcurrentTable {
 public:
  ConcurrentTable() {
    key_cache_.Rebuild(nullptr, 0);
    candidate_cache_.Rebuild(nullptr, 0);
  }

  bool RunLookup(ParallelExecutor& executor, std::mt19937_64& rng) {
    Batch batch(rng, kBatchSize);
    const std::shared_lock lock(mutex_);
    shard_.Find(executor, {batch.MakeLookup()});
    return DoRowsMatchKeys(batch, rows_);
  }

  bool RunTrainingStep(ParallelExecutor& executor, std::mt19937_64& rng) {
    Batch batch(rng, kBatchSize);
    std::shared_ptr<const TableVersion> version;
    {
      const std::lock_guard lock(mutex_);
      const Index old_row_count = rows_.row_count();
      shard_.Admit(executor, {batch.MakeLookup()}, 2);
      for (Index row = old_row_count; row < rows_.row_count(); ++row) {
        rows_[row] = shard_.keys().entries()[row].key;
      }
      version = versions_.current();
    }
    std::this_thread::yield();
    const TableLease lease({leases_}, TableLease::kUpdate);
    {
      const std::lock_guard lock(mutex_);
      if (version->is_retired()) {
        version->RemapRows(std::vector(batch.rows), shard_.keys(), batch.rows.data());
      }
      SyncSlots(shard_, DType::kF64, slot_keys_, slot_digest_, {{&slot_, DType::kF64, 0, true}});
      slot_digest_ = shard_.keys().digest();
      shard_.MarkRowsChanged(executor, batch.rows);
    }
    std::this_thread::yield();  // Only the lease keeps the row indices valid here.
    const std::lock_guard lock(mutex_);
    ++shard_.GetMutableCounters().step;
    return DoRowsMatchKeys(batch, rows_) && DoRowsMatchKeys(batch, slot_);
  }

  bool RunEviction(ParallelExecutor& executor, std::mt19937_64& rng) {
    Batch batch(rng, kBatchSize / 3);
    const TableLease lease({leases_}, TableLease::kRenumber);
    const std::lock_guard lock(mutex_);
    shard_.Remove(executor, batch.MakeLookup());
    shard_.PruneCandidates(shard_.counters().step - 5, kBatchSize);
    shard_.Find(executor, {batch.MakeLookup()});
    const Index missing_count =
        std::count(batch.rows.begin(), batch.rows.end(), KeyIndex::kNotFound);
    return missing_count == kBatchSize / 3 && candidates_.row_count() <= kBatchSize;
  }

  Index row_count() const { return rows_.row_count(); }

 private:
  static bool DoRowsMatchKeys(const Batch& batch, const MappedArray& array) {
    for (size_t i = 0; i < batch.keys.size(); ++i) {
      if (batch.rows[i] != KeyIndex::kNotFound && array[batch.rows[i]] != batch.keys[i]) {
        return false;
      }
    }
    return true;
  }

  std::shared_mutex mutex_;
  const std::shared_ptr<LeaseCounts> leases_ = std::make_shared<LeaseCounts>();
  MappedArray rows_{sizeof(double), 0}, slot_{sizeof(double), 0}, slot_keys_{sizeof(int64_t), 0};
  MappedArray keys_{sizeof(KeyEntry), 0}, candidates_{sizeof(KeyEntry), 0};
  MappedArray counters_{sizeof(TableCounters), 1};
  KeyCache key_cache_, candidate_cache_;
  VersionHistory versions_;
  uint64_t slot_digest_ = 0;
  DynamicTableShard shard_{
      &rows_, {&keys_, &key_cache_}, {&candidates_, &candidate_cache_}, &counters_, &versions_};
};

}  // namespace

bool CheckDynamicTableIsThreadSafe() {
  ConcurrentTable table;
  std::atomic<bool> is_correct = true;
  std::vector<std::thread> threads;
  for (const auto operation :
       {&ConcurrentTable::RunLookup, &ConcurrentTable::RunLookup, &ConcurrentTable::RunTrainingStep,
        &ConcurrentTable::RunTrainingStep, &ConcurrentTable::RunEviction}) {
    threads.emplace_back([&, operation, seed = threads.size()] {
      std::mt19937_64 rng(seed);
      std::vector<std::thread> workers;
      for (Index i = 0; i < kIterationCount; ++i) {
        ParallelExecutor executor(
            2, [&](std::function<void()> work) { workers.emplace_back(std::move(work)); });
        if (!(table.*operation)(executor, rng)) is_correct = false;
      }
      for (std::thread& worker : workers) worker.join();
    });
  }
  for (std::thread& thread : threads) thread.join();
  return is_correct && table.row_count() > 0;
}

}  // namespace tso
