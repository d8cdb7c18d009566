// Runs a job on the CPU. Free of TensorFlow, so that it can be compiled at -O3 in little time.
#pragma once

#include <functional>

#include "job.h"

namespace castwise {

enum class Isa { kPortable, kAvx2 };

// The best instruction set of the CPU that is running, whichever one compiled this code.
Isa BestIsa();

struct Threads {
  int count;
  // Calls `work` that many times, side by side, and returns when all are done.
  std::function<void(int times, const std::function<void()>& work)> run;
};

void RunOnCpu(const Job& job, Isa isa, const Threads& threads);

}  // namespace castwise
