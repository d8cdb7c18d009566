// What happens to one element, on the CPU and the GPU alike.
//
// Finiteness is judged on the bits, because fast-math flags let a compiler delete isfinite().
#pragma once

#include <math.h>
#include <string.h>

#include "job.h"

namespace castwise {

template <class To, class From>
CASTWISE_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From), "BitCast cannot change the size");
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

// A format stores a number as `Bits` and computes in `Wide`. `Bits` is signed, since more CPUs have a
// vector instruction for the signed maximum.
struct Float32 {
  using Bits = int32_t;
  using Wide = float;
  static constexpr Bits kMagnitude = 0x7fffffff, kInfinity = 0x7f800000;
  static CASTWISE_INLINE Wide Widen(Bits bits) { return BitCast<Wide>(bits); }
  static CASTWISE_INLINE Bits Narrow(Wide value) { return BitCast<Bits>(value); }
};

struct Float64 {
  using Bits = int64_t;
  using Wide = double;
  static constexpr Bits kMagnitude = 0x7fffffffffffffff, kInfinity = 0x7ff0000000000000;
  static CASTWISE_INLINE Wide Widen(Bits bits) { return BitCast<Wide>(bits); }
  static CASTWISE_INLINE Bits Narrow(Wide value) { return BitCast<Bits>(value); }
};

// Drops the low `count` bits, rounding to nearest and ties to even.
CASTWISE_INLINE uint32_t RoundOff(uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

struct Bfloat16 {
  using Bits = int16_t;
  using Wide = float;
  static constexpr Bits kMagnitude = 0x7fff, kInfinity = 0x7f80;
  static CASTWISE_INLINE Wide Widen(Bits bits) { return BitCast<Wide>(static_cast<uint32_t>(bits) << 16); }
  static CASTWISE_INLINE Bits Narrow(Wide value) {
    const uint32_t bits = BitCast<uint32_t>(value);
    // Rounding a NaN's payload could turn it into inf or zero.
    const bool nan = static_cast<int32_t>(bits & Float32::kMagnitude) > Float32::kInfinity;
    return static_cast<Bits>(nan ? (bits >> 16) | 0x40 : RoundOff(bits, 16));
  }
};

// No step of these conversions needs a subnormal float32, which TensorFlow's threads flush to zero.
struct Half {
  using Bits = int16_t;
  using Wide = float;
  static constexpr Bits kMagnitude = 0x7fff, kInfinity = 0x7c00;

  static CASTWISE_INLINE Wide Widen(Bits bits) {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const int32_t magnitude = bits & kMagnitude;
    const int32_t subnormal = BitCast<int32_t>(static_cast<float>(magnitude) / (1 << 24));
    const int32_t normal = (magnitude << 13) + (magnitude >= kInfinity ? 2 * kRebias : kRebias);
    const uint32_t sign = static_cast<uint32_t>(bits & 0x8000) << 16;
    return BitCast<Wide>(sign | static_cast<uint32_t>(magnitude < 0x400 ? subnormal : normal));
#endif
  }

  static CASTWISE_INLINE Bits Narrow(Wide value) {
#ifdef __CUDA_ARCH__
    Bits bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const int32_t magnitude = BitCast<int32_t>(value) & Float32::kMagnitude;
    // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    const int32_t subnormal = BitCast<int32_t>(BitCast<float>(magnitude) + 0.5f) - BitCast<int32_t>(0.5f);
    int32_t result = magnitude < kRebias + (1 << 23) ? subnormal : RoundOff(magnitude - kRebias, 13);
    result = result > kInfinity ? kInfinity : result;
    result = magnitude > Float32::kInfinity ? kInfinity | 0x200 : result;
    return static_cast<Bits>(result | ((BitCast<uint32_t>(value) >> 16) & 0x8000));
#endif
  }

 private:
  static constexpr int32_t kRebias = (127 - 15) << 23;
};

CASTWISE_INLINE bool IsFinite(float value) {
  return (BitCast<int32_t>(value) & Float32::kMagnitude) < Float32::kInfinity;
}
CASTWISE_INLINE bool IsFinite(double value) {
  return (BitCast<int64_t>(value) & Float64::kMagnitude) < Float64::kInfinity;
}

// The largest magnitude seen. As integers, inf is above every finite number, and NaN is above inf.
template <class Format>
struct Peak {
  typename Format::Bits bits = 0;

  CASTWISE_INLINE void Add(typename Format::Bits element) {
    element &= Format::kMagnitude;
    bits = element > bits ? element : bits;
  }
  CASTWISE_INLINE bool Finite() const { return bits < Format::kInfinity; }
};

// A rule sees one element of each of an item's arrays, as `x`. The first kReads of them are loaded
// beforehand, and all but x[0] are stored afterwards. Finite() is its verdict on all that it has seen.

template <class Format>
struct CheckRule {
  using Element = typename Format::Bits;
  static constexpr int kArrays = 1, kReads = 1;
  float factor;
  Peak<Format> peak;

  CASTWISE_INLINE explicit CheckRule(const float* scalars) : factor(scalars[0]) {}
  CASTWISE_INLINE void Apply(Element* x) { peak.Add(x[0]); }
  // If any product overflows, the largest does, so one multiplication stands for all.
  CASTWISE_INLINE bool Finite() const { return peak.Finite() && IsFinite(Format::Widen(peak.bits) * factor); }
};

template <class Format>
struct UnscaleRule {
  using Element = typename Format::Bits;
  static constexpr int kArrays = 2, kReads = 1;
  typename Format::Wide scale;
  Peak<Format> peak;

  CASTWISE_INLINE explicit UnscaleRule(const float* scalars) : scale(scalars[0]) {}
  CASTWISE_INLINE void Apply(Element* x) {
    x[1] = Format::Narrow(Format::Widen(x[0]) / scale);
    peak.Add(x[1]);
  }
  CASTWISE_INLINE bool Finite() const { return peak.Finite(); }
};

template <int kArrayCount, int kReadCount>
struct FloatRule {
  using Element = float;
  static constexpr int kArrays = kArrayCount, kReads = kReadCount;
  CASTWISE_INLINE bool Finite() const { return true; }
};

struct CopyRule : FloatRule<2, 1> {
  CASTWISE_INLINE explicit CopyRule(const float*) {}
  CASTWISE_INLINE void Apply(float* x) { x[1] = x[0]; }
};

template <class Format>
struct RoundRule : FloatRule<2, 1> {
  CASTWISE_INLINE explicit RoundRule(const float*) {}
  CASTWISE_INLINE void Apply(float* x) { x[1] = Format::Widen(Format::Narrow(x[0])); }
};

// The scalars of every update start with these two.
template <int kArrayCount>
struct UpdateRule : FloatRule<kArrayCount, kArrayCount> {
  float inv_scale, decay;

  CASTWISE_INLINE explicit UpdateRule(const float* scalars) : inv_scale(scalars[0]), decay(scalars[1]) {}
  // Without the condition, a weight of -inf, as in a mask, would become NaN when there is no decay.
  CASTWISE_INLINE float Decayed(float weight) const { return decay == 0 ? weight : weight - weight * decay; }
};

struct AdamRule : UpdateRule<4> {
  static constexpr int kScalars = 6;
  float alpha, rate_1, rate_2, epsilon;  // The bias-corrected learning rate, 1 - beta_1 and 1 - beta_2.

  CASTWISE_INLINE explicit AdamRule(const float* scalars)
      : UpdateRule(scalars), alpha(scalars[2]), rate_1(scalars[3]), rate_2(scalars[4]), epsilon(scalars[5]) {}
  CASTWISE_INLINE void Apply(float* x) {
    const float grad = x[0] * inv_scale;
    const float m = x[2] += (grad - x[2]) * rate_1;
    const float v = x[3] += (grad * grad - x[3]) * rate_2;
    x[1] = Decayed(x[1]) - m * alpha / (sqrtf(v) + epsilon);
  }
};

struct SgdRule : UpdateRule<2> {
  static constexpr int kScalars = 3;
  float lr;

  CASTWISE_INLINE explicit SgdRule(const float* scalars) : UpdateRule(scalars), lr(scalars[2]) {}
  CASTWISE_INLINE void Apply(float* x) { x[1] = Decayed(x[1]) - x[0] * inv_scale * lr; }
};

template <bool kNesterov>
struct MomentumRule : UpdateRule<3> {
  static constexpr int kScalars = 4;
  float lr, momentum;

  CASTWISE_INLINE explicit MomentumRule(const float* scalars)
      : UpdateRule(scalars), lr(scalars[2]), momentum(scalars[3]) {}
  CASTWISE_INLINE void Apply(float* x) {
    const float descent = x[0] * inv_scale * lr;
    const float m = x[2] = x[2] * momentum - descent;
    x[1] = Decayed(x[1]) + (kNesterov ? m * momentum - descent : m);
  }
};

// Calls Loop::Run with the variant of `Rule` for `type`.
template <class Loop, template <class> class Rule, class... Args>
CASTWISE_INLINE bool RunForType(Type type, const Args&... args) {
  switch (type) {
    case Type::kFloat64:
      return Loop::template Run<Rule<Float64>>(args...);
    case Type::kHalf:
      return Loop::template Run<Rule<Half>>(args...);
    case Type::kBfloat16:
      return Loop::template Run<Rule<Bfloat16>>(args...);
    default:
      return Loop::template Run<Rule<Float32>>(args...);
  }
}

}  // namespace castwise
