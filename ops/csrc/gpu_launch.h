// The boundary between nvcc's code and everything else.
#pragma once

#include "job.h"

// Queues `job` on a CUDA stream without waiting for it. Returns null, or a description of the error.
extern "C" const char* castwise_run_on_gpu(const castwise::Job* job, void* stream);
