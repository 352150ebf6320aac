// Compares the core's primitives with reference loops, on several threads and without TensorFlow.
// It runs where the Python tests cannot: under ThreadSanitizer, and on emulated CPUs.
#include <sys/mman.h>

#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <map>
#include <random>
#include <system_error>
#include <thread>

#include "cc/core/base/array_ops.h"
#include "cc/core/base/mapped_buffer.h"
#include "cc/core/optimizers/adafactor.h"
#include "cc/core/optimizers/update.h"
#include "cc/core/simd/targets.h"
#include "cc/core/sparse/embedding_bag.h"
#include "cc/core/sparse/sparse_matmul.h"
#include "cc/core/unique/unique.h"
#include "hwy/detect_targets.h"
#include "hwy/targets.h"

namespace tso {

bool CheckDynamicTableIsThreadSafe();  // In dynamic_table_check.cc.

namespace {

constexpr Index kRowCount = 3000;
constexpr Index kEntryCount = 70000;
constexpr Index kBagCount = 700;
constexpr Index kPaddingId = 2;
std::mt19937_64 rng;

// Returns small integers, which every element type represents and whose sums are exact in any
// order.
std::vector<float> MakeRandomValues(Index size) {
  std::vector<float> values(size);
  for (float& value : values) value = 1 + rng() % 7;
  return values;
}

// Returns ids in [0, limit), about a third of which equal 1.
std::vector<Index> MakeSkewedIds(Index size, uint64_t limit) {
  std::vector<Index> ids(size);
  for (Index& id : ids) id = rng() % 3 ? rng() % limit : 1;
  return ids;
}

bool AreAllClose(const float* actual, const std::vector<double>& expected) {
  return std::equal(expected.begin(), expected.end(), actual,
                    [](double a, double b) { return std::abs(a - b) <= 1e-5 * (1 + std::abs(a)); });
}

bool CheckGroupByKeyMatchesStableSort(ParallelExecutor& executor, int key_bits) {
  const std::vector<Index> keys = MakeSkewedIds(kEntryCount, uint64_t{1} << key_bits);
  std::vector<Index> expected_order(kEntryCount);
  std::iota(expected_order.begin(), expected_order.end(), 0);
  std::stable_sort(expected_order.begin(), expected_order.end(),
                   [&](Index a, Index b) { return keys[a] < keys[b]; });
  const IdSummary summary = SummarizeIds(executor, keys.data(), kEntryCount, Index{1} << key_bits);
  const Groups groups = GroupByKey(executor, kEntryCount, {{keys.data()}, summary.bits});
  const Buffer<Index> group_indices = ComputeGroupIndices(executor, groups);
  bool is_correct = summary.in_range && !summary.sorted;
  for (Index i = 0; i < kEntryCount; ++i) {
    is_correct &=
        groups.members[i] == expected_order[i] && groups.keys[group_indices[i]] == keys[i];
  }
  return is_correct;
}

bool CheckPoolAndMatMulMatchReference(ParallelExecutor& executor, Index width, DType type) {
  const std::vector<float> table = MakeRandomValues(kRowCount * width);
  const std::vector<float> weights = MakeRandomValues(kEntryCount);
  const std::vector<Index> segment_ids = MakeSkewedIds(kEntryCount, kBagCount);
  const std::vector<Index> ids = MakeSkewedIds(kEntryCount, kRowCount);
  std::vector<double> expected_sums(kBagCount * width);
  std::vector<double> expected_gradient(kRowCount * width);
  for (Index entry = 0; entry < kEntryCount; ++entry) {
    for (Index j = 0; j < width; ++j) {
      expected_sums[segment_ids[entry] * width + j] +=
          ids[entry] == kPaddingId ? 0 : weights[entry] * table[ids[entry] * width + j];
      expected_gradient[ids[entry] * width + j] +=
          weights[entry] * table[segment_ids[entry] * width + j];
    }
  }
  const AlignedBuffer converted_table(kRowCount * width, GetElementSize(type));
  const MutableMatrixView rows{type, converted_table.raw_data(), width};
  ConvertRows({DType::kF32, table.data(), width}, rows, kRowCount, width);
  const BoundedColumn segment_column{{segment_ids.data()}, 10};
  const BoundedColumn id_column{{ids.data()}, 12};
  const BagBatch bags(
      executor,
      {kBagCount, kEntryCount, ids.data(), weights.data(), nullptr, segment_column, false},
      {Combiner::kSum, kPaddingId, /*skip_out_of_range=*/false}, kRowCount, type);
  std::vector<float> pooled(expected_sums.size());
  PoolSegments(executor, rows, width, bags.segments(), {DType::kF32, pooled.data(), width});

  const SparseMatrix transposed{kRowCount,      kEntryCount, id_column,
                                segment_column, false,       {Weights::kReal, weights.data(), 4}};
  const AlignedBuffer product =
      MatMul(executor, transposed, {{DType::kF32, table.data(), width}, width, false, false});
  return AreAllClose(pooled.data(), expected_sums) &&
         AreAllClose(static_cast<float*>(product.raw_data()), expected_gradient);
}

bool CheckAdagradMatchesReference(ParallelExecutor& executor, Index width) {
  std::vector<float> variable = MakeRandomValues(kRowCount * width);
  std::vector<float> accumulator = MakeRandomValues(variable.size());
  const std::vector<float> slices = MakeRandomValues(kEntryCount * width);
  const std::vector<Index> ids = MakeSkewedIds(kEntryCount, kRowCount);
  std::vector<double> gradient(variable.size());
  std::vector<double> expected(variable.size());
  for (Index i = 0; i < kEntryCount * width; ++i) {
    gradient[ids[i / width] * width + i % width] += slices[i];
  }
  for (size_t i = 0; i < variable.size(); ++i) {
    expected[i] = variable[i] * 0.75 -
                  0.5 * gradient[i] / std::sqrt(accumulator[i] + gradient[i] * gradient[i]);
  }
  Update update;
  update.rule = FindRule("adagrad");
  update.row_count = kRowCount;
  update.width = width;
  update.variable = {DType::kF32, variable.data(), width};
  update.slots[0] = {DType::kF32, accumulator.data(), width};
  update.learning_rate = 0.5;
  update.decay = 0.25;
  update = DecayAllRows(executor, update);
  UpdateRows(executor, update, {DType::kF32, slices.data(), width}, ids.data(), kEntryCount,
             SummarizeIds(executor, ids.data(), kEntryCount, kRowCount));
  return AreAllClose(variable.data(), expected);
}

bool CheckUniqueMatchesReference(ParallelExecutor& executor, uint64_t value_limit) {
  const std::vector<Index> input = MakeSkewedIds(7 * kEntryCount, value_limit);
  const NumericArray numbers{input.data(), 8, NumericArray::kSigned};
  std::vector<int32_t> ids(input.size());
  UniqueResult<int32_t> result{1, Index(input.size()), ids.data()};
  FindUnique(executor, numbers, result);
  std::map<Index, int32_t> expected_ids;
  bool is_correct = true;
  for (size_t i = 0; i < input.size(); ++i) {
    const auto entry = expected_ids.emplace(input[i], expected_ids.size()).first;
    is_correct &= entry->second == ids[i];
  }
  SortUnique(executor, numbers, result);
  int32_t rank = 0;
  for (auto& entry : expected_ids) entry.second = rank++;
  for (size_t i = 0; i < input.size(); ++i) is_correct &= expected_ids[input[i]] == ids[i];
  return is_correct;
}

// For a rank-one gradient, the normalized update U is all ones.
bool CheckAdafactorNormalizesRankOneGradient(ParallelExecutor& executor, Index row_count,
                                             Index width) {
  const std::vector<float> row_factors = MakeRandomValues(row_count);
  const std::vector<float> column_factors = MakeRandomValues(width);
  std::vector<float> variable(row_count * width, 1);
  std::vector<float> gradient(variable.size());
  std::vector<float> row_moments(row_count);
  std::vector<float> column_moments(width);
  for (size_t i = 0; i < gradient.size(); ++i) {
    gradient[i] = row_factors[i / width] * column_factors[i % width];
  }
  const AdafactorStep step{/*factored=*/true,
                           /*matrix_count=*/1,
                           row_count,
                           width,
                           /*parameter=*/{DType::kF32, variable.data()},
                           /*momentum=*/{},
                           row_moments.data(),
                           column_moments.data(),
                           /*squares=*/nullptr,
                           {{DType::kF32, gradient.data()}},
                           /*epsilon_1=*/0,
                           /*epsilon_2=*/0,
                           /*clip_threshold=*/0.5,
                           /*beta_1=*/0,
                           /*beta_2=*/0,
                           /*weight_decay=*/0,
                           /*learning_rate=*/0.5,
                           /*scale_parameter=*/true};
  ApplyAdafactor(executor, step);
  return AreAllClose(variable.data(), std::vector<double>(variable.size(), 0.75));
}

// Tasks that other workers have begun must finish before the exception leaves RunTasks.
bool CheckScheduleExceptionIsRethrownAfterTasksFinish() {
  std::vector<std::thread> workers;
  std::atomic<Index> finished_count = 0;
  bool has_thrown = false;
  {
    ParallelExecutor executor(4, [&](std::function<void()> work) {
      if (!workers.empty()) throw std::system_error(EAGAIN, std::generic_category());
      workers.emplace_back(std::move(work));
    });
    try {
      executor.RunTasks(1000, [&](Index) { ++finished_count; });
    } catch (const std::system_error&) {
      has_thrown = finished_count == 1000;
    }
  }
  for (std::thread& worker : workers) worker.join();
  return has_thrown;
}

// madvise on a part of a mapping splits it, after which mremap fails.
bool CheckReservePreservesSplitMapping() {
  constexpr size_t kBytes = size_t{512} << 10;
  MappedBuffer buffer;
  buffer.Reserve(kBytes);
  std::memset(buffer.raw_data(), 7, kBytes);
  madvise(buffer.raw_data(), kBytes / 2, MADV_DONTFORK);
  buffer.Reserve(8 * kBytes);
  const char* const bytes = static_cast<const char*>(buffer.raw_data());
  return std::count(bytes, bytes + buffer.capacity(), 7) == kBytes;
}

int RunAllChecks() {
  std::vector<std::thread> workers;
  std::vector<bool> results;
  {
    ParallelExecutor executor(
        4, [&](std::function<void()> work) { workers.emplace_back(std::move(work)); });
    for (const int bits : {5, 20, 40, 62}) {
      results.push_back(CheckGroupByKeyMatchesStableSort(executor, bits));
    }
    for (const Index width : {1, 7, 50}) {
      for (const DType type : {DType::kF16, DType::kBF16, DType::kF32}) {
        results.push_back(CheckPoolAndMatMulMatchReference(executor, width, type));
      }
      results.push_back(CheckAdagradMatchesReference(executor, width));
    }
    for (const uint64_t value_limit : {100, 1 << 30}) {
      results.push_back(CheckUniqueMatchesReference(executor, value_limit));
    }
    results.push_back(CheckAdafactorNormalizesRankOneGradient(executor, 3000, 77));
    results.push_back(CheckAdafactorNormalizesRankOneGradient(executor, 9, 40000));
  }
  for (std::thread& worker : workers) worker.join();
  results.push_back(CheckScheduleExceptionIsRethrownAfterTasksFinish());
  results.push_back(CheckReservePreservesSplitMapping());
  results.push_back(CheckDynamicTableIsThreadSafe());
  const int failure_count = std::count(results.begin(), results.end(), false);
  std::printf("%s: %zu passed, %d failed\n", hwy::TargetName(HWY_STATIC_TARGET),
              results.size() - failure_count, failure_count);
  return failure_count;
}

}  // namespace
}  // namespace tso

int main() { return tso::RunAllChecks() != 0; }
