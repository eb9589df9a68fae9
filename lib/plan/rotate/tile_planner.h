// What the forward and backward planners share: the search for a tile's shape, and the assignment of threads to jobs.
// The thresholds in all three were measured on Hopper.
#pragma once

#include "plan/rotate/plan.h"

namespace jax_rope::cuda {

constexpr int64_t kDefaultThreads = 256;
// A tile is good enough if this fraction of its threads has work.
constexpr double kGoodUtilisation = 0.7;

// The heads are split over `head_tiles` blocks, and each block has threads for `tokens` tokens at a time.
struct TileShape {
  int64_t head_tiles, tokens;
};

inline int64_t whole_warps(int64_t threads) { return ceil_div<int64_t>(threads, kWarpSize) * kWarpSize; }

class TilePlanner {
 public:
  TilePlanner(const std::vector<Job>& jobs, const Gpu& gpu, Launch& launch, LaunchConfig& config)
      : jobs_(jobs), gpu_(gpu), launch_(launch), config_(config), max_tokens_(launch.extent) {
    for (size_t i = 0; i < jobs.size(); ++i) {
      const Job& job = jobs[i];
      lanes_per_token_ += int64_t{job.heads} * launch.jobs[i].lanes.value;
      max_heads_ = std::max<int64_t>(max_heads_, job.heads);
      norm_over_heads_ |= job.heads_per_norm() > 1;
      // A block reads one weight, and adds to one gradient.
      if (job.norm.weight.stride[0] || job.backward.sums().stride[0]) max_tokens_ = std::min<int64_t>(max_tokens_, 1);
    }
  }

 protected:
  int vector() const { return config_.vector_bytes / size_of(config_.dtype); }
  int64_t scratch_bytes() const { return config_.features & kCrossWarp ? kScratchBytes : 0; }
  int64_t angles_per_token() const { return int64_t{launch_.angles.pairs} * launch_.angles.heads.value; }
  int64_t threads_that_fit(int registers) const { return std::min(1024, gpu_.registers / registers / 128 * 128); }

  // The shared memory that one token's coefficients take.
  int64_t token_bytes() const {
    return int64_t{launch_.angles.heads.value} * std::max(1u, launch_.row_vectors) * coefficient_bytes(vector());
  }

  int64_t parallel_heads(size_t i, TileShape tile) const {
    const int64_t lanes = launch_.jobs[i].lanes.value;
    const int64_t heads = ceil_div<int64_t>(jobs_[i].heads, tile.head_tiles * launch_.heads_per_thread);
    return jobs_[i].heads_per_norm() > 1 ? padded_for_reduction(heads * lanes) / lanes : heads;
  }

  int64_t job_threads(size_t i, TileShape tile) const {
    return whole_warps(launch_.jobs[i].lanes.value * parallel_heads(i, tile) * tile.tokens);
  }

  // Of a block: enough for all its jobs side by side or, if they are `separate`, for the largest.
  int64_t threads(TileShape tile, bool separate) const {
    int64_t total = 0;
    for (size_t i = 0; i < jobs_.size(); ++i) {
      total = separate ? std::max(total, job_threads(i, tile)) : total + job_threads(i, tile);
    }
    return total;
  }

  int64_t threads(TileShape tile) const { return threads(tile, launch_.separate_jobs); }

  // Over the first `dims` token dimensions.
  int64_t count_tiles(TileShape tile, int dims = 1) const {
    int64_t tiles = tile.head_tiles * (dims ? ceil_div<int64_t>(launch_.extent, tile.tokens) : 1);
    for (int d = 1; d < std::min(dims, kTiledDims); ++d) tiles *= jobs_[0].extent[d];
    return tiles;
  }

  // Counts threads over the whole launch, with those that idle, those that repeat an angle, and 8 to start each block.
  virtual double cost(TileShape tile) const {
    return 1.0 * count_tiles(tile) * (threads(tile) + tile.tokens * angles_per_token() / 2 + 8);
  }

  // Of at most `limit` threads, if there is one. It takes no further tokens once it has `enough` threads.
  TileShape cheapest_tile(int64_t limit, int64_t enough = INT32_MAX) const {
    constexpr int64_t kMaxCoefficientBytes = 24 << 10;
    const int64_t max_head_tiles = norm_over_heads_ ? 1 : max_heads_;
    const int64_t max_tokens =
        std::min({max_tokens_, limit, std::max<int64_t>(1, kMaxCoefficientBytes / token_bytes())});
    TileShape best{max_head_tiles, 1};
    for (int64_t tokens = 1; tokens <= max_tokens; tokens = tokens < 4 ? tokens + 1 : 2 * tokens) {
      int64_t fewest = std::max(min_head_tiles_, threads({1, tokens}) / limit);
      // A job of one head takes its threads in every tile, which leaves fewer for the others.
      while (tokens == 1 && fewest < max_head_tiles && threads({fewest, 1}) > limit) fewest += 1 + fewest / 8;
      for (TileShape tile{fewest, tokens}; tile.head_tiles <= std::min(fewest + 4, max_head_tiles); ++tile.head_tiles) {
        if (threads(tile) <= limit && cost(tile) < cost(best)) best = tile;
      }
      if (threads(best) >= enough) break;
    }
    return best;
  }

  // Allows `next_limit` threads only if too many of `limit` would idle.
  TileShape cheapest_busy_tile(int64_t limit, int64_t next_limit) const {
    const TileShape tile = cheapest_tile(limit);
    const double busy_threads = 1.0 * lanes_per_token_ * launch_.extent / launch_.heads_per_thread;
    return busy_threads / (1.0 * count_tiles(tile) * threads(tile)) > kGoodUtilisation ? tile
                                                                                       : cheapest_tile(next_limit);
  }

  // With no `angle_threads` of their own, the angles are computed by the jobs' threads.
  void assign_threads(TileShape tile, int64_t angle_threads) {
    launch_.head_tiles = FastDivisor(tile.head_tiles);
    launch_.job_threads = threads(tile);
    std::fill_n(launch_.job_starts, kMaxJobs, UINT32_MAX);
    for (uint32_t i = 0, next = 0; i < jobs_.size(); ++i) {
      TiledJob& job = launch_.jobs[i];
      job.parallel_heads = FastDivisor(parallel_heads(i, tile));
      job.parallel_tokens = tile.tokens;
      job.threads = job_threads(i, tile);
      job.norm.threads = job.lanes.value * (job.norm.all_heads ? job.parallel_heads.value : 1);
      launch_.job_starts[i] = job.first_thread = next;
      if (!launch_.separate_jobs) next += job.threads;
    }
    TiledAngles& angles = launch_.angles;
    config_.threads = launch_.job_threads + angle_threads;
    angles.first_thread = angle_threads ? launch_.job_threads : 0;
    angles.fill_pairs = FastDivisor(std::min(angles.pairs, config_.threads - angles.first_thread));
    angles.fill_rows = angles.pairs ? (config_.threads - angles.first_thread) / angles.fill_pairs.value : 0;
  }

  // From a token to the one about `ahead` tokens later, along a single dimension.
  Prefetch prefetch_of(const TiledView& view, int64_t ahead, Head last_head) const {
    const int32_t* extent = jobs_[0].extent;
    int d = 0;
    for (; d < kTiledDims && ahead >= extent[d]; ++d) ahead = ceil_div<int64_t>(ahead, extent[d]);
    const uint32_t distance = d < kTiledDims ? ahead * view.stride.along[d] : 0;
    const Index3 last_token{{extent[0] - 1u, extent[1] - 1u, extent[2] - 1u}};
    const uint32_t last = last_token.dot(view.stride) + view.head_offset(last_head);
    return distance ? Prefetch{distance, last + 1 - distance} : Prefetch{};
  }

  void prefetch_tables(int64_t ahead) {
    TiledAngles& angles = launch_.angles;
    const Head last_head{angles.heads.value - 1, (angles.heads.value - 1) / angles.heads_in_group.value};
    if (!angles.lookup) angles.table_prefetch = prefetch_of(angles.tables[0].cos, ahead, last_head);
  }

  const std::vector<Job>& jobs_;
  const Gpu& gpu_;
  Launch& launch_;
  LaunchConfig& config_;
  int64_t max_tokens_, max_heads_ = 1, min_head_tiles_ = 1, lanes_per_token_ = 0;
  bool norm_over_heads_ = false;  // If so, a block must hold all the heads of its tokens.
};

}  // namespace jax_rope::cuda
