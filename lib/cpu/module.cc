#include "cpu/kernels.h"
#include "ffi/exports.h"

NB_MODULE(_cpu, module) {
  jax_rope::export_handlers(module);
  module.attr("gpu_plan") = jax_rope::capsule_of(JaxRopeGpuPlan);
  module.def("variant", jax_rope::cpu::instruction_set);
  module.def("use_variant", jax_rope::cpu::use_instruction_set);
}
