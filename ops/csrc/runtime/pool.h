// The threads of TensorFlow's pool for the work within an op.
#pragma once

#include <sched.h>

#include <exception>
#include <mutex>
#include <thread>

#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/util/work_sharder.h"
#include "threads.h"

namespace castwise {

// Unlike TensorFlow's Shard, it neither sleeps nor waits for a thread to wake. Either can take as long as an
// op.
class Pool : public Threads {
 public:
  explicit Pool(tensorflow::OpKernelContext* context)
      : pool_(*context->device()->tensorflow_cpu_worker_threads()) {}

  int size() const override {
    return std::max(1, std::min(pool_.num_threads, tensorflow::GetPerThreadMaxParallelism()));
  }

  void Run(int workers, const std::function<void(int)>& work) const override {
    const auto job = std::make_shared<Job>(work);
    for (int worker = 1; worker < workers; ++worker) {
      pool_.workers->Schedule([job, worker] {
        if (job->helpers >= 0) Leave(job->cpu);
        if (++job->helpers > 0) job->Do(worker);
        --job->helpers;
      });
    }
    // A helper that has been woken on this core can then move.
    if (workers > 1) std::this_thread::yield();
    job->Do(0);
    for (int none = 0; !job->helpers.compare_exchange_weak(none, INT32_MIN); none = 0)
      std::this_thread::yield();
    if (job->failure) std::rethrow_exception(job->failure);
  }

 private:
  // Linux may wake a thread on the core that woke it, above all in a virtual machine, and take milliseconds
  // to move it to an idle one. Barring the core for a moment moves it at once.
  static void Leave(int cpu) {
#ifdef __linux__
    cpu_set_t allowed;
    if (cpu < 0 || CurrentCpu() != cpu || sched_getaffinity(0, sizeof(allowed), &allowed)) return;
    cpu_set_t others = allowed;
    CPU_CLR(cpu, &others);
    if (!sched_setaffinity(0, sizeof(others), &others)) sched_setaffinity(0, sizeof(allowed), &allowed);
#endif
  }

  static int CurrentCpu() {
#ifdef __linux__
    return sched_getcpu();
#else
    return -1;
#endif
  }

  struct Job {
    explicit Job(const std::function<void(int)>& work) : work(work) {}

    void Do(int worker) {
      // The pool's threads flush, but the caller's may not, and any thread may get any task.
      const tensorflow::port::ScopedFlushDenormal flush;
      try {
        work(worker);
      } catch (...) {
        std::call_once(failed, [&] { failure = std::current_exception(); });
      }
    }

    const std::function<void(int)>& work;
    const int cpu = CurrentCpu();
    // Those at work. It is negative once the caller has left, and `work` with it.
    std::atomic<int> helpers{0};
    std::once_flag failed;
    std::exception_ptr failure;
  };

  const tensorflow::DeviceBase::CpuWorkerThreads& pool_;
};

}  // namespace castwise
