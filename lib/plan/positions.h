// Computes one token's position in packed sequences or in image grids, for both the CPU and CUDA kernels. The sizes are
// in device memory and so unchecked: whatever they hold, nothing outside the buffers is touched.
#pragma once

#include "math/numbers.h"

namespace jax_rope {

// The number of the sorted `ends` that are at most `token`.
template <class T>
JAX_ROPE_INLINE int64_t upper_bound(const T* ends, int64_t count, int64_t token) {
  int64_t low = 0, high = count;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (ends[middle] <= token) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

struct PackedPositions {
  int64_t batch, sequences, tokens;
  const int32_t* cu_seqlens;  // [batch, sequences + 1]
  const int32_t* offsets;     // [batch, sequences], or null
  int32_t* positions;         // [batch, tokens]

  JAX_ROPE_INLINE void write(int64_t item, int64_t token) const {
    const int32_t* starts = cu_seqlens + item * (sequences + 1);
    const int64_t sequence = upper_bound(starts + 1, sequences, token);
    int64_t position = 0;
    if (sequence < sequences && token >= starts[sequence]) {
      position = token - starts[sequence] + (offsets ? offsets[item * sequences + sequence] : 0);
    }
    positions[item * tokens + token] = static_cast<int32_t>(position);
  }
};

struct Patch {
  int32_t row = 0, column = 0;
};

// Each grid is (frames, height, width) in patches. A frame's patches come in blocks of `merge` by `merge`, row by row.
struct GridPositions {
  int64_t batch, grids, tokens, frequency_count;
  int32_t merge;
  const int32_t* sizes;      // [batch, grids, 3]
  const float* frequencies;  // [batch, frequency_count], or null
  void* result;              // int32 [batch, 2, tokens] or, with frequencies, float [batch, tokens, 2 * count]

  // Counts stop at the number of tokens, so that none overflows.
  JAX_ROPE_INLINE int64_t area(int64_t item, int64_t grid) const {
    return minimum(side(item, grid, 1) * side(item, grid, 2), tokens);
  }

  JAX_ROPE_INLINE int64_t patches(int64_t item, int64_t grid) const {
    return minimum(size(item, grid, 0) * area(item, grid), tokens);
  }

  JAX_ROPE_INLINE Patch patch(int64_t item, int64_t grid, int64_t number) const {
    const int32_t cell = static_cast<int32_t>(number) % static_cast<int32_t>(area(item, grid));
    const int32_t block = cell / (merge * merge), inside = cell % (merge * merge);
    const int32_t across = static_cast<int32_t>(size(item, grid, 2)) / merge;
    return {block / across * merge + inside / merge, block % across * merge + inside % merge};
  }

  JAX_ROPE_INLINE void write_ids(int64_t item, int64_t token, Patch patch) const {
    int32_t* ids = static_cast<int32_t*>(result) + item * 2 * tokens + token;
    ids[0] = patch.row;
    ids[tokens] = patch.column;
  }

  JAX_ROPE_INLINE float frequency(int64_t item, int64_t j) const { return frequencies[item * frequency_count + j]; }

  JAX_ROPE_INLINE void write_angles(int64_t item, int64_t token, Patch patch, int64_t j, float frequency) const {
    float* angles = static_cast<float*>(result) + (item * tokens + token) * 2 * frequency_count + j;
    angles[0] = static_cast<float>(patch.row) * frequency;
    angles[frequency_count] = static_cast<float>(patch.column) * frequency;
  }

 private:
  JAX_ROPE_INLINE int64_t size(int64_t item, int64_t grid, int which) const {
    const int32_t value = sizes[(item * grids + grid) * 3 + which];
    return value < 0 ? 0 : value;
  }

  JAX_ROPE_INLINE int64_t side(int64_t item, int64_t grid, int which) const {
    return static_cast<int32_t>(size(item, grid, which)) / merge * merge;
  }
};

}  // namespace jax_rope
