// The threads of TensorFlow's pool for the work within an op.
#pragma once

#include <exception>
#include <mutex>
#include <thread>

#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/util/work_sharder.h"
#include "threads.h"

namespace castwise {

// Unlike TensorFlow's Shard, it neither sleeps nor waits for a thread to wake. Either can take as long as an op.
class Pool : public Threads {
 public:
  explicit Pool(tensorflow::OpKernelContext* context) : pool_(*context->device()->tensorflow_cpu_worker_threads()) {}

  int size() const override {
    return std::max(1, std::min(pool_.num_threads, tensorflow::GetPerThreadMaxParallelism()));
  }

  void Run(int workers, const std::function<void(int)>& work) const override {
    const auto job = std::make_shared<Job>(work);
    for (int worker = 1; worker < workers; ++worker) {
      pool_.workers->Schedule([job, worker] {
        if (++job->helpers > 0) job->Do(worker);
        --job->helpers;
      });
    }
    job->Do(0);
    for (int none = 0; !job->helpers.compare_exchange_weak(none, INT32_MIN); none = 0) std::this_thread::yield();
    if (job->failure) std::rethrow_exception(job->failure);
  }

 private:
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
    // Those at work. It is negative once the caller has left, and `work` with it.
    std::atomic<int> helpers{0};
    std::once_flag failed;
    std::exception_ptr failure;
  };

  const tensorflow::DeviceBase::CpuWorkerThreads& pool_;
};

}  // namespace castwise
