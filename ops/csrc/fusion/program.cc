#include "program.h"

#include <algorithm>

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

bool TakesIntegers(Op op) {
  return op == Op::kBroadcastTo || op == Op::kTile || op == Op::kReshape || op == Op::kOneHot ||
         (IsReduction(op) && op != Op::kBiasGradient);
}

enum class Kind { kNumbers, kIntegers, kVariable, kShape };

Kind KindOf(Format format) {
  return format == Format::kVariable ? Kind::kVariable
         : format >= Format::kInt32  ? Kind::kIntegers
                                     : Kind::kNumbers;
}

Kind Wanted(Op op, int operand) {
  if (operand == 0 && (op == Op::kRead || op == Op::kWrite)) return Kind::kVariable;
  return operand == 1 && TakesIntegers(op) ? Kind::kIntegers : Kind::kNumbers;
}

}  // namespace

std::string Program::Parse(const Listing& listing) {
  inputs = listing.input_formats.size();
  results = listing.results;
  result_formats = listing.result_formats;
  if (listing.origins.size() != listing.steps.size()) return "each step needs an origin";
  if (results.size() != result_formats.size()) return "each result needs a type";

  std::vector<Kind> kinds;
  for (Format format : listing.input_formats) kinds.push_back(KindOf(format));
  const auto is = [&](int value, Kind kind) {
    return value >= listing.factors && value < static_cast<int>(kinds.size()) && kinds[value] == kind;
  };
  size_t operands = 0, constants = 0;
  for (const std::string& name : listing.steps) {
    const Spelling* spelling = std::find_if(std::begin(kSpellings), std::end(kSpellings),
                                            [&](const Spelling& known) { return name == known.name; });
    if (spelling == std::end(kSpellings)) return "there is no step named " + name;
    Step next{static_cast<Op>(spelling - kSpellings), {}, 0, listing.origins[steps.size()]};
    for (int i = 0; i < spelling->operands; ++i) {
      const int value = operands < listing.operands.size() ? listing.operands[operands++] : -1;
      if (!is(value, Wanted(next.op, i))) return name + " cannot read value " + std::to_string(value);
      next.operands.push_back(value);
    }
    for (int i = 1; next.op == Op::kPart && i < 3; ++i) {
      const int step = next.operands[i] - inputs;
      if (step < 0 || steps[step].op != Op::kConstant) return "a Part needs two constants";
    }
    if (next.op == Op::kProduct && !listing.factors) return "this op has no Product";
    if (next.op == Op::kConstant) {
      if (constants == listing.constants.size()) return "a Constant has no value";
      next.constant = listing.constants[constants++];
    }
    steps.push_back(next);
    kinds.push_back(next.op == Op::kShape ? Kind::kShape : Kind::kNumbers);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const int value = results[i];
    const bool fits = result_formats[i] == Format::kInt32
                          ? is(value, Kind::kShape)
                          : is(value, Kind::kNumbers) && KindOf(result_formats[i]) == Kind::kNumbers;
    if (!fits) return "value " + std::to_string(value) + " cannot be result " + std::to_string(i);
  }
  return "";
}

}  // namespace fusion
}  // namespace castwise
