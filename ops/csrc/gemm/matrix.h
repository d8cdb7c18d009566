// An operand of a product: the patches of some images, one for each row. A plain matrix is a row of pixels
// under a window of one.
#pragma once

#include <cstdint>

#include "engine.h"

namespace castwise {
namespace gemm {

// How a window moves along one axis of an image. Outside the image there are zeros.
struct Axis {
  int64_t pixels = 1, positions = 1, taps = 1, stride = 1, dilation = 1, padding = 0;

  int64_t PixelAt(int64_t position, int64_t tap) const {
    return position * stride + tap * dilation - padding;
  }
  bool is_plain() const { return taps == 1 && stride == 1 && padding == 0 && positions == pixels; }
};

// Half-open.
struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

struct Matrix {
  // Of the axes [images, y.pixels, x.pixels, channels], in float32 or bfloat16.
  const void* data;
  bool is_float32;
  int64_t images;
  Axis y, x;
  int64_t channels;
  // Whether a product sums over its rows, or else over its columns.
  bool sums_rows;

  static Matrix Plain(const void* data, bool is_float32, int64_t rows, int64_t columns, bool sums_rows) {
    return {data, is_float32, 1, {}, {rows, rows}, columns, sums_rows};
  }

  int64_t rows() const { return images * y.positions * x.positions; }
  int64_t columns() const { return y.taps * x.taps * channels; }
  // The sizes of the axis that is summed, and of the other.
  int64_t depth() const { return sums_rows ? rows() : columns(); }
  int64_t width() const { return sums_rows ? columns() : rows(); }
  bool is_plain() const { return y.is_plain() && x.is_plain(); }

  // Writes a rectangle of it in bfloat16.
  void Read(const Engine& engine, Range rows, Range columns, uint16_t* to, int64_t stride) const;
  // Whether a pixel is whole words, and enough of them that finding it takes less time than copying it.
  bool can_locate() const {
    return !is_float32 && channels % 2 == 0 && channels >= 16 && channels <= 2 * kMostTerms;
  }
  // Where the pixel under each of some taps begins, for some rows, tap by tap. Outside the image it is zeros.
  void Locate(Range rows, Range taps, const uint32_t** starts) const;
  // Adds up, for one line of one image, what a matrix of this one's shape has for each of its pixels.
  void Fold(const float* patches, int64_t image, int64_t pixel_y, float* line) const;
};

}  // namespace gemm
}  // namespace castwise
