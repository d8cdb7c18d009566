// Attention for one head of keys and values. Its scores exist only for a block of queries at a time, in the cache.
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

// Some of the queries of one head of queries.
struct Queries {
  int64_t begin, end;
  Strided q;
  std::vector<Side> sides;
  // Forward, their rows of `out` are written.
  Strided out;
  // Backward, their rows of `dq` are written, which is dense.
  Strided dy;
  float* dq;
};

struct Head {
  Type type;
  int64_t keys, width, value_width;
  Strided k, v;
  const std::vector<Step>* steps;
  // Several heads of queries may share the keys and values, which are then packed once.
  std::vector<Queries> queries;
  // Backward, it writes these queries' share of `dk` and `dv`, which are dense.
  float *dk, *dv;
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
