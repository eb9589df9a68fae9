// Converts jobs to the 32-bit form of `Launch`. `choose_kernel.cc` has checked that they fit it.
#include "plan/rotate/plan.h"

namespace jax_rope::cuda {
namespace {

Index3 strides(const View& view, int64_t unit = 1) {
  Index3 result;
  for (int d = 0; d < kTiledDims; ++d) result.along[d] = static_cast<uint32_t>(view.stride[d] / unit);
  return result;
}

TiledView in_units(const View& view, int64_t unit) {
  return {view.data, strides(view, unit), static_cast<uint32_t>(view.head_stride / unit),
          static_cast<uint32_t>(view.group_gap / unit), view.dtype};
}

TiledView in_bytes(const View& view) { return in_units(view, 1); }
TiledView in_vectors(const View& view, int vector) { return in_units(view, vector * size_of(view.dtype)); }

TiledNorm tiled_norm(const Job& job) {
  const Norm& norm = job.norm;
  TiledNorm tiled{};
  if (norm) tiled.width = norm.width, tiled.eps = norm.eps, tiled.inverse_count = job.norm_inverse_count();
  tiled.weight = in_bytes(norm.weight), tiled.weight_offset = norm.weight ? norm.weight_offset : 1;
  tiled.centered = norm.centered, tiled.all_heads = job.heads_per_norm() > 1, tiled.after_rope = norm.after_rope;
  tiled.covers_span = norm.width == job.width;
  tiled.bias = in_bytes(norm.bias), tiled.moments = in_bytes(norm.moments);
  return tiled;
}

TiledCache tiled_cache(const CacheWrite& cache) {
  TiledCache tiled{};
  tiled.index = in_bytes(cache.index), tiled.layer = in_bytes(cache.layer), tiled.step = strides(cache.step);
  tiled.rows = cache.rows, tiled.layers = cache.layers, tiled.page_size = cache.page_size;
  tiled.strides = cache.strides, tiled.scale_strides = cache.scale_strides;
  tiled.scale = in_bytes(cache.scale), tiled.writes_scale = cache.writes_scale;
  return tiled;
}

TiledBackward tiled_gradients(const Backward& backward, int vector) {
  TiledBackward tiled{};
  tiled.input = in_vectors(backward.input, vector);
  tiled.weight_sums = in_bytes(backward.weight_sums), tiled.bias_sums = in_bytes(backward.bias_sums);
  tiled.sums_by_head = backward.sums().varies_by_head(), tiled.slot_count = backward.slots.count();
  std::copy_n(backward.slots.extent, kTokenDims, tiled.slot_extent);
  std::copy_n(backward.slots.layout.stride, kTokenDims, tiled.slot_stride);
  return tiled;
}

void fill_job(const Job& job, int vector, TiledJob& tiled) {
  tiled.lanes = FastDivisor(count_lanes(job, vector));
  tiled.heads = job.heads, tiled.heads_in_group = FastDivisor(job.heads_in_group), tiled.width = job.width;
  tiled.span_lanes = job.span.dim / (2 * vector), tiled.span_start = job.span.start / vector;
  tiled.rest_vectors = rest_channels(job) / vector, tiled.rest_start = job.outside_span(0) / vector;
  tiled.rest_lanes = ceil_div(tiled.rest_vectors, 2u);
  tiled.source = in_vectors(job.source, vector), tiled.target = in_vectors(job.target, vector);
  tiled.multiplies = static_cast<bool>(job.multiplier);
  tiled.constant_multiplier = job.multiplier.constant, tiled.multiplier = in_bytes(job.multiplier.per_token);
  tiled.norm = tiled_norm(job);
  if (job.cache) tiled.cache = tiled_cache(job.cache);
  if (job.backward) tiled.backward = tiled_gradients(job.backward, vector);
}

TiledAngles tiled_angles(const Job& job) {
  const Angles& angles = job.angles;
  TiledAngles tiled{};
  tiled.pairs = job.span.dim / 2, tiled.pair_distance = FastDivisor(job.span.pair_distance);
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
  if (angles.vary_by_head())
    tiled.heads = FastDivisor(job.heads), tiled.heads_in_group = FastDivisor(job.heads_in_group);
  tiled.source = source_of(angles);
  return tiled;
}

}  // namespace

void fill_launch(const std::vector<Job>& jobs, int vector, Features features, Launch& launch) {
  const Job& first = first_rotated(jobs);
  launch = {};
  launch.extent = first.extent[0];
  launch.distance = FastDivisor(vector_distance(first.span) / vector);
  if (first.span.dim) launch.angles = tiled_angles(first);
  for (size_t i = 0; i < jobs.size(); ++i) {
    fill_job(jobs[i], vector, launch.jobs[i]);
    launch.jobs[i].number = i;
    launch.angles.folded |= features & kFoldedNorm && jobs[i].norm;
  }

  const uint32_t span_vectors = first.span.dim / vector;
  launch.row_vectors = launch.angles.folded ? 0 : span_vectors;
  for (int i = 0; launch.angles.folded && i < kMaxFoldedJobs; ++i) {
    TiledJob& job = launch.jobs[i];
    job.first_coefficient = launch.row_vectors;
    launch.row_vectors += span_vectors + (job.norm.width ? job.rest_vectors : 0);
  }
}

}  // namespace jax_rope::cuda
