// Computes a program's results in sweeps over memory: one for each shape that its results are made from.
#pragma once

#include <functional>

#include "loops.h"
#include "program.h"

namespace castwise {
namespace fusion {

// Calls `work` up to that many times, side by side, and returns when all are done.
using Spread = std::function<void(int times, const std::function<void()>& work)>;

// The inputs whose memory a result may take, because nothing reads a tile of them after it is written.
std::vector<int> ReusableInputs(const Program& program, const Binding& binding, int result);

// The bits of the results depend only on the inputs, and not on the number of threads.
void Compute(const Program& program, const Binding& binding, const std::vector<void*>& results,
             const Loops& loops, const Spread& spread);

}  // namespace fusion
}  // namespace castwise
