#include "tiling.h"

namespace castwise {
namespace fusion {
namespace {

// Drops axes of size 1, and joins neighbours that each array treats alike. A stride is 0 where an array is
// broadcast.
Shape Collapse(const Shape& shape, const std::vector<Layout>& arrays, std::vector<Shape>* strides) {
  Shape sizes, extents(arrays.size(), 1), along(arrays.size());
  strides->resize(arrays.size());
  for (size_t from_end = 1; from_end <= shape.size(); ++from_end) {
    const int64_t size = shape.end()[-from_end];
    bool joins = !sizes.empty(), is_apart = false;
    for (size_t i = 0; i < arrays.size(); ++i) {
      const Shape& own = *arrays[i].shape;
      const bool spans = from_end <= own.size() && own.end()[-from_end] != 1;
      along[i] = spans ? extents[i] : 0;
      extents[i] *= from_end == 1 && arrays[i].pitch ? arrays[i].pitch : spans ? size : 1;
      joins = joins && along[i] == (*strides)[i].back() * sizes.back();
      is_apart |= from_end == 1 && arrays[i].pitch;
    }
    // Along the last axis that is left, the elements of each array lie side by side.
    if (size == 1 && !is_apart) continue;
    if (joins) {
      sizes.back() *= size;
    } else {
      sizes.push_back(size);
      for (size_t i = 0; i < arrays.size(); ++i) (*strides)[i].push_back(size == 1 ? 1 : along[i]);
    }
  }
  if (sizes.empty()) {
    strides->assign(arrays.size(), {1});
    return {1};
  }
  std::reverse(sizes.begin(), sizes.end());
  for (Shape& of_array : *strides) std::reverse(of_array.begin(), of_array.end());
  return sizes;
}

// `tile` is the sizes of the last axes, and `strides` has an entry for each.
Access WithinTile(const Shape& tile, const int64_t* strides) {
  Access access;
  access.spans_all = access.spans_none = true;
  for (int64_t axis = tile.size() - 1, dense = 1; axis >= 0; dense *= tile[axis--]) {
    if (tile[axis] == 1 && axis + 1 < static_cast<int64_t>(tile.size())) continue;
    access.spans_none &= strides[axis] == 0;
    access.spans_all &= strides[axis] == dense;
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

Tiling::Tiling(const Shape& shape, const std::vector<Layout>& arrays, int outer, int capacity) {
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
