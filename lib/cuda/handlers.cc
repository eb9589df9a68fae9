#include "handlers.h"

#include "cuda/kernels.h"
#include "position_calls.h"
#include "rotate_call.h"

namespace jax_rope::cuda {
namespace {

template <auto kRead, auto kLaunch>
ffi::Error handle(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return catch_errors([&] {
    const cudaError_t error = kLaunch(kRead({args, results, attributes}), stream);
    if (error != cudaSuccess) throw std::runtime_error(std::string("a launch failed: ") + cudaGetErrorString(error));
  });
}

auto binding() {
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().RemainingArgs().RemainingRets().Attrs();
}

constexpr auto handle_rotate = handle<read_rotate_call, rotate>;
constexpr auto handle_packed = handle<read_packed_call, packed_positions>;
constexpr auto handle_grid = handle<read_grid_call, grid_positions>;

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxRopeRotate, handle_rotate, binding(), {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxRopePackedPositions, handle_packed, binding(), {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxRopeGridPositions, handle_grid, binding(), {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_rope::cuda
