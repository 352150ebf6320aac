// Keeps a dynamic table from being renumbered between the ops of one optimizer step.
#ifndef TSO_CORE_DYNAMIC_TABLE_LEASE_H_
#define TSO_CORE_DYNAMIC_TABLE_LEASE_H_

#include <memory>
#include <vector>

namespace tso {

// The leases of one table. Only TableLease accesses it.
struct LeaseCounts {
  int update_count = 0;
  int waiting_renumber_count = 0;
  bool is_renumbering = false;
};

// A readers-writer lock on several tables, acquired all at once, which any thread may release.
// Lookups take no lease. It must be acquired before the locks of the variables.
class TableLease {
 public:
  enum Purpose { kUpdate, kRenumber };  // Shared and exclusive.

  TableLease(std::vector<std::shared_ptr<LeaseCounts>> tables, Purpose purpose);
  TableLease(const TableLease&) = delete;
  ~TableLease() { Release(); }

  // Idempotent.
  void Release();

 private:
  std::vector<std::shared_ptr<LeaseCounts>> tables_;
  const Purpose purpose_;
};

}  // namespace tso

#endif  // TSO_CORE_DYNAMIC_TABLE_LEASE_H_
