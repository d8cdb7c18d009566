#include "product.h"

#include <algorithm>

#include "../runtime/buffer.h"

namespace castwise {
namespace gemm {
namespace {

// The rows of a block share each panel that comes from memory.
constexpr int64_t kFewestRows = 48, kMostRows = 192;
// The sums of a block: those that stay in the second-level cache, and the most that a thread holds.
constexpr int64_t kCachedSums = 1 << 15, kMostSums = 1 << 19;
// Waking a thread costs about as much as this many multiplications, or as packing this many numbers.
constexpr int64_t kProductsPerThread = 1 << 20, kPackedPerThread = 1 << 16;
// Below this many rows, reading the panels takes longer than multiplying.
constexpr int64_t kRowsPerRead = 8;

int64_t Pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }
int64_t Padded(int64_t size) { return Pieces(size, kTermUnit) * kTermUnit; }
int64_t PanelTerms(int64_t depth) { return Padded(Pieces(depth, 2)); }
Range Piece(int64_t index, int64_t pieces, int64_t size) {
  return {size * index / pieces, size * (index + 1) / pieces};
}

// Makes a word of each number in an even row and the one below it, straight from where the pixels lie.
void InterleaveInPlace(const Matrix& matrix, const Engine& engine, Range rows, Range columns, uint32_t* words,
                       int64_t stride) {
  static thread_local Buffer buffer;
  const int64_t channels = matrix.channels;
  const Range taps{columns.begin / channels, Pieces(columns.end, channels)};
  const auto starts = buffer.Reserve<const uint32_t*>(taps.size() * rows.size());
  matrix.Locate(rows, taps, starts);
  for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
    const int64_t begin = std::max(columns.begin, tap * channels);
    const int64_t size = std::min(columns.end, (tap + 1) * channels) - begin;
    const auto numbers = [&](int64_t row) {
      const uint32_t* pixel = starts[(tap - taps.begin) * rows.size() + row];
      return reinterpret_cast<const uint16_t*>(pixel) + (begin - tap * channels);
    };
    for (int64_t row = 0; row < rows.size(); row += 2)
      engine.interleave(numbers(row), numbers(row + 1), words + row / 2 * stride + (begin - columns.begin),
                        size);
  }
}

// Writes a part of an operand as words, in the order in which it is stored. `stride` leaves room to pad the
// words of each line to a multiple of kTermUnit. Both they and the lines are padded with zeros.
void ReadWords(const Matrix& matrix, const Engine& engine, Range along, Range summed, uint32_t* words,
               int64_t stride, bool pads_lines) {
  const int64_t terms = Pieces(summed.size(), 2), lines = matrix.sums_rows ? terms : along.size();
  const int64_t used = matrix.sums_rows ? along.size() : summed.size() / 2;
  for (int64_t line = 0; used < stride && line < lines; ++line)
    std::fill(words + line * stride + used, words + (line + 1) * stride, 0);
  if (pads_lines) std::fill(words + lines * stride, words + Padded(lines) * stride, 0);
  if (!matrix.sums_rows)
    return matrix.Read(engine, along, summed, reinterpret_cast<uint16_t*>(words), 2 * stride);

  static thread_local Buffer buffer;
  const int64_t width = along.size(), rows = 2 * kTermUnit;
  uint16_t* numbers = buffer.Reserve<uint16_t>(rows * width);
  for (int64_t first = summed.begin; first < summed.end; first += rows) {
    const int64_t count = std::min(rows, summed.end - first);
    if (count % 2 == 0 && matrix.can_locate()) {
      InterleaveInPlace(matrix, engine, {first, first + count}, along, words, stride);
      words += count / 2 * stride;
      continue;
    }
    matrix.Read(engine, {first, first + count}, along, numbers, width);
    if (count % 2) std::fill_n(numbers + count * width, width, 0);
    for (int64_t row = 0; row < count; row += 2, words += stride)
      engine.interleave(numbers + row * width, numbers + (row + 1) * width, words, width);
  }
}

// The same, with lines and words swapped.
void ReadTransposed(const Matrix& matrix, const Engine& engine, Range along, Range summed, uint32_t* words,
                    int64_t stride) {
  static thread_local Buffer buffer;
  // A piece at a time, which stays in the first-level cache.
  const int64_t piece = 2 * (matrix.sums_rows ? 2 * kTermUnit : 8 * kTermUnit), width = Padded(along.size());
  uint32_t* stored = buffer.Reserve<uint32_t>(piece / 2 * width);
  for (int64_t first = summed.begin; first < summed.end; first += piece) {
    const Range part{first, std::min(first + piece, summed.end)};
    const int64_t terms = PanelTerms(part.size()), done = (first - summed.begin) / 2;
    if (matrix.sums_rows) {
      ReadWords(matrix, engine, along, part, stored, width, true);
      engine.transpose(stored, terms, width, words + done, stride);
    } else {
      ReadWords(matrix, engine, along, part, stored, terms, true);
      engine.transpose(stored, width, terms, words + done * stride, stride);
    }
  }
}

}  // namespace

int64_t PackedSize(const Matrix& right) {
  return Pieces(right.width(), kPanel) * PanelTerms(right.depth()) * kPanel;
}

void Pack(const Matrix& right, const Engine& engine, const Threads& threads, uint32_t* panels) {
  const int64_t depth = right.depth(), count = Pieces(right.width(), kPanel), terms = PanelTerms(depth);
  // Tasks follow the operand through memory.
  const int64_t piece = 2 * (right.sums_rows ? kTermUnit : kMostTerms), pieces = Pieces(depth, piece);
  ParallelFor(threads, count * pieces, depth * right.width() / kPackedPerThread, [&](int64_t task) {
    const int64_t panel = right.sums_rows ? task % count : task / pieces;
    const int64_t first = (right.sums_rows ? task / count : task % pieces) * piece;
    const Range along{panel * kPanel, std::min((panel + 1) * kPanel, right.width())};
    const Range summed{first, std::min(first + piece, depth)};
    uint32_t* words = panels + (panel * terms + first / 2) * kPanel;
    if (right.sums_rows) return ReadWords(right, engine, along, summed, words, kPanel, true);
    if (along.size() < kPanel) std::fill_n(words, PanelTerms(summed.size()) * kPanel, 0);
    ReadTransposed(right, engine, along, summed, words, kPanel);
  });
}

int64_t Product::Workers() const {
  return static_cast<double>(std::max(rows(), kRowsPerRead)) * columns_ * left_.depth() / kProductsPerThread;
}

int64_t Product::Blocks(const Threads& threads) const {
  const int64_t workers = std::max<int64_t>(1, std::min<int64_t>(Workers(), threads.size()));
  if (columns_ * kFewestRows > kMostSums || rows() < workers * kFewestRows) return 0;
  // Few weights stay in the cache, so there the sums should too.
  const bool has_many_weights = columns_ * left_.depth() > 4 * kCachedSums;
  const int64_t wanted = (has_many_weights ? kMostSums : kCachedSums) / std::max<int64_t>(columns_, 1);
  const int64_t height = std::max(kFewestRows, std::min(wanted, kMostRows));
  return Pieces(Pieces(rows(), height), workers) * workers;
}

const float* Product::Rows(Range rows) const {
  static thread_local Buffer buffer;
  float* result = buffer.Reserve<float>(rows.size() * columns_);
  Multiply(rows, {0, Pieces(columns_, kPanel)}, result);
  return result;
}

void Product::Compute(float* result, const Threads& threads) const {
  const int64_t panels = Pieces(columns_, kPanel), enough = 4 * threads.size();
  if (panels == 0 || rows() == 0) return;
  const int64_t blocks =
      std::max(Pieces(rows(), kMostRows), std::min(enough / panels, rows() / (kFewestRows / 2)));
  // Each group of panels has to copy the left operand, unless that is read in place.
  const int64_t groups =
      std::min(panels, Pieces(ReadsInPlace() || Gathers() ? 4 * enough : enough / 2, blocks));
  ParallelFor(threads, blocks * groups, Workers(), [&](int64_t task) {
    const Range rows = Piece(task / groups, blocks, this->rows());
    Multiply(rows, Piece(task % groups, groups, panels), result + rows.begin * columns_);
  });
}

bool Product::ReadsInPlace() const {
  return left_.is_plain() && !left_.is_float32 && !left_.sums_rows && left_.depth() % 2 == 0;
}

bool Product::Gathers() const {
  return engine_.gathers && !left_.is_plain() && !left_.sums_rows && left_.can_locate();
}

void Product::Multiply(Range rows, Range panels, float* result) const {
  static thread_local Buffer buffer;
  const int64_t depth = left_.depth(), terms = Pieces(depth, 2), panel_size = PanelTerms(depth) * kPanel;
  for (int64_t row = 0; depth == 0 && row < rows.size(); ++row) {
    float* sums = result + row * columns_;
    std::fill(sums + panels.begin * kPanel, sums + std::min(panels.end * kPanel, columns_), 0.0f);
  }
  // A piece has whole pixels if they are gathered.
  const int64_t unit = Gathers() ? left_.channels / 2 : kTermUnit, units = Pieces(terms, unit);
  const int64_t piece = depth ? unit * Pieces(units, Pieces(units, kMostTerms / unit)) : 1;
  for (int64_t first = 0; first < terms; first += piece) {
    Tile tile{rows.size(), 0, std::min(piece, terms - first)};
    const Range summed{2 * first, std::min(2 * (first + piece), depth)};
    if (ReadsInPlace()) {
      tile.left = static_cast<const uint32_t*>(left_.data) + rows.begin * terms + first;
      tile.left_stride = terms;
    } else if (Gathers()) {
      tile.parts = tile.terms / unit, tile.terms = unit;
      const auto starts = buffer.Reserve<const uint32_t*>(tile.parts * rows.size());
      left_.Locate(rows, {first / unit, first / unit + tile.parts}, starts);
      tile.starts = starts;
    } else {
      // With an odd number of cache lines, rows do not compete for the same ones.
      tile.left_stride = left_.sums_rows ? (kMostTerms | kTermUnit) : piece;
      uint32_t* words = buffer.Reserve<uint32_t>(Padded(rows.size()) * tile.left_stride);
      if (left_.sums_rows) {
        ReadTransposed(left_, engine_, rows, summed, words, tile.left_stride);
      } else {
        ReadWords(left_, engine_, rows, summed, words, tile.left_stride, false);
      }
      tile.left = words;
    }
    tile.sums_stride = columns_, tile.adds = first > 0;
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      tile.columns = std::min<int64_t>(kPanel, columns_ - panel * kPanel);
      tile.panel = panels_ + panel * panel_size + first * kPanel;
      tile.sums = result + panel * kPanel;
      const bool turns = panel + 1 == panels.end && first + piece < terms;
      tile.next = turns                    ? panels_ + panels.begin * panel_size + (first + piece) * kPanel
                  : panel + 1 < panels.end ? tile.panel + panel_size
                                           : panels_ + panels.end * panel_size;
      engine_.multiply(tile);
    }
  }
}

}  // namespace gemm
}  // namespace castwise
