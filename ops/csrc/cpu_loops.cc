#include "cpu_loops.h"

#include <algorithm>
#include <atomic>

#include "chunks.h"
#include "elements.h"

#ifdef __x86_64__
#include <immintrin.h>
#define CASTWISE_AVX2 __attribute__((target("avx2,f16c")))
#endif

// Two arrays are either the same or apart. The compiler's own overlap test would reject the first case.
#ifdef __clang__
#define CASTWISE_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define CASTWISE_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace castwise {
namespace {

using CpuTable = Table<kMaxArrays, 32768>;

// Waking a thread costs about as much as reading this many elements.
constexpr int64_t kElementsPerThread = 65536;

struct VectorLoop {
  template <class Rule>
  static CASTWISE_INLINE bool Run(const Chunk& chunk, const float* scalars) {
    using Element = typename Rule::Element;
    Element* arrays[Rule::kArrays];
    for (int a = 0; a < Rule::kArrays; ++a) arrays[a] = static_cast<Element*>(chunk.arrays[a]) + chunk.begin;
    Rule rule(scalars);
    const int size = chunk.size;
    CASTWISE_INDEPENDENT
    for (int i = 0; i < size; ++i) {
      Element x[Rule::kArrays];
      for (int a = 0; a < Rule::kReads; ++a) x[a] = arrays[a][i];
      rule.Apply(x);
      for (int a = 1; a < Rule::kArrays; ++a) arrays[a][i] = x[a];
    }
    return rule.Finite();
  }
};

// Reads four parts of the chunk in step. A core that follows a single stream of addresses keeps too few
// loads in flight to reach its memory bandwidth.
struct ScanLoop {
  template <class Rule>
  static CASTWISE_INLINE bool Run(const Chunk& chunk, const float* scalars) {
    auto* data = static_cast<typename Rule::Element*>(chunk.arrays[0]) + chunk.begin;
    const int64_t part = chunk.size / 128 * 32;
    Rule a(scalars), b(scalars), c(scalars), d(scalars);
    for (int64_t i = 0; i < part; ++i) {
      a.Apply(data + i);
      b.Apply(data + part + i);
      c.Apply(data + 2 * part + i);
      d.Apply(data + 3 * part + i);
    }
    for (int64_t i = 4 * part; i < chunk.size; ++i) d.Apply(data + i);
    return a.Finite() && b.Finite() && c.Finite() && d.Finite();
  }
};

// Inlined into one function per instruction set, and vectorised anew in each.
CASTWISE_INLINE bool RunChunk(const Job& job, const Chunk& chunk) {
  switch (job.kind) {
    case Kind::kCheck:
      return RunForType<ScanLoop, CheckRule>(chunk.type, chunk, job.scalars);
    case Kind::kUnscale:
      return RunForType<VectorLoop, UnscaleRule>(chunk.type, chunk, job.scalars);
    case Kind::kRound:
      return RunForType<VectorLoop, RoundRule>(chunk.type, chunk, job.scalars);
    case Kind::kAdam:
      return VectorLoop::Run<AdamRule>(chunk, job.scalars);
    case Kind::kSgd:
      return VectorLoop::Run<SgdRule>(chunk, job.scalars);
    case Kind::kMomentum:
      return VectorLoop::Run<MomentumRule<false>>(chunk, job.scalars);
    case Kind::kNesterov:
      return VectorLoop::Run<MomentumRule<true>>(chunk, job.scalars);
    case Kind::kCopy:
      return VectorLoop::Run<CopyRule>(chunk, job.scalars);
  }
  __builtin_unreachable();
}

bool RunPortable(const Job& job, Chunk chunk) { return RunChunk(job, chunk); }

#ifdef __x86_64__
// Compilers do not recognise the float16 conversions, so these two loops name the F16C instructions.
// `size` is a multiple of 8.

CASTWISE_AVX2 void RoundThroughHalf(const float* input, float* output, int size) {
  for (int i = 0; i < size; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(input + i), _MM_FROUND_TO_NEAREST_INT);
    _mm256_storeu_ps(output + i, _mm256_cvtph_ps(halves));
  }
}

CASTWISE_AVX2 bool UnscaleHalves(const int16_t* input, int16_t* output, int size, float scale) {
  __m128i peak = _mm_setzero_si128();
  for (int i = 0; i < size; i += 8) {
    const __m256 wide = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(input + i)));
    const __m128i halves =
        _mm256_cvtps_ph(_mm256_div_ps(wide, _mm256_set1_ps(scale)), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(output + i), halves);
    peak = _mm_max_epi16(peak, _mm_and_si128(halves, _mm_set1_epi16(Half::kMagnitude)));
  }
  return _mm_movemask_epi8(_mm_cmpgt_epi16(peak, _mm_set1_epi16(Half::kInfinity - 1))) == 0;
}

CASTWISE_AVX2 bool RunAvx2(const Job& job, Chunk chunk) {
  bool finite = true;
  if (chunk.type == Type::kHalf && (job.kind == Kind::kRound || job.kind == Kind::kUnscale)) {
    const int body = chunk.size / 8 * 8;
    if (job.kind == Kind::kRound) {
      RoundThroughHalf(static_cast<float*>(chunk.arrays[0]) + chunk.begin,
                       static_cast<float*>(chunk.arrays[1]) + chunk.begin, body);
    } else {
      finite = UnscaleHalves(static_cast<int16_t*>(chunk.arrays[0]) + chunk.begin,
                             static_cast<int16_t*>(chunk.arrays[1]) + chunk.begin, body, job.scalars[0]);
    }
    chunk.begin += body;
    chunk.size -= body;
  }
  return RunChunk(job, chunk) && finite;
}
#endif

}  // namespace

void RunOnCpu(const Job& job, Isa isa, const Threads& threads) {
  if (job.finite && !WritesFlag(job.kind) && !*job.finite) return;
  auto run_chunk = RunPortable;
#ifdef __x86_64__
  if (isa >= Isa::kAvx2) run_chunk = RunAvx2;
#endif

  std::atomic<bool> finite(true);
  CpuTable::ForEach(job, [&](const CpuTable& table) {
    int64_t elements = 0;
    for (int i = 0; i < table.count; ++i) elements += table.sizes[i];
    ParallelFor(threads, table.chunks(), elements / kElementsPerThread, [&](int64_t index) {
      if ((job.kind != Kind::kCheck || finite) && !run_chunk(job, table.chunk(index))) finite = false;
    });
  });
  if (WritesFlag(job.kind)) *job.finite = finite;
}

}  // namespace castwise
