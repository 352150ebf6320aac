// TensorFlow creates the registered kernel with the highest priority, and has no API to request
// another. Its kernels are therefore created first, as fallbacks, one for each combination of attr
// values that the overrides match.
#include "cc/accelerate/kernel_override.h"

#include <atomic>
#include <map>

#include "cc/accelerate/accelerate.h"
#include "cc/core/base/huge_pages.h"
#include "tensorflow/core/framework/attr_value_util.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/public/version.h"

namespace tso {
namespace {

using tensorflow::NodeDef;
using tensorflow::OpDef;

// Keyed by MakeKernelKey. Filled before the first override is registered, and never destroyed.
auto& GetFallbackKernels() {
  static auto* const kernels = new std::map<std::string, std::unique_ptr<tensorflow::OpKernel>>;
  return *kernels;
}

std::atomic<const char*> accelerated_ops{""};

std::string MakeKernelKey(const OpDef& op, const NodeDef& node) {
  std::string key = op.name();
  for (const OpDef::AttrDef& attr : op.attr()) {
    const tensorflow::AttrValue* value = tensorflow::AttrSlice(node).Find(attr.name());
    absl::StrAppend(&key, " ", SummarizeAttrValue(value ? *value : attr.default_value()));
  }
  return key;
}

// Replaces each of `nodes` with one copy for each of the `values` of `attr`.
template <class T>
void ExpandAttrValues(const std::string& attr, const std::vector<T>& values,
                      std::vector<NodeDef>* nodes) {
  for (const NodeDef& node : std::exchange(*nodes, {})) {
    for (const T value : values) tensorflow::AddNodeAttr(attr, value, &nodes->emplace_back(node));
  }
}

// Creates TensorFlow's kernels for `overridden_op`, and sets `kernel_def` to match their nodes.
Status CreateFallbackKernels(const OverriddenOp& overridden_op,
                             std::unique_ptr<const tensorflow::KernelDef>* kernel_def) {
  const OpDef* op;
  ABSL_RETURN_IF_ERROR(tensorflow::OpRegistry::Global()->LookUpOpDef(overridden_op.name, &op));
  tensorflow::KernelDefBuilder builder(overridden_op.name.c_str());
  std::vector<NodeDef> nodes(1);
  nodes[0].set_name(overridden_op.name);
  nodes[0].set_op(overridden_op.name);
  for (const OpDef::ArgDef& input : op->input_arg()) nodes[0].add_input(input.name());
  for (const OpDef::AttrDef& attr : op->attr()) {
    const std::string& name = attr.name();
    if (attr.type() == "bool") {
      ExpandAttrValues<bool>(name, {false, true}, &nodes);
    } else if (attr.type() == "int") {  // batch_dims
      builder.AttrConstraint<int64_t>(name.c_str(), 0);
      ExpandAttrValues<int64_t>(name, {0}, &nodes);
    } else {
      const bool is_value_type = name == "T" || name == "dtype" || name == "Tparams";
      const auto types = is_value_type ? overridden_op.types
                                       : std::vector{tensorflow::DT_INT32, tensorflow::DT_INT64};
      builder.TypeConstraint(name.c_str(), types);
      ExpandAttrValues(name, types, &nodes);
    }
  }
  kernel_def->reset(builder.Device(tensorflow::DEVICE_CPU).Priority(1).Build());
  for (const NodeDef& node : nodes) {
    Status status;
    GetFallbackKernels()[MakeKernelKey(*op, node)] =
        CreateOpKernel(tensorflow::DeviceType(tensorflow::DEVICE_CPU), nullptr,
                       tensorflow::cpu_allocator(), node, TF_GRAPH_DEF_VERSION, &status);
    ABSL_RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

Status RegisterAllOverrides() {
  std::vector<OverriddenOp> ops = GetRowOverrides();
  for (OverriddenOp& op : GetReductionOverrides()) ops.push_back(std::move(op));
  std::vector<std::unique_ptr<const tensorflow::KernelDef>> kernel_defs(ops.size());
  for (size_t i = 0; i < ops.size(); ++i) {
    ABSL_RETURN_IF_ERROR(CreateFallbackKernels(ops[i], &kernel_defs[i]));
  }
  static auto* const names = new std::string;
  for (size_t i = 0; i < ops.size(); ++i) {
    tensorflow::kernel_factory::OpKernelRegistrar(kernel_defs[i].release(), "tso::KernelOverride",
                                                  ops[i].create_kernel);
    absl::StrAppend(names, i == 0 ? "" : " ", ops[i].name);
  }
  accelerated_ops = names->c_str();
  return absl::OkStatus();
}

}  // namespace

KernelOverride::KernelOverride(OpKernelConstruction* context) : Kernel(context) {
  const OpDef* op;
  OP_REQUIRES_OK(context, tensorflow::OpRegistry::Global()->LookUpOpDef(type_string(), &op));
  const auto entry = GetFallbackKernels().find(MakeKernelKey(*op, def()));
  OP_REQUIRES(context, entry != GetFallbackKernels().end(),
              absl::InvalidArgumentError(
                  absl::StrCat("no TensorFlow CPU kernel is registered for the op and attr values ",
                               MakeKernelKey(*op, def()))));
  fallback_kernel_ = entry->second.get();
}

Status KernelOverride::Run(OpKernelContext* context, ParallelExecutor& executor) const {
  if (!TryRun(context, executor).ok()) {
    VLOG(1) << "TensorFlow's kernel runs " << type_string() << " for " << name();
    fallback_kernel_->Compute(context);
  }
  return absl::OkStatus();
}

Status ReadInteger(const Tensor& tensor, Index* value) {
  TSO_FALL_BACK_UNLESS(tensor.dims() == 0);
  const MatrixView scalar = AsMatrixView(tensor);
  *value = scalar.type == DType::kI32 ? *scalar.data_as<int32_t>() : *scalar.data_as<Index>();
  return absl::OkStatus();
}

Status ConcatenateShapes(absl::Span<const Index> leading, const Tensor& tensor, int axis,
                         tensorflow::TensorShape* shape) {
  for (const Index size : leading) ABSL_RETURN_IF_ERROR(shape->AddDimWithStatus(size));
  for (; axis < tensor.dims(); ++axis) {
    ABSL_RETURN_IF_ERROR(shape->AddDimWithStatus(tensor.dim_size(axis)));
  }
  return absl::OkStatus();
}

void RecordTensorAccess(const Tensor& tensor) {
  RecordTableAccess(std::hash<void*>()(tensor.data()), tensor.data(), tensor.TotalBytes());
}

}  // namespace tso

const char* TsoAccelerate() {
  static const auto* const error_message = new std::string(tso::RegisterAllOverrides().message());
  return error_message->empty() ? nullptr : error_message->c_str();
}

const char* TsoAcceleratedOps() { return tso::accelerated_ops; }
