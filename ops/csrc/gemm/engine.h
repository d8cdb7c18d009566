// The innermost loops of a matrix product in bfloat16 with float32 sums, on one thread.
//
// A word is two bfloat16 numbers that are neighbours along the axis that is summed, and a term is the product
// of two words. The right operand comes in panels: for each term, the words of kPanel columns.
#pragma once

#include <cstdint>

#include "../isa.h"

namespace castwise {
namespace gemm {

constexpr int kPanel = 64;
// A panel has a multiple of this many terms, the last of which may be zeros.
constexpr int kTermUnit = 16;
// The most terms of one tile. A panel of them stays in the second-level cache.
constexpr int kMostTerms = 512;

// Strides are in elements.
struct Tile {
  int64_t rows, columns, terms;
  const uint32_t* left;
  int64_t left_stride;
  const uint32_t* panel;
  float* sums;
  int64_t sums_stride;
  // Whether the product is added to the sums, or replaces them.
  bool adds;
  // The panel that is likely to be needed next. It need not exist.
  const uint32_t* next;
  // In place of `left`, each row may be in this many parts of `terms` words, which lie anywhere. `starts` has
  // them part by part, for all the rows.
  int64_t parts = 1;
  const uint32_t* const* starts = nullptr;

  const uint32_t* Left(int64_t row, int64_t part) const {
    return starts ? starts[part * rows + row] : left + row * left_stride;
  }
};

struct Engine {
  void (*multiply)(const Tile& tile);
  // Rounds to nearest.
  void (*narrow)(const float* from, uint16_t* to, int64_t size);
  // Makes a word of each number and the one below it.
  void (*interleave)(const uint16_t* upper, const uint16_t* lower, uint32_t* words, int64_t size);
  // Both sizes, which are those of `from`, are multiples of kTermUnit.
  void (*transpose)(const uint32_t* from, int64_t rows, int64_t columns, uint32_t* to, int64_t to_stride);
  // Whether `multiply` takes rows in parts.
  bool gathers = true;
};

// The best of our own loops, up to a limit, for the CPU that is running.
const Engine& OwnEngine(Isa limit);

// The same with oneDNN's product, which can use AMX. Null unless TensorFlow exports a oneDNN that has a fast
// one.
const Engine* OnednnEngine();

}  // namespace gemm
}  // namespace castwise
