#include "cpu/kernels.h"
#include "exports.h"

NB_MODULE(_cpu, module) {
  jax_rope::export_handlers(module);
  module.def("variant", jax_rope::cpu::instruction_set);
}
