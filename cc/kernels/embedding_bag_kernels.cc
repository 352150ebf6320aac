#include "cc/kernels/embedding_bag_kernels.h"

#include "absl/algorithm/container.h"
#include "cc/core/base/array_ops.h"
#include "cc/core/sparse/quantized_rows.h"

namespace tso {
namespace {

// `table` is either the table or its shape, as an int64 vector.
Status ReadTableSpec(const Tensor& table, DataType type, TableSpec* spec) {
  std::array<Index, 2> shape;
  if (table.dtype() == tensorflow::DT_INT64 && table.dims() == 1) {
    ABSL_RETURN_IF_ERROR(ReadMatrixShape(table, "table shape", &shape));
  } else {
    ABSL_RETURN_IF_ERROR(CheckMatrix(table, "table", type));
    shape = {table.dim_size(0), table.dim_size(1)};
  }
  if (shape[1] > kMaxTableWidth) throw std::bad_alloc();
  *spec = {shape[0], shape[1], ToCoreType(type)};
  return absl::OkStatus();
}

Status ReadQuantizedSpec(const Tensor& table, int bits, Index width, TableSpec* spec) {
  ABSL_RETURN_IF_ERROR(CheckMatrix(table, "quantized table", tensorflow::DT_UINT8));
  *spec = {table.dim_size(0), width, GetQuantizedType(bits)};
  const Index bytes_per_row = GetQuantizedRowBytes(spec->type, width);
  TSO_REQUIRE(table.dim_size(1) == bytes_per_row, "an int", bits, " table of width ", width,
              " must have ", bytes_per_row, " bytes per row, got ", DescribeTensor(table));
  return absl::OkStatus();
}

// Like GatherRows for a quantized table. The result is float32.
AlignedBuffer GatherDequantizedRows(ParallelExecutor& executor, MatrixView table, TableSpec spec,
                                    IndexColumn ids, Index count) {
  const BagBatch single_id_bags(executor, {count, count, ids.data},
                                {Combiner::kSum, std::nullopt, true}, spec.row_count, spec.type);
  AlignedBuffer rows(count, spec.width * sizeof(float));
  PoolSegments(executor, table, spec.width, single_id_bags.segments(),
               {DType::kF32, rows.raw_data(), spec.width});
  return rows;
}

}  // namespace

BagsKernel::BagsKernel(OpKernelConstruction* context)
    : Kernel(context),
      type_(GetAttr<DataType>(context, "T")),
      pooled_type_(ToCoreType(GetAttr<DataType>(context, "Tout"))) {
  OP_REQUIRES_OK(context, spec_.Read(context));
  OP_REQUIRES(context, GetAccumulatorType(pooled_type_) == GetAccumulatorType(ToCoreType(type_)),
              absl::InvalidArgumentError(absl::StrCat(
                  "T and Tout must both be float64, or neither, got T = ",
                  tensorflow::DataTypeString(type_),
                  " and Tout = ", tensorflow::DataTypeString(GetAttr<DataType>(context, "Tout")))));
  OP_REQUIRES(
      context,
      type_ == tensorflow::DT_FLOAT ||
          absl::c_all_of(spec_.bits, [](int bits) { return bits == 0; }),
      absl::InvalidArgumentError(absl::StrCat("T must be float32 for quantized tables, got ",
                                              tensorflow::DataTypeString(type_))));
}

Status BagsKernel::ForEachFeature(ParallelExecutor& executor, CallState& call,
                                  absl::Span<const int> features,
                                  absl::FunctionRef<Status(ParallelExecutor&, int)> callback) {
  std::vector<Index> costs;
  for (const int f : features) costs.push_back(call.readers[f].cost());
  std::vector<Status> statuses(costs.size());
  executor.RunJobs(costs, [&](ParallelExecutor& workers, Index i) {
    statuses[i] = call.readers[features[i]].ReadBags(workers);
    if (statuses[i].ok()) statuses[i] = callback(workers, features[i]);
  });
  for (const Status& status : statuses) ABSL_RETURN_IF_ERROR(status);
  return absl::OkStatus();
}

Status BagsKernel::LockTables(OpKernelContext* context, ParallelExecutor&, CallState& call) const {
  return call.tables.Lock(context, MakeIndexRange(0, spec_.table_types.size()));
}

Status BagsKernel::Run(OpKernelContext* context, ParallelExecutor& executor) const {
  CallState call;
  call.bits = spec_.bits;
  call.bits.resize(spec_.table_types.size());
  for (const BagFeature& feature : spec_.features) {
    call.ids.push_back(&context->input(feature.ids_input));
  }
  ABSL_RETURN_IF_ERROR(LockTables(context, executor, call));
  ABSL_RETURN_IF_ERROR(ReadShapes(context, call));
  return RunLocked(context, executor, call);
}

Status BagsKernel::ReadShapes(OpKernelContext* context, CallState& call) const {
  call.table_specs.clear();
  call.readers.clear();
  call.output_locations.clear();
  call.shapes.clear();
  for (size_t t = 0; t < call.bits.size(); ++t) {
    TableSpec* const spec = &call.table_specs.emplace_back();
    if (call.bits[t] == 0) {
      ABSL_RETURN_IF_ERROR(ReadTableSpec(call.tables[t], type_, spec));
    } else {
      ABSL_RETURN_IF_ERROR(ReadQuantizedSpec(call.tables[t], call.bits[t], spec_.widths[t], spec));
    }
  }
  call.readers.reserve(spec_.features.size());
  for (const BagFeature& feature : spec_.features) {
    BagReader& reader = call.readers.emplace_back(context, feature, *call.ids[call.readers.size()],
                                                  call.table_specs[feature.table]);
    ABSL_RETURN_IF_ERROR(reader.ReadShapes());
    if (!spec_.concatenate || call.shapes.empty()) call.shapes.push_back({reader.bag_count(), 0});
    auto& [bag_count, width] = call.shapes.back();
    TSO_REQUIRE(reader.bag_count() == bag_count, "feature '", feature.name, "' has ",
                reader.bag_count(), " bags and cannot be concatenated with '",
                spec_.features[0].name, "', which has ", bag_count);
    call.output_locations.push_back({int(call.shapes.size()) - 1, width});
    width += reader.width();
  }
  return absl::OkStatus();
}

BagsForwardKernel::BagsForwardKernel(OpKernelConstruction* context) : BagsKernel(context) {
  if (context->status().ok()) OP_REQUIRES_OK(context, saved_outputs_.Read(context, spec_));
}

Status BagsForwardKernel::RunLocked(OpKernelContext* context, ParallelExecutor& executor,
                                    CallState& call) const {
  for (size_t t = 0; t < call.bits.size(); ++t) {
    if (call.bits[t] == 0) {
      ABSL_RETURN_IF_ERROR(CheckMatrix(call.tables[t], "table", type_));
    }
  }
  std::vector<AlignedBuffer> pooled;
  for (const auto& [bag_count, width] : call.shapes) {
    pooled.emplace_back(bag_count, width * GetElementSize(pooled_type_));
  }
  const auto pool_feature = [&](ParallelExecutor& workers, int f) {
    BagReader& reader = call.readers[f];
    const auto [output, column] = call.output_locations[f];
    const MutableMatrixView output_view{pooled_type_, pooled[output].raw_data(),
                                        call.shapes[output][1]};
    // PoolSegments range-checks the ids that it reads. On failure, CheckIds finds the invalid id.
    const bool ids_are_valid =
        reader.width() > 0 && PoolSegments(workers, GetTableView(call, f), reader.width(),
                                           reader.bags().segments(), output_view.Slice(0, column));
    return ids_are_valid ? Status() : reader.CheckIds(workers);
  };
  ABSL_RETURN_IF_ERROR(
      ForEachFeature(executor, call, MakeIndexRange(0, call.readers.size()), pool_feature));
  for (size_t i = 0; i < pooled.size(); ++i) {
    ABSL_RETURN_IF_ERROR(SetOutput(context, i, std::move(pooled[i]), call.shapes[i]));
  }
  return SaveForBackward(context, executor, call);
}

Status BagsForwardKernel::SaveForBackward(OpKernelContext* context, ParallelExecutor& executor,
                                          const CallState& call) const {
  int output = call.shapes.size();
  for (int t = 0; t < saved_outputs_.shape_count; ++t, ++output) {
    if (!context->output_required(output)) continue;
    Tensor* shape;
    ABSL_RETURN_IF_ERROR(context->allocate_output(output, {2}, &shape));
    shape->vec<Index>().setValues({call.table_specs[t].row_count, call.table_specs[t].width});
  }
  for (size_t i = 0; i < saved_outputs_.row_features.size(); ++i, ++output) {
    if (!context->output_required(output)) continue;
    const int f = saved_outputs_.row_features[i];
    const BagReader& reader = call.readers[f];
    const TableSpec spec = call.table_specs[spec_.features[f].table];
    TSO_REQUIRE(!IsQuantized(spec.type) || type_ == tensorflow::DT_FLOAT,
                "T must be float32 to output the rows of a quantized table, got ",
                tensorflow::DataTypeString(type_));
    AlignedBuffer rows = IsQuantized(spec.type)
                             ? GatherDequantizedRows(executor, GetTableView(call, f), spec,
                                                     reader.ids(), reader.id_count())
                             : GatherRows(executor, GetTableView(call, f), spec.row_count,
                                          reader.ids(), reader.id_count());
    ABSL_RETURN_IF_ERROR(
        SetOutput(context, output, std::move(rows), {reader.id_count(), reader.width()}));
  }
  return absl::OkStatus();
}

TSO_REGISTER_KERNEL("SparseOps>EmbeddingBags", BagsForwardKernel);
TSO_REGISTER_KERNEL("SparseOps>QuantizedBags", BagsForwardKernel);

}  // namespace tso
