// Stands in for gpu_launch.cu where there is no GPU: runs each block and thread of a launch in turn.
#include "gpu_blocks.h"
#include "gpu_launch.h"

namespace {

struct HostGrid {
  const char* Raise(bool* flag) {
    *flag = true;
    return nullptr;
  }

  template <class Kernel>
  const char* Launch(const typename Kernel::Items& items, const float* scalars, bool* finite) {
    if (items.chunks() < 1) return "CUDA rejects an empty grid";
    for (int block = 0; block < items.chunks(); ++block) {
      for (int thread = 0; thread < castwise::kBlockThreads; ++thread) {
        Kernel::Run(items, scalars, finite, block, thread);
      }
    }
    return nullptr;
  }
};

}  // namespace

const char* castwise_run_on_gpu(const castwise::Job* job, void*) {
  return castwise::RunOnGrid(*job, HostGrid());
}
