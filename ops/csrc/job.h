// What a multi-tensor op asks of a device. Plain data, so that C++ and ctypes can both fill it in.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define CASTWISE_INLINE __host__ __device__ __forceinline__
#else
#define CASTWISE_INLINE inline __attribute__((always_inline))
#endif

namespace castwise {

enum class Type : int32_t { kFloat32, kFloat64, kHalf, kBfloat16 };

// Each kind, with the arrays of one item, then its scalars.
enum class Kind : int32_t {
  kCheck,     // input; factor
  kUnscale,   // input, output; loss scale
  kAdam,      // gradient, variable, m, v; see AdamRule
  kSgd,       // gradient, variable; see SgdRule
  kMomentum,  // gradient, variable, momentum; see MomentumRule
  kNesterov,  // as kMomentum
  kCopy,      // float32 input, output
  kRound,     // float32 input, output; the item's type is the one to round through. CPU only.
};

constexpr int kMaxArrays = 4;

// Arrays of one length that are processed element by element. An output may be its input.
struct Item {
  void* arrays[kMaxArrays];
  int64_t size;
  Type type;
};

// `items` is in host memory. The arrays, `scalars` and `finite` are in the memory of the device.
struct Job {
  Kind kind;
  const Item* items;
  int64_t count;
  const float* scalars;
  bool* finite;  // Written by checks, read by updates, and null otherwise.
};

constexpr bool WritesFlag(Kind kind) { return kind == Kind::kCheck || kind == Kind::kUnscale; }

}  // namespace castwise
