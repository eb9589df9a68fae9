// The builds of the split-K kernel, for the dtype that CMake names.
#include "cuda/device.h"
#include "cuda/projection/split_k.cuh"

namespace jax_rope::projection {
namespace {

template <DType kDType, int kHeadDim>
cudaError_t launch_build(const SplitKLaunch& launch, cudaStream_t stream) {
  static_assert(sizeof(launch) <= 4096);
  const SplitKPlan& plan = launch.plan;
  const auto kernel = cuda::preloaded<split_k_kernel<kDType, kHeadDim>>();
  // Always the same limit, so that launches from several threads cannot lower each other's.
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SplitK::kSharedBytes - 1024);
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<uint32_t>(plan.splits), 1, 1};
  const dim3 blocks(plan.splits * plan.token_tiles, plan.columns.count);
  const cudaLaunchConfig_t config{blocks, kSplitKThreads, static_cast<size_t>(plan.shared_bytes()), stream, &cluster, 1};
  cudaLaunchKernelEx(&config, kernel, launch);
  return cudaGetLastError();
}

}  // namespace

template <>
cudaError_t enqueue<JAX_ROPE_DTYPE>(const SplitKLaunch& launch, cudaStream_t stream) {
  const int32_t head_dim = launch.plan.problem.head_dim;
  if (head_dim == 64) return launch_build<JAX_ROPE_DTYPE, 64>(launch, stream);
  if (head_dim == 128) return launch_build<JAX_ROPE_DTYPE, 128>(launch, stream);
  return launch_build<JAX_ROPE_DTYPE, 256>(launch, stream);
}

}  // namespace jax_rope::projection
