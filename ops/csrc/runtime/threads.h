// Shares work among threads. Only pool.h knows that they are TensorFlow's.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

namespace castwise {

class Threads {
 public:
  virtual ~Threads() = default;
  virtual int size() const = 0;
  // Calls `work(0)`, and beside it `work(1)` to `work(workers - 1)` on those threads that come free in time.
  // Returns when all that have begun are done.
  virtual void Run(int workers, const std::function<void(int worker)>& work) const = 0;
};

class OneThread : public Threads {
 public:
  int size() const override { return 1; }
  void Run(int, const std::function<void(int)>& work) const override { work(0); }
};

// Hands out the numbers below `count`. Each worker has a stretch of its own, so it finds the same data in its
// cache from op to op. Then it helps with the others'.
class Tasks {
 public:
  Tasks(int64_t count, int workers) : count_(count), workers_(workers), next_(new Counter[workers]) {
    for (int worker = 0; worker < workers; ++worker) next_[worker].value = Start(worker);
  }

  // Gives -1 when none is left.
  int64_t Take(int worker) {
    for (int i = 0; i < workers_; ++i) {
      const int owner = (worker + i) % workers_;
      if (next_[owner].value >= Start(owner + 1)) continue;
      const int64_t task = next_[owner].value++;
      if (task < Start(owner + 1)) return task;
    }
    return -1;
  }

 private:
  struct Counter {
    std::atomic<int64_t> value;
    char rest_of_cache_line[56];
  };

  int64_t Start(int worker) const { return count_ * worker / workers_; }

  const int64_t count_;
  const int workers_;
  const std::unique_ptr<Counter[]> next_;
};

// Calls `work(take)` on at most `most_workers` threads. Each call of `take` gives a task, or -1.
template <class Work>
void Share(const Threads& threads, int64_t count, int64_t most_workers, Work work) {
  const int workers = std::max<int64_t>(1, std::min<int64_t>({count, most_workers, threads.size()}));
  Tasks tasks(count, workers);
  threads.Run(workers, [&](int worker) { work([&] { return tasks.Take(worker); }); });
}

template <class Work>
void ParallelFor(const Threads& threads, int64_t count, int64_t most_workers, Work work) {
  Share(threads, count, most_workers, [&](auto take) {
    for (int64_t task; (task = take()) >= 0;) work(task);
  });
}

}  // namespace castwise
