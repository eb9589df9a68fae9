// The CPU kernels that compute positions, with the arithmetic of `plan/positions.h`.
#include "cpu/kernels.h"

namespace jax_rope::cpu {

void packed_positions(const PackedPositions& problem, int64_t first_task, int64_t end_task) {
  for (int64_t task = first_task; task < end_task; ++task) problem.write(task / problem.tokens, task % problem.tokens);
}

void grid_positions(const GridPositions& problem, int64_t first_task, int64_t end_task) {
  int64_t grid = 0, start = 0;
  for (int64_t task = first_task; task < end_task; ++task) {
    const int64_t item = task / problem.tokens, token = task % problem.tokens;
    if (token == 0) grid = start = 0;
    while (grid < problem.grids && token >= start + problem.patches(item, grid)) start += problem.patches(item, grid++);
    const Patch patch = grid < problem.grids ? problem.patch(item, grid, token - start) : Patch{};
    if (!problem.frequencies) problem.write_ids(item, token, patch);
    for (int64_t j = 0; j < problem.frequency_count; ++j)
      problem.write_angles(item, token, patch, j, problem.frequency(item, j));
  }
}

}  // namespace jax_rope::cpu
