// A program on one set of inputs: the shape of each value, and the terms that compute its elements.
//
// Most steps only add a term, and nothing is computed until the results are swept. A step that cannot work
// tile by tile on its operand, such as one that reads a sum, has that operand computed into memory first.
// So any program is right for any shapes, and is fast for those that the pass expected.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "program.h"

namespace castwise {
namespace fusion {

// An array in memory, or an elementwise function of earlier terms.
struct Term {
  Op op;
  int operands[3];
  const void* data;
  Format format;
  Shape shape;
  // The input whose memory this is, or -1.
  int input;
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

 private:
  std::string ResolveStep(const Step& step, Value* result);
  std::string ResolveTile(Value* input, const Value& given, Value* result);
  Shape Integers(const Value& value) const;
  Value InMemory(const Shape& shape, const void* data, Format format = Format::kFloat32, int input = -1);
  float* Allocate(const Shape& shape);
  void Store(Value* value);
  void Settle(Value* value);
  int Reshaped(int term, const Shape& from, const Shape& to, std::map<int, int>* known);

  const Evaluate* evaluate_;
  std::vector<std::unique_ptr<float[]>> memory_;
};

}  // namespace fusion
}  // namespace castwise
