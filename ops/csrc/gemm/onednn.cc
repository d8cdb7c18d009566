// Tiles through the oneDNN that TensorFlow exports. Without CASTWISE_ONEDNN, this release exports none.
#include "engine.h"

#ifdef CASTWISE_ONEDNN
#include <algorithm>
#include <array>
#include <map>

#include "../runtime/buffer.h"
#include "oneapi/dnnl/dnnl.hpp"
#include "oneapi/dnnl/dnnl_threadpool.hpp"

namespace castwise {
namespace gemm {
namespace {

using Memory = dnnl::memory;
using Type = Memory::data_type;

// Each size costs oneDNN a compiled kernel. So rows come in powers of two, and terms in multiples of a unit.
constexpr int64_t kMostRows = 128;
constexpr size_t kMostKernels = 512;

// The threads have been shared out already.
struct ThisThread : dnnl::threadpool_interop::threadpool_iface {
  int get_num_threads() const override { return 1; }
  bool get_in_parallel() const override { return false; }
  uint64_t get_flags() const override { return 0; }
  // Only recent releases have this, so it cannot say that it overrides.
  void wait() {}
  void parallel_for(int count, const std::function<void(int, int)>& job) override {
    for (int i = 0; i < count; ++i) job(i, count);
  }
};

const dnnl::engine& Cpu() {
  static const dnnl::engine* const cpu = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *cpu;
}

dnnl::matmul::primitive_desc Describe(const Tile& tile) {
  int threads;
  dnnl_threadpool_interop_get_max_concurrency(&threads);
  dnnl_threadpool_interop_set_max_concurrency(1);
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  dnnl::post_ops sum;
  if (tile.adds) sum.append_sum();
  attributes.set_post_ops(sum);
  const int64_t depth = 2 * tile.terms;
  const dnnl::matmul::primitive_desc described(
      Cpu(), {{tile.rows, depth}, Type::bf16, Memory::dims{2 * tile.left_stride, 1}},
      {{depth, tile.columns}, Type::bf16, Memory::format_tag::BA16a64b2a},
      {{tile.rows, tile.columns}, Type::f32, Memory::dims{tile.sums_stride, 1}}, attributes,
      /*allow_empty=*/true);
  dnnl_threadpool_interop_set_max_concurrency(threads);
  return described;
}

// Any other of oneDNN's kernels for this layout is a reference, hundreds of times slower.
bool IsFast(const dnnl::matmul::primitive_desc& described) {
  return described && std::string(described.impl_info_str()).compare(0, 3, "brg") == 0;
}

// One thread's. oneDNN shares the compiled code among them.
class Kernels {
 public:
  void Run(const Tile& tile) {
    Kernel& kernel = For(tile);
    if (!kernel.product) return OwnEngine(Isa::kAvx512).multiply(tile);
    const void* handles[] = {tile.left, tile.panel, tile.sums, scratch_.Reserve<char>(kernel.scratch_bytes)};
    dnnl_exec_arg_t arguments[] = {{DNNL_ARG_SRC}, {DNNL_ARG_WEIGHTS}, {DNNL_ARG_DST}, {DNNL_ARG_SCRATCHPAD}};
    for (int i = 0; i < 4; ++i) {
      kernel.operands[i].set_data_handle(const_cast<void*>(handles[i]));
      arguments[i].memory = kernel.operands[i].get();
    }
    dnnl::error::wrap_c_api(dnnl_primitive_execute(kernel.product.get(), stream_.get(), 4, arguments),
                            "oneDNN could not multiply a tile");
  }

 private:
  struct Kernel {
    dnnl::matmul product;
    std::array<Memory, 4> operands;
    size_t scratch_bytes;
  };

  Kernel& For(const Tile& tile) {
    const Key key = {tile.rows, tile.columns, tile.terms, tile.left_stride, tile.sums_stride, tile.adds};
    const auto known = kernels_.find(key);
    if (known != kernels_.end()) return known->second;
    if (kernels_.size() == kMostKernels) kernels_.clear();
    const auto described = Describe(tile);
    if (!IsFast(described)) return kernels_[key];
    const auto empty = [](const Memory::desc& layout) { return Memory(layout, Cpu(), nullptr); };
    return kernels_[key] = {dnnl::matmul(described),
                            {empty(described.src_desc()), empty(described.weights_desc()),
                             empty(described.dst_desc()), empty(described.scratchpad_desc())},
                            described.scratchpad_desc().get_size()};
  }

  using Key = std::array<int64_t, 6>;
  ThisThread thread_;
  dnnl::stream stream_ = dnnl::threadpool_interop::make_stream(Cpu(), &thread_);
  std::map<Key, Kernel> kernels_;
  Buffer scratch_;
};

void Multiply(const Tile& tile) {
  static thread_local Kernels kernels;
  const int64_t whole = tile.terms / kTermUnit * kTermUnit;
  Tile part = tile;
  part.terms = whole;
  part.rows = kMostRows;
  for (int64_t row = 0; whole && row < tile.rows; row += part.rows) {
    while (part.rows > tile.rows - row) part.rows /= 2;
    part.left = tile.left + row * tile.left_stride;
    part.sums = tile.sums + row * tile.sums_stride;
    kernels.Run(part);
  }
  if (whole == tile.terms) return;
  Tile rest = tile;
  rest.terms -= whole, rest.left += whole, rest.panel += whole * kPanel, rest.adds |= whole > 0;
  OwnEngine(Isa::kAvx512).multiply(rest);
}

}  // namespace

const Engine* OnednnEngine() {
  static const bool is_fast = IsFast(Describe({kMostRows, kPanel, kPanel, {}, kPanel, {}, {}, kPanel}));
  static const Engine& own = OwnEngine(Isa::kAvx512);
  static const Engine engine = {Multiply, own.narrow, own.interleave, own.transpose, /*gathers=*/false};
  return is_fast ? &engine : nullptr;
}

}  // namespace gemm
}  // namespace castwise
#else
const castwise::gemm::Engine* castwise::gemm::OnednnEngine() { return nullptr; }
#endif
