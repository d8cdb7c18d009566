// Runs a job on the CPU. Free of TensorFlow, so that it can be compiled at -O3 in little time.
#pragma once

#include "isa.h"
#include "job.h"
#include "runtime/threads.h"

namespace castwise {

void RunOnCpu(const Job& job, Isa isa, const Threads& threads);

}  // namespace castwise
