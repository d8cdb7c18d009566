// The program that a CastwiseFused or a CastwiseMatMul op runs.
//
// Values are numbered: first the op's inputs, then the result of each step. Every step computes in float32,
// where a boolean is 0 or 1.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

// Each elementwise step, with its operand count and its result in terms of the operands a, b and c.
#define CASTWISE_MAPS(X)                        \
  X(Copy, 1, a)                                 \
  X(Neg, 1, -a)                                 \
  X(Abs, 1, fabsf(a))                           \
  X(Relu, 1, a < 0 ? 0.0f : a)                  \
  X(Sqrt, 1, sqrtf(a))                          \
  X(Exp, 1, Exp(a))                             \
  X(Log, 1, Log(a))                             \
  X(Tanh, 1, Tanh(a))                           \
  X(Sigmoid, 1, Sigmoid(a))                     \
  X(Erf, 1, Erf(a))                             \
  X(Erfc, 1, Erfc(a))                           \
  X(RoundHalf, 1, Half::Widen(Half::Narrow(a))) \
  X(RoundBfloat16, 1, RoundBfloat16(a))         \
  X(Add, 2, a + b)                              \
  X(Sub, 2, a - b)                              \
  X(Mul, 2, a* b)                               \
  X(Div, 2, a / b)                              \
  X(Maximum, 2, a < b || IsNan(b) ? b : a)      \
  X(Minimum, 2, b < a || IsNan(b) ? b : a)      \
  X(Less, 2, a < b ? 1.0f : 0.0f)               \
  X(LessEqual, 2, a <= b ? 1.0f : 0.0f)         \
  X(Equal, 2, a == b ? 1.0f : 0.0f)             \
  X(MulAdd, 3, a* b + c)                        \
  X(Select, 3, a != 0 ? b : c)

// The other steps, with their operand counts.
#define CASTWISE_OTHER_STEPS(X)                                                           \
  X(Constant, 0) /* a scalar */                                                           \
  X(Product, 0)  /* what a CastwiseMatMul makes of its first inputs */                    \
  X(RowMax, 1)   /* over the last axis, which stays with size 1 */                        \
  X(RowSum, 1)                                                                            \
  X(Squeeze, 1)     /* a, without a last axis of size 1 */                                \
  X(Part, 3)        /* the b-th of c equal parts of a's last axis, for two constants */   \
  X(OneHot, 2)      /* in the shape of a, for an input that holds a label for each row */ \
  X(Match, 2)       /* a, which must have the shape of b */                               \
  X(Bias, 2)        /* a, which must be a bias for b */                                   \
  X(BroadcastTo, 2) /* a, and an input that holds a shape */                              \
  X(Tile, 2)        /* a, and an input that holds the multiples */                        \
  X(Reshape, 2)     /* a, and an input that holds a shape */                              \
  X(Read, 1)        /* what a variable holds at this step */                              \
  X(Write, 2)       /* b, which the variable a holds from this step on */                 \
  X(Shape, 1)       /* a result that no other step may read */                            \
  X(Sum, 2)         /* a, and an input that holds the axes */                             \
  X(Mean, 2)                                                                              \
  X(SumKeepDims, 2)                                                                       \
  X(MeanKeepDims, 2)                                                                      \
  X(BiasGradient, 1) /* the sum over all axes but the last */

namespace castwise {
namespace fusion {

#define CASTWISE_ENUMERATOR(name, ...) k##name,
enum class Op { CASTWISE_MAPS(CASTWISE_ENUMERATOR) CASTWISE_OTHER_STEPS(CASTWISE_ENUMERATOR) };
#undef CASTWISE_ENUMERATOR

inline bool IsReduction(Op op) { return op > Op::kShape; }

enum class Format { kFloat32, kHalf, kBfloat16, kBool, kInt32, kInt64, kVariable };

inline int BytesOf(Format format) {
  constexpr int kBytes[] = {4, 2, 2, 1, 4, 8, 4};
  return kBytes[static_cast<int>(format)];
}

using Shape = std::vector<int64_t>;

inline int64_t Elements(const Shape& shape) {
  int64_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}

struct Step {
  Op op;
  std::vector<int> operands;
  float constant;
  // The node of the unfused graph, for error messages.
  std::string origin;
};

// The op's attributes. `operands` and `constants` are those of all steps, in a row.
struct Listing {
  std::vector<std::string> steps, origins;
  std::vector<int> operands, results;
  std::vector<float> constants;
  std::vector<Format> input_formats, result_formats;
  // This many of the inputs are there for the product, and no step may read them.
  int factors = 0;
};

struct Program {
  int inputs;
  std::vector<Step> steps;
  std::vector<int> results;
  std::vector<Format> result_formats;

  // Returns what is wrong with the listing, or nothing.
  std::string Parse(const Listing& listing);
};

}  // namespace fusion
}  // namespace castwise
