#include "cuda/tiling.h"

#include <algorithm>
#include <cstdlib>

#include "cuda/narrowing.h"

namespace jax_rope::cuda {
namespace {

int knob(const char* name, int fallback) { const char* v = getenv(name); return v ? atoi(v) : fallback; }  // KNOB

constexpr int kWidestVector = 16;
// Up to this many threads at one head each, a large GPU runs them all at once, and latency decides.
constexpr int64_t kFewThreads = 1 << 17;
constexpr int64_t kUsualThreads = 256, kBackwardThreads = 192, kAngleThreads = 64;
constexpr int64_t kBackwardSteps = 16, kSlotsWithoutWeight = 1024;
constexpr int64_t kMaxSharedBytes = 24 << 10;
constexpr int64_t kMaxGridYZ = 65535;

struct TileShape {
  int64_t head_tiles, token_rows;
};

class Planner {
 public:
  Planner(const std::vector<Job>& jobs, Launch& launch, KernelShape& shape)
      : jobs_(jobs), launch_(launch), shape_(shape), vector_(shape.vector_bytes / size_of(shape.dtype)) {
    for (size_t i = 0; i < jobs.size(); ++i) {
      lanes_per_token_ += int64_t{jobs[i].heads} * launch.streams[i].lanes.value;
      most_heads_ = std::max<int64_t>(most_heads_, jobs[i].heads);
      if (jobs[i].weight.stride[0] || jobs[i].weight_gradient.stride[0]) max_tokens_ = 1;
      has_gradient_ |= static_cast<bool>(jobs[i].weight_gradient);
    }
    few_ = !shape.backward && jobs[0].tokens() * lanes_per_token_ <= knob("K_FEW", kFewThreads);
    launch.prefetch = knob("K_PRE", 1);  // KNOB
    max_tokens_ = std::min<int64_t>({max_tokens_, launch.extent, std::max<int64_t>(1, kMaxSharedBytes / token_bytes())});
  }

  bool plan() {
    const TileShape tile = choose_tile();
    const int64_t steps = shape_.backward ? count_steps(tile) : 1;
    launch_.head_tiles = Divisor(tile.head_tiles);
    launch_.token_rows = tile.token_rows;
    launch_.tile_tokens = tile.token_rows * steps;
    assign_threads(tile);
    shape_.shared_bytes = launch_.tile_tokens * token_bytes();
    return shape_.backward ? plan_slots() : plan_grid();
  }

 private:
  int64_t token_bytes() const { return std::max(1u, launch_.token_mixes) * mix_bytes_per_vector(vector_); }

  int64_t head_rows(size_t i, TileShape tile) const {
    return ceil_div<int64_t>(jobs_[i].heads, tile.head_tiles * (shape_.backward ? 1 : heads_per_thread(shape_.vector_bytes)));
  }

  int64_t stream_threads(size_t i, TileShape tile) const {
    return ceil_div<int64_t>(launch_.streams[i].lanes.value * head_rows(i, tile) * tile.token_rows, kWarp) * kWarp;
  }

  int64_t threads(TileShape tile) const {
    int64_t total = 0;
    for (size_t i = 0; i < jobs_.size(); ++i) total += stream_threads(i, tile);
    return total;
  }

  // Counts threads over the whole launch: those that idle, those that repeat an angle, and a share for each block.
  double cost(TileShape tile) const {
    const double tiles = 1.0 * tile.head_tiles * ceil_div<int64_t>(launch_.extent, tile.token_rows);
    return tiles * (threads(tile) + tile.token_rows * launch_.angles.pairs / 2 + 8);
  }

  double share_at_work(TileShape tile) const {
    const double tiles = 1.0 * tile.head_tiles * ceil_div<int64_t>(launch_.extent, tile.token_rows);
    return 1.0 * lanes_per_token_ * launch_.extent / heads_per_thread(shape_.vector_bytes) / (tiles * threads(tile));
  }

  TileShape cheapest_tile(int64_t limit) const {
    TileShape best{most_heads_, 1};
    for (int64_t tokens = 1; tokens <= std::min(max_tokens_, limit); tokens = tokens < 4 ? tokens + 1 : 2 * tokens) {
      const int64_t fewest = std::max<int64_t>(1, threads({1, tokens}) / limit);
      for (TileShape tile{fewest, tokens}; tile.head_tiles <= std::min(fewest + 4, most_heads_); ++tile.head_tiles) {
        if (threads(tile) <= limit && cost(tile) < cost(best)) best = tile;
      }
      if (few_ && threads(best) > kWarp * static_cast<int64_t>(jobs_.size())) break;  // More blocks reach more of the GPU.
    }
    return best;
  }

  // Small blocks get a little more out of the memory, but only where repeating the angles is cheap.
  TileShape choose_tile() const {
    if (knob("K_THREADS", 0)) return cheapest_tile(knob("K_THREADS", 0));  // KNOB
    if (shape_.backward) return cheapest_tile(kBackwardThreads);
    if (!few_ && !launch_.angles.weighted && launch_.angles.source == AngleSource::kUsual) {
      const TileShape small = cheapest_tile(kUsualThreads / 2);
      if (share_at_work(small) > 0.7) return small;
    }
    return cheapest_tile(kUsualThreads);
  }

  // As many as leave a tile for every slot.
  int64_t count_steps(TileShape tile) const {
    const int64_t rows = jobs_[0].tokens_per_pool() * tile.head_tiles / tile.token_rows;
    const int64_t steps = std::min<int64_t>({rows / slots(), knob("K_STEPS", kBackwardSteps), max_tokens_ / tile.token_rows});
    return std::max<int64_t>(steps, 1);
  }

  int64_t slots() const {
    return has_gradient_ ? launch_.pool.size() : kSlotsWithoutWeight;
  }

  void assign_threads(TileShape tile) {
    for (size_t i = 0; i < kStreams; ++i) {
      launch_.streams[i].first_thread = i < jobs_.size() ? launch_.stream_threads : UINT32_MAX;
      if (i >= jobs_.size()) continue;
      launch_.streams[i].head_rows = Divisor(head_rows(i, tile));
      launch_.stream_threads += stream_threads(i, tile);
    }
    Angles& angles = launch_.angles;
    const int extra = knob("K_ANGLE", few_ ? kAngleThreads : 0);
    shape_.threads = launch_.stream_threads + (shape_.backward ? 0 : extra);
    angles.first_thread = shape_.threads > launch_.stream_threads ? launch_.stream_threads : 0;
    angles.fill_pairs = Divisor(std::min(angles.pairs, shape_.threads - angles.first_thread));
    angles.fill_tokens = (shape_.threads - angles.first_thread) / angles.fill_pairs.value;
  }

  bool plan_grid() {
    const int32_t* extent = jobs_[0].extent;
    const int64_t tiles = int64_t{launch_.head_tiles.value} * ceil_div(launch_.extent, launch_.tile_tokens);
    shape_.grid[0] = tiles, shape_.grid[1] = extent[1], shape_.grid[2] = extent[2];
    return tiles <= INT32_MAX / launch_.head_tiles.value && std::max(extent[1], extent[2]) <= kMaxGridYZ;
  }

  bool plan_slots() {
    const Job& job = jobs_[0];
    int64_t tiles = launch_.head_tiles.value, per_pool = tiles;
    for (int d = 0; d < kTiledDims; ++d) {
      const int64_t count = ceil_div<int64_t>(job.extent[d], d ? 1 : launch_.tile_tokens);
      if (d < kTiledDims - 1) launch_.tiles[d] = count;
      tiles *= count;
      if (d < job.summed_dims) per_pool = tiles;
    }
    // Every slot of a weight's gradient must be written, but without one spare blocks would only idle.
    launch_.slots = has_gradient_ ? slots() : std::min(slots(), per_pool);
    launch_.tiles_per_pool = per_pool;
    const int64_t blocks = tiles / per_pool * launch_.slots;
    shape_.grid[0] = blocks, shape_.grid[1] = shape_.grid[2] = 1;
    // Shared memory first passes the weights round, and last gathers every thread's sums.
    launch_.queue_start = std::max<uint32_t>(shape_.shared_bytes, shape_.threads * 2 * vector_ * sizeof(float));
    shape_.shared_bytes = launch_.queue_start + shape_.threads * (knob("K_BREGS", 3) == 1 ? 0 : knob("K_BREGS", 3) % 10) * kVectorsInStage * shape_.vector_bytes;
    return std::max(tiles, blocks) <= INT32_MAX;
  }

  const std::vector<Job>& jobs_;
  Launch& launch_;
  KernelShape& shape_;
  const int vector_;
  int64_t most_heads_ = 1, lanes_per_token_ = 0, max_tokens_ = INT32_MAX;
  bool few_, has_gradient_ = false;
};

}  // namespace

std::optional<KernelShape> plan_launch(const std::vector<Job>& given, Launch& launch) {
  std::vector<Job> jobs = given;  // KNOB
  if (int n = knob("K_FOLD", 0)) for (Job& j : jobs) { const int inner = j.extent[0] / n; j.extent[0] = n; j.extent[1] = inner; j.summed_dims = 2; for (View* v : std::initializer_list<View*>{&j.source, &j.target, &j.norm_input, &j.positions}) { v->stride[1] = v->stride[0]; v->stride[0] *= inner; } }  // KNOB
  const auto any = [&](const auto& holds) { return std::any_of(jobs.begin(), jobs.end(), holds); };
  KernelShape shape{};
  shape.dtype = jobs[0].source.dtype;
  shape.quantises = any([](const Job& job) { return job.target.dtype == DType::kF8; });
  shape.backward = any([](const Job& job) { return static_cast<bool>(job.norm_input); });
  if (shape.backward && any([](const Job& job) { return static_cast<bool>(job.cache_index); })) return std::nullopt;

  // The rarer kernels are built for fewer widths.
  const int size = size_of(shape.dtype), narrowest = shape.quantises ? kWidestVector : shape.backward ? 8 : 2 * size;
  for (shape.vector_bytes = kWidestVector; shape.vector_bytes >= narrowest; shape.vector_bytes /= 2) {
    if (any([&](const Job& job) { return !fits(job, shape.vector_bytes / size); })) continue;
    launch = narrowed(jobs, shape.vector_bytes / size);
    if (Planner(jobs, launch, shape).plan()) return shape;
    break;
  }
  return std::nullopt;
}

}  // namespace jax_rope::cuda
