// A fragment's way to global memory: rounded, laid out in rows in shared memory, and sent by bulk copies.
#pragma once

#include "cuda/projection/fragment.cuh"

namespace jax_rope::projection {

// A warp's own shared memory.
template <class Tiling>
union Staging {
  uint4 boxes[Tiling::kBoxes][kWarpRows][kPanelColumns / kOctet];
  Exchange<Tiling::kColumns> exchange;
};

// The boxes take half of a fragment. Where the tensor cores would stand idle until those copies have left, the other
// half waits in registers for `flush`.
template <DType kDType, class Tiling>
class Outbox {
 public:
  __device__ __forceinline__ explicit Outbox(Staging<Tiling>& staging) : staging_(staging) {}

  // `column_of` gives each panel's column in the matrix.
  template <class ColumnOf>
  __device__ __forceinline__ void put(const float (&values)[Tiling::kColumns / 2], const CUtensorMap& matrix,
                                      int32_t token, const ColumnOf& column_of) {
    unrolled<kPanels>([&](int number) {
      Panel panel;
      panel.column = column_of(number);
      unrolled<kPanelPairs>([&](int i) {
        const int first = 2 * (number * kPanelPairs + i);
        panel.pairs[i / 4][i % 4] = round_pair(values[first], values[first + 1]);
      });
      if (kHolds && number >= Tiling::kBoxes) {
        held_[number % Tiling::kBoxes] = panel;
      } else {
        send(panel, number % Tiling::kBoxes, matrix, token);
      }
    });
    if (kHolds) matrix_ = &matrix, token_ = token;
  }

  // Must follow each `put`, before the next.
  __device__ __forceinline__ void flush() {
    if (!kHolds || !matrix_) return;
    unrolled<Tiling::kBoxes>([&](int box) { send(held_[box], box, *matrix_, token_); });
    matrix_ = nullptr;
  }

  // Waits until no copy reads the shared memory, and lends it.
  __device__ __forceinline__ Staging<Tiling>& drain() {
    if (elect_one()) wait_for_box_reads<0>();
    __syncwarp();
    return staging_;
  }

 private:
  static constexpr int kPanels = Tiling::kColumns / kPanelColumns, kPanelPairs = kWarpRows * kPanelColumns / kWarp / 2;
  static constexpr bool kHolds = !Tiling::kTakesTurns && Tiling::kX != 1;
  static_assert(kPanels == 2 * Tiling::kBoxes);

  struct Panel {
    uint32_t pairs[kPanelPairs / 4][4];
    int32_t column;
  };

  __device__ __forceinline__ static uint32_t round_pair(float low, float high) {
    if constexpr (kDType == DType::kBF16) return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  }

  // The same lane is elected every time, and it alone knows of the copies.
  __device__ __forceinline__ void send(const Panel& panel, int box, const CUtensorMap& matrix, int32_t token) {
    if (elect_one()) wait_for_box_reads<Tiling::kBoxes - 1>();
    __syncwarp();
    const int row = lane_id() % kWarpRows;
    unrolled<kPanelPairs / 4>([&](int i) {
      const int octet = 2 * i + lane_id() / kWarpRows;
      store_matrices(&staging_.boxes[box][row][octet ^ row % 8], panel.pairs[i]);  // Swizzled as the copy expects.
    });
    publish_to_bulk_copies();
    __syncwarp();
    if (elect_one()) store_box(matrix, token, panel.column, staging_.boxes[box]);
  }

  Staging<Tiling>& staging_;
  Panel held_[Tiling::kBoxes];
  const CUtensorMap* matrix_ = nullptr;
  int32_t token_ = 0;
};

}  // namespace jax_rope::projection
