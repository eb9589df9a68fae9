#include "ffi/handlers.h"

#include "cuda/kernels.h"
#include "cuda/projection/project.h"
#include "ffi/position_calls.h"
#include "ffi/project_call.h"
#include "ffi/rotate_spec.h"

namespace jax_rope::cuda {
namespace {

template <auto kRead, auto kLaunch>
ffi::Error handle(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return catch_errors([&] {
    Call call(args, results, attributes);
    const cudaError_t error = kLaunch(kRead(call), stream);
    if (error != cudaSuccess) throw std::runtime_error(std::string("a launch failed: ") + cudaGetErrorString(error));
  });
}

auto binding() {
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().RemainingArgs().RemainingRets().Attrs();
}

ffi::Error initialize(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) { return catch_errors(preload_kernels); }

constexpr auto handle_rotate_v1 = handle<read_rotate_v1, rotate>;
constexpr auto handle_rotate_v2 = handle<read_rotate_v2, rotate>;
constexpr auto handle_packed = handle<read_packed_call, packed_positions>;
constexpr auto handle_grid = handle<read_grid_call, grid_positions>;

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxRopeInitialize, initialize,
                              ffi::Ffi::BindInitialize().RemainingArgs().RemainingRets().Attrs(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxRopeRotateV1, handle_rotate_v1, binding(), {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxRopeRotateV2, handle_rotate_v2, binding(), {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxRopePackedPositions, handle_packed, binding(), {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxRopeGridPositions, handle_grid, binding(), {ffi::Traits::kCmdBufferCompatible});

#ifdef JAX_ROPE_HOPPER
constexpr auto handle_project = handle<read_project_call, projection::project>;
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxRopeProject, handle_project, binding(), {ffi::Traits::kCmdBufferCompatible});
#endif

}  // namespace jax_rope::cuda
