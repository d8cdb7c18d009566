#include "binding.h"

#include <algorithm>

#include "../elements.h"

namespace castwise {
namespace fusion {
namespace {

// TensorFlow's own limit on a shape.
constexpr size_t kMaxRank = 254;
// A thread holds a whole row for each term. A longer row is summed in a sweep of its own, and cannot be a
// softmax's.
constexpr int64_t kLongestSummedRow = 1 << 16, kLongestRow = 1 << 30;
constexpr float kZero = 0;

std::string Text(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ",") + std::to_string(size);
  return "[" + text + "]";
}

std::string Incompatible(const Shape& a, const Shape& b) {
  return "Incompatible shapes: " + Text(a) + " vs. " + Text(b);
}

bool IsValid(const Shape& shape) {
  int64_t count = 1;
  for (int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count)) return false;
  }
  return shape.size() <= kMaxRank;
}

bool Broadcast(const Shape& other, Shape* shape) {
  if (shape->size() < other.size()) shape->insert(shape->begin(), other.size() - shape->size(), 1);
  int64_t* size = shape->data() + (shape->size() - other.size());
  for (int64_t given : other) {
    if (given != 1 && *size != 1 && given != *size) return false;
    if (given != 1) *size = given;
    ++size;
  }
  return true;
}

// Whether a sum is over the last axes, and so short that a tile can hold them.
bool SumsRows(const Value& sum) {
  const auto first = std::mismatch(sum.kept.begin(), sum.kept.end(), sum.swept.begin()).first;
  return Elements(sum.swept) > 0 &&
         std::all_of(first, sum.kept.end(), [](int64_t size) { return size == 1; }) &&
         Elements(sum.swept) / Elements(sum.kept) <= kLongestSummedRow;
}

// Writes an array of `shape` from `axis` on, repeated, and returns the end of what it wrote.
float* Repeat(const Shape& shape, const Shape& multiples, size_t axis, const float** from, float* to) {
  float* end = to;
  if (axis + 1 == multiples.size()) {
    end = std::copy_n(*from, shape[axis], to);
    *from += shape[axis];
  } else {
    for (int64_t i = 0; i < shape[axis]; ++i) end = Repeat(shape, multiples, axis + 1, from, end);
  }
  const int64_t once = end - to;
  for (int64_t i = 1; i < multiples[axis]; ++i) end = std::copy_n(to, once, end);
  return end;
}

std::string ResolveReduction(const Value& input, const Shape& axes, Op op, Value* result) {
  const int64_t rank = input.shape.size();
  std::vector<char> summed(rank);
  for (int64_t axis : axes) {
    if (axis < -rank || axis >= rank) {
      return "Invalid reduction dimension (" + std::to_string(axis) + " for input with " +
             std::to_string(rank) + " dimension(s)";
    }
    summed[(axis + rank) % rank] = true;
  }
  *result = {{}, input.term, input.shape, {}, op == Op::kMean || op == Op::kMeanKeepDims};
  for (int64_t axis = 0; axis < rank; ++axis) {
    result->kept.push_back(summed[axis] ? 1 : input.shape[axis]);
    if (op == Op::kSumKeepDims || op == Op::kMeanKeepDims || !summed[axis])
      result->shape.push_back(result->kept.back());
  }
  // The gradient of a broadcast is such a sum of nothing wherever the shapes were equal.
  if (result->kept == input.shape) result->kept.clear();
  return "";
}

std::string ResolveReshape(const Value& input, Shape wanted, Value* result) {
  const int64_t count = Elements(input.shape);
  const std::string asked = Text(wanted);
  const auto open = std::find(wanted.begin(), wanted.end(), -1);
  if (open != wanted.end()) *open = 1;
  if (!IsValid(wanted)) return "Cannot reshape to " + asked;
  if (open != wanted.end()) {
    // TensorFlow leaves out the empty axes of both shapes, if the new one has any.
    const bool skips_zeros = Elements(wanted) == 0;
    int64_t have = 1, taken = 1;
    for (int64_t size : input.shape) have *= size || !skips_zeros ? size : 1;
    for (int64_t size : wanted) taken *= std::max<int64_t>(size, 1);
    *open = have / taken;
  }
  if (Elements(wanted) != count) {
    return "Input to reshape is a tensor with " + std::to_string(count) +
           " values, but the requested shape is " + asked;
  }
  *result = input;
  result->shape = wanted;
  return "";
}

}  // namespace

void Binding::AddInput(const Shape& shape, const void* data, Format format) {
  values.push_back(InMemory(shape, data, format, values.size()));
}

void Binding::AddAlias(int input) { values.push_back(Value(values[input])); }

std::string Binding::Resolve(const Program& program, const Evaluate& evaluate) {
  evaluate_ = &evaluate;
  values.reserve(program.inputs + program.steps.size());
  terms.reserve(values.capacity());
  for (const Step& step : program.steps) {
    Value result;
    const std::string error = ResolveStep(step, &result);
    if (!error.empty()) return error + " (in node '" + step.origin + "', which castwise fused)";
    values.push_back(std::move(result));
  }
  for (size_t i = 0; i < program.results.size(); ++i) {
    Value* value = &values[program.results[i]];
    if (value->is_sum() && program.result_formats[i] != Format::kFloat32) Store(value);
  }
  return "";
}

int Binding::CopiedInput(const Value& value, Format format) const {
  const Term& term = terms[value.term];
  const bool is_whole = !value.is_sum() && Elements(term.shape) == Elements(value.shape);
  return term.data && !term.pitch && is_whole && term.format == format ? term.input : -1;
}

std::string Binding::ResolveStep(const Step& step, Value* result) {
  if (step.op == Op::kConstant) {
    *result = InMemory({}, &step.constant);
    return "";
  }
  if (step.op == Op::kProduct) {
    *result = InMemory(product.shape, nullptr);
    terms.back().op = Op::kProduct;
    return "";
  }
  // A function of one value is the same whatever its shape, so the terms before a reshape can stay as they
  // are.
  if (step.op < Op::kConstant && step.operands.size() == 1 && !values[step.operands[0]].is_sum()) {
    const Value& only = values[step.operands[0]];
    *result = Map(step.op, only, only, only.swept);
    result->shape = only.shape;
    return "";
  }
  if (step.op != Op::kShape && step.op != Op::kReshape && step.op != Op::kOneHot) {
    for (int operand : step.operands) Settle(&values[operand]);
  }
  Value& a = values[step.operands.front()];
  const Value& b = values[step.operands.back()];
  const auto forward = [&](const Shape& shape) {
    Widen(&a, shape);
    *result = {shape, a.term, shape};
    return "";
  };
  // A sweep over rows cannot also add up what it has found for each.
  if (IsReduction(step.op) && terms[a.term].rows && terms[a.term].rows->whole != a.shape) Store(&a);
  switch (step.op) {
    case Op::kRowMax:
    case Op::kRowSum: {
      if (a.shape.empty()) return "logits must have >= 1 dimension, got []";
      if (a.shape.back() > kLongestRow) return "The rows of " + Text(a.shape) + " are too long";
      Shape kept = a.shape;
      kept.back() = 1;
      *result = Reduce(step.op, a, kept);
      return "";
    }
    case Op::kSqueeze:
      if (a.shape.empty() || a.shape.back() != 1) return "Cannot squeeze the last axis of " + Text(a.shape);
      *result = a;
      result->shape.pop_back();
      return "";
    case Op::kPart:
      return ResolvePart(step, result);
    case Op::kOneHot:
      return ResolveOneHot(a, b, result);
    case Op::kMatch:
      if (a.shape != b.shape)
        return "Inputs must have the same size and shape. " + Incompatible(a.shape, b.shape);
      return forward(a.shape);
    case Op::kBias:
      if (b.shape.size() < 2) return "Input tensor must be at least 2D: " + Text(b.shape);
      if (a.shape.size() != 1) return "Biases must be 1D: " + Text(a.shape);
      if (a.shape[0] != b.shape.back()) {
        return "Must provide as many biases as the last dimension of the input tensor: " + Text(a.shape) +
               " vs. " + Text(b.shape);
      }
      return forward(a.shape);
    case Op::kBroadcastTo: {
      const Shape wanted = Integers(b);
      Shape shape = wanted;
      if (!IsValid(wanted) || !Broadcast(a.shape, &shape) || shape != wanted)
        return Incompatible(a.shape, wanted);
      return forward(shape);
    }
    case Op::kTile:
      return ResolveTile(&a, b, result);
    case Op::kReshape:
      if (b.shape.size() > 1) return "sizes input must be 1-D, not " + Text(b.shape);
      return ResolveReshape(a, Integers(b), result);
    case Op::kRead: {
      const auto latest = written.find(terms[a.term].input);
      *result = latest == written.end() ? a : values[latest->second];
      return "";
    }
    case Op::kWrite:
      written[terms[a.term].input] = values.size();
      *result = b;
      return "";
    case Op::kShape:
      if (std::any_of(a.shape.begin(), a.shape.end(), [](int64_t size) { return size > INT32_MAX; })) {
        return "The shape " + Text(a.shape) + " does not fit in int32";
      } else {
        const Shape rank = {static_cast<int64_t>(a.shape.size())};
        int32_t* sizes = reinterpret_cast<int32_t*>(allocate(rank[0]));
        std::copy(a.shape.begin(), a.shape.end(), sizes);
        *result = InMemory(rank, sizes, Format::kInt32);
        return "";
      }
    case Op::kSum:
    case Op::kMean:
    case Op::kSumKeepDims:
    case Op::kMeanKeepDims:
      return ResolveReduction(a, Integers(b), step.op, result);
    case Op::kBiasGradient: {
      if (a.shape.size() < 2) return "Input tensor must be at least 2D: " + Text(a.shape);
      Shape axes;
      while (axes.size() + 1 < a.shape.size()) axes.push_back(axes.size());
      return ResolveReduction(a, axes, Op::kSum, result);
    }
    default:
      return ResolveMap(step, result);
  }
}

std::string Binding::ResolveMap(const Step& step, Value* result) {
  Shape shape = values[step.operands[0]].shape;
  for (int operand : step.operands) {
    if (!Broadcast(values[operand].shape, &shape))
      return Incompatible(values[step.operands[0]].shape, values[operand].shape);
  }
  if (!IsValid(shape)) return "The shape " + Text(shape) + " is too large";
  Term term{step.op, {}, nullptr, Format::kFloat32, {}, -1};
  for (size_t i = 0; i < 3; ++i) {
    Value* operand = &values[step.operands[i % step.operands.size()]];
    Widen(operand, shape);
    const Reduction* rows = terms[operand->term].rows;
    if (rows && term.rows && rows != term.rows) Store(operand);
    if (!term.rows) term.rows = rows;
    term.operands[i] = operand->term;
  }
  *result = {shape, static_cast<int>(terms.size()), shape};
  terms.push_back(term);
  return "";
}

Value Binding::Map(Op op, const Value& a, const Value& b, const Shape& shape) {
  terms.push_back({op, {a.term, b.term, a.term}, nullptr, Format::kFloat32, {}, -1, terms[a.term].rows});
  return {shape, static_cast<int>(terms.size()) - 1, shape};
}

Value Binding::Reduce(Op op, Value input, const Shape& kept) {
  if (input.shape == kept) return input;
  if (Elements(input.shape) == 0) return {kept, InMemory({}, &kZero).term, kept};
  auto rows = std::find_if(reductions_.begin(), reductions_.end(), [&](const Reduction& known) {
    return known.whole == input.shape && known.kept == kept;
  });
  if (rows == reductions_.end()) rows = reductions_.insert(rows, {input.shape, kept});
  const Reduction* own = &*rows;
  if (terms[input.term].rows && terms[input.term].rows != own) Store(&input);
  const Value result = Map(op, input, input, kept);
  terms.back().rows = own;
  return result;
}

// Afterwards the value can be broadcast to `shape`.
void Binding::Widen(Value* value, const Shape& shape) {
  const Reduction* rows = terms[value->term].rows;
  if (rows && shape != rows->whole && shape != rows->kept) Store(value);
}

std::string Binding::ResolvePart(const Step& step, Value* result) {
  Value* whole = &values[step.operands[0]];
  const auto number = [&](int operand) {
    return *static_cast<const float*>(terms[values[operand].term].data);
  };
  const float index = number(step.operands[1]), count = number(step.operands[2]);
  if (!(index >= 0 && index + 1 <= count && count <= INT16_MAX)) return "There is no such part";
  const int64_t parts = count;
  if (whole->shape.empty() || whole->shape.back() % parts) {
    return "Number of ways to split should evenly divide the split dimension, but got " + Text(whole->shape) +
           " and " + std::to_string(parts);
  }
  if (!terms[whole->term].data || terms[whole->term].shape != whole->shape) Store(whole);
  Term part = terms[whole->term];
  part.pitch = std::max(part.pitch, part.shape.back());
  part.shape.back() /= parts;
  const int64_t skipped = Elements(part.shape) ? static_cast<int64_t>(index) * part.shape.back() : 0;
  part.data = static_cast<const char*>(part.data) + skipped * BytesOf(part.format);
  *result = {part.shape, static_cast<int>(terms.size()), part.shape};
  terms.push_back(part);
  return "";
}

std::string Binding::ResolveOneHot(const Value& like, const Value& labels, Value* result) {
  if (like.shape.size() != 2) return "logits must be 2-D, but got shape " + Text(like.shape);
  if (labels.shape != Shape{like.shape[0]}) {
    return "logits and labels must have the same first dimension, got logits shape " + Text(like.shape) +
           " and labels shape " + Text(labels.shape);
  }
  const int64_t rows = like.shape[0], classes = like.shape[1];
  if (classes == 0) return "Must have at least one class, but got logits shape " + Text(like.shape);
  // Each number stands for itself as the bits of a normal float, since above 2^24 floats skip integers.
  const auto coded = [](int64_t number) { return BitCast<float>(static_cast<uint32_t>(number + (1 << 23))); };
  float *chosen = allocate(rows), *all = allocate(classes), *next = chosen;
  for (int64_t label : Integers(labels)) {
    if (label < 0 || label >= classes) {
      return "Received a label value of " + std::to_string(label) +
             " which is outside the valid range of [0, " + std::to_string(classes) + ")";
    }
    *next++ = coded(label);
  }
  for (int64_t i = 0; i < classes; ++i) all[i] = coded(i);
  *result = Map(Op::kEqual, InMemory({rows, 1}, chosen), InMemory({classes}, all), like.shape);
  return "";
}

std::string Binding::ResolveTile(Value* input, const Value& given, Value* result) {
  const Shape multiples = Integers(given);
  if (given.shape.size() != 1 || multiples.size() != input->shape.size()) {
    return "Expected multiples argument to be a vector of length " + std::to_string(input->shape.size()) +
           " but got shape " + Text(given.shape);
  }
  bool broadcasts = true, valid = IsValid(multiples);
  Shape shape = input->shape;
  for (size_t axis = 0; axis < multiples.size(); ++axis) {
    valid &= !__builtin_mul_overflow(input->shape[axis], multiples[axis], &shape[axis]);
    broadcasts &= input->shape[axis] == 1 || multiples[axis] == 1;
  }
  if (!valid || !IsValid(shape)) return "Cannot tile " + Text(input->shape) + " by " + Text(multiples);
  if (broadcasts || Elements(shape) == 0) {
    Widen(input, shape);
    *result = {shape, input->term, shape};
    return "";
  }
  Store(input);
  const float* from = static_cast<const float*>(terms[input->term].data);
  float* tiled = allocate(Elements(shape));
  Repeat(input->shape, multiples, 0, &from, tiled);
  *result = InMemory(shape, tiled);
  return "";
}

Shape Binding::Integers(const Value& value) const {
  const Term& term = terms[value.term];
  const int64_t count = Elements(value.shape);
  const auto* narrow = static_cast<const int32_t*>(term.data);
  const auto* wide = static_cast<const int64_t*>(term.data);
  return term.format == Format::kInt32 ? Shape(narrow, narrow + count) : Shape(wide, wide + count);
}

Value Binding::InMemory(const Shape& shape, const void* data, Format format, int input) {
  terms.push_back({Op::kCopy, {}, data, format, shape, input});
  return {shape, static_cast<int>(terms.size()) - 1, shape};
}

void Binding::Store(Value* value) {
  float* data = allocate(Elements(value->shape));
  (*evaluate_)(*value, data);
  *value = InMemory(value->shape, data);
}

// Afterwards the value's term broadcasts to its shape.
void Binding::Settle(Value* value) {
  if (value->is_sum() && SumsRows(*value)) {
    Value total = Reduce(Op::kRowSum, {value->swept, value->term, value->swept}, value->kept);
    if (value->is_mean) {
      float* length = allocate(1);
      *length = Elements(value->swept) / Elements(value->kept);
      total = Map(Op::kDiv, total, InMemory({}, length), total.shape);
    }
    *value = {value->shape, total.term, total.swept};
  }
  if (!value->is_sum() && value->swept == value->shape) return;
  std::map<int, int> known;
  const bool may_reshape = !value->is_sum() && Elements(value->shape) > 0;
  const int term = may_reshape ? Reshaped(value->term, value->swept, value->shape, &known) : -1;
  if (term < 0) return Store(value);
  *value = {value->shape, term, value->shape};
}

// The same function of reshaped arrays, or -1. That works if each array spans all or none of the axes that
// come before those which the two shapes share at their ends.
int Binding::Reshaped(int index, const Shape& from, const Shape& to, std::map<int, int>* known) {
  if (known->count(index)) return (*known)[index];
  Term term = terms[index];
  if (term.rows) return -1;
  if (term.is_array()) {
    const size_t shared =
        std::mismatch(from.rbegin(), from.rend(), to.rbegin(), to.rend()).first - from.rbegin();
    Shape last(term.shape.end() - std::min(shared, term.shape.size()), term.shape.end());
    last.insert(last.begin(), shared - last.size(), 1);
    Shape first(to.begin(), to.end() - shared);
    const int64_t leading = Elements(term.shape) / Elements(last);
    if (term.pitch && !shared) return -1;
    if (leading == 1) return index;
    if (leading != Elements(first)) return -1;
    first.insert(first.end(), last.begin(), last.end());
    term.shape = first;
  } else {
    for (int& operand : term.operands) {
      if ((operand = Reshaped(operand, from, to, known)) < 0) return -1;
    }
  }
  terms.push_back(term);
  return (*known)[index] = terms.size() - 1;
}

}  // namespace fusion
}  // namespace castwise
