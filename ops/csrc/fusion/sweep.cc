#include "sweep.h"

#include <algorithm>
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
// From this length on, a row that is reduced is a tile of its own, so what follows is computed once for it.
constexpr int kLongRow = 256;

// Marks the terms that those already marked are computed from.
void MarkOperands(const std::vector<Term>& terms, std::vector<char>* needed) {
  for (int term = terms.size() - 1; term >= 0; --term) {
    if (!(*needed)[term] || terms[term].is_array()) continue;
    for (int operand : terms[term].operands) (*needed)[operand] = true;
  }
}

std::vector<char> Needed(const std::vector<Term>& terms, const std::vector<Output>& outputs) {
  std::vector<char> needed(terms.size());
  for (const Output& output : outputs) needed[output.value->term] = true;
  MarkOperands(terms, &needed);
  return needed;
}

bool ReducesRows(Op op) { return op == Op::kRowSum || op == Op::kRowMax; }

// The outputs of one sweep.
struct Together {
  const Shape* shape;
  const Reduction* rows;
  std::vector<Output> outputs;
  bool has_product;
};

// Returns the index of the sweep that the output has joined.
size_t Join(const std::vector<Term>& terms, const Output& output, std::vector<Together>* sweeps) {
  const Reduction* rows = terms[output.value->term].rows;
  const Shape& shape = rows ? rows->whole : output.value->swept;
  auto sweep = std::find_if(sweeps->begin(), sweeps->end(), [&](const Together& other) {
    return *other.shape == shape && (!rows || !other.rows || rows == other.rows);
  });
  if (sweep == sweeps->end()) sweep = sweeps->insert(sweep, {&shape});
  if (rows) sweep->rows = rows;
  sweep->outputs.push_back(output);
  return sweep - sweeps->begin();
}

struct Instruction {
  // kStoreRows stores one element of each row.
  enum Kind { kLoad, kMap, kStore, kStoreRows, kAccumulate, kAddTo } kind;
  // The slot that is written, or for the last four kinds read.
  int slot;
  // For all kinds but kMap: the index of the array in the tiling.
  int array;
  Op op;
  int operands[3];
};

// A term's tile. Its offset is in a thread's scratch memory.
struct Slot {
  int64_t offset;
  // Whether it is the same for a whole run, and for a whole tile.
  bool steady, uniform;
};

struct Array {
  // Null for a product that is computed block by block.
  char* data;
  Format format;
  // Only for a sum.
  const Value* sum;
  int64_t accumulator;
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
  Sweep(const Binding& binding, const Together& together, const Loops& loops, const Threads& threads)
      : terms_(binding.terms),
        loops_(loops),
        threads_(threads),
        shape_(*together.shape),
        product_(together.has_product && !binding.product.data ? binding.product.matrix : nullptr),
        row_length_(together.rows ? together.rows->length() : 0),
        capacity_(row_length_ < kLongRow ? kTileSize : row_length_) {
    // An array of this shape keeps the rows' axes apart from the others.
    if (together.rows) AddArray(together.rows->kept, nullptr, Format::kFloat32);
    ListInstructions(together.outputs, binding.product.data);
    ChooseBlocks();
    Schedule();
  }

  void Execute() {
    partials_.resize(sums_.empty() ? 0 : blocks_ * arrays_.size());
    const int64_t workers =
        std::max(Elements(shape_) / kElementsPerThread, product_ ? product_->Workers() : 0);
    Share(threads_, blocks_, workers, [&](auto take) {
      Worker worker(*this);
      for (int64_t block; (block = take()) >= 0;) worker.RunBlock(block);
    });
    for (int array : sums_) Combine(array);
  }

 private:
  int AddArray(const Shape& shape, const void* data, Format format, const Value* sum = nullptr,
               int64_t pitch = 0) {
    layouts_.push_back({&shape, pitch});
    arrays_.push_back({static_cast<char*>(const_cast<void*>(data)), format, sum, -1});
    return arrays_.size() - 1;
  }

  // Lists the needed terms in order, each followed by the outputs that are made from it. A slot has the
  // number of its term.
  void ListInstructions(const std::vector<Output>& outputs, const float* product) {
    std::vector<char> needed = Needed(terms_, outputs), loaded(terms_.size());
    const auto load = [&](int index) {
      const Term& term = terms_[index];
      if (!term.is_array() || loaded[index]) return;
      loaded[index] = true;
      const int array =
          AddArray(term.shape, term.data ? term.data : product, term.format, nullptr, term.pitch);
      if (!term.data) product_array_ = array;
      body_.push_back({Instruction::kLoad, index, array});
    };
    for (int index = 0; index < static_cast<int>(terms_.size()); ++index) {
      if (!needed[index]) continue;
      if (!terms_[index].is_array()) {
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
          const Shape& shape = output.value->swept;
          body_.push_back({shape == shape_ ? Instruction::kStore : Instruction::kStoreRows, index,
                           AddArray(shape, output.memory, output.format)});
        }
      }
    }
  }

  // The grid keeps the blocks' shares of the largest sum apart. Each block may need all of any other.
  void ChooseBlocks() {
    const auto size_of = [&](int array) { return Elements(*layouts_[array].shape); };
    int largest = -1;
    for (int array : sums_) largest = largest < 0 || size_of(array) > size_of(largest) ? array : largest;
    // A product's blocks are whole rows, so there the tiles stay in order.
    tiling_.reset(new Tiling(shape_, layouts_, product_ ? -1 : largest, capacity_));
    int64_t block_size = kBlockSize;
    for (int array : sums_) block_size = array == largest ? block_size : std::max(block_size, size_of(array));
    blocks_ = std::max<int64_t>(1, std::min({Elements(shape_) / block_size, kMaxBlocks, tiling_->tiles()}));
    if (product_) blocks_ = std::min(product_->Blocks(threads_), tiling_->tiles());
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
    std::vector<int64_t> free;
    const int64_t tile_size = (capacity_ + kLanes - 1) / kLanes * kLanes;
    const auto allocate = [&](int64_t size) { return (scratch_size_ += size) - size; };
    const auto release = [&](int slot, size_t at) {
      if (last_use[slot] != at || slots_[slot].steady || slots_[slot].uniform) return;
      free.push_back(slots_[slot].offset);
      last_use[slot] = -1;
    };
    const auto define = [&](const Instruction& instruction, bool steady, bool uniform) {
      const bool reuses = !steady && !uniform && !free.empty();
      slots_[instruction.slot] = {reuses ? free.back() : allocate(uniform ? kLanes : tile_size), steady,
                                  uniform};
      if (reuses) free.pop_back();
      (steady ? prologue_ : body_).push_back(instruction);
    };

    // The slot itself, or one that has its value for every element.
    const auto spread_out = [&](int slot) {
      if (!slots_[slot].uniform) return slot;
      const int copy = slots_.size();
      slots_.emplace_back();
      define({Instruction::kMap, copy, -1, Op::kCopy, {slot, slot, slot}}, slots_[slot].steady, false);
      return copy;
    };

    std::vector<Instruction> listed;
    listed.swap(body_);
    for (size_t i = 0; i < listed.size(); ++i) {
      Instruction next = listed[i];
      if (next.kind == Instruction::kLoad) {
        define(next, tiling_->access(next.array).steady(), tiling_->access(next.array).spans_none);
      } else if (next.kind == Instruction::kMap && ReducesRows(next.op)) {
        const int read = next.operands[0];
        std::fill_n(next.operands, 3, spread_out(read));
        release(read, i);
        define(next, slots_[read].steady, row_length_ == capacity_);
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
        if (next.kind != Instruction::kStoreRows) next.slot = spread_out(read);
        // Adding whole tiles is cheaper than adding short rows, so that waits for the end of the run.
        if (next.kind == Instruction::kAddTo && tiling_->access(next.array).steady() &&
            !tiling_->access(next.array).spans_all && !tiling_->access(next.array).spans_none) {
          next.kind = Instruction::kAccumulate;
          arrays_[next.array].accumulator = allocate(tile_size);
        }
        body_.push_back(next);
        release(read, i);
      }
    }
  }

  int64_t FirstTile(int64_t block) const { return tiling_->tiles() * block / blocks_; }
  Partial& PartialOf(int64_t block, int array) { return partials_[block * arrays_.size() + array]; }

  void Combine(int array) {
    float* total = reinterpret_cast<float*>(arrays_[array].data);
    const int64_t size = Elements(*layouts_[array].shape);
    const bool is_mean = arrays_[array].sum->is_mean;
    const float terms = Elements(shape_) / size;
    ParallelFor(threads_, (size + kBlockSize - 1) / kBlockSize, size / kElementsPerThread,
                [&](int64_t piece) {
                  const int64_t begin = piece * kBlockSize, end = std::min(begin + kBlockSize, size);
                  std::fill(total + begin, total + end, 0.0f);
                  for (int64_t block = 0; block < blocks_; ++block) {
                    const Partial& partial = PartialOf(block, array);
                    const int64_t from = std::max(begin, partial.begin);
                    const int64_t to = std::min<int64_t>(end, partial.begin + partial.sums.size());
                    if (from < to) Add(&partial.sums[from - partial.begin], total + from, to - from);
                  }
                  for (int64_t i = begin; is_mean && i < end; ++i) total[i] /= terms;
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
      if (sweep_.product_) {
        const int64_t columns = sweep_.product_->columns(), first = FirstElement(begin) / columns;
        product_ = sweep_.product_->Rows({first, (FirstElement(end) + columns - 1) / columns});
        product_begin_ = first * columns;
      }
      tiling_.ForEachRun(begin, end, [&](const Run& run) { RunTiles(run); });
    }

   private:
    int64_t FirstElement(int64_t tile) const {
      int64_t offset = Elements(sweep_.shape_);
      tiling_.ForEachRun(tile, std::min(tile + 1, tiling_.tiles()), [&](const Run& run) {
        offset = run.OffsetIn(tiling_.access(sweep_.product_array_));
      });
      return offset;
    }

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
        if (!access.spans_all || access.steady() || array.sum || !array.data) continue;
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
      const int length = slot.uniform ? kLanes : size, row_length = sweep_.row_length_;
      if (instruction.kind == Instruction::kMap) {
        const int* operands = instruction.operands;
        if (ReducesRows(instruction.op)) {
          sweep_.loops_.reduce(instruction.op, tiles_[operands[0]].data, size / row_length, row_length, own,
                               slot.uniform ? kLanes : row_length);
        } else {
          sweep_.loops_.map(instruction.op, tiles_[operands[0]], tiles_[operands[1]], tiles_[operands[2]],
                            own, length);
        }
        tile = {own, slot.uniform ? 0 : kLanes};
        return;
      }
      const Array& array = sweep_.arrays_[instruction.array];
      const Access& access = tiling_.access(instruction.array);
      const int64_t offset = offsets_[instruction.array] + index * access.strides.back();
      char* data = array.data
                       ? array.data + offset * BytesOf(array.format)
                       : reinterpret_cast<char*>(const_cast<float*>(product_ + (offset - product_begin_)));
      if (instruction.kind == Instruction::kStore) {
        sweep_.loops_.store(array.format, tile.data, data, size);
      } else if (instruction.kind == Instruction::kStoreRows) {
        for (int i = 0; i < size; i += row_length, data += BytesOf(array.format))
          sweep_.loops_.store(array.format, tile.data + (slot.uniform ? 0 : i), data, 1);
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
    // The block's rows of the product, and the index of their first element.
    const float* product_;
    int64_t product_begin_;
  };

  const std::vector<Term>& terms_;
  const Loops& loops_;
  const Threads& threads_;
  const Shape& shape_;
  // Null unless it is computed block by block.
  const gemm::Product* const product_;
  // The length is 0 if no rows are reduced.
  const int row_length_, capacity_;
  int product_array_ = -1;
  std::vector<Array> arrays_;
  std::vector<Layout> layouts_;
  std::vector<int> sums_;
  std::unique_ptr<Tiling> tiling_;
  int64_t blocks_;
  // The prologue runs before each run, the body for each tile.
  std::vector<Instruction> prologue_, body_;
  std::vector<Slot> slots_;
  int64_t scratch_size_ = 0;
  std::vector<Partial> partials_;
};

}  // namespace

std::vector<int> ReusableInputs(const Binding& binding, const std::vector<Output>& outputs, int output) {
  const std::vector<Term>& terms = binding.terms;
  const Value& value = *outputs[output].value;
  const Reduction* rows = terms[value.term].rows;
  if (value.is_sum() || terms[value.term].is_array() || (rows && rows->whole != value.swept)) return {};

  std::vector<Together> sweeps;
  std::vector<size_t> sweep_of;
  for (const Output& other : outputs) sweep_of.push_back(Join(terms, other, &sweeps));
  std::vector<char> elsewhere(terms.size()), here(terms.size()), read_later(terms.size());
  for (size_t i = 0; i < outputs.size(); ++i)
    (sweep_of[i] == sweep_of[output] ? here : elsewhere)[outputs[i].value->term] = true;
  MarkOperands(terms, &elsewhere);
  MarkOperands(terms, &here);
  for (size_t later = value.term + 1; later < terms.size(); ++later) {
    if (!here[later]) continue;
    if (terms[later].is_array()) {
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

void Compute(Binding* binding, const std::vector<Output>& outputs, const Loops& loops, const Threads& threads,
             bool is_last) {
  const std::vector<Term>& terms = binding->terms;
  auto& product = binding->product;
  std::vector<Output> swept;
  for (const Output& output : outputs) {
    const Value& value = *output.value;
    const bool is_product = terms[value.term].op == Op::kProduct && !value.is_sum() &&
                            output.format == Format::kFloat32 &&
                            Elements(value.shape) == Elements(product.shape);
    if (output.format == Format::kInt32) {
      const auto* sizes = static_cast<const int32_t*>(terms[value.term].data);
      std::copy_n(sizes, Elements(value.shape), static_cast<int32_t*>(output.memory));
    } else if (Elements(value.swept) == 0) {
      const float of_nothing = value.is_mean ? __builtin_nanf("") : 0.0f;
      std::fill_n(static_cast<float*>(output.memory), Elements(value.shape), of_nothing);
    } else if (is_product && !product.data) {
      product.matrix->Compute(static_cast<float*>(output.memory), threads);
      product.data = static_cast<float*>(output.memory);
    } else {
      swept.push_back(output);
    }
  }
  std::vector<Together> sweeps;
  for (const Output& output : swept) Join(terms, output, &sweeps);

  int readers = 0;
  for (Together& sweep : sweeps) {
    const std::vector<char> needed = Needed(terms, sweep.outputs);
    for (size_t i = 0; i < terms.size(); ++i) {
      if (!needed[i] || terms[i].op != Op::kProduct || product.data) continue;
      // Where it is broadcast, each block is read more than once.
      readers += !sweep.has_product + (Elements(*sweep.shape) != Elements(product.shape));
      sweep.has_product = true;
    }
  }
  if (readers && !(readers == 1 && is_last && product.matrix->Blocks(threads))) {
    float* memory = binding->allocate(Elements(product.shape));
    product.matrix->Compute(memory, threads);
    product.data = memory;
  }
  for (const Together& sweep : sweeps) Sweep(*binding, sweep, loops, threads).Execute();
}

}  // namespace fusion
}  // namespace castwise
