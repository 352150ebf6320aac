// All ops sum the slices of a repeated index first. States and gradients have the variable's type
// or, if that is half precision, float. `step` counts the earlier updates and seeds the stochastic
// rounding of half precision; a negative one rounds to nearest.
#include "cc/ops/shape_inference.h"
#include "cc/ops/update_layout.h"

namespace tso {
namespace {

REGISTER_OP("SparseOps>SparseApplyProximalAdagrad")
    .Input("var: resource")
    .Input("accum: resource")
    .Input("lr: Tscalar")
    .Input("l1: Tscalar")
    .Input("l2: Tscalar")
    .Input("grad: T")
    .Input("indices: Tindices")
    .Input("step: int64")
    .Attr("T: {" TSO_FLOAT_TYPES "}")
    .Attr("Tscalar: {" TSO_FLOAT_TYPES "}")
    .Attr("Tindices: {int32, int64}")
    .SetShapeFn([](InferenceContext* c) -> Status {
      ShapeHandle variable;
      ABSL_RETURN_IF_ERROR(c->Merge(GetOperandShape(c, 0), GetOperandShape(c, 1), &variable));
      ABSL_RETURN_IF_ERROR(RequireScalars(c, {2, 3, 4, 7}));
      return RequireSlices(c, c->input(5), c->input(6), variable);
    });

Status InferUpdateShapes(InferenceContext* c) {
  UpdateLayout layout;
  ABSL_RETURN_IF_ERROR(layout.Read(c));
  const int first = layout.learning_rate;
  ABSL_RETURN_IF_ERROR(RequireScalars(c, {first, first + 2, first + 3, first + 4, first + 5}));
  std::vector<tensorflow::DataType> gradient_types;
  if (!c->GetAttr("Tgrads", &gradient_types).ok()) {
    ABSL_RETURN_IF_ERROR(c->GetAttr("T", &gradient_types.emplace_back()));
  }
  for (size_t v = 0; v < layout.variables.size(); ++v) {
    const VariableInputs& inputs = layout.variables[v];
    ShapeHandle variable = GetOperandShape(c, v);
    if (gradient_types[v] == tensorflow::DT_VARIANT) {
      ABSL_RETURN_IF_ERROR(RequireScalars(c, {inputs.gradient}));
    } else if (inputs.indices) {
      ABSL_RETURN_IF_ERROR(
          RequireSlices(c, c->input(inputs.gradient), c->input(*inputs.indices), variable));
    } else {
      ABSL_RETURN_IF_ERROR(c->Merge(c->input(inputs.gradient), variable, &variable));
    }
  }
  return absl::OkStatus();
}

// Applies a rule of cc/core/optimizers/update_rules-inl.h to each of `vars`, or to none if an input
// is invalid. That file documents the rule's states and `hyper`. `states` holds those of the first
// variable, then those of the second, and so on. `indices` has a vector for each variable whose
// `has_indices` is true; the other gradients are dense or deferred.
//
// A gradient is multiplied by `gradient_scale` and then clamped to +-`clip_value`, unless that is
// the largest double. Before the rule, a variable is multiplied by 1 - learning_rate *
// weight_decay, in all rows or, with `lazy_weight_decay`, in the rows in its indices. A lazy
// regularizer (see cc/core/optimizers/update.h) adds one vector `penalty` = (l1, l2), and an int64
// variable in `last_steps` for each variable.
REGISTER_OP("SparseOps>ApplyUpdates")
    .Input("vars: num_vars * resource")
    .Input("states: num_states * resource")
    .Input("grads: Tgrads")
    .Input("indices: Tindices")
    .Input("learning_rate: double")
    .Input("hyper: double")
    .Input("step: int64")
    .Input("gradient_scale: double")
    .Input("clip_value: double")
    .Input("weight_decay: double")
    .Input("last_steps: num_last_steps * resource")
    .Input("penalty: num_penalties * double")
    .Attr("rule: string")
    .Attr("has_indices: list(bool)")
    .Attr("lazy_weight_decay: bool = false")
    // Allows the states to have fewer rows than the variable, as when another worker has just grown
    // a dynamic table. The rows without states are excluded from the update.
    .Attr("states_may_lag: bool = false")
    .Attr("num_vars: int >= 1")
    .Attr("num_states: int >= 0")
    .Attr("num_last_steps: int >= 0")
    .Attr("num_penalties: int >= 0")
    .Attr("Tgrads: list({" TSO_FLOAT_TYPES ", variant}) >= 1")
    .Attr("Tindices: list({int32, int64}) >= 0")
    .SetShapeFn(InferUpdateShapes);

// ApplyUpdates for one variable, in graphs stored by releases up to 0.3.0. `indices` is one vector,
// or empty.
REGISTER_OP("SparseOps>ApplyUpdate")
    .Input("var: resource")
    .Input("states: num_states * resource")
    .Input("grad: T")
    .Input("indices: num_indices * Tindices")
    .Input("learning_rate: double")
    .Input("hyper: double")
    .Input("step: int64")
    .Input("gradient_scale: double")
    .Input("clip_value: double")
    .Input("weight_decay: double")
    .Input("last_steps: num_penalties * resource")
    .Input("penalty: num_penalties * double")
    .Attr("num_penalties: int >= 0 = 0")
    .Attr("rule: string")
    .Attr("lazy_weight_decay: bool = false")
    .Attr("states_may_lag: bool = false")
    .Attr("num_states: int >= 0")
    .Attr("num_indices: int >= 0")
    .Attr("T: {" TSO_FLOAT_TYPES ", variant}")
    .Attr("Tindices: {int32, int64} = DT_INT64")
    .SetShapeFn(InferUpdateShapes);

}  // namespace
}  // namespace tso
