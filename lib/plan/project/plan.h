// Plans the launches of the fused projection. It is plain C++, so it can be tested with no GPU.
//
// A cluster of two blocks computes a tile of the result, and each block has two consumer warpgroups. There are two
// tilings, which divide that work as CUTLASS's ping-pong and cooperative kernels do.
#pragma once

#include "plan/job.h"
#include "plan/project/problem.h"
#include "plan/project/schedule.h"

namespace jax_rope::projection {

constexpr int kWarpSize = 32, kWarpgroup = 128;
constexpr int kConsumers = 2;  // Warpgroups that multiply. One more, the producer, loads.
constexpr int kClusterBlocks = 2;
constexpr int kSlabRows = 64;      // A slab is the 64 tokens (M) of one wgmma instruction.
constexpr int kWarpRows = 16;      // The tokens of a slab that one warp holds.
constexpr int kPanelColumns = 64;  // A panel is 64 columns: the 128 bytes that TMA swizzles.
constexpr int kTileK = 64;         // A k-tile is the part of the hidden width that one pipeline stage holds.

// In both tilings, a cell is the least that a cluster works on: `kCellRows` tokens by `kCellTiles` tiles of columns.
// The times are in microseconds, fitted on an H100.

// The warpgroups alternate: one runs its epilogue while the other multiplies. x is multicast to both blocks.
struct PingPong {
  static constexpr bool kPingPong = true;
  static constexpr int kColumns = 128, kSlabs = 3, kWarpgroupSlabs = 3, kStages = 5;
  static constexpr int kCellRows = kSlabRows, kCellTiles = kClusterBlocks;
  static constexpr double kTimePerKTile = 0.52, kTimePerTile = 1.3, kLaunchTime = 4.5;
};

// The warpgroups each take a slab of one wide tile, which moves fewer bytes. The weight is multicast to both blocks.
struct Cooperative {
  static constexpr bool kPingPong = false;
  static constexpr int kColumns = 256, kSlabs = 2, kWarpgroupSlabs = 1, kStages = 4;
  static constexpr int kCellRows = kClusterBlocks * kSlabRows, kCellTiles = 1;
  static constexpr double kTimePerKTile = 0.65, kTimePerTile = 2, kLaunchTime = 4;
};

// One launch.
struct Plan {
  Problem problem;
  TileSchedule schedule;
  int32_t first_tile[kMaxProjections];  // Along the columns. Each projection starts a new tile.
  bool ping_pong;
  int32_t clusters = 0;
};

// The main loop needs at least two. A k-tile past the hidden width reads zeros.
JAX_ROPE_INLINE int32_t count_k_tiles(const Problem& problem) {
  return problem.x.width > kTileK ? ceil_div(problem.x.width, kTileK) : 2;
}

// One block's part of a tile. It may reach past the last token, and past its projection's last column.
struct BlockTile {
  int32_t projection, token, slabs, column;
};

template <class Tiling>
JAX_ROPE_INLINE BlockTile block_tile(const Plan& plan, int32_t number, int32_t rank) {
  const Tile tile = plan.schedule.tile(number);
  const int32_t across = Tiling::kPingPong ? tile.column * kClusterBlocks + rank : tile.column;
  const int32_t below = Tiling::kPingPong ? 0 : rank * tile.height * kSlabRows;
  int32_t projection = 0;
  for (int i = 1; i < kMaxProjections; ++i) projection += across >= plan.first_tile[i];
  const int32_t column = (across - plan.first_tile[projection]) * Tiling::kColumns;
  return {projection, tile.row * Tiling::kCellRows + below, tile.height, column};
}

// Jobs that share x share a launch. Throws on one that the kernel does not accept, as no other kernel has a matmul.
std::vector<Plan> plan_launches(const std::vector<Job>& jobs, int multiprocessors);

}  // namespace jax_rope::projection
