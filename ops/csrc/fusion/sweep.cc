#include "sweep.h"

#include <algorithm>
#include <atomic>
#include <memory>

#include "tiling.h"

namespace castwise {
namespace fusion {
namespace {

// Threads take blocks of tiles as they come free. Each block has partial sums of its own.
constexpr int64_t kBlockSize = 16384;
constexpr int64_t kMaxBlocks = 256;
constexpr uintptr_t kCacheLine = 64;
// Waking a thread costs about as much as a few steps on this many elements.
constexpr int64_t kElementsPerThread = 32768;

// Marks the terms that those already marked are computed from.
void MarkOperands(const std::vector<Term>& terms, std::vector<char>* needed) {
  for (int term = terms.size() - 1; term >= 0; --term) {
    if (!(*needed)[term] || terms[term].data) continue;
    for (int operand : terms[term].operands) (*needed)[operand] = true;
  }
}

struct Instruction {
  enum Kind { kLoad, kMap, kStore, kAccumulate, kAddTo } kind;
  // The slot that is written, or for the last three kinds read.
  int slot;
  // For all kinds but kMap: the index of the array in the tiling.
  int array;
  Op op;
  int operands[3];
};

// A term's tile. Its offset is in a thread's scratch memory.
struct Slot {
  int offset;
  // Whether it is the same for a whole run, and for a whole tile.
  bool steady, uniform;
};

struct Array {
  char* data;
  Format format;
  // Only for a sum.
  const Value* sum;
  int accumulator;
};

// One block's share of a sum.
struct Partial {
  int64_t begin;
  std::vector<float> sums;
};

// What is still to be prefetched of an array's next tile.
struct Ahead {
  const char* next;
  size_t lines_per_step;
};

class Sweep {
 public:
  Sweep(const Binding& binding, const std::vector<Output>& outputs, const Loops& loops)
      : terms_(binding.terms), loops_(loops), shape_(outputs[0].value->swept) {
    ListInstructions(outputs);
    ChooseBlocks();
    Schedule();
  }

  void Execute(const Spread& spread) {
    partials_.resize(blocks_ * arrays_.size());
    std::atomic<int64_t> next(0);
    spread(std::min(blocks_, Elements(shape_) / kElementsPerThread), [&] {
      Worker worker(*this);
      for (int64_t block; (block = next++) < blocks_;) worker.RunBlock(block);
    });
    for (int array : sums_) Combine(array, spread);
  }

 private:
  int AddArray(const Shape& shape, const void* data, Format format, const Value* sum = nullptr) {
    shapes_.push_back(&shape);
    arrays_.push_back({static_cast<char*>(const_cast<void*>(data)), format, sum, -1});
    return arrays_.size() - 1;
  }

  // Lists the needed terms in order, each followed by the outputs that are made from it. A slot has the
  // number of its term.
  void ListInstructions(const std::vector<Output>& outputs) {
    std::vector<char> needed(terms_.size()), loaded(terms_.size());
    for (const Output& output : outputs) needed[output.value->term] = true;
    MarkOperands(terms_, &needed);
    const auto load = [&](int index) {
      const Term& term = terms_[index];
      if (!term.data || loaded[index]) return;
      loaded[index] = true;
      body_.push_back({Instruction::kLoad, index, AddArray(term.shape, term.data, term.format)});
    };
    for (int index = 0; index < static_cast<int>(terms_.size()); ++index) {
      if (!needed[index]) continue;
      if (!terms_[index].data) {
        Instruction map{Instruction::kMap, index, -1, terms_[index].op};
        for (size_t i = 0; i < 3; ++i) load(map.operands[i] = terms_[index].operands[i]);
        body_.push_back(map);
      }
      for (const Output& output : outputs) {
        if (output.value->term != index) continue;
        load(index);
        if (output.value->is_sum()) {
          sums_.push_back(AddArray(output.value->kept, output.memory, Format::kFloat32, output.value));
          body_.push_back({Instruction::kAddTo, index, sums_.back()});
        } else {
          body_.push_back({Instruction::kStore, index, AddArray(shape_, output.memory, output.format)});
        }
      }
    }
  }

  // The grid keeps the blocks' shares of the largest sum apart. Each block may need all of any other.
  void ChooseBlocks() {
    const auto size_of = [&](int array) { return Elements(*shapes_[array]); };
    int largest = -1;
    for (int array : sums_) largest = largest < 0 || size_of(array) > size_of(largest) ? array : largest;
    tiling_.reset(new Tiling(shape_, shapes_, largest));
    int64_t block_size = kBlockSize;
    for (int array : sums_) block_size = array == largest ? block_size : std::max(block_size, size_of(array));
    blocks_ = std::max<int64_t>(1, std::min({Elements(shape_) / block_size, kMaxBlocks, tiling_->tiles()}));
  }

  // Moves what is steady into the prologue, and gives each slot its memory.
  void Schedule() {
    slots_.resize(terms_.size());
    std::vector<size_t> last_use(slots_.size());
    for (size_t i = 0; i < body_.size(); ++i) {
      last_use[body_[i].slot] = i;
      if (body_[i].kind != Instruction::kMap) continue;
      for (int operand : body_[i].operands) last_use[operand] = i;
    }
    std::vector<int> free;
    const auto allocate = [&](int size) { return (scratch_size_ += size) - size; };
    const auto release = [&](int slot, size_t at) {
      if (last_use[slot] != at || slots_[slot].steady || slots_[slot].uniform) return;
      free.push_back(slots_[slot].offset);
      last_use[slot] = -1;
    };
    const auto define = [&](const Instruction& instruction, bool steady, bool uniform) {
      const bool reuses = !steady && !uniform && !free.empty();
      slots_[instruction.slot] = {reuses ? free.back() : allocate(uniform ? kLanes : kTileSize), steady,
                                  uniform};
      if (reuses) free.pop_back();
      (steady ? prologue_ : body_).push_back(instruction);
    };

    std::vector<Instruction> listed;
    listed.swap(body_);
    for (size_t i = 0; i < listed.size(); ++i) {
      Instruction next = listed[i];
      if (next.kind == Instruction::kLoad) {
        define(next, tiling_->access(next.array).steady(), tiling_->access(next.array).spans_none);
      } else if (next.kind == Instruction::kMap) {
        bool steady = true, uniform = true;
        for (int operand : next.operands) {
          steady &= slots_[operand].steady;
          uniform &= slots_[operand].uniform;
          release(operand, i);
        }
        define(next, steady, uniform);
      } else {
        const int read = next.slot;
        if (slots_[read].uniform) {
          next.slot = slots_.size();
          slots_.emplace_back();
          define({Instruction::kMap, next.slot, -1, Op::kCopy, {read, read, read}}, slots_[read].steady,
                 false);
        }
        // Adding whole tiles is cheaper than adding short rows, so that waits for the end of the run.
        if (next.kind == Instruction::kAddTo && tiling_->access(next.array).steady() &&
            !tiling_->access(next.array).spans_all && !tiling_->access(next.array).spans_none) {
          next.kind = Instruction::kAccumulate;
          arrays_[next.array].accumulator = allocate(kTileSize);
        }
        body_.push_back(next);
        release(read, i);
      }
    }
  }

  int64_t FirstTile(int64_t block) const { return tiling_->tiles() * block / blocks_; }
  Partial& PartialOf(int64_t block, int array) { return partials_[block * arrays_.size() + array]; }

  void Combine(int array, const Spread& spread) {
    float* total = reinterpret_cast<float*>(arrays_[array].data);
    const int64_t size = Elements(*shapes_[array]);
    const bool is_mean = arrays_[array].sum->is_mean;
    const float terms = Elements(shape_) / size;
    std::atomic<int64_t> next(0);
    spread(size / kElementsPerThread, [&] {
      for (int64_t begin; (begin = next.fetch_add(kBlockSize)) < size;) {
        const int64_t end = std::min(begin + kBlockSize, size);
        std::fill(total + begin, total + end, 0.0f);
        for (int64_t block = 0; block < blocks_; ++block) {
          const Partial& partial = PartialOf(block, array);
          const int64_t from = std::max(begin, partial.begin);
          const int64_t to = std::min<int64_t>(end, partial.begin + partial.sums.size());
          if (from < to) Add(&partial.sums[from - partial.begin], total + from, to - from);
        }
        for (int64_t i = begin; is_mean && i < end; ++i) total[i] /= terms;
      }
    });
  }

  void Add(const float* terms, float* sums, int size) const {
    const int offset = 0;
    loops_.add_to(terms, {&offset, 1, size, true}, sums);
  }

  // One thread's state.
  class Worker {
   public:
    explicit Worker(Sweep& sweep)
        : sweep_(sweep),
          tiling_(*sweep.tiling_),
          memory_(sweep.scratch_size_ + kLanes),
          tiles_(sweep.slots_.size()),
          offsets_(sweep.arrays_.size()) {
      scratch_ = reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(memory_.data()) + kCacheLine - 1) &
                                          -kCacheLine);
    }

    void RunBlock(int64_t block) {
      block_ = block;
      const int64_t begin = sweep_.FirstTile(block), end = sweep_.FirstTile(block + 1);
      for (int array : sweep_.sums_) StartPartial(array, begin, end);
      tiling_.ForEachRun(begin, end, [&](const Run& run) { RunTiles(run); });
    }

   private:
    void StartPartial(int array, int64_t begin, int64_t end) {
      const Access& access = tiling_.access(array);
      int64_t lowest = INT64_MAX, highest = 0;
      tiling_.ForEachRun(begin, end, [&](const Run& run) {
        const int64_t offset = run.OffsetIn(access);
        lowest = std::min(lowest, offset);
        highest = std::max(highest, offset + (run.length - 1) * access.strides.back());
      });
      sweep_.PartialOf(block_, array) = {lowest, std::vector<float>(highest + access.extent() - lowest)};
    }

    void RunTiles(const Run& run) {
      for (size_t array = 0; array < offsets_.size(); ++array)
        offsets_[array] = run.OffsetIn(tiling_.access(array));
      // No tile of a run is longer than its first.
      const int longest = tiling_.SizeOf(run, 0);
      for (const Instruction& instruction : sweep_.prologue_) Execute(instruction, 0, longest);
      for (int64_t index = 0; index < run.length; ++index) {
        const int size = tiling_.SizeOf(run, index);
        FindNextTiles(index + 1 < run.length ? index + 1 : -1, size);
        for (const Instruction& instruction : sweep_.body_) {
          Prefetch();
          Execute(instruction, index, size);
        }
      }
      for (int array : sweep_.sums_) {
        if (sweep_.arrays_[array].accumulator < 0) continue;
        float* accumulator = scratch_ + sweep_.arrays_[array].accumulator;
        AddToPartial(accumulator, array, offsets_[array], longest);
        std::fill_n(accumulator, longest, 0.0f);
      }
    }

    // The steps read and write in bursts, and memory would idle between them. So each step of a tile asks
    // for its share of the next one.
    void FindNextTiles(int64_t index, int size) {
      ahead_.clear();
      for (size_t i = 0; index >= 0 && i < offsets_.size(); ++i) {
        const Access& access = tiling_.access(i);
        const Array& array = sweep_.arrays_[i];
        if (!access.spans_all || access.steady() || array.sum) continue;
        const int bytes = BytesOf(array.format);
        const char* begin = array.data + (offsets_[i] + index * access.strides.back()) * bytes;
        const size_t steps = sweep_.body_.size();
        ahead_.push_back({begin, (size * bytes / kCacheLine + steps - 1) / steps});
      }
    }

    void Prefetch() {
      for (Ahead& ahead : ahead_) {
        for (size_t line = 0; line < ahead.lines_per_step; ++line, ahead.next += kCacheLine) {
          __builtin_prefetch(ahead.next, /*write=*/0, /*locality=*/3);
        }
      }
    }

    void Execute(const Instruction& instruction, int64_t index, int size) {
      const Slot& slot = sweep_.slots_[instruction.slot];
      Operand& tile = tiles_[instruction.slot];
      float* own = scratch_ + slot.offset;
      const int length = slot.uniform ? kLanes : size;
      if (instruction.kind == Instruction::kMap) {
        const int* operands = instruction.operands;
        sweep_.loops_.map(instruction.op, tiles_[operands[0]], tiles_[operands[1]], tiles_[operands[2]], own,
                          length);
        tile = {own, slot.uniform ? 0 : kLanes};
        return;
      }
      const Array& array = sweep_.arrays_[instruction.array];
      const Access& access = tiling_.access(instruction.array);
      const int64_t offset = offsets_[instruction.array] + index * access.strides.back();
      char* data = array.data + offset * BytesOf(array.format);
      if (instruction.kind == Instruction::kStore) {
        sweep_.loops_.store(array.format, tile.data, data, size);
      } else if (instruction.kind == Instruction::kAccumulate) {
        sweep_.Add(tile.data, scratch_ + array.accumulator, size);
      } else if (instruction.kind == Instruction::kAddTo) {
        AddToPartial(tile.data, instruction.array, offset, size);
      } else if (array.format == Format::kFloat32 && access.spans_all && size % kLanes == 0) {
        tile = {reinterpret_cast<const float*>(data), kLanes};
      } else {
        sweep_.loops_.load(array.format, data, access.rows(length), own);
        tile = {own, slot.uniform ? 0 : kLanes};
      }
    }

    void AddToPartial(const float* tile, int array, int64_t offset, int size) {
      Partial& partial = sweep_.PartialOf(block_, array);
      sweep_.loops_.add_to(tile, tiling_.access(array).rows(size), &partial.sums[offset - partial.begin]);
    }

    Sweep& sweep_;
    const Tiling& tiling_;
    std::vector<float> memory_;
    float* scratch_;
    std::vector<Operand> tiles_;
    // Of the run's first tile in each array.
    Shape offsets_;
    int64_t block_;
    std::vector<Ahead> ahead_;
  };

  const std::vector<Term>& terms_;
  const Loops& loops_;
  const Shape& shape_;
  std::vector<Array> arrays_;
  std::vector<const Shape*> shapes_;
  std::vector<int> sums_;
  std::unique_ptr<Tiling> tiling_;
  int64_t blocks_;
  // The prologue runs before each run, the body for each tile.
  std::vector<Instruction> prologue_, body_;
  std::vector<Slot> slots_;
  int scratch_size_ = 0;
  std::vector<Partial> partials_;
};

}  // namespace

std::vector<int> ReusableInputs(const Binding& binding, const std::vector<Output>& outputs, int output) {
  const std::vector<Term>& terms = binding.terms;
  const Value& value = *outputs[output].value;
  if (value.is_sum() || terms[value.term].data) return {};

  std::vector<char> elsewhere(terms.size()), here(terms.size()), read_later(terms.size());
  for (const Output& other : outputs) {
    (other.value->swept == value.swept ? here : elsewhere)[other.value->term] = true;
  }
  MarkOperands(terms, &elsewhere);
  MarkOperands(terms, &here);
  for (size_t later = value.term + 1; later < terms.size(); ++later) {
    if (!here[later]) continue;
    if (terms[later].data) {
      read_later[later] = true;
    } else {
      for (int operand : terms[later].operands) read_later[operand] = true;
    }
  }
  // Several terms may show one input, in different shapes.
  std::map<int, bool> reusable;
  for (size_t i = 0; i < terms.size(); ++i) {
    if (terms[i].input < 0) continue;
    reusable.emplace(terms[i].input, true).first->second &=
        !elsewhere[i] && !read_later[i] && Elements(terms[i].shape) == Elements(value.shape);
  }
  std::vector<int> inputs;
  for (const auto& input : reusable) {
    if (input.second) inputs.push_back(input.first);
  }
  return inputs;
}

void Compute(const Binding& binding, const std::vector<Output>& outputs, const Loops& loops,
             const Spread& spread) {
  std::vector<std::vector<Output>> sweeps;
  for (const Output& output : outputs) {
    const Value& value = *output.value;
    if (output.format == Format::kInt32) {
      const auto* sizes = static_cast<const int32_t*>(binding.terms[value.term].data);
      std::copy_n(sizes, Elements(value.shape), static_cast<int32_t*>(output.memory));
    } else if (Elements(value.swept) == 0) {
      const float of_nothing = value.is_mean ? __builtin_nanf("") : 0.0f;
      std::fill_n(static_cast<float*>(output.memory), Elements(value.shape), of_nothing);
    } else {
      auto sweep = std::find_if(sweeps.begin(), sweeps.end(), [&](const std::vector<Output>& others) {
        return others[0].value->swept == value.swept;
      });
      (sweep == sweeps.end() ? sweeps.emplace(sweep) : sweep)->push_back(output);
    }
  }
  for (const std::vector<Output>& together : sweeps) Sweep(binding, together, loops).Execute(spread);
}

}  // namespace fusion
}  // namespace castwise
