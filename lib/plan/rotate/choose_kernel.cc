// Chooses a launch's kernel: a build of a tiled kernel, with the widest vectors that fit, or else the general kernel.
#include "plan/fields.h"
#include "plan/rotate/plan.h"

namespace jax_rope::cuda {
namespace {

// A job with any other field goes to the general kernel.
constexpr Fields kAccepted =
    set_of({kSource, kTarget, kMultiplier, kConstantMultiplier}) |
    set_of({kPositions, kOffset, kFrequencies, kScale, kTransposed}) |
    set_of({kCos, kSin, kPerChannel, kLookup, kHoldsAngles, kColumnCos, kColumnSin, kGridWidth}) |
    set_of({kNormWidth, kWeight, kWeightOffset, kBias, kNormCentered, kNormAllHeads, kNormAfterRope, kNormMoments}) |
    set_of({kNormInput, kWeightSums, kBiasSums, kCacheIndex, kCacheLayer, kCacheScale});

constexpr int kMaxLanes = 128, kMaxVectorBytes = 16;

// Whether the view is aligned, and every offset, plus `reach` bytes, fits 32 bits when counted in `unit`s.
bool addressable(const Job& job, const View& view, int64_t reach, int64_t alignment = 1, int64_t unit = 1) {
  if (!view) return true;
  int64_t all = reinterpret_cast<intptr_t>(view.data) | view.head_stride | view.group_gap;
  for (int d = 0; d < kTiledDims; ++d) all |= view.stride[d], reach += (job.extent[d] - 1) * view.stride[d];
  // A gap may be negative, and is then added modulo 2^32.
  reach += std::max(view.head_offset(job.head(job.heads - 1)), view.head_stride * (job.heads_in_group - 1));
  const bool divisible = !view.group_gap || int64_t{job.heads} * job.heads_in_group <= INT32_MAX;
  return divisible && all % alignment == 0 && reach / unit <= UINT32_MAX;
}

bool heads_fit(const Job& job, const View& view, int vector) {
  const int64_t size = size_of(view.dtype);
  return view.dtype != DType::kF64 && addressable(job, view, job.width * size, vector * size, vector * size);
}

bool tables_fit(const Job& job, const View& cos, const View& sin) {
  const Angles& angles = job.angles;
  const int64_t rows = std::clamp<int64_t>(angles.table_rows, 1, UINT32_MAX);
  const int64_t entries = (angles.axis_count - 1) * angles.table_axis_stride + rows * angles.columns;
  return cos.dtype != DType::kF64 && cos.dtype == sin.dtype && same_strides(cos, sin) &&
         reinterpret_cast<intptr_t>(sin.data) % sizeof(float) == 0 &&
         addressable(job, cos, entries * size_of(cos.dtype), sizeof(float));
}

bool angles_fit(const Job& job) {
  const Angles& angles = job.angles;
  return tables_fit(job, angles.cos, angles.sin) && tables_fit(job, angles.column_cos, angles.column_sin) &&
         addressable(job, angles.frequencies, angles.columns * sizeof(double)) &&
         addressable(job, angles.offset, sizeof(double)) &&
         addressable(job, angles.positions, angles.axis_count * angles.position_axis_stride + sizeof(double));
}

bool parameters_fit(const Job& job, int vector) {
  const int64_t row = int64_t{job.width} * sizeof(double);
  for (const View* view : {&job.norm.weight, &job.norm.bias}) {
    if (view->dtype == DType::kF64 || !addressable(job, *view, row, vector * size_of(view->dtype))) return false;
  }
  for (const View* view : {&job.norm.moments, &job.multiplier.per_token, &job.cache.index, &job.cache.layer}) {
    if (!addressable(job, *view, row)) return false;
  }
  const Slots& slots = job.backward.slots;
  return addressable(job, job.backward.sums(), row + slots.offset(slots.count() - 1)) &&
         addressable(job, job.cache.scale, row) && std::max(job.cache.rows, job.cache.layers) <= INT32_MAX;
}

// Whether the tiled kernels can run the job with vectors of this many channels.
bool fits(const Job& job, int vector) {
  return !(fields_in(job) & ~kAccepted) && job.extent[kTiledDims] == 1 && job.width % vector == 0 &&
         vector_distance(job.span) % vector == 0 && count_lanes(job, vector) <= kMaxLanes && angles_fit(job) &&
         parameters_fit(job, vector) && heads_fit(job, job.source, vector) && heads_fit(job, job.target, vector) &&
         heads_fit(job, job.backward.input, vector);
}

// The channels outside the span then have no coefficients, so they take the path of a norm to be multiplied.
bool multiplies_rest(const Job& job) { return job.multiplier && !job.norm && job.span.dim < job.width; }

Features features_of(const Job& job, int vector) {
  const Norm& norm = job.norm;
  const bool converts = job.target.dtype != job.source.dtype;
  const bool cross_warp = job.heads_per_norm() > 1 || (norm && norm.width != job.width) ||
                          ((norm || job.cache.writes_scale) && count_lanes(job, vector) > kWarpSize);
  const std::pair<Features, bool> needs[] = {
      {kAnyAngles, job.span.dim && source_of(job.angles) != AngleSource::kInt32},
      {kAngleOrGridTables, job.angles.holds_angles || job.angles.grid_width},
      {kUnfoldedNorm, norm || multiplies_rest(job)},
      {kCrossWarp, cross_warp},
      {kLayerNorm, norm.centered || norm.bias},
      {kNormLast, norm.after_rope},
      {kMultiply, static_cast<bool>(job.multiplier)},
      {kCacheWrite, static_cast<bool>(job.cache)},
      {kCacheCast, converts},
      {kHeadAngles, job.angles.vary_by_head()},
      {kGivenMoments, static_cast<bool>(norm.moments)},
      {kFloatCast, converts && size_of(job.target.dtype) > 1},
  };
  Features features = 0;
  for (const auto& [feature, needed] : needs) features |= needed ? feature : 0;
  return features;
}

// Only the first jobs get folded coefficients, and they must have one span and one weight for all heads.
bool can_fold(const std::vector<Job>& jobs) {
  for (size_t i = 0; i < jobs.size(); ++i) {
    const Job& job = jobs[i];
    if (job.norm.weight.varies_by_head() || multiplies_rest(job)) return false;
    if ((job.norm || job.span.dim) && (i >= kMaxFoldedJobs || job.span.dim != first_rotated(jobs).span.dim))
      return false;
  }
  return true;
}

template <size_t kCount>
const Build* first_build(const Build (&builds)[kCount], Features needed, int vector_bytes) {
  const Build* found = std::find_if(builds, builds + kCount, [&](const Build& build) {
    return !(needed & ~build.features) && vector_bytes >= build.min_vector_bytes;
  });
  return found == builds + kCount ? nullptr : found;
}

// A forward pass folds its norms' weights wherever the jobs and some build allow it.
const Build* choose_build(const std::vector<Job>& jobs, bool backward, int vector, int bytes) {
  Features needed = 0;
  for (const Job& job : jobs) needed |= features_of(job, vector);
  if (backward) return first_build(kBackwardBuilds, needed, bytes);
  const bool folds = needed & kUnfoldedNorm && can_fold(jobs);
  const Build* folded = folds ? first_build(kForwardBuilds, needed ^ kUnfoldedNorm ^ kFoldedNorm, bytes) : nullptr;
  return folded ? folded : first_build(kForwardBuilds, needed, bytes);
}

}  // namespace

LaunchConfig plan_launch(const std::vector<Job>& jobs, const Gpu& gpu, Launch& launch) {
  const DType dtype = jobs[0].source.dtype;
  const bool backward =
      std::any_of(jobs.begin(), jobs.end(), [](const Job& job) { return static_cast<bool>(job.backward); });
  for (int bytes = kMaxVectorBytes; bytes >= 2 * size_of(dtype); bytes /= 2) {
    const int vector = bytes / size_of(dtype);
    if (!std::all_of(jobs.begin(), jobs.end(), [&](const Job& job) { return fits(job, vector); })) continue;
    const Build* build = choose_build(jobs, backward, vector, bytes);
    if (!build) break;
    fill_launch(jobs, vector, build->features, launch);
    LaunchConfig config{backward ? Kernel::kBackward : Kernel::kForward, build->features, dtype, bytes};
    const bool planned = (backward ? plan_backward : plan_forward)(jobs, gpu, launch, config);
    return planned && int64_t{config.shared_bytes} <= gpu.block_shared_bytes ? config : LaunchConfig{};
  }
  return {};
}

}  // namespace jax_rope::cuda
