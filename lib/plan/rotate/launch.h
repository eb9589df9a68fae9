// The parameters of the tiled CUDA kernels.
//
// A block takes a tile: some tokens, and some heads of each of up to four jobs. It works out each token's angles once,
// into shared memory. Each job has its own warps. A thread is one lane of a head: it owns two vectors that hold each
// other's partners. Indexing is much of a thread's work, so offsets have 32 bits. Fields that are not described mean
// what they do in `Job`.
#pragma once

#include "math/pair_math.h"
#include "plan/job.h"
#include "plan/rotate/features.h"

namespace jax_rope::cuda {

constexpr int kWarp = 32;
constexpr int kTiledJobs = 4;
constexpr int kFoldedJobs = 2;  // How many jobs can have their norm's weights folded into their coefficients.
constexpr int kTiledDims = 3;

// Divides by multiplying. Exact while the number times the divisor is below 2^31.
struct alignas(8) Divisor {
  uint32_t value = 1, multiplier = 1u << 31;

  Divisor() = default;
  explicit Divisor(uint32_t divisor) : value(divisor ? divisor : 1), multiplier(ceil_div(1u << 31, value)) {}

  JAX_ROPE_INLINE uint32_t divide(uint32_t number) const { return uint64_t{2 * number} * multiplier >> 32; }

  // Returns the remainder and leaves the quotient in `number`.
  JAX_ROPE_INLINE uint32_t take(uint32_t& number) const {
    const uint32_t quotient = divide(number), remainder = number - quotient * value;
    number = quotient;
    return remainder;
  }
};

struct Index {
  uint32_t along[kTiledDims];

  JAX_ROPE_INLINE uint32_t dot(const Index& other) const {
    return along[0] * other.along[0] + along[1] * other.along[1] + along[2] * other.along[2];
  }
};

// A `View`. The strides of a source, target or input count vectors, which reaches 64 GiB. Others count bytes.
struct TiledView {
  char* data;
  Index stride;
  uint32_t head_stride, group_gap;
  DType dtype;

  JAX_ROPE_INLINE uint32_t head_offset(Head head) const { return head.number * head_stride + head.group * group_gap; }
};

// From any offset below `limit`, `distance` further on is what a later block reads. Asking L2 for it now shortens that
// block's wait, and a block's waits are what keeps the forward pass from the speed of a copy.
struct Prefetch {
  uint32_t distance, limit;
};

struct TiledNorm {
  uint32_t width;
  float eps, per_count, weight_offset;
  TiledView weight;
  uint32_t centered, all_heads, after_rope, covers_span;
  uint32_t threads;  // How many neighbours add up their moments.
  TiledView bias, moments;
};

struct TiledCache {
  TiledView index;
  Index step;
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

// A block reads these from constant memory, slowly at first. So what every kernel needs comes first.
struct TiledJob {
  Divisor lanes, head_rows;  // Its threads are numbered by lane, then head, then token.
  Divisor heads_in_group;
  uint32_t heads;
  uint32_t span_lanes, span_start;                   // The first lanes hold the span. Its start is in vectors.
  uint32_t other_lanes, other_start, other_vectors;  // The next hold the rest. Any after those only pad.
  uint32_t first_thread, first_coefficient;          // The latter is in vectors, within a token's.
  Prefetch prefetch;
  TiledView source, target;
  TiledCache cache;
  TiledNorm norm;

  uint32_t number, threads, token_rows, width, multiplies;
  float constant_multiplier;
  TiledView multiplier;
  TiledBackward backward;
};

enum class AngleSource : int32_t {
  kNone,
  kUsual,  // int32 positions and offsets, and float32 frequencies that a tile shares.
  kAnyDTypes,
  kTables,
  kAngleTable,
  kGridTables,
};

struct TiledTables {
  TiledView cos;
  const char* sin;  // Laid out as `cos`.
};

struct TiledAngles {
  AngleSource source;
  uint32_t folded;  // The first `kFoldedJobs` then each have their own coefficients, times their norm's weights.
  uint32_t pairs;
  // Threads from this one on fill in the coefficients, `fill_pairs` pairs of `fill_rows` rows at a time.
  uint32_t first_thread, fill_rows;
  Divisor fill_pairs, pair_distance;
  TiledView frequencies, positions, offset;  // Positions with no data are the sequence index.
  const int32_t* axes;
  uint32_t first_index, last_axis, position_axis_stride;
  float scale;
  uint32_t transposed, per_channel, lookup;
  TiledTables tables[2];  // The second are a grid's, by column.
  uint32_t table_axis_stride, table_rows, table_columns, grid_width;
  Prefetch table_prefetch;
  Divisor heads, heads_in_group;  // A token has a row of coefficients for each of these heads. Mostly that is one.
};

struct Launch {
  uint32_t extent, tile_tokens;     // Along token dimension 0.
  uint32_t job_threads;             // Any further threads only work out angles.
  uint32_t thread_heads;            // In the forward pass, up to `heads_per_thread`.
  uint32_t row_vectors;             // How much shared memory a row of coefficients takes.
  uint32_t job_starts[kTiledJobs];  // Each job's first thread.

  Divisor head_tiles;
  uint32_t tokens_first;  // In the forward pass: whether the grid counts head tiles along y, and not along x.
  Divisor distance;       // In vectors, from the first to the second of a lane in the span.
  TiledAngles angles;
  TiledJob jobs[kTiledJobs];

  // If not 0, this many jobs are too large to sit side by side, and each has all of a block's threads. In the forward
  // pass they take the place of head tiles, and in the backward pass they take turns.
  uint32_t jobs_apart;

  // In the backward pass, `blocks_per_sum` blocks share out the tiles that add to the same gradients.
  uint32_t tiles[kTiledDims - 1], tiles_per_sum, blocks_per_sum;

  uint32_t exchange_start, queue_start;  // In bytes of shared memory, after the coefficients.
};
static_assert(sizeof(Launch) <= 4096, "kernel parameters are limited to 4 KiB");

// Shared memory holds two floats for each channel. The padding puts neighbouring lanes on different banks.
JAX_ROPE_INLINE constexpr uint32_t coefficient_bytes(uint32_t channels) {
  return channels * sizeof(Coefficients<float>) + (channels > 2 ? 16 : 0);
}

// Where a block's warps exchange their sums. Two rounds are kept, so that one barrier a round is enough.
constexpr uint32_t kExchangeBytesPerWarp = 8 * sizeof(float);
constexpr uint32_t kExchangeBytes = 2 * kWarp * kExchangeBytesPerWarp;

// In the forward pass. Less than 64 bytes a thread leaves too few loads in flight, and more spreads them too widely.
JAX_ROPE_INLINE constexpr int heads_per_thread(int vector_bytes) { return vector_bytes == 16 ? 2 : 4; }

// In the backward pass, each token in flight has two vectors of cotangent and two of input.
constexpr int kStageVectors = 4;

struct Gpu {
  int multiprocessors, registers, shared_bytes;  // The last two are one multiprocessor's.
  int block_shared_bytes;                        // The most that a block can ask for.
};

enum class Kernel : int32_t { kGeneral, kForward, kBackward };

// Which kernel runs a `Launch`, and on how many threads.
struct KernelShape {
  Kernel kernel = Kernel::kGeneral;
  Features features;
  DType dtype;
  int vector_bytes;
  uint32_t threads, grid[3], shared_bytes, shared_limit;
};

}  // namespace jax_rope::cuda
