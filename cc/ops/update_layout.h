// The input indices of ApplyUpdates and ApplyUpdate, for their shape function and their kernel.
#ifndef TSO_OPS_UPDATE_LAYOUT_H_
#define TSO_OPS_UPDATE_LAYOUT_H_

#include <optional>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "tensorflow/core/framework/types.pb.h"

namespace tso {

// The inputs that belong to one variable.
struct VariableInputs {
  // The variable, the rule's states and, with a penalty, `last_steps`.
  absl::InlinedVector<int, 5> resources;
  int gradient;
  std::optional<int> indices;  // Not set for a dense or a deferred gradient.
};

struct UpdateLayout {
  std::vector<VariableInputs> variables;
  int state_count = 0;    // For each variable.
  int learning_rate = 0;  // The first of the six inputs up to `weight_decay`.
  std::optional<int> penalty;

  // `context` is an InferenceContext or an OpKernelConstruction.
  template <class Context>
  absl::Status Read(Context* context) {
    int total_state_count, penalty_count;
    ABSL_RETURN_IF_ERROR(context->GetAttr("num_states", &total_state_count));
    ABSL_RETURN_IF_ERROR(context->GetAttr("num_penalties", &penalty_count));
    // ApplyUpdate has one variable, and none of the attrs that count those of ApplyUpdates.
    int variable_count = 1, index_count, last_steps_count = penalty_count;
    std::vector<bool> has_indices;
    if (context->GetAttr("num_indices", &index_count).ok()) {
      has_indices = {index_count > 0};
    } else {
      std::vector<tensorflow::DataType> gradient_types, index_types;
      ABSL_RETURN_IF_ERROR(context->GetAttr("num_vars", &variable_count));
      ABSL_RETURN_IF_ERROR(context->GetAttr("num_last_steps", &last_steps_count));
      ABSL_RETURN_IF_ERROR(context->GetAttr("has_indices", &has_indices));
      ABSL_RETURN_IF_ERROR(context->GetAttr("Tgrads", &gradient_types));
      ABSL_RETURN_IF_ERROR(context->GetAttr("Tindices", &index_types));
      ABSL_RETURN_IF_ERROR(CheckLength("grads", gradient_types.size(), variable_count));
      index_count = index_types.size();
    }
    state_count = total_state_count / variable_count;
    ABSL_RETURN_IF_ERROR(CheckLength("states", total_state_count, state_count * variable_count));
    ABSL_RETURN_IF_ERROR(CheckLength("has_indices", has_indices.size(), variable_count));
    ABSL_RETURN_IF_ERROR(CheckLength("indices", index_count, absl::c_count(has_indices, true)));
    ABSL_RETURN_IF_ERROR(CheckLength("penalty", penalty_count, std::min(penalty_count, 1)));
    ABSL_RETURN_IF_ERROR(
        CheckLength("last_steps", last_steps_count, penalty_count * variable_count));

    const int first_gradient = variable_count + total_state_count;
    int next_state = variable_count, next_indices = first_gradient + variable_count;
    learning_rate = next_indices + index_count;
    const int first_last_steps = learning_rate + 6;
    if (penalty_count > 0) penalty = first_last_steps + last_steps_count;
    for (int v = 0; v < variable_count; ++v) {
      VariableInputs& inputs = variables.emplace_back(VariableInputs{{v}, first_gradient + v, {}});
      for (int s = 0; s < state_count; ++s) inputs.resources.push_back(next_state++);
      if (penalty) inputs.resources.push_back(first_last_steps + v);
      if (has_indices[v]) inputs.indices = next_indices++;
    }
    return absl::OkStatus();
  }

 private:
  static absl::Status CheckLength(std::string_view name, int actual, int expected) {
    if (actual == expected) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat(name, " must be a list of length ", expected, ", got length ", actual));
  }
};

}  // namespace tso

#endif  // TSO_OPS_UPDATE_LAYOUT_H_
