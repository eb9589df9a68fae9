// Says which CUDA kernels a call of `jax_rope_rotate_v2` would get, so that a machine with no GPU can test the planner.
//
// It takes that call's attributes, with placeholders for its buffers, and one more result before the others: i32[n],
// which receives a `Kernel` for each launch, and then -1.
#include "ffi/handlers.h"
#include "ffi/rotate_spec.h"
#include "plan/tiling.h"

namespace jax_rope::cpu {
namespace {

constexpr cuda::Gpu kH100{132, 64 << 10, 228 << 10, 227 << 10};

ffi::Error describe(ffi::RemainingArgs args, ffi::ResultBuffer<ffi::S32> report, ffi::RemainingRets results,
                    ffi::Dictionary attributes) {
  return catch_errors([&] {
    Call call(args, results, attributes);
    call.has_placeholders = true;
    const auto launches = cuda::group_into_launches(read_rotate_v2(call).jobs);
    require(launches.size() <= report->element_count(), "the report is too short");
    int32_t* kernels = report->typed_data();
    std::fill_n(kernels, report->element_count(), -1);
    cuda::Launch launch;
    for (const auto& jobs : launches) *kernels++ = static_cast<int32_t>(cuda::plan_launch(jobs, kH100, launch).kernel);
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxRopeGpuPlan, describe,
                              ffi::Ffi::Bind().RemainingArgs().Ret<ffi::Buffer<ffi::S32>>().RemainingRets().Attrs());

}  // namespace jax_rope::cpu
