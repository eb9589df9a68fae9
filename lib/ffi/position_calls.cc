// Checks the calls that compute positions. `ffi/position_calls.h` gives their shapes.
#include "ffi/position_calls.h"

namespace jax_rope {
namespace {

void require_shape(const Buffer& buffer, const Buffer& first, int64_t rows, int64_t columns) {
  bool fits = buffer.rank() == first.rank() && buffer.size(-2) == rows && buffer.size(-1) == columns;
  for (int d = 0; fits && d < first.rank() - 2; ++d) fits = buffer.size(d) == first.size(d);
  require(fits, buffer, " must have the leading dimensions of ", first, ", then [", rows, ", ", columns, "]");
}

int64_t checked_batch(const Call& call, const Buffer& first, const Buffer& result) {
  require(call.args.size() <= 2 && call.results.size() == 1, "expected one or two operands and one result");
  require(first.rank() >= 2 && result.rank() >= 2, first, " and ", result, " need at least two dimensions");
  require(result.size(-1) <= INT32_MAX && result.size(-2) <= INT32_MAX, result, " is too long");
  int64_t batch = 1;
  for (int d = 0; d < first.rank() - 2; ++d) batch *= first.size(d);
  return result.empty() ? 0 : batch;
}

}  // namespace

PackedPositions read_packed_call(Call& call) {
  const Buffer cu_seqlens = call.arg(0, "cu_seqlens", {DType::kS32});
  const Buffer result = call.result(0, "positions", {DType::kS32});
  PackedPositions problem{};
  problem.batch = checked_batch(call, cu_seqlens, result);
  problem.sequences = std::max<int64_t>(cu_seqlens.size(-1) - 1, 0);
  problem.tokens = result.size(-1);
  require_shape(cu_seqlens, cu_seqlens, 1, problem.sequences + 1);
  require_shape(result, cu_seqlens, 1, problem.tokens);
  problem.cu_seqlens = reinterpret_cast<const int32_t*>(cu_seqlens.data);
  problem.positions = reinterpret_cast<int32_t*>(result.data);
  if (call.args.size() == 2) {
    const Buffer offsets = call.arg(1, "offsets", {DType::kS32});
    require_shape(offsets, cu_seqlens, 1, problem.sequences);
    problem.offsets = reinterpret_cast<const int32_t*>(offsets.data);
  }
  return problem;
}

GridPositions read_grid_call(Call& call) {
  const bool angles = call.args.size() == 2;
  const Buffer grids = call.arg(0, "grid_thw", {DType::kS32});
  const Buffer result = call.result(0, "the result", {angles ? DType::kF32 : DType::kS32});
  const int64_t merge = call.attributes.required<int64_t>("merge");
  require(merge >= 1 && merge <= INT32_MAX / merge, "merge must be positive and its square fit int32, got ", merge);
  GridPositions problem{};
  problem.batch = checked_batch(call, grids, result);
  problem.grids = grids.size(-2);
  problem.tokens = result.size(angles ? -2 : -1);
  problem.merge = static_cast<int32_t>(merge);
  problem.sizes = reinterpret_cast<const int32_t*>(grids.data);
  problem.result = result.data;
  require_shape(grids, grids, problem.grids, 3);
  if (angles) {
    const Buffer frequencies = call.arg(1, "inv_freq", {DType::kF32});
    problem.frequency_count = result.size(-1) / 2;
    problem.frequencies = reinterpret_cast<const float*>(frequencies.data);
    require_shape(frequencies, grids, 1, problem.frequency_count);
    require_shape(result, grids, problem.tokens, 2 * problem.frequency_count);
  } else {
    require_shape(result, grids, 2, problem.tokens);
  }
  return problem;
}

}  // namespace jax_rope
