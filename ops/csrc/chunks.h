// Cuts a job's items into chunks: the work of one GPU block, or of one turn of a CPU thread.
#pragma once

#include "job.h"

namespace castwise {

// Elements [begin, begin + size) of an item's arrays.
struct Chunk {
  void* arrays[kMaxArrays];
  int64_t begin;
  int size;
  Type type;
};

// As many items as fit in the 4 KB of a CUDA kernel's arguments. A chunk finds its item by binary search,
// so the table has no entry per chunk, and the size of the tensors does not add launches.
template <int kArrays, int kChunkSize>
struct Table {
  static constexpr int kCapacity = 4000 / (8 * kArrays + 8 + 4 + 1);
  static constexpr int64_t kMaxChunks = 0x7fffffff;  // CUDA's limit on a grid.

  void* arrays[kArrays][kCapacity];
  int64_t sizes[kCapacity];
  int32_t ends[kCapacity];  // The number of chunks in this item and all before it.
  int32_t count;
  uint8_t types[kCapacity];

  CASTWISE_INLINE int chunks() const { return count ? ends[count - 1] : 0; }

  CASTWISE_INLINE Chunk chunk(int index) const {
    int item = 0;
    for (int last = count - 1; item < last;) {
      const int middle = (item + last) / 2;
      if (index < ends[middle]) {
        last = middle;
      } else {
        item = middle + 1;
      }
    }
    Chunk result = {};
    for (int array = 0; array < kArrays; ++array) result.arrays[array] = arrays[array][item];
    result.begin = static_cast<int64_t>(index - (item ? ends[item - 1] : 0)) * kChunkSize;
    const int64_t left = sizes[item] - result.begin;
    result.size = left < kChunkSize ? static_cast<int>(left) : kChunkSize;
    result.type = static_cast<Type>(types[item]);
    return result;
  }

  // Calls `use` with as few tables as hold every item of `job`, and never with an empty one.
  template <class Use>
  static void ForEach(const Job& job, Use use) {
    Table table = {};
    for (int64_t i = 0; i < job.count; ++i) {
      const Item& item = job.items[i];
      if (item.size == 0) continue;
      const int64_t added = (item.size + kChunkSize - 1) / kChunkSize;
      if (table.count == kCapacity || (table.count && table.chunks() + added > kMaxChunks)) {
        use(table);
        table.count = 0;
      }
      for (int array = 0; array < kArrays; ++array) table.arrays[array][table.count] = item.arrays[array];
      table.sizes[table.count] = item.size;
      table.types[table.count] = static_cast<uint8_t>(item.type);
      table.ends[table.count] = static_cast<int32_t>(table.chunks() + added);
      ++table.count;
    }
    if (table.count) use(table);
  }
};

}  // namespace castwise
