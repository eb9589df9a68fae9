// Plans the launches of the fused projection. It is plain C++, so it can be tested with no GPU.
//
// There are two kernels. The persistent one is for many tokens, where the tensor cores set the pace. The split-K one is
// for few, where reading the weights does.
#pragma once

#include <variant>

#include "plan/project/problem.h"
#include "plan/project/schedule.h"

namespace jax_rope::projection {

constexpr int kWarpSize = 32, kWarpgroup = 128;
constexpr int kConsumers = 2;      // Warpgroups that multiply.
constexpr int kSlabRows = 64;      // A slab is the 64 tokens (M) of one wgmma instruction.
constexpr int kWarpRows = 16;      // The tokens of a slab that one warp holds.
constexpr int kPanelColumns = 64;  // A panel is 64 columns: the 128 bytes that TMA swizzles.
constexpr int kTileK = 64;         // A k-tile is the part of the hidden width that one pipeline stage holds.

// The main loops need at least two. A k-tile past the hidden width reads zeros.
JAX_ROPE_INLINE int32_t count_k_tiles(const Problem& problem) {
  return problem.x.width > kTileK ? ceil_div(problem.x.width, kTileK) : 2;
}

// The results' columns, cut into tiles. Each projection starts a new one.
struct ColumnTiles {
  int32_t first[kMaxProjections], count;

  JAX_ROPE_INLINE int32_t projection_of(int32_t tile) const {
    int32_t projection = 0;
    for (int i = 1; i < kMaxProjections; ++i) projection += tile >= first[i];
    return projection;
  }
};

// In the persistent kernel, a cluster of two blocks computes a tile of the result. There are two tilings, which divide
// that work as CUTLASS's ping-pong and cooperative kernels do. In both, a cell is the least that a cluster works on:
// `kCellRows` tokens by `kCellTiles` tiles of columns. The times are in microseconds, fitted on an H100.
constexpr int kClusterBlocks = 2;

enum class Build { kPingPong, kCooperative, kGeneral };

// The warpgroups alternate: one runs its epilogue while the other multiplies. x is multicast to both blocks.
struct PingPong {
  static constexpr Build kBuild = Build::kPingPong;
  static constexpr bool kPingPong = true, kGeneral = false;
  static constexpr int kColumns = 128, kSlabs = 3, kWarpgroupSlabs = 3, kStages = 5;
  static constexpr int kCellRows = kSlabRows, kCellTiles = kClusterBlocks;
  static constexpr double kTimePerKTile = 0.52, kTimePerTile = 1.3, kLaunchTime = 4.5;
};

// The warpgroups each take a slab of one wide tile, which moves fewer bytes. The weight is multicast to both blocks.
struct Cooperative {
  static constexpr Build kBuild = Build::kCooperative;
  static constexpr bool kPingPong = false, kGeneral = false;
  static constexpr int kColumns = 256, kSlabs = 2, kWarpgroupSlabs = 1, kStages = 4;
  static constexpr int kCellRows = kClusterBlocks * kSlabRows, kCellTiles = 1;
  static constexpr double kTimePerKTile = 0.65, kTimePerTile = 2, kLaunchTime = 4;
};

// With the rarer steps too: tables, a layer norm, a norm after the rotation, and results with the heads outermost.
struct General : Cooperative {
  static constexpr Build kBuild = Build::kGeneral;
  static constexpr bool kGeneral = true;
};

struct PersistentPlan {
  Problem problem;
  TileSchedule schedule;
  ColumnTiles columns;
  Build build;
  int32_t clusters;
};

// One block's part of a tile. It may reach past the last token, and past its projection's last column.
struct BlockTile {
  int32_t projection, token, slabs, column;
};

template <class Tiling>
JAX_ROPE_INLINE BlockTile block_tile(const PersistentPlan& plan, int32_t number, int32_t rank) {
  const Tile tile = plan.schedule.tile(number);
  const int32_t across = Tiling::kPingPong ? tile.column * kClusterBlocks + rank : tile.column;
  const int32_t below = Tiling::kPingPong ? 0 : rank * tile.height * kSlabRows;
  const int32_t projection = plan.columns.projection_of(across);
  const int32_t column = (across - plan.columns.first[projection]) * Tiling::kColumns;
  return {projection, tile.row * Tiling::kCellRows + below, tile.height, column};
}

// In the split-K kernel, a cluster computes one tile, and its blocks take turns at the k-tiles. Each block then owns
// some of the tokens: it receives their partial sums in its inbox, adds them in a fixed order, and runs the epilogue.
struct SplitK {
  static constexpr int kMinSplits = 2, kMaxSplits = 8;  // `st.async` needs a cluster, and 8 is its portable limit.
  static constexpr int kMaxStages = 8;
  static constexpr int kWarpTokens = 2;        // In the epilogue, whose latency is less with more lanes to a token.
  static constexpr int kFixedBytes = 3 << 10;  // For the barriers and the input norm's weight.
  static constexpr double kTimePerKTile = 0.38, kTimePerRow = 0.04, kLaunchTime = 4.5;  // Fitted on an H200.
  static constexpr int kSharedBytes = 228 << 10, kReservedBytes = 1 << 10;  // Of a multiprocessor, and for each block.

  JAX_ROPE_INLINE static constexpr int columns(int head_dim) { return head_dim < 128 ? 128 : head_dim; }

  // Registers set these two limits.
  JAX_ROPE_INLINE static constexpr int max_slabs(int head_dim) { return 256 / columns(head_dim); }
  JAX_ROPE_INLINE static constexpr int blocks_that_fit(int head_dim, int slabs) { return max_slabs(head_dim) / slabs; }

  // One block's sums for one token, then what it found out about its part of x, and padding.
  JAX_ROPE_INLINE static constexpr int message_bytes(int columns) { return (columns + 16) * sizeof(float); }
};

struct SplitKPlan {
  ColumnTiles columns;
  int32_t rows, token_tiles;  // The tokens of a tile, and how many tiles they take.
  int32_t splits;
  int32_t splits_inverse, distance_inverse;  // In units of 2^-16, rounded up. The second is of the pairs' distance.
  int32_t slot_bytes;                        // In the inbox, for one token.
  int32_t stages, k_end;
  Problem problem;
  Decoding decoding;

  int32_t slabs() const { return ceil_div(rows, kSlabRows); }

  int32_t shared_bytes() const {
    const int32_t width = SplitK::columns(problem.head_dim);
    return SplitK::kFixedBytes + stages * (width + rows) * kTileK * kElementBytes +
           ceil_div(rows, splits * SplitK::kWarpTokens) * SplitK::kWarpTokens * slot_bytes;
  }
};

using Plan = std::variant<PersistentPlan, SplitKPlan>;

// Jobs that share x share a launch.
std::vector<Plan> plan_launches(const std::vector<Job>& jobs, int multiprocessors);

}  // namespace jax_rope::projection
