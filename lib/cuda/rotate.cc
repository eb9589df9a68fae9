// Runs a rotation's `Work` on the GPU: plans each launch, and enqueues it.
#include "cuda/kernels.h"
#include "plan/rotate/plan.h"

namespace jax_rope::cuda {
namespace {

Gpu current_gpu() {
  return {device_attribute(cudaDevAttrMultiProcessorCount), device_attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
          device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

cudaError_t launch_together(const std::vector<Job>& jobs, const Gpu& gpu, cudaStream_t stream) {
  Launch launch;
  const LaunchConfig config = plan_launch(jobs, gpu, launch);
  if (config.kernel == Kernel::kGeneral) return launch_general(jobs, stream);
  const void* kernel = reinterpret_cast<const void*>(config.kernel == Kernel::kBackward ? backward_kernel(config)
                                                                                        : forward_kernel(config));
  // Always the same limit, so that launches from several threads cannot lower each other's.
  constexpr uint32_t kDefaultSharedLimit = 48 << 10;
  if (config.shared_bytes > kDefaultSharedLimit) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu.block_shared_bytes);
  }
  void* parameters[] = {&launch};
  cudaLaunchKernel(kernel, dim3(config.grid[0], config.grid[1], config.grid[2]), config.threads, parameters,
                   config.shared_bytes, stream);
  return cudaGetLastError();
}

}  // namespace

cudaError_t copy(const std::vector<Copy>& copies, cudaStream_t stream) {
  for (const auto& [from, to, bytes] : copies) {
    if (const cudaError_t error = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream)) return error;
  }
  return cudaSuccess;
}

cudaError_t rotate(const Work& work, cudaStream_t stream) {
  if (const cudaError_t error = copy(work.copies, stream)) return error;
  const Gpu gpu = current_gpu();
  for (const std::vector<Job>& jobs : group_into_launches(work.jobs)) {
    if (const cudaError_t error = launch_together(jobs, gpu, stream)) return error;
  }
  return sum_slots(work.totals, stream);
}

}  // namespace jax_rope::cuda
