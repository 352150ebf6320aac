// A loop for stores whose addresses depend on earlier loads.
#ifndef TSO_CORE_BASE_BATCHED_LOOP_H_
#define TSO_CORE_BASE_BATCHED_LOOP_H_

#include <array>
#include <utility>

#include "cc/core/base/types.h"

namespace tso {
namespace internal {

template <class Items, class Stage, class... LaterStages, size_t... kItem>
[[gnu::always_inline]] inline void RunStages(std::index_sequence<kItem...> item_indices,
                                             const Items& items, Stage& stage,
                                             LaterStages&... later_stages) {
  if constexpr (sizeof...(later_stages) == 0) {
    (stage(items[kItem]), ...);
  } else {
    using Result = decltype(stage(items[0]));
    RunStages(item_indices, std::array<Result, sizeof...(kItem)>{stage(items[kItem])...},
              later_stages...);
  }
}

}  // namespace internal

// Passes each i in [begin, end) through `stages`; each stage receives the result of the previous
// one. A stage processes four items, in order, before the next stage starts. Many cloud machines
// disable speculative store bypass, so a load stalls until the addresses of all earlier stores are
// known. Batching incurs that stall once per four items.
template <class... Stages>
[[gnu::always_inline]] inline void RunBatchedLoop(Index begin, Index end, Stages... stages) {
  Index i = begin;
  for (; i + 4 <= end; i += 4) {
    internal::RunStages(std::make_index_sequence<4>(), std::array{i, i + 1, i + 2, i + 3},
                        stages...);
  }
  for (; i < end; ++i) internal::RunStages(std::make_index_sequence<1>(), std::array{i}, stages...);
}

}  // namespace tso

#endif  // TSO_CORE_BASE_BATCHED_LOOP_H_
