// The kernels that run before and after an optimizer step on dynamic tables.

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "cc/core/dynamic/slot_sync.h"
#include "cc/kernels/common/deferred_gradient.h"
#include "cc/kernels/common/input_checks.h"
#include "cc/kernels/dynamic/table_kernels.h"
#include "cc/kernels/dynamic/version_token.h"
#include "tensorflow/core/framework/variant.h"
#include "tensorflow/core/framework/variant_encode_decode.h"

namespace tso {
namespace {

// A lease as the value of a tensorflow::Variant.
struct LeaseVariant {
  std::shared_ptr<TableLease> lease;

  std::string TypeName() const { return "tso::Lease"; }
  void Encode(tensorflow::VariantTensorData*) const {}
  bool Decode(const tensorflow::VariantTensorData&) { return false; }
};

// One optimizer's slots for one table.
class SlotSet {
 public:
  Status Open(const LockedTable& table, Tensor* keys, Tensor* digest) {
    ABSL_RETURN_IF_ERROR(table.CheckTrainable());
    TSO_REQUIRE(keys->dtype() == tensorflow::DT_INT64 && keys->dims() == 1 &&
                    digest->dtype() == tensorflow::DT_INT64 && digest->dims() == 0,
                "slot_keys must be an int64 vector and slot_digest an int64 scalar, got ",
                DescribeTensor(*keys), " and ", DescribeTensor(*digest));
    table_ = &table;
    keys_ = ResizableTensor(keys);
    digest_ = digest;
    return absl::OkStatus();
  }

  Status AddSlot(Tensor* slot, double initial_value, bool copies_row) {
    const DataType type = slot->dtype();
    const Tensor& rows = table_->rows();
    const bool is_floating = type == tensorflow::DT_FLOAT || type == tensorflow::DT_DOUBLE;
    TSO_REQUIRE(
        (is_floating || (type == tensorflow::DT_INT64 && std::abs(initial_value) < 0x1p63)) &&
            slot->dims() > 0 && (slot->dim_size(0) == keys_.row_count() || slot->dim_size(0) == 0),
        "the optimizer state is corrupt or partially loaded: a slot must be float32, float64 or "
        "int64, with 0 rows or one for each of the ",
        keys_.row_count(), " keys, got ", DescribeTensor(*slot), " with initial value ",
        initial_value);
    TSO_REQUIRE(
        !copies_row ||
            (is_floating && ToCoreType(type) == GetAccumulatorType(ToCoreType(rows.dtype())) &&
             GetRowWidth(*slot) == GetRowWidth(rows)),
        "a slot with copies_row = true must have the width and accumulator type of the rows, ",
        DescribeTensor(rows), ", got ", DescribeTensor(*slot));
    arrays_.emplace_back(slot);
    slots_.push_back({nullptr, ToCoreType(type), initial_value, copies_row});
    return absl::OkStatus();
  }

  // Aligns the rows of the slots with the table's current keys.
  void SyncWithTable() {
    const DynamicTableShard& shard = table_->shard();
    const uint64_t digest = digest_->scalar<int64_t>()();
    const auto has_all_rows = [&](const ResizableTensor& array) {
      return array.row_count() == shard.keys().size();
    };
    if (digest == shard.keys().digest() && has_all_rows(keys_) &&
        absl::c_all_of(arrays_, has_all_rows)) {
      return;
    }
    for (size_t i = 0; i < slots_.size(); ++i) slots_[i].array = &arrays_[i];
    Tensor new_digest(int64_t(shard.keys().digest()));
    SyncSlots(shard, ToCoreType(table_->rows().dtype()), keys_, digest, slots_);
    *digest_ = std::move(new_digest);
  }

 private:
  const LockedTable* table_ = nullptr;
  ResizableTensor keys_;
  Tensor* digest_ = nullptr;
  std::vector<ResizableTensor> arrays_;
  std::vector<Slot> slots_;
};

Status CheckVectorSize(const Tensor& tensor, std::string_view name, Index size) {
  TSO_REQUIRE(tensor.dims() == 1 && tensor.dim_size(0) == size, name, " must have shape [", size,
              "], got ", DescribeTensor(tensor));
  return absl::OkStatus();
}

Status MakeEmptyTableError(std::string_view name) {
  return absl::InvalidArgumentError(
      absl::StrCat("dynamic table '", name,
                   "' received a gradient but is empty, because its layer was not called in "
                   "training mode; pass training=True"));
}

Status MakeUnknownVersionError(std::string_view name) {
  return absl::AbortedError(absl::StrCat(
      "dynamic table '", name,
      "' had keys removed or was loaded after this gradient was computed. The gradient was then "
      "converted to dense or rebuilt, so its keys are unknown. Recompute the gradient."));
}

// One table's gradient. cc/ops/dynamic_table_ops.cc lists the tensors of each kind.
class TableGradient {
 public:
  static int CountTensors(std::string_view kind) {
    if (kind == "none") return 0;
    if (kind == "dense") return 1;
    if (kind == "deferred") return 2;
    return 3;
  }

  // Validates `tensors`, and remaps them in place to the table's current version.
  Status ValidateAndRemap(ParallelExecutor& executor, const LockedTable& table,
                          std::string_view kind, Tensor* tensors) {
    kind_ = kind;
    if (kind == "none") return absl::OkStatus();
    if (kind == "dense") {
      if (table.shard().versions().IsNewestPendingStale()) {
        return MakeUnknownVersionError(table.name());
      }
      return CheckGradient(executor, tensors[0], nullptr, "dense gradient", table.rows(), nullptr);
    }
    const VersionToken* const token = FindVersionToken(tensors[CountTensors(kind) - 1]);
    const std::shared_ptr<const GradientOrigin> origin = token ? token->origin : nullptr;
    if (kind == "deferred") return RemapDeferred(executor, table, origin, tensors[0]);

    Tensor &values = tensors[0], &indices = tensors[1];
    TSO_REQUIRE(indices.dtype() == tensorflow::DT_INT64 && indices.dims() == 1 &&
                    tensorflow::DataTypeIsFloating(values.dtype()) && values.dims() == 2 &&
                    values.dim_size(0) == indices.dim_size(0),
                "a sparse gradient must have one row of values for each int64 index, got ",
                DescribeTensor(values), " and ", DescribeTensor(indices));
    std::optional<std::vector<GradientPart>> parts = {{{origin, indices.dim_size(0)}}};
    if (kind == "sparse") {
      parts = table.shard().versions().SplitGradient(GetRowIndices(indices), origin);
    }
    if (!parts) return MakeUnknownVersionError(table.name());
    for (const GradientPart& part : *parts) ABSL_RETURN_IF_ERROR(CheckOrigin(table, part.origin));
    RemapSlices(*parts, table.shard().keys(), indices, values);
    CheckedIds ids;
    ABSL_RETURN_IF_ERROR(CheckGradient(executor, values, &indices, "grad", table.rows(), &ids));
    row_indices_ = GetRowIndices(indices);
    return absl::OkStatus();
  }

  Index row_count() const { return row_indices_.size(); }
  bool is_from_inference() const { return is_from_inference_; }

  void MarkRowsChanged(ParallelExecutor& executor, DynamicTableShard& shard) const {
    if (kind_ == "none") return;
    if (kind_ == "dense") {
      shard.MarkAllRowsChanged();
    } else {
      shard.MarkRowsChanged(executor, row_indices_);
    }
    shard.versions().ClearPending();
  }

 private:
  static absl::Span<const Index> GetRowIndices(const Tensor& indices) {
    return {static_cast<const Index*>(indices.data()), size_t(indices.NumElements())};
  }

  Status CheckOrigin(const LockedTable& table,
                     const std::shared_ptr<const GradientOrigin>& origin) {
    if (!origin) return absl::OkStatus();
    TSO_REQUIRE(
        origin->mode != LookupMode::kNoTape, "dynamic table '", table.name(),
        "' received the gradient of a lookup with training=None that detected no gradient tape and "
        "therefore admitted no keys, as happens in a tf.function called under a tape. Call its "
        "layer with training=True, or with training=False to train only the existing rows.");
    is_from_inference_ = origin->mode == LookupMode::kInference && !origin->version->is_retired();
    return absl::OkStatus();
  }

  Status RemapDeferred(ParallelExecutor& executor, const LockedTable& table,
                       const std::shared_ptr<const GradientOrigin>& origin, Tensor& variant) {
    ABSL_RETURN_IF_ERROR(CheckOrigin(table, origin));
    const PendingSums* sums = FindDeferredSums(variant);
    if (sums != nullptr && origin && origin->version->is_retired()) {
      variant = RemapSums(executor, *sums, origin, table.shard().keys());
    }
    ABSL_RETURN_IF_ERROR(ReadDeferredSums(variant, table.rows(), &sums));
    row_indices_ = {sums->keyed.groups.keys.data(), size_t(sums->keyed.groups.count)};
    return absl::OkStatus();
  }

  static Tensor RemapSums(ParallelExecutor& executor, const PendingSums& sums,
                          const std::shared_ptr<const GradientOrigin>& origin,
                          const KeyList& keys) {
    const Groups& groups = sums.keyed.groups;
    const DType type = GetAccumulatorType(sums.source.type);
    Buffer<Index> rows(groups.count);
    std::copy_n(groups.keys.data(), groups.count, rows.data());
    Tensor indices = MakeTensor(tensorflow::DT_INT64, {groups.count}, std::move(rows));
    const auto values = std::make_shared<Tensor>(
        MakeTensor(type == DType::kF64 ? tensorflow::DT_DOUBLE : tensorflow::DT_FLOAT,
                   {groups.count, sums.width},
                   AlignedBuffer(groups.count, sums.width * GetElementSize(type))));
    PoolSegments(executor, sums.source, sums.width, sums.keyed.segments, AsMatrixView(*values));
    RemapSlices({{origin, groups.count}}, keys, indices, *values);
    const BoundedColumn index_column{{GetRowIndices(indices).data()}, BitWidth(keys.size())};
    return MakeDeferredTensor({AsMatrixView(*values), sums.width,
                               SegmentByKey(executor, indices.NumElements(), index_column)},
                              values);
  }

  std::string_view kind_;
  bool is_from_inference_ = false;
  absl::Span<const Index> row_indices_;
};

class BeginUpdateKernel : public DynamicKernel {
 public:
  explicit BeginUpdateKernel(OpKernelConstruction* context)
      : DynamicKernel(context, GetAttr<int>(context, "num_slots")),
        variable_count_(GetAttr<int>(context, "num_slots")),
        slot_counts_(GetAttr<std::vector<int>>(context, "slot_counts")),
        copies_row_(GetAttr<std::vector<bool>>(context, "copies_row")),
        gradient_kinds_(GetAttr<std::vector<std::string>>(context, "gradient_kinds")) {
    if (context->status().ok()) OP_REQUIRES_OK(context, CheckAttrs());
  }

 private:
  Status CheckAttrs() const {
    const size_t table_count = table_names_.size();
    TSO_REQUIRE(slot_counts_.size() == table_count && gradient_kinds_.size() == table_count,
                "slot_counts and gradient_kinds must each have len(table_names) = ", table_count,
                " entries, got ", slot_counts_.size(), " and ", gradient_kinds_.size());
    const size_t slot_count = absl::c_accumulate(slot_counts_, Index{0});
    TSO_REQUIRE(absl::c_all_of(slot_counts_, [](int count) { return count >= 0; }) &&
                    copies_row_.size() == slot_count &&
                    size_t(variable_count_) == slot_count + 2 * table_count,
                "slot_counts must be non-negative, copies_row must have sum(slot_counts) = ",
                Index(slot_count), " entries and slots ", Index(slot_count + 2 * table_count),
                ", got slot_counts = [", absl::StrJoin(slot_counts_, ","),
                "], len(copies_row) = ", copies_row_.size(), " and len(slots) = ", variable_count_);
    int tensor_count = 0;
    for (const std::string& kind : gradient_kinds_) {
      tensor_count += TableGradient::CountTensors(kind);
    }
    TSO_REQUIRE(tensor_count == num_outputs() - 1, "gradient_kinds requires ", tensor_count,
                " tensors in gradients, got ", num_outputs() - 1);
    return absl::OkStatus();
  }

  std::optional<TableLease::Purpose> GetLeasePurpose() const override {
    return TableLease::kUpdate;
  }

  static bool AreAllShardsEmpty(const CallState& call, std::string_view name) {
    return absl::c_all_of(call.tables, [&](const LockedTable& table) {
      return table.name() != name || table.shard().keys().size() == 0;
    });
  }

  Status RunLocked(ParallelExecutor& executor, CallState& call) const override {
    const Index table_count = call.tables.size();
    const Tensor& initial_values = call.input(variable_count_);
    const Tensor& changes_all = call.input(variable_count_ + 1);
    ABSL_RETURN_IF_ERROR(CheckVectorSize(initial_values, "initial_values", copies_row_.size()));
    ABSL_RETURN_IF_ERROR(CheckVectorSize(changes_all, "changes_all", table_count));
    std::vector<Tensor> tensors;
    for (int i = 1; i < num_outputs(); ++i) tensors.push_back(call.input(variable_count_ + 1 + i));

    std::vector<SlotSet> slot_sets(table_count);
    std::vector<TableGradient> gradients(table_count);
    std::vector<Index> costs;
    for (int t = 0, variable = 0, slot = 0, tensor = 0; t < table_count; ++t) {
      ABSL_RETURN_IF_ERROR(
          slot_sets[t].Open(call.tables[t], call.variable(variable), call.variable(variable + 1)));
      variable += 2;
      for (int i = 0; i < slot_counts_[t]; ++i, ++slot) {
        ABSL_RETURN_IF_ERROR(slot_sets[t].AddSlot(
            call.variable(variable++), initial_values.vec<double>()(slot), copies_row_[slot]));
      }
      ABSL_RETURN_IF_ERROR(gradients[t].ValidateAndRemap(
          executor, call.tables[t], gradient_kinds_[t], tensors.data() + tensor));
      tensor += TableGradient::CountTensors(gradient_kinds_[t]);
      if (gradients[t].is_from_inference() && AreAllShardsEmpty(call, table_names_[t])) {
        return MakeEmptyTableError(table_names_[t]);
      }
      costs.push_back(4 * gradients[t].row_count());
    }

    executor.RunJobs(costs, [&](ParallelExecutor& workers, Index t) {
      DynamicTableShard& shard = call.tables[t].shard();
      slot_sets[t].SyncWithTable();
      gradients[t].MarkRowsChanged(workers, shard);
      if (changes_all.vec<bool>()(t)) {
        shard.GetMutableCounters().all_changed_step = shard.counters().step + 1;
      }
    });
    Tensor lease(tensorflow::DT_VARIANT, {});
    lease.scalar<tensorflow::Variant>()() = LeaseVariant{call.lease};
    call.context->set_output(0, std::move(lease));
    for (size_t i = 0; i < tensors.size(); ++i) call.context->set_output(1 + i, tensors[i]);
    return absl::OkStatus();
  }

  const int variable_count_;
  const std::vector<int> slot_counts_;
  const std::vector<bool> copies_row_;
  const std::vector<std::string> gradient_kinds_;
};

class EndUpdateKernel : public DynamicKernel {
 public:
  using DynamicKernel::DynamicKernel;

 private:
  Status RunLocked(ParallelExecutor&, CallState& call) const override {
    const Tensor& variant = call.context->input(num_inputs() - 2);
    const Tensor& ends_step = call.context->input(num_inputs() - 1);
    const LeaseVariant* const lease =
        variant.dims() == 0 ? variant.scalar<tensorflow::Variant>()().get<LeaseVariant>() : nullptr;
    TSO_REQUIRE(lease != nullptr,
                "lease must be the output of a BeginUpdate op in this process, got ",
                DescribeTensor(variant));
    ABSL_RETURN_IF_ERROR(CheckVectorSize(ends_step, "ends_step", call.tables.size()));
    for (size_t t = 0; t < call.tables.size(); ++t) {
      if (ends_step.vec<bool>()(t)) ++call.tables[t].shard().GetMutableCounters().step;
    }
    lease->lease->Release();
    return absl::OkStatus();
  }
};

// Only in graphs stored by release 0.3.0, whose lookups mark the rows.
class FollowKeysKernel : public DynamicKernel {
 public:
  explicit FollowKeysKernel(OpKernelConstruction* context)
      : DynamicKernel(context, 2 + GetAttr<int>(context, "num_states")),
        copies_row_(GetAttr<std::vector<bool>>(context, "copies_row")) {
    OP_REQUIRES(context, int(copies_row_.size()) == GetAttr<int>(context, "num_states"),
                absl::InvalidArgumentError(absl::StrCat(
                    "copies_row must have num_states = ", GetAttr<int>(context, "num_states"),
                    " entries, got ", copies_row_.size())));
  }

 private:
  Status RunLocked(ParallelExecutor&, CallState& call) const override {
    DynamicTableShard& shard = call.tables[0].shard();
    const Index slot_count = copies_row_.size(), row_count = shard.keys().size();
    const Tensor& initial_values = call.input(2 + slot_count);
    Index gradient_row_count = 0;
    bool ends_step = false, changes_all = false;
    ABSL_RETURN_IF_ERROR(call.ReadScalar(3 + slot_count, "gradient_height", &gradient_row_count));
    ABSL_RETURN_IF_ERROR(call.ReadScalar(4 + slot_count, "ends_step", &ends_step));
    ABSL_RETURN_IF_ERROR(call.ReadScalar(5 + slot_count, "changes_all", &changes_all));
    ABSL_RETURN_IF_ERROR(CheckVectorSize(initial_values, "initial_values", slot_count));
    TSO_REQUIRE(gradient_row_count <= row_count, "dynamic table '", table_names_[0],
                "' had keys removed after the lookup of this gradient: gradient_height = ",
                gradient_row_count, " exceeds the row count, ", row_count,
                ". Evict keys only between steps.");
    if (gradient_row_count >= 0 && row_count == 0 && shard.counters().open_lookup_count == 0) {
      return MakeEmptyTableError(table_names_[0]);
    }
    SlotSet slots;
    ABSL_RETURN_IF_ERROR(slots.Open(call.tables[0], call.variable(0), call.variable(1)));
    for (Index i = 0; i < slot_count; ++i) {
      ABSL_RETURN_IF_ERROR(
          slots.AddSlot(call.variable(2 + i), initial_values.vec<double>()(i), copies_row_[i]));
    }

    TableCounters& counters = shard.GetMutableCounters();
    slots.SyncWithTable();
    if (gradient_row_count >= 0) {
      // Without a training lookup, nothing has marked the rows of this gradient.
      if (counters.open_lookup_count == 0) changes_all = true;
      if (counters.open_lookup_count > 0) --counters.open_lookup_count;
    }
    if (changes_all) counters.all_changed_step = counters.step + 1;
    if (ends_step) ++counters.step;
    return absl::OkStatus();
  }

  const std::vector<bool> copies_row_;
};

TSO_REGISTER_KERNEL("SparseOps>BeginUpdate", BeginUpdateKernel);
TSO_REGISTER_KERNEL("SparseOps>EndUpdate", EndUpdateKernel);
TSO_REGISTER_KERNEL("SparseOps>FollowKeys", FollowKeysKernel);

}  // namespace
}  // namespace tso
