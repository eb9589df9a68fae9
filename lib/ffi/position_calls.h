// Reads and checks the calls of `jax_rope_packed_positions_v1` and `jax_rope_grid_positions_v1`.
// Every buffer has the same leading dimensions, then two of its own.
#pragma once

#include "ffi/call.h"
#include "plan/positions.h"

namespace jax_rope {

// cu_seqlens [1, N + 1] and optionally offsets [1, N], to positions [1, T].
PackedPositions read_packed_call(Call& call);

// Grids [G, 3] to rows and columns [2, N] or, with frequencies [1, F], to angles [N, 2F]. Attribute: merge.
GridPositions read_grid_call(Call& call);

}  // namespace jax_rope
