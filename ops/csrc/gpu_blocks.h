// The work of one GPU thread, and how a job becomes launches. No thread talks to another and nothing
// here needs CUDA, so the host can run the same code by looping over blocks and threads.
#pragma once

#include "chunks.h"
#include "elements.h"

// A loop that is not unrolled would index its packs at run time, which moves them out of registers.
#ifdef __CUDA_ARCH__
#define CASTWISE_UNROLL _Pragma("unroll")
#else
#define CASTWISE_UNROLL
#endif

namespace castwise {

constexpr int kBlockThreads = 256;
// Small enough that the last wave of blocks leaves little of a large GPU idle.
constexpr int kBlockElements = 8192;

template <class Element, int kLanes>
struct alignas(sizeof(Element) * kLanes) Pack {
  Element lanes[kLanes];
};

struct ThreadLoop {
  template <class Rule>
  static CASTWISE_INLINE bool Run(const Chunk& chunk, const float* scalars, int thread) {
    using Element = typename Rule::Element;
    constexpr int kLanes = 16 / sizeof(Element);
    constexpr int kBatch = Rule::kReads > 2 ? 2 : 4;
    Element* arrays[Rule::kArrays];
    uintptr_t address_bits = 0;
    for (int a = 0; a < Rule::kArrays; ++a) {
      arrays[a] = static_cast<Element*>(chunk.arrays[a]) + chunk.begin;
      address_bits |= reinterpret_cast<uintptr_t>(arrays[a]);
    }
    Rule rule(scalars);
    const int packs = address_bits % 16 == 0 ? chunk.size / kLanes : 0;
    int pack = thread;
    for (; pack + (kBatch - 1) * kBlockThreads < packs; pack += kBatch * kBlockThreads) {
      Step<kLanes, kBatch>(rule, arrays, pack);
    }
    for (; pack < packs; pack += kBlockThreads) Step<kLanes, 1>(rule, arrays, pack);
    for (int i = packs * kLanes + thread; i < chunk.size; i += kBlockThreads) Step<1, 1>(rule, arrays, i);
    return rule.Finite();
  }

  // Issues the loads of kBatch packs before any store, so that they are all in flight together.
  template <int kLanes, int kBatch, class Rule, class Element>
  static CASTWISE_INLINE void Step(Rule& rule, Element* const* arrays, int first) {
    using Packed = Pack<Element, kLanes>;
    Packed packs[kBatch][Rule::kArrays];
    for (int b = 0; b < kBatch; ++b) {
      for (int a = 0; a < Rule::kReads; ++a) {
        packs[b][a] = reinterpret_cast<const Packed*>(arrays[a])[first + b * kBlockThreads];
      }
    }
    CASTWISE_UNROLL
    for (int b = 0; b < kBatch; ++b) {
      CASTWISE_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        Element x[Rule::kArrays];
        for (int a = 0; a < Rule::kReads; ++a) x[a] = packs[b][a].lanes[lane];
        rule.Apply(x);
        for (int a = 1; a < Rule::kArrays; ++a) packs[b][a].lanes[lane] = x[a];
      }
      for (int a = 1; a < Rule::kArrays; ++a) {
        reinterpret_cast<Packed*>(arrays[a])[first + b * kBlockThreads] = packs[b][a];
      }
    }
  }
};

// A kernel that lowers the flag. Threads race to store the same value, which is harmless.
template <template <class> class Rule>
struct Checking {
  using Items = Table<Rule<Float32>::kArrays, kBlockElements>;
  static CASTWISE_INLINE void Run(const Items& items, const float* scalars, bool* finite, int block,
                                  int thread) {
    const Chunk chunk = items.chunk(block);
    if (!RunForType<ThreadLoop, Rule>(chunk.type, chunk, scalars, thread)) *finite = false;
  }
};

// A kernel that obeys the flag, if there is one. Reading it here spares the host from waiting for it.
template <class Rule>
struct Writing {
  using Items = Table<Rule::kArrays, kBlockElements>;
  static CASTWISE_INLINE void Run(const Items& items, const float* scalars, bool* finite, int block,
                                  int thread) {
    if (!finite || *finite) ThreadLoop::Run<Rule>(items.chunk(block), scalars, thread);
  }
};

template <class Kernel, class Grid>
const char* LaunchAll(const Job& job, Grid& grid) {
  using Items = typename Kernel::Items;
  static_assert(sizeof(Items) + 2 * sizeof(void*) <= 4096, "CUDA limits a kernel's arguments to 4 KB");
  const char* error = WritesFlag(job.kind) ? grid.Raise(job.finite) : nullptr;
  Items::ForEach(job, [&](const Items& items) {
    if (!error) error = grid.template Launch<Kernel>(items, job.scalars, job.finite);
  });
  return error;
}

// `grid` has Raise(flag) and Launch<Kernel>(items, scalars, flag). Like them, returns an error or null.
template <class Grid>
const char* RunOnGrid(const Job& job, Grid grid) {
  switch (job.kind) {
    case Kind::kCheck:
      return LaunchAll<Checking<CheckRule>>(job, grid);
    case Kind::kUnscale:
      return LaunchAll<Checking<UnscaleRule>>(job, grid);
    case Kind::kAdam:
      return LaunchAll<Writing<AdamRule>>(job, grid);
    case Kind::kSgd:
      return LaunchAll<Writing<SgdRule>>(job, grid);
    case Kind::kMomentum:
      return LaunchAll<Writing<MomentumRule<false>>>(job, grid);
    case Kind::kNesterov:
      return LaunchAll<Writing<MomentumRule<true>>>(job, grid);
    case Kind::kCopy:
      return LaunchAll<Writing<CopyRule>>(job, grid);
    default:
      return "this kind of job has no GPU kernel";
  }
}

}  // namespace castwise
