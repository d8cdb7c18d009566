// Defines the fused ops and registers their CPU kernels. They share a file because each file that
// includes TensorFlow's headers adds many seconds to the user's first run.
#include "cpu_loops.h"
#include "isa_limit.h"
#include "op_kernels.h"
#include "runtime/pool.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace castwise {
namespace {

using tf::shape_inference::InferenceContext;

tf::Status NoOutputs(InferenceContext*) { return tf::Status(); }

tf::Status SameShape(InferenceContext* context) {
  context->set_output(0, context->input(0));
  return tf::Status();
}

tf::Status SameShapesThenFlag(InferenceContext* context) {
  const int flag = context->num_outputs() - 1;
  for (int i = 0; i < flag; ++i) context->set_output(i, context->input(i));
  context->set_output(flag, context->Scalar());
  return tf::Status();
}

REGISTER_OP("CastwiseAllFinite")
    .Input("tensors: T")
    .Input("factor: float")
    .Output("finite: bool")
    .Attr("T: list({half, bfloat16, float, double}) >= 1")
    .SetShapeFn(SameShapesThenFlag);

REGISTER_OP("CastwiseUnscale")
    .Input("tensors: T")
    .Input("loss_scale: float")
    .Output("unscaled: T")
    .Output("finite: bool")
    .Attr("T: list({half, bfloat16, float, double}) >= 1")
    .SetShapeFn(SameShapesThenFlag);

REGISTER_OP("CastwiseAdam")
    .Input("variables: N * resource")
    .Input("ms: N * resource")
    .Input("vs: N * resource")
    .Input("grads: N * float")
    .Input("scalars: float")
    .Input("finite: bool")
    .Attr("N: int >= 1")
    .SetIsStateful()
    .SetShapeFn(NoOutputs);

REGISTER_OP("CastwiseSgd")
    .Input("variables: N * resource")
    .Input("grads: N * float")
    .Input("scalars: float")
    .Input("finite: bool")
    .Attr("N: int >= 1")
    .SetIsStateful()
    .SetShapeFn(NoOutputs);

REGISTER_OP("CastwiseMomentum")
    .Input("variables: N * resource")
    .Input("momentums: N * resource")
    .Input("grads: N * float")
    .Input("scalars: float")
    .Input("finite: bool")
    .Attr("N: int >= 1")
    .Attr("nesterov: bool")
    .SetIsStateful()
    .SetShapeFn(NoOutputs);

REGISTER_OP("CastwiseRound")
    .Input("x: float")
    .Output("y: float")
    .Attr("to: {half, bfloat16}")
    .SetShapeFn(SameShape);

class Cpu {
 public:
  explicit Cpu(tf::OpKernelConstruction* context) {
    OP_REQUIRES_OK(context, ReadIsaLimit(&isa_));
    isa_ = std::min(isa_, BestIsa());
  }

  tf::Status Run(tf::OpKernelContext* context, const Job& job) const {
    RunOnCpu(job, isa_, Pool(context));
    return tf::Status();
  }

 private:
  Isa isa_;
};

class RoundOp : public JobOp<Cpu> {
 public:
  explicit RoundOp(tf::OpKernelConstruction* context) : JobOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("to", &to_));
  }

 private:
  tf::Status Run(tf::OpKernelContext* context) override {
    const tf::Tensor& x = context->input(0);
    tf::Tensor* y;
    TF_RETURN_IF_ERROR(context->forward_input_or_allocate_output({0}, 0, x.shape(), &y));
    return Submit(context, Kind::kRound, {Item{{Data(x), Data(*y)}, x.NumElements(), TypeOf(to_)}});
  }

  tf::DataType to_;
};

REGISTER_KERNEL_BUILDER(Name("CastwiseAllFinite").Device(tf::DEVICE_CPU), AllFiniteOp<Cpu>);
REGISTER_KERNEL_BUILDER(Name("CastwiseUnscale").Device(tf::DEVICE_CPU), UnscaleOp<Cpu>);
REGISTER_KERNEL_BUILDER(Name("CastwiseAdam").Device(tf::DEVICE_CPU), AdamOp<Cpu>);
REGISTER_KERNEL_BUILDER(Name("CastwiseSgd").Device(tf::DEVICE_CPU), SgdOp<Cpu>);
REGISTER_KERNEL_BUILDER(Name("CastwiseMomentum").Device(tf::DEVICE_CPU), MomentumOp<Cpu>);
REGISTER_KERNEL_BUILDER(Name("CastwiseRound").Device(tf::DEVICE_CPU), RoundOp);

}  // namespace
}  // namespace castwise
