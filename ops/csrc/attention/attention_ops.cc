// The attention ops. Operands have the axes [batch..., tokens, width], and batches are broadcast. With
// `tokens_first`, the tokens come before the last axis of the batch, as in [examples, tokens, heads, width].
#include <algorithm>
#include <cstring>
#include <map>
#include <new>
#include <string>

#include "../isa_limit.h"
#include "../runtime/pool.h"
#include "head.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace castwise {
namespace attention {
namespace {

namespace tf = tensorflow;
using tf::errors::InvalidArgument;
using tf::shape_inference::InferenceContext;

#define CASTWISE_ATTENTION_ATTRIBUTES           \
  Attr("T: {float, half, bfloat16}")            \
      .Attr("tokens_first: bool = false")       \
      .Attr("Tsides: list({float, bool}) >= 0") \
      .Attr("steps: list(string) >= 0")         \
      .Attr("phases: list(int) >= 0")           \
      .Attr("operands: list(int) >= 0")         \
      .Attr("constants: list(float) >= 0")

REGISTER_OP("CastwiseAttention")
    .Input("q: T")
    .Input("k: T")
    .Input("v: T")
    .Input("sides: Tsides")
    .Output("out: T")
    .CASTWISE_ATTENTION_ATTRIBUTES.SetShapeFn([](InferenceContext* context) {
      const auto q = context->input(0);
      context->set_output(0, context->RankKnown(q) ? context->UnknownShapeOfRank(context->Rank(q)) : q);
      return tf::Status();
    });

// Each gradient has its operand's shape: it is summed over the axes along which that is broadcast.
REGISTER_OP("CastwiseAttentionGrad")
    .Input("q: T")
    .Input("k: T")
    .Input("v: T")
    .Input("dy: T")
    .Input("sides: Tsides")
    .Output("dq: T")
    .Output("dk: T")
    .Output("dv: T")
    .CASTWISE_ATTENTION_ATTRIBUTES.SetShapeFn([](InferenceContext* context) {
      for (int i = 0; i < 3; ++i) context->set_output(i, context->input(i));
      return tf::Status();
    });

// A tensor as a batch of matrices.
struct View {
  const tf::Tensor& tensor;
  bool tokens_first;

  // Counted from the end of [batch..., rows, columns], with 1 for an axis that the tensor lacks.
  int64_t Size(int axis) const {
    if (tokens_first && (axis == 2 || axis == 3)) axis = 5 - axis;
    return axis > tensor.dims() ? 1 : tensor.dim_size(tensor.dims() - axis);
  }

  Strided Matrix(int64_t index) const {
    const int64_t beside = tokens_first ? Size(3) : 1;
    const int64_t start = (index / beside * beside * Size(2) + index % beside) * Size(1);
    char* data = const_cast<char*>(tensor.tensor_data().data());
    return {data + start * tf::DataTypeSize(tensor.dtype()), beside * Size(1)};
  }
};

// The sizes of one run.
class Sizes {
 public:
  // The first `operands` inputs are matrices of numbers, and the rest are sides.
  tf::Status Read(const std::vector<View>& inputs, size_t operands) {
    const View &q = inputs[0], &k = inputs[1], &v = inputs[2];
    const int rank = q.tensor.dims();
    queries = q.Size(2), keys = k.Size(2), width = q.Size(1), value_width = v.Size(1);
    bool fits = rank >= 2 + q.tokens_first && k.Size(1) == width && v.Size(2) == keys;
    batch_.assign(std::max(rank - 2, 0), 1);
    std::string shapes;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const View& input = inputs[i];
      shapes += " " + input.tensor.shape().DebugString();
      const int64_t rows = input.Size(2), columns = input.Size(1);
      fits &= i < operands ? input.tensor.dims() == rank : input.tensor.dims() <= rank;
      if (i >= operands) fits &= (rows == 1 || rows == queries) && (columns == 1 || columns == keys);
      if (i == 3 && i < operands) fits &= rows == queries && columns == value_width;
      for (size_t axis = 0; axis < batch_.size(); ++axis) {
        const int64_t size = input.Size(axis + 3);
        if (batch_[axis] == 1) batch_[axis] = size;
        fits &= size == 1 || size == batch_[axis];
      }
    }
    if (!fits)
      return InvalidArgument("the shapes of attention's queries, keys, values and masks do not fit:", shapes);
    for (int64_t size : batch_) heads *= size;
    MakeTasks(k, v);
    return tf::Status();
  }

  // Which of the matrices a head has.
  int64_t IndexIn(const View& view, int64_t head) const {
    int64_t index = 0, stride = 1;
    for (size_t axis = 0; axis < batch_.size(); head /= batch_[axis++]) {
      const int64_t size = view.Size(axis + 3);
      index += head % batch_[axis] % size * stride;
      stride *= size;
    }
    return index;
  }

  tf::TensorShape OfResult(bool tokens_first) const {
    std::vector<int64_t> sizes(batch_.rbegin(), batch_.rend());
    sizes.insert(sizes.end() - tokens_first, queries);
    tf::TensorShape shape;
    for (int64_t size : sizes) shape.AddDim(size);
    shape.AddDim(value_width);
    return shape;
  }

  // The rows `begin` to `end` of a head of queries.
  struct Part {
    int64_t head, begin, end;
  };

  int64_t queries, keys, width, value_width, heads = 1;
  // The parts of a task have the same keys and values.
  std::vector<std::vector<Part>> tasks;

 private:
  // Few heads of keys are cut up for the threads. That sets the order of sums, so their number has no say.
  void MakeTasks(const View& k, const View& v) {
    constexpr int64_t kEnoughTasks = 32, kLeastRows = 256;
    std::map<std::pair<int64_t, int64_t>, std::vector<int64_t>> sharers;
    for (int64_t head = 0; queries && head < heads; ++head)
      sharers[{IndexIn(k, head), IndexIn(v, head)}].push_back(head);
    for (const auto& group : sharers) {
      const int64_t rows = group.second.size() * queries;
      const int64_t count =
          std::max<int64_t>(1, std::min<int64_t>(kEnoughTasks / sharers.size(), rows / kLeastRows));
      for (int64_t task = 0; task < count; ++task) {
        tasks.emplace_back();
        for (int64_t row = rows * task / count, end = rows * (task + 1) / count; row < end;) {
          const int64_t begin = row % queries, size = std::min(queries - begin, end - row);
          tasks.back().push_back({group.second[row / queries], begin, begin + size});
          row += size;
        }
      }
    }
  }

  // The last axis first.
  std::vector<int64_t> batch_;
};

// Threads take one task after another, since some share their core with other ops.
template <class Task>
tf::Status OnThreads(tf::OpKernelContext* context, int64_t count, Task task) {
  tf::Allocator* allocator = context->device()->GetAllocator({});
  try {
    Share(Pool(context), count, count, [&](auto take) {
      // TensorFlow's allocator keeps its pages, where new ones would each cost a fault.
      std::vector<tf::Tensor> memory;
      Scratch scratch{[&](int64_t size) {
        memory.emplace_back(allocator, tf::DT_FLOAT, tf::TensorShape({size}));
        if (!memory.back().IsInitialized()) throw std::bad_alloc();
        float* numbers = memory.back().flat<float>().data();
        return std::fill_n(numbers, size, 0.0f) - size;
      }};
      for (int64_t index; (index = take()) >= 0;) task(index, &scratch);
    });
  } catch (const std::bad_alloc&) {
    return tf::errors::ResourceExhausted("out of memory within fused attention");
  }
  return tf::Status();
}

class AttentionOp : public tf::OpKernel {
 public:
  explicit AttentionOp(tf::OpKernelConstruction* context)
      : OpKernel(context), operands_(num_outputs() == 1 ? 3 : 4) {
    std::vector<std::string> names;
    std::vector<int> phases, sides;
    std::vector<float> constants;
    OP_REQUIRES_OK(context, context->GetAttr("steps", &names));
    OP_REQUIRES_OK(context, context->GetAttr("phases", &phases));
    OP_REQUIRES_OK(context, context->GetAttr("operands", &sides));
    OP_REQUIRES_OK(context, context->GetAttr("constants", &constants));
    OP_REQUIRES_OK(context, context->GetAttr("tokens_first", &tokens_first_));
    const size_t count = names.size();
    OP_REQUIRES(context, phases.size() == count && sides.size() == count && constants.size() == count,
                InvalidArgument("attention's steps need a phase, an operand and a constant each"));
    const std::map<std::string, Op> ops = {{"mul", Op::kMul}, {"div", Op::kDiv},   {"add", Op::kAdd},
                                           {"sub", Op::kSub}, {"keep", Op::kKeep}, {"drop", Op::kDrop}};
    for (size_t i = 0; i < count; ++i) {
      const bool is_known = ops.count(names[i]) && phases[i] >= 0 && phases[i] < kPhases;
      const bool has_mask = sides[i] >= 0 && sides[i] < num_inputs() - operands_ &&
                            input_type(operands_ + sides[i]) == tf::DT_BOOL;
      OP_REQUIRES(
          context,
          is_known && sides[i] < num_inputs() - operands_ && has_mask == (ops.at(names[i]) >= Op::kKeep),
          InvalidArgument("attention's step ", i, " is not valid"));
      steps_.push_back({static_cast<Phase>(phases[i]), ops.at(names[i]), sides[i], constants[i]});
    }
    const tf::DataType dtype = input_type(0);
    type_ = dtype == tf::DT_BFLOAT16 ? Type::kBfloat16 : dtype == tf::DT_HALF ? Type::kHalf : Type::kFloat32;
    Isa limit;
    OP_REQUIRES_OK(context, ReadIsaLimit(&limit));
    kernels_ = &BestKernels(limit, type_);
  }

  void Compute(tf::OpKernelContext* context) override {
    std::vector<View> inputs;
    for (int i = 0; i < num_inputs(); ++i)
      inputs.push_back({context->input(i), tokens_first_ && i < operands_});
    Sizes sizes;
    OP_REQUIRES_OK(context, sizes.Read(inputs, operands_));
    OP_REQUIRES_OK(context,
                   num_outputs() == 1 ? Forward(context, inputs, sizes) : Backward(context, inputs, sizes));
  }

 private:
  // `results` says where the results of a head of queries go.
  template <class Results>
  Head HeadOf(const std::vector<View>& inputs, const Sizes& sizes, int64_t task, Results results) const {
    const auto matrix = [&](int i, int64_t head) { return inputs[i].Matrix(sizes.IndexIn(inputs[i], head)); };
    const int64_t first = sizes.tasks[task][0].head;
    Head head{type_, sizes.keys, sizes.width, sizes.value_width, matrix(1, first), matrix(2, first), &steps_};
    for (const Sizes::Part& part : sizes.tasks[task]) {
      Queries own{part.begin, part.end, matrix(0, part.head)};
      if (operands_ > 3) own.dy = matrix(3, part.head);
      for (int i = operands_; i < num_inputs(); ++i) {
        const View& side = inputs[i];
        const int64_t row = side.Size(2) == 1 ? 0 : side.Size(1) * tf::DataTypeSize(side.tensor.dtype());
        own.sides.push_back({static_cast<const char*>(matrix(i, part.head).data), row, side.Size(1) != 1});
      }
      results(part.head, &own);
      head.queries.push_back(std::move(own));
    }
    return head;
  }

  tf::Status Forward(tf::OpKernelContext* context, const std::vector<View>& inputs,
                     const Sizes& sizes) const {
    tf::Tensor* out;
    TF_RETURN_IF_ERROR(context->allocate_output(0, sizes.OfResult(tokens_first_), &out));
    const auto results = [&](int64_t head, Queries* own) {
      own->out = View{*out, tokens_first_}.Matrix(head);
    };
    return OnThreads(context, sizes.tasks.size(), [&](int64_t task, Scratch* scratch) {
      kernels_->forward(HeadOf(inputs, sizes, task, results), scratch);
    });
  }

  // Each task writes float32 terms of its own, which are then added up in a fixed order.
  tf::Status Backward(tf::OpKernelContext* context, const std::vector<View>& inputs,
                      const Sizes& sizes) const {
    const int64_t tasks = sizes.tasks.size();
    tf::Tensor terms[3];
    for (int i = 0; i < 3; ++i) {
      const tf::TensorShape shape({i == 0 ? sizes.heads : tasks, inputs[i].Size(2) * inputs[i].Size(1)});
      TF_RETURN_IF_ERROR(context->allocate_temp(tf::DT_FLOAT, shape, &terms[i]));
    }
    const auto term = [&](int i, int64_t index) {
      return terms[i].flat<float>().data() + index * terms[i].dim_size(1);
    };
    TF_RETURN_IF_ERROR(OnThreads(context, tasks, [&](int64_t task, Scratch* scratch) {
      Head head = HeadOf(inputs, sizes, task, [&](int64_t index, Queries* own) { own->dq = term(0, index); });
      head.dk = term(1, task), head.dv = term(2, task);
      kernels_->backward(head, scratch);
    }));
    for (int i = 0; i < 3; ++i) {
      tf::Tensor* out;
      TF_RETURN_IF_ERROR(context->allocate_output(i, inputs[i].tensor.shape(), &out));
      if (out->NumElements() == 0) continue;
      const View view{*out, tokens_first_};
      if (tasks == 0) std::memset(view.Matrix(0).data, 0, out->TotalBytes());
      std::vector<std::vector<float*>> groups(tasks ? out->NumElements() / terms[i].dim_size(1) : 0);
      for (int64_t index = 0; index < terms[i].dim_size(0); ++index) {
        groups[sizes.IndexIn(view, i == 0 ? index : sizes.tasks[index][0].head)].push_back(term(i, index));
      }
      TF_RETURN_IF_ERROR(OnThreads(context, groups.size(), [&](int64_t index, Scratch*) {
        kernels_->total(groups[index], view.Size(2), view.Size(1), type_, view.Matrix(index));
      }));
    }
    return tf::Status();
  }

  const int operands_;
  std::vector<Step> steps_;
  bool tokens_first_;
  Type type_;
  const Kernels* kernels_;
};

REGISTER_KERNEL_BUILDER(Name("CastwiseAttention").Device(tf::DEVICE_CPU), AttentionOp);
REGISTER_KERNEL_BUILDER(Name("CastwiseAttentionGrad").Device(tf::DEVICE_CPU), AttentionOp);

}  // namespace
}  // namespace attention
}  // namespace castwise
