// Which tiles the result is cut into, and in which order the clusters take them.
#pragma once

#include "math/numbers.h"

namespace jax_rope::projection {

// A tile, counted in a grid whose cells are the least that a cluster can work on.
struct Tile {
  int32_t row, height, column;
};

// Rows of tiles of one height. They are walked in bands that stay in L2, down each column and then across, to and fro.
struct Region {
  int32_t first_row, rows, height;

  JAX_ROPE_INLINE Tile tile(uint32_t number, uint32_t columns, uint32_t band_rows) const {
    const uint32_t band = number / (band_rows * columns), inside = number % (band_rows * columns);
    const uint32_t rows_here = smaller(band_rows, rows - band * band_rows), across = inside / rows_here;
    const int32_t row = band * band_rows + inside % rows_here, column = band % 2 ? columns - 1 - across : across;
    return {first_row + row * height, height, column};
  }
};

// Of n clusters, each takes every n-th tile. Tall tiles are the most efficient, and short ones even out the last wave.
struct Schedule {
  Region tall, low;
  int32_t columns, band_rows;

  JAX_ROPE_INLINE int32_t tiles() const { return (tall.rows + low.rows) * columns; }

  JAX_ROPE_INLINE Tile tile(int32_t number) const {
    const int32_t past_tall = number - tall.rows * columns;
    return (past_tall < 0 ? tall : low).tile(past_tall < 0 ? number : past_tall, columns, band_rows);
  }

  JAX_ROPE_INLINE int32_t height(int32_t number) const { return number < tall.rows * columns ? tall.height : low.height; }

  // That of the busiest cluster, in tall tiles. A low tile loads as much of the weight, so it takes more than its share.
  double time(int32_t clusters) const {
    const int32_t tall_waves = ceil_div(tall.rows * columns, clusters);
    return tall_waves + (ceil_div(tiles(), clusters) - tall_waves) * (0.375 + 0.625 * low.height / tall.height);
  }
};

// Returns the schedule of a grid of `rows` by `columns` cells on which the busiest cluster finishes first.
inline Schedule plan_schedule(int32_t rows, int32_t columns, int32_t max_height, int32_t clusters, int32_t band_rows) {
  const int32_t most = ceil_div(rows, max_height);
  Schedule best{{0, most, max_height}, {rows, 0, 1}, columns, band_rows};
  for (int32_t tall = most - 1; tall >= 0 && (most - tall - 1) * columns < 3 * clusters; --tall) {
    for (int32_t height = max_height - 1; height > 0; --height) {
      const int32_t done = tall * max_height;
      const Schedule other{{0, tall, max_height}, {done, ceil_div(rows - done, height), height}, columns, band_rows};
      if (other.time(clusters) < best.time(clusters)) best = other;
    }
  }
  return best;
}

}  // namespace jax_rope::projection
