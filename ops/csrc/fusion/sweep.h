// Computes a program's results in sweeps over memory: one for each shape that its results are made from.
#pragma once

#include <functional>

#include "binding.h"
#include "loops.h"

namespace castwise {
namespace fusion {

// Calls `work` up to that many times, side by side, and returns when all are done.
using Spread = std::function<void(int times, const std::function<void()>& work)>;

struct Output {
  const Value* value;
  Format format;
  void* memory;
};

// The inputs whose memory an output may take, because nothing reads a tile of them after it is written.
std::vector<int> ReusableInputs(const Binding& binding, const std::vector<Output>& outputs, int output);

// The bits of the outputs depend only on the inputs, and not on the number of threads.
void Compute(const Binding& binding, const std::vector<Output>& outputs, const Loops& loops,
             const Spread& spread);

}  // namespace fusion
}  // namespace castwise
