// Small matrix products with float32 sums.
//
// An engine multiplies 32-bit words. A word is one float, or two bfloat16 numbers that are neighbours along
// the axis that is summed.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "../fusion/functions.h"
#include "head.h"

#ifdef CASTWISE_PAIRS
#include <immintrin.h>
#endif

namespace castwise {
namespace attention {

// Both sizes of every matrix are padded with zeros to a multiple of this, so that no loop has a tail.
constexpr int kPad = 16;

CASTWISE_INLINE int64_t Padded(int64_t size) { return (size + kPad - 1) / kPad * kPad; }

// Hands out a thread's buffers in order.
class Arena {
 public:
  explicit Arena(Scratch* scratch) : scratch_(scratch) {}

  float* Take(int64_t size) {
    if (taken_ == scratch_->buffers.size()) scratch_->buffers.push_back(scratch_->allocate(size));
    return scratch_->buffers[taken_++];
  }

 private:
  Scratch* scratch_;
  size_t taken_ = 0;
};

// Holds floats or words. Its rows start on cache lines, and do not compete for the same ones.
class Matrix {
 public:
  Matrix(Arena* arena, int64_t rows, int64_t columns)
      : rows(rows), columns(columns), stride(Padded(columns) | kPad), first_(arena->Take(rows * stride)) {}

  float* operator[](int64_t row) const { return first_ + row * stride; }

  Matrix Corner(int64_t height, int64_t width) const {
    Matrix corner = *this;
    corner.rows = height, corner.columns = width;
    return corner;
  }

  // A block at the end may use fewer rows than there is memory for.
  int64_t rows, columns;
  const int64_t stride;

 private:
  float* const first_;
};

template <int kWidth, int kVectors>
struct FloatEngine {
  static constexpr int kPerWord = 1, kLanes = kWidth, kAcross = kVectors;
  typedef float Vector __attribute__((vector_size(4 * kWidth), may_alias));

  static inline void MultiplyAdd(const float* word, const Vector& words, Vector* sums) {
    *sums += *word * words;
  }
  static inline void Along(const float* row, float* words) { std::memcpy(words, row, kPad * sizeof(float)); }
  static inline void Across(const float* row, const float*, float* words) { Along(row, words); }
};

#ifdef CASTWISE_PAIRS
struct PairEngine {
  static constexpr int kPerWord = 2, kLanes = 16, kAcross = 4;
  typedef float Vector __attribute__((vector_size(64), may_alias));

  CASTWISE_PAIRS static inline void MultiplyAdd(const float* word, const Vector& words, Vector* sums) {
    *sums = _mm512_dpbf16_ps(*sums, (__m512bh)_mm512_set1_ps(*word), (__m512bh)words);
  }

  CASTWISE_PAIRS static inline void Along(const float* row, float* words) {
    _mm256_store_ps(words, (__m256)_mm512_cvtneps_pbh(_mm512_load_ps(row)));
  }

  CASTWISE_PAIRS static inline void Across(const float* upper, const float* lower, float* words) {
    const __m512i both = (__m512i)_mm512_cvtne2ps_pbh(_mm512_load_ps(lower), _mm512_load_ps(upper));
    const __m512i lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    // Word i takes the numbers i and i + 16.
    const __m512i low_and_high = _mm512_or_si512(lanes, _mm512_slli_epi32(lanes, 16));
    const __m512i order = _mm512_add_epi32(low_and_high, _mm512_set1_epi32(16 << 16));
    _mm512_store_si512(words, _mm512_permutexvar_epi16(order, both));
  }
};
#endif

// Makes words of the neighbours in each row, for a product that sums along rows.
template <class Engine>
CASTWISE_INLINE void PackAlong(const Matrix& from, Matrix* to) {
  to->rows = from.rows;
  for (int64_t row = 0, columns = from.columns; row < from.rows; ++row) {
    float *numbers = from[row], *words = (*to)[row];
    for (int64_t i = 0; i < columns; i += kPad, words += kPad / Engine::kPerWord)
      Engine::Along(numbers + i, words);
  }
}

// Makes words of the neighbours in each column. `first` says which row of a larger matrix `from` begins with.
template <class Engine>
CASTWISE_INLINE void PackAcross(const Matrix& from, Matrix* to, int64_t first) {
  for (int64_t row = 0, columns = from.columns; row < from.rows; row += Engine::kPerWord) {
    float *upper = from[row], *lower = from[row + 1], *words = (*to)[(first + row) / Engine::kPerWord];
    for (int64_t i = 0; i < columns; i += kPad) Engine::Across(upper + i, lower + i, words + i);
  }
}

CASTWISE_INLINE void Transpose(const Matrix& from, Matrix* to, int64_t first) {
  for (int64_t column = 0; column < from.columns; ++column) {
    for (int64_t row = 0; row < from.rows; ++row) (*to)[column][first + row] = from[row][column];
  }
}

// The left operand of a product, which is read word by word, and so may as well be transposed.
struct Left {
  const float* data;
  int64_t row_stride, term_stride;
};

CASTWISE_INLINE Left AsIs(const Matrix& words) { return {words[0], words.stride, 1}; }
CASTWISE_INLINE Left Transposed(const Matrix& words) { return {words[0], 1, words.stride}; }

constexpr int kTileRows = 4;

// The sums of a tile stay in registers.
template <class Engine, int kVectors>
CASTWISE_INLINE void MultiplyPanel(Left left, const float* right, int64_t right_stride, int64_t terms,
                                   bool adds, int64_t column, const Matrix& sums) {
  using Vector = typename Engine::Vector;
  float* const corner = sums[0] + column;
  for (int64_t row = 0, rows = sums.rows, stride = sums.stride; row < rows; row += kTileRows) {
    Vector tile[kTileRows][kVectors];
    const auto stored = [&](int i) { return reinterpret_cast<Vector*>(corner + (row + i) * stride); };
#pragma GCC unroll 4
    for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) tile[i][j] = adds ? stored(i)[j] : Vector{};
    }
    const float* words = left.data + row * left.row_stride;
    for (int64_t term = 0; term < terms; ++term, words += left.term_stride) {
      const Vector* others = reinterpret_cast<const Vector*>(right + term * right_stride + column);
#pragma GCC unroll 4
      for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j)
          Engine::MultiplyAdd(words + i * left.row_stride, others[j], &tile[i][j]);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) stored(i)[j] = tile[i][j];
    }
  }
}

// Sets `sums` to the product, or with `adds` adds that to them.
template <class Engine>
CASTWISE_INLINE void Multiply(Left left, const Matrix& right, bool adds, const Matrix& sums) {
  // A panel of this many terms fits in the first cache.
  constexpr int64_t kTerms = 64, kPanel = Engine::kAcross * Engine::kLanes;
  for (int64_t first = 0; first < right.rows; first += kTerms, adds = true) {
    const int64_t terms = std::min(int64_t{kTerms}, right.rows - first);
    const Left part{left.data + first * left.term_stride, left.row_stride, left.term_stride};
    int64_t column = 0;
    for (; column + kPanel <= sums.columns; column += kPanel) {
      MultiplyPanel<Engine, Engine::kAcross>(part, right[first], right.stride, terms, adds, column, sums);
    }
    for (; column + 2 * Engine::kLanes <= sums.columns; column += 2 * Engine::kLanes) {
      MultiplyPanel<Engine, 2>(part, right[first], right.stride, terms, adds, column, sums);
    }
    if (column < sums.columns)
      MultiplyPanel<Engine, 1>(part, right[first], right.stride, terms, adds, column, sums);
  }
}

}  // namespace attention
}  // namespace castwise
