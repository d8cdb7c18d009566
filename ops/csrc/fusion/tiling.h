// Cuts a shape into tiles that fit the first-level cache, and says where each lies in each array.
//
// A tile is a contiguous piece of the shape. The tiles form a grid, which is walked in runs along its last
// axis; an array that is broadcast along that axis is the same for the whole run.
#pragma once

#include <algorithm>
#include <vector>

#include "loops.h"

namespace castwise {
namespace fusion {

constexpr int kTileSize = 1024;

// An array whose shape broadcasts to the tiled one. Unless `pitch` is 0, its rows are that many elements
// apart.
struct Layout {
  const Shape* shape;
  int64_t pitch;
};

// How tiles lie in an array.
struct Access {
  // Elements from one tile to the next, for each axis of the grid.
  Shape strides;
  // Of one tile's rows. There is only one unless the tile is spanned in part.
  std::vector<int> offsets;
  int row_length;
  bool spans_all, spans_none, spans_rows;

  bool steady() const { return strides.back() == 0; }
  Rows rows(int size) const {
    if (offsets.size() == 1) return {offsets.data(), 1, size, spans_rows};
    return {offsets.data(), size / row_length, row_length, spans_rows};
  }
  // At least as many elements as a tile covers.
  int64_t extent() const {
    return *std::max_element(offsets.begin(), offsets.end()) + (spans_rows ? row_length : 1);
  }
};

// Tiles in a row along the grid's last axis.
struct Run {
  Shape first;
  int64_t length;

  int64_t OffsetIn(const Access& access) const {
    int64_t offset = 0;
    for (size_t axis = 0; axis < first.size(); ++axis) offset += first[axis] * access.strides[axis];
    return offset;
  }
};

class Tiling {
 public:
  // The grid's outer axes are those that `arrays[outer]` spans, if it is given, so that the tiles which
  // share a part of that array follow each other. A tile has at most `capacity` elements. It has the
  // whole of as many of the last axes as fit.
  Tiling(const Shape& shape, const std::vector<Layout>& arrays, int outer, int capacity);

  const Access& access(int array) const { return accesses_[array]; }
  int64_t tiles() const { return Elements(grid_); }

  int SizeOf(const Run& run, int64_t index) const {
    const int64_t along = run.first[cut_axis_] + (cut_axis_ + 1 == grid_.size() ? index : 0);
    return along + 1 == grid_[cut_axis_] ? last_size_ : size_;
  }

  template <class Visit>
  void ForEachRun(int64_t begin, int64_t end, Visit visit) const {
    Run run{Shape(grid_.size()), 0};
    for (; begin < end; begin += run.length) {
      for (int64_t axis = grid_.size() - 1, rest = begin; axis >= 0; rest /= grid_[axis--]) {
        run.first[axis] = rest % grid_[axis];
      }
      run.length = std::min(grid_.back() - run.first.back(), end - begin);
      visit(run);
    }
  }

 private:
  Shape grid_;
  // The axis of the grid along which tiles are cut from one axis of the shape. Its last tile may be shorter.
  size_t cut_axis_;
  int size_, last_size_;
  std::vector<Access> accesses_;
};

}  // namespace fusion
}  // namespace castwise
