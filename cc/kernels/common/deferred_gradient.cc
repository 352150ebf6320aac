#include "cc/kernels/common/deferred_gradient.h"

#include "tensorflow/core/framework/variant.h"
#include "tensorflow/core/framework/variant_encode_decode.h"

namespace tso {
namespace {

// A deferred gradient, with the methods that tensorflow::Variant requires.
struct DeferredGradientVariant {
  std::shared_ptr<const PendingSums> sums;
  std::shared_ptr<const void> source;

  std::string TypeName() const { return "tso::Deferred"; }
  void Encode(tensorflow::VariantTensorData*) const {}
  bool Decode(const tensorflow::VariantTensorData&) { return false; }
};

}  // namespace

Tensor MakeDeferredTensor(PendingSums sums, std::shared_ptr<const void> source) {
  Tensor tensor(tensorflow::DT_VARIANT, {});
  tensor.scalar<tensorflow::Variant>()() =
      DeferredGradientVariant{std::make_shared<PendingSums>(std::move(sums)), std::move(source)};
  return tensor;
}

void SetDeferredOutput(OpKernelContext* context, int index, PendingSums sums,
                       std::shared_ptr<const void> source) {
  context->set_output(index, MakeDeferredTensor(std::move(sums), std::move(source)));
}

const PendingSums* FindDeferredSums(const Tensor& tensor) {
  if (tensor.dtype() != tensorflow::DT_VARIANT || tensor.dims() != 0) return nullptr;
  const DeferredGradientVariant* deferred =
      tensor.scalar<tensorflow::Variant>()().get<DeferredGradientVariant>();
  return deferred == nullptr ? nullptr : deferred->sums.get();
}

Status ReadDeferredSums(const Tensor& tensor, const Tensor& variable, const PendingSums** sums) {
  TSO_REQUIRE(FindDeferredSums(tensor) != nullptr,
              "a variant grad must be a scalar deferred gradient created in this process, got ",
              DescribeTensor(tensor));
  const PendingSums& gradient = *FindDeferredSums(tensor);
  TSO_REQUIRE(variable.dims() == 2 && variable.dim_size(1) == gradient.width &&
                  GetAccumulatorType(gradient.source.type) ==
                      GetAccumulatorType(ToCoreType(variable.dtype())),
              "grad must have the row width and accumulator type of its variable, ",
              DescribeTensor(variable), ", got ",
              gradient.source.type == DType::kF64 ? "float64" : "float32", " slices of width ",
              gradient.width);
  const Groups& groups = gradient.keyed.groups;
  const Index max_index = groups.count > 0 ? groups.keys[groups.count - 1] : -1;
  TSO_REQUIRE(max_index < variable.dim_size(0), "indices[", groups.count - 1, "] = ", max_index,
              " is not in [0, ", variable.dim_size(0), ")");
  *sums = &gradient;
  return absl::OkStatus();
}

}  // namespace tso
