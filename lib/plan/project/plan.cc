// Picks the fused projection's kernel for each step, and how it divides the work.
#include "plan/project/plan.h"

#include <algorithm>

#include "plan/require.h"

namespace jax_rope::projection {
namespace {

constexpr Fields kSplitKOnly = set_of({kInputNorm, kCacheIndex});
constexpr Fields kGeneralOnly = set_of({kCos, kBias, kNormCentered, kNormAfterRope});

// A plan, and its estimated time in microseconds.
using Timed = std::pair<Plan, double>;

Timed faster(const Timed& a, const Timed& b) { return b.second < a.second ? b : a; }

ColumnTiles tile_columns(const Problem& problem, int32_t width) {
  ColumnTiles tiles{};
  std::fill_n(tiles.first, kMaxProjections, INT32_MAX);
  for (int i = 0; i < problem.count; ++i) {
    tiles.first[i] = tiles.count;
    tiles.count += ceil_div(problem.projections[i].width, width);
  }
  return tiles;
}

template <class Tiling>
Timed plan_with(const Problem& problem, int32_t clusters) {
  constexpr int32_t kBandTokens = 2048;
  const ColumnTiles columns = tile_columns(problem, Tiling::kColumns);
  const auto [schedule, waves] =
      fastest_schedule(ceil_div(problem.tokens, Tiling::kCellRows), ceil_div(columns.count, Tiling::kCellTiles),
                       Tiling::kSlabs, clusters, kBandTokens / Tiling::kCellRows);
  const PersistentPlan plan{problem, schedule, columns, Tiling::kBuild, minimum(clusters, schedule.tiles())};
  return {plan, waves * (Tiling::kTimePerKTile * count_k_tiles(problem) + Tiling::kTimePerTile) + Tiling::kLaunchTime};
}

Timed plan_persistent(const Step& step, int multiprocessors) {
  const Problem& problem = step.problem;
  const int32_t clusters = multiprocessors / kClusterBlocks;
  if (step.fields & kGeneralOnly || problem.head_major || problem.rotation.needs_float64) {
    return plan_with<General>(problem, clusters);
  }
  const Timed cooperative = plan_with<Cooperative>(problem, clusters);
  return problem.head_dim > PingPong::kColumns ? cooperative
                                               : faster(cooperative, plan_with<PingPong>(problem, clusters));
}

// The most with which all clusters run at once. A cluster lies within one group of multiprocessors, so some stay idle.
int32_t count_splits(int64_t clusters, int32_t k_tiles, int32_t blocks_that_fit) {
  constexpr int32_t kMinKTiles = 4;  // For each block. With fewer, adding up the sums costs more than the split saves.
  const int32_t most = minimum<int64_t>(blocks_that_fit * 3 / 4 / clusters, k_tiles / kMinKTiles);
  return std::clamp(most, SplitK::kMinSplits, SplitK::kMaxSplits);
}

Timed plan_split_k(const Step& step, int multiprocessors) {
  // More stages in flight over the whole GPU read its memory more slowly.
  constexpr int64_t kStagesInFlight = 448, kMinGoodStages = 3;
  const Problem& problem = step.problem;
  const int32_t width = SplitK::columns(problem.head_dim), k_tiles = count_k_tiles(problem);
  SplitKPlan plan{};
  plan.problem = problem, plan.decoding = step.decoding;
  plan.columns = tile_columns(problem, width);
  plan.k_end = k_tiles * kTileK;
  plan.token_tiles = ceil_div(problem.tokens, SplitK::max_slabs(problem.head_dim) * kSlabRows);
  plan.rows = ceil_div(problem.tokens, 8 * plan.token_tiles) * 8;  // The swizzle repeats after 8 rows.

  const int32_t resident = SplitK::blocks_that_fit(problem.head_dim, plan.slabs());
  const int64_t clusters = int64_t{plan.token_tiles} * plan.columns.count;
  plan.splits = count_splits(clusters, k_tiles, resident * multiprocessors);
  plan.splits_inverse = ceil_div(1 << 16, plan.splits);
  plan.distance_inverse = ceil_div(1 << 16, problem.rotation.pair_distance);
  // Adjacent tokens then lie in different halves of the banks.
  plan.slot_bytes = plan.splits * SplitK::message_bytes(width) | 64;

  const int64_t blocks = plan.splits * clusters, own_k_tiles = ceil_div(k_tiles, plan.splits);
  const int32_t room =
      SplitK::kSharedBytes / (blocks > multiprocessors * 3 / 4 ? resident : 1) - SplitK::kReservedBytes;
  plan.stages = std::clamp<int64_t>(minimum(own_k_tiles, std::max(kStagesInFlight / blocks, kMinGoodStages)), 2,
                                    SplitK::kMaxStages);
  while (plan.stages > 2 && plan.shared_bytes() > room) --plan.stages;
  const double main_loop =
      ceil_div<int64_t>(blocks, multiprocessors) * own_k_tiles * SplitK::kTimePerKTile * width / 128;
  // Nothing overlaps a block's start or its epilogue, so each wave pays for them again.
  const int64_t waves = ceil_div<int64_t>(blocks, resident * multiprocessors);
  return {plan, waves * (SplitK::kLaunchTime + plan.rows * SplitK::kTimePerRow) + main_loop};
}

Plan plan_step(const Step& step, int multiprocessors) {
  const Timed split_k = plan_split_k(step, multiprocessors);
  const SplitKPlan& grid = std::get<SplitKPlan>(split_k.first);
  const bool fits = std::max(grid.columns.count, grid.token_tiles) <= UINT16_MAX;
  if (step.fields & kSplitKOnly) {
    require(fits,
            "with a cache or an input norm, the fused projection takes up to 65,535 tiles of tokens or of heads. ",
            "Pass fuse_matmul=None");
    return split_k.first;
  }
  // With one slab, reading the weights sets the pace, and split-K keeps more loads in flight.
  if (fits && step.problem.tokens <= kSlabRows) return split_k.first;
  const Timed persistent = plan_persistent(step, multiprocessors);
  return (fits ? faster(persistent, split_k) : persistent).first;
}

}  // namespace

std::vector<Plan> plan_launches(const std::vector<Job>& jobs, int multiprocessors) {
  std::vector<Plan> plans;
  for (const Step& step : read_steps(jobs)) plans.push_back(plan_step(step, multiprocessors));
  return plans;
}

}  // namespace jax_rope::projection
