// DynamicKernel, and the kernels that read or modify a table's items by key.
#include "cc/kernels/dynamic/table_kernels.h"

#include <cstring>

#include "absl/algorithm/container.h"
#include "cc/kernels/common/input_checks.h"

namespace tso {

std::vector<int> GetKeysInputIndices(int table_count) {
  std::vector<int> indices;
  for (int t = 0; t < table_count; ++t) indices.push_back(t * kTableVariableCount + kKeys);
  return indices;
}

Status AcquireLease(OpKernelContext* context, absl::Span<const int> keys_inputs,
                    TableLease::Purpose purpose, std::shared_ptr<TableLease>* lease) {
  std::vector<std::shared_ptr<LeaseCounts>> lease_counts;
  for (const int input : keys_inputs) {
    VariablePointer variable;
    ABSL_RETURN_IF_ERROR(FindVariable(context, context->input(input), &variable));
    lease_counts.push_back(TableState::Get(variable.get()).leases);
  }
  *lease = std::make_shared<TableLease>(std::move(lease_counts), purpose);
  return absl::OkStatus();
}

DynamicKernel::DynamicKernel(OpKernelConstruction* context, int extra_variable_count)
    : Kernel(context),
      table_names_(GetAttr<std::vector<std::string>>(context, "table_names")),
      extra_variable_count_(extra_variable_count) {
  OP_REQUIRES(
      context, table_names_.size() * kTableVariableCount == size_t(GetAttr<int>(context, "N")),
      absl::InvalidArgumentError(absl::StrCat(
          "tables must have 4 * len(table_names) = ", table_names_.size() * kTableVariableCount,
          " variables, got ", GetAttr<int>(context, "N"))));
}

Status DynamicKernel::Run(OpKernelContext* context, ParallelExecutor& executor) const {
  CallState call(context, GetAccess(context), table_names_.size());
  if (const auto purpose = GetLeasePurpose()) {
    const std::vector<int> keys_inputs = GetKeysInputIndices(table_names_.size());
    ABSL_RETURN_IF_ERROR(AcquireLease(context, keys_inputs, *purpose, &call.lease));
  }
  const std::vector<int> inputs =
      MakeIndexRange(0, call.table_input_count() + extra_variable_count_);
  ABSL_RETURN_IF_ERROR(call.locked_inputs.Lock(context, inputs));
  for (size_t t = 0; t < table_names_.size(); ++t) {
    ABSL_RETURN_IF_ERROR(
        call.tables[t].Open(call.locked_inputs, t * kTableVariableCount, table_names_[t]));
  }
  return RunLocked(executor, call);
}

namespace {

class FindRowsKernel : public DynamicKernel {
 public:
  explicit FindRowsKernel(OpKernelConstruction* context)
      : DynamicKernel(context),
        feature_tables_(GetAttr<std::vector<int>>(context, "feature_tables")),
        padded_(GetAttr<std::vector<bool>>(context, "padded")),
        padding_keys_(GetAttr<std::vector<int64_t>>(context, "padding_keys")),
        min_counts_(GetAttr<std::vector<int>>(context, "min_counts")),
        distributions_(GetAttr<std::vector<std::string>>(context, "distributions")),
        when_differentiated_(GetAttr<bool>(context, "when_differentiated")),
        marks_rows_(GetAttr<bool>(context, "marks_rows")) {
    if (context->status().ok()) OP_REQUIRES_OK(context, CheckAttrs());
  }

 private:
  Status CheckAttrs() const {
    const size_t feature_count = num_outputs() / 2, table_count = table_names_.size();
    TSO_REQUIRE(num_inputs() - table_count * kTableVariableCount - 1 == feature_count &&
                    feature_tables_.size() == feature_count && padded_.size() == feature_count &&
                    padding_keys_.size() == feature_count,
                "keys, feature_tables, padded and padding_keys must each have num_features = ",
                feature_count, " entries, got ",
                num_inputs() - table_count * kTableVariableCount - 1, ", ", feature_tables_.size(),
                ", ", padded_.size(), " and ", padding_keys_.size());
    TSO_REQUIRE(min_counts_.size() == table_count && distributions_.size() == table_count,
                "min_counts and distributions must each have len(table_names) = ", table_count,
                " entries, got ", min_counts_.size(), " and ", distributions_.size());
    for (const size_t t : feature_tables_) {
      TSO_REQUIRE(t < table_count, "feature_tables contains ", int(t), ", which is not in [0, ",
                  table_count, ")");
    }
    return absl::OkStatus();
  }

  bool ShouldAdmitKeys(OpKernelContext* context, int table) const {
    if (min_counts_[table] <= 0) return false;
    if (!when_differentiated_) return true;
    // The single-threaded executor reports every output as required.
    if (context->executor_type() == "SINGLE_THREADED_EXECUTOR") return false;
    for (size_t f = 0, feature_count = feature_tables_.size(); f < feature_count; ++f) {
      if (feature_tables_[f] == table && context->output_required(feature_count + f)) return true;
    }
    return false;
  }

  LockedInputs::Access GetAccess(OpKernelContext* context) const override {
    for (size_t t = 0; t < table_names_.size(); ++t) {
      if (ShouldAdmitKeys(context, t)) return LockedInputs::kWrite;
    }
    return LockedInputs::kRead;
  }

  Status RunLocked(ParallelExecutor& executor, CallState& call) const override {
    OpKernelContext* const context = call.context;
    const Index feature_count = feature_tables_.size(), table_count = call.tables.size();
    const Tensor& initializers = call.input(feature_count);
    TSO_REQUIRE(initializers.shape() == tensorflow::TensorShape({table_count, 2}),
                "initializers must have shape [", table_count, ",2], got ",
                DescribeTensor(initializers));
    for (int t = 0; t < table_count; ++t) {
      if (ShouldAdmitKeys(context, t)) {
        ABSL_RETURN_IF_ERROR(call.tables[t].CheckTrainable());
      }
    }
    std::vector<std::vector<KeyLookup>> lookups(table_count);
    std::vector<Index> costs(table_count);
    for (int f = 0; f < feature_count; ++f) {
      const Tensor& keys = call.input(f);
      Buffer<Index> rows(keys.NumElements());
      lookups[feature_tables_[f]].push_back(MakeKeyLookup(
          keys, padded_[f] ? std::optional(padding_keys_[f]) : std::nullopt, rows.data()));
      costs[feature_tables_[f]] += 8 * keys.NumElements();
      ABSL_RETURN_IF_ERROR(SetOutput(context, f, std::move(rows), keys.shape().dim_sizes()));
      context->set_output(feature_count + f, *context->mutable_output(f));
    }
    Tensor* key_prefixes;
    ABSL_RETURN_IF_ERROR(
        context->allocate_output(2 * feature_count, {table_count, 2}, &key_prefixes));
    executor.RunJobs(costs, [&](ParallelExecutor& workers, Index t) {
      DynamicTableShard& shard = call.tables[t].shard();
      if (!ShouldAdmitKeys(context, t)) {
        shard.Find(workers, lookups[t]);
      } else {
        call.tables[t].Admit(workers, lookups[t], min_counts_[t],
                             MakeInitializer(distributions_[t], initializers, t));
        if (marks_rows_) MarkLookupRowsChanged(workers, lookups[t], shard);
      }
      key_prefixes->matrix<int64_t>()(t, 0) = shard.keys().size();
      key_prefixes->matrix<int64_t>()(t, 1) = shard.keys().digest();
    });
    return absl::OkStatus();
  }

  static void MarkLookupRowsChanged(ParallelExecutor& executor, absl::Span<const KeyLookup> lookups,
                                    DynamicTableShard& shard) {
    for (const KeyLookup& lookup : lookups) {
      shard.MarkRowsChanged(executor, {lookup.row_indices, size_t(lookup.key_count)});
    }
    ++shard.GetMutableCounters().open_lookup_count;
  }

  const std::vector<int> feature_tables_;
  const std::vector<bool> padded_;
  const std::vector<int64_t> padding_keys_;
  const std::vector<int> min_counts_;
  const std::vector<std::string> distributions_;
  const bool when_differentiated_, marks_rows_;
};

class ReadOnlyTableKernel : public DynamicKernel {
 public:
  using DynamicKernel::DynamicKernel;

 private:
  LockedInputs::Access GetAccess(OpKernelContext*) const final { return LockedInputs::kRead; }
};

class ConfirmRowsKernel : public ReadOnlyTableKernel {
 public:
  using ReadOnlyTableKernel::ReadOnlyTableKernel;

 private:
  Status RunLocked(ParallelExecutor&, CallState& call) const override {
    const Tensor& key_prefixes = call.input(0);
    TSO_REQUIRE(key_prefixes.shape() == tensorflow::TensorShape({Index(table_names_.size()), 2}),
                "marks must have shape [", table_names_.size(), ",2], got ",
                DescribeTensor(key_prefixes));
    const auto prefixes = key_prefixes.matrix<int64_t>();
    for (size_t t = 0; t < table_names_.size(); ++t) {
      if (call.tables[t].shard().HasPrefix(prefixes(t, 0), prefixes(t, 1))) continue;
      return absl::AbortedError(
          absl::StrCat("dynamic table '", table_names_[t],
                       "' had keys removed or was loaded during this call; retry the call"));
    }
    return absl::OkStatus();
  }
};

class ReadItemsKernel : public ReadOnlyTableKernel {
 public:
  using ReadOnlyTableKernel::ReadOnlyTableKernel;

 private:
  Status RunLocked(ParallelExecutor&, CallState& call) const override {
    const DynamicTableShard& shard = call.tables[0].shard();
    const Tensor& table_rows = call.tables[0].rows();
    ABSL_RETURN_IF_ERROR(CheckMatrix(table_rows, "table", output_type(1)));
    Index since_step = 0;
    ABSL_RETURN_IF_ERROR(call.ReadScalar(0, "since", &since_step));
    const absl::Span<const KeyEntry> entries(shard.keys().entries(), shard.keys().size());
    const bool all_changed = shard.counters().all_changed_step > since_step;
    const auto is_changed = [&](KeyEntry entry) { return all_changed || entry.value > since_step; };
    const Index count = absl::c_count_if(entries, is_changed);
    const Index bytes_per_row = shard.rows().bytes_per_row();
    Tensor *keys, *rows;
    ABSL_RETURN_IF_ERROR(call.context->allocate_output(0, {count}, &keys));
    ABSL_RETURN_IF_ERROR(call.context->allocate_output(1, {count, table_rows.dim_size(1)}, &rows));
    const char* const source = shard.rows().GetRowAddress(0);
    for (Index i = 0, output_row = 0; output_row < count; ++i) {
      if (!is_changed(entries[i])) continue;
      static_cast<int64_t*>(keys->data())[output_row] = entries[i].key;
      std::memcpy(static_cast<char*>(rows->data()) + output_row * bytes_per_row,
                  source + i * bytes_per_row, bytes_per_row);
      ++output_row;
    }
    return absl::OkStatus();
  }
};

class AssignItemsKernel : public DynamicKernel {
 public:
  using DynamicKernel::DynamicKernel;

 private:
  Status RunLocked(ParallelExecutor& executor, CallState& call) const override {
    const Tensor &keys = call.input(0), &rows = call.input(1), &table = call.tables[0].rows();
    ABSL_RETURN_IF_ERROR(CheckMatrix(rows, "rows", table.dtype()));
    TSO_REQUIRE(keys.dims() == 1 && rows.dim_size(0) == keys.dim_size(0) &&
                    rows.dim_size(1) == table.dim_size(1),
                "keys must be a vector, and rows must have shape [len(keys),", table.dim_size(1),
                "], got ", DescribeTensor(keys), " and ", DescribeTensor(rows));
    const Buffer<Index> row_indices(keys.NumElements());
    call.tables[0].shard().Assign(executor, MakeKeyLookup(keys, {}, row_indices.data()),
                                  rows.data());
    return absl::OkStatus();
  }
};

class RemoveKeysKernel : public DynamicKernel {
 public:
  explicit RemoveKeysKernel(OpKernelConstruction* context)
      : DynamicKernel(context), forget_counts_(GetAttr<bool>(context, "forget_counts")) {}

 private:
  std::optional<TableLease::Purpose> GetLeasePurpose() const override {
    return TableLease::kRenumber;
  }

  Status RunLocked(ParallelExecutor& executor, CallState& call) const override {
    std::vector<Index> row_indices(call.input(0).NumElements());
    call.tables[0].shard().Remove(executor, MakeKeyLookup(call.input(0), {}, row_indices.data()));
    if (forget_counts_) call.tables[0].shard().PruneCandidates(INT64_MAX, 0);
    return absl::OkStatus();
  }

  const bool forget_counts_;
};

class PruneCandidatesKernel : public DynamicKernel {
 public:
  using DynamicKernel::DynamicKernel;

 private:
  Status RunLocked(ParallelExecutor&, CallState& call) const override {
    Index last_stale_step = 0, max_count = 0;
    ABSL_RETURN_IF_ERROR(call.ReadScalar(0, "last_stale_step", &last_stale_step));
    ABSL_RETURN_IF_ERROR(call.ReadScalar(1, "max_count", &max_count));
    TSO_REQUIRE(max_count >= 0, "max_count = ", max_count, " must not be negative");
    call.tables[0].shard().PruneCandidates(last_stale_step, max_count);
    return absl::OkStatus();
  }
};

TSO_REGISTER_KERNEL("SparseOps>FindRows", FindRowsKernel);
TSO_REGISTER_KERNEL("SparseOps>ConfirmRows", ConfirmRowsKernel);
TSO_REGISTER_KERNEL("SparseOps>ReadItems", ReadItemsKernel);
TSO_REGISTER_KERNEL("SparseOps>AssignItems", AssignItemsKernel);
TSO_REGISTER_KERNEL("SparseOps>RemoveKeys", RemoveKeysKernel);
TSO_REGISTER_KERNEL("SparseOps>PruneCandidates", PruneCandidatesKernel);

}  // namespace
}  // namespace tso
