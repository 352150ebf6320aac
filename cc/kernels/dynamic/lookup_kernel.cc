// The lookup of dynamic tables: admits keys, finds their rows and pools them under one lock.
#include "absl/algorithm/container.h"
#include "cc/kernels/dynamic/locked_table.h"
#include "cc/kernels/dynamic/version_token.h"
#include "cc/kernels/embedding_bag_kernels.h"

namespace tso {
namespace {

LookupMode ParseLookupMode(std::string_view name) {
  if (name == "training") return LookupMode::kTraining;
  if (name == "inference") return LookupMode::kInference;
  return LookupMode::kNoTape;
}

class DynamicBagsKernel : public BagsForwardKernel {
 public:
  explicit DynamicBagsKernel(OpKernelConstruction* context) : BagsForwardKernel(context) {
    if (context->status().ok()) OP_REQUIRES_OK(context, ReadAttrs(context));
  }

 private:
  struct DynamicTable {
    int index;  // The index in the input `tables`.
    std::string name, distribution;
    int min_count;  // 0 if it admits no keys.
    LookupMode mode;
    // The indices of its other variables in CallState::tables. `counters` follows `keys`.
    int keys_variable_index, candidates_variable_index;
  };
  struct KeyedFeature {
    int index;
    int table;  // The index in `tables_`.
    std::optional<int64_t> padding_key;
  };

  Status ReadAttrs(OpKernelConstruction* context) {
    const auto names = GetAttr<std::vector<std::string>>(context, "table_names");
    const auto distributions = GetAttr<std::vector<std::string>>(context, "distributions");
    const auto modes = GetAttr<std::vector<std::string>>(context, "lookup_modes");
    const auto min_counts = GetAttr<std::vector<int>>(context, "min_counts");
    const size_t dynamic_table_count = GetAttr<int>(context, "num_dynamic_tables");
    TSO_REQUIRE(
        spec_.dynamic_tables.size() == dynamic_table_count && names.size() == dynamic_table_count &&
            distributions.size() == dynamic_table_count && modes.size() == dynamic_table_count &&
            min_counts.size() == dynamic_table_count &&
            size_t(GetAttr<int>(context, "num_key_variables")) == 2 * dynamic_table_count,
        "dynamic_tables, table_names, distributions, lookup_modes and min_counts must each ",
        "have num_dynamic_tables = ", dynamic_table_count, " entries, and key_variables ",
        2 * dynamic_table_count, ", got ", spec_.dynamic_tables.size(), ", ", names.size(), ", ",
        distributions.size(), ", ", modes.size(), ", ", min_counts.size(), " and ",
        GetAttr<int>(context, "num_key_variables"));
    const int first_key_variable_index = spec_.table_types.size();
    int candidates_variable_index = first_key_variable_index + 2 * dynamic_table_count;
    for (size_t i = 0; i < dynamic_table_count; ++i) {
      const LookupMode mode = ParseLookupMode(modes[i]);
      tables_.push_back({spec_.dynamic_tables[i], names[i], distributions[i],
                         std::max(min_counts[i], 0), mode, first_key_variable_index + 2 * int(i),
                         min_counts[i] > 0 ? candidates_variable_index++ : -1});
    }
    locked_input_count_ = candidates_variable_index;
    TSO_REQUIRE(
        spec_.end_input + locked_input_count_ - first_key_variable_index + 1 == num_inputs(),
        "candidates must have one variable for each positive entry of min_counts, ",
        locked_input_count_ - first_key_variable_index - 2 * dynamic_table_count, ", got ",
        GetAttr<int>(context, "num_candidates"));
    for (int f = 0; f < int(spec_.features.size()); ++f) {
      BagFeature& feature = spec_.features[f];
      const auto position = absl::c_find(spec_.dynamic_tables, feature.table);
      if (position == spec_.dynamic_tables.end()) continue;
      const DataType type = input_type(feature.ids_input);
      TSO_REQUIRE(tensorflow::DataTypeIsInteger(type) || type == tensorflow::DT_STRING, "feature '",
                  feature.name, "': keys must be integers or strings, got ",
                  tensorflow::DataTypeString(type));
      keyed_features_.push_back(
          {f, int(position - spec_.dynamic_tables.begin()), feature.options.padding_id});
      // Pooling reads row indices, and skips -1, which marks padding or a missing key.
      feature.options.padding_id.reset();
      feature.options.skip_out_of_range = true;
    }
    TSO_REQUIRE(int(keyed_features_.size()) == GetAttr<int>(context, "num_keyed_features"),
                "num_keyed_features must be ", keyed_features_.size(),
                ", the number of features of dynamic tables, got ",
                GetAttr<int>(context, "num_keyed_features"));
    return absl::OkStatus();
  }

  Status LockDynamicTables(OpKernelContext* context, CallState& call) const {
    const int table_count = spec_.table_types.size();
    std::vector<LockedInputs::Request> requests;
    for (int i = 0; i < locked_input_count_; ++i) {
      const int input = i < table_count ? i : spec_.end_input + i - table_count;
      requests.push_back({&context->input(input), LockedInputs::kRead});
    }
    for (const DynamicTable& table : tables_) {
      if (table.min_count == 0) continue;
      for (const int i : {table.index, table.keys_variable_index, table.keys_variable_index + 1,
                          table.candidates_variable_index}) {
        requests[i].access = LockedInputs::kWrite;
      }
    }
    // If a table was quantized after this graph was traced, lock again with its new rows variable.
    while (true) {
      ABSL_RETURN_IF_ERROR(call.tables.LockEach(context, requests));
      bool is_redirected = false;
      for (const DynamicTable& table : tables_) {
        if (call.bits[table.index] != 0) continue;
        const TableState& state = TableState::Get(call.tables.variable(table.keys_variable_index));
        if (!state.quantized_rows) continue;
        TSO_REQUIRE(type_ != tensorflow::DT_DOUBLE, "dynamic table '", table.name,
                    "' was float64 when this function was traced, and is now quantized; trace it ",
                    "again");
        requests[table.index].input = &*state.quantized_rows;
        call.bits[table.index] = state.bits;
        is_redirected = true;
      }
      if (!is_redirected) return absl::OkStatus();
      call.tables.Unlock();
    }
  }

  // Detects the errors that pooling would report, so that a failing call admits no key.
  Status CheckFeatures(OpKernelContext* context, ParallelExecutor& executor,
                       CallState& call) const {
    ABSL_RETURN_IF_ERROR(ReadShapes(context, call));
    for (const auto& [bag_count, width] : call.shapes) {
      // Throws if the output, or two indices for each bag, cannot be allocated. The buffer is then
      // recycled.
      const AlignedBuffer trial_allocation(
          bag_count, std::max<Index>(width * GetElementSize(pooled_type_), 2 * sizeof(Index)));
    }
    std::vector<int> range_checked_features;
    for (int f = 0; f < int(call.readers.size()); ++f) {
      const int table = spec_.features[f].table;
      if (call.bits[table] == 0) {
        ABSL_RETURN_IF_ERROR(CheckMatrix(call.tables[table], "table", type_));
      }
      if (spec_.features[f].options.skip_out_of_range) {
        ABSL_RETURN_IF_ERROR(call.readers[f].CheckPartition(executor));
      } else {
        range_checked_features.push_back(f);
      }
    }
    return ForEachFeature(
        executor, call, range_checked_features,
        [&](ParallelExecutor& workers, int f) { return call.readers[f].CheckIds(workers); });
  }

  Status LockTables(OpKernelContext* context, ParallelExecutor& executor,
                    CallState& call) const override {
    const Index table_count = tables_.size();
    const Tensor& initializers = context->input(num_inputs() - 1);
    TSO_REQUIRE(initializers.shape() == tensorflow::TensorShape({table_count, 2}),
                "initializers must have shape [", table_count, ",2], got ",
                DescribeTensor(initializers));
    ABSL_RETURN_IF_ERROR(LockDynamicTables(context, call));
    const auto get_tensor = [&](int index) {
      return index < 0 ? nullptr : call.tables.variable(index)->tensor();
    };
    std::vector<LockedTable> locked_tables(table_count);
    for (Index t = 0; t < table_count; ++t) {
      const DynamicTable& table = tables_[t];
      ABSL_RETURN_IF_ERROR(locked_tables[t].Open(
          {get_tensor(table.index), get_tensor(table.keys_variable_index),
           get_tensor(table.candidates_variable_index), get_tensor(table.keys_variable_index + 1)},
          TableState::Get(call.tables.variable(table.keys_variable_index)), table.name));
      if (table.min_count > 0) {
        ABSL_RETURN_IF_ERROR(locked_tables[t].CheckTrainable());
      }
    }

    std::vector<std::vector<KeyLookup>> lookups(table_count);
    std::vector<Index> costs(table_count);
    int output = num_outputs() - table_count - keyed_features_.size();
    for (const KeyedFeature& feature : keyed_features_) {
      const Tensor& keys = *call.ids[feature.index];
      Buffer<Index> row_indices(keys.NumElements());
      lookups[feature.table].push_back(
          MakeKeyLookup(keys, feature.padding_key, row_indices.data()));
      costs[feature.table] += 8 * keys.NumElements();
      ABSL_RETURN_IF_ERROR(
          SetOutput(context, output, std::move(row_indices), keys.shape().dim_sizes()));
      call.ids[feature.index] = context->mutable_output(output++);
    }
    if (absl::c_any_of(tables_, [](const DynamicTable& table) { return table.min_count > 0; })) {
      ABSL_RETURN_IF_ERROR(CheckFeatures(context, executor, call));
    }
    executor.RunJobs(costs, [&](ParallelExecutor& workers, Index t) {
      const DynamicTable& table = tables_[t];
      if (table.min_count == 0) return locked_tables[t].shard().Find(workers, lookups[t]);
      locked_tables[t].Admit(workers, lookups[t], table.min_count,
                             MakeInitializer(table.distribution, initializers, t));
    });

    for (Index t = 0; t < table_count; ++t, ++output) {
      if (!context->output_required(output)) continue;
      const DynamicTable& table = tables_[t];
      const DynamicTableShard& shard = locked_tables[t].shard();
      VersionToken token{
          std::make_shared<GradientOrigin>(GradientOrigin{shard.versions().current(), table.mode}),
          tsl::core::GetNewRef(call.tables.variable(table.keys_variable_index))};
      context->set_output(output, MakeVersionToken(shard.keys().size(), spec_.widths[table.index],
                                                   std::move(token)));
    }
    return absl::OkStatus();
  }

  std::vector<DynamicTable> tables_;
  std::vector<KeyedFeature> keyed_features_;
  int locked_input_count_ = 0;
};

TSO_REGISTER_KERNEL("SparseOps>DynamicBags", DynamicBagsKernel);

}  // namespace
}  // namespace tso
