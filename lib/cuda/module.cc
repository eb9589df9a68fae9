// The Python module `jax_rope._cuda`.
#include <nanobind/stl/string.h>

#include <future>

#include "cuda/device.h"
#include "ffi/exports.h"

namespace {

// 0 where there is no driver.
int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

// Empty if the kernels can run there. It uses a thread of its own, so that the caller's current device stays as it is.
std::string load_error(int device) {
  const cudaError_t error = std::async(std::launch::async, jax_rope::cuda::probe, device).get();
  return error == cudaSuccess ? "" : cudaGetErrorString(error);
}

}  // namespace

NB_MODULE(_cuda, module) {
  jax_rope::export_handlers(module, jax_rope::cuda::targets());
  module.attr("initialize") = jax_rope::capsule_of(jax_rope::cuda::initialize);
  module.attr("kernel_count") = jax_rope::cuda::all_kernels().size();
  module.def("count_preloaded", jax_rope::cuda::count_preloaded);
  module.attr("runtime_version") = CUDART_VERSION;
  module.def("driver_version", driver_version);
  module.def("load_error", load_error);
}
