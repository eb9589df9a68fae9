// How the persistent kernel stores a fragment: it rounds it to 16 bits, stages it in shared memory by `stmatrix`, and
// writes it from there by TMA.
#pragma once

#include "cuda/projection/fragment.cuh"
#include "cuda/projection/launch.h"

namespace jax_rope::projection {

constexpr int kPanelVectors = kPanelColumns * kElementBytes / sizeof(uint4);

// A warp's own shared memory. It has room for half of a fragment, as TMA boxes of one panel each.
template <class Tiling>
union Staging {
  static constexpr int kBoxes = Tiling::kColumns / kPanelColumns / 2;

  uint4 boxes[kBoxes][kWarpRows][kPanelVectors];
  typename Fragment<AccumulatorLayout, Tiling::kColumns, kPanelColumns>::Scratch exchange;

  // TMA's 128-byte swizzle.
  __device__ __forceinline__ uint4& at(int box, int row, int vector) { return boxes[box][row][vector ^ row % 8]; }
};

// Half of a rounded fragment, still in registers, and where it goes. With no matrix it is empty.
template <class Tiling>
struct PendingStore {
  static constexpr int kBoxes = Staging<Tiling>::kBoxes, kStores = kPanelVectors / 2;

  uint32_t pairs[kBoxes][kStores][4];
  int32_t columns[kBoxes], token;
  const CUtensorMap* matrix = nullptr;
};

template <class Tiling>
struct PendingStores {
  PendingStore<Tiling> first, second;
};

template <int kHeadDim, class Tiling>
struct TmaWriter {
  using Half = PendingStore<Tiling>;

  const PersistentLaunch& launch;
  Staging<Tiling>& staging;

  // Waits until no store reads the staging. The same lane is elected every time, and it alone knows of the stores.
  __device__ __forceinline__ void wait() const {
    if (elect_one()) tma_wait_for_store_reads();
    __syncwarp();
  }

  // It first waits for the store before, so the caller should put other work between the two.
  template <bool kIsResult = true>
  __device__ __forceinline__ void store(const Half& half) const {
    if (!half.matrix) return;
    wait();
    unrolled<Half::kBoxes * Half::kStores>([&](int i) {
      const int box = i / Half::kStores, store = i % Half::kStores;
      stmatrix(&staging.at(box, lane_id() % kWarpRows, 2 * store + lane_id() / kWarpRows), half.pairs[box][store]);
    });
    fence_proxy_async();
    __syncwarp();
    if (Tiling::kGeneral && kIsResult && launch.plan.problem.head_major) return store_heads(half);
    if (!elect_one()) return;
    unrolled<Half::kBoxes>(
        [&](int box) { tma_store(*half.matrix, staging.boxes[box], half.columns[box], half.token); });
    tma_commit_stores();
  }

 private:
  // A box stays within one sequence, so the lanes themselves store the tokens of any that follow.
  __device__ __forceinline__ void store_heads(const Half& half) const {
    const Problem& problem = launch.plan.problem;
    const Token first = problem.token(half.token);
    if (elect_one()) {
      unrolled<Half::kBoxes>([&](int box) {
        const uint32_t column = half.columns[box];
        tma_store(*half.matrix, staging.boxes[box], column % kHeadDim, first.index[0], column / kHeadDim,
                  first.index[1]);
      });
      tma_commit_stores();
    }
    const int32_t rows = minimum(kWarpRows, problem.tokens - half.token);
#pragma unroll 1
    for (int32_t row = problem.inner_tokens - first.index[0]; row < rows; ++row) {
      const Projection& projection = problem.projections[half.matrix - launch.results];
      const int box = lane_id() / kPanelVectors, vector = lane_id() % kPanelVectors;
      const uint32_t column = half.columns[0] + box * kPanelColumns;
      if (box >= Half::kBoxes || column >= projection.width) continue;
      char* head = projection.target.at(problem.token(half.token + row), {column / kHeadDim});
      reinterpret_cast<uint4*>(head + column % kHeadDim * kElementBytes)[vector] = staging.at(box, row, vector);
    }
    __syncwarp();
  }
};

// A `Destination` of `epilogue.cuh`. It returns the results, for the caller to store when that suits the tensor cores.
// TMA drops what lies past the last token, or past a projection's last column.
template <DType kDType, int kHeadDim, class Tiling>
struct TmaDestination {
  using Values = float[Tiling::kColumns / 2];

  const BlockTile& tile;
  const TmaWriter<kHeadDim, Tiling>& writer;
  int32_t token;
  PendingStores<Tiling> saved{};

  __device__ __forceinline__ void start_saving(const Values& values) {
    const ColumnMap& columns = writer.launch.plan.problem.projections[tile.projection].columns;
    saved = round(values, writer.launch.saved[tile.projection], [&](int32_t column) { return columns[column]; });
    writer.template store<false>(saved.first);
    if (Tiling::kPingPong) writer.template store<false>(saved.second);  // There are no registers to hold it.
  }

  __device__ __forceinline__ void finish_saving() const {
    if (!Tiling::kPingPong) writer.template store<false>(saved.second);
  }

  __device__ __forceinline__ auto& scratch() const {
    writer.wait();
    return writer.staging.exchange;
  }

  __device__ __forceinline__ PendingStores<Tiling> finish(const Values& values) const {
    return round(values, writer.launch.results[tile.projection], [](int32_t column) { return column; });
  }

 private:
  // `place` maps a column of the result to one of the matrix.
  template <class Place>
  __device__ __forceinline__ PendingStores<Tiling> round(const Values& values, const CUtensorMap& matrix,
                                                         const Place& place) const {
    constexpr int kBoxes = PendingStore<Tiling>::kBoxes, kPairs = 4 * PendingStore<Tiling>::kStores;
    PendingStores<Tiling> both;
    unrolled<2 * kBoxes>([&](int panel) {
      PendingStore<Tiling>& half = panel < kBoxes ? both.first : both.second;
      half.matrix = &matrix, half.token = token;
      half.columns[panel % kBoxes] = place(tile.column + panel * kPanelColumns);
      unrolled<kPairs>([&](int i) {
        const int first = 2 * (panel * kPairs + i);
        half.pairs[panel % kBoxes][i / 4][i % 4] = round_pair<kDType>(values[first], values[first + 1]);
      });
    });
    return both;
  }
};

}  // namespace jax_rope::projection
