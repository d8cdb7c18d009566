// Runs products of seeded random sizes, with a program after them, on buffers that have not a byte to spare.
#include <cmath>
#include <cstdio>
#include <random>

#include "elements.h"
#include "fusion/sweep.h"
#include "gemm/forms.h"

namespace {

using namespace castwise;
using fusion::Elements;
using fusion::Format;
using gemm::Form;
using gemm::Shape;

std::mt19937 random_bits(0);

int64_t Pick(std::vector<int64_t> choices) { return choices[random_bits() % choices.size()]; }

// Small whole numbers, whose sums are exact in any order.
struct Numbers {
  explicit Numbers(Shape shape) : wide(Elements(shape)), narrow(wide.size()) {
    for (size_t i = 0; i < wide.size(); ++i) narrow[i] = Bfloat16::Narrow(wide[i] = Pick({-2, -1, 0, 1, 3}));
    operand =
        Pick({0, 1}) ? gemm::Operand{wide.data(), true, shape} : gemm::Operand{narrow.data(), false, shape};
  }

  std::vector<float> wide;
  std::vector<int16_t> narrow;
  gemm::Operand operand;
};

float At(const gemm::Matrix& matrix, const Numbers& numbers, int64_t along, int64_t summed) {
  const int64_t row = matrix.sums_rows ? summed : along, column = matrix.sums_rows ? along : summed;
  const gemm::Axis &y = matrix.y, &x = matrix.x;
  const int64_t tap = column / matrix.channels, image = row / x.positions / y.positions;
  const int64_t down = y.PixelAt(row / x.positions % y.positions, tap / x.taps);
  const int64_t across = x.PixelAt(row % x.positions, tap % x.taps);
  if (down < 0 || down >= y.pixels || across < 0 || across >= x.pixels) return 0;
  return numbers
      .wide[((image * y.pixels + down) * x.pixels + across) * matrix.channels + column % matrix.channels];
}

// The program subtracts each row's largest value, and takes the first half or the whole of the columns.
bool Agrees(const Form& form, const Numbers& a, const Numbers& b, const Shape& sizes, Isa isa) {
  gemm::Factors factors{};
  if (!form.Read(a.operand, b.operand, sizes, &factors).empty()) return false;
  const gemm::Engine& engine = gemm::OwnEngine(isa);
  std::vector<uint32_t> panels(gemm::PackedSize(factors.right));
  gemm::Pack(factors.right, engine, OneThread(), panels.data());
  const gemm::Product product(factors.left, factors.right.width(), panels.data(), engine);
  const int64_t rows = product.rows(), columns = product.columns(), parts = columns % 2 ? 1 : Pick({1, 2});

  fusion::Program program;
  const fusion::Listing listing{{"Product", "RowMax", "Sub", "Constant", "Constant", "Part"},
                                std::vector<std::string>(6),
                                {1, 1, 2, 3, 4, 5},
                                {},
                                {0.0f, 1.0f * parts},
                                {Format::kFloat32},
                                {},
                                1};
  if (!program.Parse(listing).empty()) return false;
  std::deque<std::vector<float>> memory;
  fusion::Binding binding([&](int64_t size) { return memory.emplace(memory.end(), size + !size)->data(); });
  binding.values.emplace_back();
  binding.product = {&product, {rows, columns}, nullptr};
  const auto compute = [&](const fusion::Value& value, float* result, bool is_last) {
    fusion::Compute(&binding, {{&value, Format::kFloat32, result}}, fusion::BestLoops(isa), OneThread(),
                    is_last);
  };
  program.steps.resize(parts == 1 ? 3 : 6);
  if (!binding.Resolve(program, [&](const fusion::Value& value, float* to) { compute(value, to, false); })
           .empty())
    return false;
  std::vector<float> got(rows * columns / parts), wanted(rows * columns);
  compute(binding.values.back(), got.data(), true);

  const bool swaps = form.kind == Form::kInputGradient;
  for (int64_t i = 0; i < rows * columns; ++i) {
    for (int64_t k = 0; k < factors.left.depth(); ++k)
      wanted[i] +=
          At(factors.left, swaps ? b : a, i / columns, k) * At(factors.right, swaps ? a : b, i % columns, k);
  }
  for (int64_t row = 0; columns && row < rows; ++row) {
    const float *line = &wanted[row * columns], largest = *std::max_element(line, line + columns);
    for (int64_t i = 0; i < columns / parts; ++i) {
      if (got[row * columns / parts + i] != line[i] - largest) return false;
    }
  }
  if (!factors.folds) return true;
  const gemm::Matrix& patches = factors.patches;
  std::vector<float> line(patches.x.pixels * patches.channels);
  for (int64_t i = 0; i < patches.images * patches.y.pixels; ++i)
    patches.Fold(wanted.data(), i / patches.y.pixels, i % patches.y.pixels, line.data());
  return true;
}

bool MatMulAgrees(Isa isa) {
  const int64_t rows = Pick({0, 1, 7, 16, 49, 200}), columns = Pick({0, 1, 17, 64, 66, 300});
  const int64_t depth = rows * columns > 4000 ? Pick({1, 2, 33}) : Pick({0, 1, 31, 64, 1027});
  const Form form{Form::kMatMul, 1, {2, 2}, {Pick({0, 1}) == 1, Pick({0, 1}) == 1}};
  const Numbers a(form.transposes[0] ? Shape{depth, rows} : Shape{rows, depth});
  return Agrees(form, a, Numbers(form.transposes[1] ? Shape{columns, depth} : Shape{depth, columns}), {},
                isa);
}

bool ConvolutionAgrees(Isa isa) {
  Form form{Form::kConvolution,
            0,
            {},
            {},
            {Pick({1, 2}), Pick({1, 1, 3})},
            {Pick({1, 2}), Pick({1, 2})},
            {Pick({0, 2}), Pick({0, 1}), Pick({0, 4}), Pick({0, 1})},
            Pick({0, 1}) == 1};
  const Shape image = {Pick({0, 1, 2}), Pick({5, 7}), Pick({5, 8}), Pick({1, 3, 19, 16, 34, 130})};
  const Shape filter = {Pick({1, 2, 3}), Pick({1, 3}), image[3], Pick({1, 5, 18})};
  const Numbers x(image), w(filter);
  gemm::Factors forward{};
  form.Read(x.operand, w.operand, {}, &forward);
  const Numbers dy(forward.result);
  return Agrees(form, x, w, {}, isa) && (form.kind = Form::kInputGradient, Agrees(form, w, dy, image, isa)) &&
         (form.kind = Form::kFilterGradient, Agrees(form, x, dy, filter, isa));
}

}  // namespace

int main() {
  for (int trial = 0; trial < 300; ++trial) {
    const Isa isa = trial % 4 ? Isa::kAvx512 : trial % 8 ? Isa::kAvx2 : Isa::kPortable;
    if (!MatMulAgrees(isa) || !ConvolutionAgrees(isa)) return std::printf("trial %d failed\n", trial);
  }
  std::puts("passed");
}
