#include "cc/kernels/dynamic/locked_table.h"

#include <unordered_map>

#include "cc/kernels/common/input_checks.h"
#include "external/farmhash_archive/src/farmhash.h"

namespace tso {
namespace {

Status MakeQuantizedTableError(std::string_view name) {
  return absl::FailedPreconditionError(absl::StrCat(
      "dynamic table '", name, "' was quantized, and can no longer be trained. To train the ",
      "other variables, call compile again, or create a new optimizer and tf.function."));
}

}  // namespace

absl::Span<const KeyEntry> GetKeyEntries(const Tensor& tensor) {
  return {static_cast<const KeyEntry*>(tensor.data()), size_t(tensor.dim_size(0))};
}

TableState& TableState::Get(tensorflow::Var* keys_variable) {
  struct Entry {
    std::optional<tsl::core::WeakPtr<tensorflow::Var>> owner;
    TableState state;
  };
  // Never destroyed: a variable may outlive this library's static objects.
  static auto* const mutex = new std::mutex;
  static auto* const entries = new std::unordered_map<tensorflow::Var*, Entry>;
  const std::lock_guard lock(*mutex);
  const auto [position, is_new] = entries->try_emplace(keys_variable);
  if (is_new) {
    position->second.owner.emplace(keys_variable, [keys_variable] {
      std::unique_lock erase_lock(*mutex);
      const auto erased = entries->extract(keys_variable);
      erase_lock.unlock();  // `erased` is destroyed without the lock.
    });
  }
  return position->second.state;
}

KeyTensor::~KeyTensor() {
  if (is_written_) cached_->tensor = tensor();
}

Status KeyTensor::Open(Tensor* tensor, std::string_view name, CachedKeys* cached,
                       VersionHistory* versions) {
  TSO_REQUIRE(
      tensor->dtype() == tensorflow::DT_INT64 && tensor->dims() == 2 && tensor->dim_size(1) == 2,
      name, " must be int64 [n,2], got ", DescribeTensor(*tensor));
  static_cast<ResizableTensor&>(*this) = ResizableTensor(tensor);
  cached_ = cached;
  std::optional<Tensor>& indexed_tensor = cached->tensor;
  if (indexed_tensor && indexed_tensor->data() == tensor->data() &&
      indexed_tensor->IsSameSize(*tensor)) {
    return absl::OkStatus();
  }
  if (indexed_tensor && versions != nullptr) versions->Retire(GetKeyEntries(*indexed_tensor));
  indexed_tensor.reset();
  const absl::Span<const KeyEntry> entries = GetKeyEntries(*tensor);
  const Index duplicate_index = cached->cache.Rebuild(entries.data(), entries.size());
  TSO_REQUIRE(duplicate_index == KeyIndex::kNotFound, name, "[", duplicate_index,
              "] = ", entries[duplicate_index].key, " is a duplicate key");
  indexed_tensor = *tensor;
  return absl::OkStatus();
}

void KeyTensor::Reserve(Index row_count) {
  is_written_ = true;
  cached_->tensor.reset();
  ResizableTensor::Reserve(row_count);
}

Status LockedTable::Open(const LockedInputs& locked_inputs, int first_index,
                         std::string_view name) {
  Tensors tensors;
  for (int i = 0; i < kTableVariableCount; ++i) {
    tensors[i] = locked_inputs.variable(first_index + i)->tensor();
  }
  return Open(tensors, TableState::Get(locked_inputs.variable(first_index + kKeys)), name);
}

Status LockedTable::Open(const Tensors& tensors, TableState& state, std::string_view name) {
  name_ = name;
  if (state.quantized_rows && tensors[kRows]->dtype() != tensorflow::DT_UINT8) {
    return MakeQuantizedTableError(name);
  }
  const Status status = OpenAndValidate(tensors, state);
  TSO_REQUIRE(status.ok(), "dynamic table '", name,
              "' is corrupt or partially loaded: ", status.message(),
              ". Load all of its variables from one file.");
  return absl::OkStatus();
}

Status LockedTable::OpenAndValidate(const Tensors& tensors, TableState& state) {
  const Tensor &rows = *tensors[kRows], &counters = *tensors[kCounters];
  const bool has_candidates = tensors[kCandidates] != nullptr;
  {
    const std::lock_guard lock(state.rebuild_mutex);
    ABSL_RETURN_IF_ERROR(keys_.Open(tensors[kKeys], "keys", &state.keys, &state.versions));
    if (has_candidates) {
      ABSL_RETURN_IF_ERROR(
          candidates_.Open(tensors[kCandidates], "candidates", &state.candidates, nullptr));
    }
  }
  TSO_REQUIRE(tensorflow::DataTypeCanUseMemcpy(rows.dtype()) && rows.dims() == 2 &&
                  rows.dim_size(0) == keys_.row_count() && 0 < rows.dim_size(1) &&
                  rows.dim_size(1) <= INT32_MAX,
              "rows must be a numeric matrix with one row for each of the ", keys_.row_count(),
              " keys and a width in [1, 2^31), got ", DescribeTensor(rows));
  TSO_REQUIRE(counters.dtype() == tensorflow::DT_INT64 && counters.dims() == 1 &&
                  counters.TotalBytes() == sizeof(TableCounters),
              "counters must be int64 [5], got ", DescribeTensor(counters));
  rows_ = ResizableTensor(tensors[kRows]);
  counters_ = ResizableTensor(tensors[kCounters]);
  shard_ = DynamicTableShard(&rows_, keys_.list(), has_candidates ? candidates_.list() : KeyList(),
                             &counters_, &state.versions);
  constexpr uint64_t kMaxCounter = uint64_t{1} << 62;
  TSO_REQUIRE(uint64_t(shard_.counters().step | shard_.counters().open_lookup_count) < kMaxCounter,
              "counters step = ", shard_.counters().step,
              " and open_lookup_count = ", shard_.counters().open_lookup_count,
              " must be in [0, 2^62)");
  TSO_REQUIRE(shard_.counters().digest == shard_.keys().digest(), "the checksum of keys, ",
              shard_.keys().digest(), ", does not match the checksum in counters, ",
              shard_.counters().digest);
  return absl::OkStatus();
}

Status LockedTable::CheckTrainable() const {
  if (rows().dtype() == tensorflow::DT_UINT8) return MakeQuantizedTableError(name_);
  return CheckFloating(rows(), "table");
}

void LockedTable::Admit(ParallelExecutor& executor, absl::Span<const KeyLookup> lookups,
                        Index min_count, const Initializer& initializer) {
  const Index old_row_count = shard_.keys().size();
  shard_.Admit(executor, lookups, min_count);
  InitializeRows(executor, initializer, shard_.counters().seed, shard_.keys().entries(), rows(),
                 old_row_count);
}

KeyLookup MakeKeyLookup(const Tensor& keys, std::optional<int64_t> padding_key,
                        Index* row_indices) {
  const auto read_keys = [type = keys.dtype(), data = keys.data()](Index begin, Index count,
                                                                   int64_t* result) {
    if (type == tensorflow::DT_STRING) {
      const auto* strings = static_cast<const tensorflow::tstring*>(data) + begin;
      std::transform(strings, strings + count, result, [](const tensorflow::tstring& key) {
        return util::Fingerprint64(key.data(), key.size());
      });
    } else if (type == tensorflow::DT_INT32) {
      std::copy_n(static_cast<const int32_t*>(data) + begin, count, result);
    } else {
      std::copy_n(static_cast<const int64_t*>(data) + begin, count, result);
    }
  };
  return {keys.NumElements(), read_keys, padding_key, row_indices};
}

}  // namespace tso
