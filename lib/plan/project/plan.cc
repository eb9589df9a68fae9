// Checks that the fused projection can run some jobs, converts them to a `Problem`, and picks the faster tiling.
#include "plan/project/plan.h"

#include <algorithm>
#include <map>

#include "plan/fields.h"
#include "plan/require.h"

namespace jax_rope::projection {
namespace {

// `jax_rope/_ops/projection/accepted.py` keeps other calls away, and tells the user why.
constexpr Fields kAccepted = set_of({kSource, kTarget, kMatmulWeight, kMatmulBias, kSavedProduct, kPositions, kOffset,
                                     kFrequencies, kScale, kNormWidth, kWeight, kWeightOffset, kConstantMultiplier});

// Leaves room for the tiles that reach past the end.
constexpr int64_t kMaxSize = INT32_MAX - 1024;
constexpr int64_t kElementBytes = 2;

void accept(bool condition, const char* what) { require(condition, "the fused projection takes only ", what); }

int32_t checked_size(int64_t size) {
  accept(0 <= size && size <= kMaxSize, "sizes within int32");
  return static_cast<int32_t>(size);
}

bool is_aligned(const View& view, int64_t bytes) { return reinterpret_cast<intptr_t>(view.data) % bytes == 0; }

Matrix matrix(const View& view, int64_t width, int64_t row_bytes) {
  accept(is_aligned(view, 16) && row_bytes % 16 == 0, "matrices whose rows are aligned to 16 bytes, as TMA needs");
  return {view.data, checked_size(width), row_bytes};
}

Matrix row_for_each_token(const Job& job, const View& view, int64_t width) {
  accept(job.extent[1] == 1 || view.stride[1] == view.stride[0] * job.extent[0], "evenly spaced tokens");
  accept(job.extent[0] == 1 || view.stride[0] >= width * kElementBytes, "layouts that end in the heads");
  return matrix(view, width, job.extent[0] == 1 ? width * kElementBytes : view.stride[0]);
}

ColumnMap columns_of(const Job& job, const View& view) {
  const int64_t size = size_of(view.dtype), step = job.heads_in_group == 1 ? job.width : view.head_stride / size;
  const int64_t run = int64_t{job.heads_in_group} * job.width;
  if (step == job.width) return {checked_size(run), checked_size(run + view.group_gap / size)};
  accept(view.group_gap == 0, "heads that are evenly spaced, or side by side in each group");
  return {job.width, checked_size(step)};
}

bool is_dense(const ColumnMap& columns) { return columns.run == columns.stride; }

ChannelArray channel_array(const Job& job, const View& view) {
  accept(!view || view.dtype == DType::kF32 || view.dtype == job.source.dtype,
         "weights and biases in float32 or x's dtype");
  accept(is_aligned(view, 2 * size_of(view.dtype)), "aligned weights and biases");
  return {view.data, view.dtype == DType::kF32};
}

Projection projection_of(const Job& job) {
  const auto& [weight, bias, saved, hidden, weight_row_stride] = job.matmul;
  const Norm& norm = job.norm;
  Projection projection{};
  const ColumnMap columns = projection.columns = columns_of(job, weight);
  for (const View* view : {&bias, &saved}) {
    const ColumnMap own = *view ? columns_of(job, *view) : columns;
    accept(own.run == columns.run && own.stride == columns.stride, "a bias and a saved product laid out as the weight");
  }
  const int64_t extent = weight.head_offset(job.head(job.heads - 1)) / kElementBytes + job.width;
  projection.weight = matrix(weight, extent, weight_row_stride);
  if (saved) projection.saved = row_for_each_token(job, saved, extent);
  projection.bias = channel_array(job, bias);
  accept(is_dense(columns_of(job, job.target)), "results whose heads lie side by side");
  projection.result = row_for_each_token(job, job.target, int64_t{job.heads} * job.width);

  const bool weight_per_head = norm.weight.varies_by_head();
  accept(!norm || norm.width == job.width, "a norm over whole heads");
  accept(!weight_per_head || is_dense(columns_of(job, norm.weight)), "norm weights that lie side by side");
  projection.norm = {static_cast<bool>(norm), weight_per_head, static_cast<float>(norm.eps),
                     static_cast<float>(norm.weight_offset), channel_array(job, norm.weight)};
  projection.rotates = job.span.dim > 0;
  projection.multiplier = job.multiplier.constant;
  return projection;
}

TokenValues token_values(const Job& job, const View& view, int64_t axis_stride) {
  accept(!view || view.dtype == DType::kS32, "int32 positions and offsets");
  const int64_t unit = view ? sizeof(int32_t) : 1;
  const Token last{{job.extent[0] - 1, job.extent[1] - 1}};
  checked_size((view.offset(last) + (job.angles.axis_count - 1) * axis_stride) / unit);
  return {reinterpret_cast<const int32_t*>(view.data), checked_size(axis_stride / unit),
          checked_size(view.stride[1] / unit), checked_size(view.stride[0] / unit)};
}

void set_rotation(const Job& job, Rotation& rotation) {
  const auto [start, dim, distance] = job.span;
  const Angles& angles = job.angles;
  accept(!rotation.dim || rotation.start == start, "one span for q and k");
  accept(start % 2 == 0 && (distance == 1 || distance % 2 == 0),
         "pairs whose channels are neighbours or an even distance apart");
  accept(angles.frequencies.dtype == DType::kF32 && !angles.vary_by_head(), "float32 frequencies that the heads share");
  accept(angles.axis_count <= kMaxAxes && angles.first_index == 0,
         "up to four position axes, in sequences that are not joined");
  rotation.start = start, rotation.dim = dim, rotation.pair_distance = distance, rotation.scale = angles.scale;
  rotation.frequencies = reinterpret_cast<const float*>(angles.frequencies.data);
  rotation.axes = angles.axes, rotation.axis_count = angles.axis_count;
  rotation.positions =
      token_values(job, angles.positions ? angles.positions : angles.sequence_index, angles.position_axis_stride);
  rotation.offset = token_values(job, angles.offset, 0);
}

void add_job(const Job& job, Problem& problem) {
  const Fields refused = fields_in(job) & ~kAccepted;
  require(!refused, "the fused projection does not take ", refused ? kFieldNames[__builtin_ctzll(refused)] : "");
  accept(size_of(job.source.dtype) == kElementBytes, "bfloat16 and float16");
  accept(job.width == 64 || job.width == 128 || job.width == 256, "heads of 64, 128 or 256");
  const int32_t tokens = checked_size(job.tokens());
  const bool alike = problem.head_dim == job.width && problem.tokens == tokens;
  accept(!problem.count || (alike && problem.count < kMaxProjections),
         "up to four slices of one head width for each x");
  problem.dtype = job.source.dtype, problem.head_dim = job.width, problem.tokens = tokens;
  problem.x = row_for_each_token(job, job.source, job.matmul.hidden);
  problem.rotation.inner_tokens = job.extent[0];
  if (job.span.dim) set_rotation(job, problem.rotation);
  problem.projections[problem.count++] = projection_of(job);
}

// Returns the plan with its estimated time, in microseconds.
template <class Tiling>
std::pair<Plan, double> plan_with(const Problem& problem, int32_t clusters) {
  constexpr int32_t kBandTokens = 2048;
  Plan plan{problem, {}, {}, Tiling::kPingPong};
  std::fill_n(plan.first_tile, kMaxProjections, INT32_MAX);
  int32_t tiles = 0;
  for (int i = 0; i < problem.count; ++i) {
    plan.first_tile[i] = tiles;
    tiles += ceil_div(problem.projections[i].result.width, Tiling::kColumns);
  }
  const auto [schedule, waves] =
      fastest_schedule(ceil_div(problem.tokens, Tiling::kCellRows), ceil_div(tiles, Tiling::kCellTiles), Tiling::kSlabs,
                       clusters, kBandTokens / Tiling::kCellRows);
  plan.schedule = schedule, plan.clusters = minimum(clusters, schedule.tiles());
  return {plan, waves * (Tiling::kTimePerKTile * count_k_tiles(problem) + Tiling::kTimePerTile) + Tiling::kLaunchTime};
}

}  // namespace

std::vector<Plan> plan_launches(const std::vector<Job>& jobs, int multiprocessors) {
  std::map<const char*, Problem> by_x;
  for (const Job& job : jobs) add_job(job, by_x[job.source.data]);
  std::vector<Plan> plans;
  for (const auto& [x, problem] : by_x) {
    const auto [cooperative, time] = plan_with<Cooperative>(problem, multiprocessors / kClusterBlocks);
    const auto [ping_pong, other_time] = plan_with<PingPong>(problem, multiprocessors / kClusterBlocks);
    plans.push_back(problem.head_dim <= PingPong::kColumns && other_time < time ? ping_pong : cooperative);
  }
  return plans;
}

}  // namespace jax_rope::projection
