// Float32 functions without branches or calls, so that a loop over them vectorises.
//
// The polynomials are minimax fits of the relative error. Each function is within a few units in the last
// place, and passes NaN on.
#pragma once

#include "../elements.h"

namespace castwise {
namespace fusion {

CASTWISE_INLINE bool IsNan(float x) { return x != x; }

CASTWISE_INLINE float Polynomial(float, float last) { return last; }

template <class... Higher>
CASTWISE_INLINE float Polynomial(float x, float lowest, Higher... higher) {
  return lowest + x * Polynomial(x, higher...);
}

// Does not pass through 16-bit lanes, as Bfloat16::Narrow and Widen would.
CASTWISE_INLINE float RoundBfloat16(float x) {
  const uint32_t bits = BitCast<uint32_t>(x);
  return BitCast<float>((IsNan(x) ? bits | 0x400000 : bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000);
}

// e^(x + correction), for a correction far below 1.
CASTWISE_INLINE float Exp(float x, float correction = -0.0f) {
  x = -104.0f > x ? -104.0f : x;
  x = 89.0f < x ? 89.0f : x;
  // Floats next to this one are 1 apart, so adding it rounds, and leaves the integer in the low bits.
  constexpr float kRounder = 12582912.0f;
  const float shifted = x * 1.44269502f + kRounder;
  const float n = shifted - kRounder;
  // ln 2 in two parts, the first so short that its product with n is exact.
  const float r = x - n * 0.693359375f + n * 2.12194442e-4f + correction;
  const float near_one =
      1 + (r + r * r * Polynomial(r, 0.5f, 0.166665763f, 0.0416668542f, 0.00836321339f, 0.00139013119f));
  // 2^n itself may be out of range where the result is not.
  const int32_t power = BitCast<uint32_t>(shifted) - BitCast<uint32_t>(kRounder);
  const uint32_t half = power >> 1;
  return near_one * BitCast<float>((half + 127) << 23) * BitCast<float>((power - half + 127) << 23);
}

CASTWISE_INLINE float Tanh(float x) {
  const float a = fabsf(x), square = x * x;
  const float small = a + a * square * Polynomial(square, -0.333333313f, 0.133329153f, -0.0538740195f,
                                                  0.0211112425f, -0.00626949174f);
  const float large = 1 - 2 / (Exp(a + a) + 1);
  return copysignf(a < 0.6f ? small : large, x);
}

CASTWISE_INLINE float ErfcOfMagnitude(float x) {
  const float a = 10.5f < fabsf(x) ? 10.5f : fabsf(x);
  const float t = 1 / (1 + 0.4f * a);
  const float scaled = t * Polynomial(t, 0.225634232f, 0.226443082f, 0.201887801f, 0.193392351f, 0.0797585919f,
                                      0.0879612043f, 0.0839901045f, -0.140320629f, 0.041253332f);
  // The rounding of a * a would cost up to 100 units in the last place; the square of its head is exact.
  const float head = BitCast<float>(BitCast<uint32_t>(a) & 0xfffff000);
  return scaled * Exp(-head * head, (head - a) * (head + a));
}

CASTWISE_INLINE float Erfc(float x) {
  const float tail = ErfcOfMagnitude(x);
  return x < 0 ? 2 - tail : tail;
}

CASTWISE_INLINE float Erf(float x) {
  const float small = x * Polynomial(x * x, 1.12837911f, -0.376123279f, 0.11280182f, -0.026711354f,
                                     0.00491759414f, -0.000563157664f);
  const float large = copysignf(1 - ErfcOfMagnitude(x), x);
  return fabsf(x) < 1 ? small : large;
}

}  // namespace fusion
}  // namespace castwise
