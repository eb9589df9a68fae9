#include "cuda/kernels.h"
#include "cuda/narrowing.h"
#include "cuda/tiling.h"

namespace jax_rope::cuda {
namespace {

// A failed query surfaces as the launch's error.
Gpu current_gpu() {
  int device = 0;
  cudaGetDevice(&device);
  const auto query = [&](cudaDeviceAttr attribute) {
    int value = 0;
    cudaDeviceGetAttribute(&value, attribute, device);
    return value;
  };
  return {query(cudaDevAttrMultiProcessorCount), query(cudaDevAttrMaxRegistersPerMultiprocessor),
          query(cudaDevAttrMaxSharedMemoryPerMultiprocessor), query(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

cudaError_t launch_together(const std::vector<Job>& jobs, cudaStream_t stream) {
  if (jobs.empty()) return cudaSuccess;
  Launch launch;
  const std::optional<KernelShape> shape = plan_launch(jobs, current_gpu(), launch);
  const cudaError_t error =
      !shape ? launch_general(jobs, stream)
             : (shape->backward ? launch_tiled_backward : launch_tiled_forward)(launch, *shape, stream);
  return error ? error : add_up_slots(jobs, stream);
}

}  // namespace

cudaError_t rotate(const std::vector<Job>& jobs, cudaStream_t stream) {
  std::vector<Job> group;
  for (const Job& job : jobs) {
    if (job.dim == 0 && job.touches_only_span()) continue;
    if (!can_join(group, job)) {
      if (const cudaError_t error = launch_together(group, stream)) return error;
      group.clear();
    }
    group.push_back(job);
  }
  return launch_together(group, stream);
}

}  // namespace jax_rope::cuda
