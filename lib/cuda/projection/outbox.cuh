// A fragment's way to global memory: rounded, laid out in rows in shared memory, and sent by bulk copies.
#pragma once

#include "cuda/projection/fragment.cuh"

namespace jax_rope::projection {

// A warp's own shared memory. Its boxes take half of a fragment.
template <class Tiling>
union Staging {
  static constexpr int kBoxes = Tiling::kColumns / kPanelColumns / 2;

  uint4 boxes[kBoxes][kWarpRows][kPanelColumns / kOctet];
  Exchange<Tiling::kColumns> exchange;
};

// Half of a rounded fragment, and where it goes. With no matrix it is empty.
template <class Tiling>
struct Parcel {
  static constexpr int kBoxes = Staging<Tiling>::kBoxes, kStores = kPanelColumns / kOctet / 2;

  uint32_t pairs[kBoxes][kStores][4];
  int32_t columns[kBoxes], token;
  const CUtensorMap* matrix = nullptr;
};

template <class Tiling>
struct Parcels {
  Parcel<Tiling> first, second;
};

template <DType kDType>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  if constexpr (kDType == DType::kBF16) return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  return bit_cast<uint32_t>(__floats2half2_rn(low, high));
}

// `column_of` gives each panel's column in the matrix.
template <DType kDType, class Tiling, class ColumnOf>
__device__ __forceinline__ Parcels<Tiling> pack(const float (&values)[Tiling::kColumns / 2], const CUtensorMap& matrix,
                                                int32_t token, const ColumnOf& column_of) {
  constexpr int kBoxes = Parcel<Tiling>::kBoxes, kPairs = 4 * Parcel<Tiling>::kStores;
  Parcels<Tiling> parcels;
  unrolled<2 * kBoxes>([&](int panel) {
    Parcel<Tiling>& parcel = panel < kBoxes ? parcels.first : parcels.second;
    parcel.matrix = &matrix, parcel.token = token, parcel.columns[panel % kBoxes] = column_of(panel);
    unrolled<kPairs>([&](int i) {
      const int first = 2 * (panel * kPairs + i);
      parcel.pairs[panel % kBoxes][i / 4][i % 4] = round_pair<kDType>(values[first], values[first + 1]);
    });
  });
  return parcels;
}

template <class Tiling>
struct Outbox {
  Staging<Tiling>& staging;

  // Waits until no copy reads the staging. The same lane is elected every time, and it alone knows of the copies.
  __device__ __forceinline__ void drain() const {
    if (elect_one()) wait_for_box_reads();
    __syncwarp();
  }

  // It first waits for the parcel before, so there had best be other work between the two.
  __device__ __forceinline__ void send(const Parcel<Tiling>& parcel) const {
    constexpr int kBoxes = Parcel<Tiling>::kBoxes, kStores = Parcel<Tiling>::kStores;
    if (!parcel.matrix) return;
    drain();
    const int row = lane_id() % kWarpRows;
    unrolled<kBoxes * kStores>([&](int i) {
      const int box = i / kStores, store = i % kStores, octet = 2 * store + lane_id() / kWarpRows;
      store_matrices(&staging.boxes[box][row][octet ^ row % 8], parcel.pairs[box][store]);  // The copy's swizzle.
    });
    publish_to_bulk_copies();
    __syncwarp();
    if (!elect_one()) return;
    unrolled<kBoxes>(
        [&](int box) { store_box(*parcel.matrix, parcel.token, parcel.columns[box], staging.boxes[box]); });
    commit_box_stores();
  }
};

}  // namespace jax_rope::projection
