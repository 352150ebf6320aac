#include "cc/core/unique/id_hash_table.h"

#include "cc/core/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/core/unique/id_hash_table.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {

// The compiler auto-vectorizes this loop on the targets where that is faster.
void MixHashRange(uint64_t* keys, Index count) {
  for (Index i = 0; i < count; ++i) keys[i] = MixHash(keys[i]);
}

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tso {

HWY_EXPORT(MixHashRange);

void MixHashInPlace(uint64_t* keys, Index count) {
  HWY_DYNAMIC_DISPATCH(MixHashRange)(keys, count);
}

}  // namespace tso
#endif  // HWY_ONCE
