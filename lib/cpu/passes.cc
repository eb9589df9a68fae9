// Compiled once for each instruction set, which `JAX_ROPE_ISA` names.
//
// The linker keeps one copy of any function that two of those objects share, and it might be one that this machine
// cannot run. So all that they use is in that namespace or always inlined, which rules out the standard containers.
#include "cpu/backward.h"
#include "cpu/forward.h"

namespace jax_rope::cpu::JAX_ROPE_ISA {

template <DType kDType, bool kRmsOnly>
__attribute__((noinline)) void run_pass(const Job& job, int64_t first_task, int64_t end_task) {
  if (job.backward) return BackwardPass<kDType, kRmsOnly>(job).run(first_task, end_task);
  ForwardPass<kDType, kRmsOnly>(job).run(first_task, end_task);
}

void rotate(const Job& job, int64_t first_task, int64_t end_task) {
  with_dtype<DType::kBF16, DType::kF16, DType::kF32, DType::kF64>(job.source.dtype, [&](auto constant) {
    constexpr DType kDType = decltype(constant)::value;
    (is_rms_only(job) ? run_pass<kDType, true> : run_pass<kDType, false>)(job, first_task, end_task);
  });
}

}  // namespace jax_rope::cpu::JAX_ROPE_ISA
