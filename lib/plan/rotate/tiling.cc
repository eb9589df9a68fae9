#include "plan/rotate/tiling.h"

#include <algorithm>

#include "plan/rotate/narrowing.h"

namespace jax_rope::cuda {
namespace {

constexpr int kWidestVector = 16;
constexpr int64_t kFewThreads = 96, kSmallThreads = 128, kMediumThreads = 192, kUsualThreads = 256, kMostThreads = 1024;
constexpr int64_t kFewestAngleThreads = 64, kMostAngleThreads = 128;
// A tile shape is good enough if this share of its threads has work.
constexpr double kGoodShare = 0.7;
// Between tiles, a backward block works out the next angles. That takes about as long as these steps.
constexpr int64_t kStepsBetweenTiles = 2;
// Longer tiles spread the blocks' reads over too much memory.
constexpr int64_t kFewestGoodSteps = 8, kMostSteps = 16;
constexpr int64_t kMostCoefficientBytes = 24 << 10;
// About what the blocks that run at once have in flight. Much more is evicted before it is read.
constexpr int64_t kBytesAhead = 2 << 20;
// Where blocks go along the tokens: how much of a token each takes, and what tables stay in L2 until the next heads.
constexpr int64_t kMostTokenBytes = 3 << 10, kMostTableBytes = 2 << 20;
constexpr int64_t kMaxGridYZ = 65535;
constexpr size_t kGroupsSearched = 32;

struct TileShape {
  int64_t head_tiles, token_rows;
};

// How full a forward launch keeps the GPU. Below `kFull`, how long one block takes matters more than memory's rate.
enum class Load { kMostlyIdle, kOneWave, kFewWaves, kFull };

Load load_of(int64_t lanes, const Gpu& gpu) {
  if (lanes <= 96 * gpu.multiprocessors) return Load::kMostlyIdle;
  if (lanes <= 1024 * gpu.multiprocessors) return Load::kOneWave;
  return lanes <= 6144 * gpu.multiprocessors ? Load::kFewWaves : Load::kFull;
}

int64_t whole_warps(int64_t threads) { return ceil_div<int64_t>(threads, kWarp) * kWarp; }

class Planner {
 public:
  Planner(const std::vector<Job>& jobs, const Gpu& gpu, Launch& launch, KernelShape& shape)
      : jobs_(jobs),
        gpu_(gpu),
        launch_(launch),
        shape_(shape),
        vector_(shape.vector_bytes / size_of(shape.dtype)),
        backward_(shape.kernel == Kernel::kBackward) {
    for (size_t i = 0; i < jobs.size(); ++i) {
      const Job& job = jobs[i];
      lanes_per_token_ += int64_t{job.heads} * launch.jobs[i].lanes.value;
      most_heads_ = std::max<int64_t>(most_heads_, job.heads);
      whole_tokens_ |= job.heads_per_norm() > 1;
      if (job.norm.weight.stride[0] || job.backward.sums().stride[0]) max_tokens_ = 1;
    }
    load_ = backward_ ? Load::kFull : load_of(jobs[0].tokens() * lanes_per_token_, gpu);
    max_tokens_ = std::min<int64_t>(max_tokens_, launch.extent);
  }

  bool plan() {
    launch_.tokens_first = goes_along_tokens();
    if (whole_tokens_) make_room_for_whole_tokens();
    const TileShape tile = choose_tile();
    if (threads(tile) > thread_limit()) return false;
    launch_.head_tiles = Divisor(tile.head_tiles);
    launch_.thread_heads = thread_heads();
    token_rows_ = tile.token_rows;
    assign_threads(tile);
    shape_.shared_limit = gpu_.block_shared_bytes;
    return (backward_ ? plan_backward() : plan_forward()) && shape_.shared_bytes <= shape_.shared_limit;
  }

 private:
  int64_t token_bytes() const {
    return int64_t{launch_.angles.heads.value} * std::max(1u, launch_.row_vectors) * coefficient_bytes(vector_);
  }

  int64_t exchange_bytes() const { return shape_.features & kAcrossWarps ? kExchangeBytes : 0; }

  int64_t queue_bytes(int64_t threads) const {
    return threads * queue_stages(shape_.features) * kStageVectors * shape_.vector_bytes;
  }

  int64_t registers() const { return (backward_ ? backward_registers : forward_registers)(shape_.features); }

  int64_t thread_limit() const {
    const int64_t limit = std::min<int64_t>(kMostThreads, gpu_.registers / registers() / 128 * 128);
    // Leaves a third of shared memory for the coefficients.
    return backward_ ? std::min(limit, gpu_.block_shared_bytes * 2 / 3 / queue_bytes(1)) : limit;
  }

  // Converting takes a thread so long that a GPU with room to spare gains by giving each head threads of its own.
  int64_t thread_heads() const {
    const bool has_room = jobs_[0].tokens() * lanes_per_token_ <= kUsualThreads * gpu_.multiprocessors;
    const bool spreads = shape_.features & kConverts && has_room && !whole_tokens_;
    return backward_ || spreads ? 1 : heads_per_thread(shape_.vector_bytes);
  }

  int64_t head_rows(size_t i, TileShape tile) const {
    const int64_t rows = ceil_div<int64_t>(jobs_[i].heads, tile.head_tiles * thread_heads()),
                  lanes = launch_.jobs[i].lanes.value;
    return jobs_[i].heads_per_norm() > 1 ? padded_for_sums(rows * lanes) / lanes : rows;
  }

  int64_t job_threads(size_t i, TileShape tile) const {
    return whole_warps(launch_.jobs[i].lanes.value * head_rows(i, tile) * tile.token_rows);
  }

  int64_t threads(TileShape tile) const {
    int64_t total = 0;
    for (size_t i = 0; i < jobs_.size(); ++i) {
      total = launch_.jobs_apart ? std::max(total, job_threads(i, tile)) : total + job_threads(i, tile);
    }
    return total;
  }

  // A norm over all heads needs them in one block. Small blocks fill the GPU more evenly, if their jobs are alike.
  void make_room_for_whole_tokens() {
    const int64_t together = threads({1, 1});
    launch_.jobs_apart = jobs_.size();
    const int64_t largest = threads({1, 1});
    const bool gains = !backward_ && together > kUsualThreads && together > kGoodShare * largest * jobs_.size();
    if (together <= thread_limit() && !gains) launch_.jobs_apart = 0;
    const Build& roomy = kBackwardBuilds[std::size(kBackwardBuilds) - 1];
    if (backward_ && largest > thread_limit() && shape_.vector_bytes >= roomy.narrowest_vector)
      shape_.features = roomy.features;
  }

  // Over the first `dims` token dimensions.
  int64_t count_tiles(TileShape tile, int dims = 1) const {
    int64_t tiles = tile.head_tiles;
    for (int d = 0; d < std::min(dims, kTiledDims); ++d)
      tiles *= ceil_div<int64_t>(jobs_[0].extent[d], d ? 1 : tile.token_rows);
    return tiles;
  }

  // What the chosen threads cover in this many steps.
  TileShape tile_of(int64_t steps) const { return {launch_.head_tiles.value, steps * token_rows_}; }

  int64_t head_bytes() const { return int64_t{jobs_[0].width} * size_of(shape_.dtype); }

  // As in "bhsd". A tile then reads a run of `token_rows` tokens from each head.
  bool tokens_adjoin() const { return jobs_[0].heads > 1 && jobs_[0].source.stride[0] == head_bytes(); }

  // Then memory order is along the tokens, and the fewer heads are read at once, the fewer DRAM pages are open.
  bool goes_along_tokens() const {
    const Angles& angles = jobs_[0].angles;
    const int64_t table_bytes =
        angles.cos ? 2 * size_of(angles.cos.dtype) * int64_t{angles.axis_count} * angles.columns : 0;
    return can_go_along_tokens(shape_.features) && load_ == Load::kFull && tokens_adjoin() &&
           table_bytes <= kMostTableBytes / launch_.extent && jobs_[0].extent[1] * most_heads_ <= kMaxGridYZ;
  }

  int64_t fewest_head_tiles() const {
    if (!launch_.tokens_first) return 1;
    const int64_t fewest = std::min(most_heads_, ceil_div(lanes_per_token_ * 2 * shape_.vector_bytes, kMostTokenBytes));
    // A tile or two more are worth it if they split the heads evenly.
    for (int64_t count = fewest; count <= fewest + 2; ++count) {
      if (most_heads_ % (count * thread_heads()) == 0) return count;
    }
    return fewest;
  }

  // Short runs that end inside a 256-byte stretch of memory slow a full launch by up to 7%.
  bool has_ragged_runs(TileShape tile) const {
    return !backward_ && tokens_adjoin() && tile.token_rows % 4 && tile.token_rows * head_bytes() % 256;
  }

  int64_t angles_per_token() const { return int64_t{launch_.angles.pairs} * launch_.angles.heads.value; }

  // Its threads would wait for more than two rows of angles, one after another.
  bool fills_slowly(TileShape tile) const {
    return launch_.tokens_first &&
           tile.token_rows > 2 * std::max<int64_t>(1, threads(tile) / std::max(1u, launch_.angles.pairs));
  }

  // Counts threads over the whole launch: those that idle, those that repeat an angle, and a share for each block.
  double cost(TileShape tile) const {
    const double count = 1.0 * count_tiles(tile) * (threads(tile) + tile.token_rows * angles_per_token() / 2 + 8);
    return load_ == Load::kFull && (has_ragged_runs(tile) || fills_slowly(tile)) ? 2 * count : count;
  }

  double share_at_work(TileShape tile) const {
    return 1.0 * lanes_per_token_ * launch_.extent / thread_heads() / (1.0 * count_tiles(tile) * threads(tile));
  }

  // Of at most `limit` threads, if there is one. It takes no further tokens once it has `enough`.
  TileShape cheapest_tile(int64_t limit, int64_t enough = INT32_MAX) const {
    const int64_t most_head_tiles = whole_tokens_ ? 1 : most_heads_;
    const int64_t most_tokens =
        std::min({max_tokens_, limit, std::max<int64_t>(1, kMostCoefficientBytes / token_bytes())});
    TileShape best{most_head_tiles, 1};
    for (int64_t tokens = 1; tokens <= most_tokens; tokens = tokens < 4 ? tokens + 1 : 2 * tokens) {
      int64_t fewest = std::max(fewest_head_tiles(), threads({1, tokens}) / limit);
      // A job of one head takes its threads in every tile, which leaves fewer for the others.
      while (tokens == 1 && fewest < most_head_tiles && threads({fewest, 1}) > limit) fewest += 1 + fewest / 8;
      for (TileShape tile{fewest, tokens}; tile.head_tiles <= std::min(fewest + 4, most_head_tiles);
           ++tile.head_tiles) {
        if (threads(tile) <= limit && cost(tile) < cost(best)) best = tile;
      }
      if (threads(best) >= enough) break;
    }
    return best;
  }

  TileShape cheapest_busy_tile(int64_t limit, int64_t next_limit) const {
    const TileShape tile = cheapest_tile(limit);
    return share_at_work(tile) > kGoodShare ? tile : cheapest_tile(next_limit);
  }

  TileShape choose_tile() const {
    // Two or more such blocks share a multiprocessor, so one reads while another works out angles.
    if (backward_) return cheapest_busy_tile(kUsualThreads, thread_limit());
    // More blocks reach more of the GPU.
    const int64_t enough = jobs_[0].tokens() <= gpu_.multiprocessors ? 0 : kSmallThreads;
    if (load_ != Load::kFull) return cheapest_tile(load_ == Load::kMostlyIdle ? kSmallThreads : kUsualThreads, enough);
    // Small blocks get a little more out of the memory, but repeating the coefficients of a norm or tables costs more.
    if (launch_.angles.folded || shape_.features & kOwnWeights) return cheapest_tile(kUsualThreads);
    const int64_t small = launch_.tokens_first ? kFewThreads : jobs_[0].angles.cos ? kMediumThreads : kSmallThreads;
    return cheapest_busy_tile(small, kUsualThreads);
  }

  // Warps that only work out angles shorten a block's life, but take the place of warps that move memory.
  int64_t angle_threads(TileShape tile) const {
    const int64_t wanted = std::max(kFewestAngleThreads, whole_warps(angles_per_token() * tile.token_rows));
    if (launch_.angles.heads.value > 1 || threads(tile) > thread_limit() / 2) return 0;
    if (load_ <= Load::kOneWave) return std::min(wanted, kMostAngleThreads);
    return load_ == Load::kFewWaves && 2 * wanted < threads(tile) ? wanted : 0;
  }

  void assign_threads(TileShape tile) {
    launch_.job_threads = threads(tile);
    std::fill_n(launch_.job_starts, kTiledJobs, UINT32_MAX);
    for (uint32_t i = 0, next = 0; i < jobs_.size(); ++i) {
      TiledJob& job = launch_.jobs[i];
      job.head_rows = Divisor(head_rows(i, tile));
      const int64_t token_threads = job.lanes.value * job.head_rows.value;
      // Taking turns, a small job fills the block with more tokens.
      job.token_rows = backward_ && launch_.jobs_apart ? std::min(launch_.job_threads / token_threads, max_tokens_)
                                                       : tile.token_rows;
      job.threads = job_threads(i, {tile.head_tiles, job.token_rows});
      job.norm.threads = job.norm.all_heads ? token_threads : job.lanes.value;
      launch_.job_starts[i] = job.first_thread = next;
      if (!launch_.jobs_apart) next += job.threads;
    }
    TiledAngles& angles = launch_.angles;
    shape_.threads = launch_.job_threads + angle_threads(tile);
    angles.first_thread = shape_.threads > launch_.job_threads ? launch_.job_threads : 0;
    angles.fill_pairs = Divisor(std::min(angles.pairs, shape_.threads - angles.first_thread));
    angles.fill_rows = angles.pairs ? (shape_.threads - angles.first_thread) / angles.fill_pairs.value : 0;
  }

  // From a token to the one about `step` later, along a single dimension.
  Prefetch prefetch_of(const TiledView& view, int64_t step, Head last_head = {}) const {
    const int32_t* extent = jobs_[0].extent;
    int d = 0;
    for (; d < kTiledDims && step >= extent[d]; ++d) step = ceil_div<int64_t>(step, extent[d]);
    const uint32_t distance = d < kTiledDims ? step * view.stride.along[d] : 0;
    const uint32_t last =
        Index{{extent[0] - 1u, extent[1] - 1u, extent[2] - 1u}}.dot(view.stride) + view.head_offset(last_head);
    return distance ? Prefetch{distance, last + 1 - distance} : Prefetch{};
  }

  void prefetch_tables(int64_t step) {
    TiledAngles& angles = launch_.angles;
    const uint32_t head = angles.heads.value - 1;
    if (!angles.lookup)
      angles.table_prefetch = prefetch_of(angles.tables[0].cos, step, {head, head / angles.heads_in_group.value});
  }

  void prefetch_forward() {
    const int64_t lanes = launch_.tokens_first ? lanes_per_token_ / launch_.head_tiles.value : lanes_per_token_;
    const int64_t step = ceil_div(kBytesAhead, lanes * 2 * shape_.vector_bytes);
    for (size_t i = 0; i < jobs_.size(); ++i) {
      launch_.jobs[i].prefetch = prefetch_of(launch_.jobs[i].source, step, jobs_[i].head(jobs_[i].heads - 1));
    }
    if (!tokens_adjoin()) prefetch_tables(step);
  }

  bool plan_forward() {
    if (load_ == Load::kFull) prefetch_forward();
    if (token_rows_ * token_bytes() > gpu_.block_shared_bytes) return false;
    launch_.tile_tokens = token_rows_;
    launch_.exchange_start = token_rows_ * token_bytes();
    shape_.shared_bytes = launch_.exchange_start + exchange_bytes();
    if (launch_.jobs_apart) launch_.head_tiles = Divisor(launch_.jobs_apart);
    const int32_t* extent = jobs_[0].extent;
    const int64_t head_tiles = launch_.head_tiles.value, token_tiles = ceil_div<int64_t>(extent[0], token_rows_);
    const int64_t along_x = launch_.tokens_first ? token_tiles : token_tiles * head_tiles;
    const int64_t along_y = launch_.tokens_first ? extent[1] * head_tiles : extent[1];
    shape_.grid[0] = along_x, shape_.grid[1] = along_y, shape_.grid[2] = extent[2];
    return (launch_.tokens_first ? along_y : along_x) <= INT32_MAX / head_tiles &&
           std::max<int64_t>(along_y, extent[2]) <= kMaxGridYZ;
  }

  // How long a tile can be, if a multiprocessor is to hold this many blocks.
  int64_t steps_that_fit(int64_t blocks) const {
    const int64_t reserved = gpu_.shared_bytes - gpu_.block_shared_bytes + exchange_bytes();
    return (gpu_.shared_bytes / blocks - reserved - queue_bytes(shape_.threads)) / (token_rows_ * token_bytes());
  }

  int64_t blocks_per_multiprocessor() const {
    int64_t blocks = std::max<int64_t>(1, gpu_.registers / (registers() * shape_.threads));
    while (blocks > 1 && steps_that_fit(blocks) < kFewestGoodSteps) --blocks;
    return blocks;
  }

  // The length of tile with which the busiest block finishes first.
  int64_t count_steps(int64_t most_steps, int64_t blocks) const {
    const auto time = [&](int64_t steps) {
      return ceil_div(count_tiles(tile_of(steps), jobs_[0].backward.summed_dims), blocks) *
             (steps + kStepsBetweenTiles);
    };
    int64_t best = 1;
    for (int64_t steps = 2; steps <= most_steps; ++steps) {
      if (time(steps) < time(best)) best = steps;
    }
    return best;
  }

  // Each block needs a slot. Where heads have their own sums, it keeps to one head tile, and so shares its slot.
  int64_t count_blocks(int64_t wanted) const {
    const int64_t head_tiles = launch_.head_tiles.value;
    int64_t multiple = 1, most = INT32_MAX;
    for (const Job& job : jobs_) {
      const bool by_head = job.backward.sums().varies_by_head();
      if (by_head) multiple = head_tiles;
      if (job.backward.sums()) most = std::min(most, job.backward.slots.count() * (by_head ? head_tiles : 1));
    }
    return std::min(std::max(wanted, multiple), most) / multiple * multiple;
  }

  // Launches only as many blocks as run at once: starting one, and gathering its sums, takes microseconds.
  bool plan_backward() {
    const Job& job = jobs_[0];
    const int64_t resident = blocks_per_multiprocessor();
    const int64_t blocks = count_blocks(resident * gpu_.multiprocessors / job.sum_count());
    if (blocks == 0 || steps_that_fit(1) < 1) return false;
    const int64_t steps =
        count_steps(std::min({steps_that_fit(resident), max_tokens_ / token_rows_, kMostSteps}), blocks);
    launch_.tile_tokens = steps * token_rows_;
    launch_.tiles[0] = ceil_div(launch_.extent, launch_.tile_tokens), launch_.tiles[1] = job.extent[1];
    launch_.tiles_per_sum = count_tiles(tile_of(steps), job.backward.summed_dims);
    launch_.blocks_per_sum = std::min<int64_t>(blocks, launch_.tiles_per_sum);
    shape_.grid[0] = job.sum_count() * launch_.blocks_per_sum, shape_.grid[1] = shape_.grid[2] = 1;
    prefetch_tables(ceil_div<int64_t>(blocks, launch_.head_tiles.value) * launch_.tile_tokens);
    // At the end, every thread's sums are gathered where the coefficients were.
    launch_.exchange_start =
        std::max<int64_t>(launch_.tile_tokens * token_bytes(), shape_.threads * 2 * vector_ * sizeof(float));
    launch_.queue_start = launch_.exchange_start + exchange_bytes();
    shape_.shared_bytes = launch_.queue_start + queue_bytes(shape_.threads);
    return count_tiles(tile_of(steps), kTiledDims) <= INT32_MAX;
  }

  const std::vector<Job>& jobs_;
  const Gpu& gpu_;
  Launch& launch_;
  KernelShape& shape_;
  const int vector_;
  const bool backward_;
  int64_t most_heads_ = 1, lanes_per_token_ = 0, max_tokens_ = INT32_MAX, token_rows_ = 1;
  Load load_;
  bool whole_tokens_ = false;
};

template <size_t kCount>
const Build* first_build(const Build (&builds)[kCount], Features needed, int vector_bytes) {
  const Build* found = std::find_if(builds, builds + kCount, [&](const Build& build) {
    return !(needed & ~build.features) && vector_bytes >= build.narrowest_vector;
  });
  return found == builds + kCount ? nullptr : found;
}

const Build* choose_build(const std::vector<Job>& jobs, const KernelShape& shape) {
  const int bytes = shape.vector_bytes, vector = bytes / size_of(shape.dtype);
  if (shape.kernel == Kernel::kBackward)
    return first_build(kBackwardBuilds, features_needed(jobs, vector, false), bytes);
  const Build* folded = first_build(kForwardBuilds, features_needed(jobs, vector, true), bytes);
  return folded ? folded : first_build(kForwardBuilds, features_needed(jobs, vector, false), bytes);
}

}  // namespace

std::vector<std::vector<Job>> group_into_launches(const std::vector<Job>& jobs) {
  std::vector<std::vector<Job>> groups;
  for (const Job& job : jobs) {
    if (job.span.dim == 0 && job.touches_only_span()) continue;
    // Nested `vmap` can make thousands of jobs, and those that belong together are never far apart.
    const auto recent = groups.end() - std::min<size_t>(groups.size(), kGroupsSearched);
    const auto found = std::find_if(recent, groups.end(), [&](const auto& group) { return can_join(group, job); });
    std::vector<Job>& group = found == groups.end() ? groups.emplace_back() : *found;
    group.reserve(std::min<size_t>(jobs.size(), kTiledJobs));
    // Plain copies go last, as only the first jobs can have their weights folded.
    const auto is_copy = [](const Job& other) { return !other.norm && !other.span.dim; };
    group.insert(is_copy(job) ? group.end() : std::find_if(group.begin(), group.end(), is_copy), job);
  }
  return groups;
}

KernelShape plan_launch(const std::vector<Job>& jobs, const Gpu& gpu, Launch& launch) {
  KernelShape shape{};
  shape.dtype = jobs[0].source.dtype;
  const bool backward =
      std::any_of(jobs.begin(), jobs.end(), [](const Job& job) { return static_cast<bool>(job.backward); });
  shape.kernel = backward ? Kernel::kBackward : Kernel::kForward;
  const int size = size_of(shape.dtype);
  for (shape.vector_bytes = kWidestVector; shape.vector_bytes >= 2 * size; shape.vector_bytes /= 2) {
    const int vector = shape.vector_bytes / size;
    if (!std::all_of(jobs.begin(), jobs.end(), [&](const Job& job) { return fits(job, vector); })) continue;
    const Build* build = choose_build(jobs, shape);
    if (!build) break;
    shape.features = build->features;
    narrow(jobs, vector, shape.features, launch);
    if (Planner(jobs, gpu, launch, shape).plan()) return shape;
    break;
  }
  return {};
}

}  // namespace jax_rope::cuda
