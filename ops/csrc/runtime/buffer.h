// Uninitialised memory that starts on a cache line.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace castwise {

class Buffer {
 public:
  // Has room for `count` of these afterwards. If it has to grow, it loses what it held.
  template <class T>
  T* Reserve(int64_t count) {
    const size_t bytes = count * sizeof(T);
    if (bytes > bytes_ || !memory_) {
      void* memory;
      const size_t alignment = bytes < kHugePage ? kCacheLine : kHugePage;
      memory_.reset();
      if (posix_memalign(&memory, alignment, bytes + !bytes)) throw std::bad_alloc();
      memory_.reset(memory);
      bytes_ = bytes;
#ifdef MADV_HUGEPAGE
      if (bytes >= kHugePage) madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
    }
    return static_cast<T*>(memory_.get());
  }

 private:
  static constexpr size_t kCacheLine = 64, kHugePage = 2 << 20;
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  std::unique_ptr<void, Free> memory_;
  size_t bytes_ = 0;
};

}  // namespace castwise
