// The parameters of the tiled CUDA kernels, which are the fast ones. Fields with no comment are as in `Job`.
//
// A block takes a tile: some tokens, and some heads of each of up to four jobs. It computes each token's angles once,
// into shared memory. Each job has its own warps. The threads that share a head are its lanes. A lane loads two
// vectors, of up to 16 bytes each, that hold both channels of its pairs. Indexing is much of a thread's work, so
// offsets have 32 bits.
#pragma once

#include "math/pair_math.h"
#include "plan/job.h"
#include "plan/rotate/builds.h"

namespace jax_rope::cuda {

constexpr int kWarpSize = 32;
constexpr int kMaxJobs = 4;
constexpr int kMaxFoldedJobs = 2;  // How many jobs can have their norm's weights folded into their coefficients.
constexpr int kTiledDims = 3;

// Divides by multiplying with a reciprocal. Exact while the number times the divisor is below 2^31.
struct alignas(8) FastDivisor {
  uint32_t value = 1, multiplier = 1u << 31;

  FastDivisor() = default;
  explicit FastDivisor(uint32_t divisor) : value(divisor ? divisor : 1), multiplier(ceil_div(1u << 31, value)) {}

  JAX_ROPE_INLINE uint32_t divide(uint32_t number) const { return uint64_t{2 * number} * multiplier >> 32; }

  // Returns the remainder and leaves the quotient in `number`.
  JAX_ROPE_INLINE uint32_t divmod(uint32_t& number) const {
    const uint32_t quotient = divide(number), remainder = number - quotient * value;
    number = quotient;
    return remainder;
  }
};

// A token, or the strides of the token dimensions.
struct Index3 {
  uint32_t along[kTiledDims];

  JAX_ROPE_INLINE uint32_t dot(const Index3& other) const {
    return along[0] * other.along[0] + along[1] * other.along[1] + along[2] * other.along[2];
  }
};

// A `View` in 32 bits. The strides of a source, target or input count vectors, to reach 64 GiB. Others count bytes.
struct TiledView {
  char* data;
  Index3 stride;
  uint32_t head_stride, group_gap;
  DType dtype;

  JAX_ROPE_INLINE uint32_t head_offset(Head head) const { return head.number * head_stride + head.group * group_gap; }
};

// At an offset below `limit`, a thread prefetches into L2 what lies `distance` further on, which a later block reads.
// Load latency is what keeps the forward pass from the speed of a copy.
struct Prefetch {
  uint32_t distance, limit;
};

struct TiledNorm {
  uint32_t width;
  float eps, inverse_count, weight_offset;
  TiledView weight;
  uint32_t centered, all_heads, after_rope, covers_span;
  uint32_t threads;  // How many adjacent threads reduce their moments together.
  TiledView bias, moments;
};

struct TiledCache {
  TiledView index;
  Index3 step;
  uint32_t rows, layers, page_size;
  CacheStrides strides;
  TiledView layer, scale;
  CacheStrides scale_strides;
  uint32_t writes_scale;
};

struct TiledBackward {
  TiledView input, weight_sums, bias_sums;
  uint32_t sums_by_head, slot_count, slot_extent[kTokenDims], slot_stride[kTokenDims];
};

// The first reads from constant memory are slow, so the fields that every build needs come first.
struct TiledJob {
  FastDivisor lanes, parallel_heads;  // A job's threads are numbered by lane, then head, then token.
  FastDivisor heads_in_group;
  uint32_t heads;
  uint32_t span_lanes, span_start;                // The first lanes hold the span. Its start is in vectors.
  uint32_t rest_lanes, rest_start, rest_vectors;  // The next hold the other channels. Any further lanes idle.
  uint32_t first_thread, first_coefficient;       // The latter is in vectors, within a row.
  Prefetch prefetch;
  TiledView source, target;
  TiledCache cache;
  TiledNorm norm;

  uint32_t number, threads, parallel_tokens, width, multiplies;
  float constant_multiplier;
  TiledView multiplier;
  TiledBackward backward;
};

enum class AngleSource : int32_t {
  kNone,
  kInt32,     // int32 positions and offsets, and float32 frequencies that a tile shares.
  kAnyDType,  // Any other positions and frequencies.
  kTables,
  kAngleTable,  // `Angles::holds_angles`.
  kGridTables,  // `Angles::grid_width`.
};

struct TiledTables {
  TiledView cos;
  const char* sin;  // Laid out as `cos`.
};

struct TiledAngles {
  AngleSource source;
  uint32_t folded;  // If set, the first `kMaxFoldedJobs` each have their own coefficients, times their weights.
  uint32_t pairs;
  // The threads from `first_thread` on compute the coefficients, `fill_pairs` pairs of `fill_rows` rows at a time.
  uint32_t first_thread, fill_rows;
  FastDivisor fill_pairs, pair_distance;
  TiledView frequencies, positions, offset;  // Positions with no data are the sequence index.
  const int32_t* axes;
  uint32_t first_index, last_axis, position_axis_stride;
  float scale;
  uint32_t transposed, per_channel, lookup;
  TiledTables tables[2];  // The second holds a grid's `column_cos` and `column_sin`.
  uint32_t table_axis_stride, table_rows, table_columns, grid_width;
  Prefetch table_prefetch;
  FastDivisor heads, heads_in_group;  // A token has a row of coefficients for each of these heads: mostly just one.
};

struct Launch {
  uint32_t extent, tile_tokens;   // Along token dimension 0.
  uint32_t job_threads;           // Any further threads only compute angles.
  uint32_t heads_per_thread;      // In the forward pass, up to `max_heads_per_thread`.
  uint32_t row_vectors;           // The length of a row of coefficients, in vectors.
  uint32_t job_starts[kMaxJobs];  // Each job's first thread.

  FastDivisor head_tiles;  // How many blocks a token's heads are split over.
  uint32_t tokens_first;   // In the forward pass: whether consecutive blocks take further tokens, not further heads.
  FastDivisor distance;    // In vectors, between the two that a lane in the span holds.
  TiledAngles angles;
  TiledJob jobs[kMaxJobs];

  // If not 0, the number of jobs, which then do not share a block's threads. In the forward pass each gets blocks of
  // its own, counted by `head_tiles`. In the backward pass a block runs them one after another.
  uint32_t separate_jobs;

  // In the backward pass, `blocks_per_gradient` blocks divide the tiles that add to one gradient.
  uint32_t tiles[kTiledDims - 1], tiles_per_gradient, blocks_per_gradient;

  uint32_t scratch_start, pipeline_start;  // In bytes of shared memory, after the coefficients.
};
static_assert(sizeof(Launch) <= 4096, "kernel parameters are limited to 4 KiB");

// The shared memory for one vector's coefficients. The padding avoids bank conflicts between neighbouring lanes.
JAX_ROPE_INLINE constexpr uint32_t coefficient_bytes(uint32_t channels) {
  return channels * sizeof(Coefficients<float>) + (channels > 2 ? 16 : 0);
}

// Shared memory for reductions across warps. It is double-buffered, so that each needs only one barrier.
constexpr uint32_t kScratchBytesPerWarp = 8 * sizeof(float);
constexpr uint32_t kScratchBytes = 2 * kWarpSize * kScratchBytesPerWarp;

// In the forward pass. Less than 64 bytes a thread leaves too few loads in flight, and more spreads them too widely.
JAX_ROPE_INLINE constexpr int max_heads_per_thread(int vector_bytes) { return vector_bytes == 16 ? 2 : 4; }

// In the backward pass, each token in flight has two vectors of cotangent and two of input.
constexpr int kStageVectors = 4;

struct Gpu {
  int multiprocessors, registers, shared_bytes;  // The last two are one multiprocessor's.
  int block_shared_bytes;                        // The most that a block can ask for.
};

enum class Kernel : int32_t { kGeneral, kForward, kBackward };

// Which kernel runs a `Launch`, and on how many threads.
struct LaunchConfig {
  Kernel kernel = Kernel::kGeneral;
  Features features = 0;
  DType dtype = {};
  int vector_bytes = 0;
  uint32_t threads = 0, grid[3] = {1, 1, 1}, shared_bytes = 0;
};

}  // namespace jax_rope::cuda
