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

CASTWISE_INLINE float AtMost(float limit, float x) { return limit < x ? limit : x; }
CASTWISE_INLINE float AtLeast(float limit, float x) { return limit > x ? limit : x; }

// e^(x + correction) as a factor near 1 and a power of 2, for a correction far below 1.
struct Exponential {
  float factor;
  // Its low bits are the power's exponent, with float32's bias.
  uint32_t exponent;

  CASTWISE_INLINE explicit Exponential(float x, float correction = -0.0f) {
    // Floats next to this one are 1 apart, so adding it rounds, and leaves the integer in the low bits.
    constexpr float kRounder = 12582912.0f + 127;
    const float shifted = x * 1.44269502f + kRounder;
    const float n = shifted - kRounder;
    // ln 2 in two parts, the first so short that its product with n is exact.
    const float r = x - n * 0.693359375f + n * 2.12194442e-4f + correction;
    factor = Polynomial(r, 1.0f, 1.0f, 0.5f, 0.166665763f, 0.0416668542f, 0.00836321339f, 0.00139013119f);
    exponent = BitCast<uint32_t>(shifted);
  }

  // Only for x from -88 to 89. It is 0 below -87.7, and infinite from 88.4.
  CASTWISE_INLINE float Value() const { return factor * BitCast<float>(exponent << 23); }
};

CASTWISE_INLINE float Exp(float x) {
  const Exponential e(AtLeast(-104, AtMost(89, x)));
  // The power alone may be out of range where the result is not, so it is applied in two halves.
  const uint32_t twice_biased = e.exponent + 127, half = twice_biased >> 1;
  return e.factor * BitCast<float>(half << 23) * BitCast<float>((twice_biased - half) << 23);
}

// Subnormals count as 0, as they do on TensorFlow's threads.
CASTWISE_INLINE float Log(float x) {
  // x is m times 2^n, with m between the roots of 1/2 and 2.
  const int32_t bits = BitCast<int32_t>(x), n = static_cast<int32_t>(bits - 0x3f3504f3u) >> 23;
  const float m = BitCast<float>(bits - (static_cast<uint32_t>(n) << 23)), s = (m - 1) / (m + 1);
  const float of_m = 2 * s * Polynomial(s * s, 1.0f, 1 / 3.0f, 1 / 5.0f, 1 / 7.0f, 1 / 9.0f);
  const float regular = n * 0.693359375f + (of_m - n * 2.12194442e-4f);
  return fabsf(x) < 1.17549435e-38f ? -INFINITY : x < 0 ? NAN : x < INFINITY ? regular : x;
}

CASTWISE_INLINE float Sigmoid(float x) { return 1 / (1 + Exponential(AtLeast(-88, AtMost(89, -x))).Value()); }

CASTWISE_INLINE float Tanh(float x) {
  const float a = fabsf(x), square = x * x;
  const float ratio =
      a * Polynomial(square, 1.0f, 0.133839801f, 0.00349899661f, 2.06612713e-05f, 1.34198341e-08f) /
      Polynomial(square, 1.0f, 0.46717301f, 0.0258902088f, 0.000329103932f, 7.80473442e-07f);
  return copysignf(a > 9 ? 1.0f : AtMost(1, ratio), x);
}

CASTWISE_INLINE float ErfcOfMagnitude(float x) {
  const float a = AtMost(9.375f, fabsf(x));
  const float t = 1 / (1 + 0.4f * a);
  const float scaled =
      t * Polynomial(t, 0.225634232f, 0.226443082f, 0.201887801f, 0.193392351f, 0.0797585919f, 0.0879612043f,
                     0.0839901045f, -0.140320629f, 0.041253332f);
  // The rounding of a * a would cost up to 100 units in the last place; the square of its head is exact.
  const float head = BitCast<float>(BitCast<uint32_t>(a) & 0xfffff000);
  return scaled * Exponential(-head * head, (head - a) * (head + a)).Value();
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
