// Promotes externally allocated tables to huge pages. With base pages, each random row access
// misses the TLB.
#ifndef TSO_CORE_BASE_HUGE_PAGES_H_
#define TSO_CORE_BASE_HUGE_PAGES_H_

#include <cstddef>

namespace tso {

inline constexpr size_t kHugePageBytes = size_t{2} << 20;

// Records an access to the table that `table_id` identifies. After a few accesses to a large table,
// a background thread asks Linux to back it with huge pages. Its address and contents do not
// change, the caller never blocks, and the table may be freed at any time.
void RecordTableAccess(size_t table_id, const void* data, size_t bytes);

}  // namespace tso

#endif  // TSO_CORE_BASE_HUGE_PAGES_H_
