#include "tiling.h"

namespace castwise {
namespace fusion {
namespace {

// Drops axes of size 1, and joins neighbours that each array treats alike. A stride is 0 where an array is
// broadcast.
Shape Collapse(const Shape& shape, const std::vector<const Shape*>& arrays, std::vector<Shape>* strides) {
  Shape sizes;
  strides->resize(arrays.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    const size_t from_end = shape.size() - axis;
    const auto spans = [&](size_t i) {
      return from_end <= arrays[i]->size() && arrays[i]->end()[-from_end] != 1;
    };
    bool joins = !sizes.empty();
    for (size_t i = 0; joins && i < arrays.size(); ++i) joins = spans(i) == (*strides)[i].back();
    if (joins) {
      sizes.back() *= shape[axis];
    } else {
      sizes.push_back(shape[axis]);
      for (size_t i = 0; i < arrays.size(); ++i) (*strides)[i].push_back(spans(i));
    }
  }
  if (sizes.empty()) {
    strides->assign(arrays.size(), {1});
    return {1};
  }
  for (Shape& of_array : *strides) {
    for (int64_t axis = sizes.size() - 1, stride = 1; axis >= 0; --axis) {
      if (of_array[axis]) of_array[axis] = stride, stride *= sizes[axis];
    }
  }
  return sizes;
}

// `tile` is the sizes of the last axes, and `strides` has an entry for each.
Access WithinTile(const Shape& tile, const int64_t* strides) {
  Access access;
  access.spans_all = access.spans_none = true;
  for (size_t axis = 0; axis < tile.size(); ++axis) {
    if (tile[axis] > 1 || axis + 1 == tile.size())
      (strides[axis] ? access.spans_none : access.spans_all) = false;
  }
  access.spans_rows = strides[tile.size() - 1] != 0;
  access.offsets = {0};
  if (access.spans_all || access.spans_none) {
    access.row_length = Elements(tile);
    return access;
  }
  access.row_length = tile.back();
  for (int axis = tile.size() - 2; axis >= 0; --axis) {
    const size_t inner = access.offsets.size();
    access.offsets.resize(inner * tile[axis]);
    for (size_t i = inner; i < access.offsets.size(); ++i)
      access.offsets[i] = access.offsets[i - inner] + strides[axis];
  }
  return access;
}

}  // namespace

Tiling::Tiling(const Shape& shape, const std::vector<const Shape*>& arrays, int outer, int capacity) {
  std::vector<Shape> strides;
  const Shape sizes = Collapse(shape, arrays, &strides);

  size_t cut = sizes.size() - 1;
  int64_t inner = 1;
  while (cut > 0 && inner * sizes[cut] <= capacity) inner *= sizes[cut--];
  int64_t piece = std::min(capacity / inner, sizes[cut]);
  // A float32 input is read in place if the tile is a whole number of lanes.
  const int64_t unit = kLanes / std::min<int64_t>(inner & -inner, kLanes);
  if (piece > unit && piece < sizes[cut]) piece -= piece % unit;
  const int64_t pieces = (sizes[cut] + piece - 1) / piece;
  size_ = piece * inner;
  last_size_ = (sizes[cut] - (pieces - 1) * piece) * inner;

  std::vector<size_t> order;
  for (bool is_outer : {true, false}) {
    for (size_t axis = 0; axis <= cut; ++axis) {
      if ((outer < 0 || strides[outer][axis] != 0) != is_outer) continue;
      if (axis == cut) cut_axis_ = order.size();
      order.push_back(axis);
      grid_.push_back(axis == cut ? pieces : sizes[axis]);
    }
  }

  Shape tile(sizes.begin() + cut, sizes.end());
  tile[0] = piece;
  for (const Shape& of_array : strides) {
    accesses_.push_back(WithinTile(tile, &of_array[cut]));
    for (size_t axis : order) accesses_.back().strides.push_back(of_array[axis] * (axis == cut ? piece : 1));
  }
}

}  // namespace fusion
}  // namespace castwise
