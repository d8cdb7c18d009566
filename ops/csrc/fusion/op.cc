// The ops that run a fused program. Only this file includes TensorFlow's headers, which compile slowly.
#include "tensorflow/core/framework/op.h"

#include <new>

#include "../gemm/kernel.h"
#include "../isa_limit.h"
#include "../locked_variables.h"
#include "../runtime/pool.h"
#include "sweep.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace castwise {
namespace fusion {
namespace {

// The pass adds this op after everything that needs static shapes, so it promises none.
tf::Status UnknownShapes(tf::shape_inference::InferenceContext* context) {
  for (int i = 0; i < context->num_outputs(); ++i) context->set_output(i, context->UnknownShape());
  return tf::Status();
}

#define CASTWISE_PROGRAM_OP(name, inputs)                            \
  REGISTER_OP(name)                                                  \
      .Input("inputs: Tin")                                          \
      .Output("outputs: Tout")                                       \
      .Attr("Tin: list({" inputs "}) >= 1")                          \
      .Attr("Tout: list({float, half, bfloat16, bool, int32}) >= 0") \
      .Attr("steps: list(string) >= 0")                              \
      .Attr("origins: list(string) >= 0")                            \
      .Attr("operands: list(int) >= 0")                              \
      .Attr("constants: list(float) >= 0")                           \
      .Attr("results: list(int) >= 0")                               \
      .SetShapeFn(UnknownShapes)

CASTWISE_PROGRAM_OP("CastwiseFused", "float, half, bfloat16, bool, int32, int64");
// The same, for a program that reads or writes float32 variables.
CASTWISE_PROGRAM_OP("CastwiseFusedUpdate", "float, half, bfloat16, bool, int32, int64, resource")
    .SetIsStateful();
// The same, for a program that begins with a product of the first inputs. gemm/kernel.h reads the attributes.
CASTWISE_PROGRAM_OP("CastwiseMatMul", "float, half, bfloat16, bool, int32, int64")
    .Attr("form: {'matmul', 'convolution', 'input_gradient', 'filter_gradient'} = 'matmul'")
    .Attr("ranks: list(int) = [2, 2]")
    .Attr("axes: int = 1")
    .Attr("transposes: list(bool) = [false, false]")
    .Attr("strides: list(int) = [1, 1]")
    .Attr("dilations: list(int) = [1, 1]")
    .Attr("paddings: list(int) = []")
    .Attr("keeps_weights: bool = false")
    // The stock op's. The product is rounded only where it is stored, but the decomposition rounds it at
    // once.
    .Attr("T: {float, bfloat16} = DT_FLOAT");

Shape ShapeOf(const tf::Tensor& tensor) {
  Shape shape;
  for (int axis = 0; axis < tensor.dims(); ++axis) shape.push_back(tensor.dim_size(axis));
  return shape;
}

tf::TensorShape TensorShapeOf(const Value& value) {
  tf::TensorShape shape;
  for (int64_t size : value.shape) shape.AddDim(size);
  return shape;
}

Format FormatOf(tf::DataType dtype) {
  switch (dtype) {
    case tf::DT_HALF:
      return Format::kHalf;
    case tf::DT_BFLOAT16:
      return Format::kBfloat16;
    case tf::DT_BOOL:
      return Format::kBool;
    case tf::DT_INT32:
      return Format::kInt32;
    case tf::DT_INT64:
      return Format::kInt64;
    case tf::DT_RESOURCE:
      return Format::kVariable;
    default:
      return Format::kFloat32;
  }
}

class FusedOp : public tf::OpKernel {
 public:
  explicit FusedOp(tf::OpKernelConstruction* context) : OpKernel(context) {
    Listing listing;
    OP_REQUIRES_OK(context, context->GetAttr("steps", &listing.steps));
    OP_REQUIRES_OK(context, context->GetAttr("origins", &listing.origins));
    OP_REQUIRES_OK(context, context->GetAttr("operands", &listing.operands));
    OP_REQUIRES_OK(context, context->GetAttr("constants", &listing.constants));
    OP_REQUIRES_OK(context, context->GetAttr("results", &listing.results));
    for (tf::DataType dtype : input_types()) listing.input_formats.push_back(FormatOf(dtype));
    for (tf::DataType dtype : output_types()) listing.result_formats.push_back(FormatOf(dtype));
    Isa limit;
    OP_REQUIRES_OK(context, ReadIsaLimit(&limit));
    if (type_string() == "CastwiseMatMul") {
      matmul_.reset(new gemm::Kernel);
      OP_REQUIRES_OK(context, matmul_->Read(context, limit));
      listing.factors = matmul_->inputs();
    }
    const std::string error = program_.Parse(listing);
    OP_REQUIRES(context, error.empty(), tf::errors::InvalidArgument("not a valid fused program: ", error));

    loops_ = &BestLoops(limit);
    writes_ = std::count(listing.steps.begin(), listing.steps.end(), "Write");
    for (int i = 0; i < num_inputs(); ++i) {
      if (input_type(i) == tf::DT_RESOURCE) handles_.push_back(i);
    }
  }

  void Compute(tf::OpKernelContext* context) override {
    try {
      OP_REQUIRES_OK(context, Run(context));
    } catch (const std::bad_alloc&) {
      context->SetStatus(tf::errors::ResourceExhausted("out of memory for a value within a fused op"));
    } catch (const std::exception& error) {
      context->SetStatus(tf::errors::Internal(error.what()));
    }
  }

 private:
  tf::Status Run(tf::OpKernelContext* context) const {
    LockedVariables variables;
    TF_RETURN_IF_ERROR(variables.Lock(context, handles_, writes_));
    // TensorFlow's allocator keeps its pages, where new ones would each cost a fault.
    std::vector<tf::Tensor> temporaries;
    Binding binding([&](int64_t size) {
      temporaries.emplace_back(context->device()->GetAllocator({}), tf::DT_FLOAT,
                               tf::TensorShape({size + !size}));
      if (!temporaries.back().IsInitialized()) throw std::bad_alloc();
      return Data<float>(temporaries.back());
    });
    TF_RETURN_IF_ERROR(AddInputs(context, variables, &binding));
    const Pool threads(context);
    gemm::Kernel::Prepared prepared;
    if (matmul_) {
      TF_RETURN_IF_ERROR(matmul_->Prepare(context, threads, binding.allocate, &prepared));
      binding.product = {prepared.product.get(), prepared.shape, prepared.data};
    }
    const std::string error = binding.Resolve(program_, [&](const Value& value, float* memory) {
      fusion::Compute(&binding, {{&value, Format::kFloat32, memory}}, *loops_, threads, false);
    });
    if (!error.empty()) return tf::errors::InvalidArgument(error);

    // For each output, the result that it is for. After those come the variables' new values.
    std::vector<Output> outputs;
    std::vector<int> results;
    // A result that is an input or an earlier result under another shape shares that one's memory.
    std::vector<std::pair<int, int>> twins;
    for (int i = 0; i < num_outputs(); ++i) {
      const Output output{&binding.values[program_.results[i]], program_.result_formats[i]};
      const int input = binding.CopiedInput(*output.value, output.format);
      const auto twin = std::find_if(outputs.begin(), outputs.end(), [&](const Output& other) {
        return other.format == output.format && other.value->HasElementsOf(*output.value);
      });
      if (input >= 0 && input_type(input) != tf::DT_RESOURCE) {
        Share(context, context->input(input), *output.value, i);
      } else if (twin != outputs.end()) {
        twins.emplace_back(i, results[twin - outputs.begin()]);
      } else {
        outputs.push_back(output);
        results.push_back(i);
      }
    }
    for (const auto& write : binding.written)
      outputs.push_back({&binding.values[write.second], Format::kFloat32});

    size_t next = 0;
    for (; next < results.size(); ++next) {
      tf::Tensor* result;
      TF_RETURN_IF_ERROR(
          context->forward_input_or_allocate_output(ReusableInputs(binding, outputs, next), results[next],
                                                    TensorShapeOf(*outputs[next].value), &result));
      outputs[next].memory = Data(*result);
    }
    std::map<int, tf::Tensor> replacements;
    for (const auto& write : binding.written) {
      const tf::Tensor* memory = &variables[write.first];
      const tf::TensorShape shape = TensorShapeOf(*outputs[next].value);
      const std::vector<int> reusable = ReusableInputs(binding, outputs, next);
      // Whoever still holds an earlier read of the variable must keep seeing the old values.
      if (!IsSoleOwner(*memory) || memory->shape() != shape ||
          std::find(reusable.begin(), reusable.end(), write.first) == reusable.end()) {
        TF_RETURN_IF_ERROR(context->allocate_temp(tf::DT_FLOAT, shape, &replacements[write.first]));
        memory = &replacements[write.first];
      }
      outputs[next++].memory = Data(*memory);
    }
    fusion::Compute(&binding, outputs, *loops_, threads, true);
    for (const auto& replacement : replacements) variables[replacement.first] = replacement.second;
    for (const auto& twin : twins) {
      Share(context, *context->mutable_output(twin.second), binding.values[program_.results[twin.first]],
            twin.first);
    }
    return tf::Status();
  }

  tf::Status AddInputs(tf::OpKernelContext* context, LockedVariables& variables, Binding* binding) const {
    for (int i = 0; i < num_inputs(); ++i) {
      // No result may take the memory of a factor, which every block reads.
      if (matmul_ && i < matmul_->inputs()) {
        binding->values.emplace_back();
        continue;
      }
      const bool is_variable = input_type(i) == tf::DT_RESOURCE;
      const tf::Tensor& input = is_variable ? variables[i] : context->input(i);
      if (is_variable) {
        if (!input.IsInitialized() || input.dtype() != tf::DT_FLOAT) {
          return tf::errors::FailedPrecondition("variable ", HandleOf(context, i).name(),
                                                " is uninitialized, or not float32");
        }
        const int first = *std::find_if(handles_.begin(), handles_.end(),
                                        [&](int other) { return &variables[other] == &input; });
        if (first != i) {
          binding->AddAlias(first);
          continue;
        }
      }
      // An empty tensor has no buffer, but must count as lying in memory.
      binding->AddInput(ShapeOf(input), input.NumElements() ? Data<const char>(input) : "",
                        FormatOf(input.dtype()));
    }
    return tf::Status();
  }

  static void Share(tf::OpKernelContext* context, const tf::Tensor& memory, const Value& value, int result) {
    tf::Tensor shared;
    if (shared.CopyFrom(memory, TensorShapeOf(value))) context->set_output(result, shared);
  }

  Program program_;
  std::unique_ptr<gemm::Kernel> matmul_;
  const Loops* loops_;
  // The inputs that are variables.
  std::vector<int> handles_;
  bool writes_;
};

REGISTER_KERNEL_BUILDER(Name("CastwiseFused").Device(tf::DEVICE_CPU), FusedOp);
REGISTER_KERNEL_BUILDER(Name("CastwiseFusedUpdate").Device(tf::DEVICE_CPU), FusedOp);
REGISTER_KERNEL_BUILDER(Name("CastwiseMatMul").Device(tf::DEVICE_CPU), FusedOp);

}  // namespace
}  // namespace fusion
}  // namespace castwise

extern "C" const char* castwise_matmul_loops() {
  castwise::Isa limit;
  castwise::ReadIsaLimit(&limit).IgnoreError();
  return castwise::gemm::Choose(limit).name;
}
