// The GPU's FFI handlers. Each reads its call and enqueues kernels on XLA's stream.
#include "cuda/kernels.h"
#include "ffi/call_spec.h"
#include "ffi/position_calls.h"
#include "ffi/targets.h"

namespace jax_rope::cuda {
namespace {

// `run` takes the context that `binding` asks for, then the call's arguments. A CUDA graph may capture the handler.
template <class Binding, class Run>
auto* make_handler(Binding binding, Run run) {
  auto whole = std::move(binding).RemainingArgs().RemainingRets().Attrs();
  return whole.To(run, {ffi::Traits::kCmdBufferCompatible}).release();
}

template <auto kRead, auto kLaunch>
XLA_FFI_Error* execute(XLA_FFI_CallFrame* frame) {
  constexpr auto run = [](cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                          ffi::Dictionary attributes) {
    return catch_errors([&] {
      Call call(args, results, attributes);
      const cudaError_t error = kLaunch(kRead(call), stream);
      if (error != cudaSuccess) throw std::runtime_error(std::string("a launch failed: ") + cudaGetErrorString(error));
    });
  };
  static const auto* handler = make_handler(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(), run);
  return handler->Call(frame);
}

}  // namespace

XLA_FFI_Error* initialize(XLA_FFI_CallFrame* frame) {
  constexpr auto run = [](ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
    return catch_errors(preload_kernels);
  };
  static const auto* handler = make_handler(ffi::Ffi::BindInitialize(), run);
  return handler->Call(frame);
}

std::vector<Target> targets() {
  return {
      {"rotate", 1, execute<read_rotate_v1, rotate>},
      {"rotate", 2, execute<read_rotate_v2, rotate>},
      {"packed_positions", 1, execute<read_packed_call, packed_positions>},
      {"grid_positions", 1, execute<read_grid_call, grid_positions>},
#ifdef JAX_ROPE_HOPPER
      {"project", 1, execute<read_project_v1, project>},
      {"project", 2, execute<read_project_v2, project>},
#endif
  };
}

}  // namespace jax_rope::cuda
