// Build information, and selection of the SIMD target. Highway stores the selected target in
// TensorFlow's library, so this module and the kernels share it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "cc/core/simd/targets.h"
#include "hwy/targets.h"

namespace tso {
namespace {

// Returns the targets that both this build and this CPU support, best first, even if one is forced.
const std::vector<int64_t>& GetAvailableTargets() {
  static const std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  return targets;
}

std::vector<std::string> GetAvailableTargetNames() {
  std::vector<std::string> names;
  for (const int64_t target : GetAvailableTargets()) names.push_back(hwy::TargetName(target));
  return names;
}

void ForceTarget(const std::optional<std::string>& name) {
  int64_t target_mask = 0;
  for (const int64_t target : GetAvailableTargets()) {
    if (name == hwy::TargetName(target)) target_mask |= target;
  }
  if (name && target_mask == 0) {
    throw pybind11::value_error("SIMD target '" + *name + "' is not available on this CPU");
  }
  hwy::SetSupportedTargetsForTest(target_mask);
}

}  // namespace
}  // namespace tso

PYBIND11_MODULE(_bindings, module) {
  module.attr("tensorflow_version") = TSO_TENSORFLOW_VERSION;
  module.attr("compiler") = __VERSION__;
  module.def("available_targets", tso::GetAvailableTargetNames);
  module.def("current_target",
             [] { return hwy::TargetName(hwy::SupportedAndGeneratedTargets().front()); });
  module.def("force_target", tso::ForceTarget, pybind11::arg("name"),
             "Makes every kernel use this target; None restores the best available one.");
}
