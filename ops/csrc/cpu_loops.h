// Runs a job on the CPU. Free of TensorFlow, so that it can be compiled at -O3 in little time.
#pragma once

#include <functional>

#include "isa.h"
#include "job.h"

namespace castwise {

struct Threads {
  int count;
  // Calls `work` that many times, side by side, and returns when all are done.
  std::function<void(int times, const std::function<void()>& work)> run;
};

void RunOnCpu(const Job& job, Isa isa, const Threads& threads);

}  // namespace castwise
