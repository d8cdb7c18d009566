// A program on one set of inputs: the shape of each value, and the terms that compute its elements.
//
// Most steps only add a term, and nothing is computed until the results are swept. A step that cannot work
// tile by tile on its operand, such as one that reads a sum of columns, has it computed into memory first.
// So any program is right for any shapes, and is fast for those that the pass expected.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "../gemm/product.h"
#include "program.h"

namespace castwise {
namespace fusion {

// A shape whose last axes are reduced, and the same with 1 for each of those.
struct Reduction {
  Shape whole, kept;

  int64_t length() const { return Elements(whole) / Elements(kept); }
};

// An array, or a function of earlier terms: an elementwise one, or a kRowSum or kRowMax.
struct Term {
  Op op;
  int operands[3];
  const void* data;
  Format format;
  Shape shape;
  // The input whose memory this is, or -1.
  int input;
  // If it is made from a reduction, it can be computed only in a sweep over that one's whole rows.
  const Reduction* rows = nullptr;
  // For an array that is a part of longer rows, their length.
  int64_t pitch = 0;

  bool is_array() const { return op == Op::kProduct || data; }
};

struct Value {
  Shape shape;
  // Its elements are those of `term` broadcast to `swept`, in order. That differs from `shape` after a
  // reshape or a sum.
  int term;
  Shape swept;
  // Only if elements are summed: `swept`, with 1 for each axis that is.
  Shape kept;
  bool is_mean = false;

  bool is_sum() const { return !kept.empty(); }
  bool HasElementsOf(const Value& other) const {
    return term == other.term && swept == other.swept && kept == other.kept && is_mean == other.is_mean;
  }
};

class Binding {
 public:
  // Writes a value's elements as float32.
  using Evaluate = std::function<void(const Value&, float*)>;
  // Gives memory that lasts as long as the binding.
  using Allocate = std::function<float*(int64_t size)>;

  explicit Binding(Allocate allocate) : allocate(std::move(allocate)) {}

  void AddInput(const Shape& shape, const void* data, Format format);
  // For a second handle to the variable of an earlier input.
  void AddAlias(int input);
  // Adds the values of the steps to those of the inputs. Returns what is wrong with them, or nothing.
  std::string Resolve(const Program& program, const Evaluate& evaluate);

  // The input that a value is an unchanged copy of, or -1.
  int CopiedInput(const Value& value, Format format) const;

  std::vector<Term> terms;
  std::vector<Value> values;
  // For each variable that is written, by its first input: the value that it ends up with.
  std::map<int, int> written;
  // What the step Product gives. It has `data` once all of it has been computed.
  struct {
    const gemm::Product* matrix;
    Shape shape;
    const float* data;
  } product{};
  const Allocate allocate;

 private:
  std::string ResolveStep(const Step& step, Value* result);
  std::string ResolveTile(Value* input, const Value& given, Value* result);
  std::string ResolveOneHot(const Value& like, const Value& labels, Value* result);
  std::string ResolvePart(const Step& step, Value* result);
  std::string ResolveMap(const Step& step, Value* result);
  Value Map(Op op, const Value& a, const Value& b, const Shape& shape);
  Value Reduce(Op op, Value input, const Shape& kept);
  void Widen(Value* value, const Shape& shape);
  Shape Integers(const Value& value) const;
  Value InMemory(const Shape& shape, const void* data, Format format = Format::kFloat32, int input = -1);
  void Store(Value* value);
  void Settle(Value* value);
  int Reshaped(int term, const Shape& from, const Shape& to, std::map<int, int>* known);

  const Evaluate* evaluate_;
  std::deque<Reduction> reductions_;
};

}  // namespace fusion
}  // namespace castwise
