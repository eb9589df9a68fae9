// The fused projection's tile scheduler: how the result is cut into tiles, and the order in which clusters take them.
#pragma once

#include "math/numbers.h"

namespace jax_rope::projection {

// Counted in cells. A cell is the least that a cluster can work on.
struct Tile {
  int32_t row, height, column;
};

// Of n clusters, each takes every n-th tile. Tall tiles are the most efficient, but would leave clusters idle in the
// last wave, so there they are cut into pieces.
struct TileSchedule {
  int32_t rows, columns, height;  // Of whole tiles.
  int32_t band_rows;
  int32_t uncut, pieces, piece_height;  // Each tile after the first `uncut` is that many pieces.

  JAX_ROPE_INLINE int32_t tiles() const { return uncut + (rows * columns - uncut) * pieces; }

  JAX_ROPE_INLINE Tile tile(int32_t number) const {
    const bool is_cut = number >= uncut;
    const uint32_t piece = is_cut ? number - uncut : 0, above = piece % pieces * piece_height;
    const Tile whole = whole_tile(is_cut ? uncut + piece / pieces : number);
    return {whole.row + int32_t(above), is_cut ? minimum<int32_t>(piece_height, height - above) : height, whole.column};
  }

  // The height of `tile(number)` or more, without its divisions.
  JAX_ROPE_INLINE int32_t max_height(int32_t number) const { return number < uncut ? height : piece_height; }

 private:
  // Tiles are rasterised in bands of rows whose x stays in L2: down each column, then across in serpentine order.
  JAX_ROPE_INLINE Tile whole_tile(uint32_t number) const {
    const uint32_t band = number / (band_rows * columns), inside = number % (band_rows * columns);
    const uint32_t rows_here = minimum<uint32_t>(band_rows, rows - band * band_rows), across = inside / rows_here;
    const int32_t row = band * band_rows + inside % rows_here, column = band % 2 ? columns - 1 - across : across;
    return {row * height, height, column};
  }
};

struct TimedSchedule {
  TileSchedule schedule;
  double time;  // The busiest cluster's, where a tile of the greatest height takes 1.
};

// Returns the fastest schedule of a grid of `rows` by `columns` cells.
inline TimedSchedule fastest_schedule(int32_t rows, int32_t columns, int32_t max_height, int32_t clusters,
                                      int32_t band_cells) {
  // A short tile loads as much of the weight as a tall one, so its time is not proportional to its height.
  const auto time_of = [&](int32_t height) { return 0.25 + 0.75 * height / max_height; };
  TimedSchedule best{{}, INFINITY};
  for (int32_t height = max_height; height > 0; --height) {
    const int32_t tile_rows = ceil_div(rows, height), tiles = tile_rows * columns, last_wave = tiles % clusters;
    for (int32_t piece = height; piece > 0 && last_wave * ceil_div(height, piece) <= clusters; --piece) {
      const TileSchedule schedule{
          tile_rows, columns, height, band_cells / height, tiles - last_wave, ceil_div(height, piece), piece};
      const double time = tiles / clusters * time_of(height) + (last_wave ? time_of(piece) : 0);
      if (time <= best.time) best = {schedule, time};  // On a tie, shorter tiles overhang the last row less.
    }
  }
  return best;
}

}  // namespace jax_rope::projection
