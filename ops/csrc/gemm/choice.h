// Chooses the engine for this CPU.
#pragma once

#include <cstdlib>
#include <string>

#include "engine.h"

namespace castwise {
namespace gemm {

struct Choice {
  // Null if CASTWISE_MATMUL has an unknown value.
  const Engine* engine;
  // Empty where TensorFlow's own kernels are faster.
  const char* name;
};

// Our loops are the faster ones with AVX-512, and only oneDNN's can use AMX.
inline Choice Choose(Isa limit) {
  const char* variable = std::getenv("CASTWISE_MATMUL");
  const std::string wish = variable && *variable ? variable : HasAmx() ? "onednn" : "own";
  if (wish != "onednn" && wish != "own") return {nullptr, "unknown"};
  if (wish == "onednn" && limit == Isa::kAvx512 && OnednnEngine()) return {OnednnEngine(), "oneDNN's"};
  const Engine& own = OwnEngine(limit);
  // Such a CPU gets bfloat16 products only if it is planned for as another.
  if (!HasBfloat16()) return {&own, "castwise's portable"};
  return {&own, wish == "own" && &own != &OwnEngine(Isa::kAvx2) ? "castwise's AVX-512" : ""};
}

}  // namespace gemm
}  // namespace castwise
