// The two ways in which a cluster of two blocks, each with two computing warpgroups, shares out a tile.
#pragma once

#include "plan/project/problem.h"
#include "plan/project/schedule.h"

namespace jax_rope::projection {

constexpr int kWarp = 32, kWarpgroup = 128;
constexpr int kConsumers = 2;  // Warpgroups that multiply. One more loads.
constexpr int kClusterBlocks = 2;
constexpr int kSlabRows = 64;      // A slab is the tokens of one wgmma instruction.
constexpr int kWarpRows = 16;      // A warp's share of them.
constexpr int kPanelColumns = 64;  // A panel is the 128 bytes that TMA swizzles.
constexpr int kStepDepth = 64;     // How much of the hidden width one stage of the pipeline holds.

// In both tilings, a cell is the least that a cluster works on: `kCellRows` tokens by `kCellTiles` tiles of columns.
// The times are in microseconds, fitted on an H100.

// The warpgroups take turns, so that one finishes its tile while the other multiplies. The blocks share x.
struct PingPong {
  static constexpr bool kPingPong = true;
  static constexpr int kColumns = 128, kSlabs = 3, kWarpgroupSlabs = 3, kStages = 5;
  static constexpr int kCellRows = kSlabRows, kCellTiles = kClusterBlocks;
  static constexpr double kStepTime = 0.52, kTileTime = 1.3, kLaunchTime = 4.5;
};

// The warpgroups each take a slab of one wide tile, which moves fewer bytes. The blocks share the weight.
struct Cooperative {
  static constexpr bool kPingPong = false;
  static constexpr int kColumns = 256, kSlabs = 2, kWarpgroupSlabs = 1, kStages = 4;
  static constexpr int kCellRows = kClusterBlocks * kSlabRows, kCellTiles = 1;
  static constexpr double kStepTime = 0.65, kTileTime = 2, kLaunchTime = 4;
};

// One launch.
struct Plan {
  Problem problem;
  Schedule schedule;
  int32_t first_tile[kMaxProjections];  // Along the columns. Each projection starts a new tile.
  bool ping_pong;
  int32_t clusters = 0;
};

// The main loop needs two. A step past the hidden width reads zeros.
JAX_ROPE_INLINE int32_t count_steps(const Problem& problem) {
  return problem.x.width > kStepDepth ? ceil_div(problem.x.width, kStepDepth) : 2;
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

}  // namespace jax_rope::projection
