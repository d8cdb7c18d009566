// The part of a CastwiseMatMul op that makes its product ready. The op's program then asks for the rows.
#pragma once

#include <atomic>

#include "choice.h"
#include "forms.h"
#include "product.h"
#include "weights.h"

namespace castwise {
namespace gemm {

class Kernel {
 public:
  struct Prepared {
    std::unique_ptr<Product> product;
    Shape shape;
    // Null, unless the result has had to be computed at once.
    const float* data = nullptr;
    PackedWeights::Panels held;
  };

  ~Kernel() {
    if (keeps_weights_) PackedWeights::OfProcess().Tidy(this);
  }

  tf::Status Read(tf::OpKernelConstruction* context, Isa limit) {
    std::string form;
    std::vector<int> ranks, strides, dilations, paddings;
    std::vector<bool> transposes;
    TF_RETURN_IF_ERROR(context->GetAttr("form", &form));
    TF_RETURN_IF_ERROR(context->GetAttr("ranks", &ranks));
    TF_RETURN_IF_ERROR(context->GetAttr("axes", &form_.axes));
    TF_RETURN_IF_ERROR(context->GetAttr("transposes", &transposes));
    TF_RETURN_IF_ERROR(context->GetAttr("strides", &strides));
    TF_RETURN_IF_ERROR(context->GetAttr("dilations", &dilations));
    TF_RETURN_IF_ERROR(context->GetAttr("paddings", &paddings));
    TF_RETURN_IF_ERROR(context->GetAttr("keeps_weights", &keeps_weights_));
    form_.kind = form == "matmul"           ? Form::kMatMul
                 : form == "convolution"    ? Form::kConvolution
                 : form == "input_gradient" ? Form::kInputGradient
                                            : Form::kFilterGradient;
    form_.pads_same = paddings.empty();
    bool fits = context->num_inputs() >= inputs() && (form_.pads_same || paddings.size() == 4) &&
                ranks.size() == 2 && transposes.size() == 2 && strides.size() == 2 && dilations.size() == 2;
    for (int i = 0; fits && i < inputs(); ++i) {
      const tf::DataType type = context->input_type(i);
      fits = i < 2 ? type == tf::DT_FLOAT || type == tf::DT_BFLOAT16 : type == tf::DT_INT32;
    }
    if (!fits)
      return tf::errors::InvalidArgument("not a valid matmul: its inputs or attributes do not fit its form");
    std::copy(ranks.begin(), ranks.end(), form_.ranks);
    std::copy(transposes.begin(), transposes.end(), form_.transposes);
    std::copy(strides.begin(), strides.end(), form_.strides);
    std::copy(dilations.begin(), dilations.end(), form_.dilations);
    std::copy(paddings.begin(), paddings.end(), form_.paddings);
    const std::string error = form_.Check();
    if (!error.empty()) return tf::errors::InvalidArgument("not a valid matmul: ", error);

    engine_ = Choose(limit).engine;
    if (!engine_) return tf::errors::InvalidArgument("CASTWISE_MATMUL must be 'onednn' or 'own'");
    return tf::Status();
  }

  // The two factors, and for a gradient the shape of the result.
  int inputs() const { return form_.kind >= Form::kInputGradient ? 3 : 2; }

  tf::Status Prepare(tf::OpKernelContext* context, const Threads& threads,
                     const std::function<float*(int64_t)>& allocate, Prepared* prepared) {
    Operand operands[2];
    for (int i = 0; i < 2; ++i) {
      const tf::Tensor& input = context->input(i);
      operands[i] = {Data(input), input.dtype() == tf::DT_FLOAT};
      for (int axis = 0; axis < input.dims(); ++axis) operands[i].shape.push_back(input.dim_size(axis));
    }
    const int32_t* sizes = inputs() > 2 ? Data<int32_t>(context->input(2)) : nullptr;
    Factors factors{};
    const std::string error = form_.Read(
        operands[0], operands[1], {sizes, sizes + (sizes ? context->input(2).NumElements() : 0)}, &factors);
    if (!error.empty()) return tf::errors::InvalidArgument(error);
    tf::TensorShape valid;
    const std::vector<tf::int64> result(factors.result.begin(), factors.result.end());
    TF_RETURN_IF_ERROR(tf::TensorShapeUtils::MakeShape(result, &valid));

    const Matrix& right = factors.right;
    prepared->held = Kept(context->input(form_.kind == Form::kInputGradient ? 0 : 1), right, threads);
    const uint32_t* panels = prepared->held.get();
    if (!panels) {
      uint32_t* memory = reinterpret_cast<uint32_t*>(allocate(PackedSize(right)));
      Pack(right, *engine_, threads, memory);
      panels = memory;
    }
    prepared->product.reset(new Product(factors.left, right.width(), panels, *engine_));
    prepared->shape = factors.result;
    if (factors.folds) prepared->data = Folded(factors, panels, threads, allocate);
    return tf::Status();
  }

 private:
  // The patches of a few images at a time, since they may be several times as large as those.
  const float* Folded(const Factors& factors, const uint32_t* panels, const Threads& threads,
                      const std::function<float*(int64_t)>& allocate) const {
    constexpr int64_t kMostAtOnce = 1 << 21, kFoldedPerThread = 1 << 15;
    const Matrix& all = factors.patches;
    const int64_t line = all.x.pixels * all.channels, positions = all.y.positions * all.x.positions;
    const int64_t each = std::max<int64_t>(1, positions * all.columns());
    const int64_t step = std::max<int64_t>(1, std::min(all.images, kMostAtOnce / each));
    float *result = allocate(all.images * all.y.pixels * line), *patches = allocate(step * each);
    for (int64_t first = 0; first < all.images; first += step) {
      const int64_t images = std::min(step, all.images - first);
      const Matrix& whole = factors.left;
      const int64_t skipped = first * positions * whole.channels * (whole.is_float32 ? 4 : 2);
      const Matrix part = Matrix::Plain(static_cast<const char*>(whole.data) + skipped, whole.is_float32,
                                        images * positions, whole.channels, false);
      Product(part, all.columns(), panels, *engine_).Compute(patches, threads);
      ParallelFor(threads, images * all.y.pixels, images * each / kFoldedPerThread, [&](int64_t index) {
        all.Fold(patches, index / all.y.pixels, index % all.y.pixels,
                 result + (first * all.y.pixels + index) * line);
      });
    }
    return result;
  }

  // Null for weights that are not worth keeping.
  PackedWeights::Panels Kept(const tf::Tensor& weights, const Matrix& right, const Threads& threads) {
    // While it is held, each write copies a buffer. So once weights are seen to change, they are seldom held.
    constexpr int64_t kPatience = 4, kNewTry = 16, kSmall = 1 << 16;
    PackedWeights& all = PackedWeights::OfProcess();
    const PackedWeights::Layout layout = {right.depth(), right.width(), right.y.taps, right.sums_rows};
    PackedWeights::Panels panels = keeps_weights_ ? all.Find(weights, layout, this) : nullptr;
    if (panels) {
      misses_ = 0;
      return panels;
    }
    all.Tidy();
    // The padding of a narrow matrix could take many times its own memory.
    const bool is_compact = PackedSize(right) <= weights.NumElements() + kSmall;
    const int64_t misses = misses_++;
    if (!keeps_weights_ || !is_compact || !all.MayHold(weights) || (misses > kPatience && misses % kNewTry))
      return nullptr;
    const auto buffer = std::make_shared<Buffer>();
    uint32_t* memory = buffer->Reserve<uint32_t>(PackedSize(right));
    Pack(right, *engine_, threads, memory);
    panels = PackedWeights::Panels(buffer, memory);
    all.Hold(weights, layout, this, panels);
    return panels;
  }

  Form form_{};
  bool keeps_weights_ = false;
  const Engine* engine_;
  // How many runs in a row have had to pack.
  std::atomic<int64_t> misses_{0};
};

}  // namespace gemm
}  // namespace castwise
