// Checks that the fused projection can run some jobs, and converts them to the form that its kernels take.
#include "plan/project/problem.h"

#include <map>
#include <numeric>

#include "plan/require.h"

namespace jax_rope::projection {
namespace {

// `jax_rope/_ops/projection/accepted.py` keeps other calls away, and tells the user why.
constexpr Fields kAccepted =
    set_of({kSource, kTarget, kMatmulWeight, kMatmulBias, kSavedProduct, kConstantMultiplier}) |
    set_of({kPositions, kOffset, kFrequencies, kCos, kSin, kScale, kPerChannel, kLookup}) |
    set_of({kNormWidth, kWeight, kWeightOffset, kBias, kNormCentered, kNormAfterRope}) |
    set_of({kInputNorm, kInputWeight, kInputWeightOffset, kCacheIndex, kCacheLayer, kCacheScale});

// Leaves room for the tiles that reach past the end.
constexpr int64_t kMaxSize = INT32_MAX - 1024;

void accept(bool condition, const char* what) { require(condition, "the fused projection takes only ", what); }

int32_t checked_size(int64_t size) {
  accept(0 <= size && size <= kMaxSize, "sizes within int32");
  return static_cast<int32_t>(size);
}

bool is_aligned(const View& view, int64_t bytes) { return reinterpret_cast<intptr_t>(view.data) % bytes == 0; }

void require_tma_alignment(const View& view, int64_t strides) {
  accept(is_aligned(view, 16) && strides % 16 == 0, "matrices whose rows are aligned to 16 bytes, as TMA needs");
}

bool has_even_tokens(const Job& job, const View& view) {
  return job.extent[1] == 1 || view.stride[1] == view.stride[0] * job.extent[0];
}

Matrix row_for_each_token(const Job& job, const View& view, int64_t width) {
  accept(has_even_tokens(job, view), "evenly spaced tokens");
  const int64_t row_bytes = job.extent[0] == 1 ? width * kElementBytes : view.stride[0];
  accept(row_bytes >= width * kElementBytes, "x and saved products with a row for each token");
  require_tma_alignment(view, row_bytes);
  return {view.data, checked_size(width), row_bytes};
}

// The buffer's heads are `head_bytes` apart.
ColumnMap columns_of(const Job& job, const View& view, int64_t head_bytes) {
  accept(view.head_stride % head_bytes == 0 && view.group_gap % head_bytes == 0 && view.group_gap >= 0,
         "whole heads, in order");
  const int64_t step = job.heads == 1 ? 1 : view.head_stride / head_bytes, run = job.heads_in_group;
  if (step == 1) return {checked_size(run * job.width), checked_size((run + view.group_gap / head_bytes) * job.width)};
  accept(view.group_gap == 0, "heads that are evenly spaced, or side by side in each group");
  return {job.width, checked_size(step * job.width)};
}

ColumnMap columns_of(const Job& job, const View& view) {
  return columns_of(job, view, job.width * size_of(view.dtype));
}

int64_t last_head_offset(const Job& job, const View& view) { return view.head_offset(job.head(job.heads - 1)); }

bool is_k_major(const Matmul& matmul) { return matmul.weight_channel_stride != kElementBytes; }

Weight weight_of(const Job& job) {
  const Matmul& matmul = job.matmul;
  const View& view = matmul.weight;
  accept(!is_k_major(matmul) || matmul.weight_hidden_stride == kElementBytes,
         "weights that end in the channels or the hidden width");
  const int64_t row_bytes = is_k_major(matmul) ? matmul.weight_channel_stride : matmul.weight_hidden_stride;
  const int64_t head_bytes = view.varies_by_head() ? std::gcd(view.head_stride, view.group_gap) : row_bytes;
  require_tma_alignment(view, row_bytes | head_bytes);
  const int64_t heads = last_head_offset(job, view) / head_bytes + 1;
  checked_size(heads * job.width);
  return {view.data, row_bytes, head_bytes, static_cast<int32_t>(heads), columns_of(job, view, head_bytes)};
}

// Whether a view that the kernels read two entries at a time is in float32.
bool is_float32(const Job& job, const View& view) {
  accept(!view || view.dtype == DType::kF32 || view.dtype == job.source.dtype,
         "weights, biases and tables in float32 or x's dtype");
  accept(is_aligned(view, 2 * size_of(view.dtype)), "aligned weights, biases and tables");
  return view.dtype == DType::kF32;
}

ChannelArray norm_array(const Job& job, const View& view) {
  const ColumnMap columns = columns_of(job, view);
  accept(!view.varies_by_head() || columns.run == columns.stride, "norm weights that lie side by side");
  return {view.data, is_float32(job, view), view.varies_by_head()};
}

ChannelNorm norm_of(const Job& job, const Norm& norm) {
  return {static_cast<bool>(norm),
          norm.centered,
          norm.after_rope,
          static_cast<float>(norm.eps),
          static_cast<float>(norm.weight_offset),
          norm_array(job, norm.weight),
          norm_array(job, norm.bias)};
}

Projection projection_of(const Job& job) {
  const View &bias = job.matmul.bias, &saved = job.matmul.saved, &target = job.target;
  Projection projection{weight_of(job), {}, {bias.data, is_float32(job, bias), true}, {}, {}, false, 1, 0, target};
  if (bias) projection.columns = columns_of(job, bias);
  if (saved) {
    const ColumnMap own = columns_of(job, saved);
    accept(!bias || (own.run == projection.columns.run && own.stride == projection.columns.stride),
           "a bias and a saved product laid out alike");
    projection.columns = own;
    projection.saved = row_for_each_token(job, saved, last_head_offset(job, saved) / kElementBytes + job.width);
  }
  accept(!target.group_gap && !job.cache.scale.group_gap, "results and scales whose heads are evenly spaced");
  require_tma_alignment(target, target.stride[0] | target.stride[1] | target.head_stride);
  accept(!job.norm || job.norm.width == job.width, "a norm over whole heads");
  projection.norm = norm_of(job, job.norm);
  projection.rotates = job.span.dim > 0;
  projection.multiplier = job.multiplier.constant;
  projection.width = checked_size(int64_t{job.heads} * job.width);
  return projection;
}

// `unit` is the size in bytes of what the strides count.
TokenValues token_strides(const Job& job, const View& view, int64_t unit, int64_t axis_stride = 0) {
  const Token last{{job.extent[0] - 1, job.extent[1] - 1}};
  checked_size((view.offset(last) + (job.angles.axis_count - 1) * axis_stride) / unit);
  return {nullptr, checked_size(axis_stride / unit), checked_size(view.stride[1] / unit),
          checked_size(view.stride[0] / unit)};
}

TokenValues token_values(const Job& job, const View& view, int64_t axis_stride = 0) {
  if (!view) return token_strides(job, view, 1);
  accept(view.dtype == DType::kS32 || view.dtype == DType::kF32, "int32 and float32 positions and offsets");
  TokenValues values = token_strides(job, view, size_of(view.dtype), axis_stride);
  values.data = reinterpret_cast<const int32_t*>(view.data), values.is_float = view.dtype == DType::kF32;
  return values;
}

Tables tables_of(const Job& job) {
  const View &cos = job.angles.cos, &sin = job.angles.sin;
  accept(cos.dtype == sin.dtype && cos.stride[0] == sin.stride[0] && cos.stride[1] == sin.stride[1] && !job.angles.axes,
         "a cos and a sin of one shape and dtype, with no axes");
  const int32_t row_bytes = job.angles.columns * size_of(cos.dtype);
  const int32_t length = checked_size(job.angles.lookup ? job.angles.table_rows : 1);
  checked_size(cos.offset({{job.extent[0] - 1, job.extent[1] - 1}}) / row_bytes + length);
  accept(is_aligned(cos, 16) && is_aligned(sin, 16), "tables that are aligned to 16 bytes");
  const bool wide = is_float32(job, cos);
  return {cos.data, sin.data, row_bytes, length, wide, job.angles.per_channel};
}

void set_rotation(const Job& job, Rotation& rotation) {
  const auto [start, dim, distance] = job.span;
  const Angles& angles = job.angles;
  accept(!rotation.dim || rotation.start == start, "one span for q and k");
  accept(start % 2 == 0 && (distance == 1 || distance % 2 == 0),
         "pairs whose channels are neighbours or an even distance apart");
  accept(angles.frequencies.dtype == DType::kF32 && !angles.vary_by_head(),
         "float32 frequencies, or tables, that the heads share");
  accept(angles.axis_count <= kMaxAxes && angles.first_index == 0,
         "up to four position axes, in sequences that are not joined");
  rotation.start = start, rotation.dim = dim, rotation.pair_distance = distance, rotation.scale = angles.scale;
  rotation.frequencies = reinterpret_cast<const float*>(angles.frequencies.data);
  if (angles.cos) rotation.tables = tables_of(job);
  rotation.axes = angles.axes, rotation.axis_count = angles.axis_count;
  rotation.positions =
      token_values(job, angles.positions ? angles.positions : angles.sequence_index, angles.position_axis_stride);
  rotation.offset = token_values(job, angles.offset);
  const View& rows = angles.cos ? angles.cos : angles.frequencies;
  rotation.first_row = token_strides(job, rows, angles.columns * size_of(rows.dtype));
  rotation.needs_float64 = rotation.positions.is_float || rotation.offset.is_float || angles.frequencies.stride[0] ||
                           angles.frequencies.stride[1];
}

bool same_input_norm(const ChannelNorm& a, const ChannelNorm& b) {
  return a.present == b.present && a.eps == b.eps && a.weight_offset == b.weight_offset &&
         a.weight.data == b.weight.data;
}

void add_job(const Job& job, Step& step) {
  auto& [problem, decoding, fields] = step;
  fields |= fields_in(job);
  const Fields refused = fields & ~kAccepted;
  require(!refused, "the fused projection does not take ", refused ? kFieldNames[__builtin_ctzll(refused)] : "");
  accept(size_of(job.source.dtype) == kElementBytes, "bfloat16 and float16");
  accept(job.width == 64 || job.width == 128 || job.width == 256, "heads of 64, 128 or 256");
  const int32_t tokens = checked_size(job.tokens());
  const ChannelNorm input_norm = norm_of(job, job.matmul.input_norm);
  require_tma_alignment(job.matmul.input_norm.weight, 0);
  const bool alike = problem.head_dim == job.width && problem.tokens == tokens &&
                     problem.inner_tokens == job.extent[0] && problem.k_major == is_k_major(job.matmul) &&
                     same_input_norm(decoding.input_norm, input_norm);
  accept(!problem.count || (alike && problem.count < kMaxProjections),
         "up to four slices of one head width, weight layout and input norm for each x");
  problem.dtype = job.source.dtype, problem.head_dim = job.width, problem.k_major = is_k_major(job.matmul);
  problem.tokens = tokens, problem.inner_tokens = job.extent[0];
  problem.x = row_for_each_token(job, job.source, job.matmul.hidden);
  problem.head_major |=
      !has_even_tokens(job, job.target) || (job.heads > 1 && job.target.head_stride != job.width * kElementBytes);
  if (job.span.dim) set_rotation(job, problem.rotation);
  decoding.input_norm = input_norm, decoding.caches[problem.count] = job.cache;
  problem.projections[problem.count++] = projection_of(job);
}

}  // namespace

std::vector<Step> read_steps(const std::vector<Job>& jobs) {
  std::map<const char*, Step> by_x;
  for (const Job& job : jobs) add_job(job, by_x[job.source.data]);
  std::vector<Step> steps;
  for (const auto& [x, step] : by_x) steps.push_back(step);
  return steps;
}

}  // namespace jax_rope::projection
