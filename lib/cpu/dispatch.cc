// Runs the passes in the widest instruction set that this machine has.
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

struct InstructionSet {
  std::string name;
  Rotate* rotate;
};

// From the slowest to the fastest.
std::vector<InstructionSet> available_sets() {
  std::vector<InstructionSet> available{{"baseline", baseline::rotate}};
#ifdef __x86_64__
  __builtin_cpu_init();
  unsigned a, b, c, d;
  const bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
  if (!has_f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return available;
  available.push_back({"AVX2", avx2::rotate});
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    available.push_back({"AVX-512", avx512::rotate});
  }
#endif
  return available;
}

const std::vector<InstructionSet> available = available_sets();
std::atomic<const InstructionSet*> chosen = &available.back();

}  // namespace

void rotate(const Job& job, int64_t first_task, int64_t end_task) { chosen.load()->rotate(job, first_task, end_task); }

const char* instruction_set() { return chosen.load()->name.c_str(); }

bool use_instruction_set(const char* name) {
  for (const InstructionSet& set : available) {
    if (set.name == name) chosen = &set;
  }
  return chosen.load()->name == name;
}

}  // namespace jax_rope::cpu
