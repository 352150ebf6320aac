// The input indices of the Adafactor ops, for their shape function and their kernel.
#ifndef TSO_OPS_ADAFACTOR_INPUTS_H_
#define TSO_OPS_ADAFACTOR_INPUTS_H_

namespace tso {

enum AdafactorInput {
  kEpsilon,
  kClipThreshold,
  kBeta1,
  kBeta2,
  kWeightDecay,
  kLearningRate,
  kGradient,
  kParam,
  kExpAvg,
  kExpAvgSqRow,
  kExpAvgSqCol,
  kExpAvgSq,
  kGlobalNorm,  // Not in FusedAdaFactor.
  kIndices,     // Only in SparseFusedAdaFactor.
};

}  // namespace tso

#endif  // TSO_OPS_ADAFACTOR_INPUTS_H_
