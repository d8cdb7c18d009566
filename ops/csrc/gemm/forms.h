// Reads a matmul, a convolution or one of its gradients as a product of two matrices.
#pragma once

#include <string>
#include <vector>

#include "matrix.h"

namespace castwise {
namespace gemm {

using Shape = std::vector<int64_t>;

struct Operand {
  const void* data;
  bool is_float32;
  Shape shape;
};

struct Factors {
  Matrix left, right;
  Shape result;
  // If it folds, the product is the gradient of these patches, and the result that of their images.
  bool folds;
  Matrix patches;
};

struct Form {
  // A convolution's operands are those of the stock op. For a gradient, `sizes` is the shape of its result.
  enum Kind { kMatMul, kConvolution, kInputGradient, kFilterGradient } kind;

  // A matmul sums over this many axes: the last of `a` and the first of `b`, unless it is transposed.
  int axes;
  // With -1 for an `a` of any rank. A `b` may have further leading axes of size 1, which do not count.
  int ranks[2];
  bool transposes[2];

  // For the height and the width. Without `pads_same`, the paddings are those before and after each.
  int64_t strides[2], dilations[2], paddings[4];
  bool pads_same;

  // Each returns what is wrong, or nothing.
  std::string Check() const;
  std::string Read(const Operand& a, const Operand& b, const Shape& sizes, Factors* factors) const;

 private:
  bool ReadMatMul(const Operand& a, Operand b, Factors* factors) const;
  bool ReadConvolution(const Operand& a, const Operand& b, const Shape& sizes, Factors* factors) const;
};

}  // namespace gemm
}  // namespace castwise
