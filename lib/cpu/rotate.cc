// Compiles the passes for each instruction set, and picks the best that the machine has.
#include <vector>

#include "cpu/backward.h"
#include "cpu/forward.h"
#include "cpu/kernels.h"

namespace jax_rope::cpu {
namespace {

template <class Real>
void rotate_as(const Job& job, int64_t first_task, int64_t end_task) {
  job.backward ? BackwardPass<Real>(job).run(first_task, end_task) : ForwardPass<Real>(job).run(first_task, end_task);
}

// `flatten` compiles both passes again inside each of these, for that instruction set.
#define JAX_ROPE_VARIANT(name, ...)                                                                       \
  __attribute__((flatten, __VA_ARGS__)) void name(const Job& job, int64_t first_task, int64_t end_task) { \
    if (job.source.dtype == DType::kF64) return rotate_as<double>(job, first_task, end_task);             \
    rotate_as<float>(job, first_task, end_task);                                                          \
  }

struct Variant {
  const char* name;
  void (*rotate)(const Job&, int64_t, int64_t);
};

JAX_ROPE_VARIANT(rotate_baseline, noinline)
#ifdef __x86_64__
JAX_ROPE_VARIANT(rotate_avx2, target("avx2,fma,f16c"))
JAX_ROPE_VARIANT(rotate_avx512, target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"))
#endif

Variant best_variant() {
#ifdef __x86_64__
  if (!kHasAvx2) return {"baseline", rotate_baseline};
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return {"AVX-512", rotate_avx512};
  }
  return {"AVX2", rotate_avx2};
#else
  return {"baseline", rotate_baseline};
#endif
}

template <class Real>
void add_up_as(const Total& total) {
  std::vector<Real> sum(total.width);
  const Real* slot = reinterpret_cast<const Real*>(total.sums);
  for (int64_t number = 0; number < total.count; ++number) {
    std::fill(sum.begin(), sum.end(), Real{0});
    for (int64_t i = 0; i < total.slots; ++i, slot += total.width) {
      for (int64_t c = 0; c < total.width; ++c) sum[c] += slot[c];
    }
    narrow(sum.data(), total.result + number * total.width * size_of(total.dtype), total.dtype, total.width);
  }
}

}  // namespace

void add_up(const Total& total) {
  total.sums_dtype == DType::kF64 ? add_up_as<double>(total) : add_up_as<float>(total);
}

const char* instruction_set() { return best_variant().name; }

int64_t count_tasks(const Job& job) { return job.backward ? backward_tasks(job) : forward_tasks(job); }

void rotate(const Job& job, int64_t first_task, int64_t end_task) { best_variant().rotate(job, first_task, end_task); }

}  // namespace jax_rope::cpu
