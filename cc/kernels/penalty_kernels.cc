#include "cc/core/optimizers/penalty.h"

#include "cc/core/optimizers/update.h"
#include "cc/kernels/common/input_checks.h"

namespace tso {
namespace {

enum class PenaltyOutput { kPenalty, kGradient, kGradientWithSlices };

template <PenaltyOutput kOutput>
class PenaltyKernel : public Kernel {
 public:
  using Kernel::Kernel;

 private:
  Status Run(OpKernelContext* context, ParallelExecutor& executor) const override {
    double l1, l2;
    ABSL_RETURN_IF_ERROR(ReadScalar(context->input(1), "l1", &l1));
    ABSL_RETURN_IF_ERROR(ReadScalar(context->input(2), "l2", &l2));
    const Tensor& values = context->input(0);
    const MatrixView rows = AsMatrixView(values);
    if (kOutput == PenaltyOutput::kPenalty) {
      context->set_output(0, Tensor(ComputePenalty(executor, rows, values.NumElements(), l1, l2)));
      return absl::OkStatus();
    }
    AlignedBuffer gradient = ComputePenaltyGradient(executor, rows, values.NumElements(), l1, l2);
    if (kOutput == PenaltyOutput::kGradientWithSlices) {
      const Tensor& slices = context->input(3);
      CheckedIds ids;
      ABSL_RETURN_IF_ERROR(
          CheckGradient(executor, slices, &context->input(4), "slices", values, &ids));
      // An SGD step with learning_rate = -1 adds the slices to `gradient`.
      Update update;
      update.rule = FindRule("sgd");
      update.learning_rate = -1;
      update.width = rows.stride;
      update.variable = {rows.type, gradient.raw_data(), rows.stride};
      UpdateRows(executor, update, AsMatrixView(slices), ids.ids.data(), ids.count, ids.summary);
    }
    return SetOutput(context, 0, std::move(gradient), values.shape().dim_sizes());
  }
};

TSO_REGISTER_KERNEL("SparseOps>Penalty", PenaltyKernel<PenaltyOutput::kPenalty>);
TSO_REGISTER_KERNEL("SparseOps>PenaltyGrad", PenaltyKernel<PenaltyOutput::kGradient>);
TSO_REGISTER_KERNEL("SparseOps>PenaltyGradWithSlices",
                    PenaltyKernel<PenaltyOutput::kGradientWithSlices>);

}  // namespace
}  // namespace tso
