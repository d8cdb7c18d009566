// Checks what no tensor from Python can reach: the GPU threads' code, raw misaligned pointers, and sizes
// past 32 bits. The CPU loops, which the Python tests compare with NumPy, are the reference.
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "cpu_loops.h"
#include "gpu_blocks.h"
#include "gpu_launch.h"

using namespace castwise;

#define REQUIRE(condition)                              \
  if (!(condition)) {                                   \
    std::printf("line %d: %s\n", __LINE__, #condition); \
    std::exit(1);                                       \
  }

enum Runner { kPortable, kBest, kGpuThreads };
constexpr Runner kRunners[] = {kPortable, kBest, kGpuThreads};
constexpr Type kTypes[] = {Type::kFloat32, Type::kFloat64, Type::kHalf, Type::kBfloat16};
constexpr float kScalars[] = {0.75f, 0.01f, 0.1f, 0.2f, 0.001f, 1e-7f};

bool Run(Runner runner, Kind kind, const std::vector<Item>& items, bool finite) {
  const Job job{kind, items.data(), static_cast<int64_t>(items.size()), kScalars, &finite};
  if (runner == kGpuThreads) {
    REQUIRE(castwise_run_on_gpu(&job, nullptr) == nullptr);
  } else {
    RunOnCpu(job, runner == kBest ? BestIsa() : Isa::kPortable, OneThread());
  }
  return finite;
}

int Width(Type type) { return type == Type::kFloat64 ? 8 : type == Type::kFloat32 ? 4 : 2; }

// Sets the top 16 bits of an element, which hold the sign and exponent of every type.
void SetTop(const Item& item, int array, int64_t index, uint16_t bits) {
  memcpy(static_cast<char*>(item.arrays[array]) + (index + 1) * Width(item.type) - 2, &bits, 2);
}

// Small positive numbers. Each array has its own allocation, so AddressSanitizer sees any overrun.
struct Tensors {
  std::vector<std::vector<char>> buffers;
  std::vector<Item> items;

  void Add(int64_t size, Type type, int misaligned_array) {
    Item item{{}, size, type};
    for (int array = 0; array < kMaxArrays; ++array) {
      const int offset = array == misaligned_array ? Width(type) : 0;
      buffers.emplace_back(offset + size * Width(type));
      item.arrays[array] = buffers.back().data() + offset;
      for (int64_t i = 0; i < size; ++i) SetTop(item, array, i, 0x3c00 + (i * 7 + array * 91 + size) % 1021);
    }
    items.push_back(item);
  }
};

Tensors Assorted(bool mixed_types) {
  Tensors tensors;
  const auto type = [&](int i) { return kTypes[mixed_types ? i % 4 : 0]; };
  for (int i = 0; i < 20; ++i) tensors.Add(kBlockElements + 5000 + i, type(i), i % 5);
  for (int i = 0; i < 400; ++i) tensors.Add(i % 37, type(i), i % 5);
  tensors.Add(0, type(0), -1);
  return tensors;
}

void RunnersAgree() {
  for (Kind kind : {Kind::kUnscale, Kind::kAdam, Kind::kSgd, Kind::kMomentum, Kind::kNesterov, Kind::kCopy}) {
    const bool checks = WritesFlag(kind);
    const Tensors before = Assorted(checks);
    Tensors expected = Assorted(checks);
    Run(kPortable, kind, expected.items, true);
    REQUIRE(expected.buffers != before.buffers);
    for (Runner runner : {kBest, kGpuThreads}) {
      Tensors actual = Assorted(checks);
      if (!checks) {
        Run(runner, kind, actual.items, false);
        REQUIRE(actual.buffers == before.buffers);
      }
      REQUIRE(Run(runner, kind, actual.items, !checks));
      REQUIRE(actual.buffers == expected.buffers);
    }
  }
}

void BadValuesAreFound() {
  const uint16_t infinities[] = {0x7f80, 0x7ff0, 0x7c00, 0x7f80};
  constexpr int kSize = 32768 + 1029;
  for (Type type : kTypes) {
    const uint16_t inf = infinities[static_cast<int>(type)];
    for (int misaligned : {-1, 0}) {
      Tensors tensors;
      tensors.Add(kSize, type, misaligned);
      tensors.Add(0, type, -1);
      for (Runner runner : kRunners) {
        for (Kind kind : {Kind::kCheck, Kind::kUnscale}) {
          REQUIRE(Run(runner, kind, tensors.items, false));
          for (int index : {0, kBlockElements - 1, kBlockElements, 32767, 32768, kSize - 6, kSize - 1}) {
            for (int bad : {inf + 0, inf | 0x8000, inf | 1}) {
              SetTop(tensors.items[0], 0, index, bad);
              REQUIRE(!Run(runner, kind, tensors.items, true));
            }
            SetTop(tensors.items[0], 0, index, 0);
          }
        }
      }
    }
  }
}

// Returns the number of launches, having checked that their chunks tile the items exactly.
int Launches(const std::vector<int64_t>& sizes) {
  std::vector<Item> items;
  for (int64_t size : sizes) items.push_back(Item{{reinterpret_cast<void*>(items.size())}, size});
  std::vector<int64_t> covered(sizes.size());
  int launches = 0;
  using Items = Checking<CheckRule>::Items;
  const Job job{Kind::kCheck, items.data(), static_cast<int64_t>(items.size())};
  Items::ForEach(job, [&](const Items& table) {
    ++launches;
    for (int block = 0; block < table.chunks(); ++block) {
      const Chunk chunk = table.chunk(block);
      int64_t& done = covered[reinterpret_cast<size_t>(chunk.arrays[0])];
      REQUIRE(chunk.begin == done && chunk.size > 0 && chunk.size <= kBlockElements);
      done += chunk.size;
    }
  });
  REQUIRE(covered == sizes);
  return launches;
}

void ChunksTileTheItems() {
  REQUIRE(Launches({}) == 0 && Launches({0, 0}) == 0);
  REQUIRE(Launches({0, 1, kBlockElements, 0, kBlockElements + 1, (int64_t{1} << 32) + 5, 7, 0}) == 1);
  std::vector<int64_t> sizes(190, kBlockElements + 1);
  sizes.push_back(0);
  REQUIRE(Launches(sizes) == 1);
  sizes.push_back(1);
  REQUIRE(Launches(sizes) == 2);
  REQUIRE(Launches(std::vector<int64_t>(1000, 3)) == 6);
}

void SizesPast32Bits() {
  const int64_t size = (int64_t{1} << 32) + 5;
  // Pages that are only read all map to one page of zeros, so this takes no memory.
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* data = mmap(nullptr, 2 * size, PROT_READ | PROT_WRITE, flags, -1, 0);
  REQUIRE(data != MAP_FAILED);
  madvise(data, 2 * size, MADV_HUGEPAGE);
  const Item item{{data}, size, Type::kHalf};
  REQUIRE(Run(kBest, Kind::kCheck, {item}, false));
  SetTop(item, 0, size - 1, 0x7c00);
  REQUIRE(!Run(kBest, Kind::kCheck, {item}, true));

  using Kernel = Checking<CheckRule>;
  bool finite = true;
  Kernel::Items::ForEach(Job{Kind::kCheck, &item, 1}, [&](const Kernel::Items& table) {
    for (int thread = 0; thread < kBlockThreads; ++thread) {
      Kernel::Run(table, kScalars, &finite, table.chunks() - 1, thread);
    }
  });
  REQUIRE(!finite);
}

int main(int, char** argv) {
  const std::string name = argv[1];
  if (name == "RunnersAgree") {
    RunnersAgree();
  } else if (name == "BadValuesAreFound") {
    BadValuesAreFound();
  } else if (name == "ChunksTileTheItems") {
    ChunksTileTheItems();
  } else {
    REQUIRE(name == "SizesPast32Bits");
    SizesPast32Bits();
  }
  std::printf("passed\n");
}
