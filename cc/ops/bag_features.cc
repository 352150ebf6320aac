#include "cc/ops/bag_features.h"

#include "absl/algorithm/container.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace tso {
namespace {

using tensorflow::DataType;

// Returns the value of Enum at the index of `name` in `choices`, which are in the enum's order.
template <class Enum>
Enum ParseEnum(const std::string& name, std::initializer_list<std::string_view> choices) {
  return static_cast<Enum>(absl::c_find(choices, name) - choices.begin());
}

}  // namespace

template <class Context>
absl::Status BagFeatures::Read(Context* context) {
  std::vector<std::string> names, layouts, combiners;
  std::vector<int64_t> feature_tables, padding_ids;
  std::vector<bool> weighted, padded, skip_out_of_range;
  std::vector<DataType> feature_types;
  int output_count;
  absl::Status status;
  const auto read_attr = [&](const char* name, auto* value) {
    status.Update(context->GetAttr(name, value));
  };
  const auto read_feature_attr = [&](const char* name, auto* values) {
    read_attr(name, values);
    if (values->size() == names.size()) return;
    status.Update(absl::InvalidArgumentError(absl::StrCat(
        name, " must have len(feature_names) = ", names.size(), " entries, got ", values->size())));
  };
  read_attr("Ttables", &table_types);
  read_attr("Tfeatures", &feature_types);
  read_attr("concatenate", &concatenate);
  read_attr("num_outputs", &output_count);
  read_attr("feature_names", &names);
  read_feature_attr("feature_tables", &feature_tables);
  read_feature_attr("layouts", &layouts);
  read_feature_attr("weighted", &weighted);
  read_feature_attr("combiners", &combiners);
  read_feature_attr("padded", &padded);
  read_feature_attr("padding_ids", &padding_ids);
  read_feature_attr("skip_out_of_range", &skip_out_of_range);
  if (context->GetAttr("bits", &bits).ok()) {  // QuantizedBags and DynamicBags have it.
    read_attr("widths", &widths);
    const bool allows_floats = context->GetAttr("dynamic_tables", &dynamic_tables).ok();
    const auto is_valid_bits = [&](int value) {
      return value == 4 || value == 8 || (allows_floats && value == 0);
    };
    if (bits.size() != table_types.size() || widths.size() != bits.size() ||
        !absl::c_all_of(bits, is_valid_bits) ||
        absl::c_any_of(widths, [](int width) { return width < 1; })) {
      return absl::InvalidArgumentError(absl::StrCat(
          "each of the ", table_types.size(),
          " tables must have 4 or 8 bits and a positive width, got bits = [",
          absl::StrJoin(bits, ","), "] and widths = [", absl::StrJoin(widths, ","), "]"));
    }
  }
  ABSL_RETURN_IF_ERROR(status);
  for (size_t i = 0; i < dynamic_tables.size(); ++i) {
    const int table = dynamic_tables[i];
    if (size_t(table) >= table_types.size() || table_types[table] != tensorflow::DT_RESOURCE ||
        (i > 0 && table <= dynamic_tables[i - 1])) {
      return absl::InvalidArgumentError(absl::StrCat(
          "dynamic_tables must be ascending indices of variables in tables, got ", table));
    }
  }

  end_input = table_types.size();
  for (size_t i = 0; i < names.size(); ++i) {
    if (feature_tables[i] < 0 || feature_tables[i] >= Index(table_types.size())) {
      return absl::InvalidArgumentError(absl::StrCat("feature_tables[", i,
                                                     "] = ", feature_tables[i], " is not in [0, ",
                                                     table_types.size(), ")"));
    }
    const auto layout = ParseEnum<BagLayout>(layouts[i], {"dense", "ragged", "sparse"});
    const BagOptions options{ParseEnum<Combiner>(combiners[i], {"sum", "mean", "sqrtn"}),
                             padded[i] ? std::optional(padding_ids[i]) : std::nullopt,
                             skip_out_of_range[i]};
    const int ids_input = end_input;
    end_input += 1 + static_cast<int>(layout);  // A BagLayout's value is its tensor count.
    const int weights_input = weighted[i] ? end_input++ : -1;
    features.push_back(
        {names[i], int(feature_tables[i]), layout, options, ids_input, weights_input});
  }
  if (size_t(end_input) != table_types.size() + feature_types.size()) {
    return absl::InvalidArgumentError(absl::StrCat("layouts and weighted require ",
                                                   end_input - table_types.size(),
                                                   " feature tensors, got ", feature_types.size()));
  }
  if (size_t(output_count) != (concatenate ? 1 : names.size())) {
    return absl::InvalidArgumentError(absl::StrCat(
        "num_outputs must be 1 if concatenate is true, and otherwise len(feature_names) = ",
        names.size(), ", got ", output_count));
  }
  return absl::OkStatus();
}

template <class Context>
absl::Status BagSavedOutputs::Read(Context* context, const BagFeatures& spec) {
  int row_output_count;
  ABSL_RETURN_IF_ERROR(context->GetAttr("num_shapes", &shape_count));
  ABSL_RETURN_IF_ERROR(context->GetAttr("num_rows", &row_output_count));
  ABSL_RETURN_IF_ERROR(context->GetAttr("row_features", &row_features));
  if (shape_count != 0 && size_t(shape_count) != spec.table_types.size()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "num_shapes must be 0 or len(tables) = ", spec.table_types.size(), ", got ", shape_count));
  }
  if (size_t(row_output_count) != row_features.size() ||
      absl::c_any_of(row_features, [&](size_t f) { return f >= spec.features.size(); })) {
    return absl::InvalidArgumentError(
        absl::StrCat("row_features must have num_rows = ", row_output_count, " indices in [0, ",
                     spec.features.size(), "), got [", absl::StrJoin(row_features, ","), "]"));
  }
  return absl::OkStatus();
}

template <class Context>
absl::Status ReadBagMaxFeature(Context* context, int end_input, BagFeature* feature) {
  constexpr int kMaskInput = 1;
  const int partition_size = end_input - kMaskInput - 1;
  if (partition_size > static_cast<int>(BagLayout::kSparse)) {
    return absl::InvalidArgumentError(
        absl::StrCat("partition must have at most 2 tensors, got ", partition_size));
  }
  *feature = {"", 0, static_cast<BagLayout>(partition_size), {Combiner::kSum, -1}, kMaskInput, -1};
  return context->GetAttr("feature_name", &feature->name);
}

Status InferBagCount(InferenceContext* c, const BagFeature& feature, DimensionHandle* count) {
  ShapeHandle shape = c->input(feature.ids_input);
  if (feature.layout == BagLayout::kRagged) {
    ABSL_RETURN_IF_ERROR(c->WithRank(c->input(feature.ids_input + 1), 1, &shape));
    return c->Subtract(c->Dim(shape, 0), 1, count);
  }
  if (feature.layout == BagLayout::kSparse) {
    ABSL_RETURN_IF_ERROR(c->MakeShapeFromShapeTensor(feature.ids_input + 2, &shape));
  }
  ABSL_RETURN_IF_ERROR(c->WithRankAtLeast(shape, 1, &shape));
  ABSL_RETURN_IF_ERROR(c->WithRankAtMost(shape, 2, &shape));
  *count = c->Dim(shape, 0);
  return absl::OkStatus();
}

template absl::Status ReadBagMaxFeature(tensorflow::OpKernelConstruction*, int, BagFeature*);
template absl::Status ReadBagMaxFeature(InferenceContext*, int, BagFeature*);
template absl::Status BagSavedOutputs::Read(tensorflow::OpKernelConstruction*, const BagFeatures&);
template absl::Status BagSavedOutputs::Read(tensorflow::shape_inference::InferenceContext*,
                                            const BagFeatures&);
template absl::Status BagFeatures::Read(tensorflow::OpKernelConstruction*);
template absl::Status BagFeatures::Read(tensorflow::shape_inference::InferenceContext*);

}  // namespace tso
