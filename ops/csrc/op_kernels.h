// Turns TensorFlow's inputs into a Job, for any device.
//
// `Device` is built from an OpKernelConstruction and has `Status Run(OpKernelContext*, const Job&)`.
#pragma once

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "elements.h"
#include "job.h"
#include "locked_variables.h"

namespace castwise {

inline Type TypeOf(tf::DataType dtype) {
  switch (dtype) {
    case tf::DT_DOUBLE:
      return Type::kFloat64;
    case tf::DT_HALF:
      return Type::kHalf;
    case tf::DT_BFLOAT16:
      return Type::kBfloat16;
    default:
      return Type::kFloat32;
  }
}

inline tf::Status RequireSize(const tf::Tensor& tensor, int64_t size, const char* name) {
  if (tensor.NumElements() == size) return tf::Status();
  return tf::errors::InvalidArgument("`", name, "` must hold ", size, " value(s), but has shape ",
                                     tensor.shape().DebugString());
}

template <class Device>
class JobOp : public tf::OpKernel {
 public:
  explicit JobOp(tf::OpKernelConstruction* context) : tf::OpKernel(context), device_(context) {}

  void Compute(tf::OpKernelContext* context) final {
    const tf::Status status = Run(context);
    if (!status.ok()) context->SetStatus(status);
  }

 protected:
  virtual tf::Status Run(tf::OpKernelContext* context) = 0;

  tf::Status Submit(tf::OpKernelContext* context, Kind kind, const std::vector<Item>& items,
                    const float* scalars = nullptr, bool* finite = nullptr) {
    return device_.Run(context, Job{kind, items.data(), static_cast<int64_t>(items.size()), scalars, finite});
  }

 private:
  Device device_;
};

// Inputs: the tensors, then a scalar. Outputs: the results, if `kKind` has any, then the flag.
template <class Device, Kind kKind>
class CheckOp : public JobOp<Device> {
 public:
  using JobOp<Device>::JobOp;

 private:
  tf::Status Run(tf::OpKernelContext* context) override {
    const int count = context->num_inputs() - 1;
    const tf::Tensor& scalar = context->input(count);
    TF_RETURN_IF_ERROR(RequireSize(scalar, 1, kKind == Kind::kUnscale ? "loss_scale" : "factor"));
    std::vector<Item> items(count);
    for (int i = 0; i < count; ++i) {
      const tf::Tensor& input = context->input(i);
      items[i] = Item{{Data(input)}, input.NumElements(), TypeOf(input.dtype())};
      if (kKind == Kind::kUnscale) {
        tf::Tensor* output;
        TF_RETURN_IF_ERROR(context->forward_input_or_allocate_output({i}, i, input.shape(), &output));
        items[i].arrays[1] = Data(*output);
      }
    }
    tf::Tensor* finite;
    TF_RETURN_IF_ERROR(context->allocate_output(context->num_outputs() - 1, tf::TensorShape(), &finite));
    return this->Submit(context, kKind, items, Data<float>(scalar), Data<bool>(*finite));
  }
};

// Inputs: N variables, N of each slot, N gradients, the rule's scalars, and the flag.
template <class Device, Kind kKind, class Rule>
class UpdateOp : public JobOp<Device> {
 public:
  explicit UpdateOp(tf::OpKernelConstruction* context) : JobOp<Device>(context) {
    bool nesterov = false;
    if (kKind == Kind::kMomentum) OP_REQUIRES_OK(context, context->GetAttr("nesterov", &nesterov));
    kind_ = nesterov ? Kind::kNesterov : kKind;
  }

 private:
  tf::Status Run(tf::OpKernelContext* context) override {
    const int count = (context->num_inputs() - 2) / Rule::kArrays;
    const int handles = count * (Rule::kArrays - 1);
    const tf::Tensor& scalars = context->input(handles + count);
    const tf::Tensor& finite = context->input(handles + count + 1);
    TF_RETURN_IF_ERROR(RequireSize(scalars, Rule::kScalars, "scalars"));
    TF_RETURN_IF_ERROR(RequireSize(finite, 1, "finite"));

    LockedVariables state;
    std::vector<int> inputs(handles);
    std::iota(inputs.begin(), inputs.end(), 0);
    TF_RETURN_IF_ERROR(state.Lock(context, inputs));
    if (state.has_repeats())
      return tf::errors::InvalidArgument("the same variable is listed twice in one update");
    for (int i = 0; i < handles; ++i) {
      TF_RETURN_IF_ERROR(Validate(state[i], context->input(i), context->input(handles + i % count)));
    }
    TF_RETURN_IF_ERROR(Unshare(context, state, handles));

    std::vector<Item> items(count);
    for (int i = 0; i < count; ++i) {
      const tf::Tensor& grad = context->input(handles + i);
      items[i] = Item{{Data(grad)}, grad.NumElements(), Type::kFloat32};
      for (int a = 1; a < Rule::kArrays; ++a) items[i].arrays[a] = Data(state[(a - 1) * count + i]);
    }
    return this->Submit(context, kind_, items, Data<float>(scalars), Data<bool>(finite));
  }

  static tf::Status Validate(const tf::Tensor& value, const tf::Tensor& handle, const tf::Tensor& grad) {
    const auto& name = handle.flat<tf::ResourceHandle>()(0).name();
    if (value.dtype() != tf::DT_FLOAT) {
      return tf::errors::InvalidArgument("variable ", name, " is ", tf::DataTypeString(value.dtype()),
                                         "; it must be float32");
    }
    if (!value.IsInitialized()) return tf::errors::FailedPrecondition("variable ", name, " is uninitialized");
    if (!value.IsSameSize(grad)) {
      return tf::errors::InvalidArgument("variable ", name, " has shape ", value.shape().DebugString(),
                                         ", but its gradient has shape ", grad.shape().DebugString());
    }
    return tf::Status();
  }

  // A read hands out the variable's own buffer, so a variable with a live reader must move to a new one.
  // In copy-on-read mode no reader has the buffer, and the lock keeps sparse ops out, so it can stay.
  tf::Status Unshare(tf::OpKernelContext* context, LockedVariables& state, int count) {
    tf::AllocatorAttributes attributes;
    attributes.set_gpu_compatible(true);
    attributes.set_nic_compatible(true);
    std::vector<std::pair<int, tf::Tensor>> moves;
    std::vector<Item> copies;
    for (int i = 0; i < count; ++i) {
      if (state[i].NumElements() == 0) continue;
      if (IsSoleOwner(state[i])) continue;
      tf::Tensor fresh;
      TF_RETURN_IF_ERROR(context->allocate_temp(tf::DT_FLOAT, state[i].shape(), &fresh, attributes));
      copies.push_back(Item{{Data(state[i]), Data(fresh)}, fresh.NumElements(), Type::kFloat32});
      moves.emplace_back(i, fresh);
    }
    TF_RETURN_IF_ERROR(this->Submit(context, Kind::kCopy, copies));
    for (const auto& move : moves) state[move.first] = move.second;
    return tf::Status();
  }

  Kind kind_ = kKind;
};

template <class Device>
using AllFiniteOp = CheckOp<Device, Kind::kCheck>;
template <class Device>
using UnscaleOp = CheckOp<Device, Kind::kUnscale>;
template <class Device>
using AdamOp = UpdateOp<Device, Kind::kAdam, AdamRule>;
template <class Device>
using SgdOp = UpdateOp<Device, Kind::kSgd, SgdRule>;
template <class Device>
using MomentumOp = UpdateOp<Device, Kind::kMomentum, MomentumRule<false>>;

}  // namespace castwise
