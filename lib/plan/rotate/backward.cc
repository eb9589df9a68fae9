// Chooses the tile and the grid of the backward kernel. Its blocks are persistent, since starting one and gathering its
// gradients takes microseconds. A block goes through a tile in steps of `parallel_tokens` tokens.
#include "plan/rotate/tile_planner.h"

namespace jax_rope::cuda {
namespace {

// Between tiles, a block computes the next angles. That takes about as long as this many steps.
constexpr int64_t kStepsBetweenTiles = 2;
// Longer tiles spread the blocks' reads over too much memory.
constexpr int64_t kMinGoodSteps = 8, kMaxSteps = 16;

class BackwardPlanner : TilePlanner {
 public:
  using TilePlanner::TilePlanner;

  bool plan() {
    launch_.heads_per_thread = 1;
    if (norm_over_heads_) make_room_for_all_heads();
    if (!norm_over_heads_ && mostly_copies()) launch_.separate_jobs = jobs_.size();
    // Two or more blocks of the default size share a multiprocessor, so one reads while another computes angles.
    step_ = launch_.separate_jobs && !norm_over_heads_ ? TileShape{1, 1}
                                                       : cheapest_busy_tile(kDefaultThreads, max_threads());
    if (threads(step_) > max_threads()) return false;
    assign_threads(step_, 0);
    // Where the jobs run one after another, a small one fills the block with more tokens.
    for (size_t i = 0; i < launch_.separate_jobs; ++i) {
      TiledJob& job = launch_.jobs[i];
      job.parallel_tokens =
          std::min<int64_t>(config_.threads / (job.lanes.value * job.parallel_heads.value), max_tokens_);
      job.threads = job_threads(i, {step_.head_tiles, job.parallel_tokens});
    }
    return set_grid();
  }

 private:
  int registers() const { return backward_registers(config_.features); }
  TileShape tile_of(int64_t steps) const { return {step_.head_tiles, steps * step_.tokens}; }
  int64_t tiles_per_gradient(int64_t steps) const { return count_tiles(tile_of(steps), jobs_[0].backward.summed_dims); }

  int64_t pipeline_bytes(int64_t threads) const {
    return threads * pipeline_stages(config_.features) * kStageVectors * config_.vector_bytes;
  }

  // Leaves a third of shared memory for the coefficients.
  int64_t max_threads() const {
    return std::min(threads_that_fit(registers()), gpu_.block_shared_bytes * 2 / 3 / pipeline_bytes(1));
  }

  // Beside a norm's threads, those that only copy a gate or v would mostly wait.
  bool mostly_copies() const {
    int64_t lanes = 0;
    for (size_t i = 0; i < jobs_.size(); ++i)
      lanes += jobs_[i].norm ? 0 : int64_t{jobs_[i].heads} * launch_.jobs[i].lanes.value;
    const int64_t largest = threads({1, 1}, true);
    // Jobs that run one after another each wait for their first loads, which only many tokens repay.
    const bool fills_gpu = jobs_[0].tokens() >= 32 * gpu_.multiprocessors;
    return supports_separate_backward(config_.features) && fills_gpu && 2 * lanes >= lanes_per_token_ &&
           kDefaultThreads / 2 < largest && largest <= kDefaultThreads;
  }

  void make_room_for_all_heads() {
    if (threads({1, 1}) > max_threads()) launch_.separate_jobs = jobs_.size();
    const Build& large = kBackwardBuilds[std::size(kBackwardBuilds) - 1];
    if (threads({1, 1}) > max_threads() && config_.vector_bytes >= large.min_vector_bytes)
      config_.features = large.features;
    // A block that is alone on its multiprocessor leaves it idle at every barrier.
    const auto two_fit = [&](Features build) {
      return 2 * threads({1, 1}) <= threads_that_fit(backward_registers(build));
    };
    for (const Build& build : kBackwardBuilds) {
      if (build.features == (config_.features | kMediumBlock) && two_fit(build.features) && !two_fit(config_.features))
        config_.features = build.features;
    }
  }

  // How long a tile can be, if a multiprocessor's shared memory is to hold this many blocks.
  int64_t steps_that_fit(int64_t blocks) const {
    const int64_t reserved = gpu_.shared_bytes - gpu_.block_shared_bytes + scratch_bytes();
    return (gpu_.shared_bytes / blocks - reserved - pipeline_bytes(config_.threads)) / (step_.tokens * token_bytes());
  }

  int64_t blocks_per_multiprocessor() const {
    int64_t blocks = std::max<int64_t>(1, gpu_.registers / (int64_t{registers()} * config_.threads));
    while (blocks > 1 && steps_that_fit(blocks) < kMinGoodSteps) --blocks;
    return blocks;
  }

  // The length of tile with which the busiest block finishes first.
  int64_t count_steps(int64_t max_steps, int64_t blocks) const {
    const auto time = [&](int64_t steps) {
      return ceil_div(tiles_per_gradient(steps), blocks) * (steps + kStepsBetweenTiles);
    };
    int64_t best = 1;
    for (int64_t steps = 2; steps <= max_steps; ++steps) {
      if (time(steps) < time(best)) best = steps;
    }
    return best;
  }

  // Each block needs a slot. Where each head has its own gradient, blocks of different head tiles can share one.
  int64_t count_blocks(int64_t wanted) const {
    int64_t multiple = 1, most = INT32_MAX;
    for (const Job& job : jobs_) {
      const bool by_head = job.backward.sums().varies_by_head();
      if (by_head) multiple = step_.head_tiles;
      if (job.backward.sums()) most = std::min(most, job.backward.slots.count() * (by_head ? step_.head_tiles : 1));
    }
    return std::min(std::max(wanted, multiple), most) / multiple * multiple;
  }

  bool set_grid() {
    const int64_t resident = blocks_per_multiprocessor(), gradients = jobs_[0].gradient_count();
    const int64_t blocks = count_blocks(resident * gpu_.multiprocessors / gradients);
    if (blocks == 0 || steps_that_fit(1) < 1) return false;
    const int64_t steps =
        count_steps(std::min({steps_that_fit(resident), max_tokens_ / step_.tokens, kMaxSteps}), blocks);
    launch_.tile_tokens = steps * step_.tokens;
    launch_.tiles[0] = ceil_div(launch_.extent, launch_.tile_tokens), launch_.tiles[1] = jobs_[0].extent[1];
    launch_.tiles_per_gradient = tiles_per_gradient(steps);
    launch_.blocks_per_gradient = std::min<int64_t>(blocks, launch_.tiles_per_gradient);
    config_.grid[0] = gradients * launch_.blocks_per_gradient;
    prefetch_tables(ceil_div(blocks, step_.head_tiles) * launch_.tile_tokens);
    // At the end, every thread's accumulators are gathered where the coefficients were.
    const int64_t accumulator_bytes = config_.threads * 2 * vector() * sizeof(float);
    launch_.scratch_start = std::max(launch_.tile_tokens * token_bytes(), accumulator_bytes);
    launch_.pipeline_start = launch_.scratch_start + scratch_bytes();
    config_.shared_bytes = launch_.pipeline_start + pipeline_bytes(config_.threads);
    return count_tiles(tile_of(steps), kTiledDims) <= INT32_MAX;
  }

  TileShape step_{};  // What a block covers in one step.
};

}  // namespace

bool plan_backward(const std::vector<Job>& jobs, const Gpu& gpu, Launch& launch, LaunchConfig& config) {
  return BackwardPlanner(jobs, gpu, launch, config).plan();
}

}  // namespace jax_rope::cuda
