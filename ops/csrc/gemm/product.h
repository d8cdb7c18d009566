// A product of two matrices, rounded to bfloat16, with a float32 result. Its bits do not depend on the
// threads.
#pragma once

#include "../runtime/threads.h"
#include "matrix.h"

namespace castwise {
namespace gemm {

// The words that a right operand takes as panels.
int64_t PackedSize(const Matrix& right);
void Pack(const Matrix& right, const Engine& engine, const Threads& threads, uint32_t* panels);

class Product {
 public:
  Product(const Matrix& left, int64_t columns, const uint32_t* panels, const Engine& engine)
      : left_(left), columns_(columns), panels_(panels), engine_(engine) {}

  int64_t rows() const { return left_.width(); }
  int64_t columns() const { return columns_; }

  void Compute(float* result, const Threads& threads) const;
  // Some of its rows, on this thread. They hold until the thread asks for others.
  const float* Rows(Range rows) const;
  // Into how many blocks to cut the rows, so that each is used while it is in the cache. 0 if that would not
  // pay.
  int64_t Blocks(const Threads& threads) const;
  // How many threads are worth waking.
  int64_t Workers() const;

 private:
  // `result` is where the first of the rows begins.
  void Multiply(Range rows, Range panels, float* result) const;
  bool ReadsInPlace() const;
  // Whether a convolution reads its patches from the image, pixel by pixel, with no copy.
  bool Gathers() const;

  const Matrix left_;
  const int64_t columns_;
  const uint32_t* const panels_;
  const Engine& engine_;
};

}  // namespace gemm
}  // namespace castwise
