// The implementation shared by the unique kernels and the override of TensorFlow's Unique.
#ifndef TSO_KERNELS_UNIQUE_KERNELS_H_
#define TSO_KERNELS_UNIQUE_KERNELS_H_

#include "cc/kernels/common/kernel.h"

namespace tso {

// Outputs the unique values of input 0, and the index of each element among them. If the op has
// them, output 2 is the counts and output 3 the row splits.
Status RunUnique(OpKernelContext* context, ParallelExecutor& executor, bool sorted, int batch_dims);

}  // namespace tso

#endif  // TSO_KERNELS_UNIQUE_KERNELS_H_
