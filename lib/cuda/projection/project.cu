// Launches the fused projection: describes its matrices to TMA, and picks the build of the kernel.
#include "cuda/kernels.h"
#include "cuda/projection/kernel.cuh"
#include "plan/require.h"

namespace jax_rope::projection {
namespace {

// The driver's, found at run time so that the module loads where there is none.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
  if (!function) throw std::runtime_error("the CUDA driver has no cuTensorMapEncodeTiled; upgrade it");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// Describes a matrix to TMA, which moves a box of one panel and `box_rows` rows at a time.
CUtensorMap tensor_map(const Matrix& matrix, uint64_t rows, uint32_t box_rows) {
  static const auto encode = find_encoder();
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(matrix.width), rows}, row_bytes = matrix.row_bytes;
  const cuuint32_t box[] = {kPanelColumns, box_rows}, steps[] = {1, 1};
  CUtensorMap map;
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, matrix.data, sizes, &row_bytes, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled gave error " + std::to_string(result));
  return map;
}

template <DType kDType, int kHeadDim, class Tiling>
cudaError_t launch_build(const Plan& plan, cudaStream_t stream) {
  const Problem& problem = plan.problem;
  Launch launch{};
  launch.plan = plan;
  launch.x = tensor_map(problem.x, problem.tokens, kSlabRows / (Tiling::kPingPong ? kClusterBlocks : 1));
  for (int i = 0; i < problem.count; ++i) {
    const Projection& projection = problem.projections[i];
    launch.weights[i] = tensor_map(projection.weight, problem.x.width, kTileK);
    launch.results[i] = tensor_map(projection.result, problem.tokens, kWarpRows);
    if (projection.saved.data) launch.saved[i] = tensor_map(projection.saved, problem.tokens, kWarpRows);
  }
  const auto kernel = cuda::preloaded<project_kernel<kDType, kHeadDim, Tiling>>();
  constexpr int kBytes = sizeof(SharedMemory<kHeadDim, Tiling>);
  static_assert(kBytes <= 227 * 1024);
  if (const cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes)) {
    return error;
  }
  kernel<<<kClusterBlocks * plan.clusters, kThreads, kBytes, stream>>>(launch);
  return cudaGetLastError();
}

// Lists the builds for one dtype.
template <DType kDType>
auto launcher_for(const Plan& plan) {
  const int32_t head_dim = plan.problem.head_dim;
  if (plan.ping_pong) return head_dim == 64 ? launch_build<kDType, 64, PingPong> : launch_build<kDType, 128, PingPong>;
  if (head_dim == 64) return launch_build<kDType, 64, Cooperative>;
  return head_dim == 128 ? launch_build<kDType, 128, Cooperative> : launch_build<kDType, 256, Cooperative>;
}

}  // namespace
}  // namespace jax_rope::projection

cudaError_t jax_rope::cuda::project(const Work& work, cudaStream_t stream) {
  using namespace projection;
  const int major = device_attribute(cudaDevAttrComputeCapabilityMajor);
  if (const cudaError_t error = cudaGetLastError()) return error;
  require(major == 9, "this program was made with fuse_matmul=True, which needs a Hopper GPU, and this one has ",
          "compute capability ", major, ".x. Make it again with fuse_matmul=None");
  for (const Plan& plan : plan_launches(work.jobs, device_attribute(cudaDevAttrMultiProcessorCount))) {
    const bool bf16 = plan.problem.dtype == DType::kBF16;
    const auto launch = bf16 ? launcher_for<DType::kBF16>(plan) : launcher_for<DType::kF16>(plan);
    if (const cudaError_t error = launch(plan, stream)) return error;
  }
  return cudaSuccess;
}
