// The builds of the split-K kernel, for the dtype that CMake names.
#include "cuda/device.h"
#include "cuda/projection/split_k.cuh"

namespace jax_rope::projection {
namespace {

template <DType kDType, int kHeadDim, int kSlabs>
cudaError_t launch_build(const SplitKLaunch& launch, cudaStream_t stream) {
  static_assert(sizeof(launch) <= 4096);
  const SplitKPlan& plan = launch.plan;
  if constexpr (kSlabs > 1) {
    if (plan.slabs() < kSlabs) return launch_build<kDType, kHeadDim, kSlabs - 1>(launch, stream);
  }
  const auto kernel = cuda::preloaded<split_k_kernel<kDType, kHeadDim, kSlabs>>();
  // Always the same limit, so that launches from several threads cannot lower each other's.
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       SplitK::kSharedBytes - SplitK::kReservedBytes);
  cudaLaunchAttribute cluster[] = {{cudaLaunchAttributeClusterDimension},
                                   {cudaLaunchAttributeClusterSchedulingPolicyPreference}};
  cluster[0].val.clusterDim = {static_cast<uint32_t>(plan.splits), 1, 1};
  cluster[1].val.clusterSchedulingPolicyPreference = cudaClusterSchedulingPolicyLoadBalancing;  // Up to 3% faster.
  const dim3 blocks(plan.splits, plan.columns.count, plan.token_tiles),
      threads(SplitKBlock<kDType, kHeadDim, kSlabs>::kThreads);
  const cudaLaunchConfig_t config{blocks, threads, static_cast<size_t>(plan.shared_bytes()), stream, cluster, 2};
  cudaLaunchKernelEx(&config, kernel, launch);
  return cudaGetLastError();
}

}  // namespace

template <>
cudaError_t enqueue<JAX_ROPE_DTYPE>(const SplitKLaunch& launch, cudaStream_t stream) {
  const int32_t head_dim = launch.plan.problem.head_dim;
  if (head_dim == 64) return launch_build<JAX_ROPE_DTYPE, 64, SplitK::max_slabs(64)>(launch, stream);
  if (head_dim == 256) return launch_build<JAX_ROPE_DTYPE, 256, SplitK::max_slabs(256)>(launch, stream);
  return launch_build<JAX_ROPE_DTYPE, 128, SplitK::max_slabs(128)>(launch, stream);
}

}  // namespace jax_rope::projection
