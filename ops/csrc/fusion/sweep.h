// Computes a program's results in sweeps over memory: one for each shape that its results are made from.
#pragma once

#include "../runtime/threads.h"
#include "binding.h"
#include "loops.h"

namespace castwise {
namespace fusion {

struct Output {
  const Value* value;
  Format format;
  void* memory;
};

// The inputs whose memory an output may take, because nothing reads a tile of them after it is written.
std::vector<int> ReusableInputs(const Binding& binding, const std::vector<Output>& outputs, int output);

// Unless they are sums that follow a product, the bits of the outputs do not depend on the number of threads.
// With `is_last`, nothing else will need the product, so it may be computed a block at a time, as it is used.
void Compute(Binding* binding, const std::vector<Output>& outputs, const Loops& loops, const Threads& threads,
             bool is_last);

}  // namespace fusion
}  // namespace castwise
