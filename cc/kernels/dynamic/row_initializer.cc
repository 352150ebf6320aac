#include "cc/kernels/dynamic/row_initializer.h"

#include "cc/core/base/array_ops.h"
#include "xla/tsl/lib/random/random_distributions.h"

namespace tso {
namespace {

namespace random = tsl::random;
using Philox = random::PhiloxRandom;

// Must not allocate or throw, because the row is already in the table.
template <class Distribution, class Generator>
void SampleRow(Generator generator, const Initializer& initializer, MutableMatrixView row) {
  DispatchAccumulatorType(row.type, [&](auto zero) {
    constexpr Index kChunkSize = 64, kSamplesPerCall = Distribution::kResultElementCount;
    decltype(zero) values[kChunkSize];
    for (Index column = 0; column < row.stride; column += kChunkSize) {
      const Index count = std::min(kChunkSize, row.stride - column);
      for (Index i = 0; i < count; i += kSamplesPerCall) {
        const auto samples = Distribution()(&generator);
        for (Index j = 0; j < kSamplesPerCall; ++j) {
          values[i + j] = initializer.offset + initializer.scale * samples[j];
        }
      }
      ConvertRows({GetAccumulatorType(row.type), values}, row.Slice(0, column), 1, count);
    }
  });
}

Initializer::Distribution ParseDistribution(std::string_view name) {
  if (name == "uniform") return Initializer::kUniform;
  if (name == "normal") return Initializer::kNormal;
  return Initializer::kTruncatedNormal;
}

}  // namespace

Initializer MakeInitializer(std::string_view distribution, const Tensor& offsets_and_scales,
                            int table) {
  const auto values = offsets_and_scales.matrix<double>();
  return {ParseDistribution(distribution), values(table, 0), values(table, 1)};
}

void InitializeRows(ParallelExecutor& executor, const Initializer& initializer, uint64_t seed,
                    const KeyEntry* keys, const Tensor& rows, Index first_row) {
  const MutableMatrixView matrix = AsMatrixView(rows);
  const auto initialize_range = [&](Index begin, Index end) {
    using SingleSampleAdapter = random::SingleSampleAdapter<Philox>;
    for (Index i = first_row + begin; i < first_row + end; ++i) {
      Philox stream(seed, keys[i].key);  // Each key has a separate stream of 2^64 values.
      if (initializer.distribution == Initializer::kUniform) {
        SampleRow<random::UniformDistribution<Philox, float>>(stream, initializer, matrix.Slice(i));
      } else if (initializer.distribution == Initializer::kNormal) {
        SampleRow<random::NormalDistribution<Philox, float>>(stream, initializer, matrix.Slice(i));
      } else {
        SampleRow<random::TruncatedNormalDistribution<SingleSampleAdapter, float>>(
            SingleSampleAdapter(&stream), initializer, matrix.Slice(i));
      }
    }
  };
  const Index count = rows.dim_size(0) - first_row;
  try {
    executor.ParallelFor(count, GetRowsPerTask(4 * matrix.stride), initialize_range);
  } catch (const std::exception&) {
    // A worker thread could not start. Run serially, because every row must be initialized.
    initialize_range(0, count);
  }
}

}  // namespace tso
