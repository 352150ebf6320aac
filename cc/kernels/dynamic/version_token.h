// Carries the table version of a gradient from the lookup to the update.
//
// A version token is an int32 [2] tensor that holds the table's shape, and serves as the gradient's
// `dense_shape`. Its buffer also holds the origin. TensorFlow passes that tensor on by reference
// when it scales, clips or concatenates sparse gradients, and across function boundaries. A copy of
// it is an ordinary shape.
#ifndef TSO_KERNELS_DYNAMIC_VERSION_TOKEN_H_
#define TSO_KERNELS_DYNAMIC_VERSION_TOKEN_H_

#include "cc/core/dynamic/table_version.h"
#include "cc/kernels/common/locked_inputs.h"

namespace tso {

struct VersionToken {
  std::shared_ptr<const GradientOrigin> origin;
  VariablePointer keys_variable;
};

Tensor MakeVersionToken(Index row_count, Index width, VersionToken token);

// Returns null if `tensor` is not a version token.
const VersionToken* FindVersionToken(const Tensor& tensor);

// Rewrites the sparse gradient `indices` [n] and `values` [n, ...], whose slices come from `parts`,
// for the current version of `keys`. Drops the slices of keys that were removed.
void RemapSlices(absl::Span<const GradientPart> parts, const KeyList& keys, Tensor& indices,
                 Tensor& values);

}  // namespace tso

#endif  // TSO_KERNELS_DYNAMIC_VERSION_TOKEN_H_
