// Keep TensorFlow's headers out of this file: each release of them suits only some releases of nvcc.
#include <cuda_runtime.h>

#include "gpu_blocks.h"
#include "gpu_launch.h"

namespace castwise {
namespace {

template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads)
    RunBlock(const typename Kernel::Items items, const float* scalars, bool* finite) {
  Kernel::Run(items, scalars, finite, blockIdx.x, threadIdx.x);
}

const char* Describe(cudaError_t status) {
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

struct CudaGrid {
  cudaStream_t stream;

  const char* Raise(bool* flag) { return Describe(cudaMemsetAsync(flag, 1, sizeof(bool), stream)); }

  template <class Kernel>
  const char* Launch(const typename Kernel::Items& items, const float* scalars, bool* finite) {
    RunBlock<Kernel><<<items.chunks(), kBlockThreads, 0, stream>>>(items, scalars, finite);
    return Describe(cudaGetLastError());
  }
};

}  // namespace
}  // namespace castwise

const char* castwise_run_on_gpu(const castwise::Job* job, void* stream) {
  return castwise::RunOnGrid(*job, castwise::CudaGrid{static_cast<cudaStream_t>(stream)});
}
