// The builds of the persistent kernel, for the dtype that CMake names.
#include "cuda/device.h"
#include "cuda/projection/persistent.cuh"

namespace jax_rope::projection {
namespace {

template <DType kDType, int kHeadDim, class Tiling>
cudaError_t launch_build(const PersistentLaunch& launch, cudaStream_t stream) {
  const auto kernel = cuda::preloaded<project_kernel<kDType, kHeadDim, Tiling>>();
  constexpr int kBytes = sizeof(SharedMemory<kHeadDim, Tiling>);
  static_assert(kBytes <= 227 * 1024 && sizeof(launch) <= 4096);
  if (const cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes)) {
    return error;
  }
  kernel<<<kClusterBlocks * launch.plan.clusters, kThreads, kBytes, stream>>>(launch);
  return cudaGetLastError();
}

template <DType kDType, class Tiling>
cudaError_t launch_tiling(const PersistentLaunch& launch, cudaStream_t stream) {
  const int32_t head_dim = launch.plan.problem.head_dim;
  if (head_dim == 64) return launch_build<kDType, 64, Tiling>(launch, stream);
  if (head_dim == 128) return launch_build<kDType, 128, Tiling>(launch, stream);
  return launch_build<kDType, Tiling::kColumns, Tiling>(launch, stream);
}

}  // namespace

template <>
cudaError_t enqueue<JAX_ROPE_DTYPE>(const PersistentLaunch& launch, cudaStream_t stream) {
  if (launch.plan.build == Build::kPingPong) return launch_tiling<JAX_ROPE_DTYPE, PingPong>(launch, stream);
  if (launch.plan.build == Build::kGeneral) return launch_tiling<JAX_ROPE_DTYPE, General>(launch, stream);
  return launch_tiling<JAX_ROPE_DTYPE, Cooperative>(launch, stream);
}

}  // namespace jax_rope::projection
