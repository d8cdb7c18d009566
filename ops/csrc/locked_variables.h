// Gives a kernel the memory of tensors, and of the resource variables among its inputs.
#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"

namespace castwise {
struct BufferOwner;
}

// TensorFlow 1.15 keeps RefCountIsOne() private, but befriends every instance of this template.
namespace tensorflow {
template <typename Device, typename T>
class AssignVariableOp;

template <>
class AssignVariableOp<castwise::BufferOwner, void> {
 public:
  static bool IsSoleOwner(const Tensor& tensor) { return tensor.RefCountIsOne(); }
};
}  // namespace tensorflow

namespace castwise {

namespace tf = tensorflow;

template <class T = void>
T* Data(const tf::Tensor& tensor) {
  return reinterpret_cast<T*>(const_cast<char*>(tensor.tensor_data().data()));
}

inline bool IsSoleOwner(const tf::Tensor& tensor) {
  return tf::AssignVariableOp<BufferOwner, void>::IsSoleOwner(tensor);
}

inline const tf::ResourceHandle& HandleOf(tf::OpKernelContext* context, int input) {
  return context->input(input).flat<tf::ResourceHandle>()(0);
}

class LockedVariables {
 public:
  ~LockedVariables() {
    for (tf::mutex* mutex : held_) writes_ ? mutex->unlock() : mutex->unlock_shared();
    for (const auto& variable : variables_) variable.second->Unref();
  }

  tf::Status Lock(tf::OpKernelContext* context, const std::vector<int>& inputs, bool writes = true) {
    // TensorFlow's own ops lock in order of address, and any other order could deadlock with them.
    std::set<tf::mutex*> mutexes;
    for (int input : inputs) {
      if (context->input(input).NumElements() != 1) {
        return tf::errors::InvalidArgument("a handle must have 1 element, not ",
                                           context->input(input).NumElements());
      }
      tf::Var* variable;
      const tf::Status found = tf::LookupResource(context, HandleOf(context, input), &variable);
      if (!found.ok()) {
        return tf::errors::FailedPrecondition("variable ", HandleOf(context, input).name(),
                                              " is uninitialized or on another device: ", found.ToString());
      }
      variables_[input] = variable;
      mutexes.insert(variable->mu());
    }
    writes_ = writes;
    for (tf::mutex* mutex : mutexes) writes ? mutex->lock() : mutex->lock_shared();
    held_ = std::move(mutexes);
    return tf::Status();
  }

  // Whether two of the inputs stand for one variable.
  bool has_repeats() const { return held_.size() < variables_.size(); }

  tf::Tensor& operator[](int input) { return *variables_[input]->tensor(); }

 private:
  std::map<int, tf::Var*> variables_;
  std::set<tf::mutex*> held_;
  bool writes_ = true;
};

}  // namespace castwise
