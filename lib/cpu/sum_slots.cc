// Adds up the slots of partial sums that the backward pass leaves, in a fixed order.
#include "cpu/kernels.h"

namespace jax_rope::cpu {

template <class Real>
static void sum_slots_as(const GradientTotal& total) {
  const Real* slot = reinterpret_cast<const Real*>(total.sums);
  std::vector<Real> sum;
  for (int64_t number = 0; number < total.count; ++number) {
    sum.assign(total.width, 0);
    for (int64_t i = 0; i < total.slots; ++i, slot += total.width) {
      for (int64_t c = 0; c < total.width; ++c) sum[c] += slot[c];
    }
    for (int64_t c = 0; c < total.width; ++c) store_float(total.result, total.dtype, number * total.width + c, sum[c]);
  }
}

void sum_slots(const GradientTotal& total) {
  total.sums_dtype == DType::kF64 ? sum_slots_as<double>(total) : sum_slots_as<float>(total);
}

}  // namespace jax_rope::cpu
