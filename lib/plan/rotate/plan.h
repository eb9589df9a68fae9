// Plans the rotation's CUDA launches. It is plain C++, so it can be tested with no GPU.
#pragma once

#include <algorithm>
#include <vector>

#include "plan/rotate/launch.h"

namespace jax_rope::cuda {

// Puts together jobs that can share a launch, and drops those that have nothing to do.
std::vector<std::vector<Job>> group_into_launches(const std::vector<Job>& jobs);

// Takes one such group. It fills in `launch` unless the answer is the general kernel.
LaunchConfig plan_launch(const std::vector<Job>& jobs, const Gpu& gpu, Launch& launch);

// The steps of `plan_launch`. The first fills in all that does not depend on the tile's shape, where `vector` counts
// channels. The others choose that shape, and return false if none fits the GPU.
void fill_launch(const std::vector<Job>& jobs, int vector, Features features, Launch& launch);
bool plan_forward(const std::vector<Job>& jobs, const Gpu& gpu, Launch& launch, LaunchConfig& config);
bool plan_backward(const std::vector<Job>& jobs, const Gpu& gpu, Launch& launch, LaunchConfig& config);

// Threads that reduce together must be a power of two within a warp, or else whole warps.
inline int64_t padded_for_reduction(int64_t threads) {
  int64_t padded = 1;
  while (padded < std::min<int64_t>(threads, kWarpSize)) padded *= 2;
  return ceil_div(threads, padded) * padded;
}

inline int rest_channels(const Job& job) { return job.touches_only_span() ? 0 : job.width - job.span.dim; }

// From a lane's first vector to its second. Interleaved pairs lie within one vector, so any distance would do.
inline int vector_distance(const Span& span) { return span.pair_distance == 1 ? span.dim / 2 : span.pair_distance; }

inline int count_lanes(const Job& job, int vector) {
  const int lanes = std::max(1, job.span.dim / (2 * vector) + ceil_div(rest_channels(job), 2 * vector));
  return job.norm || job.cache.writes_scale ? padded_for_reduction(lanes) : lanes;
}

// The job whose angles the launch computes: the first that has any.
inline const Job& first_rotated(const std::vector<Job>& jobs) {
  const auto found = std::find_if(jobs.begin(), jobs.end(), [](const Job& job) { return job.span.dim; });
  return found == jobs.end() ? jobs[0] : *found;
}

inline AngleSource source_of(const Angles& angles) {
  const auto is_int32 = [](const View& view) { return !view || view.dtype == DType::kS32; };
  const bool common = angles.frequencies.dtype == DType::kF32 && is_int32(angles.positions) &&
                      is_int32(angles.offset) && !angles.vary_by_head() && !angles.frequencies.stride[0];
  if (angles.holds_angles) return AngleSource::kAngleTable;
  if (angles.grid_width) return AngleSource::kGridTables;
  return angles.cos ? AngleSource::kTables : common ? AngleSource::kInt32 : AngleSource::kAnyDType;
}

inline bool same_strides(const View& a, const View& b) {
  return std::equal(a.stride, a.stride + kTokenDims, b.stride) && a.head_stride == b.head_stride &&
         a.group_gap == b.group_gap;
}

}  // namespace jax_rope::cuda
