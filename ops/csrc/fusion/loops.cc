#include "loops.h"

#include <algorithm>

#include "functions.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

// Two arrays are either the same or apart. The compiler's own overlap test would reject the first case.
#ifdef __clang__
#define CASTWISE_INDEPENDENT _Pragma("clang loop vectorize(assume_safety) unroll(disable)")
#else
#define CASTWISE_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace castwise {
namespace fusion {
namespace {

struct Bool {
  using Bits = uint8_t;
  static CASTWISE_INLINE float Widen(Bits bits) { return bits; }
  static CASTWISE_INLINE Bits Narrow(float value) { return value != 0; }
};

// Rounds in 32-bit lanes, which takes fewer instructions.
struct WideBfloat16 : Bfloat16 {
  static CASTWISE_INLINE Bits Narrow(float value) { return BitCast<uint32_t>(RoundBfloat16(value)) >> 16; }
};

CASTWISE_INLINE void Map(Op op, Operand first, Operand second, Operand third, float* out, int size) {
#define CASTWISE_LOOP(name, operands, expression)                                              \
  case Op::k##name:                                                                            \
    for (const float* end = out + size; out < end; out += kLanes) {                            \
      CASTWISE_INDEPENDENT                                                                     \
      for (int i = 0; i < kLanes; ++i) {                                                       \
        const float a = first.data[i];                                                         \
        const float b = operands > 1 ? second.data[i] : 0;                                     \
        const float c = operands > 2 ? third.data[i] : 0;                                      \
        out[i] = expression;                                                                   \
      }                                                                                        \
      first.data += first.advance, second.data += second.advance, third.data += third.advance; \
    }                                                                                          \
    return;
  switch (op) {
    CASTWISE_MAPS(CASTWISE_LOOP)
    default:
      __builtin_unreachable();
  }
#undef CASTWISE_LOOP
}

template <class Stored>
CASTWISE_INLINE void LoadAs(const void* array, const Rows& rows, float* __restrict tile) {
  const int length = rows.length;
  for (int r = 0; r < rows.count; ++r, tile += length) {
    const auto* row = static_cast<const typename Stored::Bits*>(array) + rows.offsets[r];
    if (rows.spanned) {
      for (int i = 0; i < length; ++i) tile[i] = Stored::Widen(row[i]);
    } else {
      const float value = Stored::Widen(*row);
      for (int i = 0; i < length; ++i) tile[i] = value;
    }
  }
}

CASTWISE_INLINE void Load(Format format, const void* array, const Rows& rows, float* tile) {
  if (format == Format::kFloat32) return LoadAs<Float32>(array, rows, tile);
  if (format == Format::kBfloat16) return LoadAs<WideBfloat16>(array, rows, tile);
  if (format == Format::kHalf) return LoadAs<Half>(array, rows, tile);
  LoadAs<Bool>(array, rows, tile);
}

template <class Stored>
CASTWISE_INLINE void StoreAs(const float* tile, void* array, int size) {
  auto* out = static_cast<typename Stored::Bits*>(array);
  CASTWISE_INDEPENDENT
  for (int i = 0; i < size; ++i) out[i] = Stored::Narrow(tile[i]);
}

CASTWISE_INLINE void Store(Format format, const float* tile, void* array, int size) {
  if (format == Format::kFloat32) return StoreAs<Float32>(tile, array, size);
  if (format == Format::kBfloat16) return StoreAs<WideBfloat16>(tile, array, size);
  if (format == Format::kHalf) return StoreAs<Half>(tile, array, size);
  StoreAs<Bool>(tile, array, size);
}

// The order of the additions is spelled out, so that it is the same on every instruction set.
CASTWISE_INLINE float Total(const float* row, int length) {
  typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
  const Eight* next = reinterpret_cast<const Eight*>(row);
  float total = 0;
  if (length >= 8) {
    Eight even = {}, odd = {};
    for (int i = 0; i < length / 16; ++i, next += 2) even += next[0], odd += next[1];
    if (length & 8) even += *next;
    even += odd;
    total = ((even[0] + even[4]) + (even[2] + even[6])) + ((even[1] + even[5]) + (even[3] + even[7]));
  }
  for (int i = length / 8 * 8; i < length; ++i) total += row[i];
  return total;
}

CASTWISE_INLINE void AddTo(const float* tile, const Rows& rows, float* sums) {
  const int length = rows.length;
  for (int r = 0; r < rows.count; ++r, tile += length) {
    float* __restrict row = sums + rows.offsets[r];
    if (rows.spanned) {
      for (int i = 0; i < length; ++i) row[i] += tile[i];
    } else {
      *row += Total(tile, length);
    }
  }
}

// As in TensorFlow's softmax, it may overlook a NaN, which then spreads through the sum.
CASTWISE_INLINE float Largest(const float* row, int length) {
  typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
  const Eight* next = reinterpret_cast<const Eight*>(row);
  Eight even = Eight{} - INFINITY, odd = even;
  for (int i = 0; i < length / 16; ++i, next += 2)
    even = even > next[0] ? even : next[0], odd = odd > next[1] ? odd : next[1];
  float largest = -INFINITY;
  for (int i = 0; i < 8; ++i) largest = std::max(largest, std::max(even[i], odd[i]));
  for (int i = length / 16 * 16; i < length; ++i) largest = std::max(largest, row[i]);
  return largest;
}

CASTWISE_INLINE void Reduce(Op op, const float* tile, int rows, int length, float* out, int width) {
  // Long rows go in pieces, which loses fewer of their small terms.
  constexpr int kPiece = 1024;
  for (int r = 0; r < rows; ++r, tile += length, out += width) {
    float result = op == Op::kRowMax ? Largest(tile, length) : 0;
    for (int i = 0; op == Op::kRowSum && i < length; i += kPiece)
      result += Total(tile + i, length - i < kPiece ? length - i : kPiece);
    for (int i = 0; i < width; ++i) out[i] = result;
  }
}

#ifdef __x86_64__
// Compilers do not recognise the float16 conversions, so these name the F16C instructions.

CASTWISE_AVX2 void MapAvx2(Op op, Operand a, Operand b, Operand c, float* out, int size) {
  if (op != Op::kRoundHalf) return Map(op, a, b, c, out, size);
  for (const float* end = out + size; out < end; out += kLanes, a.data += a.advance) {
    for (int i = 0; i < kLanes; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(a.data + i), _MM_FROUND_TO_NEAREST_INT);
      _mm256_storeu_ps(out + i, _mm256_cvtph_ps(halves));
    }
  }
}

CASTWISE_AVX2 void LoadAvx2(Format format, const void* array, const Rows& rows, float* tile) {
  if (format != Format::kHalf || !rows.spanned) return Load(format, array, rows, tile);
  for (int r = 0; r < rows.count; ++r, tile += rows.length) {
    const auto* row = static_cast<const uint16_t*>(array) + rows.offsets[r];
    int i = 0;
    for (; i + 8 <= rows.length; i += 8) {
      _mm256_storeu_ps(tile + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(row + i))));
    }
    for (; i < rows.length; ++i) tile[i] = _cvtsh_ss(row[i]);
  }
}

CASTWISE_AVX2 void StoreAvx2(Format format, const float* tile, void* array, int size) {
  if (format != Format::kHalf) return Store(format, tile, array, size);
  auto* out = static_cast<uint16_t*>(array);
  int i = 0;
  for (; i + 8 <= size; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(tile + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i), halves);
  }
  for (; i < size; ++i) out[i] = _cvtss_sh(tile[i], _MM_FROUND_TO_NEAREST_INT);
}

CASTWISE_AVX2 void AddToAvx2(const float* tile, const Rows& rows, float* sums) { AddTo(tile, rows, sums); }

CASTWISE_AVX2 void ReduceAvx2(Op op, const float* tile, int rows, int length, float* out, int width) {
  Reduce(op, tile, rows, length, out, width);
}

// Only bfloat16 has fast matrix kernels on these CPUs, so float16 keeps the narrower loops.

CASTWISE_AVX512 void MapAvx512(Op op, Operand a, Operand b, Operand c, float* out, int size) {
  op == Op::kRoundHalf ? MapAvx2(op, a, b, c, out, size) : Map(op, a, b, c, out, size);
}

CASTWISE_AVX512 void LoadAvx512(Format format, const void* array, const Rows& rows, float* tile) {
  format == Format::kHalf ? LoadAvx2(format, array, rows, tile) : Load(format, array, rows, tile);
}

CASTWISE_AVX512 void StoreAvx512(Format format, const float* tile, void* array, int size) {
  format == Format::kHalf ? StoreAvx2(format, tile, array, size) : Store(format, tile, array, size);
}

CASTWISE_AVX512 void AddToAvx512(const float* tile, const Rows& rows, float* sums) {
  AddTo(tile, rows, sums);
}
#endif

}  // namespace

const Loops& BestLoops(Isa limit) {
#ifdef __x86_64__
  static const Loops avx512 = {MapAvx512, LoadAvx512, StoreAvx512, AddToAvx512, ReduceAvx2};
  static const Loops avx2 = {MapAvx2, LoadAvx2, StoreAvx2, AddToAvx2, ReduceAvx2};
  const Isa isa = std::min(limit, BestIsa());
  if (isa != Isa::kPortable) return isa == Isa::kAvx512 ? avx512 : avx2;
#endif
  static const Loops portable = {Map, Load, Store, AddTo, Reduce};
  return portable;
}

}  // namespace fusion
}  // namespace castwise
