#include "program.h"

#include <algorithm>
#include <cstring>

namespace castwise {
namespace fusion {
namespace {

struct Spelling {
  const char* name;
  int operands;
};

#define CASTWISE_SPELLING(name, operands, ...) {#name, operands},
constexpr Spelling kSpellings[] = {CASTWISE_MAPS(CASTWISE_SPELLING) CASTWISE_OTHER_STEPS(CASTWISE_SPELLING)};
#undef CASTWISE_SPELLING

// TensorFlow's own limit on a shape.
constexpr size_t kMaxRank = 254;

bool TakesIntegers(Op op) {
  return op == Op::kBroadcastTo || op == Op::kTile || (IsReduction(op) && op != Op::kBiasGradient);
}

std::string Text(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ",") + std::to_string(size);
  return "[" + text + "]";
}

std::string Incompatible(const Shape& a, const Shape& b) {
  return "Incompatible shapes: " + Text(a) + " vs. " + Text(b);
}

Shape Integers(const Value& value) {
  const int64_t count = Elements(value.shape);
  const auto* narrow = static_cast<const int32_t*>(value.data);
  const auto* wide = static_cast<const int64_t*>(value.data);
  return value.format == Format::kInt32 ? Shape(narrow, narrow + count) : Shape(wide, wide + count);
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

// Writes `input` from `axis` on, repeated, and returns the end of what it wrote.
char* Repeat(const Value& input, const Shape& multiples, size_t axis, const char** from, char* to) {
  char* end = to;
  if (axis + 1 == multiples.size()) {
    const int64_t bytes = input.shape[axis] * BytesOf(input.format);
    end = std::copy_n(*from, bytes, to);
    *from += bytes;
  } else {
    for (int64_t i = 0; i < input.shape[axis]; ++i) end = Repeat(input, multiples, axis + 1, from, end);
  }
  const int64_t once = end - to;
  for (int64_t i = 1; i < multiples[axis]; ++i) end = std::copy_n(to, once, end);
  return end;
}

std::string ResolveTile(const Value& input, const Value& given, Binding* binding, Value* result) {
  const Shape multiples = Integers(given);
  if (given.shape.size() != 1 || multiples.size() != input.shape.size()) {
    return "Expected multiples argument to be a vector of length " + std::to_string(input.shape.size()) +
           " but got shape " + Text(given.shape);
  }
  bool broadcasts = true, valid = IsValid(multiples);
  result->shape = input.shape;
  for (size_t axis = 0; axis < multiples.size(); ++axis) {
    valid &= !__builtin_mul_overflow(input.shape[axis], multiples[axis], &result->shape[axis]);
    broadcasts &= input.shape[axis] == 1 || multiples[axis] == 1;
  }
  if (!valid || !IsValid(result->shape)) return "Cannot tile " + Text(input.shape) + " by " + Text(multiples);
  if (broadcasts || Elements(result->shape) == 0) {
    result->source = input.source;
    return "";
  }
  binding->tiled.emplace_back(Elements(result->shape) * BytesOf(input.format));
  const char* from = static_cast<const char*>(input.data);
  Repeat(input, multiples, 0, &from, binding->tiled.back().data());
  result->data = binding->tiled.back().data();
  result->format = input.format;
  return "";
}

std::string ResolveReduction(const Shape& shape, const Shape& axes, bool keep_dims, Value* result) {
  const int64_t rank = shape.size();
  std::vector<char> summed(rank);
  for (int64_t axis : axes) {
    if (axis < -rank || axis >= rank) {
      return "Invalid reduction dimension (" + std::to_string(axis) + " for input with " +
             std::to_string(rank) + " dimension(s)";
    }
    summed[(axis + rank) % rank] = true;
  }
  for (int64_t axis = 0; axis < rank; ++axis) {
    result->kept.push_back(summed[axis] ? 1 : shape[axis]);
    if (keep_dims || !summed[axis]) result->shape.push_back(result->kept.back());
  }
  return "";
}

std::string ResolveStep(const Step& step, Binding* binding, Value* result) {
  if (step.op == Op::kConstant) {
    result->data = &step.constant;
    return "";
  }
  const Value& a = binding->values[step.operands.front()];
  const Value& b = binding->values[step.operands.back()];
  const auto forward = [&](const Shape& shape) {
    result->shape = shape;
    result->source = a.source;
    return "";
  };
  switch (step.op) {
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
      return ResolveTile(a, b, binding, result);
    case Op::kShape:
      if (std::any_of(a.shape.begin(), a.shape.end(), [](int64_t size) { return size > INT32_MAX; })) {
        return "The shape " + Text(a.shape) + " does not fit in int32";
      }
      result->shape = {static_cast<int64_t>(a.shape.size())};
      return "";
    case Op::kSum:
    case Op::kMean:
      return ResolveReduction(a.shape, Integers(b), false, result);
    case Op::kSumKeepDims:
    case Op::kMeanKeepDims:
      return ResolveReduction(a.shape, Integers(b), true, result);
    case Op::kBiasGradient:
      if (a.shape.size() < 2) return "Input tensor must be at least 2D: " + Text(a.shape);
      result->shape = {a.shape.back()};
      result->kept.assign(a.shape.size(), 1);
      result->kept.back() = a.shape.back();
      return "";
    default:
      result->shape = a.shape;
      for (size_t i = 1; i < step.operands.size(); ++i) {
        const Shape& other = binding->values[step.operands[i]].shape;
        if (!Broadcast(other, &result->shape)) return Incompatible(a.shape, other);
      }
      return IsValid(result->shape) ? "" : "The shape " + Text(result->shape) + " is too large";
  }
}

}  // namespace

std::string Program::Parse(const Listing& listing) {
  inputs = listing.input_formats.size();
  results = listing.results;
  result_formats = listing.result_formats;
  if (listing.origins.size() != listing.steps.size()) return "each step needs an origin";
  if (results.size() != result_formats.size()) return "each result needs a type";

  const auto exists = [&](int value) {
    return value >= 0 && value < inputs + static_cast<int>(steps.size());
  };
  const auto is_integer = [&](int value) {
    return value < inputs && listing.input_formats[value] >= Format::kInt32;
  };
  const auto is_final = [&](int value) { return value >= inputs && step(value).op >= Op::kShape; };
  size_t operands = 0, constants = 0;
  for (const std::string& name : listing.steps) {
    const Spelling* spelling = std::find_if(std::begin(kSpellings), std::end(kSpellings),
                                            [&](const Spelling& known) { return name == known.name; });
    if (spelling == std::end(kSpellings)) return "there is no step named " + name;
    Step next{static_cast<Op>(spelling - kSpellings), {}, 0, listing.origins[steps.size()]};
    for (int i = 0; i < spelling->operands; ++i) {
      const int value = operands < listing.operands.size() ? listing.operands[operands++] : -1;
      if (!exists(value) || is_final(value) || is_integer(value) != (i == 1 && TakesIntegers(next.op)) ||
          (next.op == Op::kTile && value >= inputs)) {
        return name + " cannot read value " + std::to_string(value);
      }
      next.operands.push_back(value);
    }
    if (next.op == Op::kConstant) {
      if (constants == listing.constants.size()) return "a Constant has no value";
      next.constant = listing.constants[constants++];
    }
    steps.push_back(next);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const int value = results[i];
    const bool fits = exists(value) && !is_integer(value) &&
                      (is_final(value) ? result_formats[i] ==
                                             (IsReduction(step(value).op) ? Format::kFloat32 : Format::kInt32)
                                       : result_formats[i] < Format::kInt32);
    if (!fits) return "value " + std::to_string(value) + " cannot be result " + std::to_string(i);
  }
  return "";
}

std::string Binding::Resolve(const Program& program) {
  values.reserve(program.inputs + program.steps.size());
  for (const Step& step : program.steps) {
    Value result;
    result.source = values.size();
    const std::string error = ResolveStep(step, this, &result);
    if (!error.empty()) return error + " (in node '" + step.origin + "', which castwise fused)";
    values.push_back(std::move(result));
  }
  return "";
}

}  // namespace fusion
}  // namespace castwise
