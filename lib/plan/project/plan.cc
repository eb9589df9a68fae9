// Picks the fused projection's kernel for each step, and how it divides the work.
#include "plan/project/plan.h"

#include <algorithm>

#include "plan/require.h"

namespace jax_rope::projection {
namespace {

constexpr Fields kSplitKOnly = set_of({kInputNorm, kCacheIndex});
constexpr Fields kGeneralOnly = set_of({kCos, kBias, kNormCentered, kNormAfterRope});

int knob(const char* name, int value) { return getenv(name) && *getenv(name) ? atoi(getenv(name)) : value; }  // KNOB

ColumnTiles tile_columns(const Problem& problem, int32_t width) {
  ColumnTiles tiles{};
  std::fill_n(tiles.first, kMaxProjections, INT32_MAX);
  for (int i = 0; i < problem.count; ++i) {
    tiles.first[i] = tiles.count;
    tiles.count += ceil_div(problem.projections[i].width, width);
  }
  return tiles;
}

// Returns the plan with its estimated time, in microseconds.
template <class Tiling>
std::pair<PersistentPlan, double> plan_with(const Problem& problem, int32_t clusters) {
  constexpr int32_t kBandTokens = 2048;
  const ColumnTiles columns = tile_columns(problem, Tiling::kColumns);
  const auto [schedule, waves] =
      fastest_schedule(ceil_div(problem.tokens, Tiling::kCellRows), ceil_div(columns.count, Tiling::kCellTiles),
                       Tiling::kSlabs, clusters, kBandTokens / Tiling::kCellRows);
  const PersistentPlan plan{problem, schedule, columns, Tiling::kBuild, minimum(clusters, schedule.tiles())};
  return {plan, waves * (Tiling::kTimePerKTile * count_k_tiles(problem) + Tiling::kTimePerTile) + Tiling::kLaunchTime};
}

PersistentPlan plan_persistent(const Step& step, int multiprocessors) {
  const Problem& problem = step.problem;
  const int32_t clusters = multiprocessors / kClusterBlocks;
  if (step.fields & kGeneralOnly || problem.head_major || problem.rotation.needs_float64 || knob("K_GENERAL", 0)) {
    return plan_with<General>(problem, clusters).first;
  }
  const auto [cooperative, time] = plan_with<Cooperative>(problem, clusters);
  const auto [ping_pong, other_time] = plan_with<PingPong>(problem, clusters);
  return problem.head_dim <= PingPong::kColumns && other_time < time ? ping_pong : cooperative;
}

SplitKPlan plan_split_k(const Step& step, int multiprocessors) {
  const Problem& problem = step.problem;
  const int32_t width = SplitK::columns(problem.head_dim), k_tiles = count_k_tiles(problem);
  SplitKPlan plan{problem, step.decoding, tile_columns(problem, width), 0, 0, 0, 0, 0};
  require(plan.columns.count <= UINT16_MAX, "the fused projection takes only up to 65,535 tiles of heads");
  plan.token_tiles = ceil_div(problem.tokens, knob("K_ROWS", SplitK::kMaxTileValues / width));
  plan.rows = ceil_div(ceil_div(problem.tokens, plan.token_tiles), kWarpRows) * kWarpRows;

  const int32_t blocks_that_fit = width == 128 && plan.rows <= 32 ? 2 : 1;
  const int64_t clusters = int64_t{plan.token_tiles} * plan.columns.count;
  plan.splits = SplitK::kMinSplits;
  while (2 * plan.splits <= minimum(k_tiles, SplitK::kMaxSplits) &&
         2 * plan.splits * clusters <= blocks_that_fit * multiprocessors) {
    plan.splits *= 2;
  }
  plan.splits = minimum(k_tiles, knob("K_SPLITS", plan.splits));
  const int32_t room = SplitK::kSharedBytes / knob("K_FIT", plan.splits * clusters > multiprocessors ? blocks_that_fit : 1) - 1024;
  plan.stages = std::clamp(ceil_div(k_tiles, plan.splits), 2, knob("K_STAGES", SplitK::kMaxStages));
  while (plan.shared_bytes() > room && plan.stages > 2) --plan.stages;
  plan.knobs = knob("K_FLAGS", 0);
  return plan;
}

}  // namespace

std::vector<Plan> plan_launches(const std::vector<Job>& jobs, int multiprocessors) {
  std::vector<Plan> plans;
  for (const Step& step : read_steps(jobs)) {
    if (step.fields & kSplitKOnly || step.problem.tokens <= knob("K_TOKENS", SplitK::kMaxTokens)) {
      plans.push_back(plan_split_k(step, multiprocessors));
    } else {
      plans.push_back(plan_persistent(step, multiprocessors));
    }
  }
  return plans;
}

}  // namespace jax_rope::projection
