#include "engine.h"

#include <algorithm>

#include "../elements.h"

#ifdef CASTWISE_PAIRS
#include <immintrin.h>
#endif

namespace castwise {
namespace gemm {
namespace {

CASTWISE_INLINE float Low(uint32_t word) { return BitCast<float>(word << 16); }
CASTWISE_INLINE float High(uint32_t word) { return BitCast<float>(word & 0xffff0000); }

CASTWISE_INLINE void Multiply(const Tile& tile) {
  for (int64_t row = 0; row < tile.rows; ++row) {
    float sums[kPanel] = {}, *stored = tile.sums + row * tile.sums_stride;
    if (tile.adds) std::copy_n(stored, tile.columns, sums);
    const uint32_t* others = tile.panel;
    for (int64_t part = 0; part < tile.parts; ++part) {
      const uint32_t* words = tile.Left(row, part);
      for (int64_t term = 0; term < tile.terms; ++term, others += kPanel) {
        const uint32_t word = words[term];
        for (int i = 0; i < kPanel; ++i) sums[i] += Low(word) * Low(others[i]) + High(word) * High(others[i]);
      }
    }
    std::copy_n(sums, tile.columns, stored);
  }
}

CASTWISE_INLINE void Narrow(const float* from, uint16_t* to, int64_t size) {
  for (int64_t i = 0; i < size; ++i) to[i] = Bfloat16::Narrow(from[i]);
}

CASTWISE_INLINE void Interleave(const uint16_t* upper, const uint16_t* lower, uint32_t* __restrict words,
                                int64_t size) {
  for (int64_t i = 0; i < size; ++i) words[i] = upper[i] | static_cast<uint32_t>(lower[i]) << 16;
}

void Transpose(const uint32_t* from, int64_t rows, int64_t columns, uint32_t* to, int64_t to_stride) {
  for (int64_t column = 0; column < columns; ++column) {
    for (int64_t row = 0; row < rows; ++row) to[column * to_stride + row] = from[row * columns + column];
  }
}

#ifdef __x86_64__
CASTWISE_AVX2 void MultiplyAvx2(const Tile& tile) { Multiply(tile); }
#endif

#ifdef CASTWISE_PAIRS
// Their sums, and a term of the panel, fill the registers.
constexpr int kRows = 6;

// Meanwhile it asks for `step` bytes from `ahead` on for each term.
template <int kHeight, int kVectors>
CASTWISE_PAIRS void MultiplyRows(const Tile& tile, int64_t first, const char* ahead, int64_t step) {
  const __mmask16 last = 0xffff >> (kVectors * 16 - tile.columns);
  float* const corner = tile.sums + first * tile.sums_stride;
  const int64_t terms = tile.terms, sums_stride = tile.sums_stride;
  __m512 sums[kHeight][kVectors];
#pragma GCC unroll 8
  for (int i = 0; i < kHeight; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) sums[i][j] = _mm512_setzero_ps();
  }
  const uint32_t* panel = tile.panel;
  for (int64_t part = 0; part < tile.parts; ++part) {
    const uint32_t* words[kHeight];
#pragma GCC unroll 8
    for (int i = 0; i < kHeight; ++i) words[i] = tile.Left(first + i, part);
    for (int64_t term = 0; term < terms; ++term, panel += kPanel, ahead += step) {
      __m512i others[kVectors];
      __builtin_prefetch(ahead, /*write=*/0, /*locality=*/2);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) others[j] = _mm512_loadu_si512(panel + 16 * j);
#pragma GCC unroll 8
      for (int i = 0; i < kHeight; ++i) {
        const __m512i word = _mm512_set1_epi32(words[i][term]);
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j)
          sums[i][j] = _mm512_dpbf16_ps(sums[i][j], (__m512bh)word, (__m512bh)others[j]);
      }
    }
  }
  const bool adds = tile.adds;
#pragma GCC unroll 8
  for (int i = 0; i < kHeight; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      float* stored = corner + i * sums_stride + 16 * j;
      const __mmask16 mask = j + 1 < kVectors ? 0xffff : last;
      if (adds) sums[i][j] = _mm512_add_ps(sums[i][j], _mm512_maskz_loadu_ps(mask, stored));
      _mm512_mask_storeu_ps(stored, mask, sums[i][j]);
    }
  }
}

template <int kVectors>
CASTWISE_PAIRS void MultiplyColumns(const Tile& tile) {
  static constexpr decltype(&MultiplyRows<1, 1>) kByHeight[kRows] = {
      MultiplyRows<1, kVectors>, MultiplyRows<2, kVectors>, MultiplyRows<3, kVectors>,
      MultiplyRows<4, kVectors>, MultiplyRows<5, kVectors>, MultiplyRows<6, kVectors>};
  // Weights come from memory. Each pass over this panel fetches its share of the next, so that none waits.
  const int64_t passes = (tile.rows + kRows - 1) / kRows;
  const int64_t step = std::min<int64_t>(64, (kPanel * sizeof(uint32_t) + passes - 1) / passes);
  const char* ahead = reinterpret_cast<const char*>(tile.next);
  for (int64_t pass = 0, row = 0; pass < passes; ++pass, ahead += step * tile.parts * tile.terms) {
    // Even heights, since a pass of one or two rows would wait for its own sums.
    const int64_t height = (tile.rows - row) / (passes - pass);
    kByHeight[height - 1](tile, row, ahead, step);
    row += height;
  }
}

void MultiplyPairs(const Tile& tile) {
  static constexpr decltype(&MultiplyPairs) kByWidth[] = {MultiplyColumns<1>, MultiplyColumns<2>,
                                                          MultiplyColumns<3>, MultiplyColumns<4>};
  kByWidth[(tile.columns - 1) / 16](tile);
}

CASTWISE_PAIRS void NarrowPairs(const float* from, uint16_t* to, int64_t size) {
  for (int64_t i = 0; i < size; i += 16) {
    const __mmask16 mask = size - i < 16 ? (1 << (size - i)) - 1 : 0xffff;
    _mm256_mask_storeu_epi16(to + i, mask,
                             (__m256i)_mm512_cvtneps_pbh(_mm512_maskz_loadu_ps(mask, from + i)));
  }
}

CASTWISE_PAIRS void InterleavePairs(const uint16_t* upper, const uint16_t* lower, uint32_t* words,
                                    int64_t size) {
  for (int64_t i = 0; i < size; i += 16) {
    const __mmask16 mask = size - i < 16 ? (1 << (size - i)) - 1 : 0xffff;
    const __m512i low = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, upper + i));
    const __m512i high = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, lower + i));
    _mm512_mask_storeu_epi32(words + i, mask, _mm512_or_si512(low, _mm512_slli_epi32(high, 16)));
  }
}

// Four perfect shuffles of sixteen rows transpose them.
CASTWISE_PAIRS void TransposePairs(const uint32_t* from, int64_t rows, int64_t columns, uint32_t* to,
                                   int64_t to_stride) {
  const __m512i low = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  for (int64_t row = 0; row < rows; row += 16) {
    for (int64_t column = 0; column < columns; column += 16) {
      __m512i lines[5][16];
#pragma GCC unroll 16
      for (int i = 0; i < 16; ++i) lines[0][i] = _mm512_loadu_si512(from + (row + i) * columns + column);
#pragma GCC unroll 4
      for (int round = 0; round < 4; ++round) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) {
          lines[round + 1][2 * i] = _mm512_permutex2var_epi32(lines[round][i], low, lines[round][i + 8]);
          lines[round + 1][2 * i + 1] = _mm512_permutex2var_epi32(lines[round][i], high, lines[round][i + 8]);
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < 16; ++i) _mm512_storeu_si512(to + (column + i) * to_stride + row, lines[4][i]);
    }
  }
}
#endif

}  // namespace

const Engine& OwnEngine(Isa limit) {
  const Isa isa = std::min(limit, BestIsa());
#ifdef CASTWISE_PAIRS
  static const Engine pairs = {MultiplyPairs, NarrowPairs, InterleavePairs, TransposePairs};
  if (isa == Isa::kAvx512 && HasBfloat16()) return pairs;
#endif
#ifdef __x86_64__
  static const Engine avx2 = {MultiplyAvx2, Narrow, Interleave, Transpose};
  if (isa != Isa::kPortable) return avx2;
#endif
  static const Engine portable = {Multiply, Narrow, Interleave, Transpose};
  return portable;
}

}  // namespace gemm
}  // namespace castwise
