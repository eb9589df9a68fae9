#include <nanobind/stl/string.h>

#include "cuda/kernels.h"
#include "ffi/exports.h"

namespace {

std::string dotted(int version) { return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10); }

// Empty if the kernels can run, and also where there is no GPU, since a program may still be exported for one.
std::string why_unusable() {
  int driver = 0, devices = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return "";
  if (driver / 1000 < CUDART_VERSION / 1000) {
    return "the kernels were built for CUDA " + dotted(CUDART_VERSION) + " but the driver supports " + dotted(driver) +
           "; upgrade the driver, or reinstall with CUDACXX naming an older nvcc";
  }
  const cudaError_t error = cudaGetDeviceCount(&devices);
  if (error == cudaErrorNoDevice) return "";
  if (error != cudaSuccess) return std::string("CUDA did not start: ") + cudaGetErrorString(error);
  int newest = 0;
  for (int device = 0, major = 0; device < devices; ++device) {
    if (cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device) == cudaSuccess) {
      newest = std::max(newest, major);
    }
  }
  const int needed = jax_rope::cuda::oldest_architecture() / 100;
  if (newest >= needed) return "";
  return "the kernels need compute capability " + std::to_string(needed) + ".0 but this GPU has " +
         std::to_string(newest) + ".x";
}

}  // namespace

NB_MODULE(_cuda, module) {
  jax_rope::export_handlers(module);
#ifdef JAX_ROPE_HOPPER
  module.attr("handlers")[nanobind::make_tuple("project", 1)] = jax_rope::capsule_of(JaxRopeProject);
#endif
  module.def("why_unusable", why_unusable);
  module.def("variant", [] { return "CUDA " + dotted(CUDART_VERSION); });
}
