// The op that runs a fused program. Only this file includes TensorFlow's headers, which compile slowly.
#include <cstdlib>
#include <exception>

#include "sweep.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/util/work_sharder.h"

namespace castwise {
namespace fusion {
namespace {

namespace tf = tensorflow;

// The pass adds this op after everything that needs static shapes, so it promises none.
tf::Status UnknownShapes(tf::shape_inference::InferenceContext* context) {
  for (int i = 0; i < context->num_outputs(); ++i) context->set_output(i, context->UnknownShape());
  return tf::Status();
}

REGISTER_OP("CastwiseFused")
    .Input("inputs: Tin")
    .Output("outputs: Tout")
    .Attr("Tin: list({float, half, bfloat16, bool, int32, int64}) >= 1")
    .Attr("Tout: list({float, half, bfloat16, bool, int32}) >= 1")
    .Attr("steps: list(string) >= 0")
    .Attr("origins: list(string) >= 0")
    .Attr("operands: list(int) >= 0")
    .Attr("constants: list(float) >= 0")
    .Attr("results: list(int)")
    .SetShapeFn(UnknownShapes);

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
    const std::string error = program_.Parse(listing);
    OP_REQUIRES(context, error.empty(), tf::errors::InvalidArgument("not a valid fused program: ", error));

    const char* variable = std::getenv("CASTWISE_CPU_ISA");
    const std::string limit = variable ? variable : "";
    OP_REQUIRES(context, limit.empty() || limit == "portable" || limit == "avx2",
                tf::errors::InvalidArgument("CASTWISE_CPU_ISA is '", limit, "'; use 'portable' or 'avx2'"));
    loops_ = limit == "portable" ? &PortableLoops() : &BestLoops();
  }

  void Compute(tf::OpKernelContext* context) override {
    Binding binding;
    OP_REQUIRES_OK(context, Bind(context, &binding));
    std::vector<void*> results;
    for (int i = 0; i < num_outputs(); ++i) {
      tf::TensorShape shape;
      for (int64_t size : binding.values[program_.results[i]].shape) shape.AddDim(size);
      tf::Tensor* output;
      OP_REQUIRES_OK(context, context->forward_input_or_allocate_output(ReusableInputs(program_, binding, i),
                                                                        i, shape, &output));
      results.push_back(const_cast<char*>(output->tensor_data().data()));
    }
    const auto* pool = context->device()->tensorflow_cpu_worker_threads();
    fusion::Compute(program_, binding, results, *loops_,
                    [pool](int times, const std::function<void()>& work) {
                      constexpr int kCostOfOwnThread = 1 << 24;
                      const int threads = std::max(1, std::min(times, pool->num_threads));
                      tf::Shard(threads, pool->workers, threads, kCostOfOwnThread, [&](int64_t, int64_t) {
                        // The pool's threads flush, but the caller's may not, and any thread may get any
                        // block.
                        tf::port::ScopedFlushDenormal flush;
                        work();
                      });
                    });
  }

 private:
  tf::Status Bind(tf::OpKernelContext* context, Binding* binding) const {
    binding->values.resize(num_inputs());
    for (int i = 0; i < num_inputs(); ++i) {
      const tf::Tensor& input = context->input(i);
      Value& value = binding->values[i];
      for (int axis = 0; axis < input.dims(); ++axis) value.shape.push_back(input.dim_size(axis));
      value.source = i;
      // An empty tensor has no buffer, but must count as lying in memory.
      value.data = input.NumElements() ? input.tensor_data().data() : "";
      value.format = FormatOf(input.dtype());
    }
    try {
      const std::string error = binding->Resolve(program_);
      return error.empty() ? tf::Status() : tf::errors::InvalidArgument(error);
    } catch (const std::exception&) {
      return tf::errors::ResourceExhausted("out of memory for the result of a Tile");
    }
  }

  Program program_;
  const Loops* loops_;
};

REGISTER_KERNEL_BUILDER(Name("CastwiseFused").Device(tf::DEVICE_CPU), FusedOp);

}  // namespace
}  // namespace fusion
}  // namespace castwise
