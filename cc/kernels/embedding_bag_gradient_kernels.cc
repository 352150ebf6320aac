#include "absl/algorithm/container.h"
#include "cc/kernels/common/deferred_gradient.h"
#include "cc/kernels/embedding_bag_kernels.h"

namespace tso {
namespace {

// The base class of the backward ops. Each reads only the features that its requested outputs
// depend on.
class BagsBackwardKernel : public BagsKernel {
 public:
  explicit BagsBackwardKernel(OpKernelConstruction* context) : BagsKernel(context) {
    if (context->status().ok()) OP_REQUIRES_OK(context, ReadRequestedGradients(context));
  }

 protected:
  // Returns the upstream gradient of the pooled rows of feature `f`.
  MatrixView GetUpstreamGradient(OpKernelContext* context, const CallState& call, Index f) const {
    const auto [output, column] = call.output_locations[f];
    const Tensor& grad = context->input(spec_.end_input + output);
    return AsMatrixView(grad).Slice(0, grad.NumElements() > 0 ? column : 0);
  }

  // Validates `grads`, and reads the features of `tables` and those in `requested_weights_`.
  Status ReadFeatures(OpKernelContext* context, ParallelExecutor& executor, CallState& call,
                      absl::Span<const int> tables) const {
    for (size_t i = 0; i < call.shapes.size(); ++i) {
      const Tensor& grad = context->input(spec_.end_input + i);
      const auto [bag_count, width] = call.shapes[i];
      TSO_REQUIRE(grad.dims() == 2 && grad.dim_size(0) == bag_count && grad.dim_size(1) == width,
                  "grads[", i, "] must have shape [", bag_count, ",", width, "], got ",
                  DescribeTensor(grad));
    }
    std::vector<int> features;
    for (int f = 0; f < int(call.readers.size()); ++f) {
      if (absl::c_linear_search(tables, spec_.features[f].table) ||
          absl::c_linear_search(requested_weights_, f)) {
        features.push_back(f);
      }
    }
    return ForEachFeature(executor, call, features, [&](ParallelExecutor& workers, int f) {
      return call.readers[f].CheckIds(workers);
    });
  }

  // Calls `callback(executor, i, sums)` with the gradient of each table `tables[i]`.
  void ForEachTableGradient(
      OpKernelContext* context, ParallelExecutor& executor, const CallState& call,
      absl::Span<const int> tables,
      absl::FunctionRef<void(ParallelExecutor&, Index, PendingSums)> callback) const {
    std::vector<std::vector<int>> features(spec_.table_types.size());
    std::vector<Index> table_costs(features.size()), costs;
    for (size_t f = 0; f < call.readers.size(); ++f) {
      features[spec_.features[f].table].push_back(f);
      table_costs[spec_.features[f].table] += 4 * call.readers[f].cost();
    }
    for (const int t : tables) costs.push_back(table_costs[t]);
    executor.RunJobs(costs, [&](ParallelExecutor& workers, Index i) {
      const int t = tables[i];
      std::vector<FeatureGradient> feature_gradients;
      for (const int f : features[t]) {
        feature_gradients.push_back(
            {&call.readers[f].bags(), GetUpstreamGradient(context, call, f)});
      }
      callback(workers, i,
               ComputeTableGradient(workers, feature_gradients, call.table_specs[t].width,
                                    ToCoreType(type_)));
    });
  }

  // Sets the `weight_grads` outputs. `rows[i]` belongs to feature `requested_weights_[i]`.
  Status SetWeightGradients(OpKernelContext* context, ParallelExecutor& executor,
                            const CallState& call, absl::Span<const MatrixView> rows,
                            BagBatch::Source source) const {
    std::vector<Index> costs;
    for (const int f : requested_weights_) costs.push_back(call.readers[f].cost());
    std::vector<AlignedBuffer> gradients(requested_weights_.size());
    executor.RunJobs(costs, [&](ParallelExecutor& workers, Index i) {
      const BagReader& reader = call.readers[requested_weights_[i]];
      gradients[i] = reader.bags().ComputeWeightGradient(
          workers, rows[i], source, reader.width(),
          GetUpstreamGradient(context, call, requested_weights_[i]));
    });
    for (size_t i = 0; i < requested_weights_.size(); ++i) {
      const Tensor& weights = context->input(spec_.features[requested_weights_[i]].weights_input);
      ABSL_RETURN_IF_ERROR(SetOutput(context, 2 * requested_tables_.size() + i,
                                     std::move(gradients[i]), weights.shape().dim_sizes()));
    }
    return absl::OkStatus();
  }

  // The attrs `wanted_tables` and `wanted_weights`. Empty if the op has no such attr.
  std::vector<int> requested_tables_, requested_weights_;

 private:
  Status ReadRequestedGradients(OpKernelConstruction* context) {
    if (context->HasAttr("wanted_tables")) {
      requested_tables_ = GetAttr<std::vector<int>>(context, "wanted_tables");
      TSO_REQUIRE(GetAttr<int>(context, "num_tables") == int(requested_tables_.size()),
                  "num_tables = ", GetAttr<int>(context, "num_tables"),
                  " must equal len(wanted_tables) = ", requested_tables_.size());
    }
    if (context->HasAttr("wanted_weights")) {
      requested_weights_ = GetAttr<std::vector<int>>(context, "wanted_weights");
      TSO_REQUIRE(GetAttr<int>(context, "num_weights") == int(requested_weights_.size()),
                  "num_weights = ", GetAttr<int>(context, "num_weights"),
                  " must equal len(wanted_weights) = ", requested_weights_.size());
      TSO_REQUIRE(
          ToCoreType(GetAttr<DataType>(context, "Tweight")) == GetAccumulatorType(pooled_type_),
          "Tweight must be the accumulator type of the tables, ",
          pooled_type_ == DType::kF64 ? "double" : "float", ", got ",
          tensorflow::DataTypeString(GetAttr<DataType>(context, "Tweight")));
    }
    for (const size_t t : requested_tables_) {
      TSO_REQUIRE(t < spec_.table_types.size(), "wanted_tables contains ", int(t),
                  ", which is not in [0, ", spec_.table_types.size(), ")");
    }
    for (const size_t f : requested_weights_) {
      TSO_REQUIRE(f < spec_.features.size() && spec_.features[f].weights_input >= 0,
                  "wanted_weights contains ", int(f),
                  ", which is not the index of a weighted feature");
    }
    return absl::OkStatus();
  }
};

class WeightsGradientKernel : public BagsBackwardKernel {
 public:
  using BagsBackwardKernel::BagsBackwardKernel;

 private:
  Status RunLocked(OpKernelContext* context, ParallelExecutor& executor,
                   CallState& call) const override {
    std::vector<MatrixView> rows;
    for (const int f : requested_weights_) {
      const Tensor& gathered_rows =
          context->input(spec_.end_input + call.shapes.size() + rows.size());
      const Index id_count = call.readers[f].id_count(), width = call.readers[f].width();
      TSO_REQUIRE(gathered_rows.dims() == 2 && gathered_rows.dim_size(0) == id_count &&
                      gathered_rows.dim_size(1) == width,
                  "rows[", rows.size(), "] must have shape [", id_count, ",", width, "], got ",
                  DescribeTensor(gathered_rows));
      rows.push_back(AsMatrixView(gathered_rows));
    }
    ABSL_RETURN_IF_ERROR(ReadFeatures(context, executor, call, {}));
    return SetWeightGradients(context, executor, call, rows, BagBatch::Source::kGatheredRows);
  }
};

class MaterializedGradientKernel : public BagsBackwardKernel {
 public:
  using BagsBackwardKernel::BagsBackwardKernel;

 private:
  Status RunLocked(OpKernelContext* context, ParallelExecutor& executor,
                   CallState& call) const override {
    std::vector<MatrixView> table_views;
    for (const int f : requested_weights_) {
      ABSL_RETURN_IF_ERROR(CheckMatrix(call.tables[spec_.features[f].table], "table", type_));
      table_views.push_back(GetTableView(call, f));
    }
    // Skip tables whose outputs are unused: they are frozen, or their gradient is fused into the
    // update.
    std::vector<int> tables, output_indices;
    const int table_count = requested_tables_.size();
    for (int i = 0; i < table_count; ++i) {
      if (!context->output_required(i) && !context->output_required(table_count + i)) continue;
      tables.push_back(requested_tables_[i]);
      output_indices.push_back(i);
    }
    ABSL_RETURN_IF_ERROR(ReadFeatures(context, executor, call, tables));

    std::vector<KeyedSums> slices(tables.size());
    ForEachTableGradient(context, executor, call, tables,
                         [&](ParallelExecutor& workers, Index i, PendingSums sums) {
                           slices[i] = ComputeSums(workers, std::move(sums), ToCoreType(type_));
                         });
    for (size_t i = 0; i < tables.size(); ++i) {
      const Index row_count = slices[i].count, width = call.table_specs[tables[i]].width;
      ABSL_RETURN_IF_ERROR(
          SetOutput(context, output_indices[i], std::move(slices[i].keys), {row_count}));
      ABSL_RETURN_IF_ERROR(SetOutput(context, table_count + output_indices[i],
                                     std::move(slices[i].sums), {row_count, width}));
    }
    return SetWeightGradients(context, executor, call, table_views, BagBatch::Source::kTable);
  }
};

class DeferredGradientKernel : public BagsBackwardKernel {
 public:
  using BagsBackwardKernel::BagsBackwardKernel;

 private:
  Status RunLocked(OpKernelContext* context, ParallelExecutor& executor,
                   CallState& call) const override {
    ABSL_RETURN_IF_ERROR(ReadFeatures(context, executor, call, requested_tables_));
    std::vector<PendingSums> pending_sums(requested_tables_.size());
    ForEachTableGradient(
        context, executor, call, requested_tables_,
        [&](ParallelExecutor&, Index i, PendingSums sums) { pending_sums[i] = std::move(sums); });
    const auto grads = std::make_shared<std::vector<Tensor>>();
    for (int i = spec_.end_input; i < num_inputs(); ++i) grads->push_back(context->input(i));
    for (size_t i = 0; i < pending_sums.size(); ++i) {
      SetDeferredOutput(context, i, std::move(pending_sums[i]), grads);
    }
    return absl::OkStatus();
  }
};

TSO_REGISTER_KERNEL("SparseOps>BagWeightsGrad", WeightsGradientKernel);
TSO_REGISTER_KERNEL("SparseOps>EmbeddingBagsGrad", MaterializedGradientKernel);
TSO_REGISTER_KERNEL("SparseOps>StatelessBagsGrad", MaterializedGradientKernel);
TSO_REGISTER_KERNEL("SparseOps>DeferredBagsGrad", DeferredGradientKernel);

}  // namespace
}  // namespace tso
