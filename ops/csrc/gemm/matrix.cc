#include "matrix.h"

#include <algorithm>
#include <cstring>

namespace castwise {
namespace gemm {

void Matrix::Read(const Engine& engine, Range rows, Range columns, uint16_t* to, int64_t stride) const {
  const auto copy = [&](int64_t from, uint16_t* place, int64_t size) {
    if (is_float32) return engine.narrow(static_cast<const float*>(data) + from, place, size);
    std::memcpy(place, static_cast<const uint16_t*>(data) + from, size * sizeof(uint16_t));
  };
  if (is_plain()) {
    for (int64_t row = rows.begin; row < rows.end; ++row, to += stride)
      copy(row * channels + columns.begin, to, columns.size());
    return;
  }
  // A span is those taps of one line of the window that lie side by side in the image.
  const int64_t joined = x.dilation == 1 ? x.taps : 1, span = joined * channels, line = x.pixels * channels;
  const int64_t first_tap = columns.begin / span * joined, skipped = columns.begin % span;
  const int64_t first_down = first_tap / x.taps, first_across = first_tap % x.taps;
  int64_t at_x = rows.begin % x.positions, at_y = rows.begin / x.positions % y.positions;
  int64_t image = rows.begin / x.positions / y.positions;
  for (int64_t row = rows.begin; row < rows.end; ++row, to += stride) {
    int64_t down = first_down, across = first_across;
    for (int64_t done = 0, skip = skipped; done < columns.size(); skip = 0) {
      const int64_t size = std::min(span - skip, columns.size() - done);
      const int64_t pixel_y = y.PixelAt(at_y, down), start = x.PixelAt(at_x, across) * channels + skip;
      const int64_t begin = std::max<int64_t>(start, 0), end = std::min(start + size, line);
      const bool meets_image = pixel_y >= 0 && pixel_y < y.pixels && begin < end;
      if (!meets_image || end - begin < size) std::memset(to + done, 0, size * sizeof(uint16_t));
      if (meets_image)
        copy((image * y.pixels + pixel_y) * line + begin, to + done + begin - start, end - begin);
      done += size;
      if ((across += joined) == x.taps) across = 0, ++down;
    }
    if (++at_x == x.positions) at_x = 0, ++at_y;
    if (at_y == y.positions) at_y = 0, ++image;
  }
}

void Matrix::Locate(Range rows, Range taps, const uint32_t** starts) const {
  static const uint32_t zeros[kMostTerms] = {};
  const uint32_t* const pixels = static_cast<const uint32_t*>(data);
  const int64_t words = channels / 2, width = x.pixels, stride = x.stride;
  const int64_t first_down = taps.begin / x.taps, first_across = taps.begin % x.taps;
  int64_t at_x = rows.begin % x.positions, at_y = rows.begin / x.positions % y.positions;
  int64_t image = rows.begin / x.positions / y.positions;
  // A line of positions at a time.
  for (int64_t done = 0, count; done < rows.size(); done += count, at_x = 0) {
    count = std::min(x.positions - at_x, rows.size() - done);
    for (int64_t tap = 0, down = first_down, across = first_across; tap < taps.size(); ++tap) {
      const int64_t pixel_y = y.PixelAt(at_y, down), line = (image * y.pixels + pixel_y) * width;
      const uint64_t inside = pixel_y >= 0 && pixel_y < y.pixels ? width : 0;
      const uint32_t** to = starts + tap * rows.size() + done;
      for (int64_t i = 0, pixel_x = x.PixelAt(at_x, across); i < count; ++i, pixel_x += stride)
        to[i] = static_cast<uint64_t>(pixel_x) < inside ? pixels + (line + pixel_x) * words : zeros;
      if (++across == x.taps) across = 0, ++down;
    }
    if (++at_y == y.positions) at_y = 0, ++image;
  }
}

void Matrix::Fold(const float* patches, int64_t image, int64_t pixel_y, float* line) const {
  std::fill_n(line, x.pixels * channels, 0.0f);
  for (int64_t down = 0; down < y.taps; ++down) {
    const int64_t at_y = (pixel_y - y.PixelAt(0, down)) / y.stride;
    if (at_y < 0 || at_y >= y.positions || y.PixelAt(at_y, down) != pixel_y) continue;
    for (int64_t at_x = 0; at_x < x.positions; ++at_x) {
      const float* patch = patches + ((image * y.positions + at_y) * x.positions + at_x) * columns();
      for (int64_t across = 0; across < x.taps; ++across) {
        const int64_t pixel_x = x.PixelAt(at_x, across);
        if (pixel_x < 0 || pixel_x >= x.pixels) continue;
        const float* terms = patch + (down * x.taps + across) * channels;
        float* __restrict sums = line + pixel_x * channels;
        for (int64_t i = 0, size = channels; i < size; ++i) sums[i] += terms[i];
      }
    }
  }
}

}  // namespace gemm
}  // namespace castwise
