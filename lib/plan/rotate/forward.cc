// Chooses the tile and the grid of the forward kernel, which has one block for each tile.
#include "plan/rotate/tile_planner.h"

namespace jax_rope::cuda {
namespace {

constexpr int64_t kTinyThreads = 96, kSmallThreads = 128, kMediumThreads = 192;
constexpr int64_t kMinAngleThreads = 64, kMaxAngleThreads = 128;
// About what the resident blocks have in flight. Much more is evicted from L2 before it is read.
constexpr int64_t kPrefetchBytes = 2 << 20;
// With `tokens_first`: how much of a token a block takes, and the largest tables that stay in L2 until the next heads.
constexpr int64_t kMaxTokenBytes = 3 << 10, kMaxTableBytes = 2 << 20;
constexpr int64_t kMaxGridYZ = 65535;

// How far a launch fills the GPU. Below `kFull`, one block's latency matters more than memory bandwidth.
enum class Load { kMostlyIdle, kOneWave, kFewWaves, kFull };

class ForwardPlanner : TilePlanner {
 public:
  using TilePlanner::TilePlanner;

  bool plan() {
    // Casting to a cache's dtype is so slow that a GPU with room to spare gains by giving each head its own threads.
    const bool one_head = config_.features & kCacheCast && has_room(kDefaultThreads) && !norm_over_heads_;
    launch_.heads_per_thread = one_head ? 1 : max_heads_per_thread(config_.vector_bytes);
    if ((launch_.tokens_first = prefers_tokens_first())) min_head_tiles_ = head_tiles_for_tokens_first();
    if (norm_over_heads_ && prefers_separate_jobs()) launch_.separate_jobs = jobs_.size();
    const TileShape tile = choose_tile();
    if (threads(tile) > max_threads_ || tile.tokens * token_bytes() > gpu_.block_shared_bytes) return false;
    assign_threads(tile, angle_threads(tile));
    if (load_ == Load::kFull) set_prefetches();
    launch_.tile_tokens = tile.tokens;
    launch_.scratch_start = tile.tokens * token_bytes();
    config_.shared_bytes = launch_.scratch_start + scratch_bytes();
    return set_grid();
  }

 private:
  bool has_room(int64_t lanes) const { return jobs_[0].tokens() * lanes_per_token_ <= lanes * gpu_.multiprocessors; }
  int64_t head_bytes() const { return int64_t{jobs_[0].width} * size_of(config_.dtype); }

  // Whether a head's tokens lie side by side, as in "bhsd". A tile then reads one run of memory from each head.
  bool tokens_contiguous() const { return jobs_[0].heads > 1 && jobs_[0].source.stride[0] == head_bytes(); }

  // Blocks follow memory order: the fewer heads are read at once, the fewer DRAM pages are open.
  bool prefers_tokens_first() const {
    const Angles& angles = jobs_[0].angles;
    const int64_t row_bytes = angles.cos ? 2 * size_of(angles.cos.dtype) * int64_t{angles.columns} : 0;
    return supports_tokens_first(config_.features) && load_ == Load::kFull && tokens_contiguous() &&
           angles.axis_count * row_bytes <= kMaxTableBytes / launch_.extent &&
           jobs_[0].extent[1] * max_heads_ <= kMaxGridYZ;
  }

  int64_t head_tiles_for_tokens_first() const {
    const int64_t fewest = std::min(max_heads_, ceil_div(lanes_per_token_ * 2 * config_.vector_bytes, kMaxTokenBytes));
    // A tile or two more are worth it if they split the heads evenly.
    for (int64_t count = fewest; count <= fewest + 2; ++count) {
      if (max_heads_ % (count * launch_.heads_per_thread) == 0) return count;
    }
    return fewest;
  }

  // The jobs may not fit one block. Even if they do, smaller blocks fill the GPU more evenly where the jobs are alike.
  bool prefers_separate_jobs() const {
    const int64_t together = threads({1, 1}, false), largest = threads({1, 1}, true);
    return together > max_threads_ ||
           (together > kDefaultThreads && together > kGoodUtilisation * largest * jobs_.size());
  }

  double cost(TileShape tile) const override {
    // Short runs that end inside a 256-byte stretch of memory slow a full launch by up to 7%.
    const bool ragged = tokens_contiguous() && tile.tokens % 4 && tile.tokens * head_bytes() % 256;
    // Each thread would compute more than two angles, one after another.
    const int64_t rows_at_once = std::max<int64_t>(1, threads(tile) / std::max(1u, launch_.angles.pairs));
    const bool slow_angles = launch_.tokens_first && tile.tokens > 2 * rows_at_once;
    return TilePlanner::cost(tile) * (load_ == Load::kFull && (ragged || slow_angles) ? 2 : 1);
  }

  TileShape choose_tile() const {
    // With few tokens, small tiles reach more multiprocessors.
    const int64_t enough = jobs_[0].tokens() <= gpu_.multiprocessors ? 0 : kSmallThreads;
    if (load_ != Load::kFull)
      return cheapest_tile(load_ == Load::kMostlyIdle ? kSmallThreads : kDefaultThreads, enough);
    // Small blocks reach a little more bandwidth, but repeating the coefficients of a norm or tables costs more.
    if (launch_.angles.folded || config_.features & kUnfoldedNorm) return cheapest_tile(kDefaultThreads);
    const int64_t small = launch_.tokens_first ? kTinyThreads : jobs_[0].angles.cos ? kMediumThreads : kSmallThreads;
    return cheapest_busy_tile(small, kDefaultThreads);
  }

  // Warps that only compute angles cut a block's latency, but take the place of warps that move memory.
  int64_t angle_threads(TileShape tile) const {
    const int64_t wanted = std::max(kMinAngleThreads, whole_warps(angles_per_token() * tile.tokens));
    if (launch_.angles.heads.value > 1 || threads(tile) > max_threads_ / 2) return 0;
    if (load_ <= Load::kOneWave) return std::min(wanted, kMaxAngleThreads);
    return load_ == Load::kFewWaves && 2 * wanted < threads(tile) ? wanted : 0;
  }

  void set_prefetches() {
    const int64_t lanes = launch_.tokens_first ? lanes_per_token_ / launch_.head_tiles.value : lanes_per_token_;
    const int64_t ahead = ceil_div(kPrefetchBytes, lanes * 2 * config_.vector_bytes);
    for (size_t i = 0; i < jobs_.size(); ++i) {
      launch_.jobs[i].prefetch = prefetch_of(launch_.jobs[i].source, ahead, jobs_[i].head(jobs_[i].heads - 1));
    }
    if (!tokens_contiguous()) prefetch_tables(ahead);
  }

  bool set_grid() {
    if (launch_.separate_jobs) launch_.head_tiles = FastDivisor(launch_.separate_jobs);
    const int32_t* extent = jobs_[0].extent;
    const int64_t head_tiles = launch_.head_tiles.value, token_tiles = ceil_div(launch_.extent, launch_.tile_tokens);
    const int64_t x = launch_.tokens_first ? token_tiles : token_tiles * head_tiles;
    const int64_t y = launch_.tokens_first ? extent[1] * head_tiles : extent[1];
    config_.grid[0] = x, config_.grid[1] = y, config_.grid[2] = extent[2];
    return (launch_.tokens_first ? y : x) <= INT32_MAX / head_tiles && std::max<int64_t>(y, extent[2]) <= kMaxGridYZ;
  }

  const int64_t max_threads_ = threads_that_fit(forward_registers(config_.features));
  const Load load_ = has_room(96)     ? Load::kMostlyIdle
                     : has_room(1024) ? Load::kOneWave
                     : has_room(6144) ? Load::kFewWaves
                                      : Load::kFull;
};

}  // namespace

bool plan_forward(const std::vector<Job>& jobs, const Gpu& gpu, Launch& launch, LaunchConfig& config) {
  return ForwardPlanner(jobs, gpu, launch, config).plan();
}

}  // namespace jax_rope::cuda
