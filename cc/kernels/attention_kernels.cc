#include "cc/core/ranking/attention.h"
#include "cc/core/ranking/attention_mask.h"
#include "cc/kernels/common/input_checks.h"

namespace tso::attention {
namespace {

// Reads the last input, `row_splits`, which must partition `row_count` rows.
Status ReadSegments(OpKernelContext* context, Index row_count, HistorySegments* segments) {
  const Tensor& tensor = context->input(context->num_inputs() - 1);
  TSO_REQUIRE(tensor.dims() == 1 && tensor.NumElements() > 0,
              "row_splits must be a non-empty vector, got ", DescribeTensor(tensor));
  const Index count = tensor.NumElements() - 1;
  const Index* const splits = tensor.unaligned_flat<Index>().data();
  TSO_REQUIRE(splits[0] == 0, "row_splits[0] = ", splits[0], " must be 0");
  for (Index i = 0; i < count; ++i) {
    TSO_REQUIRE(splits[i] <= splits[i + 1], "row_splits[", i + 1, "] = ", splits[i + 1],
                " must be at least row_splits[", i, "] = ", splits[i]);
  }
  TSO_REQUIRE(splits[count] == row_count, "row_splits[", count, "] = ", splits[count],
              " must equal the number of rows, ", row_count);
  *segments = {count, splits};
  return absl::OkStatus();
}

// Requires a matrix whose row size in bytes cannot overflow.
Status CheckRows(const Tensor& tensor, std::string_view name) {
  TSO_REQUIRE(tensor.dims() == 2 && tensor.dim_size(1) <= kMaxTableWidth, name,
              " must be a matrix of at most ", kMaxTableWidth, " columns, got ",
              DescribeTensor(tensor));
  return absl::OkStatus();
}

// Reads the segments of the matrix `rows`.
Status ReadSegments(OpKernelContext* context, const Tensor& rows, std::string_view name,
                    HistorySegments* segments) {
  ABSL_RETURN_IF_ERROR(CheckRows(rows, name));
  return ReadSegments(context, rows.dim_size(0), segments);
}

bool HasShape(const Tensor& tensor, absl::Span<const Index> shape) {
  return absl::MakeConstSpan(tensor.shape().dim_sizes()) == shape;
}

Status CheckShape(const Tensor& tensor, std::string_view name, Index row_count, Index width) {
  TSO_REQUIRE(HasShape(tensor, {row_count, width}), name, " must have shape [", row_count, ",",
              width, "], got ", DescribeTensor(tensor));
  return absl::OkStatus();
}

// Reads a matrix with one row for each segment, or a shared vector, for which the stride is 0.
Status ReadSegmentRows(const Tensor& tensor, std::string_view name, HistorySegments segments,
                       Index width, MatrixView* view) {
  const bool is_shared = HasShape(tensor, {width});
  TSO_REQUIRE(is_shared || HasShape(tensor, {segments.count, width}), name, " must have shape [",
              width, "] or [", segments.count, ",", width, "], got ", DescribeTensor(tensor));
  *view = {ToCoreType(tensor.dtype()), tensor.data(), is_shared ? 0 : width};
  return absl::OkStatus();
}

// Returns an uninitialized matrix in a recycled buffer.
Tensor AllocateMatrix(DataType type, Index row_count, Index width) {
  AlignedBuffer buffer(row_count, width * tensorflow::DataTypeSize(type));
  return MakeTensor(type, {row_count, width}, std::move(buffer));
}

// Sets output `index` to an uninitialized matrix, and returns its view.
MutableMatrixView AllocateOutput(OpKernelContext* context, int index, Index row_count,
                                 Index width) {
  const Tensor output = AllocateMatrix(context->expected_output_dtype(index), row_count, width);
  context->set_output(index, output);
  return AsMatrixView(output);
}

// Sets output 0 to the matrix input 0 if nothing else refers to that, or else to a new matrix.
MutableMatrixView ForwardOrAllocateOutput(OpKernelContext* context) {
  const Tensor& input = context->input(0);
  Tensor* output;
  if (context->forward_input_to_output_with_shape(0, 0, input.shape(), &output)) {
    return AsMatrixView(*output);
  }
  return AllocateOutput(context, 0, input.dim_size(0), input.dim_size(1));
}

// Sets output `index` to the gradient of `input`, given the gradient for each segment.
Status SetSegmentRowsGradient(OpKernelContext* context, int index, const Tensor& input,
                              const Tensor& gradients) {
  if (input.dims() == 2) {
    context->set_output(index, gradients);
    return absl::OkStatus();
  }
  Tensor* sum;
  ABSL_RETURN_IF_ERROR(context->allocate_output(index, input.shape(), &sum));
  SumSegmentGradients(AsMatrixView(gradients), gradients.dim_size(0), AsMatrixView(*sum));
  return absl::OkStatus();
}

// Sets output 0 to `input` with another `shape`, without a copy.
Status SetReshapedOutput(OpKernelContext* context, const Tensor& input,
                         absl::Span<const Index> shape) {
  tensorflow::TensorShape output_shape;
  ABSL_RETURN_IF_ERROR(tensorflow::TensorShape::BuildTensorShape(shape, &output_shape));
  Tensor output;
  ABSL_RETURN_IF_ERROR(output.BitcastFrom(input, input.dtype(), output_shape));
  context->set_output(0, output);
  return absl::OkStatus();
}

RowSelection SelectRows(const Tensor& mask) {
  return RowSelection(static_cast<const uint8_t*>(mask.data()), mask.NumElements());
}

class CompactRowsKernel : public Kernel {
 public:
  using Kernel::Kernel;

 private:
  Status Run(OpKernelContext* context, ParallelExecutor& executor) const override {
    const Tensor &values = context->input(0), &mask = context->input(1);
    auto shape = values.shape().dim_sizes();
    TSO_REQUIRE(shape.size() >= 2 && shape.back() <= kMaxTableWidth,
                "values must have rank 2 or higher and at most ", kMaxTableWidth, " columns, got ",
                DescribeTensor(values));
    const Index width = shape.back();
    shape.pop_back();
    TSO_REQUIRE(HasShape(mask, shape), "mask must have the shape of values, ",
                DescribeTensor(values), ", without the last axis, got ", DescribeTensor(mask));
    HistorySegments segments;
    ABSL_RETURN_IF_ERROR(ReadSegments(context, mask.NumElements(), &segments));

    const RowSelection selection = SelectRows(mask);
    Buffer<Index> splits(segments.count + 1);
    for (Index i = 0; i <= segments.count; ++i) {
      splits[i] = selection.CountSelectedBefore(segments.splits[i]);
    }
    ABSL_RETURN_IF_ERROR(SetOutput(context, 1, std::move(splits), {segments.count + 1}));
    const Index row_count = selection.selected_count();
    if (row_count == mask.NumElements()) {
      return SetReshapedOutput(context, values, {row_count, width});
    }
    const Index bytes_per_row = width * tensorflow::DataTypeSize(values.dtype());
    return SetOutput(context, 0, selection.Compact(executor, values.data(), bytes_per_row),
                     {row_count, width});
  }
};

class ExpandRowsKernel : public Kernel {
 public:
  using Kernel::Kernel;

 private:
  Status Run(OpKernelContext* context, ParallelExecutor& executor) const override {
    const Tensor &values = context->input(0), &mask = context->input(1);
    ABSL_RETURN_IF_ERROR(CheckRows(values, "values"));
    const RowSelection selection = SelectRows(mask);
    const Index width = values.dim_size(1);
    ABSL_RETURN_IF_ERROR(CheckShape(values, "values", selection.selected_count(), width));

    auto shape = mask.shape().dim_sizes();
    shape.push_back(width);
    if (selection.selected_count() == mask.NumElements()) {
      return SetReshapedOutput(context, values, shape);
    }
    const Index bytes_per_row = width * tensorflow::DataTypeSize(values.dtype());
    return SetOutput(context, 0, selection.Expand(executor, values.data(), bytes_per_row), shape);
  }
};

template <bool kIsGradient>
class FeaturesKernel : public Kernel {
 public:
  using Kernel::Kernel;

 private:
  Status Run(OpKernelContext* context, ParallelExecutor& executor) const override {
    constexpr int kFirstOperand = kIsGradient ? 1 : 0;
    const Tensor& query = context->input(kFirstOperand);
    const Tensor& values = context->input(kFirstOperand + 1);
    HistorySegments segments;
    ABSL_RETURN_IF_ERROR(ReadSegments(context, values, "values", &segments));
    const Index row_count = values.dim_size(0), width = values.dim_size(1);
    ABSL_RETURN_IF_ERROR(CheckShape(query, "query", segments.count, width));
    if (!kIsGradient) {
      ComputeAttentionFeatures(executor, segments, AsMatrixView(query), AsMatrixView(values),
                               AllocateOutput(context, 0, row_count, 2 * width));
      return absl::OkStatus();
    }
    const Tensor& gradient = context->input(0);
    ABSL_RETURN_IF_ERROR(CheckShape(gradient, "gradient", row_count, 2 * width));
    ComputeAttentionFeaturesGradient(executor, segments, AsMatrixView(gradient),
                                     AsMatrixView(query), AsMatrixView(values),
                                     AllocateOutput(context, 0, segments.count, width),
                                     AllocateOutput(context, 1, row_count, width));
    return absl::OkStatus();
  }
};

Activation ParseActivation(std::string_view name) {
  if (name == "relu") return Activation::kRelu;
  if (name == "sigmoid") return Activation::kSigmoid;
  return name == "tanh" ? Activation::kTanh : Activation::kLinear;
}

template <bool kIsGradient>
class ActivationKernel : public Kernel {
 public:
  explicit ActivationKernel(OpKernelConstruction* context)
      : Kernel(context),
        activation_(ParseActivation(GetAttr<std::string>(context, "activation"))) {}

 private:
  Status Run(OpKernelContext* context, ParallelExecutor& executor) const override {
    constexpr int kFirstOperand = kIsGradient ? 1 : 0;
    const Tensor &rows = context->input(kFirstOperand), &bias = context->input(kFirstOperand + 1);
    HistorySegments segments;
    ABSL_RETURN_IF_ERROR(
        ReadSegments(context, rows, kIsGradient ? "outputs" : "inputs", &segments));
    const Index width = rows.dim_size(1);
    MatrixView bias_view;
    ABSL_RETURN_IF_ERROR(ReadSegmentRows(bias, "bias", segments, width, &bias_view));
    if (!kIsGradient) {
      ApplyActivation(executor, segments, activation_, AsMatrixView(rows), bias_view,
                      ForwardOrAllocateOutput(context));
      return absl::OkStatus();
    }
    const Tensor& gradient = context->input(0);
    ABSL_RETURN_IF_ERROR(CheckShape(gradient, "gradient", rows.dim_size(0), width));
    const Tensor bias_gradients = AllocateMatrix(bias.dtype(), segments.count, width);
    ComputeActivationGradient(executor, segments, activation_, AsMatrixView(gradient),
                              AsMatrixView(rows), ForwardOrAllocateOutput(context),
                              AsMatrixView(bias_gradients));
    return SetSegmentRowsGradient(context, 1, bias, bias_gradients);
  }

  const Activation activation_;
};

template <bool kIsGradient>
class PoolKernel : public Kernel {
 public:
  explicit PoolKernel(OpKernelConstruction* context)
      : Kernel(context), normalize_(GetAttr<bool>(context, "normalize")) {}

 private:
  Status Run(OpKernelContext* context, ParallelExecutor& executor) const override {
    constexpr int kFirstOperand = kIsGradient ? 1 : 0;
    const Tensor& keys = context->input(kFirstOperand);
    const Tensor& vectors = context->input(kFirstOperand + 1);
    const Tensor& bias = context->input(kFirstOperand + 2);
    const Tensor& values = context->input(kFirstOperand + 3);
    HistorySegments segments;
    ABSL_RETURN_IF_ERROR(ReadSegments(context, values, "values", &segments));
    ABSL_RETURN_IF_ERROR(CheckRows(keys, "keys"));
    const Index row_count = values.dim_size(0);
    const Index key_width = keys.dim_size(1), value_width = values.dim_size(1);
    ABSL_RETURN_IF_ERROR(CheckShape(keys, "keys", row_count, key_width));
    AttentionOperands<MatrixView> operands{AsMatrixView(keys), {}, {}, AsMatrixView(values)};
    ABSL_RETURN_IF_ERROR(
        ReadSegmentRows(vectors, "vectors", segments, key_width, &operands.vectors));
    ABSL_RETURN_IF_ERROR(ReadSegmentRows(bias, "bias", segments, 1, &operands.bias));
    if (!kIsGradient) {
      PoolByAttention(executor, segments, normalize_, operands,
                      AllocateOutput(context, 0, segments.count, value_width));
      return absl::OkStatus();
    }
    const Tensor& gradient = context->input(0);
    ABSL_RETURN_IF_ERROR(CheckShape(gradient, "gradient", segments.count, value_width));
    const Tensor vectors_gradients = AllocateMatrix(keys.dtype(), segments.count, key_width);
    const Tensor bias_gradients = AllocateMatrix(keys.dtype(), segments.count, 1);
    ComputeAttentionPoolGradient(
        executor, segments, normalize_, AsMatrixView(gradient), operands,
        {AllocateOutput(context, 0, row_count, key_width), AsMatrixView(vectors_gradients),
         AsMatrixView(bias_gradients), AllocateOutput(context, 3, row_count, value_width)});
    ABSL_RETURN_IF_ERROR(SetSegmentRowsGradient(context, 1, vectors, vectors_gradients));
    return SetSegmentRowsGradient(context, 2, bias, bias_gradients);
  }

  const bool normalize_;
};

TSO_REGISTER_KERNEL("SparseOps>CompactRows", CompactRowsKernel);
TSO_REGISTER_KERNEL("SparseOps>ExpandRows", ExpandRowsKernel);
TSO_REGISTER_KERNEL("SparseOps>AttentionFeatures", FeaturesKernel<false>);
TSO_REGISTER_KERNEL("SparseOps>AttentionFeaturesGrad", FeaturesKernel<true>);
TSO_REGISTER_KERNEL("SparseOps>AttentionActivation", ActivationKernel<false>);
TSO_REGISTER_KERNEL("SparseOps>AttentionActivationGrad", ActivationKernel<true>);
TSO_REGISTER_KERNEL("SparseOps>AttentionPool", PoolKernel<false>);
TSO_REGISTER_KERNEL("SparseOps>AttentionPoolGrad", PoolKernel<true>);

}  // namespace
}  // namespace tso::attention
