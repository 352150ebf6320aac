// The initial values of a dynamic table's rows, which depend only on the seed and the key.
#ifndef TSO_KERNELS_DYNAMIC_ROW_INITIALIZER_H_
#define TSO_KERNELS_DYNAMIC_ROW_INITIALIZER_H_

#include "cc/core/dynamic/key_index.h"
#include "cc/kernels/common/kernel.h"

namespace tso {

// Each value is `offset` + `scale` * x, where x is sampled from `distribution`.
struct Initializer {
  // Uniform in [0, 1), standard normal, and standard normal truncated to (-2, 2).
  enum Distribution { kUniform, kNormal, kTruncatedNormal };

  Distribution distribution;
  double offset, scale;
};

// Returns the initializer of table index `table`. `offsets_and_scales` has shape [table count, 2].
Initializer MakeInitializer(std::string_view distribution, const Tensor& offsets_and_scales,
                            int table);

// Initializes the floating-point `rows` from `first_row` on. Row i belongs to `keys[i]`.
void InitializeRows(ParallelExecutor& executor, const Initializer& initializer, uint64_t seed,
                    const KeyEntry* keys, const Tensor& rows, Index first_row);

}  // namespace tso

#endif  // TSO_KERNELS_DYNAMIC_ROW_INITIALIZER_H_
