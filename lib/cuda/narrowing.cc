#include "cuda/narrowing.h"

#include <algorithm>

namespace jax_rope::cuda {
namespace {

constexpr int kMaxLanes = 128;

int other_channels(const Job& job) { return job.touches_only_span() ? 0 : job.width - job.dim; }

// From a lane's first vector to its second. Interleaved pairs lie within one vector, so any distance would do.
int vector_distance(const Job& job) { return job.half == 1 ? job.dim / 2 : job.half; }

int count_lanes(const Job& job, int vector) {
  const int lanes = std::max(1, job.dim / (2 * vector) + ceil_div(other_channels(job), 2 * vector));
  int padded = 1;
  while (padded < lanes) padded *= 2;
  return job.normed ? padded : lanes;  // A norm's sums are taken by shuffles.
}

bool same_strides(const View& a, const View& b) { return std::equal(a.stride, a.stride + kTokenDims, b.stride); }

// Whether every offset of the view, and `beyond` bytes more, is a whole number of units that fits 32 bits.
bool addressable(const Job& job, const View& view, int64_t unit, int64_t beyond) {
  int64_t all = reinterpret_cast<intptr_t>(view.data);
  for (int d = 0; d < kTiledDims; ++d) all |= view.stride[d], beyond += (job.extent[d] - 1) * view.stride[d];
  return !view || (all % unit == 0 && beyond / unit <= UINT32_MAX);
}

bool rows_addressable(const Job& job, const HeadView& view, int vector, int64_t beyond = 0) {
  const int64_t size = size_of(view.dtype), unit = vector * size;
  beyond += view.head_offset(job.heads - 1, (job.heads - 1) / job.heads_in_group) + job.width * size;
  const bool divisible = !view.group_gap || int64_t{job.heads} * job.heads_in_group <= INT32_MAX;
  return divisible && (view.head_stride | view.group_gap) % unit == 0 && addressable(job, view, unit, beyond);
}

bool sides_fit(const Job& job) {
  const int64_t row = int64_t{job.width} * sizeof(double);
  for (const View* view : {&job.cos, &job.sin, &job.weight}) {
    if (view->dtype == DType::kF64 || reinterpret_cast<intptr_t>(view->data) % sizeof(float)) return false;
  }
  for (const View* view : {&job.frequencies, &job.offset, &job.weight, &job.cache_index, &job.weight_gradient}) {
    if (!addressable(job, *view, 1, row)) return false;
  }
  if (job.cos && (job.normed || job.cos.dtype != job.sin.dtype || !same_strides(job.cos, job.sin))) return false;
  const int64_t table = (job.axis_count - 1) * job.table_axis_stride + job.table_rows * job.table_columns();
  return addressable(job, job.cos, 1, table * size_of(job.cos.dtype)) &&
         addressable(job, job.positions, 1, job.axis_count * job.position_axis_stride) &&
         rows_addressable(job, job.cache_scale, 1) && job.cache_rows <= INT32_MAX;
}

Index strides(const View& view, int64_t unit = 1) {
  Index result;
  for (int d = 0; d < kTiledDims; ++d) result.along[d] = static_cast<uint32_t>(view.stride[d] / unit);
  return result;
}

Side side(const View& view) { return {view.data, strides(view), view.dtype}; }

Rows rows(const HeadView& view, int vector) {
  const int64_t unit = vector * size_of(view.dtype);
  return {view.data, strides(view, unit), static_cast<uint32_t>(view.head_stride / unit),
          static_cast<uint32_t>(view.group_gap / unit)};
}

Stream narrowed_stream(const Job& job, int vector) {
  Stream stream{};
  stream.lanes = Divisor(count_lanes(job, vector));
  stream.heads = job.heads, stream.heads_in_group = Divisor(job.heads_in_group);
  stream.span_lanes = job.dim / (2 * vector), stream.span_start = job.start / vector;
  stream.other_vectors = other_channels(job) / vector, stream.other_start = job.outside_span(0) / vector;
  stream.other_lanes = ceil_div(stream.other_vectors, 2u);
  stream.source = rows(job.source, vector), stream.target = rows(job.target, vector);

  stream.normed = job.normed, stream.width = job.width, stream.eps = job.eps, stream.per_width = job.per_width;
  stream.weight = side(job.weight), stream.weight_offset = job.weight ? job.weight_offset : 1;
  stream.norm_input = rows(job.norm_input, vector), stream.weight_gradient = side(job.weight_gradient);

  stream.cache_index = side(job.cache_index), stream.cache_rows = job.cache_rows;
  stream.cache_step = job.consecutive ? strides(job.sequence_index) : Index{};
  stream.cache_row_stride = job.cache_row_stride / (vector * size_of(job.target.dtype));
  stream.quantises = job.target.dtype == DType::kF8, stream.cache_scale = rows(job.cache_scale, 1);
  return stream;
}

Angles narrowed_angles(const Job& job) {
  Angles angles{};
  angles.pairs = job.dim / 2, angles.half = Divisor(job.half);
  angles.frequencies = side(job.frequencies), angles.offset = side(job.offset);
  angles.positions = job.positions ? side(job.positions) : Side{nullptr, strides(job.sequence_index), DType::kS32};
  angles.axes = job.axes, angles.last_axis = job.axis_count - 1, angles.position_axis_stride = job.position_axis_stride;
  angles.scale = job.scale, angles.transposed = job.transposed;
  angles.cos = side(job.cos), angles.sin = job.sin.data, angles.per_channel = job.per_channel,
  angles.lookup = job.lookup;
  angles.table_axis_stride = job.table_axis_stride, angles.table_rows = job.table_rows;
  angles.table_columns = job.table_columns();
  const bool usual = job.frequencies.dtype == DType::kF32 && angles.positions.dtype == DType::kS32 &&
                     (!job.offset || job.offset.dtype == DType::kS32);
  angles.source = job.cos ? AngleSource::kTables : usual ? AngleSource::kUsual : AngleSource::kAnyDTypes;
  return angles;
}

bool same_angles(const Job& a, const Job& b) {
  for (const auto view : {&Job::frequencies, &Job::positions, &Job::offset, &Job::cos, &Job::sin}) {
    if ((a.*view).data != (b.*view).data || !same_strides(a.*view, b.*view)) return false;
  }
  return a.dim == b.dim;
}

}  // namespace

bool can_join(const std::vector<Job>& others, const Job& job) {
  if (others.empty()) return true;
  const Job& first = others[0];
  const bool any_norm = job.normed || first.normed || others.back().normed;
  const bool needs_own_mixes = job.normed || (job.dim && any_norm);
  const bool same_pass = std::all_of(others.begin(), others.end(), [&](const Job& other) {
    const bool same_pool = std::equal(job.pool.extent, job.pool.extent + kTokenDims, other.pool.extent) &&
                           same_strides(job.pool.slots, other.pool.slots);
    return (job.normed && other.normed ? !job.norm_input == !other.norm_input : true) &&
           (job.weight_gradient && other.weight_gradient ? same_pool : true);
  });
  return static_cast<int>(others.size()) < (needs_own_mixes ? kNormedStreams : kStreams) && same_pass &&
         job.source.dtype == first.source.dtype && std::equal(job.extent, job.extent + kTokenDims, first.extent) &&
         (same_angles(job, first) || (job.dim == 0 && !job.normed));
}

bool fits(const Job& job, int vector) {
  if (job.source.dtype == DType::kF64 || job.extent[kTiledDims] != 1) return false;
  if (job.target.dtype != DType::kF8 && job.target.dtype != job.source.dtype) return false;
  return job.width % vector == 0 && vector_distance(job) % vector == 0 &&
         count_lanes(job, vector) <= (job.normed ? kWarp : kMaxLanes) && sides_fit(job) &&
         rows_addressable(job, job.source, vector) && rows_addressable(job, job.norm_input, vector) &&
         rows_addressable(job, job.target, vector, job.cache_rows * job.cache_row_stride);
}

Launch narrowed(const std::vector<Job>& jobs, int vector) {
  const Job& first = jobs[0];
  Launch launch{};
  launch.extent = first.extent[0];
  launch.distance = Divisor(vector_distance(first) / vector);
  if (first.dim) launch.angles = narrowed_angles(first);
  for (const Job& job : jobs) launch.angles.weighted |= job.normed && !job.norm_input;

  const uint32_t span_vectors = first.dim / vector;
  launch.token_mixes = launch.angles.weighted ? 0 : span_vectors;
  for (size_t i = 0; i < kStreams; ++i) {
    Stream& stream = launch.streams[i];
    if (i < jobs.size()) stream = narrowed_stream(jobs[i], vector);

    if (i < jobs.size() && jobs[i].weight_gradient) launch.pool = jobs[i].pool;
    if (!launch.angles.weighted || i >= kNormedStreams) continue;
    stream.first_mix = launch.token_mixes;
    launch.token_mixes += span_vectors + (stream.normed ? stream.other_vectors : 0);
  }
  return launch;
}

}  // namespace jax_rope::cuda
