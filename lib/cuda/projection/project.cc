// Runs a projection's `Work`: plans each launch, describes its matrices to TMA, and enqueues it.
#include <mutex>
#include <unordered_map>

#include "cuda/kernels.h"
#include "cuda/projection/launch.h"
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

struct Dimension {
  int64_t size, stride_bytes;
};

// TMA moves a box of 64 values along the array's rows, by `box_rows` along the first of the `outer` dimensions.
CUtensorMap tensor_map(char* data, int64_t width, std::initializer_list<Dimension> outer, uint32_t box_rows) {
  static const auto encode = find_encoder();
  cuuint64_t sizes[4] = {static_cast<cuuint64_t>(width)}, strides[3];
  const cuuint32_t box[] = {kPanelColumns, box_rows, 1, 1}, steps[] = {1, 1, 1, 1};
  uint32_t rank = 1;
  for (const auto [size, stride_bytes] : outer) {
    strides[rank - 1] = size == 1 ? width * kElementBytes : stride_bytes;
    sizes[rank++] = size;
  }
  CUtensorMap map;
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, data, sizes, strides, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled gave error " + std::to_string(result));
  return map;
}

CUtensorMap matrix_map(const Problem& problem, const Matrix& matrix, uint32_t box_rows) {
  return tensor_map(matrix.data, matrix.width, {{problem.tokens, matrix.row_bytes}}, box_rows);
}

Inputs input_maps(const Problem& problem, uint32_t x_rows) {
  static_assert(kTileK == kPanelColumns, "a weight's box is square, so it suits either order");
  Inputs inputs{matrix_map(problem, problem.x, x_rows), {}};
  const int32_t width = problem.k_major ? problem.x.width : problem.head_dim;
  const int32_t rows = problem.k_major ? problem.head_dim : problem.x.width;
  for (int i = 0; i < problem.count; ++i) {
    const Weight& weight = problem.projections[i].weight;
    inputs.weights[i] =
        tensor_map(weight.data, width, {{rows, weight.row_bytes}, {weight.heads, weight.head_bytes}}, kTileK);
  }
  return inputs;
}

CUtensorMap result_map(const Problem& problem, const Projection& projection) {
  const View& target = projection.target;
  if (!problem.head_major) return matrix_map(problem, {target.data, projection.width, target.stride[0]}, kWarpRows);
  const Dimension inner{problem.inner_tokens, target.stride[0]};
  const Dimension outer{problem.tokens / problem.inner_tokens, target.stride[1]};
  const Dimension heads{projection.width / problem.head_dim, target.head_stride};
  return tensor_map(target.data, problem.head_dim, {inner, heads, outer}, kWarpRows);
}

// A launch leaves its counter at zero, so none needs clearing, but two launches must not use one at once. Those that
// write to the same address never overlap, so each address keeps a counter for good: a CUDA graph may hold on to it.
int32_t counter_for(const char* result) {
  static std::mutex mutex;
  static std::unordered_map<const char*, int32_t> counters;
  const std::lock_guard lock(mutex);
  if (counters.size() == kCounters && !counters.count(result)) return kNoCounter;
  return counters.try_emplace(result, counters.size()).first->second;
}

PersistentLaunch launch_of(const PersistentPlan& plan) {
  const Problem& problem = plan.problem;
  const uint32_t x_rows = kSlabRows / (plan.build == Build::kPingPong ? kClusterBlocks : 1);
  PersistentLaunch launch{input_maps(problem, x_rows), {}, {}, plan, kNoCounter};
  for (int i = 0; i < problem.count; ++i) {
    const Projection& projection = problem.projections[i];
    launch.results[i] = result_map(problem, projection);
    if (projection.saved.data) launch.saved[i] = matrix_map(problem, projection.saved, kWarpRows);
  }
  if (plan.schedule.tiles() > plan.clusters) launch.counter = counter_for(problem.projections[0].target.data);
  return launch;
}

SplitKLaunch launch_of(const SplitKPlan& plan) { return {input_maps(plan.problem, plan.rows), plan}; }

}  // namespace
}  // namespace jax_rope::projection

cudaError_t jax_rope::cuda::project(const Work& work, cudaStream_t stream) {
  using namespace projection;
  const int major = device_attribute(cudaDevAttrComputeCapabilityMajor);
  if (const cudaError_t error = cudaGetLastError()) return error;
  require(major == 9, "this program was made with fuse_matmul=True, which needs a Hopper GPU, and this one has ",
          "compute capability ", major, ".x. Make it again with fuse_matmul=None");
  const std::vector<Plan> plans = plan_launches(work.jobs, device_attribute(cudaDevAttrMultiProcessorCount));
  if (const cudaError_t error = copy(work.copies, stream)) return error;
  const auto run = [&](const auto& plan) {
    const auto launch = launch_of(plan);
    const bool bf16 = plan.problem.dtype == DType::kBF16;
    return bf16 ? enqueue<DType::kBF16>(launch, stream) : enqueue<DType::kF16>(launch, stream);
  };
  for (const Plan& plan : plans) {
    if (const cudaError_t error = std::visit(run, plan)) return error;
  }
  return cudaSuccess;
}
