// The backward pass computes the probabilities again, so the forward pass keeps nothing for it.
#include "head.h"

#include <limits>

#include "matrices.h"

namespace castwise {
namespace attention {
namespace {

constexpr int64_t kBlock = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class Format>
CASTWISE_INLINE void Widen(const void* array, int64_t first, int64_t size, float* row) {
  const auto* bits = static_cast<const typename Format::Bits*>(array) + first;
  for (int64_t i = 0; i < size; ++i) row[i] = Format::Widen(bits[i]);
}

template <class Format>
CASTWISE_INLINE void Narrow(const float* row, int64_t first, int64_t size, void* array) {
  auto* bits = static_cast<typename Format::Bits*>(array) + first;
  for (int64_t i = 0; i < size; ++i) bits[i] = Format::Narrow(row[i]);
}

CASTWISE_INLINE void Load(Type type, Strided from, int64_t first, int64_t count, int64_t width, Matrix* to) {
  to->rows = Padded(count);
  for (int64_t row = 0; row < count; ++row) {
    const int64_t start = (first + row) * from.stride;
    if (type == Type::kBfloat16) Widen<Bfloat16>(from.data, start, width, (*to)[row]);
    if (type == Type::kHalf) Widen<Half>(from.data, start, width, (*to)[row]);
    if (type == Type::kFloat32) std::copy_n(static_cast<const float*>(from.data) + start, width, (*to)[row]);
  }
  std::fill((*to)[count], (*to)[to->rows], 0.0f);
}

CASTWISE_INLINE void StoreRow(const float* row, Type type, int64_t start, int64_t size, void* array) {
  if (type == Type::kBfloat16) Narrow<Bfloat16>(row, start, size, array);
  if (type == Type::kHalf) Narrow<Half>(row, start, size, array);
  if (type == Type::kFloat32) std::copy_n(row, size, static_cast<float*>(array) + start);
}

CASTWISE_INLINE void Store(const Matrix& from, Type type, int64_t first, int64_t count, int64_t width,
                           Strided to) {
  for (int64_t row = 0; row < count; ++row)
    StoreRow(from[row], type, (first + row) * to.stride, width, to.data);
}

template <class Element, class Rule>
CASTWISE_INLINE void Map(const void* side, bool spans, int64_t size, float* __restrict row, Rule rule) {
  const Element* elements = static_cast<const Element*>(side);
  if (spans) {
    for (int64_t i = 0; i < size; ++i) row[i] = rule(row[i], elements[i]);
  } else {
    const Element only = *elements;
    for (int64_t i = 0; i < size; ++i) row[i] = rule(row[i], only);
  }
}

// Each step rounds as the op that it stands for does in float32, so a mask of -1e9 swallows its scores here
// too.
CASTWISE_INLINE void RunSteps(const Head& head, const Queries& own, Phase phase, int64_t query, int64_t keys,
                              float* row) {
  for (const Step& step : *head.steps) {
    if (step.phase != phase) continue;
    const float fill = step.constant;
    const Side side =
        step.side < 0 ? Side{reinterpret_cast<const char*>(&fill), 0, false} : own.sides[step.side];
    const char* data = side.data + query * side.row_stride;
    const bool spans = side.spans_keys, kept = step.op == Op::kKeep;
    if (step.op == Op::kMul) {
      Map<float>(data, spans, keys, row, [](float x, float y) { return x * y; });
    } else if (step.op == Op::kDiv) {
      Map<float>(data, spans, keys, row, [](float x, float y) { return x / y; });
    } else if (step.op == Op::kAdd) {
      Map<float>(data, spans, keys, row, [](float x, float y) { return x + y; });
    } else if (step.op == Op::kSub) {
      Map<float>(data, spans, keys, row, [](float x, float y) { return x - y; });
    } else {
      Map<uint8_t>(data, spans, keys, row, [=](float x, uint8_t y) { return (y != 0) == kept ? x : fill; });
    }
  }
}

// Folds each of kPad lanes and then the lanes, which gives one order of terms for every instruction set.
template <class Term, class Fold>
CASTWISE_INLINE float Reduce(int64_t size, float start, Term term, Fold fold) {
  float lanes[kPad];
  std::fill_n(lanes, kPad, start);
  for (int64_t i = 0; i < size; i += kPad) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kPad; ++lane) lanes[lane] = fold(lanes[lane], term(i + lane));
  }
#pragma GCC unroll 4
  for (int half = kPad / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] = fold(lanes[lane], lanes[lane + half]);
  }
  return lanes[0];
}

template <class Term>
CASTWISE_INLINE float Sum(int64_t size, Term term) {
  return Reduce(size, 0, term, [](float x, float y) { return x + y; });
}

// How many of the first keys the steps leave a score for. The others get a constant, or are multiplied by 0.
CASTWISE_INLINE int64_t Unmasked(const Head& head, const Queries& own, int64_t query) {
  int64_t keys = head.keys;
  for (const Step& step : *head.steps) {
    if (step.phase != kScores || step.side < 0 || !own.sides[step.side].spans_keys) continue;
    const char* mask = own.sides[step.side].data + query * own.sides[step.side].row_stride;
    const auto trim = [&](auto is_hidden) {
      for (; keys >= kPad; keys -= kPad) {
        int hidden = 0;
        for (int i = 1; i <= kPad; ++i) hidden += is_hidden(keys - i);
        if (hidden < kPad) return;
      }
    };
    if (step.op == Op::kMul) trim([=](int64_t i) { return reinterpret_cast<const float*>(mask)[i] == 0; });
    if (step.op == Op::kKeep) trim([=](int64_t i) { return mask[i] == 0; });
    if (step.op == Op::kDrop) trim([=](int64_t i) { return mask[i] != 0; });
  }
  return keys;
}

// Whether the steps after the softmax leave a zero as it is.
bool KeepsZeros(const std::vector<Step>& steps) {
  return std::all_of(steps.begin(), steps.end(), [](const Step& step) {
    const bool is_factor = step.op == Op::kMul || step.op == Op::kDiv;
    return step.phase == kScores || is_factor || (step.op >= Op::kKeep && step.constant == 0);
  });
}

// Returns a multiple of kPad from which on the probabilities are 0.
CASTWISE_INLINE int64_t Softmax(int64_t keys, float* row) {
  int64_t size = Padded(keys);
  const auto element = [=](int64_t i) { return row[i]; };
  std::fill(row + keys, row + size, -kInfinity);
  const float largest = Reduce(size, -kInfinity, element, [](float x, float y) { return x > y ? x : y; });
  for (; size > kPad; size -= kPad) {
    int vanishing = 0;
    for (int i = 1; i <= kPad; ++i) vanishing += row[size - i] - largest <= -88;
    if (vanishing < kPad) break;
  }
  const float inverse = 1 / Sum(size, [=](int64_t i) {
                          return row[i] = fusion::Exponential(fusion::AtLeast(-88, row[i] - largest)).Value();
                        });
  if (inverse != inverse) size = Padded(keys);
  for (int64_t i = 0; i < size; ++i) row[i] *= inverse;
  std::fill(row + size, row + Padded(keys), 0.0f);
  return size;
}

// A NaN in a row spreads to its padding, where no mask takes it out again, and products sum over padding.
CASTWISE_INLINE void ClearPadding(int64_t count, int64_t keys, const Matrix& block) {
  for (int64_t row = 0; row < block.rows; ++row)
    std::fill(block[row] + (row < count ? std::min(keys, block.columns) : 0), block[row] + block.columns,
              0.0f);
}

CASTWISE_INLINE bool IsFinite(const Matrix& block) {
  int32_t largest = 0;
  for (int64_t row = 0; row < block.rows; ++row) {
    const float* numbers = block[row];
    for (int64_t i = 0, size = block.columns; i < size; ++i)
      largest = std::max(largest, BitCast<int32_t>(numbers[i]) & Float32::kMagnitude);
  }
  return largest < Float32::kInfinity;
}

// The keys or the values, as the right operand of products.
template <class Engine>
struct Packed {
  CASTWISE_INLINE Packed(Arena* arena, const Head& head, Strided array, int64_t width, bool sums_width,
                         bool sums_keys)
      : by_width(arena, sums_width * Padded(width) / Engine::kPerWord, Padded(head.keys)),
        by_key(arena, sums_keys * Padded(head.keys) / Engine::kPerWord, Padded(width)) {
    Matrix wide(arena, kBlock, Padded(width)), along(arena, kBlock, Padded(width) / Engine::kPerWord);
    for (int64_t first = 0; first < head.keys; first += kBlock) {
      Load(head.type, array, first, std::min(int64_t{kBlock}, head.keys - first), width, &wide);
      is_finite &= IsFinite(wide);
      if (sums_keys) PackAcross<Engine>(wide, &by_key, first);
      if (sums_width) PackAlong<Engine>(wide, &along), Transpose(along, &by_width, first);
    }
  }

  CASTWISE_INLINE Matrix First(int64_t keys) const {
    return by_key.Corner(keys / Engine::kPerWord, by_key.columns);
  }

  Matrix by_width, by_key;
  bool is_finite = true;
};

// A block of queries' rows, in float32 and as the left operand of products.
template <class Engine>
struct Rows {
  Rows(Arena* arena, int64_t size) : wide(arena, kBlock, Padded(size)), words_(arena, kBlock, Padded(size)) {}

  // Each holds until the next is asked for.
  CASTWISE_INLINE Left Along() {
    if (Engine::kPerWord == 1) return AsIs(wide);
    PackAlong<Engine>(wide, &words_);
    return AsIs(words_);
  }

  CASTWISE_INLINE const Matrix& Across() {
    if (Engine::kPerWord == 1) return wide;
    words_.rows = wide.rows / Engine::kPerWord;
    PackAcross<Engine>(wide, &words_, 0);
    return words_;
  }

  Matrix wide;

 private:
  Matrix words_;
};

template <class Engine>
CASTWISE_INLINE void Product(Left left, const Matrix& right, int64_t count, Matrix* result) {
  result->rows = Padded(count);
  Multiply<Engine>(left, right, false, *result);
}

// Gives `p` the probabilities of a block of queries. If it `skips`, it leaves out the last keys where they
// get none, as under a causal mask, and narrows `p` to the others. A product with 0 is 0 only for finite
// numbers.
template <class Engine>
CASTWISE_INLINE void Probabilities(const Head& head, const Queries& own, int64_t first, int64_t count,
                                   Rows<Engine>* q, const Packed<Engine>& k, bool skips, Matrix* p) {
  const int64_t all = Padded(head.keys);
  Load(head.type, own.q, first, count, head.width, &q->wide);
  skips = skips && IsFinite(q->wide);
  p->columns = skips ? 0 : all;
  for (int64_t row = count - 1; row >= 0 && p->columns < all; --row)
    p->columns = std::max(p->columns, Padded(Unmasked(head, own, first + row)));
  Product<Engine>(q->Along(), k.by_width, count, p);
  int64_t weighted = skips ? 0 : all;
  for (int64_t row = 0; row < count; ++row) {
    std::fill((*p)[row] + p->columns, (*p)[row] + all, 0.0f);
    RunSteps(head, own, kScores, first + row, head.keys, (*p)[row]);
    weighted = std::max(weighted, Softmax(head.keys, (*p)[row]));
  }
  p->columns = weighted;
}

template <class Engine>
CASTWISE_INLINE void Forward(const Head& head, Arena arena) {
  const Packed<Engine> k(&arena, head, head.k, head.width, true, false),
      v(&arena, head, head.v, head.value_width, false, true);
  Rows<Engine> q(&arena, head.width), p(&arena, head.keys);
  Matrix out(&arena, kBlock, Padded(head.value_width));
  const bool skips = k.is_finite && v.is_finite && KeepsZeros(*head.steps);
  for (const Queries& own : head.queries) {
    for (int64_t first = own.begin; first < own.end; first += kBlock) {
      const int64_t count = std::min(int64_t{kBlock}, own.end - first);
      Probabilities(head, own, first, count, &q, k, skips, &p.wide);
      const int64_t keys = std::min(head.keys, p.wide.columns);
      for (int64_t row = 0; row < count; ++row)
        RunSteps(head, own, kProbabilities, first + row, keys, p.wide[row]);
      ClearPadding(count, head.keys, p.wide);
      Product<Engine>(p.Along(), v.First(p.wide.columns), count, &out);
      Store(out, head.type, first, count, head.value_width, own.out);
    }
  }
}

template <class Engine>
CASTWISE_INLINE void Backward(const Head& head, Arena arena) {
  const Packed<Engine> k(&arena, head, head.k, head.width, true, true),
      v(&arena, head, head.v, head.value_width, true, false);
  Rows<Engine> q(&arena, head.width), dy(&arena, head.value_width), p(&arena, head.keys),
      ds(&arena, head.keys);
  Matrix dq(&arena, kBlock, Padded(head.width)), dk(&arena, Padded(head.keys), Padded(head.width)),
      dv(&arena, Padded(head.keys), Padded(head.value_width));
  std::fill(dk[0], dk[dk.rows], 0.0f), std::fill(dv[0], dv[dv.rows], 0.0f);
  const bool skips = k.is_finite && v.is_finite && KeepsZeros(*head.steps);
  for (const Queries& own : head.queries) {
    for (int64_t first = own.begin; first < own.end; first += kBlock) {
      const int64_t count = std::min(int64_t{kBlock}, own.end - first);
      Load(head.type, own.dy, first, count, head.value_width, &dy.wide);
      Probabilities(head, own, first, count, &q, k, skips && IsFinite(dy.wide), &p.wide);
      const int64_t size = ds.wide.columns = p.wide.columns, keys = std::min(head.keys, size);
      Product<Engine>(dy.Along(), v.by_width, count, &ds.wide);
      for (int64_t row = 0; row < count; ++row) {
        float* __restrict weights = p.wide[row], * __restrict gradient = ds.wide[row];
        RunSteps(head, own, kProbabilityGradient, first + row, keys, gradient);
        const float mean = Sum(size, [=](int64_t i) { return gradient[i] * weights[i]; });
        for (int64_t i = 0; i < size; ++i) gradient[i] = (gradient[i] - mean) * weights[i];
        RunSteps(head, own, kScoreGradient, first + row, keys, gradient);
        RunSteps(head, own, kProbabilities, first + row, keys, weights);
      }
      ClearPadding(count, head.keys, p.wide);
      ClearPadding(count, head.keys, ds.wide);
      Multiply<Engine>(Transposed(p.Across()), dy.Across(), true, dv.Corner(size, dv.columns));
      Multiply<Engine>(Transposed(ds.Across()), q.Across(), true, dk.Corner(size, dk.columns));
      Product<Engine>(ds.Along(), k.First(size), count, &dq);
      Store(dq, Type::kFloat32, first, count, head.width, {own.dq, head.width});
    }
  }
  Store(dk, Type::kFloat32, 0, head.keys, head.width, {head.dk, head.width});
  Store(dv, Type::kFloat32, 0, head.keys, head.value_width, {head.dv, head.value_width});
}

CASTWISE_INLINE void Total(const std::vector<float*>& terms, int64_t rows, int64_t width, Type type,
                           Strided out) {
  float* sums = terms[0];
  for (size_t term = 1; term < terms.size(); ++term) {
    const float* other = terms[term];
    for (int64_t i = 0; i < rows * width; ++i) sums[i] += other[i];
  }
  for (int64_t row = 0; row < rows; ++row)
    StoreRow(sums + row * width, type, row * out.stride, width, out.data);
}

#define CASTWISE_KERNELS(name, target, ...)                                                         \
  target __attribute__((flatten)) void name##Forward(const Head& head, Scratch* scratch) {          \
    Forward<__VA_ARGS__>(head, Arena(scratch));                                                     \
  }                                                                                                 \
  target __attribute__((flatten)) void name##Backward(const Head& head, Scratch* scratch) {         \
    Backward<__VA_ARGS__>(head, Arena(scratch));                                                    \
  }                                                                                                 \
  target void name##Total(const std::vector<float*>& terms, int64_t rows, int64_t width, Type type, \
                          Strided out) {                                                            \
    Total(terms, rows, width, type, out);                                                           \
  }                                                                                                 \
  const Kernels name = {name##Forward, name##Backward, name##Total};

CASTWISE_KERNELS(kPortable, , FloatEngine<4, 2>)
#ifdef __x86_64__
CASTWISE_KERNELS(kAvx2, CASTWISE_AVX2, FloatEngine<8, 2>)
CASTWISE_KERNELS(kAvx512, CASTWISE_AVX512, FloatEngine<16, 4>)
#endif
#ifdef CASTWISE_PAIRS
CASTWISE_KERNELS(kPairs, CASTWISE_PAIRS, PairEngine)
#endif

}  // namespace

const Kernels& BestKernels(Isa limit, Type type) {
  const Isa isa = std::min(limit, BestIsa());
#ifdef CASTWISE_PAIRS
  if (isa == Isa::kAvx512 && type == Type::kBfloat16 && HasBfloat16()) return kPairs;
#endif
#ifdef __x86_64__
  if (isa != Isa::kPortable) return isa == Isa::kAvx512 ? kAvx512 : kAvx2;
#endif
  return kPortable;
}

}  // namespace attention
}  // namespace castwise
