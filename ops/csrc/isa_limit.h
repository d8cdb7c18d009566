// Reads the user's limit on the instruction set.
#pragma once

#include <cstdlib>
#include <string>

#include "isa.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace castwise {

inline tensorflow::Status ReadIsaLimit(Isa* limit) {
  const char* variable = std::getenv("CASTWISE_CPU_ISA");
  const std::string name = variable ? variable : "";
  *limit = name == "portable" ? Isa::kPortable : name == "avx2" ? Isa::kAvx2 : Isa::kAvx512;
  if (*limit != Isa::kAvx512 || name.empty() || name == "avx512") return tensorflow::Status();
  return tensorflow::errors::InvalidArgument("CASTWISE_CPU_ISA is '", name,
                                             "'; use 'portable', 'avx2' or 'avx512'");
}

}  // namespace castwise
