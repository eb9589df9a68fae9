#include <climits>
#include <stdexcept>
#include <string>

#include "cuda/device.h"
#include "cuda/preload.h"
#include "cuda/projection/kernel.cuh"
#include "cuda/projection/project.h"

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

// Describes a row-major matrix to the bulk copies, which move one panel of `box_rows` rows at a time.
CUtensorMap matrix_map(const char* data, uint64_t rows, uint64_t columns, uint32_t box_rows) {
  static const auto encode = find_encoder();
  const cuuint64_t sizes[] = {columns, rows}, row_bytes[] = {columns * sizeof(uint16_t)};
  const cuuint32_t box[] = {kPanelColumns, box_rows}, steps[] = {1, 1};
  CUtensorMap map;
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<char*>(data), sizes, row_bytes,
                                 box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled gave error " + std::to_string(result));
  return map;
}

template <class Tiling>
Plan plan_for(const Problem& problem, int32_t clusters) {
  constexpr int32_t kBandTokens = 2048;
  int32_t tiles = 0;
  for (int i = 0; i < problem.count; ++i) tiles += ceil_div(problem.projections[i].result.width, Tiling::kColumns);
  return plan_schedule(ceil_div(problem.tokens, Tiling::kCellRows), ceil_div(tiles, Tiling::kCellTiles), Tiling::kSlabs,
                       clusters, kBandTokens / Tiling::kCellRows);
}

// In microseconds. The constants were fitted on an H100.
template <class Tiling>
double estimate(const Problem& problem, int32_t clusters) {
  const double per_tile = Tiling::kStepTime * count_steps(problem) + Tiling::kTileTime;
  return plan_for<Tiling>(problem, clusters).time * per_tile + Tiling::kLaunchTime;
}

template <DType kDType, int kHeadDim, class Tiling>
cudaError_t launch_with(const Problem& problem, int32_t clusters, cudaStream_t stream) {
  Launch launch{};
  launch.problem = problem;
  launch.schedule = plan_for<Tiling>(problem, clusters).schedule;
  launch.x =
      matrix_map(problem.x, problem.tokens, problem.hidden, kSlabRows / (Tiling::kTakesTurns ? kClusterBlocks : 1));
  for (int32_t& first : launch.first_tile) first = INT_MAX;
  for (int32_t i = 0, tiles = 0; i < problem.count; ++i) {
    const Projection& projection = problem.projections[i];
    const auto map_of = [&](const Output& output) {
      return matrix_map(output.data, problem.tokens, output.width, kWarpRows);
    };
    launch.weights[i] = matrix_map(projection.weight, problem.hidden, projection.weight_width, kStepDepth);
    launch.results[i] = map_of(projection.result);
    if (projection.saved.data) launch.saved[i] = map_of(projection.saved);
    launch.first_tile[i] = tiles;
    tiles += ceil_div(projection.result.width, Tiling::kColumns);
  }
  const auto kernel = cuda::preloaded<project_kernel<kDType, kHeadDim, Tiling>>();
  constexpr int kBytes = sizeof(SharedMemory<kHeadDim, Tiling>);
  static_assert(kBytes <= 227 * 1024);
  if (const cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes)) {
    return error;
  }
  kernel<<<kClusterBlocks * smaller(clusters, launch.schedule.tiles()), kThreads, kBytes, stream>>>(launch);
  return cudaGetLastError();
}

template <DType kDType, int kHeadDim>
cudaError_t launch_fastest(const Problem& problem, int32_t clusters, cudaStream_t stream) {
  if constexpr (kHeadDim <= PingPong::kColumns) {
    if (estimate<PingPong>(problem, clusters) < estimate<Cooperative>(problem, clusters)) {
      return launch_with<kDType, kHeadDim, PingPong>(problem, clusters, stream);
    }
  }
  return launch_with<kDType, kHeadDim, Cooperative>(problem, clusters, stream);
}

template <DType kDType>
cudaError_t launch_for_heads(const Problem& problem, int32_t clusters, cudaStream_t stream) {
  if (problem.head_dim == 64) return launch_fastest<kDType, 64>(problem, clusters, stream);
  if (problem.head_dim == 128) return launch_fastest<kDType, 128>(problem, clusters, stream);
  return launch_fastest<kDType, 256>(problem, clusters, stream);
}

}  // namespace

cudaError_t project(const Problem& problem, cudaStream_t stream) {
  const int major = cuda::device_attribute(cudaDevAttrComputeCapabilityMajor);
  if (const cudaError_t error = cudaGetLastError()) return error;
  if (major != 9) {
    throw std::invalid_argument(
        "this program was made with fuse_matmul=True, which needs a Hopper GPU, and this one has "
        "compute capability " +
        std::to_string(major) + ".x. Make it again with fuse_matmul=None");
  }
  const int32_t clusters = cuda::device_attribute(cudaDevAttrMultiProcessorCount) / kClusterBlocks;
  if (problem.dtype == DType::kBF16) return launch_for_heads<DType::kBF16>(problem, clusters, stream);
  return launch_for_heads<DType::kF16>(problem, clusters, stream);
}

}  // namespace jax_rope::projection
