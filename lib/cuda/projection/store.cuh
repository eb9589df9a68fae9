// Stores a fragment: rounds it to 16 bits, stages it in shared memory by `stmatrix`, and writes it from there by TMA.
#pragma once

#include "cuda/projection/fragment.cuh"
#include "cuda/projection/launch.h"

namespace jax_rope::projection {

// A warp's own shared memory. It has room for half of a fragment, as TMA boxes of one panel each.
template <class Tiling>
union Staging {
  static constexpr int kBoxes = Tiling::kColumns / kPanelColumns / 2;

  uint4 boxes[kBoxes][kWarpRows][kPanelColumns / kOctet];
  PartnerScratch<Tiling::kColumns> exchange;
};

// Half of a rounded fragment, still in registers, and where it goes. With no matrix it is empty.
template <class Tiling>
struct PendingStore {
  static constexpr int kBoxes = Staging<Tiling>::kBoxes, kStores = kPanelColumns / kOctet / 2;

  uint32_t pairs[kBoxes][kStores][4];
  int32_t columns[kBoxes], token;
  const CUtensorMap* matrix = nullptr;
};

template <class Tiling>
struct PendingStores {
  PendingStore<Tiling> first, second;
};

template <class Tiling>
struct TmaWriter {
  Staging<Tiling>& staging;

  // Waits until no store reads the staging. The same lane is elected every time, and it alone knows of the stores.
  __device__ __forceinline__ void wait() const {
    if (elect_one()) tma_wait_for_store_reads();
    __syncwarp();
  }

  // It first waits for the store before, so the caller should put other work between the two.
  __device__ __forceinline__ void store(const PendingStore<Tiling>& half) const {
    constexpr int kBoxes = PendingStore<Tiling>::kBoxes, kStores = PendingStore<Tiling>::kStores;
    if (!half.matrix) return;
    wait();
    const int row = lane_id() % kWarpRows;
    unrolled<kBoxes * kStores>([&](int i) {
      const int box = i / kStores, store = i % kStores, octet = 2 * store + lane_id() / kWarpRows;
      stmatrix(&staging.boxes[box][row][octet ^ row % 8], half.pairs[box][store]);  // TMA's 128-byte swizzle.
    });
    fence_proxy_async();
    __syncwarp();
    if (!elect_one()) return;
    unrolled<kBoxes>([&](int box) { tma_store(*half.matrix, half.token, half.columns[box], staging.boxes[box]); });
    tma_commit_stores();
  }
};

// A `Destination` of `epilogue.cuh`. It returns the results, for the caller to store when that suits the tensor cores.
// TMA drops what lies past the last token, or past a projection's last column.
template <DType kDType, class Tiling>
struct TmaDestination {
  using Values = float[Tiling::kColumns / 2];

  const Launch& launch;
  const BlockTile& tile;
  const TmaWriter<Tiling>& writer;
  int32_t token;
  PendingStores<Tiling> saved{};

  __device__ __forceinline__ void start_saving(const Values& values) {
    const ColumnMap& columns = launch.plan.problem.projections[tile.projection].columns;
    saved = round(values, launch.saved[tile.projection], [&](int32_t column) { return columns[column]; });
    writer.store(saved.first);
    if (Tiling::kPingPong) writer.store(saved.second);  // There are no registers to hold it.
  }

  __device__ __forceinline__ void finish_saving() const {
    if (!Tiling::kPingPong) writer.store(saved.second);
  }

  __device__ __forceinline__ PartnerScratch<Tiling::kColumns>& scratch() const {
    writer.wait();
    return writer.staging.exchange;
  }

  __device__ __forceinline__ PendingStores<Tiling> finish(const Values& values) const {
    return round(values, launch.results[tile.projection], [](int32_t column) { return column; });
  }

 private:
  __device__ __forceinline__ static uint32_t round_pair(float low, float high) {
    if constexpr (kDType == DType::kBF16) return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  }

  // `place` maps a column of the result to one of the matrix.
  template <class Place>
  __device__ __forceinline__ PendingStores<Tiling> round(const Values& values, const CUtensorMap& matrix,
                                                         const Place& place) const {
    constexpr int kBoxes = PendingStore<Tiling>::kBoxes, kPairs = 4 * PendingStore<Tiling>::kStores;
    PendingStores<Tiling> both;
    unrolled<2 * kBoxes>([&](int panel) {
      PendingStore<Tiling>& half = panel < kBoxes ? both.first : both.second;
      half.matrix = &matrix, half.token = token,
      half.columns[panel % kBoxes] = place(tile.column + panel * kPanelColumns);
      unrolled<kPairs>([&](int i) {
        const int first = 2 * (panel * kPairs + i);
        half.pairs[panel % kBoxes][i / 4][i % 4] = round_pair(values[first], values[first + 1]);
      });
    });
    return both;
  }
};

}  // namespace jax_rope::projection
