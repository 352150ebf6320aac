// The features of a bag op, parsed from its attrs for both shape functions and kernels.
#ifndef TSO_OPS_BAG_FEATURES_H_
#define TSO_OPS_BAG_FEATURES_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "cc/core/sparse/embedding_bag.h"
#include "cc/ops/shape_inference.h"
#include "tensorflow/core/framework/types.h"

namespace tso {

// A feature's tensors are its ids, the tensors of its layout, and its weights if it has any.
enum class BagLayout {
  kDense,   // No tensors: ids have shape [bag count] or [bag count, length].
  kRagged,  // Row splits.
  kSparse,  // Indices [n, 2] and a dense shape.
};

struct BagFeature {
  std::string name;
  int table;
  BagLayout layout;
  BagOptions options;
  int ids_input;
  int weights_input;  // -1 without weights.
};

struct BagFeatures {
  std::vector<BagFeature> features;
  std::vector<tensorflow::DataType> table_types;  // The types of the `tables` inputs.
  std::vector<int> bits, widths;                  // For each table, if any may be quantized.
  std::vector<int> dynamic_tables;                // The indices of the tables that take keys.
  bool concatenate;
  int end_input = 0;  // The input index after the last feature tensor.

  // Reads and cross-checks the attrs. Context is InferenceContext or OpKernelConstruction.
  template <class Context>
  absl::Status Read(Context* context);
};

// The outputs of the forward op that follow the pooled rows.
struct BagSavedOutputs {
  int shape_count = 0;            // 0, or the number of tables.
  std::vector<int> row_features;  // The features whose gathered rows follow the shapes.

  template <class Context>
  absl::Status Read(Context* context, const BagFeatures& spec);
};

// Reads the feature of BagMax or BagMaxGrad, whose `partition` ends before the input `end_input`.
// `ids_input` refers to `mask`, and `padding_id` is an id that is no index into `rows`.
template <class Context>
absl::Status ReadBagMaxFeature(Context* context, int end_input, BagFeature* feature);

Status InferBagCount(InferenceContext* c, const BagFeature& feature, DimensionHandle* count);

}  // namespace tso

#endif  // TSO_OPS_BAG_FEATURES_H_
