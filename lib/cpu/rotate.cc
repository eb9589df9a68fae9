// Picks the build of the passes that suits this machine.
#include <algorithm>
#include <atomic>
#include <string>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "cpu/kernels.h"

namespace jax_rope::cpu {

using Rotate = void(const Job&, int64_t, int64_t);
// clang-format off
namespace baseline { Rotate rotate; }
namespace avx2 { Rotate rotate; }
namespace avx512 { Rotate rotate; }
// clang-format on

namespace {

struct Build {
  std::string name;
  Rotate* rotate;
};

// From the slowest to the fastest.
std::vector<Build> runnable_builds() {
  std::vector<Build> builds{{"baseline", baseline::rotate}};
#ifdef __x86_64__
  __builtin_cpu_init();
  unsigned a, b, c, d;
  const bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
  if (!has_f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return builds;
  builds.push_back({"AVX2", avx2::rotate});
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    builds.push_back({"AVX-512", avx512::rotate});
  }
#endif
  return builds;
}

const std::vector<Build> builds = runnable_builds();
std::atomic<const Build*> chosen = &builds.back();

template <class Real>
void add_up_as(const Total& total) {
  std::vector<Real> sum(total.width);
  const Real* slot = reinterpret_cast<const Real*>(total.sums);
  for (int64_t number = 0; number < total.count; ++number) {
    std::fill(sum.begin(), sum.end(), Real{0});
    for (int64_t i = 0; i < total.slots; ++i, slot += total.width) {
      for (int64_t c = 0; c < total.width; ++c) sum[c] += slot[c];
    }
    for (int64_t c = 0; c < total.width; ++c) store_float(total.result, total.dtype, number * total.width + c, sum[c]);
  }
}

}  // namespace

void rotate(const Job& job, int64_t first_task, int64_t end_task) { chosen.load()->rotate(job, first_task, end_task); }

void add_up(const Total& total) {
  total.sums_dtype == DType::kF64 ? add_up_as<double>(total) : add_up_as<float>(total);
}

const char* instruction_set() { return chosen.load()->name.c_str(); }

bool use_instruction_set(const char* name) {
  const auto found = std::find_if(builds.begin(), builds.end(), [&](const Build& build) { return build.name == name; });
  if (found != builds.end()) chosen = &*found;
  return found != builds.end();
}

}  // namespace jax_rope::cpu
