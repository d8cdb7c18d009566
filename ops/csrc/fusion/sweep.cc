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

bool IsStep(const Program& program, int value, bool (*test)(Op)) {
  return value >= program.inputs && test(program.step(value).op);
}

bool IsShape(Op op) { return op == Op::kShape; }
bool IsMean(Op op) { return op == Op::kMean || op == Op::kMeanKeepDims; }

// The value whose tiles make up a result.
const Value& Swept(const Program& program, const Binding& binding, int result) {
  const int value = program.results[result];
  return binding.values[IsStep(program, value, IsReduction) ? program.step(value).operands[0] : value];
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

// A value's tile. Its offset is in a thread's scratch memory.
struct Slot {
  int offset;
  // Whether it is the same for a whole run, and for a whole tile.
  bool steady, uniform;
};

struct Array {
  char* data;
  Format format;
  // Only for a sum.
  int result, accumulator;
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
  Sweep(const Program& program, const Binding& binding, const std::vector<int>& results,
        const std::vector<void*>& memory, const Loops& loops)
      : program_(program),
        binding_(binding),
        loops_(loops),
        shape_(Swept(program, binding, results[0]).shape) {
    ListInstructions(results, memory);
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
  int AddArray(const Shape& shape, const void* data, Format format, int result = -1) {
    shapes_.push_back(&shape);
    arrays_.push_back({static_cast<char*>(const_cast<void*>(data)), format, result, -1});
    return arrays_.size() - 1;
  }

  // Lists the needed steps in order, each followed by the results that are made from it. A slot has the
  // number of its value.
  void ListInstructions(const std::vector<int>& results, const std::vector<void*>& memory) {
    const std::vector<Value>& values = binding_.values;
    std::vector<char> needed(values.size()), loaded(values.size());
    for (int result : results) needed[Swept(program_, binding_, result).source] = true;
    for (int value = values.size() - 1; value >= program_.inputs; --value) {
      if (!needed[value] || values[value].data) continue;
      for (int operand : program_.step(value).operands) needed[values[operand].source] = true;
    }
    const auto load = [&](int value) {
      if (!values[value].data || loaded[value]) return;
      loaded[value] = true;
      body_.push_back({Instruction::kLoad, value,
                       AddArray(values[value].shape, values[value].data, values[value].format)});
    };
    for (int value = 0; value < static_cast<int>(values.size()); ++value) {
      if (!needed[value]) continue;
      if (!values[value].data) {
        const Step& step = program_.step(value);
        Instruction map{Instruction::kMap, value, -1, step.op};
        for (size_t i = 0; i < 3; ++i)
          load(map.operands[i] = values[step.operands[i % step.operands.size()]].source);
        body_.push_back(map);
      }
      for (int result : results) {
        if (Swept(program_, binding_, result).source != value) continue;
        load(value);
        const Value& made = values[program_.results[result]];
        if (Elements(made.shape) == Elements(shape_)) {
          body_.push_back({Instruction::kStore, value,
                           AddArray(shape_, memory[result], program_.result_formats[result])});
        } else {
          sums_.push_back(AddArray(made.kept, memory[result], Format::kFloat32, result));
          body_.push_back({Instruction::kAddTo, value, sums_.back()});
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
    slots_.resize(binding_.values.size());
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
    const bool is_mean = IsStep(program_, program_.results[arrays_[array].result], IsMean);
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
        if (!access.spans_all || access.steady() || array.result >= 0) continue;
        const int bytes = BytesOf(array.format);
        const char* begin = array.data + (offsets_[i] + index * access.strides.back()) * bytes;
        const size_t steps = sweep_.body_.size();
        ahead_.push_back({begin, (size * bytes / kCacheLine + steps - 1) / steps});
      }
    }

    void Prefetch() {
      for (Ahead& ahead : ahead_) {
        for (size_t line = 0; line < ahead.lines_per_step; ++line, ahead.next += kCacheLine) {
          __builtin_prefetch(ahead.next, /*write=*/0, /*locality=*/2);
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

  const Program& program_;
  const Binding& binding_;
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

std::vector<int> ReusableInputs(const Program& program, const Binding& binding, int result) {
  const std::vector<Value>& values = binding.values;
  const int value = program.results[result], written = values[value].source;
  if (IsStep(program, value, IsShape) || IsStep(program, value, IsReduction) || values[written].data)
    return {};

  for (size_t other = 0; other < program.results.size(); ++other) {
    const bool is_swept = !IsStep(program, program.results[other], IsShape);
    if (is_swept && Swept(program, binding, other).shape != values[value].shape) return {};
  }
  // Results that are made straight from an input come before all steps.
  std::vector<char> read_later(values.size());
  for (size_t later = written + 1; later < values.size(); ++later) {
    if (values[later].source != static_cast<int>(later) || program.step(later).op >= Op::kConstant) continue;
    for (int operand : program.step(later).operands) read_later[values[operand].source] = true;
  }
  std::vector<int> reusable;
  for (int input = 0; input < program.inputs; ++input) {
    if (!read_later[input] && values[input].shape == values[value].shape) reusable.push_back(input);
  }
  return reusable;
}

void Compute(const Program& program, const Binding& binding, const std::vector<void*>& results,
             const Loops& loops, const Spread& spread) {
  std::vector<std::vector<int>> sweeps;
  for (size_t result = 0; result < results.size(); ++result) {
    const int value = program.results[result];
    const Shape& shape = Swept(program, binding, result).shape;
    if (IsStep(program, value, IsShape)) {
      const Shape& asked = binding.values[program.step(value).operands[0]].shape;
      std::copy(asked.begin(), asked.end(), static_cast<int32_t*>(results[result]));
    } else if (Elements(shape) == 0) {
      const float of_nothing = IsStep(program, value, IsMean) ? __builtin_nanf("") : 0.0f;
      std::fill_n(static_cast<float*>(results[result]), Elements(binding.values[value].shape), of_nothing);
    } else {
      auto sweep = std::find_if(sweeps.begin(), sweeps.end(), [&](const std::vector<int>& others) {
        return Swept(program, binding, others[0]).shape == shape;
      });
      (sweep == sweeps.end() ? sweeps.emplace(sweep) : sweep)->push_back(result);
    }
  }
  for (const std::vector<int>& together : sweeps)
    Sweep(program, binding, together, results, loops).Execute(spread);
}

}  // namespace fusion
}  // namespace castwise
