#include "cc/kernels/dynamic/version_token.h"

#include <cstring>

#include "absl/algorithm/container.h"
#include "cc/kernels/common/owning_buffer.h"
#include "cc/kernels/dynamic/locked_table.h"
#include "tensorflow/core/common_runtime/dma_helper.h"

namespace tso {
namespace {

struct TokenMemory {
  void* raw_data() const { return shape.raw_data(); }

  Buffer<int32_t> shape;
  VersionToken token;
};

class TokenBuffer : public OwningBuffer<TokenMemory> {
 public:
  using OwningBuffer::OwningBuffer;
  // Prevents an op from forwarding the buffer, and with it the origin, to its output.
  bool OwnsMemory() const override { return false; }
};

bool IsStale(const GradientPart& part) { return part.origin && part.origin->version->is_retired(); }

class RemapGradientKernel : public Kernel {
 public:
  using Kernel::Kernel;

 private:
  Status Run(OpKernelContext* context, ParallelExecutor&) const override {
    Tensor indices = context->input(0), values = context->input(1), dense_shape = context->input(2);
    TSO_REQUIRE(
        indices.dims() == 1 && values.dims() == 2 && values.dim_size(0) == indices.dim_size(0),
        "indices must be a vector, and values must have one row for each index, got ",
        DescribeTensor(indices), " and ", DescribeTensor(values));
    if (const VersionToken* const token = FindVersionToken(context->input(2))) {
      tensorflow::Var* const variable = token->keys_variable.get();
      const tensorflow::tf_shared_lock lock(*variable->mu());
      TableState& state = TableState::Get(variable);
      KeyTensor keys;
      {
        const std::lock_guard rebuild_lock(state.rebuild_mutex);
        ABSL_RETURN_IF_ERROR(keys.Open(variable->tensor(), "keys", &state.keys, &state.versions));
      }
      RemapSlices({{token->origin, indices.dim_size(0)}}, keys.list(), indices, values);
      const Index* const row_indices = static_cast<const Index*>(indices.data());
      const auto origin = std::make_shared<GradientOrigin>(
          GradientOrigin{state.versions.current(), token->origin->mode,
                         std::vector<Index>(row_indices, row_indices + indices.dim_size(0))});
      state.versions.AddPending(origin);
      dense_shape = MakeVersionToken(keys.row_count(), values.dim_size(1),
                                     {origin, tsl::core::GetNewRef(variable)});
    }
    context->set_output(0, indices);
    context->set_output(1, values);
    context->set_output(2, dense_shape);
    return absl::OkStatus();
  }
};

TSO_REGISTER_KERNEL("SparseOps>RemapGradient", RemapGradientKernel);

}  // namespace

Tensor MakeVersionToken(Index row_count, Index width, VersionToken token) {
  TokenMemory memory{Buffer<int32_t>(2), std::move(token)};
  memory.shape[0] = std::min<Index>(row_count, INT32_MAX);
  memory.shape[1] = width;
  return Tensor(tensorflow::DT_INT32, {2},
                BufferOwner(new TokenBuffer(std::move(memory), 2 * sizeof(int32_t))));
}

const VersionToken* FindVersionToken(const Tensor& tensor) {
  const auto* buffer = dynamic_cast<const TokenBuffer*>(tensorflow::DMAHelper::buffer(&tensor));
  return buffer == nullptr ? nullptr : &buffer->memory.token;
}

void RemapSlices(absl::Span<const GradientPart> parts, const KeyList& keys, Tensor& indices,
                 Tensor& values) {
  if (absl::c_none_of(parts, IsStale)) return;
  const Index* const old_row_indices = static_cast<const Index*>(indices.data());
  std::vector<Index> row_indices(old_row_indices, old_row_indices + indices.dim_size(0));
  Index offset = 0;
  for (const GradientPart& part : parts) {
    if (IsStale(part)) {
      part.origin->version->RemapRows({old_row_indices + offset, size_t(part.slice_count)}, keys,
                                      row_indices.data() + offset);
    }
    offset += part.slice_count;
  }
  const Index kept_count = row_indices.size() - absl::c_count(row_indices, KeyIndex::kNotFound);
  const Index bytes_per_row = GetRowWidth(values) * tensorflow::DataTypeSize(values.dtype());
  Buffer<Index> kept_indices(kept_count);
  AlignedBuffer kept_values(kept_count, bytes_per_row);
  for (Index i = 0, output_row = 0; output_row < kept_count; ++i) {
    if (row_indices[i] == KeyIndex::kNotFound) continue;
    std::memcpy(static_cast<char*>(kept_values.raw_data()) + output_row * bytes_per_row,
                static_cast<const char*>(values.data()) + i * bytes_per_row, bytes_per_row);
    kept_indices[output_row++] = row_indices[i];
  }
  values =
      MakeTensor(values.dtype(), tensorflow::TensorShape(GetShapeWithRowCount(values, kept_count)),
                 std::move(kept_values));
  indices = MakeTensor(tensorflow::DT_INT64, {kept_count}, std::move(kept_indices));
}

}  // namespace tso
