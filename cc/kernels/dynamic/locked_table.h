// The variables of a dynamic table as a DynamicTableShard, with the state that is cached for them.
#ifndef TSO_KERNELS_DYNAMIC_LOCKED_TABLE_H_
#define TSO_KERNELS_DYNAMIC_LOCKED_TABLE_H_

#include <mutex>

#include "cc/core/dynamic/table_lease.h"
#include "cc/core/dynamic/table_shard.h"
#include "cc/kernels/common/locked_inputs.h"
#include "cc/kernels/dynamic/resizable_tensor.h"
#include "cc/kernels/dynamic/row_initializer.h"

namespace tso {

// The order in which ops take a table's variables. cc/ops/dynamic_table_ops.cc describes them.
enum TableVariable { kRows, kKeys, kCandidates, kCounters, kTableVariableCount };

// The hash index of a `keys` or `candidates` variable. It holds a reference to the indexed tensor,
// which forces any other writer to replace the buffer. The index is therefore valid exactly as long
// as the variable has the same buffer.
struct CachedKeys {
  std::optional<Tensor> tensor;
  KeyCache cache;
};

// Views an int64 [n, 2] tensor as its n entries.
absl::Span<const KeyEntry> GetKeyEntries(const Tensor& tensor);

// The state of a table that is not in its variables. It is destroyed with its `keys` variable.
struct TableState {
  static TableState& Get(tensorflow::Var* keys_variable);

  std::mutex rebuild_mutex;  // Concurrent readers may all find an index stale.
  CachedKeys keys, candidates;
  VersionHistory versions;
  const std::shared_ptr<LeaseCounts> leases = std::make_shared<LeaseCounts>();
  // Set by quantization: the handle of the new rows variable, for graphs that captured the old one.
  std::optional<Tensor> quantized_rows;
  int bits = 0;
};

// A `keys` or `candidates` variable. It releases the reference in CachedKeys while it writes.
class KeyTensor : public ResizableTensor {
 public:
  KeyTensor() = default;
  KeyTensor(const KeyTensor&) = delete;
  ~KeyTensor() override;

  // Rebuilds the index if the variable was assigned, which retires the version in `versions`.
  Status Open(Tensor* tensor, std::string_view name, CachedKeys* cached, VersionHistory* versions);
  KeyList list() { return {this, &cached_->cache}; }
  void Reserve(Index row_count) override;

 private:
  CachedKeys* cached_ = nullptr;
  bool is_written_ = false;
};

// Must be destroyed before the locks of its variables are released.
class LockedTable {
 public:
  using Tensors = std::array<Tensor*, kTableVariableCount>;

  // Validates that `tensors` are consistent. The candidates may be null for a read-only table.
  Status Open(const Tensors& tensors, TableState& state, std::string_view name);
  // Opens the variables in `locked_inputs` that start at `first_index`.
  Status Open(const LockedInputs& locked_inputs, int first_index, std::string_view name);

  const Tensor& rows() const { return rows_.tensor(); }
  const std::string_view& name() const { return name_; }
  DynamicTableShard& shard() { return shard_; }
  const DynamicTableShard& shard() const { return shard_; }

  // Fails unless the rows are floating-point, and were not quantized after the graph was traced.
  Status CheckTrainable() const;
  // Calls DynamicTableShard::Admit, and initializes the new rows.
  void Admit(ParallelExecutor& executor, absl::Span<const KeyLookup> lookups, Index min_count,
             const Initializer& initializer);

 private:
  Status OpenAndValidate(const Tensors& tensors, TableState& state);

  std::string_view name_;
  ResizableTensor rows_, counters_;
  KeyTensor keys_, candidates_;
  DynamicTableShard shard_;
};

// `keys` holds integers or strings of any shape, and must outlive the result.
KeyLookup MakeKeyLookup(const Tensor& keys, std::optional<int64_t> padding_key, Index* row_indices);

}  // namespace tso

#endif  // TSO_KERNELS_DYNAMIC_LOCKED_TABLE_H_
