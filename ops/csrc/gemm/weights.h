// Keeps the packed form of weights for as long as they do not change.
//
// TensorFlow writes to a buffer only while a single tensor refers to it, and otherwise to a copy. So a buffer
// that is held here keeps its values, and its address stands for them. That is not so for a reference
// variable, which the pass leaves out, or for memory that another library has lent to TensorFlow. Against a
// write through a pointer that TensorFlow has lent, a sample of the values is compared too.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "../locked_variables.h"
#include "../runtime/buffer.h"
#include "tensorflow/core/common_runtime/dma_helper.h"

namespace castwise {
namespace gemm {

class PackedWeights {
 public:
  using Panels = std::shared_ptr<const uint32_t>;
  // What tells apart the matrices that one buffer can be read as.
  using Layout = std::array<int64_t, 4>;

  // Kernels may outlive static objects.
  static PackedWeights& OfProcess() {
    static PackedWeights* const weights = new PackedWeights;
    return *weights;
  }

  static bool MayHold(const tf::Tensor& weights) {
    tf::TensorBuffer* buffer = const_cast<tf::TensorBuffer*>(tf::DMAHelper::buffer(&weights));
    return buffer && buffer->root_buffer() == buffer && buffer->OwnsMemory();
  }

  // Null if they are not here.
  Panels Find(const tf::Tensor& weights, const Layout& layout, const void* user) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto entry = entries_.find(Data(weights));
    if (entry == entries_.end()) return nullptr;
    if (entry->second.sample != SampleOf(entry->second.source)) entry->second.layouts.clear();
    if (!entry->second.layouts.count(layout)) return nullptr;
    entry->second.users.insert(user);
    return entry->second.layouts[layout];
  }

  void Hold(const tf::Tensor& weights, const Layout& layout, const void* user, Panels panels) {
    const std::lock_guard<std::mutex> lock(mutex_);
    Entry& entry = entries_[Data(weights)];
    entry.source = weights;
    entry.sample = SampleOf(weights);
    entry.users.insert(user);
    if (entry.layouts.size() < kMostLayouts) entry.layouts.emplace(layout, std::move(panels));
  }

  // Frees what a write has replaced, and what was kept only for a `user` that is gone.
  void Tidy(const void* user = nullptr) {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      if (user) entry->second.users.erase(user);
      const bool is_dead = entry->second.users.empty() || IsSoleOwner(entry->second.source);
      entry = is_dead ? entries_.erase(entry) : std::next(entry);
    }
  }

 private:
  // As written and transposed.
  static constexpr size_t kMostLayouts = 2;

  using Sample = std::array<char, 256>;

  static Sample SampleOf(const tf::Tensor& weights) {
    constexpr size_t kPiece = 16;
    const auto bytes = weights.tensor_data();
    const size_t size = std::min(size_t{kPiece}, bytes.size());
    Sample sample{};
    for (size_t i = 0; i < sample.size(); i += kPiece)
      std::copy_n(bytes.data() + (bytes.size() - size) * i / (sample.size() - kPiece), size, &sample[i]);
    return sample;
  }

  struct Entry {
    tf::Tensor source;
    Sample sample;
    std::map<Layout, Panels> layouts;
    std::set<const void*> users;
  };

  std::mutex mutex_;
  std::map<const void*, Entry> entries_;
};

}  // namespace gemm
}  // namespace castwise
