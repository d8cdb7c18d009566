#include "forms.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace castwise {
namespace gemm {
namespace {

int64_t Elements(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<int64_t>());
}

std::string Text(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ",") + std::to_string(size);
  return "[" + text + "]";
}

}  // namespace

std::string Form::Check() const {
  if (kind == kMatMul) return axes >= 0 ? "" : "the number of axes that are summed is negative";
  if (std::min({strides[0], strides[1], dilations[0], dilations[1]}) < 1 ||
      *std::min_element(paddings, paddings + 4) < 0) {
    return "strides and dilations must be positive, and paddings not negative";
  }
  return "";
}

std::string Form::Read(const Operand& a, const Operand& b, const Shape& sizes, Factors* factors) const {
  if (kind == kMatMul ? ReadMatMul(a, b, factors) : ReadConvolution(a, b, sizes, factors)) return "";
  const std::string shapes = "In[0]: " + Text(a.shape) + ", In[1]: " + Text(b.shape);
  if (kind == kMatMul) return "Matrix size-incompatible: " + shapes;
  return "The shapes of a convolution do not fit: " + shapes +
         (sizes.empty() ? "" : ", result: " + Text(sizes));
}

bool Form::ReadMatMul(const Operand& a, Operand b, Factors* factors) const {
  while (ranks[1] >= 0 && b.shape.size() > static_cast<size_t>(ranks[1]) && b.shape[0] == 1)
    b.shape.erase(b.shape.begin());
  const int left = a.shape.size(), right = b.shape.size();
  if ((ranks[0] >= 0 && left != ranks[0]) || right != ranks[1] || std::min(left, right) < axes) return false;
  const auto read = [&](const Operand& operand, bool sums_rows, Matrix* matrix) {
    const auto cut = sums_rows ? operand.shape.begin() + axes : operand.shape.end() - axes;
    const Shape rows(operand.shape.begin(), cut), columns(cut, operand.shape.end());
    *matrix = Matrix::Plain(operand.data, operand.is_float32, Elements(rows), Elements(columns), sums_rows);
    for (int64_t size : sums_rows ? columns : rows) factors->result.push_back(size);
    return sums_rows ? rows : columns;
  };
  const Shape summed = read(a, transposes[0], &factors->left);
  return read(b, !transposes[1], &factors->right) == summed;
}

bool Form::ReadConvolution(const Operand& a, const Operand& b, const Shape& sizes, Factors* factors) const {
  const Shape& image = kind == kInputGradient ? sizes : a.shape;
  const Shape& filter = kind == kConvolution ? b.shape : kind == kInputGradient ? a.shape : sizes;
  if (image.size() != 4 || filter.size() != 4 || image[3] != filter[2]) return false;
  if (std::min(filter[0], filter[1]) < 1 ||
      std::any_of(sizes.begin(), sizes.end(), [](int64_t n) { return n < 0; }))
    return false;
  Axis axes[2];
  for (int i = 0; i < 2; ++i) {
    const int64_t pixels = image[1 + i], reach = (filter[i] - 1) * dilations[i] + 1, stride = strides[i];
    const int64_t room = pads_same ? pixels - 1 : pixels + paddings[2 * i] + paddings[2 * i + 1] - reach;
    const int64_t positions = (room + stride) / stride;
    if (positions < 0) return false;
    const int64_t same = std::max<int64_t>((positions - 1) * stride + reach - pixels, 0) / 2;
    axes[i] = {pixels, positions, filter[i], stride, dilations[i], pads_same ? same : paddings[2 * i]};
  }
  const Shape result = {image[0], axes[0].positions, axes[1].positions, filter[3]};
  const int64_t taps = filter[0] * filter[1], channels = filter[2], filters = filter[3];
  const Matrix patches{a.data, a.is_float32, image[0], axes[0], axes[1], channels, kind == kFilterGradient};
  if (kind == kConvolution) {
    *factors = {patches, Matrix::Plain(b.data, b.is_float32, taps * channels, filters, true), result};
  } else if (kind == kFilterGradient) {
    *factors = {patches, Matrix::Plain(b.data, b.is_float32, patches.rows(), filters, true), sizes};
  } else if (strides[0] * strides[1] > 1) {
    // A window that ran backwards would meet mostly the zeros between the strides.
    *factors = {Matrix::Plain(b.data, b.is_float32, patches.rows(), filters, false),
                Matrix::Plain(a.data, a.is_float32, taps * channels, filters, false), sizes, true, patches};
  } else {
    // The window runs backwards over the gradient. A row of the filter's matrix is one channel under every
    // tap.
    for (Axis& axis : axes) axis = {axis.positions, axis.pixels, axis.taps, 1, -axis.dilation, -axis.padding};
    *factors = {{b.data, b.is_float32, image[0], axes[0], axes[1], filters, false},
                {a.data, a.is_float32, 1, {taps, 1, taps}, {channels, channels}, filters, false},
                sizes};
  }
  return kind == kConvolution || b.shape == result;
}

}  // namespace gemm
}  // namespace castwise
