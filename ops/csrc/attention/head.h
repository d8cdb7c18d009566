// Attention for one head. Its scores exist only for a block of queries at a time, in the cache.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "../isa.h"
#include "../job.h"

namespace castwise {
namespace attention {

// The matrices that steps may change.
enum Phase { kScores, kProbabilities, kProbabilityGradient, kScoreGradient, kPhases };

// kKeep puts the constant where its mask is false, and kDrop where it is true.
enum class Op { kMul, kDiv, kAdd, kSub, kKeep, kDrop };

struct Step {
  Phase phase;
  Op op;
  // An index into the sides, or -1 for the constant.
  int side;
  float constant;
};

// A matrix of floats or bools, which is broadcast to the scores.
struct Side {
  const char* data;
  // In bytes. It is 0 if all queries share a row.
  int64_t row_stride;
  bool spans_keys;
};

// A matrix of the head's type. Its stride is in elements.
struct Strided {
  void* data;
  int64_t stride;
};

// One thread's memory for the heads of one run. Each head asks for the same sizes.
struct Scratch {
  // Gives this many zeros, from the start of a cache line.
  std::function<float*(int64_t size)> allocate;
  std::vector<float*> buffers;
};

struct Head {
  Type type;
  int64_t keys, width, value_width;
  Strided q, k, v;
  const std::vector<Step>* steps;
  std::vector<Side> sides;
  // The queries to work on.
  int64_t begin, end;
  // Forward, it writes these queries' rows of `out`.
  Strided out;
  // Backward, it writes their rows of `dq`, and their share of `dk` and `dv`. These are dense.
  Strided dy;
  float *dq, *dk, *dv;
};

struct Kernels {
  void (*forward)(const Head& head, Scratch* scratch);
  void (*backward)(const Head& head, Scratch* scratch);
  // Adds the other terms to the first, in order, and stores that.
  void (*total)(const std::vector<float*>& terms, int64_t rows, int64_t width, Type type, Strided out);
};

const Kernels& BestKernels(Isa limit, Type type);

}  // namespace attention
}  // namespace castwise
