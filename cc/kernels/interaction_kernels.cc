#include "cc/core/ranking/dot_interaction.h"
#include "cc/core/ranking/factorization_machine.h"
#include "cc/kernels/common/kernel.h"

namespace tso {
namespace {

// Validates the inputs and allocates the outputs of an interaction op, or of its gradient op.
class InteractionKernel : public Kernel {
 public:
  explicit InteractionKernel(OpKernelConstruction* context)
      : Kernel(context), input_count_(GetAttr<int>(context, "N")) {}

 protected:
  bool IsGradient() const { return num_inputs() > input_count_; }

 private:
  virtual Index GetOutputWidth(const InteractionOperands& operands) const = 0;
  virtual void ComputeResults(ParallelExecutor& executor,
                              const InteractionOperands& operands) const = 0;

  Status Run(OpKernelContext* context, ParallelExecutor& executor) const final {
    InteractionOperands operands;
    ABSL_RETURN_IF_ERROR(ReadFeatures(context, &operands));
    tensorflow::TensorShape output_shape;
    ABSL_RETURN_IF_ERROR(tensorflow::TensorShape::BuildTensorShape(
        {operands.example_count, GetOutputWidth(operands)}, &output_shape));
    if (IsGradient()) {
      const Tensor& output_gradient = context->input(input_count_);
      TSO_REQUIRE(output_gradient.shape() == output_shape, "output_gradient must have shape ",
                  output_shape.DebugString(), ", got ", output_gradient.shape().DebugString());
      operands.output_gradient = AsMatrixView(output_gradient);
    }
    for (int i = 0; i < num_outputs(); ++i) {
      const tensorflow::TensorShape& shape =
          IsGradient() ? context->input(i).shape() : output_shape;
      AlignedBuffer buffer(shape.num_elements(), tensorflow::DataTypeSize(output_type(i)));
      Tensor result = MakeTensor(output_type(i), shape, std::move(buffer));
      operands.results.push_back(AsMatrixView(result));
      context->set_output(i, std::move(result));
    }
    ComputeResults(executor, operands);
    return absl::OkStatus();
  }

  Status ReadFeatures(OpKernelContext* context, InteractionOperands* operands) const {
    for (int i = 0; i < input_count_; ++i) {
      const Tensor& input = context->input(i);
      TSO_REQUIRE(input.dims() == 2 || input.dims() == 3, "inputs[", i,
                  "] must have shape [batch, dim] or [batch, n, dim], got ",
                  input.shape().DebugString());
      const Index batch_size = input.dim_size(0), width = input.dim_size(input.dims() - 1);
      if (i == 0) {
        operands->example_count = batch_size;
        operands->width = width;
      }
      TSO_REQUIRE(batch_size == operands->example_count && width == operands->width, "inputs[", i,
                  "] must have the same first and last dimensions as inputs[0], got shapes ",
                  input.shape().DebugString(), " and ", context->input(0).shape().DebugString());
      const Index feature_count = input.dims() == 2 ? 1 : input.dim_size(1);
      TSO_REQUIRE(feature_count <= kMaxFeatureCount - operands->feature_count,
                  "inputs must have at most ", kMaxFeatureCount, " features, got ",
                  operands->feature_count, " before inputs[", i, "] of shape ",
                  input.shape().DebugString());
      operands->feature_count += feature_count;
      operands->inputs.push_back(AsMatrixView(input));
    }
    return absl::OkStatus();
  }

  const int input_count_;
};

class DotInteractionKernel : public InteractionKernel {
 public:
  explicit DotInteractionKernel(OpKernelConstruction* context)
      : InteractionKernel(context),
        layout_{GetAttr<bool>(context, "self_interaction"), GetAttr<bool>(context, "skip_gather")} {
  }

 private:
  Index GetOutputWidth(const InteractionOperands& operands) const override {
    return layout_.GetOutputWidth(operands.feature_count);
  }

  void ComputeResults(ParallelExecutor& executor,
                      const InteractionOperands& operands) const override {
    if (IsGradient()) return ComputeDotInteractionGradient(executor, operands, layout_);
    ComputeDotInteraction(executor, operands, layout_);
  }

  const PairLayout layout_;
};

class FactorizationMachineKernel : public InteractionKernel {
 public:
  explicit FactorizationMachineKernel(OpKernelConstruction* context)
      : InteractionKernel(context), reduce_sum_(GetAttr<bool>(context, "reduce_sum")) {}

 private:
  Index GetOutputWidth(const InteractionOperands& operands) const override {
    return reduce_sum_ ? 1 : operands.width;
  }

  void ComputeResults(ParallelExecutor& executor,
                      const InteractionOperands& operands) const override {
    if (IsGradient()) return ComputeFactorizationMachineGradient(executor, operands, reduce_sum_);
    ComputeFactorizationMachine(executor, operands, reduce_sum_);
  }

  const bool reduce_sum_;
};

TSO_REGISTER_KERNEL("SparseOps>DotInteraction", DotInteractionKernel);
TSO_REGISTER_KERNEL("SparseOps>DotInteractionGrad", DotInteractionKernel);
TSO_REGISTER_KERNEL("SparseOps>FactorizationMachine", FactorizationMachineKernel);
TSO_REGISTER_KERNEL("SparseOps>FactorizationMachineGrad", FactorizationMachineKernel);

}  // namespace
}  // namespace tso
