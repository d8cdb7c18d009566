// Registers the GPU kernels of the ops that cpu_ops.cc defines.
#define EIGEN_USE_GPU

#include "gpu_launch.h"
#include "op_kernels.h"

namespace castwise {
namespace {

struct Gpu {
  explicit Gpu(tf::OpKernelConstruction*) {}

  tf::Status Run(tf::OpKernelContext* context, const Job& job) const {
    const char* error = castwise_run_on_gpu(&job, context->eigen_gpu_device().stream());
    if (!error) return tf::Status();
    return tf::errors::Internal("a castwise CUDA kernel did not start: ", error, ". Run `castwise doctor`.");
  }
};

// Only the variables' handles are on the host. The scalars and the flag stay on the device.
REGISTER_KERNEL_BUILDER(Name("CastwiseAllFinite").Device(tf::DEVICE_GPU), AllFiniteOp<Gpu>);
REGISTER_KERNEL_BUILDER(Name("CastwiseUnscale").Device(tf::DEVICE_GPU), UnscaleOp<Gpu>);
REGISTER_KERNEL_BUILDER(
    Name("CastwiseAdam").Device(tf::DEVICE_GPU).HostMemory("variables").HostMemory("ms").HostMemory("vs"),
    AdamOp<Gpu>);
REGISTER_KERNEL_BUILDER(Name("CastwiseSgd").Device(tf::DEVICE_GPU).HostMemory("variables"), SgdOp<Gpu>);
REGISTER_KERNEL_BUILDER(
    Name("CastwiseMomentum").Device(tf::DEVICE_GPU).HostMemory("variables").HostMemory("momentums"),
    MomentumOp<Gpu>);

}  // namespace
}  // namespace castwise
