// The Python module `jax_rope._cpu`.
#include "cpu/kernels.h"
#include "ffi/exports.h"
#include "plan/rotate/builds.h"

namespace {

// The features and the smallest vector of each CUDA build, for the test that each is reached.
template <size_t kCount>
nanobind::list features_of(const jax_rope::cuda::Build (&builds)[kCount]) {
  nanobind::list listed;
  for (const auto& build : builds) listed.append(nanobind::make_tuple(build.features, build.min_vector_bytes));
  return listed;
}

}  // namespace

NB_MODULE(_cpu, module) {
  jax_rope::export_handlers(module, jax_rope::cpu::targets());
  module.attr("gpu_plans") = jax_rope::handlers_of(jax_rope::cpu::gpu_plans());
  module.attr("forward_builds") = features_of(jax_rope::cuda::kForwardBuilds);
  module.attr("backward_builds") = features_of(jax_rope::cuda::kBackwardBuilds);
  module.def("variant", jax_rope::cpu::instruction_set);
  module.def("use_variant", jax_rope::cpu::use_instruction_set);
}
