// The loops over one tile, compiled once for each instruction set. Their bits differ only for the functions
// in functions.h, which use fused multiply-add where there is one.
#pragma once

#include "../isa.h"
#include "program.h"

namespace castwise {
namespace fusion {

// Elementwise loops work on this many floats at a time, and so may run past the end of a tile.
constexpr int kLanes = 32;

// `advance` is kLanes, or 0 for kLanes copies of a value that holds for the whole tile.
struct Operand {
  const float* data;
  int advance;
};

// Where the rows of a tile lie in an array that is broadcast to it, or that it is summed into.
struct Rows {
  const int* offsets;
  int count;
  int length;
  // Whether a row has `length` elements in the array too, or only one.
  bool spanned;
};

struct Loops {
  void (*map)(Op op, Operand a, Operand b, Operand c, float* out, int size);
  void (*load)(Format format, const void* array, const Rows& rows, float* tile);
  void (*store)(Format format, const float* tile, void* array, int size);
  void (*add_to)(const float* tile, const Rows& rows, float* sums);
  // Fills `width` places of `out` for each row with its kRowSum or kRowMax. `out` may be the tile.
  void (*reduce)(Op op, const float* tile, int rows, int length, float* out, int width);
};

// The best, up to a limit, for the CPU that is running, whichever one compiled this code.
const Loops& BestLoops(Isa limit);

}  // namespace fusion
}  // namespace castwise
