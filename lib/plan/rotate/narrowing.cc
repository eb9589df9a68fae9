#include "plan/rotate/narrowing.h"

#include <algorithm>

#include "plan/fields.h"

namespace jax_rope::cuda {
namespace {

// A job with any other field goes to the general kernel.
constexpr Fields kAccepted =
    set_of({kSource, kTarget, kMultiplier, kConstantMultiplier}) |
    set_of({kPositions, kOffset, kFrequencies, kScale, kTransposed}) |
    set_of({kCos, kSin, kPerChannel, kLookup, kHoldsAngles, kColumnCos, kColumnSin, kGridWidth}) |
    set_of({kNormWidth, kWeight, kWeightOffset, kBias, kNormCentered, kNormAllHeads, kNormAfterRope, kNormMoments}) |
    set_of({kNormInput, kWeightSums, kBiasSums, kCacheIndex, kCacheLayer, kCacheScale});

constexpr int kMaxLanes = 128;

int other_channels(const Job& job) { return job.touches_only_span() ? 0 : job.width - job.span.dim; }

// From a lane's first vector to its second. Interleaved pairs lie within one vector, so any distance would do.
int vector_distance(const Span& span) { return span.pair_distance == 1 ? span.dim / 2 : span.pair_distance; }

int count_lanes(const Job& job, int vector) {
  const int lanes = std::max(1, job.span.dim / (2 * vector) + ceil_div(other_channels(job), 2 * vector));
  return job.norm || job.cache.writes_scale ? padded_for_sums(lanes) : lanes;
}

// The first job that has angles, if any has.
const Job& leader(const std::vector<Job>& jobs) {
  const auto found = std::find_if(jobs.begin(), jobs.end(), [](const Job& job) { return job.span.dim; });
  return found == jobs.end() ? jobs[0] : *found;
}

bool same_strides(const View& a, const View& b) {
  return std::equal(a.stride, a.stride + kTokenDims, b.stride) && a.head_stride == b.head_stride &&
         a.group_gap == b.group_gap;
}

bool same_angles(const Job& first, const Job& second) {
  for (const Field field : kViews) {
    if (!contains(kAngleViews, field)) continue;
    const View &a = view_of(first, field), &b = view_of(second, field);
    if (a.data != b.data || !same_strides(a, b)) return false;
  }
  const bool same_heads = first.heads == second.heads && first.heads_in_group == second.heads_in_group;
  return first.angles.first_index == second.angles.first_index && (same_heads || !first.angles.vary_by_head());
}

// Whether every offset of the view, and `beyond` bytes more, is aligned, and fits 32 bits when counted in units.
bool addressable(const Job& job, const View& view, int64_t beyond, int64_t alignment = 1, int64_t unit = 1) {
  if (!view) return true;
  int64_t all = reinterpret_cast<intptr_t>(view.data) | view.head_stride | view.group_gap;
  for (int d = 0; d < kTiledDims; ++d) all |= view.stride[d], beyond += (job.extent[d] - 1) * view.stride[d];
  // A gap may be negative, and is then added modulo 2^32.
  beyond += std::max(view.head_offset(job.head(job.heads - 1)), view.head_stride * (job.heads_in_group - 1));
  const bool divisible = !view.group_gap || int64_t{job.heads} * job.heads_in_group <= INT32_MAX;
  return divisible && all % alignment == 0 && beyond / unit <= UINT32_MAX;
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

Index strides(const View& view, int64_t unit = 1) {
  Index result;
  for (int d = 0; d < kTiledDims; ++d) result.along[d] = static_cast<uint32_t>(view.stride[d] / unit);
  return result;
}

TiledView in_units(const View& view, int64_t unit) {
  return {view.data, strides(view, unit), static_cast<uint32_t>(view.head_stride / unit),
          static_cast<uint32_t>(view.group_gap / unit), view.dtype};
}

TiledView in_bytes(const View& view) { return in_units(view, 1); }
TiledView in_vectors(const View& view, int vector) { return in_units(view, vector * size_of(view.dtype)); }

TiledNorm narrowed_norm(const Job& job) {
  const Norm& norm = job.norm;
  TiledNorm tiled{};
  if (norm) tiled.width = norm.width, tiled.eps = norm.eps, tiled.per_count = job.norm_per_count();
  tiled.weight = in_bytes(norm.weight), tiled.weight_offset = norm.weight ? norm.weight_offset : 1;
  tiled.centered = norm.centered, tiled.all_heads = job.heads_per_norm() > 1, tiled.after_rope = norm.after_rope;
  tiled.covers_span = norm.width == job.width;
  tiled.bias = in_bytes(norm.bias), tiled.moments = in_bytes(norm.moments);
  return tiled;
}

TiledCache narrowed_cache(const CacheWrite& cache) {
  TiledCache tiled{};
  tiled.index = in_bytes(cache.index), tiled.layer = in_bytes(cache.layer), tiled.step = strides(cache.step);
  tiled.rows = cache.rows, tiled.layers = cache.layers, tiled.page_size = cache.page_size;
  tiled.strides = cache.strides, tiled.scale_strides = cache.scale_strides;
  tiled.scale = in_bytes(cache.scale), tiled.writes_scale = cache.writes_scale;
  return tiled;
}

TiledBackward narrowed_backward(const Backward& backward, int vector) {
  TiledBackward tiled{};
  tiled.input = in_vectors(backward.input, vector);
  tiled.weight_sums = in_bytes(backward.weight_sums), tiled.bias_sums = in_bytes(backward.bias_sums);
  tiled.sums_by_head = backward.sums().varies_by_head(), tiled.slot_count = backward.slots.count();
  std::copy_n(backward.slots.extent, kTokenDims, tiled.slot_extent);
  std::copy_n(backward.slots.places.stride, kTokenDims, tiled.slot_stride);
  return tiled;
}

void narrow_job(const Job& job, int vector, TiledJob& tiled) {
  tiled.lanes = Divisor(count_lanes(job, vector));
  tiled.heads = job.heads, tiled.heads_in_group = Divisor(job.heads_in_group), tiled.width = job.width;
  tiled.span_lanes = job.span.dim / (2 * vector), tiled.span_start = job.span.start / vector;
  tiled.other_vectors = other_channels(job) / vector, tiled.other_start = job.outside_span(0) / vector;
  tiled.other_lanes = ceil_div(tiled.other_vectors, 2u);
  tiled.source = in_vectors(job.source, vector), tiled.target = in_vectors(job.target, vector);
  tiled.multiplies = static_cast<bool>(job.multiplier);
  tiled.constant_multiplier = job.multiplier.constant, tiled.multiplier = in_bytes(job.multiplier.per_token);
  tiled.norm = narrowed_norm(job);
  if (job.cache) tiled.cache = narrowed_cache(job.cache);
  if (job.backward) tiled.backward = narrowed_backward(job.backward, vector);
}

AngleSource source_of(const Angles& angles) {
  const auto is_int32 = [](const View& view) { return !view || view.dtype == DType::kS32; };
  const bool usual = angles.frequencies.dtype == DType::kF32 && is_int32(angles.positions) && is_int32(angles.offset) &&
                     !angles.vary_by_head() && !angles.frequencies.stride[0];
  if (angles.holds_angles) return AngleSource::kAngleTable;
  if (angles.grid_width) return AngleSource::kGridTables;
  return angles.cos ? AngleSource::kTables : usual ? AngleSource::kUsual : AngleSource::kAnyDTypes;
}

TiledAngles narrowed_angles(const Job& job) {
  const Angles& angles = job.angles;
  TiledAngles tiled{};
  tiled.pairs = job.span.dim / 2, tiled.pair_distance = Divisor(job.span.pair_distance);
  tiled.frequencies = in_bytes(angles.frequencies), tiled.offset = in_bytes(angles.offset);
  tiled.positions = in_bytes(angles.positions ? angles.positions : angles.sequence_index);
  if (!angles.positions) tiled.positions.dtype = DType::kS32, tiled.first_index = angles.first_index;
  tiled.axes = angles.axes, tiled.last_axis = angles.axis_count - 1,
  tiled.position_axis_stride = angles.position_axis_stride;
  tiled.scale = angles.scale, tiled.transposed = angles.transposed;
  tiled.per_channel = angles.per_channel, tiled.lookup = angles.lookup;
  tiled.tables[0] = {in_bytes(angles.cos), angles.sin.data};
  tiled.tables[1] = {in_bytes(angles.column_cos), angles.column_sin.data};
  tiled.table_axis_stride = angles.table_axis_stride, tiled.table_rows = angles.table_rows;
  tiled.table_columns = angles.columns, tiled.grid_width = angles.grid_width;
  if (angles.vary_by_head()) tiled.heads = Divisor(job.heads), tiled.heads_in_group = Divisor(job.heads_in_group);
  tiled.source = source_of(angles);
  return tiled;
}

// Such channels have no coefficients to take the multiplier.
bool multiplies_unturned(const Job& job) { return job.multiplier && !job.norm && job.span.dim < job.width; }

Features features_of(const Job& job, int vector) {
  const Norm& norm = job.norm;
  const bool converts = job.target.dtype != job.source.dtype;
  const bool rare = job.angles.vary_by_head() || norm.moments || (converts && size_of(job.target.dtype) > 1);
  const bool wide = job.heads_per_norm() > 1 || (norm && norm.width != job.width) ||
                    ((norm || job.cache.writes_scale) && count_lanes(job, vector) > kWarp);
  const std::pair<Features, bool> needs[] = {
      {kOtherAngles, job.span.dim && source_of(job.angles) != AngleSource::kUsual},
      {kPortTables, job.angles.holds_angles || job.angles.grid_width},
      {kOwnWeights, norm || multiplies_unturned(job)},
      {kAcrossWarps, wide},
      {kCentered, norm.centered || norm.bias},
      {kAfterRope, norm.after_rope},
      {kMultiplies, static_cast<bool>(job.multiplier)},
      {kCaches, static_cast<bool>(job.cache)},
      {kConverts, converts},
      {kRareOptions, rare},
  };
  Features features = 0;
  for (const auto& [feature, needed] : needs) features |= needed ? feature : 0;
  return features;
}

// Folding gives coefficients to the first jobs alone, for one span.
bool can_fold(const std::vector<Job>& jobs) {
  for (size_t i = 0; i < jobs.size(); ++i) {
    const Job& job = jobs[i];
    if (job.norm.weight.varies_by_head() || multiplies_unturned(job)) return false;
    if ((job.norm || job.span.dim) && (i >= kFoldedJobs || job.span.dim != leader(jobs).span.dim)) return false;
  }
  return true;
}

}  // namespace

int64_t padded_for_sums(int64_t threads) {
  int64_t padded = 1;
  while (padded < std::min<int64_t>(threads, kWarp)) padded *= 2;
  return ceil_div(threads, padded) * padded;
}

bool can_join(const std::vector<Job>& others, const Job& job) {
  if (others.empty()) return true;
  const Job& first = leader(others);
  const auto is_forward_only = [](const Job& other) { return other.cache || (other.norm && !other.backward); };
  const bool same_pass = std::none_of(others.begin(), others.end(), [&](const Job& other) {
    return (job.backward && is_forward_only(other)) || (other.backward && is_forward_only(job));
  });
  return others.size() < kTiledJobs && same_pass && job.source.dtype == first.source.dtype &&
         std::equal(job.extent, job.extent + kTokenDims, first.extent) &&
         (!job.span.dim || !first.span.dim || same_angles(job, first));
}

bool fits(const Job& job, int vector) {
  return !(fields_in(job) & ~kAccepted) && job.extent[kTiledDims] == 1 && job.width % vector == 0 &&
         vector_distance(job.span) % vector == 0 && count_lanes(job, vector) <= kMaxLanes && angles_fit(job) &&
         parameters_fit(job, vector) && heads_fit(job, job.source, vector) && heads_fit(job, job.target, vector) &&
         heads_fit(job, job.backward.input, vector);
}

Features features_needed(const std::vector<Job>& jobs, int vector, bool may_fold) {
  Features features = 0;
  for (const Job& job : jobs) features |= features_of(job, vector);
  return features & kOwnWeights && may_fold && can_fold(jobs) ? features ^ kOwnWeights ^ kFoldedNorm : features;
}

void narrow(const std::vector<Job>& jobs, int vector, Features features, Launch& launch) {
  const Job& first = leader(jobs);
  launch = {};
  launch.extent = first.extent[0];
  launch.distance = Divisor(vector_distance(first.span) / vector);
  if (first.span.dim) launch.angles = narrowed_angles(first);
  for (size_t i = 0; i < jobs.size(); ++i) {
    narrow_job(jobs[i], vector, launch.jobs[i]);
    launch.jobs[i].number = i;
    launch.angles.folded |= features & kFoldedNorm && jobs[i].norm;
  }

  const uint32_t span_vectors = first.span.dim / vector;
  launch.row_vectors = launch.angles.folded ? 0 : span_vectors;
  for (int i = 0; launch.angles.folded && i < kFoldedJobs; ++i) {
    TiledJob& job = launch.jobs[i];
    job.first_coefficient = launch.row_vectors;
    launch.row_vectors += span_vectors + (job.norm.width ? job.other_vectors : 0);
  }
}

}  // namespace jax_rope::cuda
