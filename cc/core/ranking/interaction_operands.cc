#include "cc/core/ranking/interaction_operands.h"

#include "cc/core/base/array_ops.h"

namespace tso {
namespace {

// Amortizes the scratch buffers of a task, and keeps a converted chunk in the second-level cache.
constexpr Index kElementsPerChunk = 3 * kMinElementsPerTask;

Index CountElementsPerExample(const InteractionOperands& operands) {
  Index count = operands.feature_count * operands.width + operands.output_gradient.stride;
  for (const MutableMatrixView& result : operands.results) count += result.stride;
  return count;
}

InteractionOperands SliceExamples(InteractionOperands operands, Index begin, Index end) {
  operands.example_count = end - begin;
  for (MatrixView& input : operands.inputs) input = input.Slice(begin);
  operands.output_gradient = operands.output_gradient.Slice(begin);
  for (MutableMatrixView& result : operands.results) result = result.Slice(begin);
  return operands;
}

// Runs `compute` on a float32 copy of the half-precision `chunk`, and rounds the results.
void ComputeInFloat(const InteractionOperands& chunk,
                    absl::FunctionRef<void(const InteractionOperands&)> compute) {
  const Index row_count = chunk.example_count;
  const Buffer<float> scratch(row_count * CountElementsPerExample(chunk));

  float* next_matrix = scratch.data();
  const auto allocate_matrix = [&](Index stride) {
    float* const data = std::exchange(next_matrix, next_matrix + row_count * stride);
    return MutableMatrixView{DType::kF32, data, stride};
  };
  const auto convert_to_float = [&](MatrixView matrix) {
    const MutableMatrixView copy = allocate_matrix(matrix.stride);
    ConvertRows(matrix, copy, row_count, matrix.stride);
    return copy;
  };
  InteractionOperands converted = chunk;
  for (MatrixView& input : converted.inputs) input = convert_to_float(input);
  for (MutableMatrixView& result : converted.results) result = allocate_matrix(result.stride);
  converted.output_gradient = convert_to_float(chunk.output_gradient);

  compute(converted);
  for (size_t i = 0; i < chunk.results.size(); ++i) {
    ConvertRows(converted.results[i], chunk.results[i], row_count, chunk.results[i].stride);
  }
}

}  // namespace

void ForEachExampleChunk(ParallelExecutor& executor, const InteractionOperands& operands,
                         absl::FunctionRef<void(const InteractionOperands&)> compute) {
  TSO_ASSERT(!operands.inputs.empty() && operands.feature_count <= kMaxFeatureCount);
  if (operands.example_count == 0) return;
  if (operands.feature_count == 0 || operands.width == 0) {
    for (const MutableMatrixView& result : operands.results) {
      const Index element_count = operands.example_count * result.stride;
      FillZero(executor, result.data, element_count * GetElementSize(result.type));
    }
    return;
  }
  const Index chunk_size = CeilDiv(kElementsPerChunk, CountElementsPerExample(operands));
  executor.ParallelFor(operands.example_count, chunk_size, [&](Index begin, Index end) {
    const InteractionOperands chunk = SliceExamples(operands, begin, end);
    if (IsHalfPrecision(chunk.inputs[0].type)) return ComputeInFloat(chunk, compute);
    compute(chunk);
  });
}

}  // namespace tso
