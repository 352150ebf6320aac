// The SIMD targets that the kernels are compiled for. Include this before any Highway header.
//
// The enabled targets are the baseline (SSE2), AVX2, AVX-512 and NEON. The others have no
// instruction that these loops need, and each adds compile time. The loops also require a vector
// size that is a compile-time constant.
#ifndef TSO_CORE_SIMD_TARGETS_H_
#define TSO_CORE_SIMD_TARGETS_H_

#define HWY_DISABLED_TARGETS                                                                    \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_NEON | \
   HWY_NEON_BF16 | HWY_ALL_SVE)

#endif  // TSO_CORE_SIMD_TARGETS_H_
