// The instruction sets that the CPU loops are compiled for.
#pragma once

#ifdef __x86_64__
#include <cpuid.h>
#define CASTWISE_AVX2 __attribute__((target("avx2,f16c,fma")))
#ifdef __clang__
#define CASTWISE_AVX512 \
  __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,f16c,fma"), min_vector_width(512)))
#else
#define CASTWISE_AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,f16c,fma")))
#endif
// With the instructions that multiply pairs of bfloat16 numbers.
#if __clang_major__ >= 9 || (!defined(__clang__) && __GNUC__ >= 10)
#define CASTWISE_PAIRS __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,f16c,fma")))
#endif
#endif

namespace castwise {

// Each includes the one before.
enum class Isa { kPortable, kAvx2, kAvx512 };

// The best that the running CPU has, whichever one compiled this code.
inline Isa BestIsa() {
#ifdef __x86_64__
  // Older compilers' __builtin_cpu_supports does not know F16C.
  unsigned a, b, c, d;
  if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C) && (c & bit_FMA)) {
    const bool is_wide = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                         __builtin_cpu_supports("avx512vl");
    return is_wide ? Isa::kAvx512 : Isa::kAvx2;
  }
#endif
  return Isa::kPortable;
}

#ifdef __x86_64__
inline bool HasBfloat16() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & (1 << 5));
}

inline bool HasAmx() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & (1 << 22));
}
#else
inline bool HasBfloat16() { return false; }
inline bool HasAmx() { return false; }
#endif

}  // namespace castwise
