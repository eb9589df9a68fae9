// One k-tile of a weight in shared memory: how TMA puts it there, and how wgmma finds it.
#pragma once

#include "cuda/projection/ptx.cuh"
#include "cuda/projection/wgmma.cuh"
#include "plan/project/plan.h"

namespace jax_rope::projection {

// Its rows are the k-tile's, or with `k_major` the panel's columns.
using WeightPanel = uint16_t[kTileK][kPanelColumns];

// Where one panel of a projection's columns lies in its weight.
template <int kHeadDim>
struct PanelSource {
  uint32_t column;

  __device__ __forceinline__ static PanelSource of(const Projection& projection, int32_t column) {
    const ColumnMap& columns = projection.weight.columns;
    return {static_cast<uint32_t>(columns.run == columns.stride ? column : columns[column])};
  }

  template <bool kMulticast>
  __device__ __forceinline__ void load(WeightPanel& panel, const CUtensorMap& weight, bool k_major, int32_t k,
                                       Mbarrier& done) const {
    const int32_t channel = column % kHeadDim;
    tma_load<kMulticast>(panel, weight, done, k_major ? k : channel, k_major ? channel : k, column / kHeadDim);
  }
};

// Describes the 16 rows from `k` on of adjacent panels.
template <bool kKMajor>
__device__ __forceinline__ uint64_t weight_descriptor(const WeightPanel* panels, int k) {
  const uint64_t first = matrix_descriptor(shared_address(panels), kKMajor ? 0 : sizeof(WeightPanel));
  return advance_descriptor(first, k * (kKMajor ? 1 : kPanelColumns) * kElementBytes);
}

}  // namespace jax_rope::projection
